"""Turns a checkpoint's tensors, in our layout or another tool's, into quantized weights."""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from narrowbit.checkpoint.files import Checkpoint
from narrowbit.checkpoint.saving import prefix_of
from narrowbit.models.settings import AUTO
from narrowbit.quantized import QuantizedTensor
from narrowbit.storage import geometry

_SCALES = ("weight_scale", "weight_scale_inv", "scale_weight")  # all multiply
_STATIC_SCALES = ("input_scale", "scale_input", "input_zero_point", "output_scale", "k_scale", "v_scale")
_MARKERS = ("comfy_quant", "scaled_fp8")
_REFUSED = {"g_idx": "reordered groups", "weight_g_idx": "reordered groups", "qzeros": "zero points"}
_METHODS = (None, "compressed-tensors", "fbgemm_fp8", "fp8", "quark")
# Values that the tensors' shapes alone might not tell from those that narrowbit has.
_ALLOWED: dict[str, tuple[object, ...]] = {
    "group_size": (None, -1, 32, 64, 128),
    "num_bits": (None, 4, 8),
    "block_structure": (None, [128, 128], "128x128"),
    "weight_block_size": (None, [128, 128]),
    "transform_config": (None, {}),
}


@dataclass
class StoredLayer:
    """A quantized weight, and how its layer runs."""

    weight: QuantizedTensor
    input_format: str | None = AUTO
    accumulate: str = AUTO
    dtype: torch.dtype | None = None


@dataclass
class Contents:
    """A checkpoint's layers by module name, and its other tensors."""

    layers: dict[str, StoredLayer]
    tensors: dict[str, Tensor]
    attention: dict[str, str] = field(default_factory=dict)


def dtype_named(name: object) -> torch.dtype:
    """The type that `save` wrote as `name`."""
    dtype = getattr(torch, str(name), None)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"the checkpoint names a type {name!r}, which PyTorch lacks")
    return dtype


def _take(tensors: dict[str, Tensor], name: str) -> Tensor:
    if name not in tensors:
        raise ValueError(f"the checkpoint lacks {name}")
    return tensors.pop(name)


def _checked(names: str, data: Tensor, scales: Tensor, *description: Any) -> QuantizedTensor:
    try:
        return QuantizedTensor(data, scales, *description)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{names} do not make a {description[0]} weight: {error}") from None


def _ours(checkpoint: Checkpoint, manifest: Mapping[str, Any]) -> Contents:
    tensors = dict(checkpoint.tensors)
    for alias, name in manifest["aliases"].items():
        tensors[alias] = tensors[name]
    layers = {}
    for name, entry in manifest["layers"].items():
        codes, scales = (prefix_of(name) + part for part in ("codes", "scales"))
        description = entry["format"], entry["shape"], entry["group_size"]
        weight = _checked(
            f"{codes} and {scales}", _take(tensors, codes), _take(tensors, scales), *description
        )
        layers[name] = StoredLayer(
            weight, entry["input_format"], entry["accumulate"], dtype_named(entry["dtype"])
        )
    return Contents(layers, tensors, dict(manifest["attention"]))


def _entries(config: object) -> Iterator[tuple[str, Any]]:
    """Every key and value, at any depth, but for those that describe inputs and outputs."""
    if isinstance(config, dict):
        for key, value in config.items():
            yield key, value
            if not key.startswith(("input_", "output_", "kv_cache")):
                yield from _entries(value)


def _input_format(config: Mapping[str, Any]) -> str | None:
    """Checks a `quantization_config`, and tells a weight-only one."""
    if (method := config.get("quant_method")) not in _METHODS:
        raise ValueError(f"quantization_config has quant_method {method!r}; expected one of {_METHODS[1:]}")
    entries = list(_entries(config))
    for key, value in entries:
        if value not in _ALLOWED.get(key, (value,)):
            raise ValueError(f"quantization_config has {key} {value!r}; expected one of {_ALLOWED[key]}")
    quantizes_inputs = any(value for key, value in entries if key in ("input_activations", "input_tensors"))
    return AUTO if quantizes_inputs or method not in ("compressed-tensors", "quark") else None


