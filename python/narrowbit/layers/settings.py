"""How a layer or an attention module runs, and the rules behind "auto"."""

from dataclasses import dataclass

import torch

from narrowbit import _C
from narrowbit.errors import UnsupportedError
from narrowbit.ops.formats import DEFAULT_GROUP_SIZE, parse
from narrowbit.ops.storage import FLOATS, geometry

AUTO = "auto"
FOUR_BITS = "4bit"
RECIPES = ("exact", "int8", "fp8", "mxfp8", AUTO)

_PROBED_ROWS = (1, 1024)


@dataclass(frozen=True)
class LinearSettings:
    """A layer's arguments to `narrowbit.linear`."""

    input_format: str | None = None
    accumulate: str = "precise"
    backend: str | None = None
    automatic: bool = False
    """Whether input_format was ours to choose, and so may be dropped where it does not pay."""
    weight_only_rows: int = 0
    """If automatic, an input of at most this many rows stays floats."""

    def input_format_for(self, input: torch.Tensor) -> str | None:
        """The format that this input is quantized to."""
        if not (self.automatic and input.is_cuda):
            return self.input_format
        if self.input_format == "int8_group" or input.numel() <= self.weight_only_rows * input.shape[-1]:
            return None
        return self.input_format


@dataclass(frozen=True)
class AttentionSettings:
    """An attention module's arguments to `narrowbit.attention`."""

    recipe: str
    backend: str | None = None
    strict: bool = False


def _like_input(dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    if device.type not in ("cpu", "cuda") or dtype not in FLOATS:
        raise UnsupportedError(f"no kernel takes {dtype} on {device.type}")
    return torch.empty(0, dtype=dtype, device=device)


def default_weight_format(device: torch.device) -> str:
    """The format that "auto" stands for. A device with no kernels gets the CPU's."""
    like_input = _like_input(torch.bfloat16, device if device.type == "cuda" else torch.device("cpu"))
    return _C.default_layer(like_input, None, None)[0]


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
    if hadamard not in (AUTO, True, False, None, 32, 64, 128, 256):
        raise ValueError(f"hadamard is {hadamard!r}; expected 'auto', True, False, None, 32, 64, 128 or 256")


def choose_weight_format(
    weight_format: str, group_size: int, hadamard: int | str | None, columns: int, device: torch.device
) -> str:
    """The spelling that `optimize`'s arguments stand for, in a layer of `columns` inputs on `device`."""
    check_weight_format(weight_format, group_size, hadamard)
    name = {AUTO: default_weight_format(device), FOUR_BITS: "int4_group"}.get(weight_format, weight_format)
    size = hadamard if type(hadamard) is int else None
    if size is not None and columns % size != 0:
        raise ValueError(f"hadamard is {size}; expected a divisor of the {columns} columns")
    return parse(name, group_size, size).spelling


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
    like_input = _like_input(dtype, device)
    _, preferred, preferred_accumulate, weight_only_rows = _C.default_layer(
        like_input, description[0], backend
    )
    if accumulate == AUTO:
        accumulate = preferred_accumulate

    def refusal(format: str | None) -> UnsupportedError | None:
        try:
            for rows in _PROBED_ROWS:
                _C.check_linear(like_input, rows, *description, bias, format, accumulate, backend)
        except UnsupportedError as error:
            return error
        return None

    settings = LinearSettings(input_format, accumulate, backend)
    if input_format == AUTO:
        input_format = None if refusal(preferred) else preferred
        settings = LinearSettings(input_format, accumulate, backend, refusal(None) is None, weight_only_rows)
    if error := refusal(input_format):
        raise error
    return settings
