"""A dynamic cache's tokens in tensors with room for more, whose addresses a CUDA graph may keep."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin

from narrowbit.graph.caches import grow, write_at

_ALIGNMENT = 16
# Room costs memory and attention's time, and running out of it costs a new recording.
_MOST_STEPS = 256
_MOST_TOKENS = 4096
_SHARE_OF_LENGTH = 8


class _FixedLayer(CacheLayerMixin):  # type: ignore[misc]
    """Holds the tokens from number `start` on. The model's mask hides those that a window has left."""

    is_compileable = True

    def __init__(self, source: Any, room: int, start: int, seen: Tensor, position: Tensor) -> None:
        super().__init__()
        self.is_initialized, self.is_sliding = True, source.is_sliding
        self.start, self._seen, self.narrowbit_position = start, seen, position
        self.keys, self.values = _with_room(source.keys, room), _with_room(source.values, room)

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return write_at(self.narrowbit_position, self.keys, self.values, key_states, value_states)

    def get_seq_length(self) -> Tensor:
        return self._seen

    def get_mask_sizes(self, _: Any) -> tuple[int, int]:
        return self.get_max_length(), self.start

    def get_max_length(self) -> int:
        return self.keys.shape[-2]

    get_max_cache_shape = get_max_length

    def lazy_initialization(self, *_: Any) -> None:
        """It has its tensors from the start."""


def _with_room(tokens: Tensor, room: int) -> Tensor:
    *leading, length, width = tokens.shape
    # Zeros, since attention multiplies even a hidden value.
    whole = tokens.new_zeros(*leading, length + room + -(length + room) % _ALIGNMENT, width)
    whole[..., :length, :] = tokens
    return whole


class FixedCache:
    """The model is given `cache`. The dynamic cache stays whole: its layers view these tensors."""

    def __init__(self, dynamic: Any) -> None:
        first = dynamic.layers[0].keys
        self._dynamic, self.length = dynamic, dynamic.get_seq_length()
        steps = max(_ALIGNMENT, min(_MOST_STEPS, _MOST_TOKENS // len(first)))
        room = steps + self.length // _SHARE_OF_LENGTH
        self.limit = self.length + room
        """The length at which it is full."""
        starts = [self.length - layer.keys.shape[-2] for layer in dynamic.layers]
        self._positions = {
            start: torch.full((), self.length - start, device=first.device) for start in {0, *starts}
        }
        self.cache = Cache(layers=[])
        for source, start in zip(dynamic.layers, starts, strict=True):
            self.cache.layers.append(
                _FixedLayer(source, room, start, self._positions[0], self._positions[start])
            )
            # This frees the old tensors, so that only one layer is held twice.
            self._show(source, self.cache.layers[-1], 0)
        self._shown = self._tensors(dynamic)
        self.span = max(layer.start + layer.get_max_length() for layer in self.cache.layers)
        """The length of a mask that covers every layer."""

    def continues(self, dynamic: Any) -> bool:
        """Whether there is room for a step, and nothing else has changed the dynamic cache."""
        if dynamic is not self._dynamic or self.length >= self.limit:
            return False
        now = self._tensors(dynamic)
        return len(now) == len(self._shown) and all(a is b for a, b in zip(now, self._shown, strict=True))

    def advance(self) -> None:
        """The device's part in counting a token. It belongs at the end of the recorded step."""
        for position in self._positions.values():
            position.add_(1)

    def publish(self) -> None:
        """The host's part: the dynamic cache gains the token."""
        self.length += 1
        for source, layer in zip(self._dynamic.layers, self.cache.layers, strict=True):
            self._show(source, layer, 1)
        self._shown = self._tensors(self._dynamic)

    def _show(self, source: Any, layer: _FixedLayer, added: int) -> None:
        held = self.length - layer.start
        grow(source, layer.keys.narrow(-2, 0, held), layer.values.narrow(-2, 0, held), added)

    @staticmethod
    def _tensors(dynamic: Any) -> list[Tensor]:
        return [part for layer in dynamic.layers for part in (layer.keys, layer.values)]
