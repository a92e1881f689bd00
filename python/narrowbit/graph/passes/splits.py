"""Takes a gate and its up projection out of a layer that holds both, so that they can be a gated product.

The new calls read runs of the weight's rows where they lie. Nothing is copied.
"""

from typing import Any

import torch
from torch.fx import Node

from narrowbit.graph.passes import nodes, views
from narrowbit.graph.passes.nodes import LeftAloneError, emit, kind, same_sizes, value
from narrowbit.ops.storage import PLAIN, geometry

aten = torch.ops.aten
_ALIGNED_ROWS = 16


def _columns(call: Node, steps: list[Node]) -> dict[Node, range] | None:
    """The slices of a call's columns that others read. None if one reads the whole, or slices the rows."""
    whole, found, pending = value(call), {}, [call]
    while pending:
        node = pending.pop()
        users = [
            each
            for user in nodes.readers(node)
            for each in (nodes.readers(user) if kind(user) in views.SPLITS else [user])
        ]
        sliced = [views.sliced_from(user) for user in users]
        if all(
            each and each[0] is node and same_sizes(value(user).shape[:-1], whole.shape[:-1])
            for user, each in zip(users, sliced, strict=True)
        ):
            steps += [node, *nodes.readers(node)]
            pending += users
            continue
        if node is call:
            return None
        start, width = value(node).storage_offset() - whole.storage_offset(), value(node).shape[-1]
        if not (nodes.is_constant(start) and nodes.is_constant(width)):
            return None
        found[node] = range(int(start), int(start + width))
    return found


def _gate_and_up(columns: dict[Node, range]) -> tuple[Node, Node] | None:
    for gate in columns:
        activated, *others = nodes.readers(gate)
        if others or not nodes.activation(activated) or len(products := nodes.readers(activated)) != 1:
            continue
        for first, up in nodes.factors(products[0], "mul"):
            if first is activated and up in columns and nodes.readers(up) == products:
                return (gate, up) if len(columns[gate]) == len(columns[up]) else None
    return None


def _on_rows(call: Node, rows: range, block: int) -> Node:
    """The call for some of its weight's rows, which have one row of scales for each `block`."""
    given = nodes.operands(call)
    changes: dict[str, Any] = {"rows": len(rows)}
    per_row = given["tensor_scale"] is not None and not same_sizes(value(given["tensor_scale"]).shape, [1, 1])
    for name, step in {
        "data": 1,
        "bias": 1,
        "branch_up": 1,
        "scales": block,
        "offsets": 1,
        "tensor_scale": int(per_row),
    }.items():
        if given[name] is not None and step:
            changes[name] = emit(
                call, aten.slice.Tensor, given[name], 0, rows.start // step, -(-rows.stop // step)
            )
    return nodes.emit_linear(call, **given | changes)


def split_at_gate(call: Node) -> str | None:
    """Splits a call whose slices meet in `activation(gate) * up`. Other slices get one call together."""
    given = nodes.operands(call) if kind(call) == nodes.LINEAR else None
    if not given or any(given[name] for name in ("epilogue", "residual", "up_data")):
        return None
    steps: list[Node] = []
    columns = _columns(call, steps)
    if not columns or not (pair := _gate_and_up(columns)) or value(call).requires_grad:
        return None
    runs = [columns.pop(each) for each in pair]
    if columns:
        runs.append(
            range(min(each.start for each in columns.values()), max(each.stop for each in columns.values()))
        )
    block = geometry(given["format"], given["group_size"]).block_rows
    if len({row for run in runs for row in run}) < sum(map(len, runs)):
        raise LeftAloneError("its other columns overlap its gate, or lie on both sides of it")
    if given["layout"] != PLAIN or any(run.start % max(block, _ALIGNED_ROWS) for run in runs):
        raise LeftAloneError("its weight is packed, or cannot be cut where its gate starts")
    if not all(map(views.takes_other_gaps, columns)):
        raise LeftAloneError("its other columns are written or handed out, which depends on how they lie")

    gate, up, *rest = (_on_rows(call, run, block) for run in runs)
    for old, new in zip(pair, (gate, up), strict=True):
        old.replace_all_uses_with(new)
    for old, run in columns.items():
        start = run.start - runs[2].start
        old.replace_all_uses_with(emit(call, aten.slice.Tensor, rest[0], -1, start, start + len(run)))
    nodes.discard([*steps, *pair, *columns])
    return "was split at its gate"
