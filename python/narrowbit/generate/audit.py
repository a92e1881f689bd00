"""Finds whether a step can be recorded, by watching it run."""

from typing import Any

import torch
from torch import Tensor

from narrowbit.graph.capture import OutsideBlocks

aten = torch.ops.aten
_NEED_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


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
