"""FlexAttention's block masks."""

import math

import pytest
import torch
from measures import error, exact_sdpa
from torch.nn.attention.flex_attention import BlockMask, create_block_mask

import narrowbit as nb

TOKENS = 900


def of_blocks(seen, size):
    counts, indices = seen.sum(-1, dtype=torch.int32), (~seen).argsort(dim=-1, stable=True).int()
    return BlockMask.from_kv_blocks(counts, indices, BLOCK_SIZE=size, seq_lengths=(TOKENS, TOKENS))


def spelled_out(seen, size):
    return seen.repeat_interleave(size, -1).repeat_interleave(size, -2)[..., :TOKENS, :TOKENS]


@pytest.mark.parametrize(
    ("recipe", "dim", "size", "causal"),
    [("exact", 128, 128, False), ("auto", 64, 256, True), ("exact", 64, 64, True), ("int8", 128, 128, True),
     ("int8", 64, 128, False)],
)  # fmt: skip
def test_only_listed_blocks_are_read(native, recipe, dim, size, causal):
    query, (key, value) = native.normal(2, 4, TOKENS, dim), native.normal(2, 2, 2, TOKENS, dim)
    blocks = -(-TOKENS // size)
    seen = torch.rand(1, 4, blocks, blocks, device=native.device) < 0.6
    seen[..., 1], seen[0, 0, 2] = False, False
    dense = spelled_out(seen, size)
    expected = exact_sdpa(query, key, value, dense.tril() if causal else dense, enable_gqa=True).nan_to_num()
    key[:, :, size : 2 * size], value[:, :, size : 2 * size] = math.nan, math.nan
    out = native.attention(
        query, key, value, is_causal=causal, enable_gqa=True, recipe=recipe, block_mask=of_blocks(seen, size)
    )
    assert error(out, expected) < (0.042 if recipe == "int8" else native.tolerance)
    assert not out[:, 0, 2 * size : 3 * size].any()


def test_a_mask_mod_is_honoured_or_refused(native):
    tensors = native.normal(3, 1, 2, TOKENS, 64)

    def mask(sees):
        return create_block_mask(lambda b, h, q, k: sees(q, k), None, None, TOKENS, TOKENS, native.device)

    out = native.attention(*tensors, block_mask=mask(lambda q, k: q // 256 == k // 256))
    assert error(out, exact_sdpa(*tensors, spelled_out(torch.eye(4).bool(), 256))) < native.tolerance
    with pytest.raises(nb.UnsupportedError, match="need its mask_mod"):
        native.attention(*tensors, block_mask=mask(lambda q, k: q >= k))
    with pytest.raises(ValueError, match="block_mask is for"):
        native.attention(*tensors[..., :500, :], block_mask=mask(lambda q, k: q >= 0))


def test_a_block_mask_compiles(native):
    tensors = native.normal(3, 1, 1, TOKENS, 64)
    mask = of_blocks(torch.rand(1, 1, 8, 8, device=native.device) < 0.5, 128)
    eager = nb.attention(*tensors, block_mask=mask)
    compiled = torch.compile(nb.attention, backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(*tensors, block_mask=mask), eager)


def test_vulkan_refuses_a_block_mask_by_name(vulkan):
    with pytest.raises(nb.UnsupportedError, match="takes no block_mask"):
        vulkan.attention(
            *vulkan.normal(3, 1, 1, TOKENS, 64),
            block_mask=of_blocks(torch.ones(1, 1, 8, 8, dtype=torch.bool), 128),
        )
