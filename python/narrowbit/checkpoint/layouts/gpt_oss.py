"""gpt-oss's experts: MXFP4 as `*_blocks` of 16 bytes, and `*_scales`."""

from torch import Tensor

from narrowbit.checkpoint.contents import Stack, StoredLayer, checked_weight, take


def read(tensors: dict[str, Tensor], name: str) -> Stack:
    """Takes one stack's tensors. The blocks run along the inputs, unlike the float model's rows."""
    blocks, scales = take(tensors, f"{name}_blocks"), take(tensors, f"{name}_scales")
    if blocks.ndim != 4 or not blocks.numel() or scales.shape != blocks.shape[:3]:
        raise ValueError(f"{name}_blocks is {list(blocks.shape)}, and {name}_scales {list(scales.shape)}")
    parts = {"data": blocks.flatten(2).flatten(0, 1), "scales": scales.flatten(0, 1)}
    shape = len(parts["data"]), 2 * parts["data"].shape[1]
    weight = checked_weight(f"{name}_blocks and {name}_scales", parts, "mxfp4", shape)
    return Stack(StoredLayer(weight, None), len(blocks), is_transposed=True)
