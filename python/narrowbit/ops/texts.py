"""Attention on packed texts and paged caches, and appending to those caches. Tokens come before heads."""

from typing import Any

import torch
from torch import Tensor

from narrowbit import _C
from narrowbit.errors import allow_tensors, require_tensors
from narrowbit.ops import operators
from narrowbit.ops.functional import window_sides

Window = tuple[int | None, int | None] | None


def _outputs(query: Tensor, value: Tensor, return_lse: bool) -> tuple[Tensor, Tensor]:
    *batch, tokens, heads, _ = query.shape
    lse = query.new_empty((*batch, heads, tokens) if return_lse else (0,), dtype=torch.float32)
    return query.new_empty((*batch, tokens, heads, value.shape[-1])), lse


def _fake(query: Tensor, _key: Tensor, value: Tensor, *operands: Any) -> tuple[Tensor, Tensor]:
    return _outputs(query, value, operands[-1])


def _varlen(query: Tensor, key: Tensor, value: Tensor, *operands: Any) -> tuple[Tensor, Tensor]:
    *options, return_lse = operands
    out, lse = _outputs(query, value, return_lse)
    unpaged = (None,) * 4
    _C.attention_of_texts(out, lse[None] if return_lse else None, query, key, value, *unpaged, *options)
    return out, lse


def _paged(query: Tensor, key: Tensor, value: Tensor, *operands: Any) -> tuple[Tensor, Tensor]:
    table, lengths, key_scales, value_scales, bounds, longest, *options, return_lse = operands
    out, lse = _outputs(query, value, return_lse)
    _C.attention_of_texts(
        out, (lse if bounds is None else lse[None]) if return_lse else None, query, key, value, table,
        lengths, key_scales, value_scales, bounds, None, longest, 0, *options,
    )  # fmt: skip
    return out, lse


def _step_output(query: Tensor, _key_cache: Tensor, value_cache: Tensor, *_: Any) -> Tensor:
    return query.new_empty((*query.shape[:-1], value_cache.shape[-1]))


def _step(*operands: Any) -> Tensor:
    out, unpacked = _step_output(*operands), (None, None, 0, 0)
    _C.attention_of_texts(out, None, *operands[:7], *unpacked, *operands[7:])
    return out


_OPTIONS = (
    "Tensor? sinks, bool is_causal, float? scale, str recipe, SymInt window_left, SymInt window_right,"
    " float? softcap, str? backend"
)
operators.define(
    "attention_varlen(Tensor query, Tensor key, Tensor value, Tensor cu_seqlens_q, Tensor cu_seqlens_k,"
    f" SymInt max_seqlen_q, SymInt max_seqlen_k, {_OPTIONS}, bool return_lse) -> (Tensor, Tensor)",
    _varlen,
    _fake,
    guard=True,
)
operators.define(
    "attention_paged(Tensor query, Tensor key_cache, Tensor value_cache, Tensor block_table,"
    " Tensor kv_lengths, Tensor? key_scales, Tensor? value_scales, Tensor? cu_seqlens_q,"
    f" SymInt max_seqlen_q, {_OPTIONS}, bool return_lse) -> (Tensor, Tensor)",
    _paged,
    _fake,
    guard=True,
)
# attention_paged that first writes `key` and `value` as each entry's last tokens. It rotates those keys
# and the queries, as rotated_attention does.
operators.define(
    "attention_step(Tensor query, Tensor(a!) key_cache, Tensor(b!) value_cache, Tensor block_table,"
    f" Tensor kv_lengths, Tensor(c!)? key_scales, Tensor(d!)? value_scales, {_OPTIONS}, Tensor key,"
    f" Tensor value, {operators.ROTATIONS}) -> Tensor",
    _step,
    _step_output,
)
operators.define(
    "append(Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache, Tensor slots,"
    " Tensor(c!)? key_scales, Tensor(d!)? value_scales, str? backend) -> ()",
    _C.append,
    lambda *_: None,
)


def _require_axes(axes: str, **tensors: Tensor) -> None:
    require_tensors(**tensors)
    for name, tensor in tensors.items():
        if tensor.ndim != axes.count(",") + 1:
            raise ValueError(f"{name} has shape {list(tensor.shape)}; expected [{axes}]")


