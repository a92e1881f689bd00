"""Packed texts, paged caches and appending to them."""

import copy
import itertools
import math

import pytest
import torch
from measures import error, exact_sdpa

import narrowbit as nb

HEADS, KV_HEADS, DIM = 4, 2, 64
LARGEST = 2**31 - 1


def integers(target, values):
    return torch.tensor(values, dtype=torch.int32, device=target.device)


def attended(query, key, value, causal=False, left=None):
    """One text, as [tokens, heads, dim]."""
    behind = torch.arange(len(query))[:, None] + len(key) - len(query) - torch.arange(len(key))
    seen = (behind >= (0 if causal else -math.inf)) & (behind <= (math.inf if left is None else left))
    tensors = (each.transpose(0, 1)[None] for each in (query, key, value))
    return exact_sdpa(*tensors, seen, enable_gqa=True)[0].transpose(0, 1).nan_to_num()


def packed(target, queries, keys):
    tensors = [target.normal(sum(queries), HEADS, DIM), *target.normal(2, sum(keys), KV_HEADS, DIM)]
    bounds = [integers(target, [0, *itertools.accumulate(lengths)]) for lengths in (queries, keys)]
    return tensors, bounds


@pytest.mark.parametrize(("causal", "left"), [(False, None), (True, None), (True, 40)])
def test_packed_texts_attend_apart(target, causal, left):
    queries, keys = [150, 0, 1, 37, 260, 5], [150, 9, 300, 0, 260, 2]
    tensors, bounds = packed(target, queries, keys)
    texts = zip(tensors[0].split(queries), tensors[1].split(keys), tensors[2].split(keys), strict=True)
    expected = torch.cat([attended(*text, causal, left) for text in texts])
    for longest in (300, 1):
        out, lse = nb.attention_varlen(
            *tensors, *bounds, longest, longest, is_causal=causal, window=(left, None), return_lse=True,
            backend=target.backend,
        )  # fmt: skip
        assert error(out, expected) < target.tolerance
        assert torch.equal(lse.isinf().cpu(), ~expected.any(-1).T)


def test_bounds_may_hold_anything(target):
    (query, key, value), _ = packed(target, [300], [300])
    key[:20], value[:20] = math.nan, math.nan
    query_bounds, key_bounds = integers(target, [10, 200, -5, 290]), integers(target, [20, 220, 100, LARGEST])
    out = nb.attention_varlen(query, key, value, query_bounds, key_bounds, 200, 200, backend=target.backend)
    assert not out[:10].any()
    assert not out[290:].any()
    assert error(out[10:200], attended(query[10:200], key[20:220], value[20:220])) < target.tolerance
    assert error(out[200:290], attended(query[200:290], key[100:], value[100:])) < target.tolerance


