"""Pinned, searched, balanced and compensated rounding."""

import contextlib
import copy
import threading
import types
from collections import defaultdict

import pytest
import tiny
import torch
from measures import error
from torch import nn

import narrowbit as nb
from narrowbit.convert.pinning import pin_columns
from narrowbit.convert.rounding import round_weight
from narrowbit.convert.statistics import Statistics


@pytest.mark.parametrize(
    "format",
    [
        "int4_group:64",
        "int4_group:32+h64",
        "int4_row",
        "int8_row+h64",
        "int8_group",
        "mxfp4",
        "nvfp4+h64",
        "uint4_group:64+bf16",
        "int4_group:32+f16",
    ],
)
def test_each_rounding_beats_the_one_before(native, format):
    weight = torch.randn(96, 192, device=native.device)
    inputs = (torch.randn(600, 192) * torch.logspace(0, -2, 192) @ torch.randn(192, 192)).to(native.device)
    nearest, searched = nb.quantize(weight, format), round_weight(weight, format)
    compensated = round_weight(weight, format, inputs[:500].T @ inputs[:500])
    assert error(searched.dequantize(), weight) < (1 if format == "mxfp4" else 0.97) * error(
        nearest.dequantize(), weight
    )
    unseen = inputs[500:]
    errors = [error(unseen @ each.dequantize().T, unseen @ weight.T) for each in (searched, compensated)]
    assert errors[1] < 0.7 * errors[0]


@pytest.mark.parametrize("format", ["uint4_group:32+h64", "int8_row+h32"])
@pytest.mark.parametrize("rounding", ["searched", "balanced", "compensated"])
def test_a_stack_is_rounded_as_its_matrices_are(format, rounding):
    weights, inputs = torch.randn(3, 24, 128) * torch.rand(3, 1, 128), torch.randn(3, 200, 128).cumsum(2)
    products = inputs.mT @ inputs if rounding == "compensated" else None
    stack = round_weight(weights, format, products, balanced=rounding == "balanced").dequantize()
    for at, weight in enumerate(weights):
        alone = round_weight(
            weight, format, None if products is None else products[at], balanced=rounding == "balanced"
        )
        assert error(stack[at], alone.dequantize()) < 0.3 * error(stack[at], weight)


def test_products_that_rounding_has_left_indefinite():
    weight, products = torch.randn(8, 64), torch.eye(64)
    products[0, 1] = products[1, 0] = 1.1
    assert error(round_weight(weight, "int4_group:32", products).dequantize(), weight) < 0.1


@pytest.mark.parametrize("columns", [96, 384])
def test_the_default_keeps_the_columns_of_the_largest_weights(native, columns):
    layers = [nn.Linear(columns, 200).to(native.device, native.dtype) for _ in range(2)]
    weight, large = native.normal(200, columns), [5, columns - 9]
    weight[[7, 150], large] = 20
    for layer, rounding in zip(layers, ("auto", "nearest"), strict=True):
        layer.weight.data = weight
        nb.optimize(layer, rounding=rounding)
    pinned, nearest = (layer.quantized.dequantize() - weight for layer in layers)
    assert error(pinned + weight, weight) < 1.04 * error(nearest + weight, weight)
    assert pinned[:, large].norm() < 0.3 * nearest[:, large].norm()


def test_pinning_leaves_even_weights_zeros_and_rows_that_are_not_finite(native):
    stack = native.normal(4, 64, 128)
    stack[1] = 0
    stack[2, 3, 9], stack[3, 3, 9], stack[3, 4, 70] = torch.nan, torch.inf, 30
    pinned, nearest = (nb.quantize(stack, "int8_row+h64") for _ in range(2))
    pin_columns(pinned, stack)
    moves = (pinned.data.int() - nearest.data).abs()
    assert moves.amax((1, 2)).tolist() == [0, 0, 0, 1] and not moves[3, 3].any()


def test_balancing_spares_the_weak_columns(native):
    strength = torch.ones(256, device=native.device)
    strength[::32] = 10
    weight = torch.randn(96, 256, device=native.device) / strength
    searched, balanced = (round_weight(weight, "int4_group+h128", balanced=each) for each in (False, True))
    errors = [error(each.dequantize() * strength, weight * strength) for each in (searched, balanced)]
    assert errors[1] < 0.7 * errors[0]


@pytest.mark.parametrize("rows", [1, 16, 300])
@pytest.mark.parametrize("format", ["int4_group:32+bf16+h64", "int4_group", "auto"])
def test_kernels_take_negative_scales_and_the_last_code(target, format, rows):
    layer, input = nn.Linear(256, 128, bias=False).to(target.device, target.dtype), target.normal(rows, 256)
    nb.optimize(layer, weight_format=format, rounding="searched", backend=target.backend)
    assert (layer.quantized.unpack().scales < 0).any()
    assert error(layer(input), input.float() @ layer.quantized.dequantize().T) < 0.015


@pytest.mark.parametrize(
    ("format", "columns", "options"),
    [
        ("int4_group:32", 71, {}),
        ("int4_group:32", 71, {"products": torch.eye(71)}),
        ("int4_row+h32", 64, {"balanced": True}),
        ("uint4_group:32+bf16", 71, {}),
        ("uint4_group:32", 71, {"products": torch.eye(71)}),
        ("mxfp4", 71, {"products": torch.eye(71)}),
    ],
)
def test_zeros_nan_extremes_and_a_partial_group(format, columns, options):
    weight = torch.randn(40, columns)
    weight[:4] *= torch.tensor([0, 1, 1e-20, 3 if "balanced" in options else 1e30])[:, None]
    weight[4, 3] = torch.nan
    values = round_weight(weight, format, **options).dequantize()
    assert values[0].abs().max() < (1e-30 if "uint4" in format else 1e-45)
    assert all(error(values[row], weight[row]) < (0.15 if format == "mxfp4" else 0.12) for row in (1, 2, 3))
    assert values[4, 3].isnan()


