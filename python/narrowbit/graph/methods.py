"""Notices when a class is given another method, which Dynamo does not guard against."""

import itertools
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType

from torch import nn


def _names(cls: type, traced: set[CodeType]) -> Iterator[str]:
    if issubclass(cls, nn.Module):  # Dynamo may stand in for these, and then has no record of them
        yield from ("__call__", "forward")
    for base in cls.__mro__:
        for name, member in vars(base).items():
            function = member.fget if type(member) is property else member
            if isinstance(function, classmethod | staticmethod):
                function = function.__func__
            if isinstance(function, FunctionType) and function.__code__ in traced:
                yield name


class Methods:
    """Those methods of some classes that a trace has run."""

    def __init__(self, classes: Iterable[type], traced: Iterable[CodeType]) -> None:
        codes = set(traced)
        pairs = dict.fromkeys((cls, name) for cls in set(classes) for name in _names(cls, codes))
        self._classes, self._names = [cls for cls, _ in pairs], [name for _, name in pairs]
        self._traced = self._current()

    def _current(self) -> list[object]:
        return list(map(getattr, self._classes, self._names, itertools.repeat(None)))

    def have_changed(self) -> bool:
        """Whether any has been replaced, overridden or deleted since."""
        return self._current() != self._traced
