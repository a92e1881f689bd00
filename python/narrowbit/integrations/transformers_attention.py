"""transformers' attention interface. Importing this registers narrowbit with it."""

import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from narrowbit import private
from narrowbit.generate import paged
from narrowbit.integrations.transformers_names import IMPLEMENTATION as IMPLEMENTATION
from narrowbit.integrations.transformers_names import OPTIMIZED as OPTIMIZED
from narrowbit.integrations.transformers_packing import attend_apart, mark_texts, same_text
from narrowbit.layers.attention import attend_with, leave_call, run_within
from narrowbit.layers.settings import AUTO, AttentionSettings
from narrowbit.ops.fallback import as_one_mask

_EVERY_MODULE = AttentionSettings(AUTO)
# The options that are applied here. A call with any other is left, unless that one is harmless.
_APPLIED = {
    "cu_seq_lens_k", "cu_seq_lens_q", "dropout", "is_causal", "position_bias", "s_aux", "scaling",
    "sliding_window", "softcap",
}  # fmt: skip
# What models hand down to every layer, and what only tunes FlashAttention.
_HARMLESS = {
    "cache_position", "deterministic", "encoder_attention_mask", "encoder_hidden_states",
    "interpolate_pos_encoding", "labels", "logits_to_keep", "max_length_k", "max_length_q",
    "mm_token_type_ids", "num_items_in_batch", "output_hidden_states", "output_router_logits",
    "position_embeddings", "position_ids", "return_dict", "seq_idx", "shift_labels", "token_type_ids",
    "use_cache",
}  # fmt: skip
_KNOWN = frozenset(_APPLIED | _HARMLESS)


class InterfaceSettings(AttentionSettings):
    """Settings whose unpickling imports this module, so that a loaded model finds the implementation."""


def _mask(*args: Any, **options: Any) -> Tensor | paged.PlainMask | None:
    """SDPA's mask. One that is only a causal window or packed texts is marked, so that no kernel reads it."""
    if (plain := paged.plain_mask(options)) is not None:
        return plain
    mask: Tensor | None = sdpa_mask(*args, **options)
    window, padding = options.get("local_size"), options.get("attention_mask")
    if mask is None or torch.compiler.is_compiling():
        return mask
    if mask.shape[-2] != mask.shape[-1] or options.get("kv_offset") != 0:
        return mask
    if mask.is_cuda and torch.cuda.is_current_stream_capturing():
        return mask
    if padding is None:
        mark_texts(mask, options.get("mask_function"))
    is_chunked = getattr(options.get("config"), "attention_chunk_size", None) is not None
    # transformers allows the skip only if it has laid nothing over the pattern.
    is_window = window is not None and options.get("allow_is_causal_skip") and not is_chunked
    if is_window and (padding is None or padding[:, : mask.shape[-1]].all()):
        vars(mask)["narrowbit_window"] = window
    return mask


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *args: Any,
    unmarked: AttentionSettings | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """`unmarked` is for a module without settings: a skipped one, or another model's."""
    settings = getattr(module, "narrowbit_attention", unmarked)
    if args:
        options.update(zip(("dropout", "scaling", "is_causal"), args, strict=False))
    unknown = [
        name for name, it in options.items() if name not in _KNOWN and it is not None and it is not False
    ]
    if isinstance(key, paged.NewTokens) and key is value and not unknown:
        return paged.attend(settings, query, key, attention_mask, options), None

    # The mask is left out when it would be plainly causal. An `if` keeps the flag a bool when compiling.
    mask, causal, window = attention_mask, False, None
    wants_causal = options.get("is_causal")
    if wants_causal is None:
        wants_causal = getattr(module, "is_causal", True)
    if wants_causal and mask is None:
        causal = True
    size = options.get("sliding_window") if mask is None else getattr(mask, "narrowbit_window", None)
    if size is not None and key.shape[2] > size:
        mask, causal, window = None, causal or mask is not None, size - 1
    # A single query is the last. Several come without a mask only if they are the first.
    align = "top_left" if query.shape[2] > 1 else "bottom_right"
    if query.shape[2] == 1:
        causal = False
    if settings is not None and not unknown:
        apart = attend_apart(settings, query, key, value, mask, causal, window, options)
        if apart is not None:
            return apart, None
    if options.get("cu_seq_lens_q") is not None:
        mask = _both(
            mask, same_text(query, key, options["cu_seq_lens_q"], options.get("cu_seq_lens_k"), causal)
        )
        causal = False

    call = query, key, value, mask, causal, align, window
    if settings is not None and unknown:
        leave_call(settings, f"it has the option {unknown[0]}")
    elif settings is not None and (out := _attend(settings, *call, options)) is not None:
        return out.transpose(1, 2).contiguous(), None
    return _leave(module, *call, options, unknown)


