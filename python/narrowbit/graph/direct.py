"""Makes the code that Inductor generates call our operators' functions, and not the dispatcher.

The dispatcher converts each argument to C++ and back, which takes longer than the launch.
"""

import contextlib
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch

from narrowbit import private
from narrowbit.ops import operators


class _Overlay:
    """Has the attributes of `base`, but for those that it is given."""

    def __init__(self, base: object, **attributes: object) -> None:
        vars(self).update(attributes, _base=base)

    def __getattr__(self, name: str) -> Any:
        vars(self)[name] = found = getattr(self._base, name)
        return found


@contextlib.contextmanager
def calling_directly() -> Iterator[None]:
    """Applies to the code that Inductor generates, or loads from its cache, within the block."""
    known = len(private.generated_modules())
    yield
    functions = {name: SimpleNamespace(default=run) for name, run in operators.FUNCTIONS.items()}
    ops = _Overlay(torch.ops, narrowbit=_Overlay(torch.ops.narrowbit, **functions))
    for module in private.generated_modules()[known:]:
        # The others hold one kernel each.
        if hasattr(module, "call"):
            vars(module)["torch"] = _Overlay(torch, ops=ops)
