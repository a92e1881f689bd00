"""Proves that a piece of a graph is RoPE, however it is spelled, and builds the tables that stand for it.

The nodes that follow a tensor of heads run again on one head, whose elements are sums of that head's
channels, each times an entry of a table. They are RoPE if every channel ends as such a sum of itself and its
partner.
"""

import heapq
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from narrowbit import private
from narrowbit.graph.passes import nodes, views
from narrowbit.graph.passes.nodes import Emitter, argument, kind, same_sizes, source, value
from narrowbit.ops.storage import FLOATS

aten = torch.ops.aten
_RESHAPES = nodes.CASTS | nodes.RESHAPES | {
    "double", "unflatten", "contiguous", "clone", "view_as", "reshape_as", "view_as_complex", "view_as_real",
}  # fmt: skip
_SHUFFLES = views.CATS | views.SPLITS | {"getitem", "slice", "narrow", "select", "unbind", "stack"}
_ARITHMETIC = {"neg", "mul", "add", "sub", "addcmul"}
_KNOWN = _RESHAPES | _SHUFFLES | _ARITHMETIC | {"empty_like", "setitem", "copy"}
_WIDE = (torch.float32, torch.float64, torch.complex64, torch.complex128)
PAIRS = {"halves": ([2, -1], -2), "interleaved": ([-1, 2], -1)}
"""How each pairing splits the channels, and which of the two axes then runs within a pair."""
_MOST_NODES = 48  # between the heads and their rotation
_MOST_RUNS = 2  # in half of a table: the channels that turn, and those that do not


class _Table(NamedTuple):
    node: Node
    rank: int  # that it is broadcast to


class _Entry(NamedTuple):
    """`factor`, times a table's channel if there is one."""

    factor: int
    table: _Table | None = None
    channel: int = 0

    def times(self, sign: int) -> "_Entry":
        return self._replace(factor=self.factor * sign)


_Sum = dict[int, _Entry]  # what multiplies each channel of the head


class _NotRopeError(Exception):
    pass


def _scaled(total: _Sum, sign: int) -> _Sum:
    return {channel: entry.times(sign) for channel, entry in total.items()}


def _added(first: _Sum, second: _Sum) -> _Sum:
    if first.keys() & second.keys():
        raise _NotRopeError
    return first | second


def _padded_shape(table: _Table) -> list[Any]:
    fake = value(table.node)
    return [*[1] * (table.rank - fake.ndim), *fake.shape, *[2] * fake.is_complex()]


