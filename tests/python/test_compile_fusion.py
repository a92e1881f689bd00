"""The rewrites that join a call with the work around it, and what each must leave alone."""

import pytest
import torch
import torch.nn.functional as F
from lowering import CODES_MAY_MOVE, WIDTH, Lowered, layer_norm, rms

import narrowbit as nb


@pytest.fixture
def layers():
    def layer(bias):
        weight = nb.quantize(torch.randn(WIDTH, WIDTH) / 8, "int8_row", hadamard=32)
        return lambda x, input_format="int8_group", **options: nb.linear(
            x, weight, bias, input_format=input_format, **options
        )

    return layer(torch.randn(WIDTH)), layer(torch.randn(WIDTH)), layer(None)


@pytest.mark.parametrize("overwritten", [False, True])
@pytest.mark.parametrize("format", ["int8_group", "int8_group:32"])
def test_calls_share_one_quantization_of_an_unchanged_input(check, layers, format, overwritten):
    def project(x):
        first = layers[0](x, format)
        if overwritten:
            x.mul_(3)
        return first * layers[1](x, format) * layers[2](x, "int8_row")

    assert len(check(project, torch.randn(5, WIDTH)).nodes("narrowbit::quantize")) == (not overwritten)


def test_only_calls_with_one_turn_share_codes_or_a_product(check):
    weights = [nb.quantize(torch.randn(WIDTH, WIDTH) / 8, "int8_row", hadamard=n) for n in (32, None, 64, 32)]

    def project(x):
        normed = layer_norm(x)
        gate, up, third, fourth = (nb.linear(normed, each, input_format="int8_row") for each in weights)
        return F.silu(gate) * up * third * fourth

    lowered = check(project, torch.randn(5, WIDTH), tolerance=CODES_MAY_MOVE)
    assert len(lowered.nodes("narrowbit::linear")) == 4
    assert lowered.only("quantize")["format"] == "int8_row+h32"


@pytest.mark.parametrize("swapped", [False, True])
def test_a_gate_and_its_up_projection_become_one_call(check, layers, swapped):
    def gated(x):
        gate, up, _ = layers
        return (up(x) * F.gelu(gate(x), approximate="tanh") if swapped else F.silu(gate(x)) * up(x)) + x

    call = check(gated, torch.randn(2, 5, WIDTH)).only("linear")
    assert call["epilogue"] == ("gelu_tanh" if swapped else "silu")
    assert call["up_bias"] is not None
    assert call["residual"] is None


def up_reused(gate, up, _, x):
    factor = up(x)
    return F.silu(gate(x)) * factor + factor.amax()


def input_changed_between(gate, up, _, x):
    activated = F.silu(gate(x))
    return activated * up(x.neg_())


NO_GATE = {
    "another input": lambda gate, up, _, x: F.silu(gate(x)) * up(x + 1),
    "another format": lambda gate, up, _, x: F.silu(gate(x)) * up(x, None),
    "one bias": lambda gate, _, bare, x: F.silu(gate(x)) * bare(x),
    "an epilogue": lambda gate, up, _, x: F.silu(gate(x)) * up(x, epilogue="relu"),
    "a residual": lambda gate, up, _, x: F.silu(gate(x, residual=x)) * up(x, residual=x),
    "a sum": lambda gate, up, _, x: F.silu(gate(x)) + up(x),
    "up reused": up_reused,
    "input changed between": input_changed_between,
}


@pytest.mark.parametrize("name", NO_GATE)
def test_what_is_not_a_gate(check, layers, name):
    lowered = check(lambda x: NO_GATE[name](*layers, x), torch.randn(5, WIDTH))
    assert len(lowered.nodes("narrowbit::linear")) == 2


def prologue(check, layers, make, dtype=torch.float32):
    """Lowers two layers on make(x, a tensor per column, a tensor per batch entry)."""

    def block(x, column, entry):
        y = make(x, column, entry)
        return layers[0](y) + layers[1](y)

    inputs = [torch.randn(shape).to(dtype) for shape in ((2, 5, WIDTH), (WIDTH,), (2, 1, WIDTH))]
    return check(block, *inputs, tolerance=CODES_MAY_MOVE if dtype == torch.float32 else 0.02)


