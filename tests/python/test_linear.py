import pytest
import torch
from measures import ACTIVATIONS, PAIRS, error, exact_linear

import narrowbit as nb


@pytest.mark.parametrize(("input_format", "format"), PAIRS)
@pytest.mark.parametrize(("m", "n", "k"), [(5, 2736, 3), (3, 40, 2880), (33, 136, 576)])
def test_every_pair_matches_float64(target, input_format, format, m, n, k):
    if input_format == "int8_group" and target.backend == "cuda":
        pytest.skip("int8_group inputs are for the CPU and Vulkan")
    if target.backend == "vulkan" and k != 576:
        pytest.skip("a software device compiles each shader slowly; tests/vulkan has the odd sizes")
    input, bias, weight = target.normal(m, k), target.normal(n), target.weight(torch.randn(n, k), format)
    operand = input if input_format is None else nb.quantize(input, input_format)
    expected = exact_linear(operand, weight, bias)
    assert error(target.linear(input, weight, bias, input_format=input_format), expected) < target.tolerance
    assert error(target.linear(operand, weight, bias, out_dtype=target.dtype), expected) < target.tolerance


@pytest.mark.parametrize("epilogue", ACTIVATIONS)
def test_epilogue_then_residual(target, epilogue):
    input, bias, residual = target.normal(2, 20, 64), target.normal(48), target.normal(2, 20, 48)
    weight = target.weight(torch.randn(48, 64) / 8, "int8_row")
    expected = ACTIVATIONS[epilogue](exact_linear(input, weight, bias)) + residual.cpu()
    assert (
        error(target.linear(input, weight, bias, epilogue=epilogue, residual=residual), expected)
        < target.tolerance
    )


def test_a_row_of_zeros_gives_the_bias(target):
    input, bias = target.put(torch.zeros(2, 64)), target.normal(16)
    out = target.linear(input, target.weight(torch.randn(16, 64), "int8_row"), bias, input_format="int8_row")
    assert torch.equal(out, bias.expand(2, 16))


def test_empty_sizes(target):
    bias = target.normal(16)
    assert target.linear(target.normal(0, 64), target.weight(torch.randn(16, 64), "fp8_row")).shape == (0, 16)
    assert target.linear(target.normal(3, 64), target.weight(torch.randn(0, 64), "fp8_row")).shape == (3, 0)
    out = target.linear(target.normal(3, 0), target.weight(torch.randn(16, 0), "fp8_row"), bias)
    assert torch.equal(out, bias.expand(3, 16))


def test_mxfp4_blocks_far_apart(target):
    values, input = torch.randn(16, 128), torch.randn(4, 128)
    values[:, :64] *= 2.0**40
    input[:, :64] = 0
    weight, input = target.weight(values, "mxfp4"), target.put(input)
    assert error(target.linear(input, weight), exact_linear(input, weight)) < target.tolerance


def test_sums_are_wider_than_f16(target):
    input = torch.full((16, 4096), 32, dtype=torch.float16, device=target.device)
    out = target.linear(input, target.weight(torch.ones(32, 4096), "mxfp4"), out_dtype=torch.float32)
    assert (out == 131072).all()


def int8_rows(codes, scale=1.0):
    return nb.QuantizedTensor(
        codes.to(torch.int8), torch.full((len(codes), 1), scale), "int8_row", codes.shape
    )


@pytest.mark.parametrize(("code", "expected"), [(127, 516128), (-128, 524288)])
def test_extreme_int8_codes(target, code, expected):
    operand = int8_rows(torch.full((16, 32), code))
    out = target.linear(operand.to(target.device), nb.pack(operand, target.backend), out_dtype=torch.float32)
    assert (out == expected).all()


@pytest.mark.parametrize("m", range(1, 10))
def test_tiny_f16(target, m):
    weight = nb.pack(int8_rows(torch.full((4, 8), -2), 0.5), target.backend)
    assert (target.linear(torch.ones(m, 8, dtype=torch.float16, device=target.device), weight) == -8).all()


def test_offsets_past_32_bits(native):
    # Untouched pages cost nothing on the CPU.
    input = torch.empty(65536, 34816, dtype=torch.bfloat16, device=native.device)[:, :32]
    input[-1] = torch.randn(32)
    weight = native.weight(torch.randn(16, 32), "int8_row")
    assert error(native.linear(input, weight)[-1], exact_linear(input[-1], weight)) < 5e-3


