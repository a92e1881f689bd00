"""Follows tensors through views, and undoes a concatenation of one tensor's slices."""

import itertools
from typing import Any

import torch
from torch.fx import Node

from narrowbit.graph.passes import nodes
from narrowbit.graph.passes.nodes import argument, emit, kind, same_sizes, source, value

aten = torch.ops.aten
CATS = frozenset({"cat", "concat", "concatenate"})
SPLITS = frozenset({"chunk", "split", "split_with_sizes", "tensor_split"})
_VIEWS = nodes.RESHAPES | nodes.EXPANDS | SPLITS | {
    "unflatten", "getitem", "slice", "select", "narrow", "unbind", "transpose", "permute",
}  # fmt: skip
HEADS_FIRST = [0, 1, 2]
HEADS_LAST = [0, 2, 1]
"""Places of the batch, the heads and the tokens among a tensor's first three axes."""


def before_moves(
    node: Node, axes: list[int], dtype: torch.dtype, steps: list[Node]
) -> tuple[Node, list[int]]:
    """Steps back over casts, and over exchanges of the first three of four axes."""
    while True:
        node, order = nodes.before_casts(node, dtype, steps), [0, 1, 2, 3]
        if nodes.may_write(node) or len(node.all_input_nodes) != 1:
            return node, axes
        if kind(node) == "transpose":
            first, second = argument(node, 1, "dim0"), argument(node, 2, "dim1")
            order[first], order[second] = order[second], order[first]
        elif kind(node) == "permute":
            listed: Any = node.args[1:] if len(node.args) > 2 else argument(node, 1, "dims")
            order = [axis % 4 for axis in listed]
        if order[3] != 3 or kind(node) not in ("transpose", "permute"):
            return node, axes
        steps.append(node)
        node, axes = source(node), [order[axis] for axis in axes]


def before_heads(node: Node, axes: list[int]) -> Node | None:
    """The [batch, tokens, heads * dim] that `node` splits into heads."""
    if kind(node) not in nodes.RESHAPES | {"unflatten"} or axes != HEADS_LAST or nodes.may_write(node):
        return None
    batch, tokens, heads, dim = value(node).shape
    whole: Node = source(node)
    fits = same_sizes(value(whole).shape, [batch, tokens, heads * dim]) and isinstance(dim, int)
    return whole if fits and value(whole).dtype == value(node).dtype else None


def permuted(before: Node, node: Node, axes: list[int]) -> Node:
    """`node` with its axes in this order."""
    if nodes.swaps_last_axes(node):  # as keys are before a product; undoing it shows what they come from
        swapped = {len(axes) - 1: len(axes) - 2, len(axes) - 2: len(axes) - 1}
        node, axes = source(node), [swapped.get(axis, axis) for axis in axes]
    return node if axes == sorted(axes) else emit(before, aten.permute.default, node, axes)


def _ignores_strides(node: Node) -> bool:
    """Whether nothing after `node` can tell how its elements lie in memory."""
    if len(users := nodes.readers(node)) != 1:
        return False
    user = users[0]
    if kind(user) in ("transpose", "permute"):
        return _ignores_strides(user)
    return kind(user) in ("contiguous", "reshape", "flatten")


def like(old: Node, new: Node) -> Node:
    """`new` with `old`'s strides, where a later `view` may rely on them."""
    fake = value(old)
    if same_sizes(fake.stride(), value(new).stride()) or _ignores_strides(old):
        return new
    order = list(fake.dim_order())
    dense = emit(old, aten.contiguous.default, permuted(old, new, order))
    return permuted(old, dense, [order.index(axis) for axis in range(fake.ndim)])


def takes_other_gaps(node: Node) -> bool:
    """Whether no user would mind another gap after a tensor's rows, or keep the memory around them."""
    for user in nodes.readers(node):
        if user.op == "output" or kind(user) in ("", "as_strided", "view_as", "view_as_complex", "stride"):
            return False
        if nodes.may_write(user) and source(user) is node:
            return False
        if kind(user) in ("view", "_unsafe_view"):
            rows = value(node).shape[:-1]
            if not (
                same_sizes(value(user).shape[: len(rows)], rows) and value(user).dtype == value(node).dtype
            ):
                return False
        if (kind(user) in _VIEWS or nodes.is_identity(user)) and not takes_other_gaps(user):
            return False
    return True


