"""Gives another tool's tensors the names that a transformers or diffusers model has for them."""

import bisect
import itertools
import re
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from narrowbit.checkpoint.contents import Contents, StoredLayer, prefix_of
from narrowbit.ops.quantized import QuantizedTensor
from narrowbit.ops.storage import geometry

# Older checkpoints hold these buffers, which models now compute.
_RETIRED = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$")


def _for_transformers(contents: Contents, model: Any) -> Contents:
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    renamings = [each for each in get_model_conversion_mapping(model) if isinstance(each, WeightRenaming)]
    ignored = (*_RETIRED, *(model._keys_to_ignore_on_load_unexpected or ()))
    state = model.state_dict()

    def renamed(stored: dict[str, Any]) -> dict[str, Any]:
        result = {}
        for old, value in stored.items():
            new = (
                old
                if old in state
                else rename_source_key(old, renamings, [], model.base_model_prefix, state)[0]
            )
            if new in result:
                raise ValueError(f"the checkpoint holds {new} twice, once as {old}")
            if new in state or not any(re.search(pattern, new) for pattern in ignored):
                result[new] = value
        return result

    layers = renamed({prefix_of(name) + "weight": layer for name, layer in contents.layers.items()})
    return Contents(
        {name.rpartition(".")[0]: each for name, each in layers.items()}, renamed(contents.tensors)
    )


def _rows_of(name: str, layer: StoredLayer, rows: Tensor) -> StoredLayer:
    """The layer that has only these rows of the weight."""
    whole, first = layer.weight, int(rows[0])
    if torch.equal(rows, torch.arange(whole.shape[0], device="cpu")):
        return layer
    block_rows = geometry(whole.format, whole.group_size).block_rows
    if block_rows > 1:
        raise ValueError(f"{name} is part of a stored {whole.format} weight, whose blocks cannot be split")
    # A run of rows stays mapped from the file.
    chosen = slice(first, first + len(rows)) if (rows.diff() == 1).all() else rows
    scales = whole.scales[chosen] if block_rows else whole.scales
    shape = len(rows), whole.shape[1]
    return replace(
        layer, weight=QuantizedTensor(whole.data[chosen], scales, whole.format, shape, whole.group_size)
    )


def _for_diffusers(contents: Contents, model: Any) -> Contents:
    """From the names of a model's original code, which ComfyUI's files keep.

    diffusers' converters rename, split and reorder rows. They get each quantized weight as a column of row
    numbers, and the result says where each row goes.
    """
    from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES as converters

    kinds = [kind.__name__ for kind in type(model).__mro__ if kind.__name__ in converters]
    strangers = contents.layers.keys() - dict(model.named_modules(remove_duplicate=False)).keys()
    if not kinds or not strangers:
        return contents
    layers = list(contents.layers.values())
    starts = [0, *itertools.accumulate(layer.weight.shape[0] for layer in layers)]
    given = contents.tensors | {
        prefix_of(name) + "weight": torch.arange(start, end, device="cpu")[:, None]
        for name, start, end in zip(contents.layers, starts, starts[1:], strict=False)
    }
    try:
        converted = converters[kinds[0]]["checkpoint_mapping_fn"](checkpoint=given, config=model.config)
    except (LookupError, RuntimeError, ValueError) as error:
        raise ValueError(
            f"the checkpoint holds {min(strangers)}.weight, which the model lacks, and diffusers cannot"
            f" convert its names to a {kinds[0]}'s: {error!r}"
        ) from None
    # Converters take what they know. A quantized weight that one left behind would be lost.
    result, placed = Contents({}, {}), set()
    for name, tensor in converted.items():
        if tensor.dtype != torch.int64 or not name.endswith(".weight"):
            result.tensors[name] = tensor
            continue
        rows = tensor.flatten()
        source = bisect.bisect_right(starts, int(rows.min())) - 1
        if rows.max() >= starts[source + 1]:
            raise ValueError(f"{name} joins several quantized weights, each with scales of its own")
        result.layers[name.removesuffix(".weight")] = _rows_of(name, layers[source], rows - starts[source])
        placed.add(source)
    for source, name in enumerate(contents.layers):
        if source not in placed:
            raise ValueError(f"the checkpoint holds {name}.weight, which the model lacks")
    return result


def as_named_in(model: nn.Module, contents: Contents) -> Contents:
    """The same layers and tensors, under the model's names."""
    if hasattr(model, "base_model_prefix"):
        return _for_transformers(contents, model)
    return _for_diffusers(contents, model) if hasattr(model, "from_single_file") else contents
