"""A tensor's elements as a formula of their indices, where the graph builds it from ranges and constants.

The nodes that lead to the tensor run again on fake values, under a mode that sees their ATen operators. So
every spelling of a step meets the same rule, and sizes may be symbolic. What is not understood becomes an
unknown function of the indices that it may depend on.
"""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from sympy.core.function import AppliedUndef
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from narrowbit import private
from narrowbit.graph.passes import nodes
from narrowbit.graph.passes.nodes import CASTS, EXPANDS, RESHAPES, kind, value

Formula = Any
"""A SymPy condition for a boolean tensor, else an expression."""

HUGE = 1e30
"""A constant of -HUGE or less is kept as it is, since no cast can bring it near a score."""

_FILLS = {"zeros": 0, "zeros_like": 0, "new_zeros": 0, "ones": 1, "ones_like": 1, "new_ones": 1}
_FILL_PLACES = {"scalar_tensor": 0, "full": 1, "full_like": 1, "new_full": 2}
_ARITHMETIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
_COMPARISONS = {
    "eq": sympy.Eq, "ne": sympy.Ne, "lt": sympy.Lt, "le": sympy.Le, "gt": sympy.Gt, "ge": sympy.Ge,
}  # fmt: skip
_LOGIC = {
    f"{family}_{name}": rule
    for family in ("bitwise", "logical")
    for name, rule in {"and": sympy.And, "or": sympy.Or, "not": sympy.Not}.items()
}
_ANY_TYPE = CASTS | EXPANDS | RESHAPES | {
    *_FILLS, *_FILL_PLACES, "tensor", "getitem", "slice", "transpose", "contiguous", "clone", "alias",
    "where", "masked_fill", "tril", "triu",
}  # fmt: skip
_EXACT_TYPES = _ANY_TYPE | {
    *_ARITHMETIC, *_COMPARISONS, *_LOGIC, "and", "or", "invert", "arange", "cat", "diff", "cumsum", "index",
}  # fmt: skip
_unknowns = itertools.count()


def index(axis: int) -> sympy.Symbol:
    """The index along a negative axis. Counting from the end lets formulas broadcast as tensors do."""
    return sympy.Symbol(f"index{-axis}", integer=True, nonnegative=True)


def symbolic(size: Any) -> sympy.Expr:
    """A size or a number for SymPy."""
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.sympify(size)


def _long_axes(tensor: Tensor) -> list[int]:
    return [axis for axis in range(-tensor.ndim, 0) if symbolic(tensor.shape[axis]) != 1]


def _moved(formula: Formula, places: dict[int, Any]) -> Formula:
    return formula.xreplace({index(axis): sympy.sympify(place) for axis, place in places.items()})


def _negative(axis: int, tensor: Tensor) -> int:
    return axis % tensor.ndim - tensor.ndim


def _constant(number: Any, dtype: torch.dtype) -> Formula | None:
    if not isinstance(number, int | float):
        return symbolic(number) if isinstance(number, torch.SymInt) and dtype == torch.int64 else None
    if dtype == torch.bool:
        return sympy.sympify(bool(number))
    if number in (0, 1) or (dtype == torch.int64 and isinstance(number, int)):
        return sympy.Integer(int(number))
    return sympy.sympify(number) if dtype.is_floating_point and number <= -HUGE else None


def _choice(condition: Formula, then: Formula, otherwise: Formula, dtype: torch.dtype) -> Formula | None:
    if then is None or otherwise is None:
        return None
    if dtype == torch.bool:
        if then == sympy.false:
            return ~condition & otherwise
        return condition & then if otherwise == sympy.false else (condition & then) | (~condition & otherwise)
    return sympy.Piecewise((then, condition), (otherwise, True))


def _differs(formula: Formula, number: int) -> Formula:
    if not isinstance(formula, sympy.Piecewise) or len(formula.args) != 2:
        return sympy.Ne(formula, number)
    (then, condition), (otherwise, _) = formula.args
    return _choice(condition, _differs(then, number), _differs(otherwise, number), torch.bool)


