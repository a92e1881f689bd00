"""Strips a call's operands of work that the kernel does not need."""

from typing import Any

import torch
from torch.fx import Node

from narrowbit.graph.passes import attention, masks, nodes, views
from narrowbit.graph.passes.nodes import LeftAloneError, argument, emit, kind, same_sizes, source, value

aten = torch.ops.aten
_MOVES = nodes.RESHAPES | {"unflatten", "transpose", "permute"}


def _update(call: Node, read: list[Node], **changes: Any) -> None:
    """Changes operands. The call now reads, at its own place, what the nodes in `read` did."""
    if read:
        nodes.require_no_write(read, call)
    old = call.all_input_nodes
    nodes.change(call, **changes)
    for node in old:
        if not nodes.readers(node) and node.op.startswith("call") and not nodes.may_write(node):
            nodes.erase([node])


def drop_mask(call: Node) -> str | None:
    """Removes as much of a mask as hides nothing, or as `is_causal` and a window can stand for."""
    given = nodes.operands(call) if kind(call) == "narrowbit::attention" else {}
    if (mask := given.get("attn_mask")) is None:
        return None
    parts = masks.take_apart(mask, value(given["query"]).shape[2], value(given["key"]).shape[2])
    if parts == masks.Parts():
        _update(call, [], attn_mask=None)
        return "lost a mask that changes nothing"
    if parts and not (parts.causal_align or parts.rest_per_query or same_sizes(value(mask).shape[2:3], [1])):
        _update(call, [], attn_mask=emit(call, aten.slice.Tensor, mask, 2, -1))
        return "has a mask of keys in place of its mask"
    options = [given[name] for name in ("is_causal", "window_left", "window_right", "kv_lengths")]
    if parts is None or parts.causal_align is None or options != [False, -1, -1, None]:
        raise LeftAloneError("its mask cannot be proved to be causal, or to hide nothing")

    windowed = parts.window_left is not None
    if not parts.rest:
        mask, text = None, "in place of its mask"
    elif parts.rest_per_query or windowed:
        text = "beside its mask"
    else:  # whatever the last query cannot see, no query can
        mask, text = emit(call, aten.slice.Tensor, mask, 2, -1), "and a mask of keys in place of its mask"
    left = parts.window_left if windowed else -1
    _update(call, [], attn_mask=mask, is_causal=True, causal_align=parts.causal_align, window_left=left)
    return f"has is_causal{' and a window' * windowed} {text}"


def _skip_identities(node: Node, read: list[Node]) -> Node:
    while nodes.is_identity(node):
        read.append(node)
        node = source(node)
    return node


def drop_copies(call: Node) -> str | None:
    """Reads queries, keys and values where they lie, and not from copies in another order."""
    if kind(call) != "narrowbit::attention" or value(call)[0].requires_grad:
        return None
    given, originals, copies = nodes.operands(call), {}, list[Node]()
    for name in ("query", "key", "value"):
        original = _skip_identities(given[name], steps := list[Node]())
        is_copied = not nodes.shares_memory(value(original), value(given[name]))
        if is_copied and nodes.is_private(steps, call) and same_sizes(value(original).stride()[3:], [1]):
            originals[name] = original
            copies += steps
    if not originals or any(map(nodes.may_write, copies)):
        return None
    nodes.require_no_write(copies, call)
    attention.replace_call(call, call.target, list((given | originals).values()))
    nodes.discard(copies)
    return f"reads its {' and '.join(originals)} without a copy"


def fold_factor(call: Node) -> str | None:
    """Moves a constant factor of the queries into the scale of the scores."""
    given = nodes.operands(call) if kind(call) == "narrowbit::attention" else None
    if not given or call.args.count(node := given["query"]) > 1 or isinstance(given["scale"], Node):
        return None
    steps, dim = [node], value(node).shape[-1]
    while kind(node) in _MOVES and not nodes.may_write(node):
        steps.append(node := source(node))
    found = nodes.constant_factor(node)
    if not found or not found[1] > 0 or not isinstance(dim, int) or not nodes.is_private(steps, call):
        return None
    before, after = value(found[0]), value(node)
    if before.dtype != after.dtype or not same_sizes(before.stride(), after.stride()):
        return None
    nodes.require_no_write(steps, call)
    node.replace_all_uses_with(found[0])
    nodes.erase([node])
    _update(call, [], scale=found[1] * (dim**-0.5 if given["scale"] is None else given["scale"]))
    return "took a factor of its queries into its scale"


def _for_one_head(call: Node, mask: Node, read: list[Node]) -> Node | None:
    """The [batch, 1, queries, keys] behind a mask whose batch entries were repeated for each head."""
    if (
        kind(mask) not in nodes.RESHAPES
        or kind(repeat := _skip_identities(source(mask), read)) != "repeat_interleave"
    ):
        return None
    batch, _, *scores = value(mask).shape
    once = source(repeat)
    if nodes.is_tensor(argument(repeat, 1, "repeats")) or argument(repeat, 2, "dim") != 0:
        return None
    if not same_sizes(value(once).shape, [batch, *scores]):
        return None
    read.append(repeat)
    return emit(call, aten.unsqueeze.default, once, 1)


