"""Moves the RMSNorm and RoPE of queries and keys into their attention call.

Joint attention joins runs of tokens, such as a text's and an image's, that each have their own norm and RoPE.
The call takes them all at once: its tables hold each run's angles, times that run's weights.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from narrowbit.graph.passes import attention, nodes, norms, rope, sizes, views
from narrowbit.graph.passes.nodes import Emitter, LeftAloneError, kind, same_sizes, value

aten = torch.ops.aten


@dataclass
class _Run:
    """Some of the tokens, with their heads or before they are split into heads."""

    input: Node
    axes: list[int]  # where its batch, heads and tokens are
    norm: norms.Norm | None = None


@dataclass
class _Rotation:
    """What happens to queries or keys, gathered from the call back to their projections."""

    runs: list[_Run]
    ropes: list[tuple[rope.Rope | None, _Run]] = field(default_factory=list)  # and the tokens that each turns
    joined: list[Node] = field(default_factory=list)
    read: list[Node] = field(default_factory=list)

    @property
    def pairings(self) -> set[str]:
        return {found.pairing for found, _ in self.ropes if found}


def _before_rope(run: _Run, reader: Node, steps: list[Node]) -> tuple[rope.Rope | None, _Run]:
    dtype, moves = value(run.input).dtype, list[Node]()
    last, axes = views.before_moves(run.input, run.axes, dtype, moves)
    if (found := rope.find(last, moves[-1] if moves else reader, axes, dtype)) is None:
        return None, run
    steps += moves + found.steps
    return found, _Run(found.heads, axes)


def _runs_of(whole: _Run, steps: list[Node]) -> list[_Run]:
    """The runs that a tensor is joined from. The last of the new steps joins them."""
    dtype, moves = value(whole.input).dtype, list[Node]()
    last, axes = views.before_moves(whole.input, whole.axes, dtype, moves)
    parts = views.parts_of(last, axes[2]) if value(last).dtype == dtype else []
    if len(parts) < 2:
        return []
    steps += [*moves, last]
    return [_Run(part, axes) for part in parts]


def _with_rope(call: Node, operand: _Run) -> _Rotation:
    """One RoPE of all tokens, or one for each of some runs."""
    steps: list[Node] = []
    found, whole = _before_rope(operand, call, steps)
    if found:
        return _Rotation([whole], [(found, whole)], steps)
    runs = _runs_of(operand, steps)
    cat = steps[-1] if runs else call
    ropes = [_before_rope(run, cat, steps) for run in runs]
    runs = [run for _, run in ropes]
    rotation = _Rotation(runs, ropes, steps)
    if len(rotation.pairings) != 1:
        return _Rotation([operand])
    axes, read = runs[0].axes, list[Node]()
    parts = [nodes.before_casts(run.input, value(run.input).dtype, read) for run in runs]
    tiled = views.tiled_by(parts, axes[2], read) if all(run.axes == axes for run in runs) else None
    if tiled and value(tiled).dtype == value(operand.input).dtype:
        rotation.runs, rotation.read = [_Run(tiled, axes)], read
    return rotation


def _before_norm(run: _Run, steps: list[Node]) -> _Run | None:
    """An RMSNorm of each head, or of each token before it is split into heads."""
    dtype = value(run.input).dtype
    node, axes = views.before_moves(run.input, run.axes, dtype, steps)
    if whole := views.before_heads(node, axes):
        steps.append(node)
        node = whole
    norm = norms.find(node, dtype)
    if not norm or norm.kind != "rms" or norm.bias or norm.shift or norm.factor:
        return None
    if norm.scale and (norm.weight or value(norm.scale).ndim != 1):
        return None
    steps += norm.joined
    return _Run(norm.input, axes, norm)


def _take_norms(found: _Rotation, call: Node) -> None:
    """Several runs must all have a norm of each head, with one epsilon."""
    steps: list[Node] = []
    runs = (len(found.runs) == 1 and _runs_of(found.runs[0], steps)) or found.runs
    normed = [each for run in runs if (each := _before_norm(run, steps))]
    taken = [run.norm for run in normed if run.norm]
    if len(taken) < len(runs) or len({norm.epsilon for norm in taken}) > 1:
        return
    if len(runs) > 1 and any(value(run.input).ndim != 4 for run in normed):
        return
    # Only at batch 1 can a projection write into the joined tensor. A copy can apply the norm for nothing.
    if len(runs) > 1 and len(found.ropes) < 2 and not same_sizes(value(call)[0].shape[:1], [1]):
        return
    read = [*found.read, *(step for norm in taken for step in norm.read)]
    if nodes.is_private([*found.joined, *found.read, *steps], call):
        found.runs, found.joined, found.read = normed, [*found.joined, *steps], read


def _find(call: Node, operand: Node, axes: list[int] = views.HEADS_FIRST) -> _Rotation:
    """It is empty where nothing can move. Keys that also go to a cache are still needed, so they stay."""
    whole = _Run(operand, axes)
    if call.args.count(operand) > 1:
        return _Rotation([whole])
    found = _with_rope(call, whole)
    if not nodes.is_private(found.joined, call):
        return _Rotation([whole])
    _take_norms(found, call)
    return found


def _heads(emit: Emitter, runs: list[_Run], dim: int) -> Node:
    """The runs as one [batch, heads, tokens, dim]."""
    parts = []
    for run in runs:
        part = run.input if value(run.input).ndim == 4 else emit(aten.unflatten.int, run.input, 2, [-1, dim])
        axes = run.axes if len(runs) == 1 else [run.axes[axis] for axis in views.HEADS_LAST]
        parts.append(part if axes == views.HEADS_FIRST else emit(aten.permute.default, part, [*axes, 3]))
    if len(parts) == 1:
        return parts[0]
    return emit(aten.permute.default, emit(aten.cat.default, parts, 1), [*views.HEADS_LAST, 3])


def _filled(emit: Emitter, dim: int, number: int) -> Node:
    device = value(emit.before)[0].device
    return emit(aten.full.default, [dim], number, dtype=torch.float32, device=device)


def _weight(emit: Emitter, norm: norms.Norm) -> Node:
    if norm.scale:
        return emit(aten.add.Tensor, emit(aten.to.dtype, norm.scale, torch.float32), 1)
    return norm.weight or _filled(emit, int(value(norm.input).shape[-1]), 1)


def _by_runs(emit: Emitter, tables: list[Node], runs: list[_Run]) -> Node:
    """One table for all tokens, from one that broadcasts to each run."""
    shared = all(value(table).ndim == 1 or same_sizes(value(table).shape[:1], [1]) for table in tables)
    parts = []
    for table, run in zip(tables, runs, strict=True):
        batch, tokens = (sizes.size_of(emit.before, run.input, axis) for axis in run.axes[::2])
        part = emit(aten.to.dtype, table, torch.float32)
        parts.append(emit(aten.expand.default, part, [1 if shared else batch, tokens, -1]))
    return emit(aten.cat.default, parts, 1)


def _partners(emit: Emitter, table: Node, pairing: str) -> Node:
    """Exchanges the two channels of each pair."""
    shape, axis = rope.PAIRS[pairing]
    pairs = emit(aten.flip.default, emit(aten.unflatten.int, table, -1, shape), [axis])
    return emit(aten.flatten.using_ints, pairs, -2)


def _operands(emit: Emitter, found: _Rotation, dim: int) -> tuple[Any, ...]:
    """The norm's weight and epsilon, cos, sin and the pairing."""
    taken = [run.norm for run in found.runs if run.norm]
    weight, epsilon = (_weight(emit, taken[0]), taken[0].epsilon) if taken else (None, None)
    if not found.ropes and len(taken) < 2:
        return weight, epsilon, None, None, None

    pairing = next(iter(found.pairings), "interleaved")
    if len(found.ropes) == 1 and (only := found.ropes[0][0]):
        cos, sin = only.tables(emit)
    elif found.ropes:
        pairs = [
            each.tables(emit) if each else [_filled(emit, dim, 1), _filled(emit, dim, 0)]
            for each, _ in found.ropes
        ]
        turned = [run for _, run in found.ropes]
        cos, sin = (_by_runs(emit, list(tables), turned) for tables in zip(*pairs, strict=True))
    else:
        cos, sin = _filled(emit, dim, 1), _filled(emit, dim, 0)
    if len(taken) > 1:
        weights = [_weight(emit, norm) for norm in taken]
        partners = [_partners(emit, each, pairing) for each in weights]
        cos = emit(aten.mul.Tensor, cos, _by_runs(emit, weights, found.runs))
        sin = emit(aten.mul.Tensor, sin, _by_runs(emit, partners, found.runs))
        weight = _filled(emit, dim, 1)
    return weight, epsilon, cos, sin, pairing


