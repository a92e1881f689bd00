"""Gates, fused layers, written-out activations and low-rank branches, and what each must leave alone."""

import math

import pytest
import torch
import torch.nn.functional as F
from lowering import CODES_MAY_MOVE, WIDTH, Lowered, layer_norm, lowered_and_equal
from measures import error

import narrowbit as nb
from narrowbit.graph.passes import padding
from narrowbit.graph.passes.nodes import operands, value

RANK = 8


def layer(rows=WIDTH, format="int8_row+h32", input_format="int8_row", packed=False, dtype=torch.float32):
    weight, bias = nb.quantize(torch.randn(rows, WIDTH) / 8, format), torch.randn(rows).to(dtype)
    weight = nb.pack(weight, "cpu") if packed else weight
    return lambda x: nb.linear(x, weight, bias, input_format=input_format)


GATED = {
    "per column": lambda x, y, gate: x + gate[0, 0] * y,
    "one entry": lambda x, y, gate: F.dropout(y, 0.0) * gate[:1] + x,
    "a number": lambda x, y, _: x + y * -0.22,
    "zero": lambda x, y, gate: x + y * (gate[:1] * 0),
    "addcmul": lambda x, y, gate: torch.addcmul(x, gate[:1], y),
    "in f32": lambda x, y, gate: (x.float() + y.float() * gate[:1].float()).type_as(x),
    "divided by one": lambda x, y, _: y / 1.0 + x,
}


def gated(check, combine, project, dtype=torch.float32):
    inputs = torch.randn(2, 5, WIDTH).to(dtype), torch.randn(2, 1, WIDTH).to(dtype)
    tolerance = 1e-5 if dtype == torch.float32 else 0.01
    return check(lambda x, gate: combine(x, project(x), gate), *inputs, tolerance=tolerance).only("linear")


@pytest.mark.parametrize("name", GATED)
def test_a_gated_residual_joins_the_epilogue(check, name):
    dtype = torch.bfloat16 if name == "in f32" else torch.float32
    call = gated(check, GATED[name], layer(dtype=dtype), dtype)
    assert call["residual"] is call["input"]


def gate_overwritten(x, y, gate):
    product = y * gate[:1]
    gate.neg_()
    return x + product


NOT_GATED = {
    "per entry": lambda x, y, gate: x + y * gate,
    "per row": lambda x, y, _: x + y * x[..., :1],
    "product reused": lambda x, y, gate: (x + (product := y * gate[:1])) * product,
    "result reused": lambda x, y, gate: y + y * gate[:1],
    "after an activation": lambda x, y, gate: x + y.relu().relu() * gate[:1],
    "the residual is gated": lambda x, y, gate: (y + x[:1]) * gate[:1],
    "sum in place": lambda x, y, gate: x.add_(y * gate[:1]),
    "wider": lambda x, y, gate: x + y * gate[:1].double(),
    "gate overwritten": gate_overwritten,
}


@pytest.mark.parametrize("name", NOT_GATED)
def test_what_is_not_a_gated_residual(check, name):
    assert gated(check, NOT_GATED[name], layer())["residual"] is None


@pytest.mark.parametrize(
    "options", [{"packed": True}, {"format": "fp8_tensor", "input_format": None}], ids=str
)
def test_a_gate_needs_a_plain_scale_for_each_row(check, options):
    assert gated(check, GATED["per column"], layer(**options))["residual"] is None


def beside_others(y):
    others, both = y.split([2 * WIDTH, 2 * WIDTH], -1)
    first, second = others.chunk(2, -1)
    return (F.silu(both[..., :WIDTH]) * both[..., WIDTH:]) + first.view(2, 5, 2, -1).flip(2).flatten(
        2
    ) * second


def between_others(y):
    first, gate, up, last = y.chunk(4, -1)
    return F.silu(gate) * up * first * last


def gate_reused(y):
    gate, up = y.chunk(2, -1)
    return F.silu(gate) * up + gate


