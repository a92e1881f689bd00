"""Reads other tools' layouts. No code or scale changes its value."""

import warnings

import torch
from torch import Tensor

from narrowbit.checkpoint import comfyui, schemes
from narrowbit.checkpoint.contents import Contents, StoredLayer, checked_weight, take, take_input_scale
from narrowbit.checkpoint.files import Checkpoint
from narrowbit.checkpoint.schemes import STORED, Scheme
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
    "codes": "the file has lost narrowbit's metadata, or is an optimized model's state dict, which"
    " load_state_dict takes on a model that was optimized in the same way",
}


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
    kinds = {torch.float8_e4m3fn: "fp8", torch.int8: "int8", torch.uint8: "fp4"}
    if data.dtype not in kinds:
        raise ValueError(f"{name} has a scale but is {data.dtype}; expected e4m3, int8 or packed 4-bit codes")
    return name, data, kinds[data.dtype], data.shape[1] * (2 if data.dtype == torch.uint8 else 1)


def _format_and_scales(kind: str, scales: Tensor, shape: tuple[int, int]) -> tuple[str, Tensor]:
    scales = scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales
    exponents = scales.dtype == torch.float8_e8m0fnu
    per_32 = scales.shape == geometry("mxfp8", 128).scales_shape(shape)
    if kind == "fp4" or (kind == "fp8" and exponents and per_32):
        return f"mx{kind}", scales.view(torch.uint8) if exponents else scales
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


def _weight(tensors: dict[str, Tensor], scales_name: str, prefix: str, scheme: Scheme) -> QuantizedTensor:
    zeros = tensors.pop(prefix + "weight_zero_point", None)
    # Packed in int32, zero points are offset as codes are.
    if zeros is not None and (zeros.dtype == torch.int32 or zeros.float().any()):
        raise ValueError(f"{prefix}weight_zero_point: narrowbit's formats have no zero points")
    name, data, kind, columns = _codes(tensors, prefix)
    if scheme.kind not in (None, kind):
        raise ValueError(f"{name} holds {kind} codes, but quantization_config says {scheme.kind}")
    shape = data.shape[0], columns
    format, scales = _format_and_scales(kind, tensors.pop(scales_name), shape)
    if format in ("int8_group", "int4_group") and scheme.group_size:
        format += f":{scheme.group_size}"
    return checked_weight(f"{name} and {scales_name}", {"data": data, "scales": scales}, format, shape)


def _layer(weight: QuantizedTensor, tensors: dict[str, Tensor], prefix: str, scheme: Scheme) -> StoredLayer:
    """Takes the layer's static input scale, if its scheme has a use for one."""
    zeros = tensors.pop(prefix + "input_zero_point", None)
    scales = [take_input_scale(tensors, prefix + end) for end in _INPUT_SCALES]
    scale, format = next((each for each in scales if each is not None), None), scheme.inputs
    if format == STORED:
        format = AUTO if scale is None else "int8_row" if weight.format.startswith("int") else "fp8_tensor"
    if format == AUTO and scheme.amax_limit is not None:
        return StoredLayer(weight, "fp8_row", amax_limit=scheme.amax_limit)
    if format in (None, AUTO):
        return StoredLayer(weight, format)
    if scale is None:
        raise ValueError(f"the checkpoint lacks {prefix}input_scale, but quantization_config says static")
    if zeros is not None and zeros.float().any():
        raise ValueError(f"{prefix}input_zero_point: narrowbit's inputs have no zero points")
    return StoredLayer(weight, format, input_scale=scale)


def decode(checkpoint: Checkpoint) -> Contents:
    """Sorts the tensors into layers and the rest."""
    tensors = dict(checkpoint.tensors)
    checkpoint.layout = "another tool's"
    configured = schemes.read(checkpoint)
    noted = comfyui.normalize(tensors, checkpoint.metadata)
    if noted or configured.method:
        checkpoint.layout = f"the {'ComfyUI' if noted else configured.method}"
    ends = {name: name.rpartition(".")[2] for name in tensors}
    for name, end in ends.items():
        if end in _REFUSED:
            raise ValueError(f"{name}: {_REFUSED[end]}")

    layers = {}
    for name, end in ends.items():
        if end in _SCALES:
            module, prefix = name.rpartition(".")[0], name.removesuffix(end)
            # Where nothing says that inputs were quantized, rounding them might lose what the model needs.
            has_scale = any(prefix + each in tensors for each in _INPUT_SCALES)
            scheme = noted.get(module) or configured.of(module) or Scheme(STORED if has_scale else None)
            layers[module] = _layer(_weight(tensors, name, prefix, scheme), tensors, prefix, scheme)
    if unused := [name for name, end in ends.items() if end in _CACHE_SCALES]:
        warnings.warn(
            f"the KV cache is not quantized, so {unused[0]} and its like are not used", stacklevel=5
        )
    for name in unused:
        del tensors[name]
    for name, tensor in tensors.items():
        if tensor.is_floating_point() and tensor.dtype.itemsize == 1:
            raise ValueError(f"{name} is {tensor.dtype}, but the checkpoint has no scale for it")
    return Contents(layers, tensors)
