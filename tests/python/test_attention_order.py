"""Under causality or a window, `auto` keeps its promise, and later tokens change no earlier result."""

import math
import random

import pytest
import torch
from hard_heads import HARDSHIPS, PROMISE, Head, in_float64, stacked
from measures import error

# Queries, keys and options. Each is long enough for 8 bits.
CALLS = {
    "causal": (13001, 13001, {"is_causal": True}),
    "chunk": (4500, 9001, {"is_causal": True, "causal_align": "bottom_right"}),
    "sliding": (16384, 16384, {"is_causal": True, "window": (9000, None)}),
    "two-sided": (12000, 12000, {"window": (4000, 4000)}),
}
SPOILS = {
    "others": lambda each: each.normal_(),
    "larger": lambda each: each.mul_(30),
    "huge": lambda each: each.mul_(1e4).clamp_(-6e4, 6e4),
    "largest": lambda each: each.sign_().mul_(torch.finfo(each.dtype).max),
    "zeros": lambda each: each.zero_(),
}


def first_key_after(call, query):
    """The first key that no query before this one sees."""
    queries, keys, options = CALLS[call]
    shift = keys - queries if options.get("causal_align") else 0
    return query + shift + (options.get("window", (None, None))[1] or 0)


def operands(cuda, call, dim):
    queries, keys, _ = CALLS[call]
    return [
        torch.randn(2, heads, tokens, dim, device="cuda", dtype=cuda.dtype)
        for heads, tokens in ((4, queries), (2, keys), (2, keys))
    ]


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("dim", [64, 80, 128])
def test_auto_takes_8_bits_for_the_far_keys(cuda, call, dim):
    tensors, options = operands(cuda, call, dim), CALLS[call][2] | {"enable_gqa": True, "return_lse": True}
    auto, auto_lse = cuda.attention(*tensors, recipe="auto", **options)
    exact, exact_lse = cuda.attention(*tensors, **options)
    assert error(auto[:, :, :384], exact[:, :, :384]) < 5e-3
    for head, right in zip(auto.flatten(0, 1), exact.flatten(0, 1), strict=True):
        assert error(head[-500:], right[-500:]) == pytest.approx(0.038, rel=0.1)
    assert (auto_lse - exact_lse).abs().max() < 0.05


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(("dim", "dtype"), [(64, torch.float16), (128, torch.bfloat16)])
@pytest.mark.parametrize("recipe", ["exact", "auto"])
def test_later_tokens_change_no_earlier_bit(cuda, call, dim, dtype, recipe):
    query, key, value = (each.to(dtype) for each in operands(cuda, call, dim))
    query[1] *= 4  # so that references move often
    options = CALLS[call][2] | {"enable_gqa": True, "return_lse": True, "recipe": recipe}
    before = cuda.attention(query, key, value, **options)
    for kept in (5, 383, 389, 1283, 4100):
        for name, spoil in SPOILS.items():
            spoilt = [each.clone() for each in (query, key, value)]
            for each, first in zip(spoilt, [kept, *2 * [first_key_after(call, kept)]], strict=True):
                spoil(each[:, :, first:])
            for found, expected in zip(cuda.attention(*spoilt, **options), before, strict=True):
                assert torch.equal(found[:, :, :kept], expected[:, :, :kept]), (kept, name)


@pytest.mark.parametrize("aligned", [True, False], ids=["hopper", "any card"])
@pytest.mark.parametrize("size", [4, 1e4])
def test_a_later_query_moves_no_reference_of_an_earlier_one(cuda, aligned, size):
    query, key, value = (cuda.normal(1, 8, 1000, 136 if aligned else 129)[..., :128] for _ in range(3))
    before = cuda.attention(query, key, value, is_causal=True)
    query[:, :, 901:] *= size
    assert torch.equal(cuda.attention(query, key, value, is_causal=True)[:, :, :901], before[:, :, :901])


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("token", [100, 5000, 13000])
@pytest.mark.parametrize(("tensor", "reach"), [(0, 0), (1, 0), (2, 256)])
def test_a_later_nan_stays_near_its_token(cuda, dim, token, tensor, reach):
    """A hidden value is multiplied by zero, as in PyTorch, so it reaches the rows that share its tile."""
    tensors, options = operands(cuda, "causal", dim), {"is_causal": True, "enable_gqa": True}
    before = cuda.attention(*tensors, recipe="auto", **options)
    tensors[tensor][:, :, token] = math.nan
    auto, exact = (cuda.attention(*tensors, recipe=recipe, **options) for recipe in ("auto", "exact"))
    kept = max(token - reach, 0)
    assert torch.equal(auto[:, :, :kept], before[:, :, :kept])
    assert torch.equal(auto[:, :, token:].isnan(), exact[:, :, token:].isnan())


@pytest.mark.parametrize("dim", [64, 128])
def test_auto_computes_the_rest_exactly_from_a_row_in_doubt(cuda, dim):
    tensors, options = operands(cuda, "causal", dim), {"is_causal": True, "enable_gqa": True}
    tensors[0][1, 2, 5003] *= 1e3
    auto, exact = (cuda.attention(*tensors, recipe=recipe, **options) for recipe in ("auto", "exact"))
    assert error(auto[1, 2, 5002], exact[1, 2, 5002]) > 0.02
    assert error(auto[1, 2, 5003:], exact[1, 2, 5003:]) < 5e-3
    assert error(auto[1, 3, 5003:], exact[1, 3, 5003:]) > 0.02


@pytest.mark.parametrize("causal_align", ["top_left", "bottom_right"])
def test_auto_reads_nothing_past_the_lengths(cuda, causal_align):
    query, key, value = (cuda.normal(4, 2, 13001, 128) for _ in range(3))
    lengths = [13001, 7003, 300, 0]
    for entry, length in enumerate(lengths):
        key[entry, :, length:] = value[entry, :, length:] = math.nan
    options = {"causal_align": causal_align, "kv_lengths": torch.tensor(lengths).int().cuda()}
    auto, exact = (
        cuda.attention(query, key, value, is_causal=True, recipe=recipe, **options)
        for recipe in ("auto", "exact")
    )
    assert 0.01 < error(auto[0], exact[0]) < PROMISE
    for entry in (1, 2, 3):
        assert error(auto[entry], exact[entry]) < PROMISE


@pytest.mark.parametrize("seed", range(16))
def test_auto_keeps_its_promise(cuda, seed):
    """Half of the heads are easy up to some token, and hard only from there on."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    queries, keys, options = CALLS[draw.choice(list(CALLS))]
    dim = draw.choice([64, 128])
    heads = [Head(draw, queries, keys, dim, "cuda") for _ in range(8)]
    hardships = [draw.sample(HARDSHIPS, draw.choice([1, 1, 2, 3])) for _ in heads]
    for index, (head, chosen) in enumerate(zip(heads, hardships, strict=True)):
        for hardship in chosen:
            hardship(head)
        hard_tokens = draw.randrange(1, queries) if index % 2 else keys
        for each in (head.q, head.k, head.v):
            each[:-hard_tokens].normal_()
    tensors = stacked(heads, draw.choice([torch.bfloat16, torch.float16]))
    auto, exact = (cuda.attention(*tensors, recipe=recipe, **options) for recipe in ("auto", "exact"))
    for head, chosen in enumerate(hardships):
        expected = in_float64(*(each[0, head] for each in tensors), **options)
        # Values can cancel so far that weights in 16 bits are too coarse.
        bound = max(PROMISE, 2 * error(exact[0, head], expected))
        assert error(auto[0, head], expected) < bound, [hardship.__name__ for hardship in chosen]
