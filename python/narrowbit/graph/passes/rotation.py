"""Moves the RMSNorm and RoPE of queries and keys into their attention call."""

import itertools
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Node
from torch.fx.node import map_arg

from narrowbit.graph.passes import nodes, norms
from narrowbit.graph.passes.nodes import (
    LeftAloneError,
    argument,
    emit,
    factors,
    kind,
    same_sizes,
    source,
    value,
)
from narrowbit.ops.storage import FLOATS

aten = torch.ops.aten
_SHUFFLES = nodes.CASTS | nodes.RESHAPES | {
    "unflatten", "getitem", "slice", "select", "unbind", "chunk", "split", "neg", "cat", "concat", "stack",
    "contiguous",
}  # fmt: skip
_HEADS_LAST = [0, 2, 1]


@dataclass
class _Rotation:
    """What happens to queries or keys, gathered from the call back to their projection."""

    input: Node
    axes: list[int]  # where its batch, heads and tokens are
    tables: tuple[Node, ...] = ()  # cos and sin, with an entry for each channel or for each pair
    table_axes: list[int] = field(default_factory=list)
    pairing: str | None = None
    joined: list[Node] = field(default_factory=list)
    read: list[Node] = field(default_factory=list)
    writes: list[Node] = field(default_factory=list)  # that fill its result
    weight: Node | None = None
    epsilon: Any = None


def _before_moves(
    node: Node, axes: list[int], dtype: torch.dtype, steps: list[Node]
) -> tuple[Node, list[int]]:
    """Steps back over casts, and over exchanges of the first three axes."""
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


class _NotAShuffleError(Exception):
    pass


def _channels(node: Any, heads: Node, steps: list[Node]) -> Any:
    """What `node` makes of one head of `heads` whose channels are 1, 2, 3 and so on."""
    fake, like = value(node), value(heads)
    if isinstance(fake, int | torch.SymInt):
        return fake.node.hint if isinstance(fake, torch.SymInt) and fake.node.expr.is_number else fake
    if node is heads:
        return torch.arange(1, like.shape[3] + 1, device="cpu").view(1, 1, 1, -1)
    parts = [fake] if isinstance(fake, Tensor) else fake
    if kind(node) not in _SHUFFLES or nodes.may_write(node) or not isinstance(parts, list | tuple):
        raise _NotAShuffleError
    for part in parts:
        if not (isinstance(part, Tensor) and part.dtype in (like.dtype, torch.float32)):
            raise _NotAShuffleError
    steps.append(node)
    if kind(node) in nodes.CASTS | nodes.RESHAPES | {"unflatten"}:
        result = _channels(source(node), heads, steps).reshape(1, 1, 1, *map(int, fake.shape[3:]))
    else:
        result = nodes.call(
            node, *map_arg((node.args, node.kwargs), lambda each: _channels(each, heads, steps))
        )
    for part, made in zip(parts, [result] if isinstance(result, Tensor) else result, strict=True):
        if not (
            same_sizes(part.shape[:3], like.shape[:3]) and same_sizes(made.shape, [1, 1, 1, *part.shape[3:]])
        ):
            raise _NotAShuffleError
    return result


def _picked(node: Any, heads: Node, steps: list[Node]) -> list[int] | None:
    """The channels of `heads` that `node` holds, from 1 and with their signs. None if it holds others."""
    if not nodes.is_tensor(node) or not isinstance(value(heads).shape[3], int):
        return None
    try:
        with unset_fake_temporarily():
            return _channels(node, heads, steps).flatten().tolist()  # type: ignore[no-any-return]
    except (_NotAShuffleError, IndexError, RuntimeError, TypeError, ValueError):  # it indexes the other axes
        return None


