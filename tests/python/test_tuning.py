import pytest

import narrowbit as nb


def traced(target):
    input, weight = target.normal(24, 256), target.weight(target.normal(96, 256), "int8_row")
    with nb.trace() as calls:
        target.linear(input, weight)
        target.linear(input, weight)
        target.attention(*[target.normal(1, 2, 40, 64)] * 3)
    return calls


def test_explain_names_the_kernel_that_ran(target):
    for call in traced(target):
        explanation = nb.explain(call)
        assert (explanation.kernel, explanation.config) == (call.kernel, call.config)
        assert call.source in str(explanation)
        assert call.kernel in [candidate.kernel for candidate in explanation.candidates]


def test_tune_times_each_problem_once(native, tmp_path):
    calls = traced(native)
    results = nb.tune(calls, tmp_path / "table.json", budget=20)
    assert sorted(result.problem for result in results) == sorted({call.problem for call in calls})
    for result in results:
        assert result.outcome in ("improved", "kept")
        assert result.before.seconds > 0
        assert not result.rejected


def test_only_traced_calls_are_taken():
    assert nb.tune([]) == []
    with pytest.raises(TypeError, match="trace"):
        nb.tune(["linear"])
