"""Notices a change to a model: between two calls, and between two steps of one call.

A large model has some ten thousand attributes, so they are read in bulk, one type at a time.
"""

import functools
import sys
import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from itertools import chain, filterfalse
from operator import attrgetter
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from narrowbit import private
from narrowbit.generate.user_code import UserCode, is_users
from narrowbit.graph.obstacles import why_observed
from narrowbit.layers.attention import current_recipe

_PLAIN = frozenset({type(None), bool, int, float, str})
_MUTABLE = (deque, dict, list, set)
# What stands for another function, and where it keeps that.
_WRAPPERS: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    classmethod: ("__func__",),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget",),
    staticmethod: ("__func__",),
}


class Fingerprint:
    """Reads each module's attributes, configuration and code, and where its tensors are."""

    def __init__(self, model: nn.Module) -> None:
        self.marks: list[object] = []
        """Equal to those of a model that a recording of this one serves. They keep no part of it alive."""
        self.tensors: list[Tensor] = []
        self.modules: list[nn.Module] = []
        self.containers: list[Any] = []
        self._config = sys.modules["transformers"].PreTrainedConfig
        self._seen: set[int] = set()
        self.code = UserCode()
        with private.without_modes():
            self._walk([model])
            classes = dict.fromkeys(map(type, self.modules))
            bases = dict.fromkeys(base for each in classes for base in each.__mro__)
            libraries = dict.fromkeys(sys.modules.get(each.__module__) for each in classes)
            for holder in filter(None, (*bases, *libraries)):
                functions = [each for each in list(vars(holder).values()) if type(each) is FunctionType]
                self.marks += functions
                if not is_users(holder):  # but some of its functions may have been replaced
                    self.code.add(functions)
            # A hook is never replayed, and may have collected a great deal.
            if (values := self.code.new_values()) and not any(map(why_observed, self.modules)):
                while values:
                    self._walk(values)
                    values = self.code.new_values()

    def _walk(self, level: list[Any]) -> None:
        while level:
            self.marks.append(list(map(type, level)))
            by_type = defaultdict(list)
            for value in level:
                by_type[type(value)].append(value)
            level = [*chain.from_iterable(self._read(*group) for group in by_type.items())]

    def _read(self, kind: type, values: list[Any]) -> list[Any]:
        """Marks values of one type, and gives what they hold."""
        if kind in _PLAIN:
            self.marks.append(values)
        elif kind is nn.Parameter or kind is Tensor:
            values = [each for each in values if each.layout is torch.strided]
            self.tensors += values
            # A CUDA kernel is given these by value.
            self.marks.append([each.item() for each in values if not each.ndim and each.is_cpu])
            readers: tuple[Any, ...] = Tensor.data_ptr, Tensor.stride, attrgetter("dtype", "shape")
            self.marks += [list(map(reader, values)) for reader in readers]
        elif issubclass(kind, (nn.Module, self._config)):
            values = self._new(values)
            self.modules += values if issubclass(kind, nn.Module) else []
            self.code.add([kind])
            attributes = [vars(each) for each in values]
            self.containers += attributes
            return [*chain.from_iterable(each.values() for each in attributes)]
        elif issubclass(kind, (*_MUTABLE, tuple, frozenset)):
            self.marks.append(list(map(len, values)))
            self.containers += values if issubclass(kind, _MUTABLE) else []
            values = self._new(list(filter(None, values)))
            if issubclass(kind, dict):
                values += [each.values() for each in values]
            return [*chain.from_iterable(values)]
        elif kind in _WRAPPERS:
            return [getattr(each, name) for each in values for name in _WRAPPERS[kind]]
        elif hasattr(kind, "tobytes"):  # NumPy's arrays and numbers
            self.marks.append([hash(each.tobytes()) for each in values])
        else:
            self.marks.append(list(map(_Same, values)))
            self.code.add(values)
        return []

    def _new(self, values: list[Any]) -> list[Any]:
        found = {id(each): each for each in values if id(each) not in self._seen}
        self._seen.update(found)
        return list(found.values())


class _Same:
    """Equals the mark of the same object."""

    __slots__ = ("_held", "_id")

    def __init__(self, value: object) -> None:
        self._id = id(value)
        self._held: Callable[[], object] = (
            weakref.ref(value) if type(value).__weakrefoffset__ else lambda: value
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self._id == other._id and self._held() is other._held()


class Snapshot:
    """Is quick enough to check at each step, since it keeps what it compares."""

    def __init__(self, model: Fingerprint) -> None:
        self._empty = list(filterfalse(None, model.containers))
        self._filled = list(filter(None, model.containers))
        self._copies = [each.copy() for each in self._filled]
        self._tensors = model.tensors
        self._variables = [(read, read()) for read in model.code.readers]
        self._surroundings = self._read_surroundings()

    def _read_surroundings(self) -> object:
        return list(map(Tensor.data_ptr, self._tensors)), current_recipe(), private.is_observed()

    def holds(self) -> bool:
        """Whether the model is as it was."""
        try:
            is_same = not any(self._empty) and self._copies == self._filled
        except (RuntimeError, ValueError):  # a tensor or an array was compared with its successor
            return False
        is_same = is_same and all(read() is value for read, value in self._variables)
        return is_same and self._surroundings == self._read_surroundings()
