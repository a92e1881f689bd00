"""Projections that lie end to end in memory run as one product, and stay ordinary parameters."""

import copy
import pickle

import pytest
import tiny
import torch
import torch.nn.functional as F
from lowering import WIDTH, Lowered
from measures import error
from safetensors.torch import save_model
from torch import nn

import narrowbit as nb
from narrowbit.compile import backend
from narrowbit.graph import stacking


def heads(x):
    return x.view(*x.shape[:2], -1, 32).transpose(1, 2)


class Mixer(nn.Module):
    def __init__(self, bias=True):
        super().__init__()
        self.second, self.third, self.first = (nn.Linear(WIDTH, rows, bias) for rows in (32, 32, WIDTH))
        self.last = nn.Linear(WIDTH, WIDTH, bias)

    def forward(self, x):
        query, key, value = (heads(layer(x)) for layer in (self.first, self.second, self.third))
        mixed = F.scaled_dot_product_attention(query, key, value, enable_gqa=True)
        return self.last(mixed.transpose(1, 2).flatten(2))


@pytest.fixture(autouse=True)
def _stack_on_the_cpu(monkeypatch, request):
    if "cuda" not in request.fixturenames:
        monkeypatch.setattr(stacking, "DEVICE_TYPE", "cpu")


def stacked(model, **options):
    nb.optimize(model.requires_grad_(False), capture=False, **options)
    for layer in model.modules():
        if isinstance(layer, nb.QuantizedLinear):
            layer.set_weight(layer.quantized.unpack())  # as on a GPU
    before = copy.deepcopy(model)
    stacking.stack_projections(model)
    return model, before


def products(run, *inputs):
    with nb.trace() as calls:
        result = run(*inputs)
    return result, sum(call.op == "linear" for call in calls)


def stored_bytes(model):
    return sum(
        {
            each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in model.parameters()
        }.values()
    )


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"weight_format": "int4_group", "input_format": None, "hadamard": True}], ids=str
)
def test_stacked_layers_are_one_product_until_one_moves(options, bias):
    (model, before), x = stacked(Mixer(bias), **options), torch.randn(2, 5, WIDTH)
    assert stored_bytes(model) == stored_bytes(before)
    lowered = Lowered("dynamo", model, x)
    result, count = products(lowered.run, x)
    assert (count, error(result, before(x)) < 1e-5) == (2, True)

    model.third.codes.data = model.third.codes.flip(0)
    with torch.compiler.set_stance("fail_on_recompile"):
        result, count = products(lowered.run, x)
    assert (count, error(result, model(x)) < 1e-5) == (4, True)
    assert error(result, before(x)) > 0.1


def test_layers_are_stacked_again_when_their_block_is_converted():
    model, _ = stacked(Mixer())
    address = model.first.codes.data_ptr()
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        nn.Sequential(each).bfloat16()
        x = torch.randn(2, 5, WIDTH).bfloat16()
        result, count = products(Lowered("dynamo", each, x).run, x)
        assert (count, error(result, each(x)) < 0.01) == (2, True)
    assert model.first.codes.data_ptr() == address


def input_overwritten(mixer, x):
    second = mixer.second(x)
    x.neg_()
    return second * mixer.third(x)


APART = {
    "not neighbours": lambda mixer, x: mixer.second(x).sum() * mixer.first(x),
    "two inputs": lambda mixer, x: mixer.second(x) * mixer.third(x + 1),
    "one layer twice": lambda mixer, x: mixer.second(x) * mixer.second(x),
    "an epilogue": lambda mixer, x: mixer.second(x).relu().cos() * mixer.third(x),
    "viewed across rows": lambda mixer, x: mixer.second(x).view(2, -1) * mixer.third(x).view(2, -1),
    "input overwritten": input_overwritten,
}


@pytest.mark.parametrize("name", APART)
def test_calls_that_stay_apart(check, name):
    mixer, _ = stacked(Mixer(), weight_format="int8_row")
    assert not check(lambda x: APART[name](mixer, x), torch.randn(2, 5, WIDTH)).nodes(
        "narrowbit::linear_stacked"
    )


def test_a_result_that_leaves_the_graph_keeps_no_other_alive():
    mixer, _ = stacked(Mixer(), weight_format="int8_row")
    lowered = Lowered(
        "dynamo", lambda x: (heads(mixer.second(x)), mixer.third(x).cos()), torch.randn(2, 5, WIDTH)
    )
    assert lowered.result[0].untyped_storage().nbytes() == lowered.result[0].nbytes


@pytest.mark.parametrize("make", [tiny.llama, tiny.flux])
def test_a_stacked_model_saves_and_loads(make, tmp_path):
    model, inputs = make()
    model, before = stacked(model)
    assert len({each.untyped_storage().data_ptr() for each in model.parameters()}) < len(
        list(model.parameters())
    )
    save_model(model, tmp_path / "plain")
    assert stored_bytes(pickle.loads(pickle.dumps(model))) == stored_bytes(before)
    nb.save(model, tmp_path / "model")
    loaded, _ = make()
    nb.load(loaded, tmp_path / "model")
    assert error(tiny.run(loaded, inputs), tiny.run(before, inputs)) < 1e-2


@pytest.mark.parametrize("tokens", [1, 300])
def test_inductor_runs_the_stack_on_a_gpu(cuda, tokens):
    model, before = (each.to(cuda.device) for each in stacked(Mixer().to(cuda.dtype)))
    x = cuda.normal(2, tokens, WIDTH)
    torch.compiler.reset()
    result, count = products(torch.compile(model, backend=backend, fullgraph=True), x)
    assert (count, error(result, before(x)) < 0.02) == (2, True)
