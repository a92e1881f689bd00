"""The values that a format's codes can take, and the scales that are worth trying for a group.

A value is `level * scale + offset`. A level is what a code stands for.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from narrowbit.ops.formats import parse
from narrowbit.ops.quantized import QuantizedTensor
from narrowbit.ops.storage import geometry

_TINY = 2**-100
_TRIALS = 8
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


class Grid:
    """Signed integers. A scale's sign turns the largest value to the side that has one more code."""

    has_fine_scales = True
    """Whether a scale can be fitted to the levels after they are chosen."""

    def __init__(self, spelling: str, weight: Tensor) -> None:
        self._spelling, self._shape, self._format = spelling, weight.shape, geometry(spelling)
        self._bound = 128 if self._format.codes_per_byte == 1 else 8
        # Where a group's largest value may fall, as a share of the farthest level. The rest is clipped.
        self.reaches = torch.tensor(self._reaches(), dtype=torch.float32, device=weight.device)[:, None]

    def _reaches(self) -> list[float]:
        low, high = (0.975, 1.01) if self._bound > 8 else (0.86, 1.21 if self._format.block_columns else 2.0)
        return [low + (high - low) * trial / (_TRIALS - 1) for trial in range(_TRIALS)]

    def trials(self, least: Tensor, most: Tensor) -> tuple[Tensor, Tensor | None]:
        """Scales and offsets for groups with these extremes, along the last axis but one."""
        largest = torch.where(most > -least, most, least)
        return torch.where(largest.abs() < _TINY, -_TINY, largest) / (-self._bound * self.reaches), None

    def round_(self, values: Tensor) -> Tensor:
        """Turns values, in units of their scale, into the nearest levels."""
        return values.round_().clamp_(-self._bound, self._bound - 1)

    def stored(self, scales: Tensor) -> Tensor:
        """The nearest scales or offsets that the format holds, as f32. Infinities become NaN."""
        most = torch.finfo(self._format.scales_dtype).max
        return (scales.clamp(-most, most) + 0 * scales).to(self._format.scales_dtype).float()

    def codes(self, levels: Tensor) -> Tensor:
        """A byte for each level."""
        return levels.to(torch.int8) if self._bound > 8 else (levels + self._bound).to(torch.uint8)

    def _scale_parts(self, scales: Tensor) -> dict[str, Tensor]:
        return {"scales": scales.to(self._format.scales_dtype)}

    def tensor(self, codes: Tensor, scales: Tensor, offsets: Tensor | None = None) -> QuantizedTensor:
        """Puts the weight together."""
        if self._format.codes_per_byte == 2:
            codes = F.pad(codes, (0, codes.shape[-1] % 2), value=int(self.codes(torch.zeros(()))))
            codes = codes[..., ::2] | codes[..., 1::2] << 4
        parts = {"data": codes.reshape(*self._shape[:-1], -1).contiguous()}
        parts |= self._scale_parts(scales.flatten(0, -2))
        if offsets is not None:
            parts["offsets"] = offsets.flatten(0, -2).to(self._format.scales_dtype)
        return QuantizedTensor.from_parts(parts, self._spelling, self._shape)


class _Unsigned(Grid):
    """The integers 0 to 15, with an offset."""

    def trials(self, least: Tensor, most: Tensor) -> tuple[Tensor, Tensor | None]:
        middle = least / 2 + most / 2
        scales = torch.maximum(most - middle, middle.abs() / 256).clamp_min(_TINY) / (7.5 * self.reaches)
        return scales, middle - 7.5 * scales

    def round_(self, values: Tensor) -> Tensor:
        return values.round_().clamp_(0, 15)

    def codes(self, levels: Tensor) -> Tensor:
        return levels.to(torch.uint8)


class _Mx(Grid):
    """e2m1 codes, with powers of two for scales."""

    has_fine_scales = False

    def _reaches(self) -> list[float]:
        return [2**-0.5, 2**0.5]  # the powers on both sides

    def trials(self, least: Tensor, most: Tensor) -> tuple[Tensor, Tensor | None]:
        return self.stored(torch.maximum(most, -least) / (_E2M1[-1] * self.reaches)), None

    def round_(self, values: Tensor) -> Tensor:
        sizes = values.abs()
        steps = 0.5 + 0.5 * (sizes >= 2) + (sizes >= 4)
        return values.div_(steps).round_().mul_(steps).clamp_(-_E2M1[-1], _E2M1[-1])

    def stored(self, scales: Tensor) -> Tensor:
        return scales.log2().round().clamp(-126, 127).exp2() + 0 * scales

    def codes(self, levels: Tensor) -> Tensor:
        sizes = torch.bucketize(levels.abs().contiguous(), levels.new_tensor(_E2M1), out_int32=True)
        return torch.where(levels < 0, sizes + 8, sizes).to(torch.uint8)

    def _scale_parts(self, scales: Tensor) -> dict[str, Tensor]:
        return {"scales": (scales.log2().round() + 127).nan_to_num(255).to(torch.uint8)}


class _Nv(_Mx):
    """e2m1 codes, with e4m3 scales under one scale for the tensor."""

    def __init__(self, spelling: str, weight: Tensor) -> None:
        super().__init__(spelling, weight)
        # A turn may gather a run into one value.
        largest = weight.nan_to_num(0, 0, 0).abs_().amax().float() * (parse(spelling).hadamard or 1) ** 0.5
        self._unit: Tensor = largest.clamp_min(_TINY) / (4 * 448)

    def _reaches(self) -> list[float]:
        return [0.64, 0.7, 0.78, 0.88, 0.95, 1.02, 1.09, 1.16]  # the largest value may also be a 4

    def stored(self, scales: Tensor) -> Tensor:
        codes = (scales / self._unit).clamp(2**-9, 448).to(torch.float8_e4m3fn)
        return codes.float() * self._unit + 0 * scales

    def _scale_parts(self, scales: Tensor) -> dict[str, Tensor]:
        return {
            "scales": (scales / self._unit).to(torch.float8_e4m3fn),
            "tensor_scale": self._unit.view(1, 1),
        }


GRIDS: dict[str, type[Grid]] = {
    **dict.fromkeys(("int4_group", "int4_row", "int8_group", "int8_row"), Grid),
    "uint4_group": _Unsigned,
    "mxfp4": _Mx,
    "nvfp4": _Nv,
}
"""The formats that can be rounded with care."""
