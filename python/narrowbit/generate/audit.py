"""Finds whether a step can be replayed, by watching it run."""

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from narrowbit import private

aten = torch.ops.aten
_TENSORS = (Tensor, torch.nn.Parameter)
_NEED_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
# On the CPU these read a tensor without calling any operator.
_READS = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.__repr__}


class Audit(private.TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Notes an operation that a replay cannot repeat."""

    def __init__(self, kept: Collection[int]) -> None:
        """`kept` has the addresses of the model's memory."""
        super().__init__()  # type: ignore[no-untyped-call]
        self._kept = kept
        self.objection: str | None = None
        self.has_effects = False
        """Whether the step draws random numbers or writes into the model, and so must run only once."""

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Blocks run uncaptured within it."""
        with _Reads(self), private.on_this_thread(self):
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if _involves_host(func, args, result):
            self.objection = f"its step waits for the host, in {func}"
        # Attention has this tag for its dropout, which only training turns on.
        if torch.Tag.nondeterministic_seeded in func.tags and "attention" not in str(func):
            self.has_effects = True
        if private.is_mutating(func):
            target = (kwargs or {}).get("out", args[0])
            if type(target) in _TENSORS and target.untyped_storage().data_ptr() in self._kept:
                self.has_effects = True
        return result


def _involves_host(func: Any, args: Any, result: Any) -> bool:
    if func is aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    if func is aten._to_copy.default:
        return bool(result.device != args[0].device)
    if func is aten.copy_.default:
        return isinstance(args[1], Tensor) and args[0].device != args[1].device
    if func is aten.lift_fresh.default:
        return not result.is_cpu
    return not _NEED_VALUES.isdisjoint(func.tags)


class _Reads(TorchFunctionMode):
    def __init__(self, audit: Audit) -> None:
        self._audit = audit

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _READS:
            self._audit.objection = f"its step waits for the host, in Tensor.{func.__name__}"
        return func(*args, **(kwargs or {}))
