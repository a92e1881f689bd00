"""diffusers' ways to fuse LoRAs and projections, fitted to quantized layers."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from narrowbit.convert.offloading import offloading_of, weights_at_hand
from narrowbit.layers.linear import QuantizedLinear, pack_as
from narrowbit.ops.quantized import QuantizedTensor
from narrowbit.ops.storage import geometry

_FUSE_QKV = "fuse_qkv_projections"
_METHODS = ("fuse_lora", "unfuse_lora", _FUSE_QKV)
# The layers that diffusers makes, and those whose rows it copies into each.
_FUSED = {
    "to_qkv": ("to_q", "to_k", "to_v"),
    "to_kv": ("to_k", "to_v"),
    "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj"),
    "to_added_kv": ("add_k_proj", "add_v_proj"),
}


def fusing_methods(module: nn.Module) -> dict[str, Callable[..., Any]]:
    """What must stand for a diffusers model's methods once it is optimized."""
    if not hasattr(type(module), "enable_group_offload"):
        return {}
    return {name: functools.partial(_fuse, module, name) for name in _METHODS if hasattr(type(module), name)}


def _fuse(model: nn.Module, method: str, /, *args: Any, **kwargs: Any) -> Any:
    kinds = {how.kind for how in offloading_of(model).values()}
    if "disk" in kinds or ("sequential" in kinds and method == _FUSE_QKV):
        raise RuntimeError(f"{method} cannot change weights that are offloaded so: call it before offloading")
    with weights_at_hand(model):
        before = set(model.modules())
        result = getattr(type(model), method)(model, *args, **kwargs)
        for module in before:
            for name, sources in _FUSED.items():
                if (fused := module._modules.get(name)) is not None and fused not in before:
                    _quantize_as([getattr(module, source) for source in sources], fused)
    return result


def _quantize_as(sources: list[Any], fused: Any) -> None:
    """Gives `fused` the rows of the sources' codes, if they can be joined. Else it keeps its floats."""
    layers = [getattr(source, "base_layer", source) for source in sources]
    first = layers[0]
    if any(type(layer) is not QuantizedLinear for layer in layers):
        return
    if len({(layer.spelling, layer.settings) for layer in layers}) > 1:
        return
    block_rows = geometry(first.spelling).block_rows
    if block_rows == 0 or any(layer.out_features % block_rows for layer in layers):
        return
    weights = [layer.quantized.unpack().parts for layer in layers]
    for each in weights:
        if "tensor_scale" in each:
            each["tensor_scale"] = each["tensor_scale"].expand(len(each["data"]), 1)
    parts = {name: torch.cat([weight[name] for weight in weights]) for name in weights[0]}
    weight = QuantizedTensor.from_parts(parts, first.spelling, fused.weight.shape)
    joined = QuantizedLinear(
        pack_as(weight, first.layout), fused.bias, dtype=first.weight_dtype, settings=first.settings
    )
    if any(layer.correction_up is not None for layer in layers):
        ups, downs = zip(*(layer.correction() for layer in layers), strict=True)
        joined._set_correction((torch.block_diag(*ups), torch.cat(downs)))  # type: ignore[no-untyped-call]
    joined.install_in(fused)
