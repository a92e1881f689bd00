"""The formats that are for weights: uint4_group, nvfp4, and groups with 16-bit scales."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from measures import bits, error, exact_linear

import narrowbit as nb

E4M3 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
SPELLINGS = (
    "uint4_group",
    "uint4_group:64+bf16",
    "uint4_group:32+f16",
    "nvfp4",
    "int4_group:32+bf16",
    "int8_group+f16",
)
THREE_PARTS = ("uint4_group:64+bf16", "nvfp4")


def nibbles(data):
    return torch.stack([data & 15, data >> 4], -1).flatten(-2).long()


def same_parts(first, second):
    assert first.parts.keys() == second.parts.keys()
    return all(torch.equal(bits(part), bits(second.parts[name])) for name, part in first.parts.items())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_uint4_is_code_times_scale_plus_offset(dtype):
    data = torch.randint(256, (5, 64), dtype=torch.uint8)
    scales, offsets = torch.randn(2, 5, 4).to(dtype)
    weight = nb.QuantizedTensor(data, scales, "uint4_group", (5, 128), offsets=offsets)
    assert (weight.format, weight.group_size) == ("uint4_group", 32)
    expected = nibbles(data).view(5, 4, 32) * scales.double()[..., None] + offsets.double()[..., None]
    assert torch.equal(weight.dequantize(), expected.flatten(1).float())


@pytest.mark.parametrize("tensor_scale", [torch.tensor(0.3), torch.linspace(1, 2, 5)])
def test_nvfp4_is_code_times_both_scales(tensor_scale):
    data, scales = torch.randint(256, (5, 24), dtype=torch.uint8), (50 * torch.rand(5, 3)).to(E4M3)
    weight = nb.QuantizedTensor(data, scales, "nvfp4", (5, 48), tensor_scale=tensor_scale)
    expected = (E2M1[nibbles(data)].view(5, 3, 16) * scales.double()[..., None]).flatten(1)
    assert torch.equal(weight.dequantize(), (expected * tensor_scale.view(-1, 1)).float())


@pytest.mark.parametrize(
    ("format", "bits_each", "budget"),
    [
        ("uint4_group:64+bf16", 4.5, 0.095),
        ("nvfp4", 4.5, 0.1),
        ("int4_group:32+f16", 4.5, 0.1),
        ("int8_group+bf16", 8.125, 0.007),
    ],
)
def test_size_and_error(native, format, bits_each, budget):
    values = native.normal(2, 32, 512)
    quantized = nb.quantize(values, format)
    assert quantized.spelling == format
    assert 8 * quantized.nbytes / values.numel() == pytest.approx(bits_each, abs=0.002)
    assert error(quantized.dequantize(), values) < budget


def test_offsets_follow_a_group_that_is_far_from_zero(native):
    values = native.put(torch.randn(4, 100) + 20)
    assert (nb.quantize(values, "uint4_group:32").dequantize() - values).abs().max() < 0.25
    constant = native.put(torch.full((2, 70), -3.5))
    assert torch.equal(nb.quantize(constant, "uint4_group+bf16").dequantize(), constant.float())


@pytest.mark.parametrize("format", SPELLINGS)
def test_zeros_stay_and_an_infinity_spoils_only_its_block(native, format):
    assert not nb.quantize(native.put(torch.zeros(3, 40)), format).dequantize().any()
    values = native.normal(2, 384)
    values[1, 130] = torch.inf
    quantized = nb.quantize(values, format)
    expected = torch.zeros(2, 384, dtype=torch.bool)
    expected[1, 128 : 128 + 384 // quantized.scales.shape[1]] = True
    assert torch.equal(quantized.dequantize().isnan().cpu(), expected)


@pytest.mark.parametrize("shape", [(0, 32), (3, 0)])
@pytest.mark.parametrize("format", THREE_PARTS)
def test_empty_tensors(target, format, shape):
    values = target.normal(*shape)
    quantized = nb.quantize(values, format, backend=target.backend)
    assert same_parts(quantized, nb.quantize(values.cpu(), format))
    product = target.linear(target.normal(2, shape[1]), nb.pack(quantized, target.backend))
    assert torch.equal(product.cpu().float(), torch.zeros(2, shape[0]))


@pytest.mark.parametrize("format", [*SPELLINGS, "nvfp4+h32", "uint4_group:64+f16+h32"])
def test_every_back_end_gives_the_same_bits(target, format):
    values = target.normal(70, 160 if "+h" in format else 161)
    expected = nb.quantize(values.cpu().float(), format)
    assert same_parts(nb.quantize(values, format, backend=target.backend), expected)


@pytest.mark.parametrize("format", SPELLINGS)
def test_copies_keep_every_part(target, format):
    plain = nb.quantize(torch.randn(37, 200), format)
    packed = nb.pack(plain, target.backend)
    rebuilt = nb.QuantizedTensor.from_parts(plain.parts, plain.format, plain.shape)
    for each in (packed, copy.deepcopy(packed), pickle.loads(pickle.dumps(nb.pack(packed, "cpu"))), rebuilt):
        assert each.spelling == format
        assert same_parts(each.unpack(), plain)
    assert torch.equal(packed.dequantize().cpu(), plain.dequantize())


@pytest.mark.parametrize(("rows", "columns"), [(1, 1024), (16, 576), (70, 301), (300, 512)])
@pytest.mark.parametrize("format", SPELLINGS)
def test_linear(target, format, rows, columns):
    input, bias = target.normal(rows, columns), target.normal(72)
    weight = target.weight(torch.randn(72, columns) + 0.3, format)
    assert error(target.linear(input, weight, bias), exact_linear(input, weight, bias)) < target.tolerance


@pytest.mark.parametrize("rows", [2, 40, 300])
def test_each_row_may_have_its_own_tensor_scale(target, rows):
    parts = nb.quantize(torch.randn(40, 256), "nvfp4").parts
    parts["tensor_scale"] = parts["tensor_scale"] * torch.linspace(1, 3, 40)[:, None]
    plain = nb.QuantizedTensor.from_parts(parts, "nvfp4", (40, 256))
    input, weight = target.normal(rows, 256), nb.pack(plain, target.backend)
    assert same_parts(weight.unpack(), plain)
    assert error(target.linear(input, weight), exact_linear(input, plain)) < target.tolerance


@pytest.mark.parametrize("rows", [3, 40, 300])
@pytest.mark.parametrize("format", THREE_PARTS)
def test_a_gate_and_its_up_weight_have_their_own_parts(native, format, rows):
    input = native.normal(rows, 256)
    gate, up = (native.weight(torch.randn(48, 256) * scale + scale / 2, format) for scale in (0.05, 0.3))
    expected = F.silu(exact_linear(input, gate)) * exact_linear(input, up)
    assert error(nb.linear(input, gate, up=up, epilogue="silu"), expected) < 2 * native.tolerance


@pytest.mark.parametrize("rows", [1, 12, 300])
@pytest.mark.parametrize("size", [1e-30, 1e30])
@pytest.mark.parametrize("format", THREE_PARTS)
def test_the_whole_range_of_bf16(native, format, size, rows):
    input, weight = (
        native.put(torch.randn(rows, 512) * size),
        native.weight(torch.randn(32, 512) / size, format),
    )
    assert error(nb.linear(input, weight), exact_linear(input, weight)) < native.tolerance


@pytest.mark.parametrize("format", THREE_PARTS)
def test_a_layer_keeps_its_parts(native, format):
    def model():
        layers = torch.nn.Sequential(torch.nn.Linear(256, 256)).to(native.device, native.dtype)
        nb.optimize(layers, weight_format=format, input_format=None, capture=False)
        return layers

    first, second, input = model(), model(), native.normal(3, 256)
    assert first[0].quantized.spelling == format
    second.load_state_dict(first.state_dict())
    with torch.no_grad():
        assert torch.equal(second(input), first(input))
        assert error(first(input), exact_linear(input, first[0].quantized, first[0].bias)) < native.tolerance
    assert same_parts(second.half().to(native.dtype)[0].quantized.unpack(), first[0].quantized.unpack())


@pytest.mark.parametrize("format", THREE_PARTS)
def test_compiled(native, format):
    def product(input, values):
        weight = nb.quantize(values, format)
        return nb.linear(input, weight), weight.dequantize()

    operands = native.normal(5, 128), native.normal(24, 128)
    compiled = torch.compile(product, backend="aot_eager", fullgraph=True)
    for actual, expected in zip(compiled(*operands), product(*operands), strict=True):
        assert torch.equal(actual, expected)


VALUES, DATA, SCALES = torch.ones(4, 64), torch.zeros(4, 32, dtype=torch.uint8), torch.ones(4, 2)
FP8_SCALES = torch.ones(4, 4).to(E4M3)


def wrap(format, scales=SCALES, **parts):
    return nb.QuantizedTensor(DATA, scales, format, (4, 64), **parts)


@pytest.mark.parametrize(
    ("call", "exception", "named"),
    [
        (lambda: wrap("uint4_group"), ValueError, "offsets"),
        (lambda: wrap("uint4_group", offsets=SCALES[:3]), ValueError, "offsets"),
        (lambda: wrap("uint4_group", offsets=SCALES.half()), TypeError, "offsets"),
        (lambda: wrap("uint4_group", offsets=[1.0]), TypeError, "offsets"),
        (lambda: wrap("int4_group", offsets=SCALES), ValueError, "offsets"),
        (lambda: wrap("int4_group+f16", SCALES.bfloat16()), TypeError, "scales"),
        (lambda: wrap("uint4_group", offsets=SCALES, tensor_scale=SCALES[0, 0]), ValueError, "tensor_scale"),
        (lambda: wrap("nvfp4", FP8_SCALES), ValueError, "tensor_scale"),
        (lambda: wrap("nvfp4", FP8_SCALES, tensor_scale=torch.ones(3)), ValueError, "tensor_scale"),
        (lambda: wrap("nvfp4", FP8_SCALES, tensor_scale=torch.ones(1).half()), TypeError, "tensor_scale"),
        (lambda: wrap("nvfp4", torch.ones(4, 4), tensor_scale=torch.ones(1)), TypeError, "scales"),
        (
            lambda: nb.QuantizedTensor.from_parts({"data": DATA, "scales": SCALES}, "uint4_group", (4, 64)),
            ValueError,
            "parts",
        ),
        (lambda: nb.quantize(VALUES, "uint4_group:32", scales=SCALES), ValueError, "scales"),
        (lambda: nb.quantize(VALUES, "int8_row+bf16"), ValueError, "format"),
        (lambda: nb.quantize(VALUES, "int4_group+f8"), ValueError, "format"),
        (lambda: nb.quantize(VALUES, "nvfp4", group_size=32), ValueError, "group_size"),
        (lambda: nb.quantize(VALUES, "nvfp4", scale_rule="ceil"), ValueError, "scale_rule"),
        (
            lambda: nb.linear(*[nb.quantize(VALUES, "uint4_group")] * 2),
            nb.UnsupportedError,
            "only as a weight",
        ),
        (
            lambda: nb.linear(VALUES, nb.quantize(VALUES, "nvfp4"), input_format="nvfp4"),
            nb.UnsupportedError,
            "only as a weight",
        ),
    ],
)
def test_errors_name_the_argument(call, exception, named):
    with pytest.raises(exception, match=named):
        call()