def sliced_from(node: Node) -> tuple[Node, list[Node]] | None:
    """The tensor of which `node` is a slice with no gaps, however that is spelled, and the steps from it."""
    steps = [node]
    if kind(node) == "getitem" and kind(source(node)) in SPLITS:
        steps.append(source(node))
    elif kind(node) == "getitem":
        index = node.args[1] if isinstance(node.args[1], tuple) else node.args[1:]
        if not all(each is ... or isinstance(each, slice) for each in index):
            return None
    elif kind(node) not in ("slice", "narrow"):
        return None
    whole = source(steps[-1])
    if not (nodes.is_fake(value(node)) and nodes.is_fake(value(whole))):
        return None
    return (whole, steps) if same_sizes(value(node).stride(), value(whole).stride()) else None


def parts_of(node: Node, axis: int) -> list[Node]:
    """The tensors that `node` joins along an axis, if they have its type. Empty for any other node."""
    parts = argument(node, 0, "tensors") if kind(node) in CATS else None
    if not isinstance(parts, list | tuple):
        return []
    whole, along = value(node), argument(node, 1, "dim", node.kwargs.get("axis", 0))
    alike = all(
        nodes.is_fake(part) and (part.dtype, part.ndim) == (whole.dtype, whole.ndim)
        for part in map(value, parts)
    )
    return list(parts) if alike and along in (axis, axis - whole.ndim) else []


def tiled_by(parts: list[Node], axis: int, steps: list[Node]) -> Node | None:
    """The tensor whose slices along an axis `parts` are: all of them, in order."""
    found = [each for each in map(sliced_from, parts) if each]
    if len(found) != len(parts) or len({whole for whole, _ in found}) != 1:
        return None
    whole, done = value(found[0][0]), 0
    for part in map(value, parts):
        shape = [*whole.shape[:axis], part.shape[axis], *whole.shape[axis + 1 :]]
        offset = whole.storage_offset() + done * whole.stride(axis)
        if not same_sizes([*part.shape, part.storage_offset()], [*shape, offset]):
            return None
        done += part.shape[axis]
    if not same_sizes([done], [whole.shape[axis]]):
        return None
    steps += [step for _, taken in found for step in taken]
    return found[0][0]


def drop_cast(node: Node) -> None:
    """Removes a cast that returns the tensor that it was given, as PEFT's layers end with."""
    if kind(node) in nodes.CASTS and nodes.is_identity(node):
        before, after = value(source(node)), value(node)
        if nodes.is_fake(before) and nodes.shares_memory(before, after):
            node.replace_all_uses_with(source(node))
            nodes.erase([node])


def _upload(node: Node) -> tuple[torch.Tensor, list[Any], list[Any]] | None:
    """The tensor that a node copies from the CPU to a device, with the types and the sizes of both."""
    if kind(node) != "to" or not all(nodes.is_fake(value(each)) for each in (source(node), node)):
        return None
    old, new = value(source(node)), value(node)
    numbers = [old.storage_offset(), *old.shape, *old.stride(), *new.stride()]
    return (old, [old.dtype, new.dtype, new.device], numbers) if old.is_cpu and not new.is_cpu else None


def share_upload(node: Node) -> str | None:
    """Copies a tensor to the device once, as for the angles that turn both queries and keys."""
    if (ours := _upload(node)) is None or any(user.op == "output" for user in node.users):
        return None
    for first in itertools.takewhile(lambda each: each is not node, node.graph.nodes):
        theirs = _upload(first)
        if not theirs or not nodes.shares_memory(ours[0], theirs[0]) or ours[1] != theirs[1]:
            continue
        is_written = nodes.written_in(node.graph)
        if same_sizes(ours[2], theirs[2]) and not any(map(is_written, (source(node), first, node))):
            node.replace_all_uses_with(first)
            nodes.erase([node])
            return f"is {first.name} again"
    return None


def rejoin(node: Node) -> str | None:
    """Reads a tensor in place of the concatenation of its slices."""
    users = nodes.readers(node)
    # Any other user might write to the copy, or hand it out.
    if kind(node) not in CATS or not all(kind(user) in (*CATS, "linear", nodes.LINEAR) for user in users):
        return None
    for axis in range(value(node).ndim):
        steps: list[Node] = []
        whole = tiled_by(parts_of(node, axis), axis, steps)
        if users and whole and same_sizes(value(whole).stride(), value(node).stride()):
            nodes.require_no_write([node], max(users))
            node.replace_all_uses_with(whole)
            nodes.discard([node, *steps])
            return f"is {whole.name} again"
    return None
