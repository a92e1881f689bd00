import copy
import pickle

import pytest
import torch
from measures import FORMATS, bits, error

import narrowbit as nb

E4M3 = torch.float8_e4m3fn
STORAGE = {  # of a [2, 65, 161] tensor
    "fp8_tensor": (E4M3, 161, (1, 1), 0.04),
    "fp8_row": (E4M3, 161, (130, 1), 0.04),
    "fp8_group": (E4M3, 161, (130, 2), 0.04),
    "fp8_block": (E4M3, 161, (2, 2), 0.04),
    "mxfp8": (E4M3, 161, (130, 6), 0.04),
    "mxfp4": (torch.uint8, 81, (130, 6), 0.13),
    "int8_row": (torch.int8, 161, (130, 1), 0.01),
    "int8_group": (torch.int8, 161, (130, 2), 0.01),
    "int4_row": (torch.uint8, 81, (130, 1), 0.13),
    "int4_group": (torch.uint8, 81, (130, 2), 0.13),
}


@pytest.mark.parametrize("format", FORMATS)
def test_storage_and_round_trip(native, format):
    values = native.normal(2, 65, 161)
    quantized = nb.quantize(values, format)
    dtype, columns, scales_shape, budget = STORAGE[format]
    assert (quantized.data.dtype, quantized.data.shape) == (dtype, (2, 65, columns))
    assert quantized.scales.shape == scales_shape
    assert quantized.scales.dtype == (torch.uint8 if format.startswith("mx") else torch.float32)
    assert (quantized.format, quantized.shape) == (format, values.shape)
    assert error(quantized.dequantize(), values) < budget


@pytest.mark.parametrize("format", FORMATS)
def test_every_back_end_gives_the_same_bits(target, format):
    if target.backend == "cpu":
        values = torch.randn(161, 70).T
        expected = nb.quantize(values.contiguous(), format)
    else:
        values = target.normal(70, 161)
        expected = nb.quantize(values.cpu(), format)
    actual = nb.quantize(values, format, backend=target.backend)
    assert torch.equal(bits(actual.data), bits(expected.data))
    assert torch.equal(bits(actual.scales), bits(expected.scales))


def test_fp8_codes_are_pytorchs(native):
    values = native.normal(9, 200)
    quantized = nb.quantize(values, "fp8_row")
    scales = values.cpu().float().abs().amax(-1, keepdim=True) / 448
    assert torch.equal(quantized.scales.cpu(), scales)
    assert torch.equal(bits(quantized.data), bits((values.cpu().float() / scales).to(E4M3)))


@pytest.mark.parametrize("format", FORMATS)
def test_zeros_keep_a_finite_scale(native, format):
    quantized = nb.quantize(native.put(torch.zeros(3, 40)), format)
    assert quantized.scales.float().isfinite().all()
    assert not quantized.dequantize().any()


def test_mxfp4_rounds_ties_to_even(native):
    values = native.put(torch.tensor([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5]))
    assert nb.quantize(values, "mxfp4").dequantize().tolist() == [6, 0, 1, 1, 2, 2, 4, 4]


@pytest.mark.parametrize(
    ("rule", "expected"),
    [("floor", [127, 127, 127, 127]), (None, [127, 127, 127, 128]), ("ceil", [127, 127, 128, 128])],
)
def test_mx_scale_rules(native, rule, expected):
    values = native.put(torch.tensor([[5.5], [6], [6.5], [7]]))
    assert nb.quantize(values, "mxfp4", scale_rule=rule).scales.flatten().tolist() == expected


def test_scale_byte_zero_is_not_zero():
    data, scales = torch.tensor([[0x42]], dtype=torch.uint8), torch.zeros(1, 1, dtype=torch.uint8)
    assert nb.QuantizedTensor(data, scales, "mxfp4", (1, 2)).dequantize().tolist() == [[2.0**-127, 2.0**-126]]


def test_infinity_spoils_only_its_block(native):
    values = native.normal(2, 96)
    values[1, 40] = torch.inf
    expected = torch.zeros(2, 96, dtype=torch.bool)
    expected[1, 32:64] = True
    assert torch.equal(nb.quantize(values, "int8_group", group_size=32).dequantize().isnan().cpu(), expected)