def test_repeats_are_identical(native):
    input, weight = native.normal(16, 8192), native.weight(torch.randn(1024, 8192), "fp8_row")
    first, *rest = (native.linear(input, weight, input_format="fp8_row") for _ in range(12))
    assert all(torch.equal(first, out) for out in rest)


VIEWS = {
    "vector": lambda x: x[0, 0, :32],
    "transposed": lambda x: x.transpose(1, 2)[..., :32],
    "sliced batch": lambda x: x[:, 1:4, :32],
    "every other column": lambda x: x[..., ::2],
    "unaligned": lambda x: x[..., 1:33],
    "broadcast": lambda x: x[0, :1, :32].expand(3, 5, 32),
    "overlapping": lambda x: x.flatten().unfold(0, 32, 8),
    "negated": lambda x: torch._neg_view(x[..., :32]),
    "six axes": lambda x: x.view(2, 2, 2, 2, 16, 32),
    "parameter": lambda x: torch.nn.Parameter(x[..., :32]),
}


@pytest.mark.parametrize("view", VIEWS)
def test_any_view_of_the_input(target, view):
    input, weight = VIEWS[view](target.normal(4, 32, 64)), target.weight(torch.randn(24, 32), "int8_row")
    assert error(target.linear(input, weight), exact_linear(input, weight)) < target.tolerance


def test_floats_at_an_odd_address():
    """As a mapped safetensors file gives them."""
    odd = torch.frombuffer(bytearray(1 + 4 * 16 * 32), dtype=torch.float32, offset=1).view(16, 32)
    odd.copy_(torch.randn(16, 32))
    weight = nb.quantize(odd, "int8_row")
    assert torch.equal(
        nb.linear(odd, weight, odd[0, :16]), nb.linear(odd.clone(), weight, odd[0, :16].clone())
    )


@pytest.mark.parametrize("shape", [(), (1,), (1, 24), (5, 1), (5, 24), (2, 5, 24)])
def test_bias_broadcasts(native, shape):
    input, bias, weight = (
        native.normal(2, 5, 32),
        native.normal(*shape),
        native.weight(torch.randn(24, 32), "int8_row"),
    )
    assert error(nb.linear(input, weight, bias), exact_linear(input, weight, bias)) < native.tolerance


@pytest.mark.parametrize("place", ["own", "columns of a buffer", "transposed", "input", "residual"])
def test_out(target, place):
    input, residual, weight = (
        target.normal(20, 32),
        target.normal(20, 32),
        target.weight(torch.randn(32, 32), "int8_row"),
    )
    expected, buffer = exact_linear(input, weight) + residual.cpu(), target.put(torch.zeros(20, 64))
    places = {
        "columns of a buffer": buffer[:, 32:],
        "transposed": target.normal(32, 20).T,
        "input": input,
        "residual": residual,
    }
    out = places.get(place, target.normal(20, 32))
    version = out._version
    assert target.linear(input, weight, residual=residual, out=out) is out
    assert error(out, expected) < target.tolerance
    assert out._version > version
    assert not buffer[:, :32].any()


def test_types_of_the_result(native):
    input, weight = native.normal(3, 32), native.weight(torch.randn(16, 32), "int8_row")
    assert nb.linear(nb.quantize(input, "int8_row"), weight).dtype == torch.bfloat16
    with torch.autocast(native.device, torch.float16):
        out = nb.linear(input.float(), weight, torch.ones(16, device=native.device))
    assert out.dtype == torch.float16
    assert error(out, exact_linear(input, weight) + 1) < 2e-3


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("leading", [(), (3,), (2, 0), (0, 2), (2, 1, 3, 1, 2)])
def test_the_result_is_laid_out_as_pytorchs(native, leading, inference):
    input, weight = native.normal(*leading, 64), native.weight(torch.randn(48, 64), "int8_row")
    with torch.inference_mode(inference):
        out, like = native.linear(input, weight), input.new_empty(*leading, 48)
        assert (out.shape, out.stride(), out.dtype) == (like.shape, like.stride(), like.dtype)
        assert out.is_inference() == inference
        assert out.untyped_storage().resizable()


def test_a_subclass_stays_one(native):
    class Tagged(torch.Tensor):
        pass

    input, weight = native.normal(3, 32), native.weight(torch.randn(16, 32), "int8_row")
    out = nb.linear(input.as_subclass(Tagged), weight)
    assert type(out) is Tagged
    assert torch.equal(out, nb.linear(input, weight))


def test_forward_takes_gradients_and_backward_raises(native):
    input, weight = native.normal(3, 32).requires_grad_(), native.weight(torch.randn(32, 32), "int8_row")
    out = nb.linear(input, weight)
    assert torch.equal(out, nb.linear(input.detach(), weight))
    with pytest.raises(RuntimeError, match="inference"):
        (out + input).sum().backward()