def _pairing(turned: Any, heads: Node, steps: list[Node]) -> str | None:
    """Whether `turned` is (-b, a) for each pair (a, b) of a head's channels, and for which pairs."""
    channels = _picked(turned, heads, steps)
    if not channels or len(channels) != value(heads).shape[3] or len(channels) % 2:
        return None
    for pairing, reach in (("interleaved", 1), ("halves", len(channels) // 2)):
        pairs = [
            each + 1 - reach if each // reach % 2 else -(each + 1 + reach) for each in range(len(channels))
        ]
        if channels == pairs:
            return pairing
    return None


def _are_tables(cos: Any, sin: Any, like: Node, head_axis: int) -> bool:
    """Whether both have an entry for each of `like`'s channels, which all heads share."""
    for fake in map(value, (cos, sin)):
        if not nodes.is_fake(fake) or fake.dtype not in FLOATS or fake.device != value(like).device:
            return False
        shape = [1] * (4 - fake.ndim) + list(fake.shape)
        if not same_sizes([shape[head_axis], shape[3]], [1, value(like).shape[3]]):
            return False
    return bool(value(cos).dtype == value(sin).dtype)


def _products(first: Any, second: Any) -> Iterator[tuple[Any, Any, Any, Any]]:
    for one, other in itertools.product(factors(first, "mul"), factors(second, "mul")):
        yield *one, *other


def _summed_rope(total: Node, axes: list[int], dtype: torch.dtype) -> _Rotation | None:
    """`x * cos + turned(x) * sin`."""
    for straight, crossed in factors(total, "add"):
        for plain, cos, turned, sin in _products(straight, crossed):
            read: list[Node] = []
            heads = nodes.as_stored(plain, dtype, read)
            if heads is None or not same_sizes(value(heads).shape, value(total).shape):
                continue
            steps = [total, straight, crossed]
            if _are_tables(cos, sin, heads, axes[1]) and (pairing := _pairing(turned, heads, steps)):
                joined = [step for step in steps if step not in read]
                return _Rotation(heads, axes, (cos, sin), axes, pairing, joined, read)
    return None


def _alternate_writes(out: Node, steps: list[Node]) -> dict[int, Any]:
    """What is written to `out[..., start::2]`, by `start`. Dynamo has a `setitem`, and export a `copy_`."""
    written = {}
    for user in nodes.readers(out):
        for start in (0, 1):
            if kind(user) == "setitem" and user.args[:2] == (out, (..., slice(start, None, 2))):
                written[start], writes = user.args[2], [user]
            elif (
                kind(user) == "slice" and user.args[1] in (3, -1) and user.args[2:] == (start, sys.maxsize, 2)
            ):
                writes = [user, *nodes.readers(user)]
                if len(writes) != 2 or kind(writes[1]) != "copy" or source(writes[1]) is not user:
                    return {}
                written[start] = writes[1].args[1]
            else:
                continue
            steps += writes
    return written


def _written_rope(out: Node, axes: list[int], reader: Node) -> _Rotation | None:
    """Wan's `out[..., 0::2] = a * cos - b * sin` and `out[..., 1::2] = a * sin + b * cos`."""
    writes: list[Node] = []
    written = _alternate_writes(out, writes) if kind(out) == "empty_like" and len(out.args) == 1 else {}
    if len(written) != 2 or sum(map(nodes.may_write, writes)) != 2 or max(writes) > reader:
        return None
    heads, even, odd = source(out), written[0], written[1]
    if value(heads).dtype != value(out).dtype or kind(even) != "sub" or len(even.args) != 2 or even.kwargs:
        return None
    for a, cos, b, sin in _products(*even.args):
        steps = [out, even, odd, *even.args]
        sums = [[set(term.args) for term in pair if factors(term, "mul")] for pair in factors(odd, "add")]
        picked = [_picked(half, heads, steps) for half in (a, b)]
        if [{a, sin}, {b, cos}] not in sums or not picked[0] or not _are_tables(cos, sin, a, axes[1]):
            continue
        if picked == [list(range(start, value(heads).shape[3] + 1, 2)) for start in (1, 2)]:
            return _Rotation(heads, axes, (cos, sin), axes, "interleaved", [*steps, *odd.args], writes=writes)
    return None


def _take_norm(found: _Rotation, call: Node, dtype: torch.dtype) -> None:
    """An RMSNorm of each head, or of each token before it is split into heads."""
    steps: list[Node] = []
    node, axes = _before_moves(found.input, found.axes, dtype, steps)
    if kind(node) in nodes.RESHAPES | {"unflatten"} and axes == _HEADS_LAST and not nodes.may_write(node):
        batch, tokens, heads, dim = value(node).shape
        if same_sizes(value(source(node)).shape, [batch, tokens, heads * dim]) and isinstance(dim, int):
            steps.append(node)
            node = source(node)
    norm = norms.find(node, dtype)
    if not norm or norm.kind != "rms" or not norm.weight or norm.bias or norm.scale or norm.shift:
        return
    joined = [*found.joined, *steps, *norm.joined]
    if nodes.is_private([*joined, *found.read, *found.writes], call):
        found.input, found.axes, found.weight, found.epsilon = norm.input, axes, norm.weight, norm.epsilon
        found.joined, found.read = joined, [*found.read, *norm.read]


def _find(call: Node, operand: Node) -> _Rotation:
    """It is empty where nothing can move. Keys that also go to a cache are still needed, so they stay."""
    dtype = value(operand).dtype
    found = _Rotation(operand, [0, 1, 2])
    if call.args.count(operand) > 1:
        return found
    moves: list[Node] = []
    last, axes = _before_moves(operand, found.axes, dtype, moves)
    if rope := _summed_rope(last, axes, dtype) or _written_rope(last, axes, moves[-1] if moves else call):
        rope.joined += moves
        if not nodes.is_private([*rope.joined, *rope.writes], call):
            return found
        found = rope
    _take_norm(found, call, dtype)
    return found


def _per_channel(call: Node, table: Node, dim: int) -> Node:
    """Repeats the entries of a table of pairs: once in the graph, though each block slices it anew."""
    if same_sizes(value(table).shape[-1:], [dim]):
        return table
    if kind(table) in ("getitem", "slice") and not nodes.written_in(call.graph)(table):
        twins = (
            each for each in source(table).users if (each.target, each.args) == (table.target, table.args)
        )
        users: list[Node] = [user for twin in twins for user in twin.users]
        for user in users:
            if user < call and user.target is aten.repeat_interleave.self_int and user.args[1:] == (2, -1):
                return user
    return emit(call, aten.repeat_interleave.self_int, table, 2, -1)


def _operands(call: Node, found: _Rotation, dim: int) -> tuple[Node, list[Any]]:
    """The tensor as [batch, heads, tokens, dim], and the rotation's arguments."""

    def ordered(node: Node, axes: list[int]) -> Node:
        while value(node).ndim < 4:
            node = emit(call, aten.unsqueeze.default, node, 0)
        return node if axes == sorted(axes) else emit(call, aten.permute.default, node, [*axes, 3])

    heads = found.input
    if value(heads).ndim == 3:
        heads = emit(call, aten.unflatten.int, heads, 2, [-1, dim])
    tables = [ordered(_per_channel(call, table, dim), found.table_axes) for table in found.tables]
    tables = [emit(call, aten.select.int, table, 1, 0) for table in tables]
    return ordered(heads, found.axes), [
        found.weight,
        found.epsilon,
        *[*tables, None, None][:2],
        found.pairing,
    ]


def fuse_rotation(call: Node) -> str | None:
    """Takes in the norm and RoPE of the queries, and those of the keys."""
    given = nodes.operands(call) if kind(call) == "narrowbit::attention" else None
    if not given or given["backend"] not in (None, "cpu", "cuda") or value(call)[0].requires_grad:
        return None
    found = {name: _find(call, given[name]) for name in ("query", "key")}
    steps = [step for each in found.values() for step in (*each.joined, *each.read)]
    if not steps or not all(nodes.is_fake(value(each.input)) for each in found.values()):
        return None
    *_, tokens, dim = value(given["query"]).shape
    if same_sizes([tokens], [1]):
        raise LeftAloneError("it has one query, whose rotation costs less beside the cache's update")
    if any(map(nodes.may_write, steps)):
        raise LeftAloneError("its rotation works in place")
    steps += [step for each in found.values() for step in each.writes]
    nodes.require_no_write(steps, call)

    (query, of_query), (key, of_key) = (_operands(call, each, dim) for each in found.values())
    operands = *(given | {"query": query, "key": key}).values(), *of_query, *of_key
    fused = emit(call, torch.ops.narrowbit.rotated_attention.default, *operands)
    if not same_sizes(value(fused)[0].stride(), value(call)[0].stride()):
        nodes.erase([fused])
        raise LeftAloneError("its rotation changes the queries' memory order")
    call.replace_all_uses_with(fused)
    nodes.discard([call, *steps])
    return "took in the rotation of its " + " and ".join(name for name, each in found.items() if each.joined)
