"""Finds what a user's own code within a model can read: globals, closures, and attributes of other objects.

The libraries keep what their models depend on in the modules. A wrapper that a user writes need not.
"""

import dis
import functools
import sys
from collections.abc import Callable, Iterable
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

_LIBRARIES = frozenset({"accelerate", "huggingface_hub", "narrowbit", "peft", "torch", "transformers"})


@functools.cache
def _is_users(module: str) -> bool:
    package = module.partition(".")[0]
    return package not in _LIBRARIES and package not in sys.stdlib_module_names


def is_users(holder: type | ModuleType) -> bool:
    """Whether a class or a Python module is neither of those libraries', nor Python's own."""
    return _is_users(holder.__module__ if isinstance(holder, type) else holder.__name__)


@functools.lru_cache(4096)
def _names(code: CodeType) -> tuple[list[str], set[str]]:
    """The globals that a function reads, and all that may name an attribute."""
    found = {each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"}
    names = {*code.co_names, *(each for each in code.co_consts if isinstance(each, str))}
    for inner in (_names(each) for each in code.co_consts if isinstance(each, CodeType)):
        found.update(inner[0])
        names.update(inner[1])
    return sorted(found), names


def _contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # it is empty
        return None


def _slot(holder: object, name: str) -> object:
    return getattr(holder, name, None)


class UserCode:
    """Follows only the names that the code uses, so the rest of a program may change freely."""

    def __init__(self) -> None:
        self.readers: list[Callable[[], object]] = []
        """Each gives the present value of one variable."""
        self._given = 0
        self._names = {"forward", "__call__"}
        self._functions: set[FunctionType] = set()
        self._holders: dict[int, tuple[Any, set[str]]] = {}

    def add(self, values: Iterable[Any]) -> None:
        """Notes functions that a step may call, and objects that it may look into."""
        for value in values:
            kind = type(value)
            if kind is FunctionType:
                self._add_function(value)
            elif issubclass(kind, type | ModuleType):
                self._hold(filter(is_users, value.__mro__ if issubclass(kind, type) else [value]))
            elif kind.__module__.partition(".")[0] not in _LIBRARIES:
                self._hold([value, *filter(is_users, kind.__mro__)])

    def _add_function(self, function: FunctionType) -> None:
        if not _is_users(function.__globals__.get("__name__", "")):
            if type(wrapped := getattr(function, "__wrapped__", None)) is FunctionType:
                self._add_function(wrapped)
        elif function not in self._functions:
            self._functions.add(function)
            found, names = _names(function.__code__)
            self._names |= names
            self.readers += [functools.partial(function.__globals__.get, name) for name in found]
            self.readers += [functools.partial(_contents, cell) for cell in function.__closure__ or ()]
            self.readers.append(functools.partial(getattr, function, "__defaults__"))

    def _hold(self, holders: Iterable[Any]) -> None:
        for holder in holders:
            self._holders.setdefault(id(holder), (holder, set()))

    def new_values(self) -> list[object]:
        """Those of the variables that have been found since the last call."""
        for holder, done in self._holders.values():
            own, slots = getattr(holder, "__dict__", {}), getattr(type(holder), "__slots__", ())
            for name in sorted({*(self._names & own.keys()), *self._names.intersection(slots)} - done):
                done.add(name)
                get = own.get if name in own else functools.partial(_slot, holder)
                self.readers.append(functools.partial(get, name))
        new, self._given = self.readers[self._given :], len(self.readers)
        return [read() for read in new]
