"""Lays the projections of an attention module end to end in memory, so that one product can read them all.

No second copy is kept: each parameter becomes a view of its place. Whatever moves or replaces a parameter
undoes this, and the layers then run one by one.
"""

import itertools

import torch
from torch import Tensor, nn

from narrowbit.layers.linear import QuantizedLinear
from narrowbit.ops.storage import PLAIN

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
    with torch.inference_mode(parts[0].is_inference()), torch.no_grad():
        places = torch.cat(parts).split_with_sizes([len(part) for part in parts])
        for part, place in zip(parts, places, strict=True):
            part.data = place


def stack_projections(block: nn.Module, device_type: str = "cuda") -> None:
    """Stacks each run of like layers in a block's attention modules, if they are on this type of device."""
    for module in block.modules():
        if "narrowbit_attention" not in vars(module):
            continue
        layers = [child for child in module.children() if isinstance(child, QuantizedLinear)]
        for description, group in itertools.groupby(layers, _description):
            run = list(group)
            if description and len(run) > 1 and run[0].codes.device.type == device_type:
                for parts in zip(*map(_parts, run), strict=True):
                    _lay_out(list(parts))