class _Head:
    """Runs nodes on one head. A tensor of it holds places in `sums`, and a complex one has an axis of two."""

    def __init__(self, heads: Node, head_axis: int | None) -> None:
        self._like, self._head_axis, self._dtypes = value(heads), head_axis, (value(heads).dtype, *_WIDE)
        self.negations: list[Node] = []  # of tables
        self.sums: list[_Sum] = [{}]  # the first is for memory that was never written
        dim = self._like.shape[3]
        self.results: dict[Node, Any] = {
            heads: self._new([{channel: _Entry(1)} for channel in range(dim)], (1, 1, 1, dim))
        }

    def _new(self, sums: list[_Sum], shape: Any) -> Tensor:
        self.sums += sums
        return torch.arange(len(self.sums) - len(sums), len(self.sums), device="cpu").view(shape)

    def _read(self, places: Tensor) -> list[_Sum]:
        if not places.all():
            raise _NotRopeError
        return [self.sums[place] for place in places.flatten().tolist()]

    def _operand(self, node: Any) -> Any:
        if isinstance(node, Node) and node in self.results:
            return self.results[node]
        if isinstance(number := value(node), int | torch.SymInt) and nodes.is_constant(number):
            return int(number)
        raise _NotRopeError

    def _tensor(self, node: Any) -> Tensor:
        if not isinstance(places := self._operand(node), Tensor):
            raise _NotRopeError
        return places

    def _add(self, first: Tensor, second: Tensor, sign: int) -> Tensor:
        if first.shape != second.shape:
            raise _NotRopeError
        pairs = zip(self._read(first), self._read(second), strict=True)
        return self._new([_added(one, _scaled(other, sign)) for one, other in pairs], first.shape)

    def _negate(self, places: Tensor) -> Tensor:
        return self._new([_scaled(total, -1) for total in self._read(places)], places.shape)

    def _times(self, places: Tensor, table: _Table, channels: Tensor) -> Tensor:
        places, channels = torch.broadcast_tensors(places, channels)  # type: ignore[no-untyped-call]
        sums = self._read(places)
        if any(entry.table for total in sums for entry in total.values()):
            raise _NotRopeError
        products = [
            {own: _Entry(entry.factor, table, channel) for own, entry in total.items()}
            for total, channel in zip(sums, channels.flatten().tolist(), strict=True)
        ]
        return self._new(products, places.shape)

    def _multiply(self, node: Any, factor: Any) -> Tensor:
        if node not in self.results:
            node, factor = factor, node
        places, fake = self._tensor(node), value(factor)
        if kind(factor) == "neg" and len(factor.users) == 1 and not nodes.may_write(factor):
            self.negations.append(factor)
            return self._negate(self._multiply(node, source(factor)))
        if not nodes.is_fake(fake) or fake.device != self._like.device or fake.dtype not in (*FLOATS, *_WIDE):
            raise _NotRopeError
        shape = _padded_shape(table := _Table(factor, value(node).ndim))
        if factor in self.results or fake.ndim > table.rank:
            raise _NotRopeError
        if self._head_axis is not None and not same_sizes([shape[self._head_axis]], [1]):
            raise _NotRopeError
        if fake.is_complex() != value(node).is_complex() or fake.is_conj():
            raise _NotRopeError
        sizes = torch.Size(map(nodes.example_size, shape[3:]))  # they broadcast to constant ones
        channels = torch.arange(sizes.numel(), device="cpu").view(sizes)
        if not fake.is_complex():
            return self._times(places, table, channels)
        turned = torch.stack([self._negate(places[..., 1]), places[..., 0]], -1)
        return self._add(
            self._times(places, table, channels[..., :1]), self._times(turned, table, channels[..., 1:]), 1
        )

    def _calculate(self, node: Node) -> Tensor:
        name, args = kind(node), node.args
        if name == "addcmul" and len(args) == 3 and argument(node, 3, "value", 1) in (1, -1):
            return self._add(self._tensor(args[0]), self._multiply(*args[1:]), argument(node, 3, "value", 1))
        if node.kwargs or len(args) != (1 if name == "neg" else 2):
            raise _NotRopeError
        if name == "neg":
            return self._negate(self._tensor(args[0]))
        if name == "mul":
            return self._multiply(*args)
        return self._add(self._tensor(args[0]), self._tensor(args[1]), 1 if name == "add" else -1)

    def _reshape(self, node: Node) -> Tensor:
        before, after = value(source(node)), value(node)
        if kind(node) == "view" and before.dtype != after.dtype:
            raise _NotRopeError
        if before.is_complex() != after.is_complex() and not kind(node).startswith("view_as_"):
            raise _NotRopeError
        places, shape = self._tensor(source(node)), (1, 1, 1, *after.shape[3:], *[2] * after.is_complex())
        if not nodes.shares_memory(before, after):
            places = places.clone(memory_format=torch.contiguous_format)
        return places.view(*map(int, shape))

    def run(self, node: Node) -> None:
        """Records a node's result, or its write."""
        name, fake = kind(node), value(node)
        if name == "setitem":
            out, index, written = node.args
            if not isinstance(index, tuple) or index[:1] != (...,) or len(index) != 2:
                raise _NotRopeError
            place: Any = map_arg(index, self._operand)
            self._tensor(out)[place] = self._tensor(written)
            self.results[node] = None
            return
        parts = fake if isinstance(fake, list | tuple) else [fake]
        for part in parts:
            if not nodes.is_fake(part) or part.dtype not in self._dtypes or part.device != self._like.device:
                raise _NotRopeError
            if part.ndim < 4 or not same_sizes(part.shape[:3], self._like.shape[:3]):
                raise _NotRopeError
            if not all(map(nodes.is_constant, part.shape[3:])) or (part.is_complex() and name in _SHUFFLES):
                raise _NotRopeError
        if name in _ARITHMETIC or name == "copy":
            result = self._tensor(node.args[1]) if name == "copy" else self._calculate(node)
            if nodes.may_write(node):
                result = self._tensor(source(node)).copy_(result)
        elif nodes.may_write(node):
            raise _NotRopeError
        elif name == "empty_like":
            result = torch.zeros_like(self._tensor(source(node)))
        elif name in _RESHAPES:
            result = self._reshape(node)
        else:
            result = nodes.call(node, *map_arg((node.args, node.kwargs), self._operand))
        for part, made in zip(parts, [result] if isinstance(result, Tensor) else result, strict=True):
            if not same_sizes(made.shape, [1, 1, 1, *part.shape[3:], *[2] * part.is_complex()]):
                raise _NotRopeError
        self.results[node] = result


