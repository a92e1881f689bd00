"""Linear layers on NaN and on scales far apart, in one operand at a time."""

import pytest
import torch
from measures import PAIRS, exact_linear

import narrowbit as nb

# On Hopper these take mma, wgmma on swapped operands, and a pass over the weight before the product.
ROWS = [5, 200, 1100]
N, K = 48, 256
MX_BLOCK = 32
MX_PAIRS = [pair for pair in PAIRS if pair[1].startswith("mx")]


@pytest.fixture(params=ROWS)
def rows(request):
    return request.param


def linear(target, input, weight, input_format, **options):
    if input_format == "int8_group" and target.backend == "cuda":
        pytest.skip("int8_group inputs are for the CPU and Vulkan")
    return target.linear(input, nb.pack(weight, target.backend), input_format=input_format, **options)


def operand(input, input_format):
    return input if input_format is None else nb.quantize(input, input_format)


def assert_each_line_is_close(target, out, expected, axis):
    """Lines differ in size by many binades, so an error over all of them would see only the largest."""
    errors = (out.cpu().double() - expected).norm(dim=axis)
    assert (errors <= 2 * target.tolerance * expected.norm(dim=axis)).all()


@pytest.mark.parametrize(("input_format", "format"), PAIRS)
@pytest.mark.parametrize("place", ["input", "weight", "up"])
def test_nan_reaches_only_the_outputs_that_use_it(native, rows, input_format, format, place):
    values = {"input": torch.randn(rows, K), "weight": torch.randn(N, K), "up": torch.randn(N, K)}
    values[place][3, 70] = torch.nan
    input = native.put(values["input"])
    weight, up = (nb.quantize(values[name], format) for name in ("weight", "up"))
    options = {"up": nb.pack(up, native.backend)} if place == "up" else {"residual": native.normal(rows, N)}
    expected = exact_linear(operand(input, input_format), up if place == "up" else weight).isnan()
    assert expected.any()
    assert torch.equal(linear(native, input, weight, input_format, **options).isnan().cpu(), expected)


def spread(rows):
    """Rows whose first block lies 0 to 47 binades above the rest, where the other operand has zeros."""
    values = torch.randn(rows, K)
    values[:, :MX_BLOCK] *= 2.0 ** (torch.arange(rows) % 48).unsqueeze(1)
    return values


def hollow(rows):
    values = torch.randn(rows, K)
    values[:, :MX_BLOCK] = 0
    return values


@pytest.mark.parametrize(("input_format", "format"), MX_PAIRS)
def test_every_distance_between_a_weights_scales(native, rows, input_format, format):
    input, weight = native.put(hollow(rows)), nb.quantize(spread(N), format)
    expected = exact_linear(operand(input, input_format), weight)
    assert_each_line_is_close(native, linear(native, input, weight, input_format), expected, axis=0)


@pytest.mark.parametrize(
    ("input_format", "format"), [pair for pair in MX_PAIRS if pair[0] in ("mxfp4", "mxfp8")]
)
def test_every_distance_between_an_inputs_scales(native, rows, input_format, format):
    input, weight = native.put(spread(rows)), nb.quantize(hollow(N), format)
    expected = exact_linear(operand(input, input_format), weight)
    assert_each_line_is_close(native, linear(native, input, weight, input_format), expected, axis=1)


@pytest.mark.parametrize(("input_format", "format"), MX_PAIRS)
@pytest.mark.parametrize("byte", [0, 200])
def test_the_scale_of_zero_codes_does_not_matter(native, rows, input_format, format, byte):
    values = hollow(N)
    values[7] = 0
    input, weight = native.normal(rows, K), nb.quantize(values, format)
    expected = exact_linear(operand(input, input_format), weight)
    scales = weight.scales.clone()
    scales[:, 0] = scales[7] = byte
    weight = nb.QuantizedTensor(weight.data, scales, format, weight.shape)
    assert_each_line_is_close(native, linear(native, input, weight, input_format), expected, axis=0)


@pytest.mark.parametrize("input_format", ["mxfp4", "mxfp8"])
@pytest.mark.parametrize("format", ["mxfp4", "mxfp8"])
def test_an_input_that_is_folded_in_registers(cuda, input_format, format):
    """Its rows have every distance between scales, blocks of zeros under any scale, and a NaN."""
    if torch.cuda.get_device_name() != "NVIDIA H100 80GB HBM3":
        pytest.skip("other cards may run another kernel")
    rows, columns = 8192, 4128  # K ends inside a step
    values = torch.randn(rows, columns)
    values[:, :MX_BLOCK] *= 2.0 ** (torch.arange(rows) % 48).unsqueeze(1)
    values[:96, -MX_BLOCK:] = 0
    values[100, 70] = torch.nan
    input = nb.quantize(cuda.put(values), input_format)
    input.scales[:48, -1], input.scales[48:96, -1] = 0, 200
    values = torch.randn(600, columns)
    values[:, :MX_BLOCK] = 0
    weight = nb.quantize(values, format)

    residual = cuda.normal(rows, 600)
    with nb.trace() as calls:
        out = cuda.linear(input, nb.pack(weight, "cuda"), residual=residual, accumulate="fast")
    assert calls[-1].kernel == "linear_wgmma_mx_input"
    expected = exact_linear(input, weight) + residual.cpu().double()
    assert torch.equal(out.isnan().cpu(), expected.isnan())
    errors = ((out.cpu().double() - expected).norm(dim=1) / expected.norm(dim=1)).nan_to_num()
    # From 2^8 apart, MXFP8's small blocks meet the subnormals, and keep only what fp8_row would.
    subnormal = (torch.arange(rows) % 48 > 8) & (input_format == "mxfp8")
    assert (errors <= torch.where(subnormal, 0.03, 2 * cuda.tolerance)).all()
