"""How a layer or an attention module runs, and the rules behind "auto"."""

from dataclasses import dataclass, replace

import torch

from narrowbit import _C
from narrowbit.errors import UnsupportedError

AUTO = "auto"
RECIPES = ("exact", "int8", "fp8", "mxfp8", AUTO)

# Up to here a GPU product is bound by reading the weight, and quantizing the input only adds a launch.
_WEIGHT_ONLY_ROWS = 16
_PROBED_ROWS = (1, 1024)
_FIRST_WITH_FP8 = (8, 9)
_CUDA_INPUTS = {
    "fp8_row": "fp8_row",
    "fp8_tensor": "fp8_row",
    "fp8_block": "fp8_group",
    "mxfp8": "mxfp8",
    "mxfp4": "fp8_row",
}


@dataclass(frozen=True)
class LinearSettings:
    """A layer's arguments to `narrowbit.linear`."""

    input_format: str | None = None
    accumulate: str = "precise"
    backend: str | None = None
    automatic: bool = False
    """Whether input_format was ours to choose, and so may be dropped where it does not pay."""

    def input_format_for(self, input: torch.Tensor) -> str | None:
        """The format that this input is quantized to."""
        if not (self.automatic and input.is_cuda):
            return self.input_format
        if self.input_format == "int8_group" or input.numel() <= _WEIGHT_ONLY_ROWS * input.shape[-1]:
            return None
        return self.input_format


@dataclass(frozen=True)
class AttentionSettings:
    """An attention module's arguments to `narrowbit.attention`."""

    recipe: str
    backend: str | None = None
    strict: bool = False


def default_weight_format(device: torch.device) -> str:
    """FP8 where the card has it."""
    return "fp8_row" if _has_fp8(device) else "int8_row"


def _has_fp8(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= _FIRST_WITH_FP8


def _default_input_format(
    format: str, dtype: torch.dtype, device: torch.device, backend: str | None
) -> str | None:
    if device.type == "cuda":
        return _CUDA_INPUTS.get(format) if _has_fp8(device) else None
    if backend == "vulkan" and dtype != torch.float32:
        return None
    return "int8_group" if format.startswith("int") or format == "mxfp4" else None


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
    if device.type not in ("cpu", "cuda") or dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise UnsupportedError(f"no kernel takes {dtype} on {device.type}")
    if accumulate == AUTO:
        accumulate = "fast" if device.type == "cuda" else "precise"
    like_input = torch.empty(0, dtype=dtype, device=device)

    def refusal(format: str | None) -> UnsupportedError | None:
        try:
            for rows in _PROBED_ROWS:
                _C.check_linear(like_input, rows, *description, bias, format, accumulate, backend)
        except UnsupportedError as error:
            return error
        return None

    settings = LinearSettings(input_format, accumulate, backend)
    if input_format == AUTO:
        preferred = _default_input_format(description[0], dtype, device, backend)
        input_format = None if refusal(preferred) else preferred
        settings = replace(settings, input_format=input_format, automatic=refusal(None) is None)
    if error := refusal(input_format):
        raise error
    return settings