PROLOGUES = {
    "layer weight bias": lambda x, column, _: layer_norm(x, column, -column, 0.5),
    "layer scale shift": lambda x, _, entry: layer_norm(x) * (1 + entry) + entry[:1],
    "layer scale": lambda x, _, entry: layer_norm(x) * (2 + entry),
    "rms scale shift": lambda x, *_: F.rms_norm(x, (WIDTH,), None, 0.5) * (1 + x.flip(0)) + x.flip(1),
    "layer shift": lambda x, *_: x + layer_norm(x),
    "rms weight": lambda x, column, _: column * rms(x.float()).to(x.dtype),
    "rms scale": lambda x, column, _: (rms(x.float()) * (1.0 + column.float())).type_as(x),
    "rms weight bias": lambda x, column, _: F.rms_norm(x, (WIDTH,), column, 0.5) + column,
    "gelu": lambda x, *_: F.gelu(x),
    "silu multiplier": lambda x, *_: x.flip(0) * F.silu(x),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", PROLOGUES)
def test_a_prologue_joins_the_quantization(check, layers, name, dtype):
    lowered = prologue(check, layers, PROLOGUES[name], dtype)
    call = lowered.only("transform")
    terms = [term for term in ("multiplier", "weight", "bias", "scale", "shift") if call[term] is not None]
    assert " ".join([call["norm"] or call["activation"], *terms]) == name
    assert call["input"].op == "placeholder"
    assert [each.op for each in lowered.calls] == ["quantize", "linear", "linear"]


def norm_reused(x, *_):
    normed = layer_norm(x)
    x.copy_(normed)
    return normed


def input_overwritten(x, *_):
    normed = layer_norm(x)
    x.abs_()
    return normed


def scale_overwritten(x, _, entry):
    scale = 1 + entry
    entry.neg_()
    return layer_norm(x) * scale


NO_PROLOGUE = {
    "two axes": lambda x, *_: F.layer_norm(x, (5, WIDTH)),
    "another axis": lambda x, *_: rms(x, 1),
    "another tensor's norm": lambda x, *_: x * torch.rsqrt(x.flip(0).pow(2).mean(-1, keepdim=True) + 0.5),
    "cubes": lambda x, *_: x * torch.rsqrt(x.pow(3).mean(-1, keepdim=True) + 9),
    "scale per token": lambda x, *_: layer_norm(x) * x[0],
    "scale that is computed per token": lambda x, column, _: layer_norm(x) * (1 + (column + x.flip(0))),
    "shift before scale": lambda x, _, entry: (layer_norm(x) + entry) * (1 + entry),
    "shift per token": lambda x, *_: layer_norm(x) + x[0],
    "shift that broadcasts the rows": lambda x, _, entry: layer_norm(x[:1]) + entry,
    "narrower step": lambda x, *_: layer_norm(x).half().float(),
    "multiplier that broadcasts": lambda x, column, _: F.silu(x) * column,
    "in place": lambda x, *_: x.add_(layer_norm(x)),
    "activation in place": lambda x, *_: F.silu(x, inplace=True),
    "one added in place": lambda x, _, entry: layer_norm(x) * entry.add_(1),
    "norm reused": norm_reused,
    "input overwritten": input_overwritten,
    "scale overwritten": scale_overwritten,
}


@pytest.mark.parametrize("name", NO_PROLOGUE)
def test_what_is_not_a_prologue(check, layers, name):
    assert not prologue(check, layers, NO_PROLOGUE[name]).nodes("narrowbit::transform")


def test_a_scale_that_gains_its_one_in_place_gains_it_once(check, layers):
    def modulate(x, scale):
        scale += 1
        return layers[0](layer_norm(x) * scale) + scale

    check(modulate, torch.randn(2, 5, WIDTH), torch.randn(2, 1, WIDTH))


def test_a_quantization_with_options_stays(check):
    def quantize(x):
        return nb.quantize(layer_norm(x), "int8_row", amax_limit=0.5).scales

    assert not check(quantize, torch.randn(5, WIDTH)).nodes("narrowbit::transform")


def test_a_norm_with_two_modulations_joins_both_quantizations(check, layers):
    def block(x, first, second):
        normed = layer_norm(x)
        return layers[0](normed * (1 + first)) * layers[1](normed * (1 + second) + first)

    inputs = torch.randn(2, 5, WIDTH), torch.randn(2, 1, WIDTH), torch.randn(2, 1, WIDTH)
    lowered = check(block, *inputs, tolerance=CODES_MAY_MOVE)
    assert len(lowered.nodes("narrowbit::transform")) == 2
    assert not lowered.nodes("layer_norm")


@pytest.mark.parametrize(
    ("join", "batch", "fused"),
    [
        (lambda x, y: torch.cat([x, y], -1), 2, True),
        (lambda x, y: torch.cat([y, x], -1), 2, True),
        (lambda x, y: torch.cat([x, y, x[:1]]), 2, True),
        (lambda x, y: torch.cat([x[:, :2], y, x], 1), 1, True),
        (lambda x, y: torch.cat([x, y], 1), 2, False),
        (lambda x, y: torch.cat([y, y], -1), 2, False),
        (lambda x, y: torch.cat([x[..., :3], y], -1), 2, False),
        (lambda x, y: torch.cat([x.double(), y], -1), 2, False),
        (lambda x, y: torch.cat([x, y], -1) * y.amax(), 2, False),
        (lambda x, y: torch.cat([x.neg_(), y], -1), 2, False),
    ],
)
def test_a_call_writes_into_a_concatenation(check, layers, join, batch, fused):
    lowered = check(lambda x: join(x, F.gelu(layers[0](x))), torch.randn(batch, 5, WIDTH))
    assert len(lowered.nodes("narrowbit::linear_among")) == fused


@pytest.mark.parametrize(
    ("again", "copies"),
    [(lambda x: x[:1], 1), (lambda x: x[1:], 2), (lambda x: x.neg_()[:1], 2), (lambda x: x[:1].clone(), 2)],
)
def test_the_same_values_are_copied_to_a_device_once(again, copies):
    lowered = Lowered("dynamo", lambda x: x[:1].to("meta") * again(x).to("meta"), torch.ones(2, 3))
    assert len(lowered.nodes("to")) == copies


def rejoined_and_written(x):
    joined = torch.cat([x[:, :2], x[:, 2:]], 1)
    x.neg_()
    return joined


@pytest.mark.parametrize(
    ("join", "same"),
    [
        (lambda x: torch.cat([x[:, :-2], x[:, -2:]], 1), True),
        (lambda x: torch.cat(x.chunk(2, -1), -1), True),
        (lambda x: torch.cat([x[:, 2:], x[:, :2]], 1), False),
        (lambda x: torch.cat([x[:, :2], x[:, 1:4]], 1), False),
        (lambda x: torch.cat([x[:, :2], x[:, 2:4]], 1), False),
        (lambda x: torch.cat([x[:, ::2], x[:, 1::2]], 1), False),
        (rejoined_and_written, False),
    ],
)
def test_slices_that_are_joined_again_are_their_tensor(check, layers, join, same):
    assert len(check(lambda x: layers[0](join(x)), torch.randn(2, 5, WIDTH)).nodes("cat")) == (not same)


@pytest.mark.parametrize(
    ("view", "copied"),
    [
        (lambda x: x[..., :WIDTH], False),
        (lambda x: x[:1, :3, :WIDTH], False),
        (lambda x: x[:, :3, :WIDTH], True),
        (lambda x: x[..., ::2], True),
        (lambda x: x[..., :WIDTH].transpose(0, 1), True),
    ],
)
def test_the_graph_lays_out_an_input_only_if_the_call_would(check, layers, view, copied):
    lowered = check(lambda x: layers[0](view(x)), torch.randn(2, 5, 2 * WIDTH))
    assert len(lowered.nodes("contiguous")) == copied
