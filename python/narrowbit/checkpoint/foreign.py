"""Reads other tools' layouts. No code or scale changes its value."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from narrowbit.checkpoint import comfyui
from narrowbit.checkpoint.contents import Contents, StoredLayer, checked_weight, take, take_input_scale
from narrowbit.checkpoint.files import Checkpoint
from narrowbit.layers.settings import AUTO
from narrowbit.ops.quantized import QuantizedTensor
from narrowbit.ops.storage import geometry

_SCALES = ("weight_scale", "weight_scale_inv", "scale_weight")  # all multiply
_INPUT_SCALES = ("input_scale", "activation_scale")
# These describe a quantized KV cache or attention. Ours stay in the model's type.
_CACHE_SCALES = ("output_scale", "q_scale", "k_scale", "v_scale", "kv_scale", "prob_output_scale")
_REFUSED = {
    "g_idx": "narrowbit's formats have no reordered groups",
    "weight_g_idx": "narrowbit's formats have no reordered groups",
    "qzeros": "narrowbit's formats have no zero points",
    "pre_quant_scale": "narrowbit's layers do not rescale their inputs' channels",
    "codes": "this is an optimized model's state dict, as save_pretrained writes it. Use narrowbit.save,"
    " or load_state_dict on a model that was optimized in the same way",
}
_METHODS = (None, "compressed-tensors", "fbgemm_fp8", "fp8", "quark")
# Values that the tensors' shapes alone might not tell from those that narrowbit has.
_ALLOWED: dict[str, tuple[object, ...]] = {
    "group_size": (None, -1, 32, 64, 128),
    "num_bits": (None, 4, 8),
    "block_structure": (None, [128, 128], "128x128"),
    "weight_block_size": (None, [128, 128]),
    "transform_config": (None, {}),
}
_QUARK_TYPES = ("fp8_e4m3", "fp4", "int8")
_QUARK_AXES = {"per_tensor": (None, 0, 1, -1), "per_channel": (0, -2), "per_group": (1, -1)}


def _entries(config: object) -> Iterator[tuple[str, Any]]:
    """Every key and value, at any depth, but for those that describe inputs and outputs."""
    if isinstance(config, dict):
        for key, value in config.items():
            yield key, value
            if not key.startswith(("input_", "output_", "kv_cache")):
                yield from _entries(value)


def _check_quark_weight(scheme: Any) -> None:
    """Quark keeps several types in bytes, and may scale along either axis."""
    kind = scheme.get("dtype") if isinstance(scheme, dict) else "two-stage"
    if kind not in _QUARK_TYPES:
        raise ValueError(f"quantization_config has {kind} weights; expected one of {_QUARK_TYPES}")
    grain, axis = scheme.get("qscheme"), scheme.get("ch_axis")
    if axis not in _QUARK_AXES.get(grain, (axis,)) or (kind, grain) == ("int8", "per_group"):
        raise ValueError(f"quantization_config has {kind} {grain} on ch_axis {axis}, which narrowbit lacks")


def _input_format(config: Mapping[str, Any]) -> str | None:
    """Checks a `quantization_config`, and tells a weight-only one."""
    if (method := config.get("quant_method")) not in _METHODS:
        raise ValueError(f"quantization_config has quant_method {method!r}; expected one of {_METHODS[1:]}")
    entries = list(_entries(config))
    for key, value in entries:
        if value not in _ALLOWED.get(key, (value,)):
            raise ValueError(f"quantization_config has {key} {value!r}; expected one of {_ALLOWED[key]}")
        if method == "quark" and key == "weight" and value:
            _check_quark_weight(value)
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
    data = take(tensors, name)
    if data.ndim != 2:
        raise ValueError(f"{name} has shape {list(data.shape)}; expected a matrix")
    if data.dtype == torch.int32 and name.endswith("packed"):
        shape = take(tensors, prefix + "weight_shape")
        if shape.shape != (2,) or shape.is_floating_point():
            raise ValueError(f"{prefix}weight_shape is {shape.dtype} {list(shape.shape)}; expected two sizes")
        columns = int(shape[1])
        return name, *_from_words(name, data, columns), columns
    tensors.pop(prefix + "weight_shape", None)
    data = data.view(torch.uint8) if data.dtype == torch.float4_e2m1fn_x2 else data
    kinds = {torch.float8_e4m3fn: "fp8", torch.int8: "int8", torch.uint8: "mxfp4"}
    if data.dtype not in kinds:
        raise ValueError(f"{name} has a scale but is {data.dtype}; expected e4m3, int8 or packed 4-bit codes")
    return name, data, kinds[data.dtype], data.shape[1] * (2 if data.dtype == torch.uint8 else 1)


def _format_and_scales(kind: str, scales: Tensor, shape: tuple[int, int]) -> tuple[str, Tensor]:
    scales = scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales
    exponents = scales.dtype == torch.float8_e8m0fnu
    per_32 = scales.shape == geometry("mxfp8", 128).scales_shape(shape)
    if kind == "mxfp4" or (kind == "fp8" and exponents and per_32):
        return kind if kind == "mxfp4" else "mxfp8", scales.view(torch.uint8) if exponents else scales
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


def _weight(tensors: dict[str, Tensor], scales_name: str, prefix: str) -> QuantizedTensor:
    zeros = tensors.pop(prefix + "weight_zero_point", None)
    # Packed in int32, zero points are offset as codes are.
    if zeros is not None and (zeros.dtype == torch.int32 or zeros.float().any()):
        raise ValueError(f"{prefix}weight_zero_point: narrowbit's formats have no zero points")
    name, data, kind, columns = _codes(tensors, prefix)
    shape = data.shape[0], columns
    format, scales = _format_and_scales(kind, tensors.pop(scales_name), shape)
    return checked_weight(f"{name} and {scales_name}", data, scales, format, shape)


def _with_input_scales(layer: StoredLayer, tensors: dict[str, Tensor], prefix: str) -> StoredLayer:
    """Takes the layer's static scale, whose inputs then have the kind of code that its weight has."""
    zeros = tensors.pop(prefix + "input_zero_point", None)
    if zeros is not None and zeros.float().any():
        raise ValueError(f"{prefix}input_zero_point: narrowbit's formats have no zero points")
    scales = [take_input_scale(tensors, prefix + end) for end in _INPUT_SCALES]
    if layer.input_format is None:
        return layer
    layer.input_scale = next((scale for scale in scales if scale is not None), None)
    if layer.input_scale is not None:
        layer.input_format = "int8_row" if layer.weight.format.startswith("int") else "fp8_tensor"
        layer.amax_limit = None
    elif layer.amax_limit is not None:
        layer.input_format = "fp8_row"
    return layer