def test_limit_and_given_scales(native):
    values = native.put(torch.tensor([[1000.0, 64.0]]))
    assert nb.quantize(values, "int8_row", amax_limit=127).data.tolist() == [[127, 64]]
    scales = torch.tensor([[8.0]], device=native.device)
    assert nb.quantize(values, "int8_row", scales=scales).data.tolist() == [[125, 8]]


@pytest.mark.parametrize("group_size", [32, 64, 128])
def test_bytes_from_elsewhere_keep_their_group_size(group_size):
    made = nb.quantize(torch.randn(5, 200), "int4_group", group_size=group_size)
    wrapped = nb.QuantizedTensor(made.data, made.scales, "int4_group", (5, 200))
    assert wrapped.group_size == group_size
    assert torch.equal(wrapped.dequantize(), made.dequantize())


@pytest.mark.parametrize("format", FORMATS)
def test_packing_is_exact_and_small(target, format):
    plain = nb.quantize(torch.randn(256, 512), format)
    packed = nb.pack(plain, target.backend)
    assert packed.nbytes <= 1.05 * plain.nbytes
    for copied in (packed.unpack(), nb.pack(packed, "cpu").unpack(), copy.deepcopy(packed).unpack()):
        assert torch.equal(bits(copied.data), bits(plain.data))
        assert torch.equal(bits(copied.scales), bits(plain.scales))


def test_pickle():
    packed = nb.pack(nb.quantize(torch.randn(5, 40), "int8_row"))
    assert torch.equal(pickle.loads(pickle.dumps(packed)).dequantize(), packed.dequantize())


def test_a_parameter_is_not_kept_alive():
    assert not nb.quantize(torch.nn.Linear(8, 8).weight, "fp8_row").data.requires_grad


CODES, SCALES = torch.zeros(4, 8, dtype=torch.int8), torch.ones(4, 1)


@pytest.mark.parametrize(
    ("call", "exception", "named"),
    [
        (lambda: nb.quantize(SCALES, "fp7"), ValueError, "format.*fp7"),
        (lambda: nb.quantize(SCALES, None), TypeError, "format"),
        (lambda: nb.quantize([1.0], "fp8_row"), TypeError, "input"),
        (lambda: nb.quantize(CODES, "fp8_row"), TypeError, "input"),
        (lambda: nb.quantize(SCALES.double(), "fp8_row"), TypeError, "input"),
        (lambda: nb.quantize(SCALES.to_sparse(), "fp8_row"), TypeError, "input"),
        (lambda: nb.quantize(SCALES[0, 0], "fp8_row"), ValueError, "input"),
        (lambda: nb.quantize(SCALES, "int8_group", group_size=48), ValueError, "group_size"),
        (lambda: nb.quantize(SCALES, "int8_group", group_size=0), ValueError, "group_size"),
        (lambda: nb.quantize(SCALES, "fp8_row", scale_rule="ceil"), ValueError, "scale_rule"),
        (lambda: nb.quantize(SCALES, "fp8_row", amax_limit=-1), ValueError, "amax_limit"),
        (lambda: nb.QuantizedTensor(CODES, SCALES[:3], "int8_row", (4, 8)), ValueError, "scales"),
        (lambda: nb.QuantizedTensor(CODES, SCALES.half(), "int8_row", (4, 8)), TypeError, "scales"),
        (lambda: nb.QuantizedTensor(CODES, SCALES, "fp8_row", (4, 8)), TypeError, "data"),
        (lambda: nb.QuantizedTensor(CODES, SCALES, "int8_row", (4, 9)), ValueError, "data"),
        (lambda: nb.pack(SCALES), TypeError, "weight"),
        (lambda: nb.pack(nb.quantize(SCALES, "int8_row"), "metal"), ValueError, "backend"),
    ],
)
def test_errors_name_the_argument(call, exception, named):
    with pytest.raises(exception, match=named):
        call()