@pytest.mark.parametrize("name", ["llama", "gpt2", "flux"])
def test_examples_lower_a_models_error(name):
    model, inputs = getattr(tiny, name)()
    expected, errors = tiny.run(model, inputs), {}
    for options in ({"rounding": "nearest"}, {}, {"example_inputs": inputs}):
        report = nb.optimize(ours := copy.deepcopy(model), weight_format="4bit", **options)
        (detail,) = {entry.detail.split(", ")[-1] for entry in report.converted if entry.kind == "linear"}
        errors[detail if "inputs" not in detail else "nearest"] = error(tiny.run(ours, inputs), expected)
    assert 2 * errors["compensated"] < errors["balanced"] < errors["nearest"]


class Step(nn.Module):
    """Changes its input in place, and reads what the step before it left."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(64, 64), nn.Linear(64, 64)

    def forward(self, input, notes):
        input += self.second(self.first(input + notes.last).relu())
        notes.last = input.mean(0)
        return input


class Awkward(nn.Module):
    """Visits its blocks twice, works between them, and calls one's layer itself, all under autocast."""

    def __init__(self):
        super().__init__()
        self.steps = nn.ModuleList(Step() for _ in range(3))

    def forward(self, input):
        notes = types.SimpleNamespace(last=0, lock=threading.Lock())
        with torch.autocast(input.device.type, torch.bfloat16):
            for at, step in enumerate([*self.steps, *self.steps]):
                input = step(input, notes)
                if at == 1:
                    input *= 0.5
            return self.steps[0].first(input)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "make", [tiny.llama, tiny.flux_pipeline, lambda: (Awkward(), {"input": torch.randn(9, 64)})]
)
def test_blocks_that_run_by_themselves_get_the_models_inputs(make, mode, monkeypatch):
    model, inputs = make()
    root, expected, found = getattr(model, "transformer", model), defaultdict(list), defaultdict(list)
    with contextlib.ExitStack() as hooks:
        for layer in root.modules():
            if isinstance(layer, nn.Linear):
                hooks.enter_context(
                    layer.register_forward_pre_hook(lambda at, args: expected[at].append(args[0].clone()))
                )
        tiny.run(model, copy.deepcopy(inputs))

    def add(self, key, input, add=Statistics.add):
        found[key.site.module].append(input.clone())
        add(self, key, input)

    monkeypatch.setattr(Statistics, "add", add)
    with mode():
        report = nb.optimize(model, weight_format="4bit", example_inputs=inputs, include="*")
    assert found.keys() == expected.keys()
    for layer, calls in expected.items():
        assert all(error(*pair) < 1e-5 for pair in zip(found[layer], calls, strict=True))
    assert all(entry.error < 0.1 for entry in report.converted if entry.kind == "linear")


def test_the_work_for_a_block_does_not_grow_with_the_model():
    model, calls = nn.Sequential(*(nn.TransformerEncoderLayer(64, 2, 64) for _ in range(6))), []
    model[0].linear1.register_forward_pre_hook(lambda *_: calls.append(1))
    nb.optimize(model, weight_format="4bit", example_inputs=[{"input": torch.randn(9, 64)}] * 5, include="*")
    assert len(calls) == 3 * 5 + 1  # floats, statistics and the output's error; then the layer's own


@pytest.mark.parametrize("offloaded", [False, True])
def test_a_model_that_stays_off_its_device(native, offloaded):
    model, inputs = tiny.place(tiny.flux(), "cpu", native.dtype)
    expected = tiny.run(model, inputs)
    if offloaded:
        model.enable_group_offload(torch.device(native.device), num_blocks_per_group=1)
    report = nb.optimize(
        model, weight_format="4bit", example_inputs=inputs, device=native.device, capture=False
    )
    assert all(parameter.is_cpu for parameter in model.parameters())
    assert report.output_error < 0.02
    assert error(tiny.run(model, inputs), expected) < 0.02


def test_a_layer_that_no_example_reaches_is_reported():
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU())
    model[1].spare = nn.Linear(64, 64)
    report = nb.optimize(model, weight_format="4bit", example_inputs={"input": torch.randn(9, 64)})
    assert ["no example reached" in entry.detail for entry in report.converted] == [False, True]


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"rounding": "best"}, "rounding"),
        ({"rounding": "pinned"}, "rounding"),
        ({"rounding": "compensated"}, "example_inputs"),
        ({"rounding": "searched", "weight_format": "fp8_row"}, "rounding"),
        ({"example_inputs": {}}, "example_inputs"),
        ({"example_inputs": {"input": torch.ones(0, 64)}}, "example_inputs"),
        ({"example_inputs": {"input": torch.full((2, 64), torch.nan)}}, "example_inputs"),
        ({"example_inputs": {"input": torch.full((2, 64), torch.inf)}}, "example_inputs"),
    ],
)
def test_bad_arguments_change_nothing(options, named):
    layer = nn.Linear(64, 64)
    with pytest.raises(ValueError, match=named):
        nb.optimize(layer, **{"weight_format": "4bit"} | options)
    assert type(layer) is nn.Linear
    assert not layer._forward_pre_hooks