def _runs(entries: list[_Entry]) -> list[list[_Entry]]:
    """Cuts entries into runs that are each a constant, or a slice of one table."""
    runs = [[entries[0]]]
    for previous, entry in itertools.pairwise(entries):
        run, step = runs[-1], entry.channel - previous.channel
        steady = step > 0 and (len(run) == 1 or step == run[1].channel - run[0].channel)
        if entry[:2] == previous[:2] and (entry.table is None or steady):
            run.append(entry)
        else:
            runs.append([entry])
    return runs


def _sides(items: list[Any], pairing: str) -> tuple[list[Any], list[Any]]:
    """What belongs to the first channel of each pair, and what to the second."""
    half = len(items) // 2
    return (items[:half], items[half:]) if pairing == "halves" else (items[0::2], items[1::2])


@dataclass
class Rope:
    """`heads * cos + turned * sin`, where `turned` is (-b, a) for each pair (a, b) of channels."""

    heads: Node
    axes: list[int]
    """Where the batch, the heads and the tokens are."""
    pairing: str
    cos: list[_Entry]
    sin: list[_Entry]
    steps: list[Node]

    def _tables(self, emit: Emitter) -> dict[_Table | None, Node]:
        """The tables in one type, as [batch, heads, tokens, channels]. Constants take the sizes of None's."""
        flat: dict[_Table | None, Node] = {}
        for table in sorted({entry.table for entry in self.cos + self.sin if entry.table}):
            node = table.node
            if value(node).is_complex():
                node = emit(aten.view_as_real.default, node)
            for _ in range(table.rank - value(table.node).ndim):
                node = emit(aten.unsqueeze.default, node, 0)
            node = emit(aten.permute.default, emit(aten.flatten.using_ints, node, 3), [*self.axes, 3])
            flat[table] = flat[None] = node
        if (dtypes := {value(each).dtype for each in flat.values()}) - {*FLOATS} or len(dtypes) > 1:
            return {table: emit(aten.to.dtype, each, torch.float32) for table, each in flat.items()}
        return flat

    def _gathered(self, emit: Emitter, entries: list[_Entry]) -> Node:
        tables, parts = self._tables(emit), []
        for run in _runs(entries):
            factor, table, start = run[0]
            if table is None:
                column = emit(aten.full_like.default, emit(aten.slice.Tensor, tables[None], 3, 0, 1), factor)
                parts.append(emit(aten.expand.default, column, [-1, -1, -1, len(run)]))
            else:
                step = run[1].channel - start if len(run) > 1 else 1
                part = emit(aten.slice.Tensor, tables[table], 3, start, run[-1].channel + 1, step)
                parts.append(part if factor == 1 else emit(aten.neg.default, part))
        return parts[0] if len(parts) == 1 else emit(aten.cat.default, parts, 3)

    def tables(self, emit: Emitter) -> list[Node]:
        """Makes cos and sin that all heads share, as [batch or 1, tokens or 1, dim]."""

        def whole(entries: list[_Entry]) -> Node:
            if len(_runs(entries)) <= _MOST_RUNS:
                return self._gathered(emit, entries)
            sides = [self._gathered(emit, side) for side in _sides(entries, self.pairing)]
            return emit(aten.flatten.using_ints, emit(aten.stack.default, sides, PAIRS[self.pairing][1]), 3)

        return [emit(aten.select.int, whole(entries), 1, 0) for entries in (self.cos, self.sin)]

    def formula(self, emit: Emitter) -> Node | None:
        """Makes the result, in f32 and in the order of `axes`. None unless each pair has one angle."""
        (cos, other_cos), (sin, other_sin) = (_sides(each, self.pairing) for each in (self.cos, self.sin))
        if (cos, sin) != (other_cos, other_sin):
            return None
        shape, axis = PAIRS[self.pairing]
        heads = emit(aten.to.dtype, emit(aten.permute.default, self.heads, [*self.axes, 3]), torch.float32)
        pairs = emit(aten.unflatten.int, heads, 3, shape)
        cosines, sines = (
            emit(aten.unsqueeze.default, self._gathered(emit, each), axis) for each in (cos, sin)
        )
        signs = emit(aten.arange.start_step, -1, 2, 2, device=value(heads).device)
        signs = emit(aten.view.default, signs, [1 if size == -1 else size for size in shape])
        turned = emit(aten.mul.Tensor, emit(aten.flip.default, pairs, [axis]), signs)
        terms = emit(aten.mul.Tensor, pairs, cosines), emit(aten.mul.Tensor, turned, sines)
        return emit(aten.flatten.using_ints, emit(aten.add.Tensor, *terms), 3)


