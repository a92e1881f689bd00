import math

import pytest
import torch
from measures import error, exact_lse, exact_sdpa

import narrowbit as nb

BUDGETS = {"exact": 5e-3, "int8": 0.042, "fp8": 0.06, "mxfp8": 0.06}


@pytest.fixture(params=BUDGETS)
def recipe(request, target):
    if target.backend == "vulkan" and request.param != "exact":
        pytest.skip("Vulkan has only the exact recipe")
    return request.param


def qkv(target, queries=37, keys=53, dim=64, batch=2, heads=4, kv_heads=4):
    return target.normal(batch, heads, queries, dim), *(
        target.normal(batch, kv_heads, keys, dim) for _ in range(2)
    )


def lengths(target, *values):
    return torch.tensor(values, dtype=torch.int32, device=target.device)


@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"scale": 0.05}])
@pytest.mark.parametrize("dim", [40, 128])
def test_recipes_match_sdpa(target, recipe, options, dim):
    tensors = qkv(target, 150, 333, dim, batch=1, kv_heads=2)
    out = target.attention(*tensors, enable_gqa=True, recipe=recipe, **options)
    budget = target.tolerance if recipe == "exact" else BUDGETS[recipe]
    assert error(out, exact_sdpa(*tensors, enable_gqa=True, **options)) < budget


@pytest.mark.parametrize("shape", [(53,), (37, 53), (4, 1, 53), (2, 1, 37, 53), (2, 1, 1, 53), (2, 4, 37, 1)])
@pytest.mark.parametrize("boolean", [True, False])
def test_masks_broadcast(target, shape, boolean):
    tensors, mask = qkv(target), target.normal(*shape)
    mask = mask > -0.5 if boolean else mask
    assert error(target.attention(*tensors, mask), exact_sdpa(*tensors, mask)) < target.tolerance


@pytest.mark.parametrize(
    ("query", "key", "value", "mask", "enable_gqa"),
    [
        ((), (), (), (), False),
        ((3,), (3,), (3,), (3,), False),
        ((2, 3, 2), (2, 3, 2), (2, 3, 2), (2, 1, 1), False),
        ((2, 3), (1, 3), (1, 3), None, False),
        ((1, 1), (2, 3), (2, 3), (2, 1), False),
        ((2, 3), (2, 1), (2, 1), None, False),
        ((2, 3), (), (3,), (), False),
        ((2, 6), (2, 2), (2, 3), None, True),
        ((6,), (2,), (2,), (6,), True),
    ],
)
def test_leading_axes_as_in_sdpa(target, query, key, value, mask, enable_gqa):
    tensors = target.normal(*query, 5, 32), target.normal(*key, 7, 32), target.normal(*value, 7, 32)
    options = {"attn_mask": None if mask is None else target.normal(*mask, 5, 7), "enable_gqa": enable_gqa}
    out, lse = target.attention(*tensors, **options, return_lse=True)
    assert error(out, exact_sdpa(*tensors, **options)) < target.tolerance
    assert lse.shape == out.shape[:-1]


def test_the_output_follows_the_querys_memory_order(target):
    tensors = target.normal(2, 37, 3, 4, 64).permute(2, 0, 3, 1, 4).unbind()
    out = target.attention(*tensors)
    assert out.transpose(1, 2).is_contiguous()
    assert error(out, exact_sdpa(*tensors)) < target.tolerance


@pytest.mark.parametrize(
    "view", [torch._neg_view, lambda x: x.mT.contiguous().mT, lambda x: x[:1].expand_as(x)]
)
def test_awkward_views(target, view):
    query, key, value = qkv(target)
    tensors = view(query), key, view(value)
    assert error(target.attention(*tensors), exact_sdpa(*tensors)) < target.tolerance


def test_the_same_values_at_another_stride(target, recipe):
    tensors = qkv(target, 130, 130)
    spread = [tensor.repeat_interleave(2, dim=2)[:, :, ::2] for tensor in tensors]
    assert torch.equal(target.attention(*tensors, recipe=recipe), target.attention(*spread, recipe=recipe))


def test_offsets_past_32_bits(target):
    # Untouched pages cost nothing on the CPU.
    tokens = torch.empty(1, 1, 513, 1 << 23, dtype=torch.bfloat16, device=target.device)[..., :64]
    dense = tokens.normal_().contiguous()
    assert torch.equal(target.attention(tokens, tokens, tokens), target.attention(dense, dense, dense))


def test_padding_may_hold_nan(target, recipe):
    query, key, value = qkv(target, 4, 128)
    for entry, length in enumerate([1, 48]):
        key[entry, :, length:] = value[entry, :, length:] = math.nan
    out = target.attention(query, key, value, kv_lengths=lengths(target, 1, 48), recipe=recipe)
    assert error(out[0], value[0, :, :1].expand(4, 4, 64)) < BUDGETS[recipe]
    assert error(out[1], exact_sdpa(query[1], key[1, :, :48], value[1, :, :48])) < BUDGETS[recipe]


