"""Pads a `narrowbit::linear` whose rows are not aligned, since a GPU's fast products cannot take those.

The weight is padded anew at each call, which costs little beside a product with many tokens.
"""

import math
from typing import Any

import torch
from torch.fx import Node

from narrowbit.graph.passes import linear, nodes, scales, views
from narrowbit.graph.passes.nodes import emit, kind, value

aten = torch.ops.aten
DEVICE_TYPE = "cuda"
FEWEST_TOKENS = 256
_VECTOR = 16  # bytes


def _padded(call: Node, node: Node | None, *amounts: int) -> Node | None:
    if node is None or not any(amounts):
        return node
    if value(node).itemsize == 1:  # Inductor cannot pad 8-bit floats
        node = emit(call, aten.view.dtype, node, torch.uint8)
    return nodes.padded(call, node, *amounts)


def pad_to_vectors(call: Node) -> str | None:
    """Gives the rows of a call's input, weight and result whole numbers of vectors."""
    given = nodes.operands(call) if kind(call) == nodes.LINEAR else None
    if not given or given["input_scales"] or not scales.has_row_scales(given):
        return None
    if linear.has_norm(given) or (given["branch_up"] and given["up_data"]):
        return None
    result, rows, columns = value(call), given["rows"], given["columns"]
    if result.device.type != DEVICE_TYPE or result.requires_grad or (type(rows), type(columns)) != (int, int):
        return None
    more_rows, more_columns = -rows % (_VECTOR // result.itemsize), -columns % _VECTOR
    tokens = math.prod(map(nodes.example_size, result.shape[:-1]))
    if not (more_rows or more_columns) or tokens < FEWEST_TOKENS or value(given["data"]).shape[1] != columns:
        return None
    changes: dict[str, Any] = {
        "input": _padded(call, given["input"], more_columns),
        "residual": _padded(call, given["residual"], more_rows),
        "branch_down": _padded(call, given["branch_down"], more_columns),
        "branch_up": _padded(call, given["branch_up"], 0, more_rows),
        "rows": rows + more_rows,
        "columns": columns + more_columns,
    }
    for part, amounts in {
        "data": (more_columns, more_rows),
        "scales": (0, more_rows),
        "bias": (more_rows,),
    }.items():
        changes |= {name: _padded(call, given[name], *amounts) for name in (part, f"up_{part}")}
    padded = nodes.emit_linear(call, **given | changes)
    nodes.replace(call, views.like(call, emit(call, aten.slice.Tensor, padded, -1, 0, rows)))
    nodes.erase([call])
    return "is padded to aligned rows"
