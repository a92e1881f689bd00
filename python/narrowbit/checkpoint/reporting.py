"""The report that loading leaves on a model."""

import itertools
import warnings
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from narrowbit.checkpoint.contents import Contents, StoredLayer
from narrowbit.checkpoint.modules import modules_of, recipe_of
from narrowbit.convert.report import Entry, Report
from narrowbit.convert.survey import Site, Survey

ATTRIBUTE = "narrowbit_report"
_STORED_FLOATS = "the checkpoint has no codes for it"
_MADE_FLOATS = "stored quantized, but narrowbit runs no such layer, so it is floats now"
_NO_RECIPE = "loaded without a recipe; optimize(model, weight_format=None) takes it over"


def _stored_weights(contents: Contents) -> dict[str, Sequence[StoredLayer]]:
    experts: dict[str, Sequence[StoredLayer]] = {name: each.stacks for name, each in contents.experts.items()}
    return {name: [layer] for name, layer in contents.layers.items()} | experts


def warn_of_rounding(contents: Contents) -> None:
    """Values that differ from the file's are told to those who read no report, too."""
    names = defaultdict(list)
    for name, weights in _stored_weights(contents).items():
        for change in {(each.origin, each.weight.spelling) for each in weights if each.exact_values}:
            names[change].append(name)
    for (origin, spelling), changed in names.items():
        warnings.warn(
            f"{changed[0]} and its like ({len(changed)} in all) are {origin}, which narrowbit lacks, and"
            f" became {spelling}, rounded again. The model's {ATTRIBUTE} lists them",
            stacklevel=4,
        )


def _formats(module: Any, weights: Sequence[StoredLayer]) -> str:
    spellings = " and ".join(dict.fromkeys(each.weight.spelling for each in weights))
    changes = dict.fromkeys(
        f"{'rounded again' if each.exact_values else 'with the same values'} from {each.origin}"
        for each in weights
        if each.origin
    )
    return ", ".join([f"{spellings} weights", f"{module.settings.input_format or 'float'} inputs", *changes])


def _entry(site: Site, weights: Sequence[StoredLayer], made_floats: Collection[object]) -> Entry:
    if weights:
        count = sum(each.weight.shape.numel() for each in weights)
        return Entry(site.name, site.kind, True, _formats(site.module, weights), count)
    if site.kind != "attention":
        detail = _MADE_FLOATS if site.module in made_floats else _STORED_FLOATS
    elif (recipe := recipe_of(site.module)) and not site.reason:
        return Entry(site.name, site.kind, True, f"{recipe} recipe", 0)
    else:
        detail = site.reason or _NO_RECIPE
    return Entry(site.name, site.kind, False, detail, site.weights)


def leave_report(model: nn.Module, contents: Contents, uncaptured: dict[str, str]) -> None:
    """Describes a model that has just been loaded from `contents`. "Before" is the same model in floats."""
    modules = modules_of(model)
    stored = {modules[name]: each for name, each in _stored_weights(contents).items() if name in modules}
    made_floats = {name: modules.get(name.rpartition(".")[0]) for name in contents.floats_from}
    entries = {
        site.module: _entry(site, stored.get(site.module, ()), made_floats.values())
        for site in Survey(model, "", []).sites()
    }
    others = [
        Entry(name, "other", False, _MADE_FLOATS, 0)
        for name, each in made_floats.items()
        if each not in entries
    ]
    before = after = sum(each.nbytes for each in itertools.chain(model.parameters(), model.buffers()))
    total, counted = sum(each.numel() for each in model.parameters()), set[Tensor]()
    for module in stored:
        parts = {each for name, each in module.named_parameters() if not name.endswith("bias")}
        if parts & counted:  # it shares the codes of another layer
            entries[module] = replace(entries[module], weights=0)
        count, dtype = entries[module].weights, getattr(module, "weight_dtype", contents.dtype)
        before += count * dtype.itemsize - sum(each.nbytes for each in parts - counted)
        total += count - sum(each.numel() for each in parts - counted)
        counted |= parts
    vars(model)[ATTRIBUTE] = Report((*entries.values(), *others), before, after, total, uncaptured=uncaptured)
