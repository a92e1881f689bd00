"""ComfyUI's notes on a file's layers, which stand where other tools have a configuration."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from narrowbit.checkpoint.contents import prefix_of
from narrowbit.checkpoint.files import parse_json
from narrowbit.checkpoint.schemes import STORED, Scheme

_FORMATS = ("float8_e4m3fn", "int8_tensorwise", "mxfp8")
_DENOISER = "model.diffusion_model."  # such a file may also hold a VAE and text encoders
_WEIGHT_ONLY = "full_precision_matrix_mult"
_TILE_ROWS, _TILE_COLUMNS, _WARP = 128, 4, 32


def _take_notes(tensors: dict[str, Tensor], metadata: Mapping[str, str]) -> dict[str, Any]:
    """Each layer's note: from the file's metadata, from a tensor of JSON, or implied by an older marker."""
    listed = parse_json(metadata.get("_quantization_metadata", "{}"), "_quantization_metadata")
    notes: dict[str, Any] = {
        name.removeprefix(_DENOISER): note for name, note in listed.get("layers", {}).items()
    }
    for name in list(tensors):
        layer, _, end = name.rpartition(".")
        if end == "comfy_quant":
            notes[layer] = parse_json(tensors.pop(name).view(torch.uint8).numpy().tobytes(), name)
        elif end == "scaled_fp8":
            note = {"format": _FORMATS[0], _WEIGHT_ONLY: tensors.pop(name).numel() == 2}
            scaled = (each for each in tensors if each.startswith(layer) and each.endswith(".scale_weight"))
            notes.update({each.rpartition(".")[0]: note for each in scaled})
    return {layer: {"format": note} if isinstance(note, str) else note for layer, note in notes.items()}


def _untiled(name: str, scales: Tensor, rows: int, columns: int) -> Tensor:
    """Scales in row order, from the padded tiles that cuBLAS reads."""
    down, across = -(-rows // _TILE_ROWS), -(-columns // _TILE_COLUMNS)
    if scales.nbytes != (expected := down * _TILE_ROWS * across * _TILE_COLUMNS):
        raise ValueError(f"{name} has {scales.nbytes} bytes; expected {expected}")
    tiles = scales.view(torch.uint8).reshape(down, across, _WARP, _TILE_ROWS // _WARP, _TILE_COLUMNS)
    return tiles.permute(0, 3, 2, 1, 4).reshape(down * _TILE_ROWS, -1)[:rows, :columns]


def normalize(tensors: dict[str, Tensor], metadata: Mapping[str, str]) -> dict[str, Scheme]:
    """Rewrites ComfyUI's tensors as other tools store them. Returns what its notes say of each layer."""
    if any(name.startswith(_DENOISER) for name in tensors):
        denoiser = {name: each for name, each in tensors.items() if name.startswith(_DENOISER)}
        tensors.clear()
        tensors.update({name.removeprefix(_DENOISER): each for name, each in denoiser.items()})
    schemes = {}
    for layer, note in _take_notes(tensors, metadata).items():
        prefix, format = prefix_of(layer), note.get("format")
        if format not in _FORMATS:
            raise ValueError(f"{prefix}weight has ComfyUI's format {format!r}; expected one of {_FORMATS}")
        if note.get("convrot") or note.get("params", {}).get("convrot"):
            raise ValueError(f"{prefix}weight is rotated (convrot), which narrowbit's formats are not")
        if format == "mxfp8":
            if (weight := tensors.get(prefix + "weight")) is None or weight.ndim != 2:
                raise ValueError(f"the checkpoint lacks a matrix {prefix}weight")
            name = prefix + "weight_scale"
            tensors[name] = _untiled(name, tensors[name], weight.shape[0], -(-weight.shape[1] // 32))
        schemes[layer] = Scheme(None if note.get(_WEIGHT_ONLY) else STORED)
    for name in [name for name in tensors if name.rpartition(".")[2] == "scale_input"]:
        scale = tensors.pop(name)
        if not (scale.float() == 1).all():  # older files say "none" with 1
            tensors[name.removesuffix("scale_input") + "input_scale"] = scale
    return schemes
