"""Gives a checkpoint's tensors the names that a transformers or diffusers model has for them.

The libraries' converters rename, split, join and reorder rows. They get each quantized weight as a column of
row numbers, and the result says where each row goes.
"""

import copy
import functools
import itertools
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from narrowbit import private
from narrowbit.checkpoint.configuration import is_diffusers, is_transformers
from narrowbit.checkpoint.contents import Contents, Stack, StoredLayer, prefix_of
from narrowbit.checkpoint.experts import sort_stacks
from narrowbit.checkpoint.modules import modules_of, state_of
from narrowbit.checkpoint.rows import joined, rows_of
from narrowbit.convert.survey import is_conv1d, why_not_plain
from narrowbit.layers.experts import QuantizedExperts

# Older checkpoints hold these buffers, which models now compute.
_RETIRED = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$")
# Row numbers start here, so that no stored integer is taken for one.
_FIRST_ROW = 1 << 60

Tensors = dict[str, Tensor]


def _by_transformers(model: Any, stored: Tensors, *, converting: bool = True) -> Tensors:
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key

    mapping = get_model_conversion_mapping(model)
    renamings = [each for each in mapping if not isinstance(each, WeightConverter)]
    converters = [each for each in mapping if converting and isinstance(each, WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    state, base = state_of(model), model.base_model_prefix
    result: Tensors = {}
    pending: dict[str, Any] = {}
    for old in sorted(stored, key=dot_natural_key):
        new, pattern = rename_source_key(old, renamings, converters, base, state)
        if old in state and (new not in state or not converting):
            new, pattern = old, None
        if pattern is not None and new in state:
            if new not in pending:
                pending[new] = copy.deepcopy(by_pattern[pattern])
            pending[new].add_tensor(new, old, pattern, stored[old])
        elif result.setdefault(new if pattern is None else old, stored[old]) is not stored[old]:
            raise ValueError(f"the checkpoint holds {new} twice, once as {old}")
    for name, converter in pending.items():
        try:
            made = converter.convert(name, model=model, config=model.config)
        except Exception as error:  # a converter may raise anything at a bad shape
            raise ValueError(f"transformers cannot make {name} from the checkpoint: {error!r}") from error
        for new, value in (made[0] if isinstance(made, tuple) else made).items():  # a tuple in 5.0
            result[new] = value[0] if isinstance(value, list) else value
    return result


def _by_diffusers(model: Any, stored: Tensors) -> Tensors:
    """From the names of a model's original code, which ComfyUI's files keep."""
    from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES as converters

    kinds = [kind.__name__ for kind in type(model).__mro__ if kind.__name__ in converters]
    modules = modules_of(model)
    strangers = [name for name in stored if name.rpartition(".")[0] not in modules]
    if not kinds or not strangers:
        return stored
    try:
        return dict(converters[kinds[0]]["checkpoint_mapping_fn"](checkpoint=stored, config=model.config))
    except (LookupError, RuntimeError, ValueError) as error:
        raise ValueError(
            f"the checkpoint holds {min(strangers)}, which the model lacks, and diffusers cannot"
            f" convert its names to a {kinds[0]}'s: {error!r}"
        ) from None


class _Rows:
    """Numbers the rows of all quantized weights."""

    def __init__(self, layers: dict[str, StoredLayer]) -> None:
        self._layers = list(layers.values())
        sizes = (layer.weight.shape[0] for layer in self._layers)
        self._starts = list(itertools.accumulate(sizes, initial=_FIRST_ROW))
        self.unplaced = dict(enumerate(layers))
        self.columns = {
            prefix_of(name) + "weight": torch.arange(end - start, device="cpu")[:, None] + start
            for name, (start, end) in zip(layers, itertools.pairwise(self._starts), strict=True)
        }

    def take(self, name: str, numbers: Tensor) -> StoredLayer:
        """The weight that has these rows, which may be of several stored ones."""
        if numbers.ndim not in (2, 3) or numbers.shape[-1] != 1 or numbers.min() < _FIRST_ROW:
            raise ValueError(f"{name} needs a quantized weight's columns rearranged, which is not supported")
        rows = numbers.flatten()
        sources = torch.bucketize(rows, torch.tensor(self._starts, device="cpu"), right=True) - 1
        places, pieces = [], []
        for source in dict.fromkeys(sources.tolist()):
            places.append((sources == source).nonzero().flatten())
            pieces.append(rows_of(self._layers[source], rows[places[-1]] - self._starts[source]))
            self.unplaced.pop(source, None)
        return rows_of(joined(name, pieces), torch.cat(places).argsort())


def _converted(contents: Contents, convert: Callable[[Tensors], Tensors]) -> Contents:
    rows = _Rows(contents.layers)
    result = replace(contents, layers={}, tensors={})
    for name, tensor in convert(contents.tensors | rows.columns).items():
        if tensor.dtype != torch.int64 or tensor.numel() == 0 or tensor.max() < _FIRST_ROW:
            result.tensors[name] = tensor
        elif tensor.ndim == 3:
            result.stacks[name] = Stack(rows.take(name, tensor), len(tensor))
        else:
            result.layers[name.rpartition(".")[0]] = rows.take(name, tensor)
    # Converters take what they know. A quantized weight that one left behind would be lost.
    if rows.unplaced:
        raise ValueError(f"the checkpoint holds {min(rows.unplaced.values())}.weight, which the model lacks")
    return result


def _is_marker(name: str, tensor: Tensor) -> bool:
    """ComfyUI's files hold flags and tokenizers among the weights."""
    return tensor.numel() == 0 or (tensor.ndim == 1 and tensor.dtype == torch.uint8) or name.endswith("__")


def _require_known_parts(contents: Contents, state: Tensors) -> None:
    """diffusers' converters drop what they do not know, which may be a scale under another tool's name."""
    for name in sorted(contents.tensors.keys() - state.keys()):
        owner, _, part = name.rpartition(".")
        if part != "bias" and owner.removesuffix(".weight") in contents.layers:
            raise ValueError(
                f"{name} belongs to a quantized weight, but is in no layout that narrowbit reads"
            )


def as_named_in(model: Any, contents: Contents) -> Contents:
    """Another tool's layers and tensors under the model's names, without those that are no weights."""
    state, modules = state_of(model), modules_of(model)
    if name := next((name for name, each in modules.items() if isinstance(each, QuantizedExperts)), None):
        raise ValueError(f"{name} is quantized already, and takes only narrowbit's own checkpoints")
    kept = {
        name: each for name, each in contents.tensors.items() if name in state or not _is_marker(name, each)
    }
    contents = replace(contents, tensors=kept)
    if is_transformers(model):
        contents = _converted(contents, functools.partial(_by_transformers, model))
    elif is_diffusers(model) and hasattr(model, "from_single_file"):
        _require_known_parts(contents, state)
        contents = _converted(contents, functools.partial(_by_diffusers, model))
    ignored = (*_RETIRED, *private.ignored_keys(model))

    def wanted(name: str) -> bool:
        return name in state or not any(re.search(pattern, name) for pattern in ignored)

    contents.layers = {
        name: each for name, each in contents.layers.items() if wanted(prefix_of(name) + "weight")
    }
    contents.tensors = {
        name: each
        for name, each in contents.tensors.items()
        # GPTQ's first writers stored a bias of zeros for a layer without one.
        if wanted(name) and (name in state or not name.endswith(".bias") or each.any())
    }
    sort_stacks(modules, contents)
    for name in list(contents.layers):
        prefix, module = prefix_of(name), modules.get(name, model)
        # Such as an embedding, a router, or a layer with a forward of its own.
        is_linear = isinstance(module, nn.Linear) and not why_not_plain(module)
        if prefix + "weight" in state and not is_linear and not is_conv1d(module):
            contents.tensors[prefix + "weight"] = contents.layers.pop(name).floats(contents.dtype)
            contents.floats_from.append(prefix + "weight")
    return contents


def as_renamed_in(model: nn.Module, contents: Contents) -> Contents:
    """Our own contents for a transformers model that has or lacks a head, or is of another version."""
    if not is_transformers(model):
        return contents
    modules, base = modules_of(model), f"{model.base_model_prefix}."

    def rebased(name: str) -> str:
        names = name, name.removeprefix(base), base + name
        return next((each for each in names if each.rpartition(".")[0] in modules), name)

    return replace(
        _converted(contents, functools.partial(_by_transformers, model, converting=False)),
        experts={rebased(name): each for name, each in contents.experts.items()},
        attention={rebased(name): each for name, each in contents.attention.items()},
        buffer_dtypes={rebased(name): each for name, each in contents.buffer_dtypes.items()},
        absent=[name for name in contents.absent if name in modules],
    )