def decode(checkpoint: Checkpoint) -> Contents:
    """Sorts the tensors into layers and the rest."""
    tensors = dict(checkpoint.tensors)
    config = checkpoint.config.get("quantization_config") or {}
    input_format = _input_format(config)
    weight_only = comfyui.normalize(tensors, checkpoint.metadata)
    ends = {name: name.rpartition(".")[2] for name in tensors}
    for name, end in ends.items():
        if end in _REFUSED:
            raise ValueError(f"{name}: {_REFUSED[end]}")

    layers = {}
    for name, end in ends.items():
        if end in _SCALES:
            module, prefix = name.rpartition(".")[0], name.removesuffix(end)
            layer = StoredLayer(
                _weight(tensors, name, prefix),
                None if module in weight_only else input_format,
                amax_limit=config.get("activation_scale_ub"),
            )
            layers[module] = _with_input_scales(layer, tensors, prefix)
    if unused := [name for name, end in ends.items() if end in _CACHE_SCALES]:
        warnings.warn(
            f"the KV cache is not quantized, so {unused[0]} and its like are not used", stacklevel=4
        )
    for name in unused:
        del tensors[name]
    for name, tensor in tensors.items():
        if tensor.is_floating_point() and tensor.dtype.itemsize == 1:
            raise ValueError(f"{name} is {tensor.dtype}, but the checkpoint has no scale for it")
    return Contents(layers, tensors)
