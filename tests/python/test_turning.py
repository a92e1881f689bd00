"""Tensors that are turned by a Hadamard matrix before they are rounded."""

import copy
import math
import pickle

import pytest
import torch
from measures import FORMATS, bits, error, exact_linear

import narrowbit as nb

SIZES = (32, 64, 128, 256)
FOUR_BITS = "uint4_group:64+bf16+h128"


def turned(values, size):
    matrix = torch.ones(1, 1, dtype=torch.float64)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1], [1, -1]], dtype=torch.float64), matrix)
    return (values.cpu().double().unflatten(-1, (-1, size)) @ matrix).flatten(-2) / size**0.5


def with_outliers(*shape):
    values = torch.randn(shape)
    values[..., 5] *= 60
    return values


@pytest.mark.parametrize("size", SIZES)
def test_the_codes_are_those_of_sylvesters_matrix(native, size):
    values = native.normal(3, 7, 512)
    quantized = nb.quantize(values, "int8_row", hadamard=size)
    assert (quantized.format, quantized.hadamard) == ("int8_row", size)
    stored = nb.QuantizedTensor(quantized.data, quantized.scales, "int8_row", values.shape)
    assert error(stored.dequantize(), turned(values, size)) < 0.01
    assert error(quantized.dequantize(), values) < 0.01


@pytest.mark.parametrize("format", FORMATS)
def test_every_back_end_turns_to_the_same_bits(target, format):
    values = target.normal(70, 384)
    expected = nb.quantize(values.cpu().float(), format, hadamard=128)
    actual = nb.quantize(values, format, hadamard=128, backend=target.backend)
    assert error(actual.dequantize(), values) < 0.14
    for name, part in expected.parts.items():
        assert torch.equal(bits(actual.parts[name]), bits(part))


def test_a_turn_spreads_outliers(native):
    values = native.put(with_outliers(16, 1024))
    plain, spread = (nb.quantize(values, "int8_row", hadamard=size).dequantize() for size in (None, 256))
    assert error(spread, values) < error(plain, values) / 4


def test_copies_keep_the_turn(target):
    quantized = nb.quantize(torch.randn(48, 256), "int4_group", group_size=64, hadamard=128)
    packed = nb.pack(quantized, target.backend)
    rebuilt = nb.QuantizedTensor.from_parts(quantized.parts, quantized.spelling, quantized.shape)
    pickled = pickle.loads(pickle.dumps(nb.pack(quantized, "cpu")))
    for each in (packed, packed.unpack(), packed.to("cpu"), copy.deepcopy(packed), pickled, rebuilt):
        assert (each.hadamard, each.group_size) == (128, 64)
        assert torch.equal(each.dequantize().cpu(), quantized.dequantize())


@pytest.mark.parametrize("rows", [1, 16, 130])
@pytest.mark.parametrize("format", ["int8_row", "int4_group:64"])
def test_linear_turns_a_float_input(target, format, rows):
    input, weight = (
        target.put(with_outliers(rows, 512)),
        target.weight(torch.randn(72, 512), format, hadamard=128),
    )
    assert error(target.linear(input, weight), exact_linear(input, weight)) < target.tolerance


@pytest.mark.parametrize("rows", [1, 16, 130])
def test_linear_turns_an_input_that_it_quantizes(target, rows):
    input = target.put(with_outliers(rows, 512))
    weight = target.weight(torch.randn(72, 512), "int8_row", hadamard=256)
    codes = nb.quantize(input, "int8_row", hadamard=256)
    expected = exact_linear(codes, weight)
    assert error(expected, exact_linear(input, weight)) < 0.01
    assert error(target.linear(input, weight, input_format="int8_row"), expected) < target.tolerance
    assert error(target.linear(codes, weight, out_dtype=target.dtype), expected) < target.tolerance


def test_a_turn_does_not_overflow_f16(target):
    input = target.put(torch.full((2, 256), 60000.0)).half()
    weight = target.weight(torch.randn(32, 256) / 1000, "int8_row", hadamard=256)
    assert error(target.linear(input, weight), exact_linear(input, weight)) < 5e-3


@pytest.mark.parametrize(
    ("format", "tokens"), [*(("int8_row+h128", tokens) for tokens in range(1, 6)), (FOUR_BITS, 1)]
)
@pytest.mark.parametrize("size", [1e-30, 1, 1e30])
def test_a_decoding_step_keeps_each_run_of_each_token_precise(cuda, format, tokens, size):
    """Each half of the weight's rows sees one half of a token, and one of those is far the larger."""
    input, floats = cuda.normal(tokens, 2048) * size, cuda.normal(512, 2048)
    input[:, :1024] *= 2.0**-16
    input[-1] *= 2.0**10
    floats[:256, 1024:] = floats[256:, :1024] = 0
    weight = nb.quantize(floats, format)
    out, expected = nb.linear(input, weight), exact_linear(input, weight)
    for found, right in zip(out.view(-1, 256), expected.view(-1, 256), strict=True):
        assert error(found.double() / size, right / size) < cuda.tolerance


