"""ComfyUI's hook for attention."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from narrowbit.errors import require_choice
from narrowbit.layers.attention import attend_with
from narrowbit.layers.settings import AttentionSettings
from narrowbit.ops.recipes import RECIPES

_KNOWN = {"scale", "enable_gqa", "low_precision_attention", "transformer_options", "_inside_attn_wrapper"}


def _attend(
    recipe: str,
    original: Callable[..., Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    heads: int,
    mask: Tensor | None = None,
    attn_precision: torch.dtype | None = None,
    skip_reshape: bool = False,
    skip_output_reshape: bool = False,
    **options: Any,
) -> Tensor:
    """Tensors are [batch, tokens, heads * dim] unless a flag skips that."""
    out = None
    if options.keys() <= _KNOWN:
        if attn_precision == torch.float32 or options.get("low_precision_attention") is False:
            recipe = "exact"
        query, key, value = q, k, v
        if not skip_reshape:  # K and V may have fewer heads
            query, key, value = (
                torch.unflatten(x, 2, (-1, q.shape[2] // heads)).transpose(1, 2) for x in (q, k, v)
            )
        per_head = mask[:, None] if mask is not None and mask.ndim == 3 else mask
        scale, shared = options.get("scale"), options.get("enable_gqa", False)
        if not (torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v))):
            out = attend_with(
                AttentionSettings(recipe), query, key, value, per_head, scale=scale, enable_gqa=shared
            )
    if out is None:
        flags = {"skip_reshape": skip_reshape, "skip_output_reshape": skip_output_reshape}
        return original(q, k, v, heads, mask=mask, attn_precision=attn_precision, **flags, **options)
    return out if skip_output_reshape else out.transpose(1, 2).flatten(2)


def route_attention(patcher: Any, recipe: str) -> None:
    """Sends a model's attention to narrowbit. Training, and options that we do not know, stay ComfyUI's."""
    require_choice("recipe", recipe, RECIPES)
    hook = functools.partial(_attend, recipe)
    patcher.model_options["transformer_options"]["optimized_attention_override"] = hook
