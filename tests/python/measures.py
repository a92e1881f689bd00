"""What the tests compare with."""

import functools
import json
import math

import torch
import torch.nn.functional as F

FORMATS = (
    "fp8_tensor", "fp8_row", "fp8_group", "fp8_block", "mxfp8", "mxfp4",
    "int8_row", "int8_group", "int4_row", "int4_group",
)  # fmt: skip
PAIRS = [
    *((None, format) for format in FORMATS),
    ("fp8_row", "fp8_row"),
    ("fp8_tensor", "fp8_row"),
    ("fp8_row", "fp8_tensor"),
    ("fp8_group", "fp8_block"),
    ("mxfp8", "mxfp8"),
    ("mxfp4", "mxfp4"),
    ("mxfp8", "mxfp4"),
    ("fp8_row", "mxfp4"),
    ("int8_row", "int8_row"),
    *(("int8_group", format) for format in FORMATS if format.startswith("int") or format == "mxfp4"),
]
ACTIVATIONS = {
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "relu": F.relu,
}


def error(actual, expected):
    """The relative L2 error. NaN fails every bound."""
    assert actual.shape == expected.shape
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    return ((actual - expected).norm() / expected.norm().clamp_min(1e-30)).item()


def bits(tensor):
    return tensor.cpu().contiguous().view(torch.uint8)


def exact_linear(input, weight, bias=None):
    input = input.cpu().double() if isinstance(input, torch.Tensor) else input.dequantize(torch.float64).cpu()
    product = input @ weight.dequantize(torch.float64).cpu().T
    return product if bias is None else product + bias.cpu().double()


def exact_sdpa(*tensors, **options):
    def wide(value):
        if not isinstance(value, torch.Tensor):
            return value
        return value.cpu().double() if value.is_floating_point() else value.cpu()

    options = {name: wide(value) for name, value in options.items()}
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return torch.nn.functional.scaled_dot_product_attention(*map(wide, tensors), **options)


def exact_lse(query, key):
    return (query.cpu().double() @ key.cpu().double().mT / math.sqrt(query.shape[-1])).logsumexp(-1)


def mutants(document):
    """JSON texts in which one value, at any depth, is missing or is of another kind."""

    def changed(node):
        yield from (None, True, -1, 2**70, 0.5, "", "int8", [], [[]], {}, {"0": 0})
        if isinstance(node, dict):
            for key, value in node.items():
                yield {name: each for name, each in node.items() if name != key}
                yield from (node | {key: each} for each in changed(value))
        if isinstance(node, list):
            for place, value in enumerate(node):
                yield from ([*node[:place], each, *node[place + 1 :]] for each in changed(value))

    yield from map(json.dumps, changed(document))
    yield "[" * 100_000