@pytest.mark.parametrize(
    ("format", "tokens", "size"),
    [
        (FOUR_BITS, 1, 2.0**125),
        (FOUR_BITS, 1, 2.0**-123),
        ("int8_row+h128", 1, 2.0**-123),
        ("int8_row+h128", 4, 2.0**-123),
    ],
)
def test_a_decoding_step_takes_the_ends_of_bf16s_range(cuda, format, tokens, size):
    """Only a token's first nine runs are extreme. Half of the weight's rows see those, and half the rest."""
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("other cards run another kernel")
    input, floats = cuda.normal(tokens, 2048).abs(), cuda.normal(512, 2048)
    input[:, :1152] *= size
    floats[:256] *= size**-0.25
    floats[:256, 1152:] = floats[256:, :1152] = 0
    weight = nb.quantize(floats, format)
    out, expected = nb.linear(input, weight), exact_linear(input, weight)
    for found, right in zip(out.view(-1, 256), expected.view(-1, 256), strict=True):
        assert error(found.double().cpu() / right.norm(), right / right.norm()) < cuda.tolerance


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_token_that_is_not_finite_spoils_only_its_own_row(cuda, value):
    input, weight = cuda.normal(3, 2048), nb.quantize(cuda.normal(512, 2048), "int8_row+h32")
    before = nb.linear(input, weight)
    input[1, 1234] = value
    out = nb.linear(input, weight)
    assert torch.equal(out[::2], before[::2])
    assert not out[1].isfinite().any()
    assert not nb.linear(input[1:2], nb.quantize(cuda.normal(512, 2048), FOUR_BITS)).isfinite().any()


def test_compiled_calls_turn(native):
    weight = native.weight(torch.randn(24, 128), "int8_row", hadamard=64)

    def both(input):
        return nb.linear(input, weight), nb.linear(nb.quantize(input, "int8_row", hadamard=64), weight)

    input = native.normal(5, 128)
    compiled = torch.compile(both, backend="aot_eager", fullgraph=True)
    for actual, expected in zip(compiled(input), both(input), strict=True):
        assert torch.equal(actual, expected)


VALUES = torch.ones(4, 192)


def product(input, weight):
    return nb.linear(*(nb.quantize(VALUES, "int8_row", hadamard=size) for size in (input, weight)))


@pytest.mark.parametrize(
    ("call", "exception"),
    [
        (lambda: nb.quantize(VALUES, "int8_row", hadamard=128), ValueError),
        (lambda: nb.quantize(VALUES, "int8_row", hadamard=48), ValueError),
        (lambda: nb.quantize(VALUES, "int8_row", hadamard=0), ValueError),
        (lambda: nb.quantize(VALUES, "int8_row", hadamard=-64), ValueError),
        (lambda: nb.quantize(VALUES, "int8_row", hadamard=2**40), ValueError),
        (lambda: nb.quantize(VALUES, "int8_row", hadamard=True), TypeError),
        (lambda: nb.quantize(VALUES, "int8_row", hadamard=64.0), TypeError),
        (lambda: nb.quantize(VALUES, "int8_row+h32", hadamard=64), ValueError),
        (
            lambda: nb.QuantizedTensor(VALUES.char(), VALUES[:, :1], "int8_row", (4, 192), hadamard=128),
            ValueError,
        ),
        (lambda: product(32, 64), ValueError),
        (lambda: product(None, 64), ValueError),
        (lambda: product(64, None), ValueError),
        (lambda: nb.linear(VALUES, nb.quantize(VALUES, "int8_row"), input_format="int8_row+h64"), ValueError),
    ],
)
def test_errors_name_hadamard(call, exception):
    with pytest.raises(exception, match="hadamard"):
        call()


@pytest.mark.parametrize("rows", [40, 300, 1100])
@pytest.mark.parametrize("format", ["uint4_group:64+bf16", "int4_group:32"])
def test_four_bits_lose_little_more_as_int8(cuda, format, rows):
    weight = nb.quantize(cuda.put(with_outliers(520, 1024)), format, hadamard=128)
    input = nb.quantize(cuda.put(with_outliers(rows, 1024)), "int8_row", hadamard=128)
    expected = input.dequantize().double() @ weight.dequantize().double().T
    assert error(cuda.linear(input, weight), expected) < 0.012
