"""Views of an object, on which its own code runs with some children or global names replaced."""

import functools
import inspect
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

from torch import nn

LIBRARIES = ("transformers.", "diffusers.", "timm.")
"""Only their modules are fused, since the data flow must be known."""

_AUTHORS = (*LIBRARIES, "torch.", "kernels.")
_TRUSTED = (*_AUTHORS, "narrowbit.", "peft.")

Swap = tuple[str, tuple[tuple[str, Callable[[Any], Any]], ...]]
"""A method, and global names that it uses, each with what turns its value into a stand-in."""


@functools.cache
def _is_written_by(function: Any, authors: tuple[str, ...]) -> bool:
    """Whether a function is theirs, and so is any that it decorates."""
    inner = getattr(function, "__wrapped__", None)
    home = getattr(function, "__globals__", {}).get("__name__", "")
    return home.startswith(authors) and (inner is None or _is_written_by(inner, authors))


def is_original(function: Any) -> bool:
    """Whether a function is a library's, and not one that a user has patched in."""
    if type(function) is FunctionType:
        return _is_written_by(function, _AUTHORS)
    kind: type = type(function)
    return isinstance(function, nn.Module) and is_unhooked(function) and is_original(_function_within(kind))


@functools.cache
def _function_within(kind: Any) -> Any:
    """With the `kernels` package, transformers' functions are modules that call them."""
    if not getattr(kind.forward, "__globals__", {}).get("__name__", "").startswith("kernels."):
        return None
    return inspect.getclosurevars(kind.forward).nonlocals.get("func")


def is_unhooked(module: nn.Module) -> bool:
    """Whether calling a module runs its class's `forward` and nothing else."""
    return not (module._forward_hooks or module._forward_pre_hooks or "forward" in module.__dict__)


def is_bare(module: nn.Module) -> bool:
    """As `is_unhooked`, but the module may have the `forward` that `optimize` gave it, around its class's."""
    state = module.__dict__
    ours = state.get("forward") is state.get("narrowbit_forward")
    return ours and not (module._forward_hooks or module._forward_pre_hooks)


@functools.cache
def is_stock(kind: type, method: Any) -> bool:
    """Whether a class and its method are both a library's."""
    return kind.__module__.startswith(_TRUSTED) and _is_written_by(method, _TRUSTED)


def is_sealed(parent: nn.Module) -> bool:
    """Whether only the libraries' code, uncompiled, sees the tensors that pass within `parent`."""
    pending: list[Any] = [parent]
    for module in pending:
        if module is None:
            continue
        state = module.__dict__
        kind: Any = type(module)
        if module is not parent and (
            state["_forward_hooks"]
            or state["_forward_pre_hooks"]
            or ("forward" in state and state["forward"] is not state.get("narrowbit_forward"))
            or "_compiled_call_impl" in state
            or not is_stock(kind, kind.forward)
        ):
            return False
        if "processor" in state:
            processor: Any = type(state["processor"])
            if not is_stock(processor, processor.__call__):
                return False
        if state["_modules"]:
            pending += state["_modules"].values()
    return True


class KnownCode:
    """A library's class whose code a fusion relies on, with every name that its method then used."""

    def __init__(self, name: str, used: str, method: str = "forward") -> None:
        self._name, self._used, self._method = name, frozenset(used.split()), method

    def runs(self, target: object) -> bool:
        """Whether `target` is of that class, unpatched, in a version that has gained nothing."""
        kind = type(target)
        if f"{kind.__module__}.{kind.__name__}" != self._name:
            return False
        method = getattr(kind, self._method)
        own = type(method) is FunctionType and method.__globals__["__name__"] == kind.__module__
        return own and self._used.issuperset(method.__code__.co_names)


class _Globals(dict[str, Any]):
    """Reads through to a module's, so that a user's later patches still hold."""

    def __init__(self, real: dict[str, Any], swap: Swap) -> None:
        super().__init__(__builtins__=real["__builtins__"], __name__=real["__name__"])
        self._real, self._ours = real, dict(swap[1])

    def __missing__(self, name: str) -> Any:
        found = self._real[name]
        return self._ours[name](found) if name in self._ours else found


def _swapped(function: FunctionType, swap: Swap) -> FunctionType:
    """A copy of a function, or of the decorators around it too, that sees the swapped names."""
    scope, cells = function.__globals__, function.__closure__
    if type(inner := getattr(function, "__wrapped__", None)) is FunctionType and cells:
        cells = tuple(CellType(_swapped(inner, swap)) if cell == CellType(inner) else cell for cell in cells)
    else:
        scope = _Globals(scope, swap)
    copy = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


@functools.cache
def _view_type(kind: type, names: tuple[str, ...], swap: Swap | None, method: Any) -> type:
    # Slots take precedence over the dictionary, which the view shares.
    members: dict[str, Any] = {"__slots__": names, "__module__": __name__}
    if swap and type(method) is FunctionType:
        members[swap[0]] = _swapped(method, swap)
    return type(kind.__name__, (kind,), members)


def view_of(target: Any, replaced: dict[str, Any], swap: Swap | None = None) -> Any:
    """An object that shares `target`'s state, but for the `replaced` attributes."""
    kind: type = type(target)
    view: Any = object.__new__(_view_type(kind, tuple(replaced), swap, swap and getattr(kind, swap[0])))
    object.__setattr__(view, "__dict__", target.__dict__)
    for name, child in replaced.items():
        object.__setattr__(view, name, child)
    return view
