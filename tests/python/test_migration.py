"""What 0.1.0 wrote with `torch.save` still opens."""

import pickle
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import narrowbit as nb

KEPT = Path(__file__).parent / "checkpoints"


class Attention(nn.Module):
    """The kept file names this class."""

    def __init__(self):
        super().__init__()
        self.qkv, self.proj = nn.Linear(32, 96), nn.Linear(32, 32)

    def forward(self, x):
        return self.proj(F.scaled_dot_product_attention(*self.qkv(x)[:, None].chunk(3, -1))[:, 0])


@pytest.fixture
def kept():
    return torch.load(KEPT / "narrowbit-0.1.0-modules.pt", weights_only=False)


def assert_same(actual, expected):
    assert (actual - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("weights_only", [False, True])
def test_quantized_tensors_open(weights_only):
    with torch.serialization.safe_globals([(nb.QuantizedTensor, "narrowbit.quantized.QuantizedTensor")]):
        kept = torch.load(KEPT / "narrowbit-0.1.0-tensors.pt", weights_only=weights_only)
    assert [(each.spelling, each.layout) for each, _ in kept] == [
        ("fp8_row", "plain"),
        ("int4_group:32", "cpu_panels"),
    ]
    for tensor, values in kept:
        assert torch.equal(tensor.dequantize(), values)
        assert_same(nb.linear(torch.eye(64), tensor), values.T)


@torch.no_grad()
@pytest.mark.parametrize("name", ["model", "static"])
def test_modules_give_the_same_output_and_are_pickled_anew(kept, name):
    assert_same(kept[name](kept["input"]), kept[f"{name}_output"])
    again = pickle.dumps(kept[name])
    assert b"narrowbit.models" not in again and b"narrowbit.migration" not in again
    assert_same(pickle.loads(again)(kept["input"]), kept[f"{name}_output"])


@torch.no_grad()
def test_attention_stays_and_fusions_go(kept):
    attention, mlp = kept["model"]
    assert attention.narrowbit_attention.recipe == "exact" and attention.narrowbit_scoped
    assert "forward" not in vars(mlp)
    with nb.trace() as calls:
        attention(kept["input"])
    assert len(calls) == 3


def test_fast_sums_become_precise(kept):
    assert kept["static"].settings.accumulate == "precise"


def test_transformers_attention_still_spares_skipped_modules(kept):
    assert kept["interface"].config._attn_implementation_internal == "narrowbit_optimized"
    assert kept["interface"].narrowbit_attention.recipe == "int8"


def test_a_report_opens(kept):
    assert type(kept["report"]) is nb.Report and "int8_row" in repr(kept["report"])


@torch.no_grad()
def test_an_unturned_state_dict_loads_into_a_turned_layer(kept):
    layer = _default_layer()
    assert layer.hadamard
    layer.load_state_dict(kept["int8_row"])
    assert layer.hadamard is None
    assert_same(layer(kept["input"]), kept["int8_row_output"])


def test_a_state_dict_of_the_old_fp8_default_loads_into_todays(kept):
    layer, named = _default_layer(), _default_layer(weight_format="fp8_row")
    for each in (layer, named):
        each.load_state_dict(kept["fp8_row"])
    assert (layer.spelling, layer.settings) == ("fp8_row", named.settings)
    assert all(torch.equal(value, kept["fp8_row"][name]) for name, value in layer.state_dict().items())
    assert torch.equal(layer(kept["input"]), named(kept["input"]))


def _default_layer(**options):
    model = nn.Sequential(Attention(), Attention())
    nb.optimize(model, **options)
    return model[0].proj
