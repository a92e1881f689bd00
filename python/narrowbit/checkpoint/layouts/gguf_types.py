"""GGUF's types of tensors. The `gguf` package decodes any, and these also keep their codes."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from narrowbit.checkpoint.contents import StoredLayer, checked_weight
from narrowbit.checkpoint.layouts.codes import pack_nibbles, rounded_again, unpack

Array = np.ndarray[Any, Any]
PLAIN = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def values_of(kind: Any, data: Array) -> Tensor:
    """The floats that a tensor's bytes stand for."""
    from gguf.quants import dequantize

    if kind.name in PLAIN:
        return torch.from_numpy(data).view(PLAIN[kind.name])
    try:
        return torch.from_numpy(dequantize(data, kind))
    except NotImplementedError:
        raise ValueError(f"it holds {kind.name}, which the gguf package cannot decode") from None


def _half(blocks: Tensor, start: int) -> Tensor:
    return blocks[..., start : start + 2].contiguous().view(torch.float16)


def _nibbles(runs: Tensor) -> Tensor:
    """The low halves of a run of bytes come first, and then the high ones."""
    return torch.cat([runs & 15, runs >> 4], -1)


def _q8_0(blocks: Tensor) -> dict[str, Tensor]:
    return {"data": blocks[..., 2:].view(torch.int8), "scales": _half(blocks, 0)}


def _q5_0(blocks: Tensor) -> dict[str, Tensor]:
    codes = _nibbles(blocks[..., 6:]) | unpack(blocks[..., 2:6], 1, 32) << 4
    return {"data": codes.view(torch.int8) - 16, "scales": _half(blocks, 0)}


def _q4_0(blocks: Tensor) -> dict[str, Tensor]:
    return {"data": pack_nibbles(_nibbles(blocks[..., 2:])), "scales": _half(blocks, 0)}


def _q4_1(blocks: Tensor) -> dict[str, Tensor]:
    data = pack_nibbles(_nibbles(blocks[..., 4:]))
    return {"data": data, "scales": _half(blocks, 0), "offsets": _half(blocks, 2)}


def _q4_k(blocks: Tensor) -> dict[str, Tensor]:
    """Eight groups have factors of 6 bits on two shared ones. 16 bits would not hold the products."""
    from gguf.quants import Q4_K

    factors = Q4_K.get_scale_min(blocks[..., 4:16].flatten(0, 1).contiguous().numpy())
    steps, depths = (torch.from_numpy(each).view(*blocks.shape[:2], -1) for each in factors)
    return {
        "data": pack_nibbles(_nibbles(torch.unflatten(blocks[..., 16:], -1, (4, 32)))),
        "scales": _half(blocks, 0).float() * steps,
        "offsets": -_half(blocks, 2).float() * depths,
    }


def _mxfp4(blocks: Tensor) -> dict[str, Tensor]:
    return {"data": pack_nibbles(_nibbles(blocks[..., 1:])), "scales": blocks[..., :1]}


# Our format, and its parts from [rows, blocks, a block's bytes].
_COUNTERPARTS: dict[str, tuple[str, Callable[[Tensor], dict[str, Tensor]]]] = {
    "Q8_0": ("int8_group:32", _q8_0),
    "Q5_0": ("int8_group:32", _q5_0),
    "Q4_0": ("int4_group:32", _q4_0),
    "Q4_1": ("uint4_group:32", _q4_1),
    "Q4_K": ("uint4_group:32", _q4_k),
    "MXFP4": ("mxfp4", _mxfp4),
}


def layer_of(name: str, kind: Any, data: Array) -> StoredLayer:
    """The weight that rows of blocks stand for."""
    from gguf import GGML_QUANT_SIZES

    if kind.name not in _COUNTERPARTS:
        return rounded_again(functools.partial(values_of, kind, data), kind.name)
    (format, read), (block, block_bytes) = _COUNTERPARTS[kind.name], GGML_QUANT_SIZES[kind]
    blocks = torch.from_numpy(data).view(len(data), -1, block_bytes)
    parts = {part: each.flatten(1).contiguous() for part, each in read(blocks).items()}
    weight = checked_weight(name, parts, format, (len(data), blocks.shape[1] * block))
    return StoredLayer(weight, None, origin=kind.name if kind.name == "Q5_0" else None)
