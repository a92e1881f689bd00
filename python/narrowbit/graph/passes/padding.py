"""Pads a `narrowbit::linear` whose rows are not aligned, since a GPU's fast products cannot take those.

The weight is padded anew at each call, which costs little beside a product with many tokens.
"""

import math
from typing import Any

import torch
from torch.fx import Node

from narrowbit.graph.passes import linear, nodes, scales, views
from narrowbit.graph.passes.nodes import emit, kind, source, value

aten = torch.ops.aten
DEVICE_TYPE = "cuda"
FEWEST_TOKENS = 256
_VECTOR = 16  # bytes
_WEIGHT_ONLY_COLUMNS = 32


def _padded(call: Node, node: Node | None, *amounts: int) -> Node | None:
    if node is None or not any(amounts):
        return node
    if value(node).itemsize == 1:  # Inductor cannot pad 8-bit floats
        node = emit(call, aten.view.dtype, node, torch.uint8)
    return nodes.padded(call, node, *amounts)


def _can_pad(call: Node) -> bool:
    given = nodes.operands(call) if kind(call) == nodes.LINEAR else None
    if not given or given["input_scales"] or not scales.has_row_scales(given) or linear.has_norm(given):
        return False
    if value(call).requires_grad or (given["branch_up"] and given["up_data"]):
        return False
    sizes = given["rows"], given["columns"]
    return all(type(size) is int for size in sizes) and tuple(value(given["data"]).shape) == sizes


def _padded_call(call: Node, input: Node | None, more_rows: int, more_columns: int) -> Node:
    """Its new outputs are zeros, whatever its activation."""
    given = nodes.operands(call)
    changes: dict[str, Any] = {
        "input": input,
        "residual": _padded(call, given["residual"], more_rows),
        "branch_down": _padded(call, given["branch_down"], more_columns),
        "branch_up": _padded(call, given["branch_up"], 0, more_rows),
        "rows": given["rows"] + more_rows,
        "columns": given["columns"] + more_columns,
    }
    amounts = {"data": (more_columns, more_rows), "scales": (0, more_rows), "bias": (more_rows,)}
    for part, more in amounts.items():
        changes |= {name: _padded(call, given[name], *more) for name in (part, f"up_{part}")}
    return nodes.emit_linear(call, **given | changes)


def _padded_input(call: Node, more: int, steps: list[Node]) -> Node | None:
    """A layer that makes the input writes the zeros itself, which saves a copy."""
    maker, taken = source(call), list[Node]()
    while nodes.is_identity(maker):
        taken.append(maker)
        maker = source(maker)
    taken.append(maker)
    if not more or not _can_pad(maker) or not nodes.is_private(taken, call) or call.args.count(taken[0]) > 1:
        return _padded(call, source(call), more)
    steps += taken
    return _padded_call(maker, source(maker), more, 0)


def pad_to_vectors(call: Node) -> str | None:
    """Gives the rows of a call's input, weight and result whole numbers of vectors."""
    if not _can_pad(call) or (result := value(call)).device.type != DEVICE_TYPE:
        return None
    given = nodes.operands(call)
    more_rows = -given["rows"] % (_VECTOR // result.itemsize)
    more_columns = -given["columns"] % (_VECTOR if given["input_format"] else _WEIGHT_ONLY_COLUMNS)
    tokens = math.prod(map(nodes.example_size, result.shape[:-1]))
    if not (more_rows or more_columns) or tokens < FEWEST_TOKENS:
        return None
    steps = [call]
    padded = _padded_call(call, _padded_input(call, more_columns, steps), more_rows, more_columns)
    nodes.replace(call, views.like(call, emit(call, aten.slice.Tensor, padded, -1, 0, given["rows"])))
    nodes.discard(steps)
    return "is padded to aligned rows"
