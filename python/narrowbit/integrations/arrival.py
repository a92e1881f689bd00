"""What the two libraries' quantizers share: a layer is converted when their loader reaches its weight."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from narrowbit import private
from narrowbit.checkpoint import files
from narrowbit.checkpoint.configuration import is_transformers
from narrowbit.checkpoint.contents import prefix_of
from narrowbit.checkpoint.experts import fitting_source
from narrowbit.checkpoint.layouts.native import is_notice
from narrowbit.checkpoint.layouts.reading import require_floats
from narrowbit.checkpoint.loading import read_contents
from narrowbit.checkpoint.modules import is_sharded, modules_of, remove_modules, state_of
from narrowbit.checkpoint.names import as_renamed_in
from narrowbit.checkpoint.placing import (
    LayerBuilder,
    attention_sites,
    finish_loading,
    fitting_module,
    route_attention,
)
from narrowbit.checkpoint.reporting import ATTRIBUTE
from narrowbit.convert.offloading import offloading_of
from narrowbit.convert.optimize import optimize
from narrowbit.convert.rewire import Changes
from narrowbit.integrations.config import NarrowbitConfig
from narrowbit.layers.experts import QuantizedExperts
from narrowbit.layers.settings import AUTO

# The arguments of `optimize` that are about a whole model, as they are for one layer of it.
_ONE_LAYER: dict[str, Any] = dict(
    attention=None, skip=(), include="*", capture=False, kv_cache=None, sparse_error=None
)
# PyTorch's own. The libraries leave tensors where the file maps them, and a BLAS rounds otherwise there.
_ALIGNMENT = 64


def refuse_disk(device_map: object) -> None:
    """The libraries would look for float weights there."""
    if isinstance(device_map, Mapping) and "disk" in device_map.values():
        raise ValueError("device_map offloads to the disk, which narrowbit cannot load into; use the CPU")


def _running_device(device_map: object) -> torch.device | None:
    """Layers that a device map leaves on the CPU run on its GPU."""
    if isinstance(device_map, Mapping):
        gpus = (each for each in map(torch.device, device_map.values()) if each.type == "cuda")
        return next(gpus, None)
    return torch.device("cuda") if device_map is not None and torch.cuda.is_available() else None


class Arrival:
    """One model's loading. This base has nothing to convert."""

    def __init__(self) -> None:
        self.element_sizes: dict[str, float] = {}
        """The weights that `place` takes, with the bytes that each element will need."""
        self.own_keys: set[str] = set()
        """Stored tensors that the library should pass over."""

    def place(self, key: str, tensor: Tensor, device: torch.device) -> None:
        """Converts the layer whose weight the loader has just read."""

    def finish(self) -> None:
        """Does what needs the whole model."""


@contextlib.contextmanager
def _with_stand_ins(model: nn.Module, ties: Mapping[str, str]) -> Iterator[None]:
    """Parameters look real to `optimize`, and take no memory."""
    places = [(each._parameters, dict(each._parameters)) for each in model.modules()]
    stand_ins = {
        id(each): nn.Parameter(torch.zeros((), dtype=each.dtype, device="cpu").expand(each.shape), False)
        for each in model.parameters()
    }
    named = dict(model.named_parameters(remove_duplicate=False))
    for target in ties.keys() & named.keys():
        stand_ins[id(named[target])] = stand_ins[id(named[ties[target]])]
    try:
        for parameters, own in places:
            parameters.update({name: stand_ins.get(id(each)) for name, each in own.items()})
        yield
    finally:
        for parameters, own in places:
            parameters.update(own)


def _weights_of(name: str, module: nn.Module) -> set[str]:
    """The keys that must be read before a module is converted. A linear layer keeps its bias as it is."""
    parts = [part for part, each in module._parameters.items() if each is not None and part != "bias"]
    return {prefix_of(name) + part for part in parts}