def narrow_mask(call: Node) -> str | None:
    """Lets the kernel broadcast a mask that the graph expands, or repeats for each head."""
    if kind(call) != "narrowbit::attention" or (mask := nodes.operands(call)["attn_mask"]) is None:
        return None
    wide = _skip_identities(mask, read := list[Node]())
    narrow = source(wide) if kind(wide) in nodes.EXPANDS else _for_one_head(call, wide, read)
    if narrow is None or value(narrow).ndim != 4:
        return None
    _update(call, [*read, wide], attn_mask=narrow)
    return "lost a mask's broadcast"


def _before_repeating(operand: Node, read: list[Node]) -> tuple[Node, list[int]] | None:
    """A tensor each of whose heads `operand` holds several times in a row, and where its axes are.

    It may have an axis of 1 after its heads.
    """
    node, axes = views.before_moves(operand, views.HEADS_FIRST, value(operand).dtype, read)
    shape, heads = list(value(node).shape), axes[1]
    inner = shape[heads + 1 :]
    if kind(node) == "repeat_interleave":
        if nodes.is_tensor(argument(node, 1, "repeats")) or argument(node, 2, "dim") not in (
            heads,
            heads - 4,
        ):
            return None
    elif kind(node) in nodes.RESHAPES:
        read.append(node)
        node, inner = _skip_identities(source(node), read), [1, *inner]
        if kind(node) not in {*nodes.EXPANDS, "repeat"}:
            return None
        before, after = value(source(node)).shape, value(node).shape
        if not same_sizes([*after[: heads + 1], 1, *after[heads + 2 :]], before):
            return None
    elif kind(node) not in nodes.EXPANDS:
        return None
    read.append(node)
    fake = value(original := source(node))
    fits = same_sizes([*fake.shape[:heads], *fake.shape[heads + 1 :]], [*shape[:heads], *inner])
    return (original, axes) if fits and fake.dtype == value(operand).dtype else None


def group_heads(call: Node) -> str | None:
    """Lets the kernel share key and value heads that the graph repeats. Tiled heads stay as they are."""
    if kind(call) != "narrowbit::attention":
        return None
    given = nodes.operands(call)
    read: list[Node] = []
    found = {name: each for name in ("key", "value") if (each := _before_repeating(given[name], read))}
    counts = [value(node).shape[axes[1]] for node, axes in found.values()]
    if len(found) < 2 or not same_sizes(counts[:1], counts[1:]):
        return None
    nodes.require_no_write(read, call)
    shared = {}
    for name, (node, axes) in found.items():
        heads = node if value(node).ndim == 4 else _squeezed(call, node, axes[1] + 1)
        shared[name] = views.permuted(call, heads, [*axes, 3])
    _update(call, [], **shared, enable_gqa=True)
    return "lost its repeated key and value heads"


def _squeezed(call: Node, node: Node, axis: int) -> Node:
    """`node` without an axis of 1. Undoing the step that added it shows what the keys come from."""
    shape = value(node).shape
    index = node.args[1] if kind(node) == "getitem" and isinstance(node.args[1], tuple) else [0]
    adds_it = kind(node) == "unsqueeze" or all(each in (None, ..., slice(None)) for each in index)
    if (
        adds_it
        and not nodes.may_write(node)
        and same_sizes(value(source(node)).shape, [*shape[:axis], *shape[axis + 1 :]])
    ):
        return source(node)  # type: ignore[no-any-return]
    return emit(call, aten.squeeze.dim, node, axis)


def _has_rows(tensor: torch.Tensor) -> bool:
    """Whether one stride steps through all leading axes, and the last is dense."""
    *leading, (_, last) = zip(tensor.shape, tensor.stride(), strict=True)
    leading = [(size, stride) for size, stride in leading if not same_sizes([size], [1])]
    steps = [size * stride for size, stride in leading[1:]]
    return same_sizes([last, *steps], [1, *(stride for _, stride in leading[:-1])])


def lay_out_rows(call: Node) -> str | None:
    """Has the graph make the rows that a call would copy, so that their producer can write them."""
    if kind(call) not in ("narrowbit::linear", "narrowbit::quantize", "narrowbit::transform"):
        return None
    given = nodes.operands(call)
    names = [
        name for name in ("input", "multiplier") if given.get(name) and not _has_rows(value(given[name]))
    ]
    if not names or any(value(given[name]).requires_grad for name in names):
        return None
    _update(call, [], **{name: emit(call, aten.contiguous.default, given[name]) for name in names})
    return f"has its {' and '.join(names)} laid out in rows"
