"""`save`, and the checks that make sure that what is saved will load."""

import functools
import json
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from narrowbit import private
from narrowbit.checkpoint import configuration, files
from narrowbit.checkpoint.atomic import staged
from narrowbit.checkpoint.contents import prefix_of
from narrowbit.checkpoint.experts import source_in
from narrowbit.checkpoint.layouts import native
from narrowbit.checkpoint.modules import (
    is_optimized,
    modules_of,
    parts_of,
    remove_modules,
    require_whole,
    state_of,
)
from narrowbit.convert.offloading import offloaded_values
from narrowbit.convert.survey import is_conv1d
from narrowbit.layers.experts import STACKS
from narrowbit.layers.linear import QuantizedLinear

_ADVICE = (
    "Undo that change first: unload adapters, fusing them before if they should stay, and unfuse"
    " projections. Or save nn.Sequential(model) with narrowbit.save, and load it into the same"
)


def _float_shapes(model: nn.Module) -> dict[str, list[int]]:
    """The shapes of the model's state as it was before `optimize`, with each linear weight as [N, K]."""
    shapes = {name: list(each.shape) for name, each in state_of(model).items()}
    for name, module in modules_of(model).items():
        prefix = prefix_of(name)
        if isinstance(module, QuantizedLinear):
            for part in module._parameters.keys() - {"bias"}:
                shapes.pop(prefix + part, None)
            shapes[prefix + "weight"] = [module.out_features, module.in_features]
        elif source := source_in(module):
            for part in (*module._parameters, *(f"{stack}_weight" for stack in STACKS)):
                shapes.pop(prefix + part, None)
            shapes |= {
                prefix + part: list(each) for part, each in zip(source.names, source.shapes, strict=True)
            }
        elif is_conv1d(module):
            shapes[prefix + "weight"].reverse()
    return shapes


def _absent_modules(model: Any) -> list[str]:
    """The optional modules that a model lacks. Any other departure from its configuration raises."""
    if not (config := configuration.describe(model)):
        return []
    try:
        with torch.random.fork_rng(devices=[]):
            twin = configuration.empty_model(type(model), config)
    except TypeError:  # a class with more arguments: its caller builds it for loading too
        return []
    modules = modules_of(model)
    paths = {name: name.rpartition(".") for name in modules_of(twin) if name}
    absent = [
        name for name, (owner, _, part) in paths.items() if getattr(modules.get(owner), part, 0) is None
    ]
    remove_modules(twin, absent)
    own, built = _float_shapes(model), _float_shapes(twin)
    for name in (*own, *built):
        if own.get(name) != built.get(name):
            raise ValueError(
                f"the model is not what its configuration builds, so it could not be loaded: {name} is"
                f" {own.get(name, 'absent')} in the model, and would be {built.get(name, 'absent')}. "
                + _ADVICE
            )
    return absent


def require_loadable(model: nn.Module) -> list[str]:
    """Raises if the model, once saved, would not load. Gives the optional modules that it lacks."""
    require_whole(model, writing=False)
    with offloaded_values(model):
        state = state_of(model)
    for name, tensor in state.items():
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.is_meta or tensor.layout != torch.strided:
            raise ValueError(f"{name} is not a plain tensor with data; save before offloading or sharding")
    for name, module in modules_of(model).items():
        if private.casts_layerwise(module):
            raise ValueError(f"{name} runs only with its hook for layerwise casting; save before enabling it")
    return _absent_modules(model)


def encode_checked(model: nn.Module) -> native.Encoded:
    """The model in our layout. Raises if that would not load."""
    with offloaded_values(model):  # around the check too, so that they are fetched once
        return native.encode(model, require_loadable(model))


def _file_name(model: nn.Module, folder: Path) -> str:
    """The name that the model's library loads, unless the folder holds another tool's weights."""
    if configuration.is_transformers(model):
        name = files.TRANSFORMERS_NAME
    elif configuration.is_diffusers(model):
        name = files.DIFFUSERS_NAME
    else:
        return files.OWN_NAME
    rivals = files.weights_named(folder, name) or [
        *folder.glob("[!.]*.safetensors"),
        *folder.glob("*pytorch_model*.bin"),
    ]
    return name if all(files.is_ours(file) for file in rivals if file.suffix != ".json") else files.OWN_NAME


def _write(model: nn.Module, encoded: native.Encoded, folder: Path) -> None:
    name, manifest = _file_name(model, folder), encoded.manifest
    with staged(folder, functools.partial(files.superseded_by, folder, name)) as stage:
        safetensors.torch.save_file(encoded.tensors, stage / name, encoded.metadata)
        if name == files.OWN_NAME:
            return
        config = dict(manifest["config"])
        if name == files.TRANSFORMERS_NAME:
            config["dtype"] = manifest["dtype"]
            if private.has_own_code(model):
                from transformers.dynamic_module_utils import custom_object_save

                custom_object_save(model.config, stage, config)
                custom_object_save(model, stage, config)
        if is_optimized(model):
            config["quantization_config"] = encoded.quantization_config
        for file, content in (("config", config), ("generation_config", manifest["generation_config"])):
            if content:
                (stage / f"{file}.json").write_text(json.dumps(content, indent=2, sort_keys=True) + "\n")


def save(model: Any, folder: files.Location) -> None:
    """Writes a checkpoint that every back end can load. It appears whole or not at all.

    A transformers or diffusers model gets the folder that `save_pretrained` writes. Any other module gets
    narrowbit.safetensors, and so does a folder with another tool's weights, which stay as they are.

    Args:
        model: An `nn.Module`, or a diffusers pipeline, whose denoisers are then saved in subfolders.
        folder: Made if it is missing. An earlier checkpoint of narrowbit's in it is replaced.
    """
    path, parts = Path(folder).expanduser(), parts_of(model)
    for name, encoded in {name: encode_checked(part) for name, part in parts.items()}.items():
        _write(parts[name], encoded, path / name)
    if "" not in parts:  # version 1 kept a pipeline's denoisers in one file
        (path / files.OWN_NAME).unlink(missing_ok=True)
