"""How a layer or an attention module runs, and the rules behind "auto"."""

import functools
from dataclasses import dataclass
from typing import Any

import torch

from narrowbit import _C, private
from narrowbit.errors import UnsupportedError
from narrowbit.ops.formats import DEFAULT_GROUP_SIZE, parse
from narrowbit.ops.storage import FLOATS, geometry

AUTO = "auto"
FOUR_BITS = "4bit"

_DLPACK_TYPES = {torch.bfloat16: (4, 16), torch.float16: (2, 16), torch.float32: (2, 32)}
_FOUR_BIT_FORMAT = "uint4_group:64+bf16"
_PROBED_ROWS = (1, 1024)


@dataclass(frozen=True)
class LinearSettings:
    """A layer's arguments to `narrowbit.linear`."""

    input_format: str | None = None
    """If automatic, the choice for the device and type that the layer was planned for."""
    accumulate: str = "precise"
    backend: str | None = None
    automatic_for: str | None = None
    """The weight's spelling, if the input's format is ours to choose for each call."""

    @property
    def automatic(self) -> bool:
        """Whether the input's format follows each call's device, type and size."""
        return self.automatic_for is not None

    def input_format_for(self, input: torch.Tensor, rows: int, columns: int) -> str | None:
        """The format that this input is quantized to, for a weight of these sizes."""
        dtype, is_cuda = input.dtype, input.is_cuda
        if self.automatic_for is None or dtype not in FLOATS or (not is_cuda and input.is_meta):
            return self.input_format
        device = input.get_device() if is_cuda else -1
        format, weight_only_rows = _layer_input(
            self.automatic_for, device, dtype, self.backend, rows, columns
        )
        return None if weight_only_rows and input.numel() <= weight_only_rows * input.shape[-1] else format


@dataclass(frozen=True)
class AttentionSettings:
    """An attention module's arguments to `narrowbit.attention`."""

    recipe: str  # as `spell_recipe` gives it
    backend: str | None = None
    strict: bool = False


def _place(device: torch.device, dtype: torch.dtype) -> tuple[int, int, int]:
    """A device and a type as `_C` takes them."""
    if device.type not in ("cpu", "cuda") or dtype not in FLOATS:
        raise UnsupportedError(f"no kernel takes {dtype} on {device.type}")
    if device.type == "cpu":
        return -1, *_DLPACK_TYPES[dtype]
    return torch.cuda.current_device() if device.index is None else device.index, *_DLPACK_TYPES[dtype]


_default_layer = functools.cache(_C.default_layer)


@private.constant_under_dynamo
def _automatic_input(
    weight_format: str, device: int, dtype: torch.dtype, backend: str | None
) -> tuple[str | None, int]:
    _, format, _, weight_only_rows = _default_layer(device, *_DLPACK_TYPES[dtype], weight_format, backend)
    return format, weight_only_rows


@private.constant_under_dynamo
def _layer_input(*layer: Any) -> tuple[str | None, int]:
    return _taken_input(*layer)


@functools.cache
def _taken_input(
    weight_format: str, device: int, dtype: torch.dtype, backend: str | None, rows: int, columns: int
) -> tuple[str | None, int]:
    """As `_automatic_input`, but floats where a card has no kernel for that format at this layer's sizes."""
    format, weight_only_rows = _automatic_input(weight_format, device, dtype, backend)
    if format is not None and device >= 0:
        description = weight_format, DEFAULT_GROUP_SIZE, rows, columns
        try:
            _C.check_linear(
                device,
                *_DLPACK_TYPES[dtype],
                _PROBED_ROWS[-1],
                *description,
                False,
                format,
                "precise",
                backend,
            )
        except UnsupportedError:
            return None, 0
    return format, weight_only_rows


def default_weight_format(device: torch.device) -> str:
    """The name of the format that "auto" stands for. A device with no kernels gets the CPU's."""
    place = _place(device if device.type == "cuda" else torch.device("cpu"), torch.bfloat16)
    return _default_layer(*place, None, None)[0]


def check_weight_format(weight_format: str, group_size: int, hadamard: int | str | None) -> None:
    """Raises a ValueError or TypeError that names the argument that no layer could take."""
    if weight_format in (AUTO, FOUR_BITS):
        if group_size != DEFAULT_GROUP_SIZE:
            raise ValueError(f"group_size is {group_size!r}, but weight_format is {weight_format!r}")
    else:
        try:
            geometry(weight_format, group_size)
        except (TypeError, ValueError) as error:
            raise type(error)(f"weight_format: {error}") from None
    is_known = hadamard in (AUTO, True, False, None, 32, 64, 128, 256)
    if not (is_known and isinstance(hadamard, int | str | None)):
        raise ValueError(f"hadamard is {hadamard!r}; expected 'auto', True, False, None, 32, 64, 128 or 256")


def choose_weight_format(
    weight_format: str, group_size: int, hadamard: int | str | None, columns: int, device: torch.device
) -> str:
    """The spelling that `optimize`'s arguments stand for, in a layer of `columns` inputs on `device`."""
    check_weight_format(weight_format, group_size, hadamard)
    ours = {AUTO: default_weight_format(device), FOUR_BITS: _FOUR_BIT_FORMAT}
    format = parse(ours.get(weight_format, weight_format), group_size)
    if type(hadamard) is int:
        format = parse(format.spelling, hadamard=hadamard)
    elif format.hadamard is None and (hadamard is True or (hadamard == AUTO and weight_format in ours)):
        format = format._replace(hadamard=_C.default_hadamard(columns) or None)
    if format.hadamard is not None and not hadamard:
        raise ValueError(f"hadamard is {hadamard}, but weight_format is {weight_format!r}")
    if format.hadamard is not None and columns % format.hadamard != 0:
        raise ValueError(f"hadamard is {format.hadamard}; expected a divisor of the {columns} columns")
    return format.spelling


def choose_settings(
    description: tuple[str, int, int, int],
    dtype: torch.dtype,
    device: torch.device,
    *,
    bias: bool = False,
    input_format: str | None = AUTO,
    accumulate: str = AUTO,
    backend: str | None = None,
) -> LinearSettings:
    """Resolves "auto" for a weight of this (format, group size, rows, columns) that runs on `device`.

    Raises:
        UnsupportedError: No kernel takes such a layer.
    """
    place, spelling = _place(device, dtype), parse(*description[:2]).spelling
    _, preferred, preferred_accumulate, _ = _default_layer(*place, spelling, backend)
    if accumulate == AUTO:
        accumulate = preferred_accumulate

    def refusal(format: str | None) -> UnsupportedError | None:
        try:
            for rows in _PROBED_ROWS:
                _C.check_linear(*place, rows, *description, bias, format, accumulate, backend)
        except UnsupportedError as error:
            return error
        return None

    automatic = False
    if input_format == AUTO:
        input_format = None if refusal(preferred) else preferred
        # A vendor's library may take only one of the two kinds of input.
        automatic = backend is None or (input_format == preferred and refusal(None) is None)
    if error := refusal(input_format):
        raise error
    return LinearSettings(input_format, accumulate, backend, spelling if automatic else None)
