"""Lays the projections of an attention module end to end in memory, so that one product can read them all.

No second copy is kept: each parameter becomes a view of its place. Whatever replaces one parameter, or moves
it alone, undoes this, and the layers then run one by one.
"""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor, nn

from narrowbit import private
from narrowbit.layers.linear import QuantizedLinear
from narrowbit.ops.storage import PLAIN

DEVICE_TYPE = "cuda"
_ALIGNED_ROWS = 16


def _parts(layer: QuantizedLinear) -> list[nn.Parameter]:
    """Its parameters that have a row for each output. Empty if it has others, or if they cannot move."""
    named = dict(layer.named_parameters(recurse=False))
    parts = [named.pop(name) for name in ("codes", "scales", "offsets", "bias") if name in named]
    fit = all(type(part) is nn.Parameter and len(part) == layer.out_features for part in parts)
    movable = layer.layout == PLAIN and layer.out_features % _ALIGNED_ROWS == 0
    return parts if fit and movable and not named else []


def _description(layer: QuantizedLinear) -> object:
    parts = [(part.shape[1:], part.dtype, part.device, part.is_inference()) for part in _parts(layer)]
    return parts and (layer.spelling, parts)


def _lay_out(parts: list[Tensor]) -> None:
    if all(part.untyped_storage() is parts[0].untyped_storage() for part in parts):
        return
    with torch.inference_mode(parts[0].is_inference()), torch.no_grad():
        places = torch.cat(parts).split_with_sizes([len(part) for part in parts])
        for part, place in zip(parts, places, strict=True):
            part.data = place


def stack_projections(block: nn.Module) -> None:
    """Stacks each run of like layers in a block's attention modules, whenever the block is on a GPU."""
    if private.MOVE not in vars(block) and any("narrowbit_attention" in vars(m) for m in block.modules()):
        vars(block)[private.MOVE] = functools.partial(_move, block)
    _stack(block)


def _move(block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    moved = getattr(type(block), private.MOVE)(block, *args, **kwargs)
    _stack(block)
    return moved


def _stack(block: nn.Module) -> None:
    for module in block.modules():
        if "narrowbit_attention" not in vars(module):
            continue
        children = (getattr(child, "base_layer", child) for child in module.children())  # within a LoRA
        layers = [child for child in children if isinstance(child, QuantizedLinear)]
        for description, group in itertools.groupby(layers, _description):
            run = list(group)
            if description and len(run) > 1 and run[0].codes.device.type == DEVICE_TYPE:
                for parts in zip(*map(_parts, run), strict=True):
                    _lay_out(list(parts))
