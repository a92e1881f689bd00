"""Reads the layout that `save` writes."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from narrowbit.checkpoint.contents import (
    Contents,
    StoredLayer,
    checked_weight,
    prefix_of,
    take,
    take_input_scale,
)


def dtype_named(name: object) -> torch.dtype:
    """The type that `save` wrote as `name`."""
    dtype = getattr(torch, str(name), None)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"the checkpoint names a type {name!r}, which PyTorch lacks")
    return dtype


def decode(tensors: dict[str, Tensor], manifest: Mapping[str, Any]) -> Contents:
    """Sorts the tensors into layers and the rest."""
    for alias, name in manifest["aliases"].items():
        tensors[alias] = tensors[name] = take(tensors, name)
    layers = {}
    for name, entry in manifest["layers"].items():
        codes, scales, input_scale = (prefix_of(name) + part for part in ("codes", "scales", "input_scale"))
        description = entry["format"], entry["shape"], entry["group_size"]
        layers[name] = StoredLayer(
            checked_weight(
                f"{codes} and {scales}", take(tensors, codes), take(tensors, scales), *description
            ),
            entry["input_format"],
            str(entry["accumulate"]),
            dtype_named(entry["dtype"]),
            take_input_scale(tensors, input_scale),
            entry.get("amax_limit"),
        )
    return Contents(layers, tensors, dict(manifest["attention"]))
