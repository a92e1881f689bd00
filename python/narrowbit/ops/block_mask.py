"""FlexAttention's `BlockMask`, as the operands of `narrowbit::block_attention`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, noop_mask
from torch.utils.weak import WeakTensorKeyDictionary

from narrowbit.errors import UnsupportedError

_ELEMENTS_AT_ONCE = 1 << 24
# The counts of partial blocks that were found to be all zero, with the version that each then had.
_all_zero: Any = WeakTensorKeyDictionary()


def operands(mask: Any, query: Tensor, key: Tensor) -> tuple[Any, ...]:
    """The blocks' sizes and both lists, for tensors of four axes."""
    if not isinstance(mask, BlockMask):
        raise TypeError(f"block_mask must be FlexAttention's BlockMask, not {type(mask).__name__}")
    lengths = query.shape[2], key.shape[2]
    if tuple(mask.seq_lengths) != lengths:
        raise ValueError(f"block_mask is for {tuple(mask.seq_lengths)} queries and keys; expected {lengths}")
    if mask.mask_mod is not noop_mask:
        _require_whole_blocks(mask, query.shape[0], query.shape[1])
    tensors = mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices
    missing = (None,) * (3 - tensors[0].ndim)
    return *mask.BLOCK_SIZE, *(each if each is None else each[missing] for each in tensors)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _require_whole_blocks(mask: BlockMask, batch: int, heads: int) -> None:
    """Raises if `mask_mod` hides anything in a partial block. It may wait for the device."""
    counts = mask.kv_num_blocks
    version = None if counts.is_inference() else counts._version
    if version is not None and _all_zero.get(counts) == version:
        return
    if counts.is_cuda and torch.cuda.is_current_stream_capturing():
        raise UnsupportedError("block_mask's mask_mod cannot be checked while a CUDA graph is captured")
    indices = mask.kv_indices.expand(batch, heads, -1, -1)
    listed = (
        torch.arange(indices.shape[-1], device=counts.device) < counts.expand(batch, heads, -1)[..., None]
    )
    blocks = torch.cat([listed.nonzero()[:, :3], indices[listed][:, None]], 1)
    if len(blocks) == 0:
        _all_zero[counts] = version
        return

    def tokens(block: Tensor, axis: int) -> Tensor:
        size = mask.BLOCK_SIZE[axis]
        return (block * size + torch.arange(size, device=block.device)).clamp(0, mask.seq_lengths[axis] - 1)

    def sees(block: Tensor) -> Any:
        of_pairs = torch.vmap(torch.vmap(mask.mask_mod, (None, None, None, 0)), (None, None, 0, None))
        return of_pairs(block[0], block[1], tokens(block[2], 0), tokens(block[3], 1)).all()

    for part in torch.split(blocks, max(_ELEMENTS_AT_ONCE // (mask.BLOCK_SIZE[0] * mask.BLOCK_SIZE[1]), 1)):
        if not torch.vmap(sees)(part).all():
            raise UnsupportedError(
                "block_mask has partial blocks that need its mask_mod. Make it with from_kv_blocks and"
                " no mask_mod, and hide keys within blocks by is_causal, window, kv_lengths or attn_mask"
            )
