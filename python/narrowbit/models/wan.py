"""diffusers' Wan block with one pass for each step between its layers.

Its own code makes an f32 copy at every step, and defines RoPE where no view can reach. So its forward is
repeated here, and runs only while the library's own would do nothing else.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from narrowbit import ops
from narrowbit.models import stand_ins
from narrowbit.models.attention import run_within
from narrowbit.models.normed import Norm, Normed
from narrowbit.models.views import KnownCode, is_bare, is_unhooked, view_of

_MODULE = "diffusers.models.transformers.transformer_wan"
BLOCK = KnownCode(
    f"{_MODULE}.WanTransformerBlock",
    "ndim scale_shift_table unsqueeze float chunk squeeze norm1 type_as attn1 norm2 attn2 norm3 ffn",
)
_ATTENTION = KnownCode(f"{_MODULE}.WanAttention", "processor")
_PROCESSOR = KnownCode(
    f"{_MODULE}.WanAttnProcessor",
    "add_k_proj shape _get_qkv_projections norm_q norm_k unflatten heads torch Tensor flatten type_as to_out"
    " _get_added_kv_projections norm_added_k dispatch_attention_fn _attention_backend _parallel_config",
    "__call__",
)


def _rotate(norm: Norm, heads: int, cos: Tensor, sin: Tensor, tokens: Tensor) -> Tensor:
    _, epsilon, weight, _ = norm
    split = torch.unflatten(tokens, 2, (heads, -1)).transpose(1, 2)
    return ops.rotate(split, weight, epsilon, cos, sin, "interleaved").transpose(1, 2).flatten(2)


def _attend_to_itself(attention: Any, normed: Tensor, rope: Any) -> Any:
    """Where it can, it has the norms of the queries and keys apply RoPE too, and gives the processor none."""
    known = _ATTENTION.runs(attention) and _PROCESSOR.runs(attention.processor) and is_bare(attention)
    scope = attention.__dict__.get("narrowbit_scope")
    if (
        not known
        or rope is None
        or not all(is_unhooked(attention._modules[name]) for name in ("to_q", "to_k"))
    ):
        return attention(normed, None, None, rope)
    norms = {name: stand_ins.norm_of(attention._modules[name], normed) for name in ("norm_q", "norm_k")}
    cos, sin = rope
    shape = 1, normed.shape[1], 1, normed.shape[2] // attention.heads
    fit = stand_ins.are_plain(cos, sin) and (cos.shape, sin.shape, cos.dtype) == (shape, shape, sin.dtype)
    if not fit or not all(
        norm and norm[0] == "rms" and norm[2] is not None and norm[3] is None for norm in norms.values()
    ):
        return attention(normed, None, None, rope)

    tables = cos[:, :, 0, 0::2].repeat_interleave(2, 2), sin[:, :, 0, 1::2].repeat_interleave(2, 2)
    rotations = {
        name: functools.partial(_rotate, norm, attention.heads, *tables)
        for name, norm in norms.items()
        if norm
    }
    return run_within(scope, type(attention).forward, view_of(attention, rotations), normed, None, None, None)


def _add_gated(hidden: Tensor, change: Tensor, gate: Tensor) -> Tensor:
    return torch.addcmul(hidden, change, gate, out=torch.empty_like(hidden))


def forward(block: nn.Module, *args: Any, **kwargs: Any) -> Tensor | None:
    """The block's result, or None if its own code must run."""
    if len(args) != 4 or kwargs or torch.is_grad_enabled():
        return None
    hidden, context, embedding, rope = args
    children: dict[str, Any] = block._modules
    table: Any = block.scale_shift_table
    if not (stand_ins.are_plain(hidden, embedding, table) and hidden.ndim == 3):
        return None
    batch, tokens, width = hidden.shape
    first, second, third = (stand_ins.norm_of(children[name], hidden) for name in ("norm1", "norm2", "norm3"))
    if not (first and second and third) or embedding.shape not in (
        (batch, 6, width),
        (batch, tokens, 6, width),
    ):
        return None

    terms = (
        (table + embedding.float())
        .reshape(batch, embedding.shape[1] if embedding.ndim == 4 else 1, 6, width)
        .unbind(2)
    )
    shift, scale, gate, ffn_shift, ffn_scale, ffn_gate = terms
    result = stand_ins.Deferral(block).result
    attended = _attend_to_itself(children["attn1"], result(Normed(hidden, first, (scale, shift))), rope)
    hidden = _add_gated(hidden, attended, gate)
    hidden = hidden + children["attn2"](result(Normed(hidden, second)), context, None, None)
    normed = result(Normed(hidden, third, (ffn_scale, ffn_shift)))
    return _add_gated(hidden, children["ffn"](normed), ffn_gate)
