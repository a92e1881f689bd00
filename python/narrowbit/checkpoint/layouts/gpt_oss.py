"""gpt-oss's experts: MXFP4 as `*_blocks` of 16 bytes, and `*_scales`."""

import torch
from torch import Tensor

from narrowbit.checkpoint.contents import checked_weight, take


def read(tensors: dict[str, Tensor], name: str, dtype: torch.dtype) -> Tensor:
    """Takes one tensor's parts, and gives its floats as the model holds them: [experts, inputs, outputs]."""
    blocks, scales = take(tensors, f"{name}_blocks"), take(tensors, f"{name}_scales")
    if blocks.ndim != 4 or scales.shape != blocks.shape[:3]:
        raise ValueError(f"{name}_blocks is {list(blocks.shape)}, and {name}_scales {list(scales.shape)}")
    parts = {"data": blocks.flatten(2).flatten(0, 1), "scales": scales.flatten(0, 1)}
    shape = len(parts["data"]), 2 * parts["data"].shape[1]
    weight = checked_weight(f"{name}_blocks and {name}_scales", parts, "mxfp4", shape)
    return torch.unflatten(weight.dequantize(dtype), 0, blocks.shape[:2]).mT.contiguous()
