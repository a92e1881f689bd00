"""What can be proved about a mask from the way that the graph builds it."""

from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import sympy
import torch
from torch.fx import Node

from narrowbit.graph.passes.formulas import HUGE, Formula, formula_of, index, symbolic
from narrowbit.graph.passes.nodes import value

_QUERY, _KEY = index(-2), index(-1)
_formulas: WeakKeyDictionary[Node, Formula] = WeakKeyDictionary()  # every layer reads the same mask


@dataclass
class Parts:
    """A mask as attention's options, and what they leave."""

    causal_align: str | None = None  # None unless it is causal
    window_left: int | None = None
    rest: bool = False  # whether it hides more, or adds to the scores
    rest_per_query: bool = False


def _formula(mask: Node) -> Formula:
    if mask not in _formulas:
        _formulas[mask] = formula_of(mask)
    return _formulas[mask]


def changes_nothing(mask: Node) -> bool:
    """Whether a boolean mask is all true, or an additive one all zero."""
    return bool(_formula(mask) == (sympy.true if value(mask).dtype == torch.bool else 0))


def _visible(mask: Node) -> tuple[Formula, Any] | None:
    """Where a mask leaves a score as it is, and what it adds elsewhere. None if it does anything else."""
    formula = _formula(mask)
    if value(mask).dtype == torch.bool or formula == 0:
        return sympy.true if formula == 0 else formula, -sympy.oo
    if not isinstance(formula, sympy.Piecewise) or len(formula.args) != 2:
        return None
    (first, condition), (second, _) = formula.args
    visible, zero, low = (condition, first, second) if first == 0 else (~condition, second, first)
    return (visible, low) if zero == 0 and low.is_Number and low <= -HUGE else None


def _line(term: Formula, sizes: set[sympy.Symbol]) -> tuple[int, int, sympy.Expr] | None:
    """(a, b, c) if the term says that a * query + b * key + c >= 0, for numbers a and b."""
    if not isinstance(term, sympy.Ge | sympy.Gt | sympy.Le | sympy.Lt):
        return None
    line = sympy.expand(term.gts - term.lts - int(isinstance(term, sympy.Gt | sympy.Lt)))
    a, b = line.coeff(_QUERY), line.coeff(_KEY)
    c = line - a * _QUERY - b * _KEY
    known = c.is_integer and c.free_symbols <= sizes and not c.atoms(sympy.core.function.AppliedUndef)
    return (int(a), int(b), c) if known and a.is_Integer and b.is_Integer else None


def take_apart(mask: Node, queries: Any, keys: Any) -> Parts | None:
    """The parts of a mask over scores of [queries, keys], or None if it is not one of hidden keys."""
    if (found := _visible(mask)) is None:
        return None
    visible, low = found
    queries, keys = symbolic(queries), symbolic(keys)
    lines = {}
    for term in sympy.And.make_args(visible.to_nnf() if isinstance(visible, sympy.Not) else visible):
        line = _line(term, queries.free_symbols | keys.free_symbols)
        always = (
            line and (line[2] + min(line[0], 0) * (queries - 1) + min(line[1], 0) * (keys - 1)).is_nonnegative
        )
        if term != sympy.true and not always:
            lines[term] = line

    parts = Parts()
    for align, offset in {"top_left": 0, "bottom_right": keys - queries}.items():
        if (1, -1, offset) in lines.values():
            parts.causal_align = align
            for term, line in list(lines.items()):
                left = line[2] + offset if line and line[:2] == (-1, 1) else sympy.nan
                if line == (1, -1, offset):
                    del lines[term]
                elif left.is_Integer and left >= 0 and parts.window_left is None:
                    parts.window_left = int(left)
                    del lines[term]
            break
    parts.rest, parts.rest_per_query = bool(lines), any(term.has(_QUERY) for term in lines)
    # A finite number hides a key only in a row that sees another.
    sees_a_key = not parts.rest and (parts.causal_align is None or (keys - queries).is_nonnegative)
    return parts if low == -sympy.oo or sees_a_key else None
