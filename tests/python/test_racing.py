"""When the short race runs. What it times and stores is tested in C++, on a simulated card."""

import json
import os
import subprocess
import sys

import pytest
import torch

import narrowbit as nb
from narrowbit import racing, tracing


@pytest.fixture
def raced(monkeypatch):
    """The problems that are sent to the race, on a pretended card."""
    problems = []

    def run(**request):
        problems.extend(request.get("problems", ()))
        return {"races": True, "results": [{}]}

    monkeypatch.setattr(racing, "_run", run)
    monkeypatch.setattr(racing, "_spent", 0.0)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: None)
    return problems


def make_calls():
    with racing.race_calls():
        for backend, problem in [("cuda", "a"), ("cpu", "b"), ("cublaslt", "c"), ("cuda", "a")]:
            tracing._record("linear", backend, "kernel", "config", "cost model", problem, 0)


def test_each_cuda_problem_is_raced_once(raced):
    make_calls()
    assert raced == ["a", "c"]


@pytest.mark.parametrize(
    ("owner", "name"),
    [(torch.cuda, "is_current_stream_capturing"), (torch, "are_deterministic_algorithms_enabled")],
)
def test_no_race_runs_in_a_graph_capture_or_a_deterministic_run(raced, monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, lambda: True)
    make_calls()
    assert raced == []


def test_the_budget_holds_for_the_whole_process(raced, monkeypatch):
    monkeypatch.setattr(racing, "BUDGET_SECONDS", 1e-12)
    make_calls()
    make_calls()
    assert raced == ["a"]


def test_a_cpu_model_races_nothing(raced):
    nb.optimize(torch.nn.Sequential(*[torch.nn.Linear(256, 256) for _ in range(4)]), capture=False)
    assert raced == []


OPTIMIZE = """
import torch, narrowbit as nb
model = torch.nn.Sequential(*[torch.nn.Linear(512, 512) for _ in range(4)]).cuda().bfloat16()
nb.optimize(model, capture=False)
with nb.trace() as calls, torch.no_grad():
    model(torch.ones(3000, 512).cuda().bfloat16())
print(calls[0].source)
"""


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_optimize_races_on_an_unmeasured_card(tmp_path):
    settings = {"NARROWBIT_TUNING_DIR": str(tmp_path), "NARROWBIT_RACE": "1"}
    if torch.cuda.get_device_capability()[0] == 9:
        settings["NARROWBIT_AS_CARD"] = "rtx4090"
    source = subprocess.check_output([sys.executable, "-c", OPTIMIZE], env=os.environ | settings, text=True)
    (table,) = tmp_path.glob("raced-*.json")
    assert source.strip() == str(table)
    assert json.loads(table.read_text())["devices"][0]["entries"]
