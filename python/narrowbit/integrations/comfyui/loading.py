"""Loads a denoiser with ComfyUI's own loader, and then puts its layers on narrowbit."""

import json
import logging
from typing import Any

import comfy.ops
import comfy.sd
import comfy.utils
import torch
from comfy_kitchen import tensor as kitchen
from torch import Tensor, nn

from narrowbit.convert.roles import roles_in
from narrowbit.errors import UnsupportedError
from narrowbit.integrations.comfyui.layers import LAYOUT, Layout, Linear, settings_for
from narrowbit.layers.settings import choose_weight_format
from narrowbit.ops.formats import DEFAULT_GROUP_SIZE

_NOTE = ".comfy_quant"
_STAND_IN = b'{"format": "int8_tensorwise"}'
_EIGHT_BITS = ("float8_e4m3fn", "float8_e5m2", "int8_tensorwise", "mxfp8")


def _take_own_notes(state: dict[str, Tensor]) -> dict[str, str]:
    """The spellings of the layers that ComfyUI saved from ours. It loads their codes as its own INT8."""
    spellings = {}
    for name in [name for name in state if name.endswith(_NOTE)]:
        owner, _, spelling = str(json.loads(bytes(state[name].tolist())).get("format")).partition(":")
        if owner == LAYOUT:
            spellings[name.removesuffix(_NOTE).removeprefix("model.diffusion_model.")] = spelling
            state[name] = torch.tensor(list(_STAND_IN), dtype=torch.uint8, device="cpu")
    return spellings


def _is_wanted(layer: Any, kept: dict[nn.Module, str]) -> bool:
    """A quantized file has chosen its layers. In a float file, they are those that `optimize` takes."""
    if isinstance(getattr(layer, "weight", None), kitchen.QuantizedTensor):
        is_plain = type(layer).__name__ == "Linear" and getattr(layer, "pre_quant_scale", None) is None
        return is_plain and layer.quant_format in _EIGHT_BITS and not layer._full_precision_mm_config
    is_comfyuis = isinstance(layer, nn.Linear) and type(layer).__module__ == comfy.ops.__name__
    return is_comfyuis and layer not in kept and layer.weight is not None


def _converted(layer: Any, saved: str | None, dtype: torch.dtype, device: torch.device) -> Linear:
    weight, shape = layer.weight, tuple(layer.weight.shape)
    if saved is not None:
        codes, scales = weight.layout_cls.get_plain_tensors(weight)
        return Linear(codes, Layout.Params(scales, dtype, shape, saved), layer.bias)
    spelling = choose_weight_format("int8_row", DEFAULT_GROUP_SIZE, True, shape[1], device)
    settings_for(spelling, shape, dtype, device)
    floats = weight.to(device)
    floats = floats.dequantize() if isinstance(floats, kitchen.QuantizedTensor) else floats
    codes, params = Layout.quantize(floats.to(dtype), spelling=spelling)
    return Linear(codes.to(weight.device), params.to_device(weight.device), layer.bias)


def load(path: str, disable_dynamic: bool = False) -> Any:
    """ComfyUI's `ModelPatcher` for a diffusion model's file."""
    state, metadata = comfy.utils.load_torch_file(path, return_metadata=True)
    saved = _take_own_notes(state)
    patcher = comfy.sd.load_diffusion_model_state_dict(
        state, metadata=metadata, disable_dynamic=disable_dynamic
    )
    if patcher is None:
        raise ValueError(f"{path} holds no diffusion model that ComfyUI knows")
    denoiser, dtype = patcher.model.diffusion_model, patcher.model.get_dtype_inference()
    kept, count = roles_in(denoiser), 0
    for name in [name for name, layer in denoiser.named_modules() if _is_wanted(layer, kept)]:
        try:
            layer = _converted(
                denoiser.get_submodule(name), saved.pop(name, None), dtype, patcher.load_device
            )
        except UnsupportedError as error:
            logging.warning("narrowbit leaves %s: %s", name, error)
        else:
            denoiser.set_submodule(name, layer)
            count += 1
    if saved:
        raise ValueError(f"{path} holds {min(saved)} in narrowbit's format, but the model has no such layer")
    logging.info("narrowbit runs %d linear layers", count)
    patcher.size, patcher.cached_patcher_init = 0, (load, (path,))
    return patcher