class FloatArrival(Arrival):
    """Quantizes a float checkpoint."""

    def __init__(self, model: nn.Module, options: dict[str, Any], ties: Mapping[str, str]) -> None:
        """Layers whose weights are in `ties` wait for `finish`."""
        super().__init__()
        self._model, self._options, self._plan = model, options, None
        if options.get("example_inputs") is not None:
            return
        with _with_stand_ins(model, ties):
            self._plan = report = optimize(model, **options, dry_run=True)
        state = state_of(model)
        self._awaited = {
            each.name: _weights_of(each.name, model.get_submodule(each.name))
            for each in report.converted
            if each.kind in ("linear", "experts")
        }
        keys = [key for own in self._awaited.values() for key in own]
        weights = [state[key] for key in keys]
        after = sum(each.nbytes for each in weights) - (report.bytes_before - report.bytes_after)
        size = after / max(sum(each.numel() for each in weights), 1)
        self.element_sizes = {key: size for key in keys if key not in (*ties, *ties.values())}

    def place(self, key: str, tensor: Tensor, device: torch.device) -> None:
        name, _, part = key.rpartition(".")
        module = self._model.get_submodule(name)
        if type(tensor) is Tensor and tensor.shape == getattr(module, part).shape:  # not one rank's share
            self._awaited[name].discard(key)
        setattr(module, part, weight := nn.Parameter(tensor.to(device)))
        private.mark_loaded(weight)
        if not self._awaited[name]:
            optimize(module, **self._options | _ONE_LAYER)

    def finish(self) -> None:
        report = optimize(self._model, **self._options)
        if plan := self._plan:  # the library may have kept some floats wider than they were planned
            before = plan.bytes_before + report.bytes_after - plan.bytes_after
            report = replace(
                report, entries=plan.entries, bytes_before=before, total_weights=plan.total_weights
            )
        vars(self._model)[ATTRIBUTE] = report


