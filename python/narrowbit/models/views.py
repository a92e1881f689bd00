"""Views of an object, on which its own code runs with some children or one global function replaced."""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch import nn

LIBRARIES = ("transformers.", "diffusers.", "timm.")
"""Only their modules are fused, since the data flow must be known."""

Swap = tuple[str, str, Callable[..., Any]]
"""A method, a global function that it calls, and what is called instead, with that function first."""


def is_unhooked(module: nn.Module) -> bool:
    """Whether calling a module runs its class's `forward` and nothing else."""
    return not (module._forward_hooks or module._forward_pre_hooks or "forward" in module.__dict__)


def is_bare(module: nn.Module) -> bool:
    """As `is_unhooked`, but the module may have the `forward` that `optimize` gave it, around its class's."""
    state = module.__dict__
    ours = state.get("forward") is state.get("narrowbit_forward")
    return ours and not (module._forward_hooks or module._forward_pre_hooks)


class _Globals(dict[str, Any]):
    """Reads through to a module's, so that a user's later patches still hold."""

    def __init__(self, real: dict[str, Any], name: str, ours: Callable[..., Any]) -> None:
        super().__init__(__builtins__=real["__builtins__"], __name__=real["__name__"])
        self._real, self._name, self._ours = real, name, ours

    def __missing__(self, name: str) -> Any:
        found = self._real[name]
        if (
            name == self._name
            and type(found) is FunctionType
            and found.__globals__["__name__"].startswith(LIBRARIES)
        ):
            return functools.partial(self._ours, found)
        return found


@functools.cache
def _view_type(kind: type, names: tuple[str, ...], swap: Swap | None, method: Any) -> type:
    # Slots take precedence over the dictionary, which the view shares.
    members: dict[str, Any] = {"__slots__": names, "__module__": __name__}
    if swap and type(method) is FunctionType:
        scope = _Globals(method.__globals__, *swap[1:])
        copy = FunctionType(method.__code__, scope, method.__name__, method.__defaults__, method.__closure__)
        copy.__kwdefaults__ = method.__kwdefaults__
        members[swap[0]] = copy
    return type(kind.__name__, (kind,), members)


def view_of(target: Any, replaced: dict[str, Any], swap: Swap | None = None) -> Any:
    """An object that shares `target`'s state, but for the `replaced` attributes."""
    kind: type = type(target)
    view: Any = object.__new__(_view_type(kind, tuple(replaced), swap, swap and getattr(kind, swap[0])))
    object.__setattr__(view, "__dict__", target.__dict__)
    for name, child in replaced.items():
        object.__setattr__(view, name, child)
    return view
