"""A linear call's low-rank branch, and the norm that graph passes put before it."""

import pytest
import torch
import torch.nn.functional as F
from measures import error, exact_linear

import narrowbit as nb

N, K = 136, 256


def operands(target, rank, rows=70, weights=1):
    """A branch as large as the product itself."""
    weight = nb.quantize(target.normal(N, K) / 16, "int8_row", hadamard=128)
    return (
        target.normal(rows, K),
        weight,
        target.normal(rank, K) / 16,
        target.normal(weights * N, rank) / rank**0.5,
    )


def exact(input, weight, down, up):
    input, down, up = (each.cpu().double() for each in (input, down, up))
    return input @ weight.dequantize().cpu().double().T + input @ down.T @ up.T


@pytest.mark.parametrize("rank", [1, 4, 32, 72])
@pytest.mark.parametrize("input_format", [None, "int8_row"])
def test_a_branch_is_added_to_the_product(target, rank, input_format):
    input, weight, down, up = operands(target, rank)
    residual = target.normal(70, N)
    result = nb.linear(
        input, weight, branch=(down, up), residual=residual, input_format=input_format, backend=target.backend
    )
    assert error(result, exact(input, weight, down, up) + residual.cpu()) < 0.015


def test_a_branch_comes_before_the_activation_and_the_gate(target):
    input, weight, down, up = operands(target, 32, weights=2)
    codes = nb.quantize(input, "int8_row", hadamard=128)
    first, second = (exact(input, weight, down, half) for half in up.chunk(2))
    options = {"out_dtype": target.dtype, "backend": target.backend}
    activated = nb.linear(codes, weight, branch=(down, up[:N]), epilogue="relu", **options)
    assert error(activated, F.relu(first)) < 0.015
    gated = nb.linear(codes, weight, branch=(down, up), epilogue="silu", up=weight, **options)
    assert error(gated, F.silu(first) * second) < 0.025


def test_a_branch_of_rank_zero_adds_nothing(native):
    input, weight, down, up = operands(native, 8)
    assert torch.equal(nb.linear(input, weight, branch=(down[:0], up[:, :0])), nb.linear(input, weight))


def test_a_branch_that_does_not_fit_is_refused(native):
    input, weight, down, up = operands(native, 8)
    with pytest.raises(ValueError, match="branch_down"):
        nb.linear(input, weight, branch=(down[:, :128], up))
    with pytest.raises(ValueError, match="branch_up"):
        nb.linear(input, weight, branch=(down, up[:, :4]))
    with pytest.raises(ValueError, match=r"branch_up.*2N"):
        nb.linear(input, weight, branch=(down, up), up=weight)
    with pytest.raises(ValueError, match="an epilogue or a residual"):
        nb.linear(input, weight, branch=(down, up), epilogue="gelu", residual=native.normal(70, N))
    with pytest.raises(TypeError, match="branch"):
        nb.linear(input, weight, branch=down)


def operator(input, weight, **given):
    """`narrowbit::linear`, with the operands that only graph passes give."""
    known = {
        "input": input, "input_group_size": 128, "data": weight.data, "scales": weight.scales,
        "layout": "plain",
        "format": weight.spelling, "group_size": 128, "rows": weight.shape[0], "columns": weight.shape[1],
        "accumulate": "precise", "offsets": weight.offsets, "out_dtype": input.dtype,
    } | given  # fmt: skip
    linear = torch.ops.narrowbit.linear.default
    return linear(*(known.get(argument.name) for argument in linear._schema.arguments))


def test_a_branchs_first_product_may_be_given(native):
    input, weight, down, up = operands(native, 24)
    low = F.linear(input, down)
    for part in (slice(0, 8), slice(9, 24)):
        result = operator(
            input, weight, input_format="int8_row", branch_low=low[:, part], branch_up=up[:, part]
        )
        assert error(result, exact(input, weight, down[part], up[:, part])) < 0.015


@pytest.mark.parametrize("rows", [1, 5, 16, 200])
@pytest.mark.parametrize("format", ["int8_row+h128", "uint4_group:64+bf16+h128", "fp8_row"])
def test_a_norm_comes_before_the_product(native, rows, format):
    input, gain, bias = native.normal(rows, K) * 3 + 1, native.normal(K), native.normal(K)
    weight = nb.quantize(native.normal(N, K), format)
    x, w, b = (each.cpu().double() for each in (input, gain, bias))
    for given, normed in (
        ({"norm": "rms", "norm_weight": gain}, F.rms_norm(x, (K,), w, 0.5)),
        ({"norm": "rms", "norm_scale": gain}, F.rms_norm(x, (K,), 1 + w, 0.5)),
        ({"norm": "layer", "norm_weight": gain, "norm_bias": bias}, F.layer_norm(x, (K,), w, b, 0.5)),
    ):
        result = operator(input, weight, epsilon=0.5, **given)
        assert error(result, normed @ weight.dequantize().cpu().double().T) < 0.007


@pytest.mark.parametrize(
    ("format", "columns"),
    [
        ("uint4_group:64+bf16+h128", 128),
        ("uint4_group:64+bf16+h128", 128 * 67),
        ("uint4_group:64+bf16+h128", 32768),
        ("uint4_group:64+bf16+h32", 64 * 5),
        ("uint4_group:128+bf16+h64", 128 * 9),
        ("int4_group:64+bf16+h128", 4096),
    ],
)
@pytest.mark.parametrize("norm", [None, "norm_weight", "norm_scale"])
def test_one_token_meets_four_bits_within_the_outputs_rounding(cuda, format, columns, norm):
    """On Hopper it becomes integers. One channel is an outlier, and the weights' mean is far from zero."""
    input, gain = cuda.normal(1, columns), cuda.normal(columns)
    input[0, 5] = 60
    weight = nb.quantize(cuda.normal(1000, columns) + 1, format)
    expected = input.double()
    if norm:
        expected = F.rms_norm(expected, (columns,), gain.double() + (norm == "norm_scale"), 0.5)
    out = operator(input, weight, **({"norm": "rms", "epsilon": 0.5, norm: gain} if norm else {}))
    assert error(out, exact_linear(expected, weight)) < (6e-3 if norm else 2.5e-3)
