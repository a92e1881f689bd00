"""ComfyUI's notes on a file's layers, which stand where other tools have a configuration."""

import functools
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from narrowbit.checkpoint.contents import StoredLayer, checked_weight, prefix_of, take
from narrowbit.checkpoint.files import parse_json
from narrowbit.checkpoint.layouts.codes import rounded_again, swap_nibbles
from narrowbit.checkpoint.layouts.schemes import STORED, Scheme
from narrowbit.layers.mapped_linear import SIGNS
from narrowbit.layers.settings import AUTO

_FORMATS = ("float8_e4m3fn", "float8_e5m2", "int8_tensorwise", "mxfp8", "nvfp4")
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_DENOISER = "model.diffusion_model."  # such a file may also hold a VAE and text encoders
_WEIGHT_ONLY = "full_precision_matrix_mult"
_TURNS = (64, 256)  # the powers of 4 among our values of hadamard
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


def from_convrot(prefix: str, layer: StoredLayer, size: int) -> StoredLayer:
    """The layer for codes that ConvRot has rotated in runs of `size`.

    Its matrix is a Kronecker power of one of size 4. That one is Sylvester's with the two middle rows
    exchanged, and the last row and column negated. The codes take the change of the rows, and the input
    that of the columns.
    """
    weight, powers = layer.weight, {4**power: power for power in range(1, 6)}
    if size not in tuple(powers) or weight.shape[1] % size:
        raise ValueError(
            f"{prefix}weight is rotated in runs of {size!r}; expected a power of 4 that divides it"
        )

    def power_of(base: Tensor) -> Tensor:
        return functools.reduce(torch.kron, [base] * powers[size])

    if size not in _TURNS or weight.format != "int8_row":
        matrix = power_of(0.5 - torch.eye(4, device="cpu").flip(0))
        return rounded_again(
            lambda: (torch.unflatten(weight.dequantize(), 1, (-1, size)) @ matrix).flatten(1),
            f"ConvRot in runs of {size}",
        )
    signs = power_of(torch.tensor([1, 1, 1, -1], dtype=torch.int8, device="cpu"))
    order = power_of(torch.eye(4, device="cpu")[[0, 2, 1, 3]]).argmax(1)
    runs = torch.unflatten(weight.data, 1, (-1, size))[..., order]
    # A scale is its row's largest value over 127, so a code of -128 is one that was rounded too far.
    codes = torch.where(signs < 0, -runs.clamp(min=-127), runs).flatten(1)
    turned = checked_weight(
        prefix + "weight", weight.parts | {"data": codes}, f"int8_row+h{size}", weight.shape
    )
    return StoredLayer(turned, input_map={SIGNS: signs.repeat(weight.shape[1] // size)})


def _rewrite(tensors: dict[str, Tensor], prefix: str, note: Mapping[str, Any]) -> Scheme:
    if (format := note.get("format")) not in _FORMATS:
        raise ValueError(f"{prefix}weight has ComfyUI's format {format!r}; expected one of {_FORMATS}")
    name, weight = prefix + "weight_scale", tensors.get(prefix + "weight")
    if weight is None or weight.ndim != 2:
        raise ValueError(f"the checkpoint lacks a matrix {prefix}weight")
    if format == "mxfp8":
        tensors[name] = _untiled(name, take(tensors, name), len(weight), -(-weight.shape[1] // 32))
    elif format == "nvfp4":
        scales = _untiled(name, take(tensors, name), len(weight), -(-weight.shape[1] // 8))
        tensors[name], tensors[prefix + "weight"] = (
            scales.view(_FP8[0]),
            swap_nibbles(weight.view(torch.uint8)),
        )
    options = {**note.get("params", {}), **note}
    rotation = options.get("convrot_groupsize", 256) if options.get("convrot") else None
    # A stored scale for inputs of a type that we lack says nothing of ours.
    inputs = AUTO if rotation or format in ("float8_e5m2", "nvfp4") else STORED
    return Scheme(None if note.get(_WEIGHT_ONLY) else inputs, rotation=rotation)


def _scale_by_one(tensors: dict[str, Tensor], schemes: dict[str, Scheme]) -> None:
    """Some files are only cast to FP8, and ComfyUI casts them back."""
    for name, tensor in list(tensors.items()):
        layer, _, end = name.rpartition(".")
        if tensor.dtype not in _FP8 or layer in schemes:
            continue
        if end == "weight" and tensor.ndim == 2:
            tensors[prefix_of(layer) + "weight_scale"], schemes[layer] = (
                torch.ones((), device="cpu"),
                Scheme(None),
            )
    for name, tensor in tensors.items():
        if tensor.dtype in _FP8 and not (name.rpartition(".")[0] in schemes and tensor.ndim == 2):
            tensors[name] = tensor.bfloat16()


def normalize(
    tensors: dict[str, Tensor], metadata: Mapping[str, str], *, configured: bool
) -> dict[str, Scheme]:
    """Rewrites ComfyUI's tensors as other tools store them. Returns what its notes say of each layer."""
    if any(name.startswith(_DENOISER) for name in tensors):
        denoiser = {name: each for name, each in tensors.items() if name.startswith(_DENOISER)}
        tensors.clear()
        tensors.update({name.removeprefix(_DENOISER): each for name, each in denoiser.items()})
    notes = _take_notes(tensors, metadata)
    schemes = {layer: _rewrite(tensors, prefix_of(layer), note) for layer, note in notes.items()}
    # Among another tool's scaled weights, one without a scale has lost it.
    if not configured and (
        notes or not any(re.search("weight_scale|scale_weight", name) for name in tensors)
    ):
        _scale_by_one(tensors, schemes)
    for name in [name for name in tensors if name.rpartition(".")[2] == "scale_input"]:
        scale = tensors.pop(name)
        if not (scale.float() == 1).all():  # older files say "none" with 1
            tensors[name.removesuffix("scale_input") + "input_scale"] = scale
    return schemes
