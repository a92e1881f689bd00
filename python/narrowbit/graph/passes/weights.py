"""Turns a product with a dequantized weight, as of a parent that reads `layer.weight`, into one call."""

from typing import Any

import torch
from torch.fx import Node

from narrowbit.graph.passes import nodes
from narrowbit.graph.passes.nodes import LeftAloneError, argument, kind, same_sizes, source, value
from narrowbit.layers.settings import LinearSettings
from narrowbit.ops.storage import DEFAULT_GROUP_SIZE, PLAIN, RESIDENT


def _dequantized(node: Any, dtype: torch.dtype, steps: list[Node]) -> tuple[Node, bool] | None:
    """The `narrowbit::dequantize` behind a matrix, and whether the matrix is its transpose."""
    transposed = False
    while nodes.is_tensor(node) and value(node).ndim == 2 and not nodes.may_write(node):
        node = nodes.before_casts(node, dtype, steps)
        steps.append(node)
        if kind(node) == "narrowbit::dequantize":
            return node, transposed
        if nodes.swaps_last_axes(node):
            transposed = not transposed
        elif kind(node) not in nodes.RESHAPES or not same_sizes(value(node).shape, value(source(node)).shape):
            break
        node = source(node)
    return None


def _product(node: Node) -> tuple[Any, Any, Any, bool] | None:
    """The input, the matrix, the bias, and whether the matrix should be a weight's transpose."""
    if kind(node) == "linear":
        return source(node), argument(node, 1, "weight"), argument(node, 2, "bias"), False
    if kind(node) in ("matmul", "mm") and len(node.args) == 2:
        return node.args[0], node.args[1], None, True
    if kind(node) == "addmm" and len(node.args) == 3 and not node.kwargs and not nodes.may_write(node):
        return node.args[1], node.args[2], node.args[0], True
    return None


def fuse_dequantization(node: Node) -> str | None:
    """Replaces `linear`, `addmm` or `matmul` on a quantized weight's values."""
    if (product := _product(node)) is None:
        return None
    input, matrix, bias, transposed = product
    out, steps = value(node), list[Node]()
    found = _dequantized(matrix, out.dtype, steps)
    if found is None:
        return None
    given = nodes.operands(found[0])
    fake = value(input)
    if found[1] != transposed:
        raise LeftAloneError("it sums over the weight's rows")
    if not nodes.is_fake(fake) or fake.dtype != out.dtype or out.requires_grad:
        raise LeftAloneError("its input is a subclass, changes its type or needs gradients")
    if out.dtype not in nodes.KERNEL_FLOATS.get(out.device.type, ()) or (
        out.is_cuda and given["layout"] != PLAIN
    ):
        raise LeftAloneError(f"no kernel takes {out.dtype} with this weight on {out.device.type}")
    if bias is not None and not same_sizes(value(bias).shape, out.shape[-1:]):
        raise LeftAloneError("its bias is not one number for each column")
    if not out.is_contiguous() or any(map(nodes.written_in(node.graph), steps)):
        raise LeftAloneError("its result has another memory order, or its weight may be written")
    nodes.require_no_write(steps, node)
    settings = LinearSettings(**found[0].meta.get("custom", {}).get("narrowbit_settings", {}))
    input_format = None
    if kind(node) == "linear":  # as without a graph
        input_format = settings.input_format_for(fake, *map(int, value(found[0]).shape))
    backend = "vulkan" if given["layout"] == RESIDENT else settings.backend
    weight = {name: operand for name, operand in given.items() if name != "dtype"}
    call = nodes.emit_linear(
        node, input=input, input_format=input_format, input_group_size=DEFAULT_GROUP_SIZE, **weight,
        bias=bias, accumulate=settings.accumulate, backend=backend, out_dtype=out.dtype,
    )  # fmt: skip
    nodes.replace(node, call)
    nodes.discard([node, *steps])
    return "became one call on the quantized weight"