@pytest.mark.parametrize("additive", [False, True])
@pytest.mark.parametrize("padding", [slice(128, None), slice(896), slice(32, 512)])
def test_masked_padding_stays_out_of_the_keys_mean(native, additive, padding):
    query, key, value = qkv(native, 128, 1024, 128, batch=1)
    seen = torch.ones(128, 1024, dtype=torch.bool, device=native.device)
    seen[:, padding] = seen[-1] = False  # the last query is padding too
    key[:, :, padding] = 1e4
    mask = native.put(torch.where(seen, 0, -math.inf)) if additive else seen
    out = native.attention(query, key, value, mask, recipe="int8")
    assert error(out, exact_sdpa(query, key, value, attn_mask=seen)) < BUDGETS["int8"]


def test_an_entry_with_no_keys(target, recipe):
    out, lse = target.attention(
        *qkv(target, 4, 16), kv_lengths=lengths(target, 8, 0), recipe=recipe, return_lse=True
    )
    for part, part_lse in ((out, lse), nb.merge_attention([out, out], [lse, lse])):
        assert part[0].isfinite().all()
        assert not part[1].any()
        assert (part_lse[1] == -math.inf).all()


def test_empty_sizes(target):
    assert target.attention(*qkv(target, queries=0)).shape == (2, 4, 0, 64)
    assert not target.attention(*qkv(target, keys=0)).any()


@pytest.mark.parametrize(("align", "expected"), [("top_left", [0, 0.5]), ("bottom_right", [1.5, 2])])
def test_causal_alignment(target, recipe, align, expected):
    query, key, _ = qkv(target, 2, 5, batch=1, heads=1, kv_heads=1)
    value = target.put(torch.arange(5.0)[:, None].repeat(1, 1, 1, 64))
    out = target.attention(query * 0, key, value, is_causal=True, causal_align=align, recipe=recipe)
    assert error(out[0, 0, :, 0], torch.tensor(expected)) < BUDGETS[recipe]


def test_pytorchs_causal_bias():
    from torch.nn.attention.bias import causal_lower_right

    tensors = torch.randn(1, 1, 2, 8), torch.randn(1, 1, 5, 8), torch.randn(1, 1, 5, 8)
    visible = torch.ones(2, 5, dtype=torch.bool).tril(3)
    assert error(nb.attention(*tensors, causal_lower_right(2, 5)), exact_sdpa(*tensors, visible)) < 1e-5


def test_long_sums_keep_growing(target, recipe):
    ones = target.put(torch.ones(1, 1, 131072, 32))
    out = target.attention(ones[:, :, :2] * 0, ones, ones, recipe=recipe)
    assert error(out, torch.ones_like(out)) < BUDGETS[recipe]


@pytest.mark.parametrize("keys", [129, 192, 333])
def test_padded_keys_take_no_weight(target, recipe, keys):
    ones = target.put(torch.ones(1, 1, keys, 64))
    out = target.attention(ones, -12.5 * ones + target.normal(keys, 64) / 16, ones, recipe=recipe)
    assert error(out, ones) < BUDGETS[recipe]


def test_an_offset_in_the_keys(target, recipe):
    if recipe not in ("exact", "int8"):
        pytest.skip("only exact and int8 promise this")
    query, key, value = qkv(target, 128, 512, 128, batch=1)
    key = key + 8 * target.normal(128)
    out, lse = target.attention(query, key, value, recipe=recipe, return_lse=True)
    assert error(out, exact_sdpa(query, key, value)) < BUDGETS[recipe]
    assert error(lse, exact_lse(query, key)) < 0.02


@pytest.mark.parametrize("factor", [30, 1 / 30, 1000, 1 / 1000])
@pytest.mark.parametrize("dim", [64, 128])
def test_int8_balances_wide_channels_of_the_queries_or_keys(native, factor, dim):
    query, key, value = qkv(native, 600, 1024, dim, batch=1, kv_heads=2)
    query[..., ::32] *= factor
    key[..., ::32] /= factor
    out = native.attention(query, key, value, enable_gqa=True, recipe="int8")
    assert error(out, exact_sdpa(query, key, value, enable_gqa=True)) < BUDGETS["int8"]


@pytest.mark.parametrize("recipe", BUDGETS)
def test_the_largest_f16_values_stay_finite(native, recipe):
    query, key, value = (tensor.half() for tensor in qkv(native, 600, 1024, 128, batch=1))
    out = native.attention(4 * query, key, torch.full_like(value, 65000), recipe=recipe)
    assert error(out, torch.full_like(out, 65000)) < BUDGETS[recipe]


