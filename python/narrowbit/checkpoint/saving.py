"""`save`: one safetensors file, whose metadata says how the model runs."""

import json
import os
import uuid
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from narrowbit.checkpoint.contents import prefix_of
from narrowbit.checkpoint.files import FILE_NAME, MANIFEST_KEY, VERSION, Location
from narrowbit.convert.survey import roots_of
from narrowbit.layers.linear import QuantizedLinear
from narrowbit.layers.settings import AUTO
from narrowbit.layers.static_linear import StaticLinear
from narrowbit.ops.quantized import QuantizedTensor


def as_module(model: Any) -> nn.Module:
    """A module as it is, or a pipeline's denoisers under their names."""
    return model if isinstance(model, nn.Module) else nn.ModuleDict(roots_of(model)[0])


def require_whole(model: nn.Module, action: str) -> None:
    """Refuses a model that `parallel.shard` or transformers has split across ranks."""
    for module in model.modules():
        if "narrowbit_shares" in vars(module) or vars(module).get("_device_mesh") is not None:
            raise ValueError(f"model holds only this rank's share; {action} before sharding")


def _dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def _describe_layer(layer: QuantizedLinear) -> dict[str, Any]:
    settings = layer.settings
    return {
        "format": layer.format,
        "group_size": layer.group_size,
        "shape": [layer.out_features, layer.in_features],
        "dtype": _dtype_name(layer.weight_dtype),
        "input_format": AUTO if settings.automatic else settings.input_format,
        "accumulate": settings.accumulate,
        "amax_limit": layer.amax_limit if isinstance(layer, StaticLinear) else None,
    }


def _describe_model(model: Any) -> dict[str, Any]:
    """What `from_pretrained` builds a transformers or diffusers model from."""
    if hasattr(model, "to_json_string"):
        return {"config": json.loads(model.to_json_string())}
    if not hasattr(getattr(model, "config", None), "to_json_string"):
        return {}
    config = json.loads(model.config.to_json_string(use_diff=False)) | {
        "architectures": [type(model).__name__]
    }
    generation = getattr(model, "generation_config", None)
    return {"config": config, "generation_config": generation and json.loads(generation.to_json_string())}


def _plain_state(module: nn.Module, layers: dict[str, QuantizedLinear]) -> dict[str, Tensor]:
    state: dict[str, Tensor] = module.state_dict()
    for name, tensor in state.items():
        if not isinstance(tensor, Tensor) or tensor.is_meta:
            raise ValueError(f"{name} is not a tensor with data; save before offloading")
    unpacked: dict[int, QuantizedTensor] = {}
    for name, layer in layers.items():
        if id(layer.codes) not in unpacked:
            unpacked[id(layer.codes)] = layer.quantized.unpack()
        weight, prefix = unpacked[id(layer.codes)], prefix_of(name)
        del state[prefix + "weight"]
        state[prefix + "codes"], state[prefix + "scales"] = weight.data, weight.scales
        if (name := prefix + "input_scale") in state:
            state[name] = state[name].view(torch.float32)
    return state


def _without_aliases(state: dict[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Each tensor once, in memory of its own as safetensors requires, and the names of the repeats."""
    first_names: dict[tuple[object, ...], str] = {}
    storages = set()
    tensors, aliases = {}, {}
    for name, tensor in state.items():
        identity = tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
        if (first := first_names.setdefault(identity, name)) != name:
            aliases[name] = first
            continue
        storage = tensor.device, tensor.untyped_storage().data_ptr()
        tensors[name] = (tensor.clone() if storage in storages else tensor).contiguous()
        storages.add(storage)
    return tensors, aliases


def save(model: Any, folder: Location) -> None:
    """Writes `folder`/narrowbit.safetensors, which every back end can load. It appears whole or not at all.

    Args:
        model: An `nn.Module`, or a diffusers pipeline, whose denoisers are then saved.
        folder: Made if it is missing. Its other files are left alone.
    """
    module = as_module(model)
    modules = dict(module.named_modules(remove_duplicate=False))
    require_whole(module, "save")
    layers = {name: each for name, each in modules.items() if isinstance(each, QuantizedLinear)}
    state = _plain_state(module, layers)
    tensors, aliases = _without_aliases(state)
    attention = {name: vars(each).get("narrowbit_attention") for name, each in modules.items()}
    manifest = {
        "version": VERSION,
        "layers": {name: _describe_layer(layer) for name, layer in layers.items()},
        "attention": {name: each.recipe for name, each in attention.items() if each is not None},
        "aliases": aliases,
        # A model computes these buffers itself, but may have been cast since.
        "buffer_dtypes": {
            name: _dtype_name(each.dtype) for name, each in module.named_buffers() if name not in state
        },
        **_describe_model(module),
    }

    target = Path(folder).expanduser() / FILE_NAME
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        partial.touch()
        mode = partial.stat().st_mode  # what the umask allows: safetensors makes its files private
        safetensors.torch.save_file(tensors, partial, {"format": "pt", MANIFEST_KEY: json.dumps(manifest)})
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.chmod(mode)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
