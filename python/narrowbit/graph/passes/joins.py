"""Lets a `narrowbit::linear` write into the concatenation that follows it."""

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from narrowbit.graph.passes import attention, nodes, views
from narrowbit.graph.passes.nodes import LeftAloneError, emit, kind, same_sizes, value

aten = torch.ops.aten
_VECTOR = 16  # bytes


def _joined_before_heads(call: Node, operand: Node, steps: list[Node]) -> Node | None:
    """An operand whose runs of tokens are joined as their layers give them, and then split into heads."""
    (batch, _, _, dim), dtype = value(operand).shape, value(operand).dtype
    taken: list[Node] = []
    cat, axes = views.before_moves(operand, views.HEADS_FIRST, dtype, taken)
    parts = [views.before_moves(part, axes, dtype, taken) for part in views.parts_of(cat, axes[2])]
    runs = [run for part in parts if (run := views.before_heads(*part)) and value(run).dtype == dtype]
    if len(runs) != len(parts) or nodes.LINEAR not in map(kind, runs) or not same_sizes([batch], [1]):
        return None
    taken += [cat, *(part for part, _ in parts)]
    if call.args.count(operand) > 1 or not nodes.is_private(taken, call):
        return None
    nodes.require_no_write(taken, call)
    steps += taken
    heads = emit(call, aten.unflatten.int, emit(call, aten.cat.default, runs, 1), 2, [-1, dim])
    return emit(call, aten.transpose.int, heads, 1, 2)


def join_tokens(call: Node) -> str | None:
    """Moves the concatenations of joint attention up to its projections."""
    if kind(call) not in ("narrowbit::attention", "narrowbit::rotated_attention"):
        return None
    given, steps = nodes.operands(call), list[Node]()
    if value(call)[0].requires_grad:
        return None
    joined = {
        name: operand
        for name in ("query", "key", "value")
        if (operand := _joined_before_heads(call, given[name], steps))
    }
    if not joined:
        return None
    attention.replace_call(call, call.target, list((given | joined).values()))
    nodes.discard(steps)
    return f"has the tokens of its {' and '.join(joined)} joined where they are projected"


def fuse_concatenation(cat: Node) -> str | None:
    """Lets the largest call among a concatenation's parts write there. The other parts are copied."""
    if kind(cat) not in views.CATS or (whole := value(cat)).requires_grad:
        return None
    # Only then does one stride step through a part's rows.
    axes = [axis for axis in range(whole.ndim - 1) if same_sizes(whole.shape[:axis], [1] * axis)]
    for axis in (*axes, whole.ndim - 1):
        parts = views.parts_of(cat, axis)
        calls = [
            part
            for part in parts
            if kind(part) == nodes.LINEAR and parts.count(part) == 1 and nodes.readers(part) == [cat]
        ]
        if calls:
            break
    else:
        return None
    call = max(calls, key=lambda part: nodes.example_size(value(part).shape[axis]))
    place = parts.index(call)
    start = sum(value(part).shape[axis] for part in parts[:place]) * whole.stride(axis)
    if not whole.is_contiguous() or not all(
        statically_known_true(each * whole.itemsize % _VECTOR == 0) for each in (start, whole.shape[-1])
    ):
        raise LeftAloneError(f"it would give {call.name} rows that are not aligned")
    nodes.require_no_write([call], cat)
    operands = parts[:place], parts[place + 1 :], axis, *nodes.operands(call).values()
    nodes.replace(cat, emit(cat, torch.ops.narrowbit.linear_among.default, *operands))
    nodes.erase([call, cat])
    return f"is written by {call.name}"
