"""Our own layout: a model's tensors, and a manifest that says how it runs. docs/checkpoints.md has both."""

import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from narrowbit.checkpoint import configuration
from narrowbit.checkpoint.contents import (
    Contents,
    StoredExperts,
    StoredLayer,
    checked_weight,
    commonest_dtype,
    prefix_of,
    take,
    take_input_scale,
)
from narrowbit.checkpoint.experts import source_in
from narrowbit.checkpoint.files import MANIFEST_KEY, VERSION
from narrowbit.checkpoint.modules import modules_of, plain_name, recipe_of, state_of
from narrowbit.errors import require_choice
from narrowbit.generate.attach import kv_cache_of
from narrowbit.layers.experts import STACKS, QuantizedExperts
from narrowbit.layers.linear import CORRECTION, QuantizedLinear
from narrowbit.layers.mapped_linear import INPUT_MAP
from narrowbit.layers.settings import AUTO
from narrowbit.layers.static_linear import StaticLinear
from narrowbit.ops.formats import parse
from narrowbit.ops.quantized import QuantizedTensor

# It stands where the float weight would. A loader without narrowbit stops at its shape, where it would
# fill a missing weight with random numbers.
_NOTICE = b"import narrowbit to load this layer"
_STORED_AS = {"data": "codes"}
_SAMPLE = 64


@dataclass
class Encoded:
    """What the files hold."""

    tensors: dict[str, Tensor]
    manifest: dict[str, Any]

    @property
    def metadata(self) -> dict[str, str]:
        """For each safetensors file's header."""
        return {"format": "pt", MANIFEST_KEY: json.dumps(self.manifest)}

    @property
    def quantization_config(self) -> dict[str, Any]:
        """For config.json."""
        return {"quant_method": MANIFEST_KEY, "version": VERSION, "dtype": self.manifest["dtype"]}


def dtype_named(name: object) -> torch.dtype:
    """The type that is stored as `name`."""
    dtype = getattr(torch, str(name), None)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"the checkpoint names a type {name!r}, which PyTorch lacks")
    return dtype


def _dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def _notice() -> Tensor:
    return torch.tensor(list(_NOTICE), dtype=torch.uint8, device="cpu")


def _encode_weight(state: dict[str, Tensor], prefix: str, weight: QuantizedTensor) -> dict[str, Any]:
    state.update({prefix + _STORED_AS.get(part, part): each for part, each in weight.parts.items()})
    return {"format": weight.spelling, "parts": list(weight.parts), "shape": list(weight.shape)}


def _encode_experts(state: dict[str, Tensor], prefix: str, layer: QuantizedExperts) -> dict[str, Any]:
    source = source_in(layer)
    assert source is not None
    entry: dict[str, Any] = {"input_format": layer.settings.input_format, "notices": list(source.names)}
    for (name, stack), replaced in zip(layer.quantized().items(), source.names, strict=True):
        entry[name] = _encode_weight(state, f"{prefix}{name}_", stack.unpack())
        del state[f"{prefix}{name}_weight"]
        if f"{prefix}{name}_bias" in state:
            entry["notices"].append(f"{replaced}_bias")
    state.update({prefix + name: _notice() for name in entry["notices"]})
    return entry


def _describe_layer(layer: QuantizedLinear) -> dict[str, Any]:
    settings = layer.settings
    return {
        "dtype": _dtype_name(layer.weight_dtype),
        "input_format": AUTO if settings.automatic else settings.input_format,
        "accumulate": settings.accumulate,
        "amax_limit": layer.amax_limit if isinstance(layer, StaticLinear) else None,
        "input_map": [part for part in INPUT_MAP if layer._parameters.get(part) is not None],
    }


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
        tensors[name] = (tensor.clone() if storage in storages else tensor).detach().contiguous()
        storages.add(storage)
    return tensors, aliases


