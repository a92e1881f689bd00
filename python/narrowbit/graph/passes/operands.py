"""Strips a call's operands of work that the kernel does not need."""

from typing import Any

import torch
from torch.fx import Node

from narrowbit.graph.passes import masks, nodes
from narrowbit.graph.passes.nodes import LeftAloneError, argument, emit, kind, same_sizes, source, value

aten = torch.ops.aten


def _update(call: Node, read: list[Node], **changes: Any) -> None:
    """Changes operands. The call now reads, at its own place, what the nodes in `read` did."""
    if read:
        nodes.require_no_write(read, call)
    old = call.all_input_nodes
    call.args, call.kwargs = tuple({**nodes.operands(call), **changes}.values()), {}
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


def _before_repeating(node: Node, read: list[Node]) -> Node | None:
    """A tensor each of whose heads `node` holds several times in a row: [b, h, t, d] or [b, h, 1, t, d]."""
    batch, _, tokens, dim = value(node).shape
    node = _skip_identities(node, read)
    if kind(node) == "repeat_interleave":
        repeats = argument(node, 1, "repeats")
        if nodes.is_tensor(repeats) or argument(node, 2, "dim") not in (1, -3):
            return None
        inner_axes = [tokens, dim]
    elif kind(node) in nodes.EXPANDS:
        inner_axes = [tokens, dim]
    elif kind(node) in nodes.RESHAPES:
        read.append(node)
        node = _skip_identities(source(node), read)
        if kind(node) not in nodes.EXPANDS or not same_sizes(
            value(node).shape[:2], value(source(node)).shape[:2]
        ):
            return None
        inner_axes = [1, tokens, dim]
    else:
        return None
    read.append(node)
    original: Node = source(node)
    shape = value(original).shape
    return original if same_sizes([*shape[:1], *shape[2:]], [batch, *inner_axes]) else None


def group_heads(call: Node) -> str | None:
    """Lets the kernel share key and value heads that the graph repeats. Tiled heads stay as they are."""
    if kind(call) != "narrowbit::attention":
        return None
    given = nodes.operands(call)
    read: list[Node] = []
    key, values = _before_repeating(given["key"], read), _before_repeating(given["value"], read)
    if key is None or values is None or not same_sizes(value(key).shape[:2], value(values).shape[:2]):
        return None
    nodes.require_no_write(read, call)
    key, values = (
        each if value(each).ndim == 4 else emit(call, aten.squeeze.dim, each, 2) for each in (key, values)
    )
    _update(call, [], key=key, value=values, enable_gqa=True)
    return "lost its repeated key and value heads"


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
