"""Folds factors of a `narrowbit::linear`'s columns into its weight's scales."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from narrowbit.graph.passes import linear, nodes
from narrowbit.graph.passes.nodes import LeftAloneError, emit, kind, same_sizes, source, value
from narrowbit.ops.storage import FLOATS, PLAIN, geometry

aten = torch.ops.aten


def has_row_scales(given: dict[str, Any]) -> bool:
    """Whether a call's operands have a plain weight with one scale for each row."""
    weight = geometry(given["format"], given["group_size"])
    return given["layout"] == PLAIN and (weight.block_rows, weight.block_columns) == (1, 0)


def _gated_terms(total: Node, dtype: torch.dtype) -> Iterator[tuple[Any, Any, Any, list[Node]]]:
    """Each way to read a node as `residual + result * gate`, with the steps of the product."""
    if kind(total) == "addcmul" and len(total.args) == 3 and not total.kwargs:
        residual, first, second = total.args
        yield from ((residual, first, second, []), (residual, second, first, []))
    for residual, term in nodes.factors(total, "add"):
        product = nodes.before_casts(term, dtype, steps := list[Node]())
        for result, gate in nodes.factors(product, "mul"):
            yield residual, result, gate, [product, *steps]


def _is_per_column(gate: Any, call: Node) -> bool:
    ours, fake = value(call), value(gate)
    if not nodes.is_tensor(gate):
        return isinstance(fake, int | float | torch.SymFloat)
    ones = [1] * (fake.ndim - 1)
    alike = nodes.is_fake(fake) and fake.device == ours.device and fake.dtype in FLOATS
    return alike and fake.ndim <= ours.ndim and same_sizes(fake.shape, [*ones, ours.shape[-1]])


def _gated_weight(before: Node, given: dict[str, Any], gate: Any) -> dict[str, Node]:
    """The scales, the bias and the branch of a call, times a gate."""
    column = gate
    if nodes.is_tensor(gate):
        gate = emit(before, aten.reshape.default, nodes.cast(before, gate, torch.float32), [-1])
        column = emit(before, aten.unsqueeze.default, gate, 1)
    scales = emit(before, aten.view.dtype, given["scales"], torch.float32)
    changes = {"scales": emit(before, operator.mul, scales, column)}
    for name, factor in {"bias": gate, "branch_up": column}.items():
        if part := given[name]:
            changes[name] = nodes.cast(before, emit(before, operator.mul, part, factor), value(part).dtype)
    return changes


def fuse_gated_residual(last: Node) -> str | None:
    """Makes one call of `residual + call * gate`, which may be computed in f32. `last` ends it."""
    if not nodes.may_end_a_sum(last):
        return None
    dtype, casts, read = value(last).dtype, list[Node](), list[Node]()
    total = nodes.before_casts(last, dtype, casts)
    for term, result, gate, steps in _gated_terms(total, dtype):
        call = nodes.before_casts(result, dtype, steps)
        residual = nodes.as_stored(term, dtype, read)
        if kind(call) != nodes.LINEAR or value(call).dtype != dtype or residual is None:
            continue
        chain = sorted({call, *steps, total, *casts})
        given = nodes.operands(call)
        if not linear.is_bare(given) or not nodes.is_private(chain[:-1], last) or {residual, gate} & {*chain}:
            continue
        if not _is_per_column(gate, call):
            raise LeftAloneError("its gate differs between rows")
        if not has_row_scales(given):
            raise LeftAloneError("its weight has no plain scale for each row to take in the gate")
        if any(nodes.may_write(step) for step in chain):
            raise LeftAloneError("its gate or its sum works in place")
        linear.require_residual(call, residual, last)
        linear.require_movable(chain)
        nodes.require_no_write([*read, *chain], last)
        linear.absorb(chain, residual=residual, **_gated_weight(last, given, gate))
        nodes.discard(read)
        return "took a gate into a layer's scales, and a residual into its epilogue"
    return None


def fuse_stretch(product: Node) -> str | None:
    """Moves a constant factor between a call and an activation into the call."""
    call, number = nodes.constant_factor(product) or (product, 1)
    if kind(call) != nodes.LINEAR or nodes.readers(call) != [product]:
        return None
    given, users = nodes.operands(call), nodes.readers(product)
    if not (linear.is_bare(given) and has_row_scales(given) and all(map(nodes.activation, users))):
        return None
    linear.require_movable([call, product])
    linear.absorb([call, product], **_gated_weight(product, given, number))
    return "went into the scales of the layer before it"


def fuse_input_factor(call: Node) -> str | None:
    """Moves a constant factor between an activation and a call into the call."""
    given = nodes.operands(call) if kind(call) == nodes.LINEAR else None
    if not given or not (found := nodes.constant_factor(product := source(call))) or given["up_data"]:
        return None
    input, number = found
    if not nodes.activation(input) or nodes.readers(product) != [call] or call.args.count(product) > 1:
        return None
    if not has_row_scales(given) or linear.has_norm(given):
        return None
    nodes.require_no_write([product], call)
    nodes.change(call, input=input, **_gated_weight(call, given | {"bias": None}, number))
    nodes.erase([product])
    return "took a factor of its input into its scales"