def _stamp(tensors: Mapping[str, Tensor]) -> int:
    """Tells the shards of two saves apart, by a sample of each tensor."""
    samples = (each.view(-1)[:: each.numel() // _SAMPLE + 1] for each in tensors.values() if each.numel())
    copies = (each.clone(memory_format=torch.contiguous_format).cpu() for each in samples)
    return zlib.crc32(b"".join(each.view(torch.uint8).numpy().tobytes() for each in copies))


def encode(model: Any, absent: list[str]) -> Encoded:
    """A model in the newest version. `absent` names the modules that it was built without."""
    modules, state = modules_of(model), state_of(model)
    buffers = {plain_name(name): each for name, each in model.named_buffers(remove_duplicate=False)}
    layers, experts, unpacked = {}, {}, dict[int, QuantizedTensor]()
    for name, layer in modules.items():
        if isinstance(layer, QuantizedExperts):
            experts[name] = _encode_experts(state, prefix_of(name), layer)
        if not isinstance(layer, QuantizedLinear):
            continue
        if id(layer.codes) not in unpacked:
            unpacked[id(layer.codes)] = layer.quantized.unpack()
        weight, prefix = unpacked[id(layer.codes)], prefix_of(name)
        layers[name] = _encode_weight(state, prefix, weight) | _describe_layer(layer)
        state[prefix + "weight"] = _notice()
        if (scale := prefix + "input_scale") in state:
            state[scale] = state[scale].detach().view(torch.float32)
    tensors, aliases = _without_aliases(state)
    config = configuration.describe(model)
    generation = getattr(model, "generation_config", None) if config else None
    manifest = {
        "version": VERSION,
        "stamp": _stamp(tensors),
        "dtype": _dtype_name(model.dtype) if config else None,
        "layers": layers,
        "experts": experts,
        "attention": {name: recipe for name, each in modules.items() if (recipe := recipe_of(each))},
        "kv_cache": kv_cache_of(model),
        "aliases": aliases,
        "absent": absent,
        # A model computes these buffers itself, but may have been cast since.
        "buffer_dtypes": {
            name: _dtype_name(each.dtype) for name, each in buffers.items() if name not in state
        },
        "config": config,
        "generation_config": generation and json.loads(generation.to_json_string()),
    }
    return Encoded(tensors, manifest)


def _from_version_1(entry: Mapping[str, Any]) -> dict[str, Any]:
    return {
        **entry,
        "format": parse(entry["format"], entry["group_size"]).spelling,
        "parts": ["data", "scales"],
        # It wrote what "auto" stood for on CUDA, and those narrow sums can lose much of a result.
        "accumulate": AUTO if entry["accumulate"] == "fast" else entry["accumulate"],
    }


def _decode_weight(tensors: dict[str, Tensor], prefix: str, entry: Mapping[str, Any]) -> QuantizedTensor:
    names = {part: prefix + _STORED_AS.get(part, part) for part in entry["parts"]}
    parts = {part: take(tensors, name) for part, name in names.items()}
    return checked_weight(" and ".join(names.values()), parts, entry["format"], entry["shape"])


def _decode_experts(tensors: dict[str, Tensor], prefix: str, entry: Mapping[str, Any]) -> StoredExperts:
    gate_up, down = (
        StoredLayer(_decode_weight(tensors, f"{prefix}{name}_", entry[name]), entry["input_format"])
        for name in STACKS
    )
    for name in entry["notices"]:
        tensors.pop(prefix + name, None)
    first, second = (tensors.pop(f"{prefix}{name}_bias", None) for name in STACKS)
    return StoredExperts((gate_up, down), (first, second))


def is_notice(tensor: Tensor) -> bool:
    """Whether a stored tensor only stands where a float weight would."""
    return tensor.dtype == torch.uint8 and tensor.shape == (len(_NOTICE),) and tensor.equal(_notice())


def _decode_layer(tensors: dict[str, Tensor], prefix: str, entry: Mapping[str, Any]) -> StoredLayer:
    layer = StoredLayer(
        _decode_weight(tensors, prefix, entry),
        entry["input_format"],
        str(entry["accumulate"]),
        dtype_named(entry["dtype"]),
        take_input_scale(tensors, prefix + "input_scale"),
        entry.get("amax_limit"),
    )
    if any(prefix + part in tensors for part in CORRECTION):
        up, down = (take(tensors, prefix + part) for part in CORRECTION)
        layer.correction = up, down
    layer.input_map = {part: take(tensors, prefix + part) for part in entry.get("input_map", ())}
    tensors.pop(prefix + "weight", None)
    return layer


def decode(stored: Mapping[str, Tensor], manifest: Mapping[str, Any]) -> Contents:
    """Sorts the tensors of any version into layers and the rest."""
    tensors = dict(stored)
    for alias, name in manifest["aliases"].items():
        tensors[alias] = tensors[name] = take(tensors, name)
    layers = {
        name: _decode_layer(
            tensors, prefix_of(name), _from_version_1(entry) if manifest["version"] == 1 else entry
        )
        for name, entry in manifest["layers"].items()
    }
    experts = {
        name: _decode_experts(tensors, prefix_of(name), entry)
        for name, entry in manifest.get("experts", {}).items()
    }
    buffer_dtypes = {name: dtype_named(each) for name, each in manifest.get("buffer_dtypes", {}).items()}

    def plain(named: Mapping[str, Any]) -> dict[str, Any]:
        return {plain_name(name): each for name, each in named.items()}

    absent = [str(name) for name in manifest.get("absent", ())]
    require_choice("its kv_cache", kv_cache := manifest.get("kv_cache"), (None, "fp8"))
    return Contents(
        plain(layers), plain(tensors), plain(manifest["attention"]), plain(buffer_dtypes), absent,
        commonest_dtype(tensors), plain(experts), kv_cache=kv_cache,
    )  # fmt: skip
