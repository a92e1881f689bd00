"""Notices a change to a model between two calls, and keeps no part of the model alive."""

import sys
import weakref
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any

from torch import Tensor, nn

from narrowbit import private

_PLAIN = frozenset({type(None), bool, int, float, str})
_SEQUENCES = (list, tuple, set, frozenset)


class Fingerprint:
    """Reads each module's attributes, configuration and code, and where its tensors are."""

    def __init__(self, model: nn.Module) -> None:
        self.marks: list[object] = []
        """Equal to those of a model that a recording of this one serves."""
        self.tensors: list[Tensor] = []
        self.modules: list[nn.Module] = []
        self._config = sys.modules["transformers"].PretrainedConfig
        self._seen: set[int] = set()
        with private.without_modes():
            self._read([model])
        classes = dict.fromkeys(map(type, self.modules))
        bases = dict.fromkeys(base for each in classes for base in each.__mro__)
        libraries = dict.fromkeys(sys.modules.get(each.__module__) for each in classes)
        for holder in filter(None, (*bases, *libraries)):
            self.marks += [each for each in list(vars(holder).values()) if type(each) is FunctionType]

    def _read(self, values: Iterable[Any]) -> None:
        mark = self.marks.append
        for value in values:
            if (kind := type(value)) in _PLAIN:
                mark(value)
            elif isinstance(value, dict):
                mark(len(value))
                if value and self._is_new(value):
                    self._read([*value, *value.values()])
            elif isinstance(value, _SEQUENCES):
                mark(len(value))
                if value and self._is_new(value):
                    self._read(list(value))
            elif isinstance(value, nn.Module | self._config):
                mark(kind)
                if self._is_new(value):
                    self.modules += [value] * isinstance(value, nn.Module)
                    self._read(list(vars(value).values()))
            elif kind is nn.Parameter or kind is Tensor:
                self.tensors.append(value)
                mark((value.data_ptr(), value.dtype, value.shape, value.stride()))
            else:
                mark(_Same(value))

    def _is_new(self, value: object) -> bool:
        is_new = id(value) not in self._seen
        self._seen.add(id(value))
        return is_new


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
