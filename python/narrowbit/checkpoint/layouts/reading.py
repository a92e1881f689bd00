"""Tells each layer's layout in another tool's safetensors, and says how the layer runs."""

import re
import warnings
from collections.abc import Collection, Iterable
from dataclasses import replace

import torch
from torch import Tensor

from narrowbit.checkpoint.contents import Contents, StoredLayer, commonest_dtype, take_input_scale
from narrowbit.checkpoint.files import Checkpoint
from narrowbit.checkpoint.layouts import bitsandbytes, comfyui, gpt_oss, gptq, scaled, schemes
from narrowbit.checkpoint.layouts.schemes import STORED, Scheme
from narrowbit.layers.settings import AUTO

# The tensor that marks a quantized layer. All these scales multiply.
_MARKER = re.compile(
    r"(?:(.*)\.)?(?:(weight_scale|weight_scale_inv|scale_weight)|(qweight)|weight\.quant_state\.bitsandbytes__\w+)"
)
_INPUT_SCALES = ("input_scale", "activation_scale")
# These describe a quantized KV cache or attention. Ours stay in the model's type.
_CACHE_SCALES = ("output_scale", "q_scale", "k_scale", "v_scale", "kv_scale", "prob_output_scale")
_OUR_CODES = re.compile(r"(.*\.)?(down_)?codes")
_REFUSED = {
    "pre_quant_scale": "narrowbit's layers do not rescale their inputs' channels",
    "down_proj_scale_inv": "narrowbit reads FP8 experts only if they are stored one by one",
}


def _refuse_our_codes(names: Iterable[str]) -> None:
    if found := next(filter(_OUR_CODES.fullmatch, names), None):
        raise ValueError(
            f"{found}: the file has lost narrowbit's metadata, or is an optimized model's state dict, which"
            " load_state_dict takes on a model that was optimized in the same way"
        )


def require_floats(names: Collection[str]) -> None:
    """For a loader that would take codes for floats, and pass over their scales."""
    _refuse_our_codes(names)
    if found := next(filter(_MARKER.fullmatch, names), None):
        raise ValueError(
            f"the checkpoint holds {found}, so it is quantized already; use narrowbit.from_pretrained"
        )


def _with_inputs(layer: StoredLayer, tensors: dict[str, Tensor], prefix: str, scheme: Scheme) -> StoredLayer:
    """Takes the layer's static input scale, if its scheme has a use for one."""
    tensors.pop(prefix + "input_global_scale", None)  # for 4-bit inputs
    zeros = tensors.pop(prefix + "input_zero_point", None)
    scales = [take_input_scale(tensors, prefix + end) for end in _INPUT_SCALES]
    scale, format = next((each for each in scales if each is not None), None), scheme.inputs
    if format == STORED:
        is_integer = layer.weight.format.startswith("int")
        format = AUTO if scale is None else "int8_row" if is_integer else "fp8_tensor"
    if format == AUTO and scheme.amax_limit is not None:
        return replace(layer, input_format="fp8_row", amax_limit=scheme.amax_limit)
    if format in (None, AUTO):
        return replace(layer, input_format=format)
    if scale is None:
        raise ValueError(f"the checkpoint lacks {prefix}input_scale, but quantization_config says static")
    if zeros is not None and zeros.float().any():
        raise ValueError(f"{prefix}input_zero_point: narrowbit's inputs have no zero points")
    return replace(layer, input_format=format, input_scale=scale)


def _layers(
    tensors: dict[str, Tensor], configured: schemes.Schemes, noted: dict[str, Scheme]
) -> dict[str, StoredLayer]:
    layers = {}
    for found in filter(None, map(_MARKER.fullmatch, list(tensors))):
        module, prefix = found[1] or "", f"{found[1]}." if found[1] else ""
        # Where nothing says that inputs were quantized, rounding them might lose what the model needs.
        has_scale = any(prefix + each in tensors for each in _INPUT_SCALES)
        scheme = noted.get(module) or configured.of(module) or Scheme(STORED if has_scale else None)
        if found[2]:
            layer = scaled.read(tensors, prefix, found[0], scheme)
        elif found[3]:
            layer = gptq.read(tensors, prefix, scheme)
        else:
            layer = bitsandbytes.read(tensors, prefix, found[0])
        if scheme.rotation:
            layer = comfyui.from_convrot(prefix, layer, scheme.rotation)
        layers[module] = _with_inputs(layer, tensors, prefix, scheme)
    return layers


def decode(checkpoint: Checkpoint, dtype: torch.dtype | None) -> Contents:
    """Sorts the tensors into layers and the rest."""
    tensors = dict(checkpoint.tensors)
    checkpoint.layout = "another tool's"
    configured = schemes.read(checkpoint)
    noted = comfyui.normalize(tensors, checkpoint.metadata, configured=configured.method is not None)
    if noted or configured.method:
        checkpoint.layout = f"the {'ComfyUI' if noted else configured.method}"
    _refuse_our_codes(tensors)
    for name in tensors:
        if reason := _REFUSED.get(name.rpartition(".")[2]):
            raise ValueError(f"{name}: {reason}")
    layers = _layers(tensors, configured, noted)
    contents = Contents(layers, tensors, dtype=dtype or commonest_dtype(tensors))
    if configured.method == "mxfp4":
        names = [name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")]
        contents.stacks = {name: gpt_oss.read(tensors, name) for name in names}
    if unused := [name for name in tensors if name.rpartition(".")[2] in _CACHE_SCALES]:
        warnings.warn(
            f"the KV cache is not quantized, so {unused[0]} and its like are not used", stacklevel=4
        )
    for name in unused:
        del tensors[name]
    for name, tensor in tensors.items():
        if tensor.is_floating_point() and tensor.dtype.itemsize == 1:
            raise ValueError(f"{name} is {tensor.dtype}, but the checkpoint has no scale for it")
    return contents
