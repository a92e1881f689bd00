"""Stands in for a transformers cache within a graph.

A block is passed the whole cache, and picks its layer by a number of its own, so each block would need a
graph. The stand-in holds only that layer, and leaves the number unread if it is a module's `layer_idx`. Any
other number is checked in the trace. The cache changes after the graph has run, once the number is seen to
be the expected one.
"""

import functools
import sys
from collections.abc import Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from narrowbit import private
from narrowbit.generate.paged import NewTokens, Pages

ANOTHER_LAYER = "it does not use the layer of its cache that layer_idx names"


class StandIn:
    """Has a cache's `update`. Any other use stops the capture."""

    def __init__(
        self,
        number: int,
        past: tuple[Tensor, Tensor] | None = None,
        position: Tensor | None = None,
        pages: Pages | None = None,
    ) -> None:
        """With a `position`, new tokens are written into `past` from there on. Without, they follow it."""
        self.number, self.past, self.position, self.pages = number, past, position, pages
        self.updated: tuple[Tensor, Tensor, int, int] | None = None

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> tuple[Any, Any]:
        """All of the layer's keys and values, with the new ones. Pages give what only attention can use."""
        if self.updated is not None:
            raise RuntimeError("it updates its cache twice")
        expected = self.number  # noqa: F841
        private.while_tracing()(_check_number)
        if self.pages is not None:
            self.updated = self.pages.keys, self.pages.values, 1, layer_idx
            tokens = NewTokens(self.pages, key_states, value_states)
            return tokens, tokens
        keys, values = key_states, value_states
        if self.past is not None and self.position is not None:
            keys, values = write_at(self.position, *self.past, keys, values)
        elif self.past is not None:
            keys, values = torch.cat([self.past[0], keys], -2), torch.cat([self.past[1], values], -2)
        # Dynamo reads a tuple as far as its first tensor, to see whether it is a constant.
        self.updated = keys, values, key_states.shape[-2], layer_idx
        return keys, values

    def __getattr__(self, name: str) -> NoReturn:
        # Not an AttributeError, which the block might take for an answer.
        raise (AttributeError if name.startswith("_") else RuntimeError)(f"it reads its cache's {name}")


def _check_number(context: Any) -> None:
    """Keeps a graph from reading or writing a layer that the block did not mean."""
    if private.is_attribute(context, "layer_idx", "layer_idx"):
        return
    if private.guarded_int(context, "layer_idx") != private.guarded_int(context, "expected"):
        raise RuntimeError(ANOTHER_LAYER)


def write_at(
    position: Tensor, all_keys: Tensor, all_values: Tensor, keys: Tensor, values: Tensor
) -> tuple[Tensor, Tensor]:
    """Writes tokens into a cache of fixed size, and gives all of it."""
    places = position + torch.arange(keys.shape[-2], device=keys.device)
    return all_keys.index_copy_(-2, places, keys), all_values.index_copy_(-2, places, values)


def grow(layer: Any, keys: Tensor, values: Tensor, count: int) -> None:
    """Gives a dynamic layer its `keys` and `values`, of which the last `count` tokens are new."""
    if layer.is_sliding:
        layer.cumulative_length += count
        if keys.shape[-2] >= layer.sliding_window and not getattr(layer, "record_past", False):
            keys, values = (part[..., 1 - layer.sliding_window :, :] for part in (keys, values))
    layer.keys, layer.values = keys, values


def is_dynamic(layer: object) -> bool:
    """Whether this is one of the two plain kinds of layer that grow."""
    library = sys.modules["transformers.cache_utils"]
    return type(layer) in (library.DynamicLayer, library.DynamicSlidingWindowLayer)


def is_plain_cache(value: object) -> bool:
    """Whether this is a cache that does nothing but pick a layer."""
    library = sys.modules.get("transformers.cache_utils")
    if library is None or type(value) not in (library.DynamicCache, library.StaticCache, library.Cache):
        return False
    return not vars(value)["offloading"]


def numbered_module(block: nn.Module) -> nn.Module | None:
    """The module whose `layer_idx` the block is expected to pick its layer by."""
    numbered = [module for module in block.modules() if isinstance(vars(module).get("layer_idx"), int)]
    return numbered[-1] if len({module.layer_idx for module in numbered}) == 1 else None


@functools.cache
def _stand_in_class(cache: Any) -> type[StandIn]:
    """Blocks ask what class their cache is of."""
    return type(f"{cache.__name__}StandIn", (StandIn, cache), {})


class Loan:
    """One layer of a cache, lent to a graph for one call."""

    def __init__(self, cache: Any, stand_in: StandIn) -> None:
        self.cache, self.stand_in = cache, stand_in

    @classmethod
    def of(cls, cache: Any, number: int) -> "Loan | None":
        """None: no stand-in can act as this layer does."""
        past = position = None
        if number >= len(cache.layers):
            if cache.layer_class_to_replicate is not sys.modules["transformers.cache_utils"].DynamicLayer:
                return None
        elif is_dynamic(layer := cache.layers[number]):
            if layer.is_initialized and layer.keys.numel():
                past = layer.keys, layer.values
        elif (pages := vars(layer).get("narrowbit_pages")) is not None:
            return cls(cache, _stand_in_class(cache.__class__)(number, pages=pages))
        elif (position := _position(layer)) is not None:
            past = layer.keys, layer.values
        else:
            return None
        # The aliases shed transformers' marks, which would tie the graph to one layer's addresses.
        past = past and (past[0].detach(), past[1].detach())
        position = None if position is None else position.detach()
        return cls(cache, _stand_in_class(cache.__class__)(number, past, position))

    def expect_other_lengths(self, arguments: Iterable[Any]) -> None:
        """Makes the layer's length a variable from the first capture on, and a mask's with it."""
        if pages := self.stand_in.pages:
            for tensor in (pages.keys, pages.values, pages.key_scales, pages.value_scales):
                if tensor is not None:
                    private.expect_other_sizes(tensor, 0)
            private.expect_other_sizes(pages.table, 1)
        if past := self.stand_in.past:
            for tensor in past:
                private.expect_other_sizes(tensor, tensor.ndim - 2)
            for tensor in arguments:
                if isinstance(tensor, Tensor) and tensor.ndim == 4 and tensor.shape[-1] >= past[0].shape[-2]:
                    private.expect_other_sizes(tensor, 3)

    def settle(self) -> bool:
        """Changes the cache as the block would have. False: the block meant another layer."""
        if self.stand_in.updated is None:
            return True
        keys, values, count, number = self.stand_in.updated
        if number != self.stand_in.number:
            return False
        if self.stand_in.pages is not None:
            return True
        if self.stand_in.past is None:
            self.cache.update(keys, values, number)
        elif self.stand_in.position is None:
            grow(self.cache.layers[number], keys, values, count)
        elif not hasattr(self.cache.layers[number], "narrowbit_position"):
            self.stand_in.position.add_(count)
        return True


def _position(layer: Any) -> Tensor | None:
    """Where a layer of fixed size takes its next token. Whoever makes one of ours moves it on."""
    if type(layer) is sys.modules["transformers.cache_utils"].StaticLayer and layer.is_initialized:
        position = getattr(layer, "cumulative_length", None)
        return position if isinstance(position, Tensor) else None
    return getattr(layer, "narrowbit_position", None)
