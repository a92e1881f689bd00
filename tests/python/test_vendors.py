"""The paths around cuDNN and cuBLASLt that their own limits call for."""

import math

import pytest
import torch
import torch.nn.functional as F

import narrowbit as nb

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

PAIRS = [
    ("fp8_tensor", "fp8_tensor"),
    ("fp8_row", "fp8_row"),
    ("fp8_row", "fp8_tensor"),
    ("fp8_tensor", "fp8_row"),
    ("fp8_group", "fp8_block"),
    ("int8_row", "int8_row"),
]
ACTIVATIONS = {None: lambda x: x, "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"), "silu": F.silu}
BUDGETS = {"exact": 5e-3, "fp8": 7e-2}  # fp8's includes cuDNN's e4m3 output


def error(result, expected):
    return ((result.double().cpu() - expected).norm() / expected.norm()).item()


def shifted(tensor):
    """A copy on the GPU that starts one element past an aligned address."""
    return torch.cat([tensor.flatten()[:1], tensor.flatten()]).cuda()[1:].view(tensor.shape)


@pytest.mark.parametrize("formats", PAIRS, ids="-".join)
@pytest.mark.parametrize("rows", [1, 130, 256])
@pytest.mark.parametrize(
    ("epilogue", "residual", "dtype"),
    [(None, True, torch.bfloat16), ("gelu_tanh", False, torch.float16), ("silu", True, torch.float32)],
)
def test_cublaslt_takes_odd_rows_shifted_operands_and_epilogues(formats, rows, epilogue, residual, dtype):
    x, w = (
        nb.quantize(torch.randn(rows, 768), formats[0]),
        nb.quantize(torch.randn(272, 768) / 28, formats[1]),
    )
    bias, added = torch.randn(272).to(dtype), torch.randn(rows, 272).to(dtype) * residual
    expected = ACTIVATIONS[epilogue](x.dequantize().double() @ w.dequantize().double().T + bias) + added
    for move in (torch.Tensor.cuda, shifted):
        on_gpu = [nb.QuantizedTensor(q.data.cuda(), move(q.scales), q.format, q.shape) for q in (x, w)]
        options = {"epilogue": epilogue, "residual": added.cuda() if residual else None, "out_dtype": dtype}
        assert error(nb.linear(*on_gpu, move(bias), backend="cublaslt", **options), expected) < 3e-3


def test_cublaslt_takes_broadcast_rows():
    x, w = nb.quantize(torch.randn(1, 64), "fp8_tensor"), nb.quantize(torch.randn(32, 64), "fp8_tensor")
    residual = torch.randn(32).bfloat16()
    rows = nb.QuantizedTensor(x.data.cuda().expand(5, 64), x.scales.cuda(), x.format, (5, 64))
    expected = (x.dequantize().double() @ w.dequantize().double().T + residual).expand(5, 32)
    assert error(nb.linear(rows, w.cuda(), residual=residual.cuda(), backend="cublaslt"), expected) < 3e-3


def attention_case(queries, keys):
    return [
        torch.randn(3, tokens, heads, 64).bfloat16().transpose(1, 2)
        for tokens, heads in ((queries, 4), (keys, 2), (keys, 2))
    ]


def assert_cudnn_matches_cpu(tensors, recipe, **options):
    expected, expected_lse = nb.attention(
        *(t.float() for t in tensors), enable_gqa=True, return_lse=True, **options
    )
    options = {name: value.cuda() if torch.is_tensor(value) else value for name, value in options.items()}
    options |= {"enable_gqa": True, "recipe": recipe, "backend": "cudnn"}
    tensors = [t.cuda() for t in tensors]
    assert error(nb.attention(*tensors, **options), expected.double()) < BUDGETS[recipe]
    if expected.shape[2] == 1:
        with pytest.raises(nb.UnsupportedError, match="from run to run"):
            nb.attention(*tensors, return_lse=True, **options)
        return
    out, lse = nb.attention(*tensors, return_lse=True, **options)
    assert error(out, expected.double()) < BUDGETS[recipe]
    torch.testing.assert_close(lse.cpu(), expected_lse, rtol=0, atol=0.2 if recipe == "fp8" else 1e-3)


@pytest.mark.parametrize("recipe", BUDGETS)
@pytest.mark.parametrize("scale", [None, 0.0, -0.125])
@pytest.mark.parametrize("is_causal", [False, True])
def test_cudnn_takes_any_scale(recipe, scale, is_causal):
    assert_cudnn_matches_cpu(attention_case(200, 333), recipe, scale=scale, is_causal=is_causal)


@pytest.mark.parametrize(
    ("recipe", "queries", "align"),
    [
        ("exact", 1, None),
        ("exact", 1, "bottom_right"),
        ("exact", 60, "bottom_right"),
        ("exact", 60, "top_left"),
        ("fp8", 60, None),
    ],
)
def test_cudnn_ignores_padding_and_clears_empty_rows(recipe, queries, align):
    tensors, lengths = attention_case(queries, 128), [0, 48, 500]
    for entry, length in enumerate(lengths):
        tensors[1][entry, :, length:] = tensors[2][entry, :, length:] = math.nan
    options = {"is_causal": True, "causal_align": align} if align else {}
    assert_cudnn_matches_cpu(tensors, recipe, kv_lengths=torch.tensor(lengths, dtype=torch.int32), **options)


@pytest.mark.parametrize(("queries", "keys"), [(1, 77), (5, 2), (300, 130), (130, 300)])
@pytest.mark.parametrize("align", ["top_left", "bottom_right"])
def test_cudnn_aligns_causal_masks(queries, keys, align):
    assert_cudnn_matches_cpu(attention_case(queries, keys), "exact", is_causal=True, causal_align=align)


def test_both_plan_a_new_shape_during_capture():
    tensors = [t.cuda() for t in attention_case(91, 93)]
    x, w = (nb.quantize(torch.randn(rows, 208), "fp8_row").cuda() for rows in (37, 112))

    def calls():
        return nb.attention(*tensors, enable_gqa=True, backend="cudnn"), nb.linear(x, w, backend="cublaslt")

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = calls()
    tensors[0].normal_()
    x.scales.mul_(2)
    graph.replay()
    assert all(map(torch.equal, captured, calls()))
