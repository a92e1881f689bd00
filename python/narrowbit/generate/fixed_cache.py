"""Caches of a fixed size, whose addresses a recording may keep. Their length is on the device.

A paged cache leaves padding out, and holds a sliding window in a ring. A dense one holds every token in its
place, and leaves the rest to the model's mask.
"""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin

from narrowbit.generate import lending
from narrowbit.generate.lending import Shape
from narrowbit.generate.paged import NewTokens, Pages, paged_step
from narrowbit.graph.caches import write_at
from narrowbit.ops.texts import append_to_cache

DENSE, PAGED, FP8 = "dense", "paged", "fp8"
# On CUDA, attention divides its work by how far its table reaches, since the length is on the device. It
# needs no second launch within the short reach. The middle one spares most steps that launch, but matters
# only to a batch with so few KV heads in all.
_SHORT_REACH, _MIDDLE_REACH, _FEW_HEADS = 512, 2048, 8


class _Layer(CacheLayerMixin):  # type: ignore[misc]
    def __init__(self, is_sliding: bool, seen: Tensor, capacity: int) -> None:
        super().__init__()
        self.is_initialized, self.is_sliding = True, is_sliding
        self._seen, self._capacity = seen, capacity

    def get_seq_length(self) -> Tensor:
        return self._seen

    def get_mask_sizes(self, _: Any) -> tuple[int, int]:
        return self._capacity, 0

    def get_max_length(self) -> int:
        return self._capacity

    get_max_cache_shape = get_max_length

    def lazy_initialization(self, *_: Any) -> None:
        """It has its tensors from the start."""


class _DenseLayer(_Layer):
    is_compileable = True

    def __init__(self, shape: Shape, seen: Tensor, capacity: int) -> None:
        super().__init__(shape.window is not None, seen, capacity)
        self.narrowbit_position = seen
        self.keys, self.values = (_room(shape, capacity, dim) for dim in (shape.key_dim, shape.value_dim))

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return write_at(self.narrowbit_position, self.keys, self.values, key_states, value_states)

    def write(self, _: "_Tokens", start: int, keys: Tensor, values: Tensor) -> None:
        for whole, part in ((self.keys, keys), (self.values, values)):
            whole.zero_()  # attention multiplies even a hidden value
            whole[:, :, start : start + part.shape[2]] = part

    def read(self, _: "_Tokens", start: int, end: int) -> tuple[Tensor, Tensor]:
        return self.keys[:, :, start:end].clone(), self.values[:, :, start:end].clone()


class PagedLayer(_Layer):
    """A layer whose attention is `paged.attend`."""

    def __init__(self, pages: Pages, is_sliding: bool, seen: Tensor, capacity: int) -> None:
        super().__init__(is_sliding, seen, capacity)
        self.narrowbit_pages = pages

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Any, Any]:
        """See `paged`."""
        tokens = NewTokens(self.narrowbit_pages, key_states, value_states)
        return tokens, tokens


