"""The rewrites that join a call with the work around it, and what each must leave alone."""

import pytest
import torch
import torch.nn.functional as F
from lowering import TOKENS, Lowered
from measures import error

import narrowbit as nb
from narrowbit.graph.passes.nodes import value

WIDTH = 64
CODES_MAY_MOVE = 1e-3


@pytest.fixture
def layers():
    def layer(bias):
        weight = nb.quantize(torch.randn(WIDTH, WIDTH) / 8, "int8_row")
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


def layer_norm(x, *affine):
    return F.layer_norm(x, (WIDTH,), *affine)


def rms(x, axis=-1):
    return x * torch.rsqrt(x.pow(2).mean(axis, keepdim=True) + 0.5)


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
    "scale without its one": lambda x, _, entry: layer_norm(x) * entry,
    "scale of two": lambda x, _, entry: layer_norm(x) * (2 + entry),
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


@pytest.mark.parametrize(
    ("join", "fused"),
    [
        (lambda x, y: torch.cat([x, y], -1), True),
        (lambda x, y: torch.cat([y, x], -1), False),
        (lambda x, y: torch.cat([x, y], 1), False),
        (lambda x, y: torch.cat([x[..., :3], y], -1), False),
        (lambda x, y: torch.cat([x.double(), y], -1), False),
        (lambda x, y: torch.cat([x, y], -1) * y.amax(), False),
        (lambda x, y: torch.cat([x.neg_(), y], -1), False),
    ],
)
def test_a_call_writes_into_the_end_of_a_concatenation(check, layers, join, fused):
    lowered = check(lambda x: join(x, F.gelu(layers[0](x))), torch.randn(2, 5, WIDTH))
    assert len(lowered.nodes("narrowbit::linear_after")) == fused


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


def halves(x):
    return torch.cat((-x[..., WIDTH // 2 :], x[..., : WIDTH // 2]), dim=-1)


def interleaved(x):
    real, imaginary = x.reshape(*x.shape[:-1], -1, 2).unbind(-1)
    return torch.stack([-imaginary, real], dim=-1).flatten(3)


def rope(x, cos, sin, turn=halves):
    return (x.float() * cos + turn(x).float() * sin).to(x.dtype)


def in_pairs(x, cos, sin):
    first, second = x.unflatten(-1, (-1, 2)).unbind(-1)
    cos, sin, out = cos[..., 0::2], sin[..., 1::2], torch.empty_like(x)
    out[..., 0::2] = first * cos - second * sin
    out[..., 1::2] = first * sin + second * cos
    return out


def rotated(check, rotate, dtype=torch.float32):
    """Lowers attention on rotate(x [batch, tokens, heads, dim], a weight per head, cos, sin)."""

    def attend(q, k, *rest):
        query, key = (rotate(each, *rest).transpose(1, 2) for each in (q, k))
        return F.scaled_dot_product_attention(query, key, q.transpose(1, 2))

    heads = [torch.randn(2, TOKENS, 3, WIDTH).to(dtype) for _ in range(2)]
    tables = [torch.rand(TOKENS, 1, WIDTH) for _ in range(2)]
    tolerance = 1e-5 if dtype == torch.float32 else 0.02
    return check(attend, *heads, torch.rand(3, WIDTH).to(dtype), *tables, tolerance=tolerance)


def across_heads(x, weight):
    return F.rms_norm(x.flatten(2), (3 * WIDTH,), weight.flatten(), 0.5).unflatten(2, (3, -1))


# The norm's width, and the pairing.
ROTATIONS = {
    (None, "halves"): lambda x, _, *tables: rope(x, *tables),
    (WIDTH, "interleaved"): lambda x, weight, *tables: rope(weight[0] * rms(x), *tables, interleaved),
    (WIDTH, "halves"): lambda x, weight, cos, sin: rope(
        F.rms_norm(x, (WIDTH,), weight[0], 0.5).transpose(1, 2), cos[:, 0], sin[:, 0]
    ).permute(0, 2, 1, 3),
    (3 * WIDTH, None): lambda x, weight, *_: across_heads(x, weight),
    (3 * WIDTH, "interleaved"): lambda x, weight, *tables: in_pairs(across_heads(x, weight), *tables),
    (None, "interleaved"): lambda x, weight, *tables: rope(layer_norm(x, weight[0]), *tables, interleaved),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("expected", ROTATIONS, ids=str)
def test_attention_takes_in_the_norm_and_rope(check, expected, dtype):
    call = rotated(check, ROTATIONS[expected], dtype).only("rotated_attention")
    for side in ("query", "key"):
        weight = call[f"{side}_weight"]
        assert (weight and len(value(weight)), call[f"{side}_pairing"]) == expected


def table_overwritten(x, _, cos, sin):
    result = rope(x, cos, sin)
    cos.neg_()
    return result


def pairs_written_again(x, _, cos, sin):
    result = in_pairs(x, cos, sin)
    result[..., 0] = 1
    return result


NO_ROTATION = {
    "the other way": lambda x, _, *tables: rope(x, *tables, lambda x: -halves(x)),
    "other pairs": lambda x, _, *tables: rope(x, *tables, lambda x: halves(x).flip(-1)),
    "another tensor": lambda x, _, *tables: rope(x, *tables, lambda x: halves(x + 1)),
    "other heads": lambda x, _, *tables: rope(
        x, *tables, lambda x: halves(torch.cat([x[:, :, 1:], x[:, :, :1]], 2))
    ),
    "a table per head": lambda x, weight, _, sin: rope(x, weight, sin),
    "one angle for all channels": lambda x, _, cos, sin: rope(x, cos[..., :1], sin[..., :1]),
    "a norm with no weight": lambda x, *_: rms(x),
    "a weight per head": lambda x, weight, *_: rms(x) * weight,
    "a norm over tokens": lambda x, weight, *_: rms(x, 1) * weight[0],
    "table overwritten": table_overwritten,
    "pairs written again": pairs_written_again,
}


@pytest.mark.parametrize("name", NO_ROTATION)
def test_what_is_not_a_rotation(check, name):
    lowered = rotated(check, NO_ROTATION[name])
    assert all(
        node.args[-1] is node.args[-5] is None for node in lowered.nodes("narrowbit::rotated_attention")
    )


def test_keys_that_a_cache_keeps_are_rotated_outside():
    def attend(q, k, cos, sin):
        key = rope(k, cos, sin)
        return F.scaled_dot_product_attention(rope(q, cos, sin), key, k), key

    inputs = [torch.randn(2, 3, TOKENS, WIDTH) for _ in range(2)] + [
        torch.rand(TOKENS, WIDTH) for _ in range(2)
    ]
    lowered = Lowered("dynamo", attend, *inputs)
    call = lowered.only("rotated_attention")
    assert (call["query_pairing"], call["key_pairing"]) == ("halves", None)
    assert all(error(*pair) < 1e-5 for pair in zip(lowered.result, attend(*inputs), strict=True))