class _Reader(TorchDispatchMode):
    def __init__(self, written: Callable[[Node], bool]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._written = written
        self._results: dict[Node, Any] = {}
        self._formulas = WeakIdKeyDictionary()
        # For each count of the jumps in a tensor: that tensor's formula, and the place of the counted axis.
        self._runs: dict[Any, tuple[sympy.Lambda, int]] = {}

    def run(self, node: Node) -> Any:
        """The node's fake value, made again if its formula may be known."""
        if node not in self._results:
            result = value(node)
            if nodes.is_tensor(node) and not nodes.may_write(node) and not self._written(node):
                exact = result.dtype in (torch.bool, torch.int64)
                if kind(node) in (_EXACT_TYPES if exact else _ANY_TYPE):
                    args, kwargs = map_arg((node.args, node.kwargs), self.run)
                    with private.faking(result.fake_mode), torch.no_grad(), self:
                        result = nodes.call(node, args, kwargs)
                elif result.dtype == torch.int64:  # unknown, but the same at each reading
                    self._formulas[result] = self.formula(result)
            self._results[node] = result
        return self._results[node]

    def formula(self, tensor: Tensor) -> Formula:
        """A tensor that is not known may have been written, so each reading of it is another unknown."""
        if (known := self._formulas.get(tensor)) is not None:  # type: ignore[no-untyped-call]
            return known
        unknown = sympy.Function(f"unknown{next(_unknowns)}", real=True)(*map(index, _long_axes(tensor)))
        return sympy.Ne(unknown, 0) if tensor.dtype == torch.bool else unknown

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace != "aten":
            return func(*args, **kwargs)
        with self:
            if (parts := func.decompose(*args, **kwargs)) is not NotImplemented:
                return parts
        result = func(*args, **kwargs)
        if func._schema.is_mutable:
            self._formulas.clear()
        elif isinstance(result, Tensor):
            given = [
                args[place] if place < len(args) else kwargs.get(each.name, each.default_value)
                for place, each in enumerate(func._schema.arguments)
            ]
            if (formula := self._rule(func, given, result)) is not None:
                short = set(range(-result.ndim, 0)).difference(_long_axes(result))
                self._formulas[result] = _moved(formula, dict.fromkeys(short, 0))
        return result

    def _as(self, operand: Any, dtype: torch.dtype) -> Formula | None:
        """A tensor's or a number's formula after a cast."""
        if not isinstance(operand, Tensor):
            return _constant(operand, dtype)
        formula = self.formula(operand)
        if operand.dtype == dtype:
            return formula
        if operand.dtype == torch.bool:
            return sympy.Piecewise((1, formula), (0, True))
        if dtype == torch.bool:
            return _differs(formula, 0)
        numbers = [piece for piece, _ in formula.args] if isinstance(formula, sympy.Piecewise) else [formula]
        both_floats = dtype.is_floating_point and operand.is_floating_point()
        return (
            formula if all(each in (0, 1) or (both_floats and each.is_Number) for each in numbers) else None
        )

    def _rule(self, func: Any, given: list[Any], result: Tensor) -> Formula | None:
        name, dtype = func.overloadpacket.__name__, result.dtype
        if name in _FILLS or name in _FILL_PLACES:
            return _constant(_FILLS[name] if name in _FILLS else given[_FILL_PLACES[name]], dtype)
        if name == "lift_fresh" and result.ndim == 0 and not nodes.is_fake(given[0]):
            with private.unset_fake_temporarily():
                return _constant(given[0].item(), dtype)
        if name == "arange" and dtype == torch.int64:
            bounds = dict(zip((each.name for each in func._schema.arguments), given, strict=True))
            start, step = (_constant(bounds.get(*each), dtype) for each in (("start", 0), ("step", 1)))
            return None if start is None or step is None else start + step * index(-1)
        if name in ("_to_copy", "clone", "alias", "detach", "expand"):
            return self._as(given[0], dtype)
        if name == "where" and len(given) == 3:
            return _choice(
                self.formula(given[0]), self._as(given[1], dtype), self._as(given[2], dtype), dtype
            )
        if name == "masked_fill":
            return _choice(self.formula(given[1]), self._as(given[2], dtype), self.formula(given[0]), dtype)
        if name in ("tril", "triu"):
            kept = (sympy.Le if name == "tril" else sympy.Ge)(index(-1), index(-2) + symbolic(given[1]))
            return _choice(kept, self.formula(given[0]), _constant(0, dtype), dtype)
        if name == "cumsum":
            return sympy.Integer(0) if self._as(given[0], dtype) == 0 else self._count(result, *given[:2])
        return (
            self._elementwise(name, given, dtype)
            if name not in _MOVES
            else _MOVES[name](self, result, *given)
        )

    def _count(self, result: Tensor, flags: Tensor, axis: int) -> Formula | None:
        """An unknown. It is noted if it counts the jumps in positions, as numbers of packed sequences do."""
        if flags.dtype != torch.bool or result.dtype != torch.int64 or flags.ndim == 0:
            return None
        count, axis = self.formula(result), _negative(axis, result)
        step = {axis: index(axis) + 1}
        jumps = _moved(self.formula(flags), step)
        for position in jumps.atoms(AppliedUndef) if index(axis) in count.args else ():
            if jumps == sympy.Ne(_moved(position, step) - position, 1):
                self._runs[count.func] = sympy.Lambda(count.args, position), count.args.index(index(axis))
        return count

    def _within_runs(self, formula: Formula) -> Formula:
        """Where two tokens must have the same count of jumps, their positions differ as their indices do."""
        for term in sympy.And.make_args(formula):
            if isinstance(term, sympy.Eq) and term.lhs.func == term.rhs.func and term.lhs.func in self._runs:
                position, place = self._runs[term.lhs.func]
                first, second = term.lhs.args, term.rhs.args
                if (*first[:place], second[place], *first[place + 1 :]) == second:
                    follows = position(*first) + second[place] - first[place]
                    formula = formula.xreplace({position(*second): follows})
        return formula

    def _elementwise(self, name: str, given: list[Any], dtype: torch.dtype) -> Formula | None:
        if name in _LOGIC and dtype == torch.bool:
            return self._within_runs(_LOGIC[name](*(self._as(each, dtype) for each in given)))
        if name in ("eq", "ne") and isinstance(given[1], int | float) and given[1] in (0, 1):
            number = (
                self._as(given[0], torch.int64) if given[0].dtype == torch.bool else self.formula(given[0])
            )
            differs = _differs(number, int(given[1]))
            return differs if name == "ne" else ~differs
        rule = _ARITHMETIC.get(name) or _COMPARISONS.get(name)
        if rule is None or given[2:] not in ([], [1]):  # alpha
            return None
        if not all(
            isinstance(each, int | torch.SymInt) or getattr(each, "dtype", None) == torch.int64
            for each in given
        ):
            return None
        return rule(*(self._as(each, torch.int64) for each in given[:2]))

    def _reshape(self, result: Tensor, tensor: Tensor, *_: Any) -> Formula | None:
        before, after = _long_axes(tensor), _long_axes(result)
        sizes = [tensor.shape[axis] for axis in before], [result.shape[axis] for axis in after]
        if tensor.dtype != result.dtype or not nodes.same_sizes(*sizes):
            return None
        return _moved(self.formula(tensor), dict(zip(before, map(index, after), strict=True)))

    def _transpose(self, _: Tensor, tensor: Tensor, *axes: int) -> Formula:
        first, second = (_negative(axis, tensor) for axis in axes)
        return _moved(self.formula(tensor), {first: index(second), second: index(first)})

    def _slice(
        self, _: Tensor, tensor: Tensor, axis: int, start: Any, _end: Any, step: Any
    ) -> Formula | None:
        axis, first = _negative(axis, tensor), symbolic(0 if start is None else start)
        if not first.is_nonnegative:
            return None
        return _moved(self.formula(tensor), {axis: first + symbolic(step) * index(axis)})

    def _cat(self, result: Tensor, parts: Sequence[Tensor], axis: int) -> Formula | None:
        """Known where one element is put in front, as before a `diff`."""
        if len(parts) != 2 or any(part.dtype != torch.int64 or part.ndim != result.ndim for part in parts):
            return None
        axis = _negative(axis, result)
        if symbolic(parts[0].shape[axis]) != 1:
            return None
        first, rest = self.formula(parts[0]), _moved(self.formula(parts[1]), {axis: index(axis) - 1})
        if _moved(rest, {axis: 0}) == first:
            return rest
        return sympy.Piecewise((first, sympy.Eq(index(axis), 0)), (rest, True))

    def _index(self, _: Tensor, tensor: Tensor, indices: Sequence[Tensor | None]) -> Formula | None:
        places = [self.formula(each) for each in indices if each is not None and each.dtype == torch.int64]
        if len(places) != tensor.ndim or not all(place.is_nonnegative for place in places):
            return None
        return _moved(self.formula(tensor), dict(zip(range(-tensor.ndim, 0), places, strict=True)))


_MOVES: dict[str, Callable[..., Formula | None]] = {
    **dict.fromkeys(("view", "_unsafe_view", "unsqueeze", "squeeze"), _Reader._reshape),
    "transpose": _Reader._transpose,
    "slice": _Reader._slice,
    "cat": _Reader._cat,
    "index": _Reader._index,
}


def formula_of(node: Node) -> Formula:
    """What a tensor holds. A graph's inputs may hold anything, as may whatever is written in place."""
    reader = _Reader(nodes.written_in(node.graph))
    return reader.formula(reader.run(node))