def _as_rope(sums: list[_Sum], pairing: str) -> tuple[list[_Entry], list[_Entry]] | None:
    cos, sin = [_Entry(0)] * len(sums), [_Entry(0)] * len(sums)
    for first, second in zip(*_sides(list(range(len(sums))), pairing), strict=True):
        for own, partner, sign in ((first, second, -1), (second, first, 1)):
            if own not in sums[own] or not sums[own].keys() <= {own, partner}:
                return None
            cos[own], sin[own] = sums[own][own], sums[own].get(partner, _Entry(0)).times(sign)
    shapes = [_padded_shape(table)[:3] for table in {entry.table for entry in cos + sin} if table]
    simple = all(len(_runs(side)) <= _MOST_RUNS for each in (cos, sin) for side in _sides(each, pairing))
    turns = any(entry.table for entry in sin)
    return (cos, sin) if turns and simple and all(same_sizes(each, shapes[0]) for each in shapes) else None


def _candidates(last: Node) -> Iterator[Node]:
    """The tensors of `last`'s shape that it comes from, nearest first."""
    pending = {last}
    for _ in range(_MOST_NODES):
        if not pending:
            return
        pending.remove(node := max(pending))
        if node is not last and nodes.is_tensor(node) and same_sizes(value(node).shape, value(last).shape):
            yield node
        if kind(node) in _KNOWN:
            pending.update(node.all_input_nodes)


def _follow(head: _Head, heads: Node, reader: Node) -> None:
    """Runs the nodes between `heads` and `reader` that depend on it. One that fails has no result."""
    pending, seen = [heads], {heads}
    while pending:
        node = heapq.heappop(pending)
        if node is not heads:
            try:
                head.run(node)
            except (_NotRopeError, IndexError, RuntimeError, TypeError, ValueError):  # it uses the other axes
                continue
        for user in node.users:
            if user not in seen and user < reader and kind(user) in _KNOWN:
                seen.add(user)
                heapq.heappush(pending, user)


def _steps(head: _Head, last: Node) -> set[Node]:
    """The nodes that `last` and the writes need."""
    steps: set[Node] = set()
    pending = [last, *filter(nodes.may_write, head.results)]
    while pending:
        if (node := pending.pop()) in head.results and node not in steps:
            steps.add(node)
            pending += node.all_input_nodes
    return steps | {node for node in head.negations if steps.issuperset(node.users)}


def find(last: Node, reader: Node, axes: list[int], dtype: torch.dtype | None) -> Rope | None:
    """The RoPE that `last` holds when `reader` reads it. Its steps may be wider than its heads.

    Args:
        last: A tensor with four axes.
        reader: A user of it.
        axes: Where the batch, the heads and the tokens are.
        dtype: The heads' type. None takes any, and also takes tables that differ between heads.
    """
    dim = value(last).shape[3]
    for heads in _candidates(last) if isinstance(dim, int) and dim % 2 == 0 else ():
        if value(heads).dtype not in ((dtype,) if dtype else FLOATS):
            continue
        with private.unset_fake_temporarily():
            head = _Head(heads, axes[1] if dtype else None)
            before = head.results[heads].tolist()
            _follow(head, heads, reader)
            if last not in head.results or head.results[heads].tolist() != before:
                continue
            sums = [head.sums[place] for place in head.results[last].flatten().tolist()]
        for pairing in ("interleaved", "halves"):
            if tables := _as_rope(sums, pairing):
                return Rope(heads, axes, pairing, *tables, sorted(_steps(head, last) - {heads}))
    return None