def copy_written(y):
    other, gate, up = y[..., WIDTH:].chunk(3, -1)
    return other.contiguous().mul_(2) + other + F.silu(gate) * up


# The rows of each call, and whether it is gated.
FUSED = {
    "gate first": (lambda y: F.silu(y[..., : 2 * WIDTH]) * y[..., 2 * WIDTH :], [(2 * WIDTH, True)]),
    "gate last": (lambda y: (parts := y.chunk(2, -1))[0] * F.gelu(parts[1]), [(2 * WIDTH, True)]),
    "beside others": (beside_others, [(2 * WIDTH, False), (WIDTH, True)]),
    "between others": (between_others, None),
    "gate reused": (gate_reused, None),
    "a copy of the others is written": (copy_written, None),
    "whole reused": (lambda y: F.silu(y[..., :WIDTH]) * y[..., -WIDTH:] * y.amax(), None),
    "overlapping": (lambda y: F.silu(y[..., :WIDTH]) * y[..., 16 : WIDTH + 16], None),
    "interleaved": (lambda y: F.silu(y[..., ::2]) * y[..., 1::2], None),
    "rows": (lambda y: F.silu(y[:1]) * y[1:], None),
    "unaligned": (lambda y: F.silu(y[..., :20]) * y[..., 20:40], None),
}


def split(check, use, project):
    lowered = check(lambda x: use(project(x)), torch.randn(2, 5, WIDTH))
    return [
        (call["rows"], bool(call["up_data"])) for call in map(operands, lowered.nodes("narrowbit::linear"))
    ]


@pytest.mark.parametrize("name", FUSED)
def test_a_layer_that_holds_a_gate_and_its_up_projection(check, name):
    use, calls = FUSED[name]
    assert split(check, use, layer(4 * WIDTH)) == (calls or [(4 * WIDTH, False)])


@pytest.mark.parametrize(
    ("format", "packed", "gated"),
    [
        ("int4_group", False, True),
        ("fp8_block", False, True),
        ("fp8_tensor", False, True),
        ("int8_row", True, False),
    ],
)
def test_a_weights_rows_are_cut_with_their_scales(format, packed, gated):
    def check(*given):
        return lowered_and_equal("dynamo", *given)

    assert split(check, FUSED["gate last"][0], layer(4 * WIDTH, format, None, packed))[0][1] == gated


@pytest.mark.parametrize(
    ("format", "tokens", "width"),
    [("int8_row", 256, 64), ("fp8_row", 256, 64), ("int8_row", 5, 42), ("int4_row", 256, 42)],
)
def test_unaligned_layers_are_padded_for_many_tokens(check, monkeypatch, format, tokens, width):
    monkeypatch.setattr(padding, "DEVICE_TYPE", "cpu")
    (gate, up, down), bias = (nb.quantize(torch.randn(42, 42), format) for _ in range(3)), torch.randn(42)

    def block(x):
        return (x + nb.linear(F.silu(nb.linear(x, gate, bias)) * nb.linear(x, up, -bias), down)).view(-1)

    calls = map(operands, check(block, torch.randn(tokens, 42)).nodes("narrowbit::linear"))
    assert [(call["rows"] % 4 == 0, call["columns"]) for call in calls] == [(width == 64, width)] * 2


@pytest.mark.parametrize("reused", [False, True])
def test_a_layer_writes_the_padding_that_the_next_one_needs(check, monkeypatch, reused):
    monkeypatch.setattr(padding, "DEVICE_TYPE", "cpu")
    widen, narrow = layer(48), nb.quantize(torch.randn(WIDTH, 48), "int8_row")

    def block(x):
        wide = F.dropout(F.gelu(widen(x)), 0.0)
        return nb.linear(wide, narrow) * (wide.amax() if reused else 2)

    lowered = check(block, torch.randn(256, WIDTH))
    first, second = map(operands, lowered.nodes("narrowbit::linear"))
    assert (first["rows"], second["columns"]) == (48 if reused else 64, 64)