class StoredArrival(Arrival):
    """Loads our own layout. The library reads the floats, and says where each layer goes."""

    def __init__(
        self, model: Any, checkpoint: files.Checkpoint, dtype: torch.dtype, runs_on: torch.device | None
    ) -> None:
        super().__init__()
        self._model, self._checkpoint, self._dtype = model, checkpoint, dtype
        self._builder = LayerBuilder(None, runs_on)
        # Asked for the type that it was saved in, the model gets back each tensor's own.
        self._as_saved = str(dtype) == f"torch.{(checkpoint.manifest or {}).get('dtype')}"
        with checkpoint.named_in_errors():
            stored = read_contents(checkpoint, model)
            self.own_keys = checkpoint.tensors.keys() - stored.tensors.keys()
            self.own_keys -= {key for key in self.own_keys if is_notice(checkpoint.tensors[key])}
            self.contents = as_renamed_in(model, stored)
            remove_modules(model, self.contents.absent)
            self._modules = modules_of(model)
            for name, layer in self.contents.layers.items():
                if name in self._modules:  # a model without the head that was saved passes it over
                    fitting_module(self._modules, name, layer)
                    size = layer.weight.nbytes / max(layer.weight.shape.numel(), 1)
                    self.element_sizes[prefix_of(name) + "weight"] = size
            for name, experts in self.contents.experts.items():
                source = fitting_source(self._modules, name, experts)
                size = sum(each.weight.nbytes for each in experts.stacks) / sum(map(math.prod, source.shapes))
                self.element_sizes |= dict.fromkeys(_weights_of(name, self._modules[name]), size)
            self._require_complete()
        self._waiting = set(self.element_sizes)

    def _require_complete(self) -> None:
        """The libraries make up what is missing, which is right only for a new head."""
        config = self._checkpoint.config
        if type(self._model).__name__ in (config.get("_class_name"), *(config.get("architectures") or ())):
            for name in state_of(self._model):
                if name not in self.contents.tensors and name not in self.element_sizes:
                    raise ValueError(f"the checkpoint lacks {name}")

    def place(self, key: str, tensor: Tensor, device: torch.device) -> None:
        name = key.rpartition(".")[0]
        module = self._modules[name]
        self._waiting.discard(key)
        if isinstance(module, QuantizedExperts):  # they came whole with the first of their keys
            return
        layer: nn.Module
        if experts := self.contents.experts.get(name):
            source = fitting_source(self._modules, name, experts)
            layer = self._builder.build_experts(name, source, experts, self._dtype, device)
        else:
            stored = self.contents.layers[name]
            dtype = stored.dtype if self._as_saved and stored.dtype else self._dtype
            layer = self._builder.build(name, module, stored, dtype, device)
        with Changes() as changes:
            changes.install_layer(module, layer)
            changes.keep()

    def _restore(self, name: str, dtype: torch.dtype, value: Tensor | None) -> None:
        """Mends a tensor that the library has cast, or has missed since it is stored under another name."""
        owner, _, attribute = name.rpartition(".")
        current = getattr(self._modules.get(owner), attribute, None)
        if not isinstance(current, Tensor) or self._modules[owner] in self._offloaded:
            return
        dtype = dtype if self._as_saved else current.dtype
        # transformers marks what it has read, and diffusers leaves the rest on the meta device.
        marks = is_transformers(self._model) and value is not None
        if current.is_meta and value is not None:
            setattr(
                self._modules[owner],
                attribute,
                nn.Parameter(value.to(dtype, copy=True), current.requires_grad),
            )
        elif current.dtype != dtype or (marks and not private.is_loaded(current)):
            current.data = (current if value is None else value).to(current.device, dtype, copy=True)
        elif current.is_cpu and current.data_ptr() % _ALIGNMENT:
            current.data = current.data.clone()

    def finish(self) -> None:
        with self._checkpoint.named_in_errors():
            if is_sharded(self._model):
                raise ValueError("it cannot be split across ranks as it loads; use narrowbit.parallel.shard")
            if self._waiting:
                raise ValueError(f"the library's loader did not find {min(self._waiting)}")
            self._offloaded = offloading_of(self._model)
            for name, value in self.contents.tensors.items():
                self._restore(name, value.dtype, value)
            for name, dtype in self.contents.buffer_dtypes.items():
                self._restore(name, dtype, None)
            sites = attention_sites(self._model)
            recipes = {name: each for name, each in self.contents.attention.items() if name in sites}
            with Changes() as changes:
                changes.adapt_parents(self._model)
                route_attention(changes, sites, recipes, None)
                changes.keep()
        finish_loading(self._model, self.contents, AUTO, None)


def begin(
    model: nn.Module,
    config: NarrowbitConfig,
    checkpoint_files: Sequence[str],
    dtype: torch.dtype,
    device_map: object,
    *,
    ties: Mapping[str, str] | None = None,
    keep_attention: bool = False,
) -> Arrival:
    """Plans the loading of a model that is still on the meta device."""
    refuse_disk(device_map)
    runs_on, paths = _running_device(device_map), [Path(file) for file in checkpoint_files]
    if paths and all(path.suffix == ".safetensors" for path in paths):
        checkpoint = files.read_files(paths[0].parent, paths)
        if checkpoint.manifest is not None and (
            config.saved or any(map(checkpoint.manifest.get, ("layers", "experts")))
        ):
            arrival = StoredArrival(model, checkpoint, dtype, runs_on)
            if keep_attention:
                arrival.contents.attention.clear()
            return arrival
        checkpoint.layout = "a float model's"
        with checkpoint.named_in_errors():
            require_floats(sorted(checkpoint.tensors.keys() - state_of(model).keys()))
    options = {"device": runs_on, **({"attention": None} if keep_attention else {}), **config.options}
    if config.saved:  # a variant of float weights may share its config.json with ours
        return Arrival()
    return FloatArrival(model, options, ties or {})