def take_rotation(
    emit: Emitter, operand: Node, axes: list[int]
) -> tuple[Node, tuple[Any, ...], list[Node]] | None:
    """For a call other than attention: an operand before its rotation, that rotation's operands, its steps.

    `axes` says where the operand's batch, heads and tokens are. The result has its heads first.
    """
    found = _find(emit.before, operand, axes)
    steps, dim = [*found.joined, *found.read], value(operand).shape[-1]
    if not steps or any(map(nodes.may_write, steps)):
        return None
    if not all(nodes.is_fake(value(run.input)) for run in found.runs):
        return None
    nodes.require_no_write(steps, emit.before)
    return _heads(emit, found.runs, dim), _operands(emit, found, dim), steps


def fuse_rotation(call: Node) -> str | None:
    """Takes in the norm and RoPE of the queries, and those of the keys."""
    given = nodes.operands(call) if kind(call) == "narrowbit::attention" else None
    if not given or given["backend"] not in (None, "cpu", "cuda") or value(call)[0].requires_grad:
        return None
    *_, tokens, dim = value(given["query"]).shape
    found = {name: _find(call, given[name]) for name in ("query", "key")}
    steps = [step for each in found.values() for step in (*each.joined, *each.read)]
    inputs = [run.input for each in found.values() for run in each.runs]
    if not steps or not all(nodes.is_fake(value(each)) for each in inputs):
        return None
    if same_sizes([tokens], [1]):
        raise LeftAloneError("it has one query, whose rotation costs less beside the cache's update")
    proved = {step for each in found.values() for turn, _ in each.ropes if turn for step in turn.steps}
    if any(nodes.may_write(step) and step not in proved for step in steps):
        raise LeftAloneError("its rotation works in place")
    nodes.require_no_write(steps, call)

    emit = Emitter(call)
    heads = {name: _heads(emit, each.runs, dim) for name, each in found.items()}
    rotations = [_operands(emit, each, dim) for each in found.values()]
    operands = *(given | heads).values(), *rotations[0], *rotations[1]
    attention.replace_call(call, torch.ops.narrowbit.rotated_attention.default, operands)
    nodes.discard(steps)
    return "took in the rotation of its " + " and ".join(name for name, each in found.items() if each.joined)
