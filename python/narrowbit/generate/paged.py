"""A decoding step's attention over pages.

A model updates its cache, and hands the result and a mask to its attention function. In a paged step both are
tokens that only our attention function can use: it writes the new keys and values, and attends to the pages.
A model that computes anything with either fails at once, and is then given a dense cache.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrowbit.layers.attention import current_recipe
from narrowbit.layers.settings import AttentionSettings

GAPS_IN_A_WINDOW = "it has a sliding window, and padding between its tokens"
# Within a paged step: whether a window may be counted in the tokens that the pages hold.
_takes_windows: ContextVar[bool | None] = ContextVar("paged_step", default=None)


class Pages(NamedTuple):
    """One layer of a cache, as `attention_paged` takes it. The lengths count each row's new token."""

    keys: Tensor
    values: Tensor
    key_scales: Tensor | None
    value_scales: Tensor | None
    table: Tensor
    lengths: Tensor
    window: int | None
    """If not None, older tokens are gone."""


class NewTokens:
    """What updating a paged layer gives, for both the keys and the values."""

    def __init__(self, pages: Pages, keys: Tensor, values: Tensor) -> None:
        self.pages, self.new = pages, (keys, values)


class PlainMask(NamedTuple):
    """A mask that hides only padding, later tokens, and those before a window."""

    window: int | None


@contextlib.contextmanager
def paged_step(takes_windows: bool) -> Iterator[None]:
    """Within it, the model's masks are `PlainMask`s."""
    outer = _takes_windows.get()
    try:
        _takes_windows.set(takes_windows)
        yield
    finally:
        _takes_windows.set(outer)


def plain_mask(options: dict[str, Any]) -> PlainMask | None:
    """The mask that transformers asks for with these options. None outside a paged step."""
    if torch.compiler.is_compiling() or (takes_windows := _takes_windows.get()) is None:
        return None
    window = options.get("local_size")
    # transformers allows the skip only if it has laid nothing over the pattern.
    if not options.get("allow_is_causal_skip"):
        raise NotImplementedError("its mask is more than causal")
    if window is not None and getattr(options.get("config"), "attention_chunk_size", None) is not None:
        raise NotImplementedError("its attention is in chunks")
    if window is not None and not takes_windows:
        raise NotImplementedError(GAPS_IN_A_WINDOW)
    return PlainMask(window)


def attend(
    settings: AttentionSettings | None, query: Tensor, tokens: NewTokens, mask: Any, options: dict[str, Any]
) -> Tensor:
    """Takes a query of [batch, heads, 1, dim], and gives [batch, 1, heads, dim]."""
    pages, (keys, values), sinks = tokens.pages, tokens.new, options.get("s_aux")
    if settings is None or options.get("dropout") or options.get("position_bias") is not None:
        raise NotImplementedError("its attention is left to PyTorch, or has dropout or a bias")
    if not isinstance(mask, PlainMask) or (pages.window is not None and pages.window != mask.window):
        raise NotImplementedError("its attention has a mask of its own")
    return torch.ops.narrowbit.attention_step.default(  # type: ignore[no-any-return]
        query.transpose(1, 2), pages.keys, pages.values, pages.table, pages.lengths, pages.key_scales,
        pages.value_scales, None if sinks is None else sinks.float().reshape(-1), False,
        options.get("scaling"), current_recipe() or settings.recipe,
        -1 if mask.window is None else mask.window - 1, -1, options.get("softcap"), settings.backend,
        keys.transpose(1, 2), values.transpose(1, 2), *[None] * 10,
    )  # fmt: skip
