"""Recording a step as a CUDA graph, and finding beforehand whether that can work."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from narrowbit import private
from narrowbit.graph.capture import OutsideBlocks

aten = torch.ops.aten
_NEED_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_recording = threading.Lock()


class Audit(OutsideBlocks):
    """Notes an operation that a replay cannot repeat: one that passes values to or from the host."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.objection: str | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is aten.index.Tensor:
            involves_host = any(index is not None and index.dtype == torch.bool for index in args[1])
        elif func is aten._to_copy.default:
            involves_host = result.device != args[0].device
        elif func is aten.copy_.default:
            involves_host = isinstance(args[1], Tensor) and args[0].device != args[1].device
        else:
            involves_host = func is aten.lift_fresh.default or not _NEED_VALUES.isdisjoint(func.tags)
        if involves_host:
            self.objection = f"its step waits for the host, in {func}"
        return result


class Recorder:
    """Records one step after another in the same memory. Only the latest may be replayed."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._graph: torch.cuda.CUDAGraph | None = None

    def record(self, step: Callable[[], Any]) -> Callable[[], Any]:
        """Gives a function that does what `step` would. Each call overwrites the result of the one before."""
        graph, earlier, self._graph = torch.cuda.CUDAGraph(), self._graph, None
        # Unlike torch.cuda.graph, this neither waits for the device nor empties the allocator's cache.
        with _recording, torch.cuda.stream(self._stream):
            with private.spare_generator(self.device):
                graph.capture_begin(earlier.pool() if earlier else None, capture_error_mode="thread_local")
            try:
                result = step()
            except BaseException:
                with contextlib.suppress(RuntimeError):
                    graph.capture_end()
                raise
            graph.capture_end()
        self._graph = graph

        def replay() -> Any:
            graph.replay()
            return result

        return replay