@pytest.mark.parametrize(
    ("queries", "keys", "dim", "options", "expected"),
    [
        (3072, 3072, 128, {}, "int8"),
        (3071, 3072, 128, {}, "exact"),
        (3072, 512, 128, {}, "exact"),
        (4096, 4096, 64, {}, "int8"),
        (4096, 4095, 64, {}, "exact"),
        (4096, 4096, 256, {}, "exact"),
        (4096, 4096, 128, {"is_causal": True}, "exact"),
        (10000, 10000, 128, {"is_causal": True}, "exact"),
        (16384, 16384, 128, {"window": (2048, 2048)}, "exact"),
    ],
)
def test_auto_takes_int8_for_long_unmasked_calls(cuda, queries, keys, dim, options, expected):
    tensors = qkv(cuda, queries, keys, dim, batch=1)
    out = cuda.attention(*tensors, recipe="auto", **options)
    # The recipes differ by 4%. Two runs of one differ where their SMs share out the keys in other ways.
    assert error(out, cuda.attention(*tensors, recipe="exact", **options)) == pytest.approx(
        0.039 if expected == "int8" else 0, rel=0.1
    )


def test_a_narrower_value(target):
    query, key, _ = qkv(target, dim=192)
    out = target.attention(query, key, target.put(torch.ones(2, 4, 53, 128)))
    assert error(out, torch.ones(2, 4, 37, 128)) < target.tolerance


def test_softcap(target):
    query, key, value = (target.put(torch.zeros(1, 1, tokens, 64)) for tokens in (1, 2, 2))
    query[..., 0], key[..., 0, 0], key[..., 1, 0], value[..., 1, :] = 1, 100, 200, 1
    assert target.attention(query, key, value, scale=1, softcap=50)[0, 0, 0, 0].item() == pytest.approx(
        0.854, abs=4e-3
    )


@pytest.mark.parametrize("softcap", [1e4, 1e6, 1e30])
def test_a_softcap_far_above_the_logits_keeps_them(target, softcap):
    query, key, value = qkv(target)
    out = target.attention(query, key, value, softcap=softcap)
    assert error(out, exact_sdpa(query, key, value)) < target.tolerance


@pytest.mark.parametrize("window", [(5, 0), (3, 2), (None, 4), (6, None)])
def test_window(target, window):
    tensors, (left, right) = qkv(target), (100 if side is None else side for side in window)
    visible = torch.ones(37, 53, dtype=torch.bool).tril(right).triu(-left)
    assert error(target.attention(*tensors, window=window), exact_sdpa(*tensors, visible)) < target.tolerance


def test_a_sink_joins_only_the_denominator(target):
    (query, key, value), sinks = qkv(target), 3 * torch.randn(4)
    expected = (
        exact_sdpa(query, key, value) * torch.sigmoid(exact_lse(query, key) - sinks[:, None])[..., None]
    )
    assert (
        error(target.attention(query, key, value, sinks=sinks.to(target.device)), expected) < target.tolerance
    )


def test_merged_parts_equal_the_whole(target):
    query, key, value = qkv(target)
    parts = [
        target.attention(query, *part, return_lse=True)
        for part in zip(key.split(20, 2), value.split(20, 2), strict=True)
    ]
    out, lse = nb.merge_attention(*zip(*parts, strict=True))
    assert error(out, exact_sdpa(query, key, value)) < target.tolerance
    assert error(lse, exact_lse(query, key)) < 1e-3


def test_autocast_and_gradients(native):
    query, key, value = qkv(native)
    with torch.autocast(native.device, torch.float16):
        out = nb.attention(query.float().requires_grad_(), key, value)
    assert out.dtype == torch.float16
    assert error(out, exact_sdpa(query, key, value)) < 2e-3
    with pytest.raises(RuntimeError, match="inference"):
        out.sum().backward()


ONES = torch.ones(2, 4, 5, 8, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("changed", "exception", "named"),
    [
        ({"key": ONES.half()}, TypeError, "key"),
        ({"key": ONES[..., :4]}, ValueError, "key"),
        ({"key": ONES[:, :2], "value": ONES[:, :2]}, ValueError, "key.*enable_gqa"),
        ({"key": ONES[:, :3], "value": ONES[:, :3], "enable_gqa": True}, ValueError, "key"),
        ({"value": ONES[:, :, :4]}, ValueError, "value"),
        ({"value": None}, TypeError, "value"),
        ({"query": ONES[0, 0, 0]}, ValueError, "query"),
        ({"attn_mask": torch.ones(5, 4)}, ValueError, "mask"),
        ({"attn_mask": torch.ones(5, 5, dtype=torch.int64)}, TypeError, "mask"),
        ({"dropout_p": 0.1}, ValueError, "dropout_p"),
        ({"recipe": "int4"}, ValueError, "recipe.*int4"),
        ({"causal_align": "left"}, ValueError, "causal_align"),
        ({"kv_lengths": torch.ones(2, dtype=torch.int64)}, TypeError, "kv_lengths"),
        ({"kv_lengths": torch.ones(3, dtype=torch.int32)}, ValueError, "kv_lengths"),
        ({"window": 3}, TypeError, "window"),
        ({"window": (-2, 0)}, ValueError, "window"),
        ({"sinks": torch.ones(3)}, ValueError, "sinks"),
        ({"softcap": -1.0}, ValueError, "softcap"),
        ({"scale": "1"}, TypeError, "scale"),
    ],
)
def test_errors_name_the_argument(changed, exception, named):
    with pytest.raises(exception, match=named):
        nb.attention(**{"query": ONES, "key": ONES, "value": ONES, **changed})
