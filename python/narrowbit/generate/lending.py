"""Moves the tokens of a `DynamicCache` elsewhere, and brings them back when anything asks for them.

The tokens are then never held twice, and a step costs the dynamic cache nothing.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from narrowbit.graph.caches import is_dynamic

_LOAN = "narrowbit_loan"
_MOVED = ("keys", "values", "cumulative_length")


class Shape(NamedTuple):
    """What a layer's tokens are like."""

    batch: int
    heads: int
    key_dim: int
    value_dim: int
    dtype: torch.dtype
    device: torch.device
    window: int | None


class Counted(Protocol):
    """Says how many tokens the layers of a cache have seen."""

    length: int


@dataclass
class _Loan:
    kind: type
    shape: Shape
    count: Counted
    read: Callable[[int, int], tuple[Tensor, Tensor]]


class _Lent:
    """The methods that a dynamic layer has while its tokens are elsewhere."""

    def get_seq_length(self) -> int:
        loan: _Loan = vars(self)[_LOAN]
        return loan.count.length

    def __getattr__(self, name: str) -> Any:
        if name not in _MOVED:
            raise AttributeError(name)
        return getattr(restored(self), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(restored(self), name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return restored(self).__reduce_ex__(protocol)


@functools.cache
def _lent_class(kind: type) -> type:
    # Python changes an object's class only to one that is laid out alike.
    methods = {name: each for name, each in vars(_Lent).items() if callable(each)}
    return type(f"Lent{kind.__name__}", (kind,), methods)


def shape_of(layer: Any) -> Shape | None:
    """None: the layer holds no tokens, or more than their keys and values."""
    if (loan := vars(layer).get(_LOAN)) is not None:
        return loan.shape  # type: ignore[no-any-return]
    if not is_dynamic(layer) or not layer.get_seq_length() or getattr(layer, "record_past", False):
        return None
    keys, values = layer.keys, layer.values
    if keys.ndim != 4 or keys.shape[:3] != values.shape[:3] or keys.dtype != values.dtype:
        return None
    window = layer.sliding_window if layer.is_sliding else None
    batch, heads, _, key_dim = keys.shape
    return Shape(batch, heads, key_dim, values.shape[3], keys.dtype, keys.device, window)


def lend(layer: Any, shape: Shape, count: Counted, read: Callable[[int, int], tuple[Tensor, Tensor]]) -> None:
    """Drops a layer's tokens. `read` gives a copy of those from one number to another."""
    vars(layer)[_LOAN] = _Loan(type(layer), shape, count, read)
    layer.__class__ = _lent_class(layer.__class__)
    for name in _MOVED:
        vars(layer).pop(name, None)


def is_lent(layer: Any, count: Counted) -> bool:
    """Whether nothing has asked for the layer's tokens since they were lent with this count."""
    loan = vars(layer).get(_LOAN)
    return loan is not None and loan.count is count


def restored(layer: Any) -> Any:
    """The layer, with its tokens."""
    if (loan := vars(layer).get(_LOAN)) is not None:
        length, window = loan.count.length, loan.shape.window
        with torch.no_grad():
            keys, values = loan.read(0 if window is None else max(0, length - window + 1), length)
        vars(layer).update(keys=keys, values=values)
        if window is not None:
            vars(layer)["cumulative_length"] = length
        object.__setattr__(layer, "__class__", loan.kind)
        del vars(layer)[_LOAN]
    return layer