def attention_varlen(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    window: Window = None,
    sinks: Tensor | None = None,
    softcap: float | None = None,
    recipe: str = "exact",
    return_lse: bool = False,
    backend: str | None = None,
) -> Any:
    """Attention within each of several texts that lie end to end. Other arguments are as in `attention`.

    Args:
        query: Of shape [tokens, heads, dim]. Tokens outside every text give zeros.
        key: Of shape [tokens, kv_heads, dim].
        value: Of shape [tokens, kv_heads, value_dim].
        cu_seqlens_q: int32, where each text's queries start, and then where the last text's end.
        cu_seqlens_k: The same for the keys.
        max_seqlen_q: The longest text's queries. It only guides the choice of a kernel, as does the next.
        max_seqlen_k: The longest text's keys.
        is_causal: A text's last query sits at its last key, here and for `window`.
        return_lse: Also returns the log-sum-exp, of shape [heads, tokens].
    """
    _require_axes("tokens, heads, dim", query=query, key=key, value=value)
    require_tensors(cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
    allow_tensors(sinks=sinks)
    tensors = query, key, value, cu_seqlens_q, cu_seqlens_k
    out, lse = (_varlen if operators.is_direct(*tensors, sinks) else torch.ops.narrowbit.attention_varlen)(
        *tensors, max_seqlen_q, max_seqlen_k, sinks, is_causal, scale, recipe, *window_sides(window), softcap,
        backend, return_lse,
    )  # fmt: skip
    return (out, lse) if return_lse else out


def attention_paged(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    kv_lengths: Tensor,
    *,
    is_causal: bool = False,
    key_scales: Tensor | None = None,
    value_scales: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    max_seqlen_q: int | None = None,
    scale: float | None = None,
    window: Window = None,
    sinks: Tensor | None = None,
    softcap: float | None = None,
    recipe: str = "exact",
    return_lse: bool = False,
    backend: str | None = None,
) -> Any:
    """Attention over keys and values that lie in pages. Other arguments are as in `attention`.

    Args:
        query: Of shape [batch, tokens, heads, dim], or [tokens, heads, dim] with `cu_seqlens_q`.
        key_cache: Of shape [pages, page size, kv_heads, dim], in the query's type or in e4m3. A page holds
            a multiple of 16 tokens.
        value_cache: Likewise.
        block_table: int32 [batch, most pages]. A number outside the cache stands for a page of zeros.
        kv_lengths: int32 [batch], the new tokens included.
        is_causal: An entry's last query sits at its last key, here and for `window`.
        key_scales: For e4m3, f32 that broadcasts to [pages, page size, kv_heads]. None is 1.
        value_scales: Likewise.
        cu_seqlens_q: As in `attention_varlen`, for entries with different numbers of queries.
        max_seqlen_q: Likewise.
        return_lse: Also returns the log-sum-exp, of shape [batch, heads, tokens] or [heads, tokens].
    """
    _require_axes("batch, tokens, heads, dim" if cu_seqlens_q is None else "tokens, heads, dim", query=query)
    _require_axes("pages, page size, kv_heads, dim", key_cache=key_cache, value_cache=value_cache)
    require_tensors(block_table=block_table, kv_lengths=kv_lengths)
    allow_tensors(key_scales=key_scales, value_scales=value_scales, cu_seqlens_q=cu_seqlens_q, sinks=sinks)
    if max_seqlen_q is not None and cu_seqlens_q is None:
        raise ValueError("max_seqlen_q needs cu_seqlens_q")
    scales = (
        each if each is None else each[(None,) * (3 - each.ndim)] for each in (key_scales, value_scales)
    )
    tensors: tuple[Any, ...] = query, key_cache, value_cache, block_table, kv_lengths, *scales, cu_seqlens_q
    out, lse = (_paged if operators.is_direct(*tensors, sinks) else torch.ops.narrowbit.attention_paged)(
        *tensors, max_seqlen_q or 0, sinks, is_causal, scale, recipe, *window_sides(window), softcap, backend,
        return_lse,
    )  # fmt: skip
    return (out, lse) if return_lse else out


def append_to_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
    *,
    key_scales: Tensor | None = None,
    value_scales: Tensor | None = None,
    backend: str | None = None,
) -> None:
    """Writes new keys and values into the caches of `attention_paged`.

    Args:
        key: Of shape [batch, tokens, kv_heads, dim].
        value: Likewise.
        key_cache: Of shape [pages, page size, kv_heads, dim], in the key's type or in e4m3.
        value_cache: Likewise.
        slots: int32 or int64 [batch, tokens]: each token's page times the page size, plus its place in that
            page. A slot outside the cache is skipped. No two tokens may share one.
        key_scales: For e4m3, f32 [pages, page size, kv_heads]. It gets each new row's scale.
        value_scales: Likewise.
        backend: The back end that must run the call. None takes the best.
    """
    _require_axes("batch, tokens, kv_heads, dim", key=key, value=value)
    require_tensors(key_cache=key_cache, value_cache=value_cache, slots=slots)
    allow_tensors(key_scales=key_scales, value_scales=value_scales)
    torch.ops.narrowbit.append(
        key.detach(), value.detach(), key_cache, value_cache, slots, key_scales, value_scales, backend
    )
