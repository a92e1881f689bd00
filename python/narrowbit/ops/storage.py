"""The tensors that hold a quantized matrix, in terms that also hold for symbolic sizes."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from narrowbit import _C
from narrowbit.ops.formats import DEFAULT_GROUP_SIZE as DEFAULT_GROUP_SIZE

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
PLAIN = "plain"
RESIDENT = "vulkan"
"""The layout of a weight on the Vulkan device, whose parts only name its buffers."""

# By DLPack's type code and bits.
DTYPES = {
    (0, 8): torch.int8,
    (1, 8): torch.uint8,
    (2, 16): torch.float16,
    (2, 32): torch.float32,
    (4, 16): torch.bfloat16,
    (10, 8): torch.float8_e4m3fn,
}
SCALE_TYPES = {torch.bfloat16: "bf16", torch.float16: "f16"}
"""How a spelling names the types that group scales may have beside f32."""
EXTRA_PARTS = ("offsets", "tensor_scale")
"""The parts that only some formats have, in the order that the operators take them."""
_PROBE = 1 << 16


class Geometry(NamedTuple):
    """A format's plain storage. A block size of 0 spans its axis."""

    data_dtype: torch.dtype
    scales_dtype: torch.dtype
    codes_per_byte: int
    block_rows: int
    block_columns: int
    extra_parts: tuple[str, ...] = ()

    def part_dtype(self, name: str) -> torch.dtype:
        """The type of the part of this name."""
        return {"data": self.data_dtype, "tensor_scale": torch.float32}.get(name, self.scales_dtype)

    def data_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape of the codes of a tensor of `shape`."""
        return (*shape[:-1], _blocks(shape[-1], self.codes_per_byte))

    def scales_shape(self, shape: Sequence[int]) -> tuple[int, int]:
        """The shape of the scales of a tensor of `shape`."""
        return _blocks(math.prod(shape[:-1]), self.block_rows), _blocks(shape[-1], self.block_columns)

    def allocate(self, like: Tensor, shape: Sequence[int]) -> list[Tensor]:
        """Uninitialised codes, scales and any further part on `like`'s device."""
        data = like.new_empty(self.data_shape(shape), dtype=self.data_dtype)
        scales = like.new_empty(self.scales_shape(shape), dtype=self.scales_dtype)
        return [data, scales] + [
            like.new_empty(scales.shape if name == "offsets" else (1, 1), dtype=self.part_dtype(name))
            for name in self.extra_parts
        ]

    def extra_operands(self, parts: Sequence[Tensor]) -> list[Tensor | None]:
        """The offsets and the tensor scale among what `allocate` gave."""
        return [parts[2] if name in self.extra_parts else None for name in EXTRA_PARTS]


def _blocks(size: int, block: int) -> int:
    return (size + block - 1) // block if block else 1


@functools.cache
def geometry(format: str, group_size: int = DEFAULT_GROUP_SIZE) -> Geometry:
    """Reads a format's geometry off the library's storage for one large matrix."""
    parts = _C.storage(format, group_size, _PROBE, _PROBE, None)[1:]
    (data_type, data_shape), (scales_type, scales_shape) = parts[:2]
    block_rows, block_columns = (0 if count == 1 else _PROBE // count for count in scales_shape)
    extra_parts = tuple(str(_C.extra_part(format)) for _ in parts[2:])
    return Geometry(
        DTYPES[data_type],
        DTYPES[scales_type],
        _PROBE // data_shape[1],
        block_rows,
        block_columns,
        extra_parts,
    )
