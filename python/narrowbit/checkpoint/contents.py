"""What a checkpoint holds, whichever tool wrote it."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from narrowbit.layers.mapped_linear import unmapped
from narrowbit.layers.settings import AUTO
from narrowbit.ops.quantized import QuantizedTensor
from narrowbit.ops.storage import FLOATS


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
    correction: tuple[Tensor, Tensor] | None = None
    """The factors of a low-rank change to the weight."""
    input_map: dict[str, Tensor] = field(default_factory=dict)
    """Reorders the input, or changes its signs, as `MappedLinear` does."""
    origin: str | None = None
    """The stored type, if `weight` has a wider one."""
    exact_values: Callable[[], Tensor] | None = None
    """Gives the stored values, if `weight` has rounded them again."""

    def floats(self, dtype: torch.dtype) -> Tensor:
        """The weight as it was stored."""
        if self.exact_values is not None:
            return self.exact_values().to(dtype)
        return unmapped(self.weight.dequantize(dtype), self.input_map)

    @property
    def is_static(self) -> bool:
        """Whether calibration has a say in how its inputs are quantized."""
        return self.input_scale is not None or self.amax_limit is not None


@dataclass
class Stack:
    """One weight of all a module's experts, as another tool has it: each expert's rows below the last's."""

    layer: StoredLayer
    count: int
    is_transposed: bool = False
    """Whether the float model holds it as [experts, columns, rows]."""

    @property
    def shape(self) -> tuple[int, int, int]:
        """[experts, rows, columns]."""
        rows, columns = self.layer.weight.shape
        return self.count, rows // self.count, columns


@dataclass
class StoredExperts:
    """A module's gate_up and down, as `narrowbit.experts` takes them. The first says how they run."""

    stacks: tuple[StoredLayer, StoredLayer]
    biases: tuple[Tensor | None, Tensor | None]


@dataclass
class Contents:
    """A checkpoint's layers by module name, and its other tensors."""

    layers: dict[str, StoredLayer]
    tensors: dict[str, Tensor]
    attention: dict[str, str] = field(default_factory=dict)
    buffer_dtypes: dict[str, torch.dtype] = field(default_factory=dict)
    """The types of the buffers that the model computes."""
    absent: list[str] = field(default_factory=list)
    """Optional modules that the model was built without."""
    dtype: torch.dtype = torch.bfloat16
    """The type that the model is to have, unless it has one."""
    experts: dict[str, StoredExperts] = field(default_factory=dict)
    stacks: dict[str, Stack] = field(default_factory=dict)
    """By their parameters' names, until they are matched with the model's modules."""
    floats_from: list[str] = field(default_factory=list)
    """Tensors of embeddings and the like that were stored quantized, and are floats now."""
    kv_cache: str | None = None
    """As in `optimize`."""


def commonest_dtype(tensors: Mapping[str, Tensor]) -> torch.dtype:
    """The type that most of the floats have."""
    counts = Counter[torch.dtype]()
    for tensor in tensors.values():
        counts[tensor.dtype] += tensor.numel()
    return max(FLOATS, key=counts.__getitem__)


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


def checked_weight(
    names: str, parts: Mapping[str, Tensor], format: str, shape: Sequence[int]
) -> QuantizedTensor:
    """A `QuantizedTensor`, or an error that names the stored tensors."""
    try:
        return QuantizedTensor.from_parts(parts, format, shape)
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"{names} do not make a {format} weight: {error}") from None
