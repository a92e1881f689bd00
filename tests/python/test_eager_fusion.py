"""The eager fusions of norms and gates. They are for GPUs, and are switched on for the CPU here."""

import pytest
import tiny
import torch
import torch.nn.functional as F
from measures import error

import narrowbit as nb
from narrowbit.models import fusion
from narrowbit.models.normed import Normed


def run(model, inputs, monkeypatch, devices):
    monkeypatch.setattr(fusion, "_FUSING_DEVICES", devices)
    with nb.trace() as calls:
        out = tiny.run(model, inputs)
    return out, *(sum(word in call.problem for call in calls) for word in (" norm=", "gated"))


@pytest.mark.parametrize("input_format", ["auto", None])
@pytest.mark.parametrize(
    ("name", "norms", "gates"),
    [("llama", 4, 2), ("qwen3", 4, 2), ("vit", 4, 0), ("flux", 5, 0), ("sd3", 7, 0)],
)
def test_norms_and_gates_take_one_call_each(native, monkeypatch, name, norms, gates, input_format):
    model, inputs = tiny.place(getattr(tiny, name)(), native.device, native.dtype)
    nb.optimize(model, input_format=input_format)
    expected, *counts = run(model, inputs, monkeypatch, ())
    assert counts == [0, 0]
    with torch.inference_mode(input_format is None):
        out, *counts = run(model, inputs, monkeypatch, (native.device,))
    assert counts == [norms, gates]
    assert error(out, expected) < (0.08 if native.device == "cuda" else 5e-3 if input_format else 1e-5)


def test_hooks_run_and_see_the_right_values(monkeypatch):
    model, inputs = tiny.llama()
    nb.optimize(model, input_format=None)
    layer, seen = model.model.layers[0], []
    layer.input_layernorm.register_forward_hook(lambda _, __, out: seen.append(out))
    layer.mlp.up_proj.register_forward_pre_hook(lambda _, given: seen.append(given[0].clone()))
    expected = run(model, inputs, monkeypatch, ())[0]
    out, *counts = run(model, inputs, monkeypatch, ("cpu",))
    assert counts == [3, 1]
    assert max(error(out, expected), error(seen[2], seen[0]), error(seen[3], seen[1])) < 1e-5


def test_a_backward_pass_still_raises(monkeypatch):
    monkeypatch.setattr(fusion, "_FUSING_DEVICES", ("cpu",))
    model, inputs = tiny.vit()
    nb.optimize(model)
    with pytest.raises(RuntimeError, match="inference"):
        model(**inputs).sum().backward()


@pytest.mark.parametrize(
    "use",
    [
        lambda y, entry: y * entry + entry,
        lambda y, entry: (y + entry) * entry,
        lambda y, entry: y * entry * entry + entry + entry,
        lambda y, entry: torch.add(y, entry, alpha=2),
        lambda y, entry: y * entry[0] + 1,
        lambda y, entry: y * entry.double(),
        lambda y, entry: y.mul_(2) * entry,
        lambda y, entry: (y[:, 1:].zero_(), y + entry)[1],
    ],
)
def test_a_deferred_norm_acts_as_its_values(use):
    input, entry, weight = torch.randn(2, 5, 64), torch.randn(2, 1, 64), torch.randn(64)
    result = use(Normed(input, ("layer", 0.5, weight, None)), entry)
    assert error(result.clone(), use(F.layer_norm(input, (64,), weight, None, 0.5), entry)) < 1e-5


def test_a_layer_reads_a_deferred_norm_as_it_was_last_written():
    layer, input = torch.nn.Linear(64, 16), torch.randn(2, 5, 64)
    nb.optimize(layer)
    normed = Normed(input, ("rms", 0.5, None, None))
    with torch.no_grad():
        assert error(layer(normed), layer(F.rms_norm(input, (64,), None, 0.5))) < 1e-3
        assert torch.equal(layer(normed.zero_()), layer.bias.expand(2, 5, 16))