def _attend(
    settings: AttentionSettings,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    causal: bool,
    align: str,
    window: int | None,
    options: dict[str, Any],
) -> Tensor | None:
    """Of shape [batch, heads, queries, dim]. None: the call is left."""
    dropout, scale = options.get("dropout", 0.0), options.get("scaling")
    sinks, softcap = options.get("s_aux"), options.get("softcap")
    if (bias := options.get("position_bias")) is not None:
        mask, causal, window = _both(bias, _spelled_out(query, key, mask, causal, align, window)), False, None
    if sinks is None and softcap is None and private.function_modes():
        # A mode may replace PyTorch's attention, so it must see that call.
        mask, causal = as_one_mask(query, key, mask, causal, align, *[-1 if window is None else window] * 2)
        more = {"scale": scale, "enable_gqa": query.shape[1] != key.shape[1]}
        arguments = query, key, value, mask, dropout, causal
        return run_within(settings, F.scaled_dot_product_attention, arguments, more)  # type: ignore[no-any-return]
    return attend_with(
        settings, query, key, value, mask, dropout, causal, scale, True,
        sinks=None if sinks is None else sinks.float().reshape(-1), softcap=softcap, causal_align=align,
        window=None if window is None else (window, None if causal else window),
    )  # fmt: skip


def _leave(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    causal: bool,
    align: str,
    window: int | None,
    options: dict[str, Any],
    unknown: list[str],
) -> tuple[Tensor, Tensor | None]:
    """Runs transformers' own attention: the model's eager one, if only that takes the call's options."""
    eager = _eager_attention(module)
    beyond_sdpa = any(options.get(name) is not None for name in ("s_aux", "softcap"))
    if eager is not None and (
        beyond_sdpa
        or any(name == "output_attentions" or name in eager.__code__.co_varnames for name in unknown)
    ):
        mask = _spelled_out(query, key, mask, causal, align, window)
        if mask is not None and mask.dtype == torch.bool:
            mask = _both(query.new_zeros(()), mask)
        return eager(module, query, key, value, mask, **options)  # type: ignore[no-any-return]
    if window is not None:
        mask = _spelled_out(query, key, mask, causal, align, window)
    return sdpa_attention_forward(module, query, key, value, mask, **options)  # type: ignore[no-any-return]


def _eager_attention(module: nn.Module) -> Callable[..., Any] | None:
    for kind in type(module).__mro__:
        if (eager := getattr(sys.modules[kind.__module__], "eager_attention_forward", None)) is not None:
            return eager  # type: ignore[no-any-return]
    return None


def _spelled_out(
    query: Tensor, key: Tensor, mask: Tensor | None, causal: bool, align: str, window: int | None
) -> Tensor | None:
    """A mask of four axes that holds the causality and the window too."""
    if not causal and window is None:
        return mask
    left = -1 if window is None else window
    visible = as_one_mask(query, key, None, False, align, left, 0 if causal else left)[0]
    return _both(mask, visible[None, None])  # type: ignore[index]


def _both(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    """The mask that does what two do. A hidden key gets the least float, as in transformers."""
    if first is None or second is None:
        return second if first is None else first
    if first.dtype == torch.bool:
        return first & second if second.dtype == torch.bool else _both(second, first)
    if second.dtype == torch.bool:
        return torch.where(second, first, torch.finfo(first.dtype).min)
    return first + second


def _attention_of_every_module(*args: Any, **options: Any) -> tuple[Tensor, Tensor | None]:
    return _attention(*args, unmarked=_EVERY_MODULE, **options)


AttentionInterface.register(IMPLEMENTATION, _attention_of_every_module)
AttentionInterface.register(OPTIMIZED, _attention)
# Without a mask function under the same name, transformers drops padding.
AttentionMaskInterface.register(IMPLEMENTATION, _mask)
AttentionMaskInterface.register(OPTIMIZED, _mask)
