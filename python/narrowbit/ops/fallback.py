"""Attention in PyTorch, for an optimized model's calls that no kernel takes."""

import math

import torch
from torch import Tensor


def rotate_in_pytorch(
    heads: Tensor,
    weight: Tensor | None,
    epsilon: float | None,
    cos: Tensor | None,
    sin: Tensor | None,
    pairing: str | None,
) -> Tensor:
    """RMSNorm over as many of a token's elements as `weight` has, then RoPE."""
    tokens = heads.transpose(1, 2).float()
    if weight is not None:
        spans = tokens.reshape(-1, len(weight))
        tokens = torch.rms_norm(spans, weight.shape, weight.float(), epsilon).view(tokens.shape)
    if cos is not None and sin is not None:
        shape, axis = ((2, -1), -2) if pairing == "halves" else ((-1, 2), -1)
        first, second = torch.unflatten(tokens, -1, shape).unbind(axis)
        turned = torch.stack([-second, first], axis).flatten(-2)
        tokens = tokens * cos.unsqueeze(-2) + turned * sin.unsqueeze(-2)
    return tokens.transpose(1, 2).to(heads.dtype)


def as_one_mask(
    query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool, align: str, left: int, right: int
) -> tuple[Tensor | None, bool]:
    """A mask and an `is_causal` that SDPA takes. A window's side is open if it is negative."""
    if left < 0 and right < 0 and not (is_causal and (mask is not None or align != "top_left")):
        return mask, is_causal
    queries, keys = query.shape[2], key.shape[2]
    offset = 0 if align == "top_left" else keys - queries
    visible = query.new_ones((queries, keys), dtype=torch.bool)
    if is_causal or right >= 0:
        visible = visible.tril(offset + (0 if is_causal else right))
    if left >= 0:
        visible = visible.triu(offset - left)
    if mask is None or mask.dtype == torch.bool:
        return visible if mask is None else visible & mask, False
    return torch.where(visible, mask, -math.inf), False


def attend_in_pytorch(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    sinks: Tensor | None,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    softcap: float | None,
    dropout_p: float = 0.0,
) -> Tensor:
    """Has the options that models use: no lengths, windows or bottom_right."""
    if sinks is None and softcap is None:
        return torch.nn.functional.scaled_dot_product_attention(
            query, key, value, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )

    key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], 1) for part in (key, value))
    scores = (query @ key.mT).float() * (query.shape[-1] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if is_causal:
        scores = scores.masked_fill(scores.new_ones(scores.shape[2:], dtype=torch.bool).triu(1), -math.inf)
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    total = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        total = torch.logaddexp(total, sinks[:, None, None])
    weights = (scores - total.masked_fill(total == -math.inf, 0)).exp()
    return torch.dropout(weights, dropout_p, train=True).to(value.dtype) @ value