class _RowLayer(PagedLayer):
    """Each row of the batch has a run of pages of its own."""

    def __init__(self, shape: Shape, seen: Tensor, capacity: int, rows: "_Rows", in_fp8: bool) -> None:
        stored = shape._replace(batch=shape.batch * rows.size // rows.page)
        stored = stored._replace(dtype=torch.float8_e4m3fn) if in_fp8 else stored
        # Within a page, a head's tokens lie together.
        keys, values = (_room(stored, rows.page, dim).transpose(1, 2) for dim in shape[2:4])
        scales = [
            torch.zeros(keys.shape[:3], dtype=torch.float32, device=shape.device) if in_fp8 else None
            for _ in range(2)
        ]
        table = rows.tables[capacity]
        pages = Pages(keys, values, scales[0], scales[1], table, rows.lengths, shape.window)
        super().__init__(pages, shape.window is not None, seen, capacity)
        self._dtype, self._rows = shape.dtype, rows

    def set_reach(self, reach: int) -> None:
        self.narrowbit_pages = self.narrowbit_pages._replace(table=self._rows.tables[reach])

    def write(self, tokens: "_Tokens", start: int, keys: Tensor, values: Tensor) -> None:
        pages = self.narrowbit_pages
        append_to_cache(
            keys.transpose(1, 2), values.transpose(1, 2), pages.keys, pages.values,
            tokens.slots(self._rows, start, start + keys.shape[2]),
            key_scales=pages.key_scales, value_scales=pages.value_scales,
        )  # fmt: skip

    def read(self, tokens: "_Tokens", start: int, end: int) -> tuple[Tensor, Tensor]:
        pages, slots = self.narrowbit_pages, tokens.slots(self._rows, start, end)
        places = slots // self._rows.page, slots % self._rows.page

        def gather(stored: Tensor, scales: Tensor | None) -> Tensor:
            found = stored[places]
            if scales is not None:
                found = found.float().mul_(scales[places][..., None]).to(self._dtype)
            return found.transpose(1, 2).contiguous()

        return gather(pages.keys, pages.key_scales), gather(pages.values, pages.value_scales)


def _room(shape: Shape, tokens: int, dim: int) -> Tensor:
    return torch.zeros(shape.batch, shape.heads, tokens, dim, dtype=shape.dtype, device=shape.device)


def _row_size(shape: Shape, capacity: int, page: int) -> int:
    return capacity if shape.window is None else min(capacity, shape.window + -shape.window % page)


def bytes_of(shapes: Sequence[Shape], capacity: int, page: int, form: str) -> int:
    """The memory of a cache."""
    total = 0
    for shape in shapes:
        numbers = shape.key_dim + shape.value_dim
        token = numbers + 2 * torch.float32.itemsize if form == FP8 else numbers * shape.dtype.itemsize
        tokens = capacity if form == DENSE else _row_size(shape, capacity, page)
        total += shape.batch * shape.heads * tokens * token
    return total


class _Rows:
    """What the paged layers with rows of one size share. A table that reaches further repeats the pages."""

    def __init__(self, size: int, page: int, reaches: Sequence[int], lengths: Tensor) -> None:
        self.size, self.page, self.lengths = size, page, lengths
        self._numbers = torch.arange(len(lengths), dtype=torch.int32, device=lengths.device)[:, None]
        starts = torch.arange(0, max(reaches), page, dtype=torch.int32, device=lengths.device)
        self.tables = {reach: self.slots_of(starts[: reach // page]) // page for reach in reaches}

    def slots_of(self, places: Tensor) -> Tensor:
        """The slots of each row's tokens with these numbers."""
        return torch.add(places % self.size, self._numbers, alpha=self.size)


@dataclass
class _Tokens:
    """The tokens of one dynamic cache."""

    length: int
    places: Tensor
    """Each one's number without the padding. Padding has negative numbers, so it lies at a row's end."""

    def __post_init__(self) -> None:
        self.slots = functools.lru_cache(2)(functools.partial(_slots, self.places))


def _slots(places: Tensor, rows: _Rows, start: int, end: int) -> Tensor:
    return rows.slots_of(places[:, start:end])


def _shorter_reaches(shapes: Sequence[Shape]) -> list[int]:
    has_few_heads = any(shape.batch * shape.heads <= _FEW_HEADS for shape in shapes)
    return [_SHORT_REACH, _MIDDLE_REACH] if has_few_heads else [_SHORT_REACH]


class FixedCache:
    """The model is given `cache`. Its tokens, `least_tokens` or more, are on loan from a dynamic cache."""

    def __init__(
        self,
        shapes: Sequence[Shape],
        capacity: int,
        page: int,
        form: str,
        takes_windows: bool,
        least_tokens: int,
    ) -> None:
        self._shapes, self._form, self._takes_windows = shapes, form, takes_windows
        self.capacity, self._page, self.cache = capacity, page, Cache(layers=[])
        batch, device = shapes[0].batch, shapes[0].device
        shorter = _shorter_reaches(shapes) if form != DENSE and device.type == "cuda" else []
        self.reaches = [*(reach for reach in shorter if least_tokens < reach < capacity), capacity]
        """The numbers of keys that it has tables for."""
        self._seen = torch.zeros((), dtype=torch.long, device=device)
        self._padding, self._lengths = (
            torch.zeros(batch, dtype=torch.int32, device=device) for _ in range(2)
        )
        self._rows: dict[int | None, _Rows] = {}
        self.tokens = _Tokens(0, self._seen)

    def borrow(self, dynamic: Any, mask: Tensor | None) -> None:
        """Takes the tokens of a dynamic cache, a layer at a time. `mask` covers them and the next one."""
        length = dynamic.get_seq_length()
        shown = self._padding.new_ones(len(self._padding), self.capacity, dtype=torch.bool)
        if mask is not None:
            shown[:, : length + 1] = mask
        hidden = (~shown).cumsum(1, dtype=torch.int32)
        self._padding.copy_(hidden[:, -1])
        places = torch.where(shown, shown.cumsum(1, dtype=torch.int32), hidden - hidden[:, -1:]) - 1
        tokens = self.tokens = _Tokens(length, places)
        for number, (source, shape) in enumerate(zip(dynamic.layers, self._shapes, strict=True)):
            keys, values = source.keys, source.values
            if number == len(self.cache.layers):
                self.cache.layers.append(self._new_layer(shape))
            layer = self.cache.layers[number]
            layer.write(tokens, length - keys.shape[2], keys, values)
            lending.lend(source, shape, tokens, functools.partial(layer.read, tokens))

    def _new_layer(self, shape: Shape) -> _Layer:
        if self._form == DENSE:
            return _DenseLayer(shape, self._seen, self.capacity)
        if shape.window not in self._rows:
            size = _row_size(shape, self.capacity, self._page)
            self._rows[shape.window] = _Rows(size, self._page, self.reaches, self._lengths)
        return _RowLayer(shape, self._seen, self.capacity, self._rows[shape.window], self._form == FP8)

    def holds(self, dynamic: Any) -> bool:
        """Whether it has all of a dynamic cache's tokens, and nothing else has asked for them."""
        layers, tokens = dynamic.layers, self.tokens
        return len(layers) == len(self._shapes) and all(lending.is_lent(layer, tokens) for layer in layers)

    def seek(self) -> None:
        """Tells the device the length."""
        self._seen.fill_(self.tokens.length)

    @property
    def reach(self) -> int:
        """The least of `reaches` that serves the next step."""
        return next(reach for reach in self.reaches if reach > self.tokens.length)

    def step(self, reach: int) -> contextlib.AbstractContextManager[None]:
        """Makes ready for a call of the model, which belongs within the result. A recording repeats this."""
        if self._form == DENSE:
            return contextlib.nullcontext()
        for layer in self.cache.layers:
            layer.set_reach(reach)
        torch.sub(self._seen + 1, self._padding, out=self._lengths)
        return paged_step(self._takes_windows)
