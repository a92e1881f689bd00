"""The CPU's counterpart of a CUDA graph: a list of calls, on tensors that stay where they are.

Views need no call, and neither does the Python between the calls.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from narrowbit import private
from narrowbit.ops import operators

aten = torch.ops.aten
# No result's memory is used again, so a step with large temporaries is not worth a tape.
_MOST_BYTES = 1 << 28
_TAKE_OUT = ("cat", "mean", "mm", "bmm", "addmm")

_recording: ContextVar["Tape | None"] = ContextVar("tape", default=None)


def taped(run: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a block's generated code one call of the tape that is being recorded."""

    def call(*inputs: Any) -> Any:
        outputs = run(*inputs)
        if (tape := _recording.get()) is not None:
            tape.blocks += 1
            tape.add(run, inputs, {}, outputs, writes=True)
        return outputs

    return call


class Tape:
    """Records what a dispatch mode shows it."""

    def __init__(self) -> None:
        self._calls: list[Callable[[], Any]] = []
        self._nbytes = self.blocks = 0

    def record(self, work: Callable[[], Any], mode: type[private.TorchDispatchMode]) -> Any:
        """Runs `work` within a mode of this class. Each replay overwrites the tensors in the result."""

        def note(_: Any, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = func(*args, **(kwargs or {}))
            self._note(func, args, kwargs or {}, result)
            return result

        try:
            _recording.set(self)
            with private.on_this_thread(type("Noting", (mode,), {"__torch_dispatch__": note})()):
                return work()
        finally:
            _recording.set(None)

    def replay(self) -> None:
        """Makes the calls again. They already hold autocast's casts."""
        with torch.autocast("cpu", enabled=False):
            for call in self._calls:
                call()

    def _note(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        if torch.Tag.inplace_view in func.tags:
            return
        if func is aten.lift_fresh.default:
            self._calls.append(functools.partial(result.detach().copy_, result.clone()))
            return
        namespace, name = str(private.operator_name(func)).split("::")
        if func is torch.ops.narrowbit.linear.default:
            self._keep(functools.partial(operators.linear_into, result.detach(), *_frozen(args)), [result])
        elif namespace == "narrowbit":
            self.add(operators.FUNCTIONS[name], args, kwargs, result, private.is_mutating(func))
        elif private.is_mutating(func) or not self._add_with_out(func, name, args, kwargs, result):
            self.add(func, args, kwargs, result, private.is_mutating(func))

    def _add_with_out(self, func: Any, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> bool:
        """PyTorch's function takes half the time of the operator and a copy."""
        if func.namespace != "aten" or not (torch.Tag.pointwise in func.tags or name in _TAKE_OUT):
            return False
        with contextlib.suppress(AttributeError, TypeError, RuntimeError):
            call = functools.partial(getattr(torch, name), *_frozen(args), **kwargs, out=result.detach())
            call()
            self._keep(call, [result])
            return True
        return False

    def add(
        self, run: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], result: Any, writes: bool
    ) -> None:
        """Adds a call that has given `result`. `writes` says whether it may change its arguments."""
        given = {_memory(each) for each in private.tree_leaves((args, kwargs)) if isinstance(each, Tensor)}
        made = [
            (place, each.detach())
            for place, each in enumerate([result] if isinstance(result, Tensor) else result or ())
            if isinstance(each, Tensor) and each.numel() and _memory(each) not in given
        ]
        call = functools.partial(run, *_frozen(args), **kwargs)
        if made:
            copier = _copy_one if isinstance(result, Tensor) else _copy_some
            self._keep(functools.partial(copier, call, made), [each for _, each in made])
        elif writes:
            self._keep(call, [])

    def _keep(self, call: Callable[[], Any], results: list[Tensor]) -> None:
        self._calls.append(call)
        self._nbytes += sum(each.nbytes for each in results)
        if self._nbytes > _MOST_BYTES:
            raise MemoryError(f"its temporaries take more than {_MOST_BYTES >> 20} MB")


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _frozen(value: Any) -> Any:
    """Aliases, whose shapes no later call changes."""
    if isinstance(value, list | tuple):
        return [_frozen(each) for each in value]
    return value.detach() if type(value) is Tensor else value


def _copy_one(call: Callable[[], Tensor], made: list[tuple[int, Tensor]]) -> None:
    made[0][1].copy_(call())


def _copy_some(call: Callable[[], Sequence[Tensor]], made: list[tuple[int, Tensor]]) -> None:
    results = call()
    for place, tensor in made:
        tensor.copy_(results[place])