def _from_words(name: str, words: Tensor, columns: int) -> tuple[Tensor, str]:
    """compressed-tensors' int32 words, whose codes are offset by 8 or 128, the first in the lowest bits."""
    data = words.contiguous().view(torch.uint8)
    if words.shape[1] == (columns + 3) // 4:
        return (data[:, :columns] ^ 0x80).view(torch.int8), "int8"
    if words.shape[1] != (columns + 7) // 8:
        raise ValueError(f"{name} has shape {list(words.shape)}; expected 4 or 8 bits for {columns} columns")
    data = data[:, : (columns + 1) // 2]
    if columns % 2:
        data = data.clone()
        data[:, -1] = data[:, -1] & 0x0F | 0x80  # the spare nibble holds the code for zero
    return data, "int4"


def _codes(tensors: dict[str, Tensor], prefix: str) -> tuple[str, Tensor, str, int]:
    """A layer's stored weight: its name, its codes, their kind and the number of columns."""
    name = prefix + ("weight_packed" if prefix + "weight_packed" in tensors else "weight")
    data = _take(tensors, name)
    if data.ndim != 2:
        raise ValueError(f"{name} has shape {list(data.shape)}; expected a matrix")
    if data.dtype == torch.int32 and name.endswith("packed"):
        columns = int(_take(tensors, prefix + "weight_shape").flatten()[-1])
        return name, *_from_words(name, data, columns), columns
    tensors.pop(prefix + "weight_shape", None)
    kinds = {torch.float8_e4m3fn: "fp8", torch.int8: "int8", torch.uint8: "mxfp4"}
    if data.dtype not in kinds:
        raise ValueError(f"{name} has a scale but is {data.dtype}; expected e4m3, int8 or packed 4-bit codes")
    return name, data, kinds[data.dtype], data.shape[1] * (2 if data.dtype == torch.uint8 else 1)


def _format_and_scales(kind: str, scales: Tensor, shape: tuple[int, int]) -> tuple[str, Tensor]:
    if scales.dtype == torch.uint8 or kind == "mxfp4":
        exponents = scales.view(torch.uint8) if scales.dtype == torch.float8_e8m0fnu else scales
        return "mxfp4" if kind == "mxfp4" else "mxfp8", exponents
    scales = scales.float() if scales.is_floating_point() else scales
    if scales.numel() == 1:
        return (
            ("fp8_tensor", scales.reshape(1, 1))
            if kind == "fp8"
            else (f"{kind}_row", scales.reshape(1, 1).expand(shape[0], 1))
        )
    # A fused projection's scale per part fails as a row's: its parts need not be equal, as with GQA.
    if scales.ndim == 1 or scales.shape == (shape[0], 1):
        return f"{kind}_row", scales.reshape(-1, 1)
    blocks = kind == "fp8" and scales.shape == geometry("fp8_block", 128).scales_shape(shape)
    return "fp8_block" if blocks else f"{kind}_group", scales


def _their_weight(tensors: dict[str, Tensor], scales_name: str, prefix: str) -> QuantizedTensor:
    zeros = tensors.pop(prefix + "weight_zero_point", None)
    # Packed in int32, zero points are offset as codes are.
    if zeros is not None and (zeros.dtype == torch.int32 or zeros.float().any()):
        raise ValueError(f"{prefix}weight_zero_point: narrowbit's formats have no zero points")
    name, data, kind, columns = _codes(tensors, prefix)
    shape = data.shape[0], columns
    format, scales = _format_and_scales(kind, tensors.pop(scales_name), shape)
    return _checked(f"{name} and {scales_name}", data, scales, format, shape)


def _theirs(checkpoint: Checkpoint) -> Contents:
    tensors = dict(checkpoint.tensors)
    ends = {name: name.rpartition(".")[2] for name in tensors}
    for name, end in ends.items():
        if end in _REFUSED:
            raise ValueError(f"{name}: narrowbit's formats have no {_REFUSED[end]}")
    config = checkpoint.config.get("quantization_config") or {}
    input_format = _input_format(config)

    layers = {}
    for name, end in ends.items():
        if end in _SCALES:
            weight = _their_weight(tensors, name, name.removesuffix(end))
            layers[name.rpartition(".")[0]] = StoredLayer(weight, input_format)
        elif end in (*_STATIC_SCALES, *_MARKERS):
            del tensors[name]
    for name, tensor in tensors.items():
        if tensor.is_floating_point() and tensor.dtype.itemsize == 1:
            raise ValueError(f"{name} is {tensor.dtype}, but the checkpoint has no scale for it")

    unused = [name for name, end in ends.items() if end in _STATIC_SCALES][:1]
    unused += ["activation_scale_ub"] if config.get("activation_scale_ub") else []
    if unused:
        warnings.warn(
            f"narrowbit measures activations' scales on each call, and does not use {unused[0]}", stacklevel=4
        )
    return Contents(layers, tensors)


def decode(checkpoint: Checkpoint) -> Contents:
    """Sorts a checkpoint's tensors into layers and the rest. No code or scale changes its value."""
    try:
        return _theirs(checkpoint) if checkpoint.manifest is None else _ours(checkpoint, checkpoint.manifest)
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{checkpoint.path} has a damaged description: {error!r}") from None
