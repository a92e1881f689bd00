"""What a checkpoint holds, whichever tool wrote it."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from narrowbit.layers.settings import AUTO
from narrowbit.ops.quantized import QuantizedTensor


@dataclass
class StoredLayer:
    """A quantized weight, and how its layer runs."""

    weight: QuantizedTensor
    input_format: str | None = AUTO
    accumulate: str = AUTO
    dtype: torch.dtype | None = None
    input_scale: Tensor | None = None
    """One f32 scale for every input, in place of measured ones."""
    amax_limit: float | None = None
    """Caps the magnitude that an input's scale is measured from."""


@dataclass
class Contents:
    """A checkpoint's layers by module name, and its other tensors."""

    layers: dict[str, StoredLayer]
    tensors: dict[str, Tensor]
    attention: dict[str, str] = field(default_factory=dict)


def prefix_of(name: str) -> str:
    """What the names of a module's tensors start with."""
    return f"{name}." if name else ""


def take(tensors: dict[str, Tensor], name: str) -> Tensor:
    """Removes a tensor that must be there."""
    if name not in tensors:
        raise ValueError(f"the checkpoint lacks {name}")
    return tensors.pop(name)


def take_input_scale(tensors: dict[str, Tensor], name: str) -> Tensor | None:
    """Removes a static input scale, if there is one."""
    if (scale := tensors.pop(name, None)) is None:
        return None
    if scale.numel() != 1 or not scale.is_floating_point():
        raise ValueError(f"{name} is {scale.dtype} {list(scale.shape)}; expected one float")
    if not 0 < (value := float(scale)) < float("inf"):
        raise ValueError(f"{name} is {value}; expected a positive, finite scale")
    return torch.tensor([[value]], dtype=torch.float32, device="cpu")


def checked_weight(names: str, data: Tensor, scales: Tensor, *description: Any) -> QuantizedTensor:
    """A `QuantizedTensor`, or an error that names the stored tensors."""
    try:
        return QuantizedTensor(data, scales, *description)
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"{names} do not make a {description[0]} weight: {error}") from None