@pytest.mark.parametrize(
    ("changed", "exception", "named"),
    [
        ({"weight": torch.ones(4, 8)}, TypeError, "weight"),
        ({"weight": (2, 2, 4, 8)}, ValueError, "weight"),
        ({"input": torch.ones(3, 9)}, ValueError, "input"),
        ({"input": torch.ones(3, 8, dtype=torch.int64)}, TypeError, "input"),
        ({"input": torch.ones(())}, ValueError, "input"),
        ({"input": None}, TypeError, "input"),
        ({"input": [1.0]}, TypeError, "input"),
        ({"bias": torch.ones(5)}, ValueError, "bias"),
        ({"bias": 1.0}, TypeError, "bias"),
        ({"residual": torch.ones(4, 3)}, ValueError, "residual"),
        ({"residual": torch.ones(3, 4).half()}, TypeError, "residual"),
        ({"out": torch.ones(4, 3)}, ValueError, "out"),
        ({"out_dtype": torch.int32}, TypeError, "out"),
        ({"epilogue": "tanh"}, ValueError, "epilogue.*tanh"),
        ({"accumulate": 1}, TypeError, "accumulate"),
        ({"input_format": "fp9"}, ValueError, "input_format.*fp9"),
        ({"backend": "metal"}, ValueError, "backend.*metal"),
        ({"backend": "cuda"}, (ValueError, nb.UnsupportedError), "cuda"),
    ],
)
def test_errors_name_the_argument(changed, exception, named):
    arguments = {"input": torch.ones(3, 8), "weight": (4, 8), **changed}
    if isinstance(arguments["weight"], tuple):
        arguments["weight"] = nb.quantize(torch.ones(arguments["weight"]), "int8_row")
    with pytest.raises(exception, match=named):
        nb.linear(**arguments)


def test_tensors_on_two_devices(cuda):
    with pytest.raises(ValueError, match="bias"):
        nb.linear(cuda.normal(3, 32), cuda.weight(torch.ones(16, 32), "fp8_row"), torch.ones(16))


def test_a_weight_packed_for_another_back_end(target):
    input, weight = target.normal(3, 64), nb.pack(nb.quantize(torch.randn(24, 64), "int4_group"), "cpu")
    weight.data, weight.scales = weight.data.to(target.device), weight.scales.to(target.device)
    assert error(target.linear(input, weight), exact_linear(input, weight)) < target.tolerance


def test_a_vulkan_weight_chooses_its_back_end(vulkan):
    with nb.trace() as calls:
        nb.linear(vulkan.normal(3, 64), vulkan.weight(torch.randn(24, 64), "int8_row", backend="vulkan"))
    assert calls[-1].backend == "vulkan"


@pytest.mark.parametrize("input_format", [None, "int8_row"])
@pytest.mark.parametrize("rows", [1, 200])
def test_a_gated_product(native, rows, input_format):
    input, bias, up_bias = native.normal(rows, 256), native.normal(96), native.normal(96)
    gate, up = (native.weight(torch.randn(96, 256) / 16, "int8_row") for _ in range(2))
    operand = nb.quantize(input, input_format) if input_format else input
    expected = ACTIVATIONS["silu"](exact_linear(operand, gate, bias)) * exact_linear(operand, up, up_bias)
    for other in (up, up.unpack()):
        out = native.linear(
            input, gate, bias, input_format=input_format, epilogue="silu", up=other, up_bias=up_bias
        )
        assert error(out, expected) < 2 * native.tolerance


@pytest.mark.parametrize(
    ("options", "exception", "words"),
    [
        ({"up": torch.ones(16, 64)}, TypeError, "up must be"),
        ({"up": nb.quantize(torch.ones(16, 64), "fp8_row")}, ValueError, "up is"),
        ({"up": nb.quantize(torch.ones(8, 64), "int8_row")}, ValueError, "up is"),
        ({"up": None, "up_bias": torch.ones(16)}, ValueError, "up_bias"),
        ({"bias": torch.ones(16)}, ValueError, "up_bias"),
        ({"residual": torch.ones(2, 16)}, ValueError, "residual"),
    ],
)
def test_a_gated_product_refuses_what_does_not_pair(options, exception, words):
    weight = nb.quantize(torch.ones(16, 64), "int8_row")
    with pytest.raises(exception, match=words):
        nb.linear(torch.ones(2, 64), weight, **{"up": weight} | options)