class Cache:
    """Pages in a random order, with NaN wherever no token is."""

    def __init__(self, target, lengths, page=16, dtype=None):
        width = -(-max(lengths) // page) + 1
        self.page, self.lengths = page, integers(target, lengths)
        self.table = torch.randperm(len(lengths) * width, dtype=torch.int32).view(-1, width).to(target.device)
        shape = 2, self.table.numel(), page, KV_HEADS, DIM
        self.keys, self.values = target.put(torch.full(shape, math.nan)).to(dtype)
        self.scales = {}
        if dtype is not None:
            scales = torch.full(shape[:-1], math.nan, device=target.device)
            self.scales = {"key_scales": scales[0], "value_scales": scales[1]}
        self.tokens = target.normal(2, len(lengths), max(lengths), KV_HEADS, DIM)
        places = torch.arange(max(lengths), device=target.device)
        slots = self.table[:, places // page] * page + places % page
        slots[places >= self.lengths[:, None]] = -1
        nb.append_to_cache(*self.tokens, self.keys, self.values, slots, **self.scales)

    def attend(self, query, **options):
        return nb.attention_paged(
            query, self.keys, self.values, self.table, self.lengths, **self.scales, **options
        )

    def expect(self, queries, *options):
        texts = zip(queries, *self.tokens, self.lengths.tolist(), strict=True)
        return torch.cat([attended(q, k[:length], v[:length], *options) for q, k, v, length in texts])


@pytest.mark.parametrize(("tokens", "page", "left"), [(1, 16, None), (3, 48, 100), (200, 16, None)])
def test_paged_keys_are_found(target, tokens, page, left):
    cache, query = Cache(target, [700, 0, 1, 333], page), target.normal(4, tokens, HEADS, DIM)
    out = cache.attend(query, is_causal=True, window=(left, None), backend=target.backend)
    assert error(out.flatten(0, 1), cache.expect(query, True, left)) < target.tolerance


@pytest.mark.parametrize(("lengths", "left"), [(range(0, 1600, 50), None), ([9000, 700], 1500)], ids=str)
def test_one_query_finds_its_keys_however_they_are_split(native, lengths, left):
    """On Hopper, the first case fills the card with pairs of blocks, and the second splits its window."""
    cache, query = Cache(native, list(lengths)), native.normal(len(lengths), 1, HEADS, DIM)
    out = cache.attend(query, window=(left, None))
    assert error(out.flatten(0, 1), cache.expect(query, False, left)) < native.tolerance


def test_paged_entries_may_differ_in_queries(target):
    cache, query = Cache(target, [300, 50, 333]), target.normal(201, HEADS, DIM)
    bounds = integers(target, [0, 1, 1, 201])
    out = cache.attend(query, is_causal=True, cu_seqlens_q=bounds, max_seqlen_q=200, backend=target.backend)
    assert error(out, cache.expect(query.split([1, 0, 200]), True)) < target.tolerance


@pytest.mark.parametrize("tokens", [1, 200])
def test_a_page_outside_the_cache_is_zeros(target, tokens):
    cache, query = Cache(target, [100]), target.normal(1, tokens, HEADS, DIM)
    cache.table[0, 1:3] = integers(target, [-1, LARGEST])
    cache.tokens[:, :, 16:48] = 0
    assert error(cache.attend(query, backend=target.backend)[0], cache.expect(query)) < target.tolerance


@pytest.mark.parametrize("tokens", [1, 50])
def test_an_e4m3_cache_holds_rows_as_fp8_row_does(native, tokens):
    cache = Cache(native, [700, 0, 333], dtype=torch.float8_e4m3fn)
    cache.tokens = nb.quantize(cache.tokens, "fp8_row").dequantize(torch.float32)
    query = native.normal(3, tokens, HEADS, DIM)
    assert error(cache.attend(query).flatten(0, 1), cache.expect(query)) < 2 * native.tolerance


def test_appending_skips_slots_outside_the_cache(native):
    tokens, caches = native.normal(2, 2, 3, KV_HEADS, DIM), native.put(torch.zeros(2, 1, 16, KV_HEADS, DIM))
    nb.append_to_cache(*tokens, *caches, torch.tensor([[4, 2**40, 9], [-1, 0, 16]], device=native.device))
    expected = torch.zeros_like(caches)
    expected[:, 0, [4, 9, 0]] = tokens.flatten(1, 2)[:, [0, 2, 4]]
    assert torch.equal(caches, expected)


def step(cache, query, key, value, rotation=(None,) * 5, left=-1):
    scales = cache.scales.values() or (None, None)
    return torch.ops.narrowbit.attention_step(
        query, cache.keys, cache.values, cache.table, cache.lengths, *scales, None, True, None, "exact",
        left, -1, None, None, key, value, *rotation, *rotation,
    )  # fmt: skip


def stored_bytes(cache):
    parts = cache.keys, cache.values, *cache.scales.values()
    return torch.cat([each.view(torch.uint8).flatten() for each in parts])


@pytest.mark.parametrize("dtype", [None, torch.float8_e4m3fn])
@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize(
    ("lengths", "left"),
    [([17, 0, 1, 192, 193], -1), ([700, 64], 100), ([1500], -1), ([9000, 3], -1)],
    ids=str,
)
def test_a_step_rotates_appends_and_attends(native, lengths, left, tokens, dtype):
    cache, query = Cache(native, lengths, dtype=dtype), native.normal(len(lengths), tokens, HEADS, DIM)
    key, value = native.normal(2, len(lengths), tokens, KV_HEADS, DIM)
    apart = copy.deepcopy(cache)
    quarter_turn = native.put(torch.tensor([0.0, 1.0])[:, None, None].repeat(1, tokens, DIM))
    out = step(cache, query, key, value, (None, None, *quarter_turn, "halves"), left)

    def turned(tensor):
        return torch.cat([-tensor[..., DIM // 2 :], tensor[..., : DIM // 2]], -1)

    places = cache.lengths[:, None].long() + torch.arange(-tokens, 0, device=native.device)
    slots = cache.table.gather(1, places.clamp_min(0) // cache.page) * cache.page + places % cache.page
    slots[places < 0] = -1
    nb.append_to_cache(turned(key), value, apart.keys, apart.values, slots, **apart.scales)
    assert torch.equal(stored_bytes(cache), stored_bytes(apart))
    expected = apart.attend(turned(query), is_causal=True, window=(None if left < 0 else left, None))
    assert error(out, expected) < native.tolerance


def test_a_step_skips_tokens_with_no_place(native):
    cache, query = Cache(native, [40, 40, 40]), native.normal(3, 1, HEADS, DIM)
    for stored in (cache.keys, cache.values):
        stored.nan_to_num_(1)
    cache.lengths[:2], cache.table[2, 2] = integers(native, [LARGEST, -LARGEST - 1]), LARGEST
    before, expected = stored_bytes(cache), cache.attend(query)
    assert torch.equal(step(cache, query, *native.normal(2, 3, 1, KV_HEADS, DIM)), expected)
    assert torch.equal(stored_bytes(cache), before)


@pytest.mark.parametrize("format", ["int8_row+h128", "uint4_group:64+bf16+h128"])
@pytest.mark.parametrize("lengths", [[100], [1500, 40]], ids=str)
def test_steps_in_a_graph_see_what_the_kernels_before_them_wrote(cuda, format, lengths):
    """There attention and the products around it start before their inputs are ready."""
    width = HEADS * DIM
    weights = [nb.quantize(cuda.normal(rows, width) / 16, format) for rows in (2 * width, width)]
    caches, input = [Cache(cuda, lengths) for _ in range(2)], cuda.normal(len(lengths), 1, width)
    twins = copy.deepcopy(caches)

    def run(first, second):
        hidden = input
        for cache in (first, second, second):
            heads = (
                nb.linear(hidden, weights[0]).unflatten(-1, (-1, DIM)).split([HEADS, KV_HEADS, KV_HEADS], 2)
            )
            hidden = nb.linear(step(cache, *heads).flatten(2), weights[1])
        return hidden

    run(*caches)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = run(*caches)
    for _ in range(5):
        input.normal_()
        graph.replay()
        assert torch.equal(out, run(*twins))
        for cache, twin in zip(caches, twins, strict=True):
            assert torch.equal(stored_bytes(cache), stored_bytes(twin))
            cache.lengths += 1
            twin.lengths += 1


def test_compiled_calls_append_and_attend(native):
    cache, query = Cache(native, [40, 7]), native.normal(2, 1, HEADS, DIM)
    new = native.normal(2, 2, 1, KV_HEADS, DIM)
    cache.tokens[:, :, :1] = new
    tensors, bounds = packed(native, [5, 9], [5, 9])

    def both():
        nb.append_to_cache(*new, cache.keys, cache.values, cache.table[:, :1] * cache.page)
        return cache.attend(query), nb.attention_varlen(*tensors, *bounds, 9, 9)

    paged, varlen = torch.compile(both, backend="aot_eager", fullgraph=True)()
    assert error(paged[:, 0], cache.expect(query)) < native.tolerance
    assert torch.equal(varlen, both()[1])


def test_mistakes_name_their_argument(native):
    cache, query = Cache(native, [40]), native.normal(1, 1, HEADS, DIM)
    call = {"query": query, "key_cache": cache.keys, "value_cache": cache.values}
    call |= {"block_table": cache.table, "kv_lengths": cache.lengths}
    for change, message in [
        ({"query": query[0]}, "query has shape"),
        ({"block_table": cache.table.long()}, "block_table"),
        ({"key_cache": cache.keys[:, :8], "value_cache": cache.values[:, :8]}, "page size"),
        ({"key_scales": torch.ones(1, device=native.device)}, "key_scales needs an e4m3 cache"),
        ({"kv_lengths": cache.lengths.repeat(2)}, "kv_lengths"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            nb.attention_paged(**call | change)
