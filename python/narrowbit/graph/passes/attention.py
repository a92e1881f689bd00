"""Turns SDPA, and attention written out by hand, into one `narrowbit::attention`."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_or_true

from narrowbit.graph.passes import masks, nodes, views, written_out
from narrowbit.graph.passes.nodes import LeftAloneError, argument, emit, kind, same_sizes, value
from narrowbit.graph.passes.written_out import Factor, Found, Viewed

aten = torch.ops.aten
_LARGEST_DIM = 256


def _sdpa(node: Node) -> Found:
    query, key, values = (
        Viewed.plain(argument(node, i, name)) for i, name in enumerate(("query", "key", "value"))
    )
    if guard_or_true(value(argument(node, 4, "dropout_p", 0)) != 0):  # Dynamo may have made it symbolic
        raise LeftAloneError("its dropout is live")
    mask, is_causal, scale = (
        argument(node, 3, "attn_mask"),
        argument(node, 5, "is_causal", False),
        argument(node, 6, "scale"),
    )
    if isinstance(is_causal, Node):
        raise LeftAloneError("is_causal is not a constant")
    return Found(
        query,
        key,
        values,
        Viewed.plain(node),
        joined=[node],
        scale=None if scale is None else [Factor(scale)],
        masks=[] if mask is None else [mask],
        is_causal=is_causal,
    )


def _require_supported(found: Found) -> None:
    out = value(found.out.node)
    parts = (found.query, found.key, found.value)
    tensors = [value(node) for node in (*(part.node for part in parts), *found.masks, *found.hidden)]
    if out.requires_grad:
        raise LeftAloneError("it needs gradients: use torch.no_grad()")
    if any(not nodes.is_fake(tensor) or tensor.device != out.device for tensor in tensors):
        raise LeftAloneError("it has a tensor subclass, or tensors on two devices")
    if out.dtype not in nodes.KERNEL_FLOATS.get(out.device.type, ()):
        raise LeftAloneError(f"no kernel takes {out.dtype} on {out.device.type}")
    if any(tensor.dtype != out.dtype for tensor in tensors[:3]):
        raise LeftAloneError("its operands change their type, as under autocast")
    if out.ndim > 4 or any(len(part.axes) != out.ndim for part in parts):
        raise LeftAloneError("its operands have more than four axes, or different ranks")
    query, key, values = (part.shape for part in parts)
    if not (
        same_sizes(query[:-1], found.out.shape[:-1])
        and same_sizes([*query[:-3], query[-1]], [*key[:-3], key[-1]])
        and same_sizes(key[:-1], values[:-1])
    ):
        raise LeftAloneError("its operands broadcast along an axis other than the heads")
    if max(query[-1], values[-1]) > _LARGEST_DIM:
        raise LeftAloneError(f"its head dim is over {_LARGEST_DIM}")
    nodes.require_no_write(found.joined, found.out.node)


def _four_axes(before: Node, node: Node) -> Node:
    while value(node).ndim < 4:
        node = emit(before, aten.unsqueeze.default, node, 0)
    return node


def _scale(before: Node, factors: list[Factor] | None) -> Any:
    if factors is None:
        return None
    scale: Any = 1.0
    for factor in factors:
        apply = operator.truediv if factor.divides else operator.mul
        symbolic = isinstance(scale, Node) or isinstance(factor.number, Node)
        scale = emit(before, apply, scale, factor.number) if symbolic else apply(scale, factor.number)
    return scale


def _one_mask(before: Node, found: Found) -> Node | None:
    dtypes = (torch.bool, torch.float32, value(before).dtype)
    parts = [mask for mask in found.masks if not masks.changes_nothing(mask)]
    parts = [
        mask
        if value(mask).dtype in dtypes
        else emit(before, aten._to_copy.default, mask, dtype=torch.float32)
        for mask in parts
    ]
    total = parts[0] if parts else None
    for mask in parts[1:]:
        total = emit(before, aten.add.Tensor, total, mask)
    for hidden in found.hidden:
        if total is not None and value(total).dtype != torch.bool:
            total = emit(before, aten.masked_fill.Scalar, total, hidden, -math.inf)
        else:
            visible = emit(before, aten.logical_not.default, hidden)
            total = visible if total is None else emit(before, aten.logical_and.default, total, visible)
    return total and _four_axes(before, total)


def _replace(found: Found, backend: str | None) -> str:
    _require_supported(found)
    last = found.out.node
    query, key, values = (
        _four_axes(last, views.permuted(last, part.node, part.axes))
        for part in (found.query, found.key, found.value)
    )
    call = emit(
        last, torch.ops.narrowbit.attention.default, query, key, values, _one_mask(last, found), None, None,
        found.is_causal, _scale(last, found.scale), True,
        "exact", "top_left", -1, -1, found.softcap, backend, False, True,
    )  # fmt: skip
    out = emit(last, operator.getitem, call, 0)
    while value(out).ndim > value(last).ndim:
        out = emit(last, aten.squeeze.dim, out, 0)
    out = views.permuted(last, out, [found.out.axes.index(axis) for axis in range(value(last).ndim)])
    nodes.replace(last, views.like(last, out))
    nodes.erase(found.joined)
    return "became one attention call"


def replace_call(call: Node, target: Any, operands: Sequence[Any]) -> None:
    """Replaces an attention call by one whose queries, and so its result, may lie in another order."""
    new = emit(call, target, *operands)
    outs = [user for user in call.users if kind(user) == "getitem" and user.args[1] == 0]
    for out in outs:
        nodes.replace(out, views.like(out, emit(out, operator.getitem, new, 0)))
    call.replace_all_uses_with(new)
    nodes.erase([call, *outs])


def fuse_sdpa(node: Node, backend: str | None) -> str | None:
    """Replaces a call of PyTorch's attention."""
    return _replace(_sdpa(node), backend) if kind(node) == "scaled_dot_product_attention" else None


def fuse_written_out(node: Node, backend: str | None) -> str | None:
    """Replaces the attention whose softmax `node` is."""
    found = written_out.find(node) if kind(node) in ("softmax", "_softmax") else None
    return _replace(found, backend) if found else None