def gelu_tanh(x, cubic=0.044715):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2 / math.pi) * (x + cubic * torch.pow(x, 3.0))))


FORMULAS = {
    "tanh": (gelu_tanh, "gelu_tanh"),
    "erf": (lambda x: x * 0.5 * (1 + torch.erf(x / math.sqrt(2))), "gelu"),
    "sigmoid": (lambda x: x.sigmoid() * x, "silu"),
    "quick": (lambda x: x * torch.sigmoid(1.702 * x), "silu"),
    "another constant": (lambda x: gelu_tanh(x, 0.045), None),
    "another slope": (lambda x: x * torch.sigmoid(1.7 * x), None),
    "another tensor": (lambda x: x * torch.sigmoid(x.flip(0)), None),
    "a step reused": (lambda x: (x * (curve := x.sigmoid())) + curve, None),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_a_written_out_activation_joins_the_epilogue(check, name):
    (formula, epilogue), first, second = FORMULAS[name], layer(), layer()
    lowered = check(lambda x: second(formula(first(x))), torch.randn(5, WIDTH), tolerance=CODES_MAY_MOVE)
    calls = lowered.nodes("narrowbit::linear")
    assert operands(calls[0])["epilogue"] == epilogue
    assert (operands(calls[1])["input"] is calls[0]) == bool(epilogue)


def test_a_gate_that_is_activated_in_f32(check):
    gate, up = layer(dtype=torch.bfloat16), layer(dtype=torch.bfloat16)
    x = torch.randn(5, WIDTH).bfloat16()
    lowered = check(lambda x: F.silu(gate(x).float()).to(x.dtype) * up(x), x, tolerance=0.01)
    assert lowered.only("linear")["epilogue"] == "silu"


def branch(x, down, up):
    return F.linear(F.linear(x, down), up)


def factors(dtype=torch.float32, rank=RANK):
    return (torch.randn(rank, WIDTH) / 8).to(dtype), (torch.randn(WIDTH, rank) / 8).to(dtype)


@pytest.mark.parametrize("adapters", [torch.bfloat16, torch.float32])
def test_branches_become_one_and_start_from_their_layers_codes(check, adapters):
    layers = [layer(dtype=torch.bfloat16) for _ in range(2)]

    def adapted(project, x, down, up, other_down, other_up):
        result, wide = project(x), x if adapters == x.dtype else x.to(adapters)
        result = result + branch(wide, down, up) * 0.5
        return (result + branch(wide, other_down, other_up) * -2.0).to(x.dtype)

    def block(x, *matrices):
        normed = layer_norm(x)
        return adapted(layers[0], normed, *matrices[:4]) * adapted(layers[1], normed, *matrices[4:])

    x = torch.randn(2, 5, WIDTH).bfloat16()
    lowered = check(block, x, *(matrix for _ in range(4) for matrix in factors(adapters)), tolerance=0.015)
    assert [operands(call)["rows"] for call in lowered.nodes("narrowbit::linear")] == [4 * RANK, WIDTH, WIDTH]
    assert not lowered.nodes("linear")
    assert not lowered.nodes("layer_norm")


# Each takes an input and two layers with branches. The number is that of the calls that are left.
WITH_BRANCHES = {
    "activation": (lambda x, first, _: F.gelu(first(x)), 1),
    "gated residual": (lambda x, first, _: x + first(x) * x[0], 1),
    "gate": (lambda x, first, second: F.silu(first(x).to(x.dtype)) * second(x).to(x.dtype), 1),
    "gate in one layer": (lambda x, first, _: F.silu((y := first(x))[:, :32]) * y[:, 32:], 1),
    "quick GELU": (lambda x, first, second: second((y := first(x)) * torch.sigmoid(1.702 * y)), 2),
}


def with_branches(check, use, rank=RANK):
    layers = layer(), layer()

    def block(x, *low):
        return use(
            x, lambda x: layers[0](x) + branch(x, *low[:2]), lambda x: layers[1](x) + branch(x, *low[2:])
        )

    lowered = check(block, torch.randn(5, WIDTH), *factors(rank=rank), *factors(rank=rank), tolerance=0.02)
    return lowered, [operands(call) for call in lowered.nodes("narrowbit::linear")]


@pytest.mark.parametrize("name", WITH_BRANCHES)
def test_a_layer_with_a_branch_gets_the_other_fusions(check, name):
    use, count = WITH_BRANCHES[name]
    lowered, calls = with_branches(check, use, rank=4)
    assert [bool(call["branch_up"]) for call in calls] == [True] * count
    assert calls[0]["epilogue"] or calls[0]["residual"]
    assert not lowered.nodes("linear")


def test_a_branch_leaves_no_room_for_both_an_activation_and_a_residual(check):
    _, (call,) = with_branches(check, lambda x, first, _: F.gelu(first(x)) + x)
    assert (call["epilogue"], call["residual"]) == ("gelu", None)


def test_a_branch_joins_the_one_that_a_call_has(check):
    weight = nb.quantize(torch.randn(WIDTH, WIDTH) / 8, "int8_row+h32")

    def block(x, *low):
        return nb.linear(x, weight, branch=low[:2], input_format="int8_row") + branch(x, *low[2:])

    lowered = check(block, torch.randn(5, WIDTH), *factors(), *factors(), tolerance=0.015)
    assert value(lowered.only("linear")["branch_up"]).shape == (WIDTH, 2 * RANK)


def test_a_branch_on_a_weight_only_layer_stays_in_floats(check):
    project = layer(input_format=None)
    lowered = check(lambda x, *low: project(x) + 3 * branch(x, *low), torch.randn(5, WIDTH), *factors())
    assert lowered.only("linear")["residual"] is lowered.nodes("linear")[1]


def test_a_branchs_scale_may_be_symbolic():
    project, inputs = layer(), (torch.randn(5, WIDTH), *factors())

    def adapted(x, down, up, scale):
        return project(x) + branch(x, down, up) * scale

    lowered = Lowered("dynamo", adapted, *inputs, 0.5, dynamic=True)
    assert error(lowered.run(*inputs, 3.0), adapted(*inputs, 3.0)) < 0.01


def input_overwritten(y, x, down, up):
    low = F.linear(x, down)
    x.neg_()
    return y + F.linear(low, up) * 2


NO_BRANCH = {
    "another input": lambda y, x, *low: y + branch(x + 1, *low) * 2,
    "a bias": lambda y, x, down, up: y + F.linear(F.linear(x, down), up, up[:, 0]) * 2,
    "an activation": lambda y, x, down, up: y + F.linear(F.linear(x, down).relu(), up) * 2,
    "reused": lambda y, x, down, up: (y + F.linear(low := F.linear(x, down), up) * 2) * low.amax(),
    "subtracted": lambda y, x, *low: y - branch(x, *low),
    "one column": lambda y, x, down, up: y + branch(x, down, up[:1]) * 2,
    "input overwritten": input_overwritten,
}


@pytest.mark.parametrize("name", NO_BRANCH)
def test_what_is_not_a_branch(check, name):
    project = layer()
    lowered = check(lambda x, *low: NO_BRANCH[name](project(x), x, *low), torch.randn(5, WIDTH), *factors())
    assert (len(lowered.nodes("narrowbit::linear")), len(lowered.nodes("linear"))) == (1, 2)


def test_an_epilogue_keeps_the_memory_order_that_a_view_needs():
    project = layer()

    def block(x):
        return F.gelu(project(x).contiguous(memory_format=torch.channels_last)).permute(0, 2, 3, 1).view(-1)

    assert (
        lowered_and_equal("dynamo", block, torch.randn(2, 5, 3, WIDTH)).only("linear")["epilogue"] == "gelu"
    )
