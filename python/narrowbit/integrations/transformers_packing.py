"""Texts that transformers packs into one row, which it shows by their positions or by their bounds."""

import inspect
from typing import Any

import torch
from torch import Tensor

from narrowbit import private
from narrowbit.layers.attention import current_recipe, pytorch_alone_handles
from narrowbit.layers.settings import AUTO, AttentionSettings
from narrowbit.ops.recipes import recipe_name
from narrowbit.ops.texts import attention_varlen

_WIDEST_HEAD = 256


def _factors(function: Any) -> list[tuple[str, dict[str, Any]]]:
    """The mask functions that all must hold: the name of each one's maker, and what it was made from."""
    if not inspect.isfunction(function) or function.__module__ != "transformers.masking_utils":
        return [("", {})]
    maker, made_from = (
        function.__qualname__.partition(".")[0],
        dict(inspect.getclosurevars(function).nonlocals),
    )
    if maker == "remap_positions_for_packed_sequence":  # which keeps the distances within a text
        return _factors(made_from.get("mask_function"))
    if maker != "and_masks":
        return [(maker, made_from)]
    return [factor for each in made_from.get("mask_functions", [None]) for factor in _factors(each)]


def mark_texts(mask: Tensor, function: Any) -> None:
    """If a square mask only keeps causal texts apart, notes their bounds and their window on it."""
    match _factors(function):
        case [*sliding, ("causal_mask_function", _), ("packed_sequence_mask_function", made_from)]:
            texts = made_from.get("packed_sequence_mask")
        case _:
            return
    match sliding:
        case []:
            size = None
        case [("sliding_window_overlay", {"sliding_window": int(size)})]:
            pass
        case _:
            return
    if texts is not None and texts.shape == (mask.shape[0], mask.shape[-1]):
        starts = torch.diff(texts, prepend=texts[:, :1] - 1).flatten().nonzero().flatten()
        vars(mask)["narrowbit_texts"] = starts.int(), size


def attend_apart(
    settings: AttentionSettings,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    causal: bool,
    window: int | None,
    options: dict[str, Any],
) -> Tensor | None:
    """Of shape [batch, tokens, heads, dim]. None: the call has no packed texts, or needs them as a mask."""
    given, marked = options.get("cu_seq_lens_q"), getattr(mask, "narrowbit_texts", None)
    if marked is None and (given is None or mask is not None):
        return None
    batch, _, tokens, dim = query.shape
    of_keys = given if options.get("cu_seq_lens_k") is None else options["cu_seq_lens_k"]
    if (
        key.shape[2] != tokens
        or (batch > 1 and of_keys is not given)
        or options.get("position_bias") is not None
        or private.function_modes()
        or pytorch_alone_handles(query, options.get("dropout", 0.0))
        or not _has_kernel(settings, query, key, value, dim)
    ):
        return None

    starts = [torch.arange(0, batch * tokens + 1, tokens, device=query.device, dtype=torch.int32)]
    if marked is not None:
        starts.append(marked[0])
        causal, window = True, None if marked[1] is None else marked[1] - 1

    def joined(bounds: Tensor | None) -> Tensor:
        if bounds is not None and batch > 1:  # as in same_text
            bounds = bounds * (bounds[-1] == batch * tokens)
        return torch.cat(starts if bounds is None else [*starts, bounds.to(starts[0])]).sort().values

    bounds, sinks = joined(given), options.get("s_aux")
    out: Tensor = attention_varlen(
        query.transpose(1, 2).flatten(0, 1), key.transpose(1, 2).flatten(0, 1),
        value.transpose(1, 2).flatten(0, 1), bounds, bounds if of_keys is given else joined(of_keys), tokens,
        tokens, is_causal=causal, scale=options.get("scaling"), window=(window, None if causal else window),
        sinks=None if sinks is None else sinks.float().reshape(-1), softcap=options.get("softcap"),
        recipe=current_recipe() or settings.recipe, backend=settings.backend,
    )  # fmt: skip
    return torch.unflatten(out, 0, (batch, tokens))


def _has_kernel(settings: AttentionSettings, query: Tensor, key: Tensor, value: Tensor, dim: int) -> bool:
    if not query.dtype == key.dtype == value.dtype or max(dim, value.shape[3]) > _WIDEST_HEAD:
        return False
    if settings.backend not in (None, query.device.type) or torch.is_autocast_enabled(query.device.type):
        return False
    exact = recipe_name(current_recipe() or settings.recipe) in (AUTO, "exact")
    return query.is_cpu or (exact and query.dtype != torch.float32)


def same_text(query: Tensor, key: Tensor, queries: Tensor, keys: Tensor | None, causal: bool) -> Tensor:
    """The mask of packed texts with these bounds, which run on through the batch."""

    def texts_and_places(tokens: Tensor, bounds: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's text, and its place from that text's end."""
        batch, _, count, _ = tokens.shape
        places = torch.arange(batch * count, device=tokens.device).view(batch, 1, count)
        # Bounds that leave out the padding of a batch mean nothing here: each row is then one text.
        ends = torch.cat([bounds[1:].to(places), places.new_full((1,), batch * count)])
        texts = torch.bucketize(places, ends, right=True)
        applies = (ends[-2] == batch * count) | (batch == 1)
        return texts * applies, torch.where(applies, places - ends[texts], places % count - count)

    query_texts, query_places = texts_and_places(query, queries)
    key_texts, key_places = texts_and_places(key, queries if keys is None else keys)
    visible = query_texts[..., None] == key_texts[..., None, :]
    return visible & (query_places[..., None] >= key_places[..., None, :]) if causal else visible
