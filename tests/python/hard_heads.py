"""Heads of attention that are hard on 8 bits, and their right results."""

import math

import torch

PROMISE = 0.06


def in_float64(query, key, value, is_causal=False, causal_align="top_left", window=(None, None)):
    key, value = key.double(), value.double()
    queries, keys = query.shape[-2], key.shape[-2]
    left, right = (math.inf if side is None else side for side in window)
    shift = keys - queries if causal_align == "bottom_right" else 0
    parts = []
    for rows in torch.arange(queries, device=query.device).split(512):
        ahead = torch.arange(keys, device=query.device) - (rows + shift)[:, None]
        scores = query[..., rows, :].double() @ key.mT * query.shape[-1] ** -0.5
        scores.masked_fill_((ahead < -left) | (ahead > (0 if is_causal else right)), -math.inf)
        parts.append(scores.softmax(-1) @ value)
    return torch.cat(parts, -2)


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
