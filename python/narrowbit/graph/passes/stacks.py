"""Makes one product of the calls on one input whose weights lie end to end, as Q's, K's and V's may."""

import itertools
from typing import Any

import torch
from torch.fx import Node

from narrowbit.graph.passes import linear, nodes, views
from narrowbit.graph.passes.nodes import emit, kind, same_sizes, source, value

aten = torch.ops.aten
_PARTS = ("data", "scales", "offsets", "bias")


def _shared(call: Node) -> list[Any]:
    given = nodes.operands(call)
    return [given[name] for name in given if name not in (*_PARTS, "rows")] + [given["bias"] is None]


def _follows(first: Node, second: Node) -> bool:
    """Whether the second call's weight starts where the first's ends."""
    for name in _PARTS:
        one, other = (value(nodes.operands(call)[name]) for call in (first, second))
        if one is not None and not (
            nodes.shares_memory(one, other)
            and len(one) == value(first).shape[-1]
            and same_sizes([one.storage_offset() + one.numel()], [other.storage_offset()])
        ):
            return False
    return True


def _run_with(call: Node) -> list[Node]:
    """The like calls whose weights lie end to end with this one's, in the order of memory."""
    like = [
        user
        for user in source(call).users
        if kind(user) == nodes.LINEAR and _shared(user) == _shared(call) and views.takes_other_gaps(user)
    ]
    like.sort(key=lambda each: nodes.example_size(value(nodes.operands(each)["data"]).storage_offset()))
    runs = [like[:1]]
    for previous, each in itertools.pairwise(like):
        if _follows(previous, each):
            runs[-1].append(each)
        else:
            runs.append([each])
    return next((run for run in runs if call in run), [])


def stack_calls(call: Node) -> str | None:
    """Replaces the calls by slices of one. It checks again, whenever it runs, how the weights lie."""
    if kind(call) != nodes.LINEAR or not linear.is_bare(nodes.operands(call)) or value(call).requires_grad:
        return None
    if nodes.operands(call)["branch_up"] or len(run := _run_with(call)) < 2:
        return None
    first, given = min(run), [nodes.operands(each) for each in run]
    nodes.require_no_write(run, max(run))
    parts = [[nodes.hoisted(each[name], first) for each in given if each[name]] for name in _PARTS]
    widths = [int(value(each).shape[-1]) for each in run]
    operands = (given[0] | {"rows": sum(widths)}).values()
    whole = emit(first, torch.ops.narrowbit.linear_stacked.default, *parts, *operands)
    for each, end, width in zip(run, itertools.accumulate(widths), widths, strict=True):
        each.replace_all_uses_with(emit(first, aten.slice.Tensor, whole, -1, end - width, end))
    nodes.erase(run)
    return f"is one product of {len(run)} layers"
