"""`auto`'s promise on hard data, and what keeps the recipes right behind sinks and at huge logits."""

import math
import random

import pytest
import torch
from hard_heads import HARDSHIPS, PROMISE, Head, in_float64, stacked
from measures import error


def drawn_call(seed, device):
    """Tensors whose heads each have their own hardships, and the names of those."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    dim, keys = draw.choice([64, 128]), 131072 if seed % 8 == 0 else round(4096 * 32 ** draw.random() ** 2)
    queries, count = (draw.randrange(4096, 6000), 8) if device == "cuda" else (16, 1)
    heads = [Head(draw, queries, keys, dim, device) for _ in range(count)]
    hardships = [draw.sample(HARDSHIPS, draw.choice([1, 1, 2, 3])) for _ in heads]
    for head, chosen in zip(heads, hardships, strict=True):
        for hardship in chosen:
            hardship(head)
    names = [[hardship.__name__ for hardship in chosen] for chosen in hardships]
    return stacked(heads, draw.choice([torch.bfloat16, torch.float16])), names


@pytest.mark.parametrize("seed", range(16))
def test_auto_keeps_its_promise(native, seed):
    tensors, hardships = drawn_call(seed, native.device)
    out = native.attention(*tensors, recipe="auto")
    for head, names in enumerate(hardships):
        own = [each[:, head, None] for each in tensors]
        expected = in_float64(*own)
        # Values can cancel so far that weights in 16 bits are too coarse, PyTorch's as well.
        bound = max(PROMISE, 2 * error(torch.nn.functional.scaled_dot_product_attention(*own), expected))
        assert error(out[:, head, None], expected) < bound, names


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize(
    "spoil",
    [
        lambda q, k, v: q.mul_(100),
        lambda q, k, v: q[1234].mul_(1e4),
        lambda q, k, v: v[1234].mul_(1e6),
        lambda q, k, v: v.mul_(1e-25),
        lambda q, k, v: v.mul_(1e30),
        lambda q, k, v: (q.mul_(1e-20), k.mul_(1e20)),
        lambda q, k, v: k[1234].fill_(math.nan),
        lambda q, k, v: q[1234].fill_(math.nan),
    ],
)
def test_auto_computes_only_a_spoilt_head_exactly(cuda, dim, spoil):
    tensors = [cuda.normal(2, 3, 4200, dim) for _ in range(3)]
    spoil(*(each[1, 1] for each in tensors))
    auto, narrow, exact = (cuda.attention(*tensors, recipe=recipe) for recipe in ("auto", "int8", "exact"))
    assert torch.equal(auto[1, 1].isnan(), exact[1, 1].isnan())
    assert error(auto[1, 1].nan_to_num(), exact[1, 1].nan_to_num()) < 5e-3
    for other in (auto[0], exact[0]), (auto[1, ::2], exact[1, ::2]):
        assert error(*other) == pytest.approx(error(narrow[0], exact[0]), rel=0.1)


@pytest.mark.parametrize(
    ("keys", "at"), [(4096, [0]), (32760, [5000]), (75600, [0]), (32760, range(7, 32760, 1560))]
)
def test_int8_keeps_the_keys_behind_sinks(native, keys, at):
    head = Head(None, 1024 if native.device == "cuda" else 32, keys, 128, native.device)
    head.sinks(9, list(at), 0.02)
    tensors = stacked([head], torch.bfloat16)
    assert error(native.attention(*tensors, recipe="int8"), in_float64(*tensors)) < PROMISE


@pytest.mark.parametrize("queries", [1, 40])
def test_f16_keeps_the_keys_behind_a_sink(target, queries):
    head = Head(
        None, queries * (25 if target.device == "cuda" and queries > 1 else 1), 32768, 64, target.device
    )
    head.sinks(2000, [0], 1e-4)
    head.v *= 100
    tensors = stacked([head], torch.float16)
    assert error(target.attention(*tensors), in_float64(*tensors)) < 0.02


@pytest.mark.parametrize("recipe", ["int8", "fp8", "mxfp8"])
def test_a_wide_channel_of_v_spoils_no_other(native, recipe):
    query, key, value = (native.normal(1, 1, 1024, 128) for _ in range(3))
    value[..., -1] *= 1e6
    out = native.attention(query, key, value, recipe=recipe)
    assert error(out[..., :-1], in_float64(query, key, value)[..., :-1]) < PROMISE


@pytest.mark.parametrize("recipe", ["exact", "int8", "fp8", "mxfp8"])
def test_a_nan_in_a_query_reaches_its_row_alone(native, recipe):
    query, key, value = (native.normal(1, 1, 64, 64) for _ in range(3))
    query[0, 0, 5, 0] = math.nan
    out = native.attention(query, key, value, recipe=recipe)[0, 0]
    assert out[5].isnan().all()
    assert out.isnan().any(-1).sum() == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("dim", "alignment"), [(64, 0), (128, 0), (128, 1)])
@pytest.mark.parametrize("size", [60, 1e3, 1e4])
def test_exact_takes_logits_of_any_size(native, dtype, dim, alignment, size):
    """Each key comes three times, far apart, so that rows also have ties to weigh."""
    tokens = 1500 if native.device == "cuda" else 30
    query, key, value = torch.randn(3, 1, 1, 3 * tokens, dim + alignment, device=native.device)
    query, key = query[:, :, :tokens] * size, key[:, :, :tokens].repeat(1, 1, 3, 1) * size
    tensors = [each.to(dtype)[..., :dim] for each in (query, key, value)]
    assert error(native.attention(*tensors), in_float64(*tensors)) < 0.02
