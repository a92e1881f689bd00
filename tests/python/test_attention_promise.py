"""`auto`'s promise on hard data, and what keeps the recipes right behind sinks and at huge logits."""

import math
import random

import pytest
import torch
from measures import error

PROMISE = 0.06


def in_float64(query, key, value):
    key, value = key.double(), value.double()
    scale = query.shape[-1] ** -0.5
    return torch.cat(
        [(rows.double() @ key.mT * scale).softmax(-1) @ value for rows in query.split(512, -2)], -2
    )


class Head:
    """Normal queries, keys and values, with ways to make them hard."""

    def __init__(self, draw, queries, keys, dim, device):
        self.draw = draw
        self.q, self.k, self.v = (torch.randn(tokens, dim, device=device) for tokens in (queries, keys, keys))

    def between(self, low, high):
        return low * (high / low) ** self.draw.random()

    def some(self, count, most):
        return self.draw.sample(range(count), round(self.between(1, min(most, count))))

    def any(self):
        return self.draw.choice([self.q, self.k, self.v])

    def sinks(self, odds=None, at=None, size=None):
        """A few keys hold `odds` times the weight of all others."""
        keys, dim = self.k.shape
        at = at or self.some(keys, 30)
        self.q[:, 0], self.k[:, 0], self.k[at] = 4, 0, 0
        self.k[at, 0] = (math.log((odds or self.between(0.3, 300)) * keys / len(at)) + 0.5) * dim**0.5 / 4
        self.v += 0.5 * torch.randn_like(self.v[0])
        self.v[at] *= size or self.between(0.01, 2)

    def spread_logits(self):
        self.q *= self.between(0.05, 30)

    def outlying_elements(self):
        tensor = self.any()
        tensor[torch.rand_like(tensor) < self.between(1e-5, 1e-2)] *= self.between(5, 100)

    def outlying_tokens(self):
        tensor = self.any()
        tensor[self.some(len(tensor), 100)] *= self.between(2, 100)

    def wide_channels(self):
        tensor = self.any()
        tensor[:, self.some(tensor.shape[1], 8)] *= self.between(3, 100)

    def offset(self):
        tensor = self.any()
        tensor += self.between(0.3, 30) * torch.randn_like(tensor[0])

    def bias_under_rope(self):
        dim = self.q.shape[1]
        channels = [dim // 2 - 1 - each for each in self.some(dim // 8, 4)]
        for tensor, most in ((self.q, 50), (self.k, 400)):
            tensor[:, channels] += self.between(3, most)
            rates = 1e4 ** -torch.arange(0, 1, 2 / dim, device=tensor.device)
            angles = (torch.arange(len(tensor), device=tensor.device)[:, None] * rates).repeat(1, 2)
            first, second = tensor.chunk(2, -1)
            tensor.copy_(tensor * angles.cos() + torch.cat([-second, first], -1) * angles.sin())

    def repeated_tokens(self):
        kinds, noise = round(self.between(2, 60)), self.between(1e-3, 0.3)
        for tensor in self.draw.choice([[self.q], [self.k, self.v], [self.q, self.k, self.v]]):
            tensor.copy_(tensor[torch.arange(len(tensor)) % kinds] + noise * tensor)

    def values_that_cancel(self):
        self.q *= self.between(0.01, 1)
        self.v -= self.v.mean(0)

    def local_weights(self):
        """Neighbouring tokens are alike, and a query attends to its own neighbourhood."""
        knots = torch.randn(1, self.q.shape[1], round(self.between(8, 200)), device=self.q.device)
        strength = self.between(0.5, 2)
        for tensor in (self.q, self.k):
            tensor += strength * torch.nn.functional.interpolate(knots, len(tensor), mode="linear")[0].T


HARDSHIPS = [
    Head.sinks, Head.spread_logits, Head.outlying_elements, Head.outlying_tokens, Head.wide_channels,
    Head.offset, Head.bias_under_rope, Head.repeated_tokens, Head.values_that_cancel, Head.local_weights,
]  # fmt: skip


def stacked(heads, dtype):
    largest = torch.finfo(dtype).max
    return [
        torch.stack([getattr(head, name) for head in heads])[None].clamp(-largest, largest).to(dtype)
        for name in "qkv"
    ]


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
