"""`load`: check a checkpoint against a model, build its layers beside it, then change it in one step."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from narrowbit.checkpoint import configuration, files
from narrowbit.checkpoint.atomic import run_to_the_end
from narrowbit.checkpoint.contents import Contents, StoredExperts, StoredLayer, commonest_dtype, prefix_of
from narrowbit.checkpoint.experts import fitting_source
from narrowbit.checkpoint.layouts import gguf, native, reading
from narrowbit.checkpoint.modules import modules_of, parts_of, plain_name, require_whole, state_of
from narrowbit.checkpoint.names import as_named_in
from narrowbit.checkpoint.placing import (
    LayerBuilder,
    attention_sites,
    finish_loading,
    fitting_module,
    route_attention,
)
from narrowbit.checkpoint.reporting import ATTRIBUTE, warn_of_rounding
from narrowbit.convert.rewire import Changes
from narrowbit.errors import require_choice
from narrowbit.layers.experts import STACKS, QuantizedExperts
from narrowbit.layers.linear import QuantizedLinear
from narrowbit.layers.settings import AUTO
from narrowbit.ops.quantized import BACKENDS, CUDA_BACKENDS

Device = torch.device | str | int | None
Step = Callable[[], object]


def target_device(
    device: Device, backend: str | None, input_scales: str, capture: object
) -> torch.device | None:
    """Checks the arguments of loading. None: each layer runs where it is."""
    require_choice("backend", backend, BACKENDS)
    require_choice("input_scales", input_scales, ("stored", "measured"))
    if not isinstance(capture, bool) and capture != AUTO:
        raise ValueError(f"capture is {capture!r}; expected True, False or 'auto'")
    if device is None:
        return torch.device("cuda") if backend in CUDA_BACKENDS else None
    return torch.device(device)


def open_checkpoint(path: Path) -> files.Checkpoint:
    """Reads a folder or a file, in safetensors or GGUF."""
    if path.is_dir() and not any(path.glob("*.safetensors")):
        found = sorted({gguf.parts_named(file.name)[0] for file in path.glob("[!.]*.gguf")})
        if len(found) > 1:
            raise ValueError(f"{path} holds {found[0]} and {found[1]}; name the file to load")
        path = path.joinpath(*found)
    if not gguf.is_gguf(path):
        return files.read(path)
    checkpoint = files.Checkpoint(path, "the GGUF")
    with checkpoint.named_in_errors():
        checkpoint.decode = gguf.File(checkpoint).decode
    return checkpoint


def read_contents(
    checkpoint: files.Checkpoint,
    model: nn.Module,
    input_scales: str = "stored",
    dtype: torch.dtype | None = None,
) -> Contents:
    """The checkpoint's layers and tensors, under the model's names. What must become floats takes `dtype`."""
    try:
        if checkpoint.manifest is not None:
            contents = native.decode(checkpoint.tensors, checkpoint.manifest)
        else:
            contents = checkpoint.decode(dtype) if checkpoint.decode else reading.decode(checkpoint, dtype)
    except (KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"it has a damaged description: {error!r}") from None
    for layer in contents.layers.values():
        if input_scales == "measured" and layer.is_static:
            layer.input_format, layer.input_scale, layer.amax_limit = AUTO, None, None
    if checkpoint.manifest is None:
        warn_of_rounding(contents := as_named_in(model, contents))
    return contents


def _overwrite(tensor: Tensor, value: Tensor) -> None:
    with torch.inference_mode():  # a model that was built in this mode can be written only in it
        tensor.copy_(value)


class Installation:
    """Everything that loading will do. Making one raises on any mismatch, and changes nothing."""

    def __init__(
        self, model: nn.Module, contents: Contents, device: torch.device | None, backend: str | None
    ) -> None:
        """Tensors that the model has on the meta device go to `device`, in their stored type."""
        require_whole(model, writing=True)
        self._model, self._contents, self._device, self._backend = model, contents, device, backend
        self._modules = modules_of(model)
        self._builder = LayerBuilder(backend, device)
        self._layers = {name: self._build_layer(name, stored) for name, stored in contents.layers.items()}
        self._experts = {name: self._build_experts(name, each) for name, each in contents.experts.items()}
        self.writes = [
            step for names, current in self._other_tensors() for step in self._fill(names, current)
        ]
        """What follows `rewire`. It cannot fail, nor be undone."""
        for name, layer in self._layers.items():  # it may replace a quantized one with more parts
            parts = self._modules[name]._parameters
            stale = parts.keys() - layer._parameters.keys()
            self.writes += [functools.partial(parts.pop, part, None) for part in stale]

    def _home(self, tensor: Tensor) -> torch.device:
        return self._device or torch.device("cpu") if tensor.is_meta else tensor.device

    def _build_layer(self, name: str, stored: StoredLayer) -> QuantizedLinear:
        module = fitting_module(self._modules, name, stored)
        current = module.weight
        dtype = stored.dtype if current.is_meta and stored.dtype else current.dtype
        return self._builder.build(name, module, stored, dtype, self._home(current))

    def _build_experts(self, name: str, stored: StoredExperts) -> QuantizedExperts:
        source = fitting_source(self._modules, name, stored)
        current = next(self._modules[name].parameters())
        has_type = current.is_floating_point() and not current.is_meta
        dtype = current.dtype if has_type else self._contents.dtype
        return self._builder.build_experts(name, source, stored, dtype, self._home(current))

    def _other_tensors(self) -> list[tuple[list[str], Tensor]]:
        """Each of the model's tensors that no stored layer replaces, with its names."""
        state = state_of(self._model)
        for name, module in self._modules.items():
            if name in self._layers:
                for part in {"weight", *module._parameters} - {"bias"}:
                    state.pop(prefix_of(name) + part, None)
            elif name in self._experts:
                for part in (*module._parameters, *(f"{stack}_weight" for stack in STACKS)):
                    state.pop(prefix_of(name) + part, None)
            elif isinstance(module, QuantizedLinear | QuantizedExperts):
                raise ValueError(
                    f"{prefix_of(name)}weight is quantized in the model, but not in the checkpoint"
                )
        if strangers := self._contents.tensors.keys() - state.keys():
            raise ValueError(f"the checkpoint holds {min(strangers)}, which the model lacks")
        for name, buffer in self._model.named_buffers():
            if buffer.is_meta and plain_name(name) not in state:
                raise ValueError(
                    f"{name} is on the meta device, and is in no checkpoint since the model computes it."
                    " Use narrowbit.from_pretrained, or build the model under accelerate.init_empty_weights()"
                )
        tied = defaultdict(list)
        for name, tensor in state.items():
            tied[id(tensor)].append(name)
        return [(names, state[names[0]]) for names in tied.values()]

    def _value(self, name: str, current: Tensor) -> Tensor:
        value = self._contents.tensors[name]
        if value.shape != current.shape or value.is_floating_point() != current.is_floating_point():
            raise ValueError(
                f"{name} is {value.dtype} {list(value.shape)} in the checkpoint;"
                f" expected {current.dtype} {list(current.shape)}"
            )
        return value

    def _replacement(self, current: Tensor, value: Tensor) -> Tensor:
        value = value.to(self._home(current), value.dtype if current.is_meta else current.dtype, copy=True)
        return nn.Parameter(value, current.requires_grad) if isinstance(current, nn.Parameter) else value

    def _fill(self, names: list[str], current: Tensor) -> Iterator[Step]:
        """The writes that give one tensor its stored value."""
        values = {name: self._value(name, current) for name in names if name in self._contents.tensors}
        if not values:
            raise ValueError(f"the checkpoint lacks {names[0]}")
        first, value = next(iter(values.items()))
        untied = {name: each for name, each in values.items() if each is not value and not each.equal(value)}
        if untied and not current.is_meta:
            raise ValueError(f"the model ties {min(untied)} to {first}, but they differ in the checkpoint")
        owner, _, attribute = first.rpartition(".")
        if attribute == "_extra_state":
            yield functools.partial(self._modules[owner].set_extra_state, value.clone())
        elif not current.is_meta and 0 not in current.stride():  # an expanded tensor cannot be written
            yield functools.partial(_overwrite, current, value)
        else:
            shared = self._replacement(current, value)
            for name in names:
                owner, _, attribute = name.rpartition(".")
                filled = self._replacement(current, untied[name]) if name in untied else shared
                yield functools.partial(setattr, self._modules[owner], attribute, filled)

    def rewire(self, changes: Changes) -> None:
        """Installs the layers and the attention."""
        sites = attention_sites(self._model) if self._contents.attention else {}
        for name, layer in (self._layers | self._experts).items():
            changes.install_layer(self._modules[name], layer)
        changes.adapt_parents(self._model)
        route_attention(changes, sites, self._contents.attention, self._backend)

    def finish(self, capture: bool | str) -> None:
        """Makes the loaded model's blocks run as graphs, and leaves its report."""
        finish_loading(self._model, self._contents, capture, self._backend)


def commit(installations: list[Installation], capture: bool | str) -> None:
    """Changes the models. A failure or a Ctrl-C leaves them as they were, or else wholly loaded."""
    with Changes() as changes:
        for installation in installations:
            installation.rewire(changes)
        run_to_the_end([changes.keep, *(step for each in installations for step in each.writes)])
    for installation in installations:
        installation.finish(capture)


def _cast_as_built(model: nn.Module, contents: Contents, checkpoint: files.Checkpoint) -> None:
    """Tensors on the meta device keep their stored type, unless the model has a better claim.

    It has one if it was given a 16-bit type, and over GGUF's floats, which are of mixed types.
    """
    if checkpoint.manifest is None and (contents.dtype != torch.float32 or checkpoint.decode):
        for name, own in state_of(model).items():
            stored = contents.tensors.get(name)
            if own.is_meta and own.is_floating_point() and stored is not None and stored.is_floating_point():
                contents.tensors[name] = stored.to(own.dtype)


def _sources(model: Any, path: Path) -> list[tuple[nn.Module, Path]]:
    """A pipeline's denoisers have a subfolder each, or in version 1 a file with all under their names."""
    parts = parts_of(model)
    if "" not in parts and (files.is_ours(path) or (path / files.OWN_NAME).is_file()):
        return [(nn.ModuleDict(parts), path)]
    if path.is_file():
        if len(parts) > 1:
            raise ValueError(f"{path} is one denoiser's file; load it into one of {', '.join(parts)}")
        return [(part, path) for part in parts.values()]
    return [(part, path / name) for name, part in parts.items()]


def load(
    model: Any,
    folder: files.Location,
    *,
    device: Device = None,
    backend: str | None = None,
    input_scales: str = "stored",
    capture: bool | str = AUTO,
    check_config: bool = True,
) -> None:
    """Puts a checkpoint's weights into a model, in place, converting the layers that it has quantized.

    A truncated or mismatched checkpoint raises a ValueError that names the tensor, and leaves the model
    as it was. Afterwards the `narrowbit_report` of the model, or of each denoiser, says what it holds.

    Args:
        model: An `nn.Module` or a diffusers pipeline, optimized or not. It may be on the meta device.
        folder: What `save` or another tool wrote: a folder, or one file.
        device: Where the model will run, if it is elsewhere now. Only meta tensors are put there.
        backend: The back end that must run the calls. None takes the best.
        input_scales: "stored" uses the checkpoint's static input scales or limit, where it has any.
            "measured" drops them, and quantizes inputs as `optimize` would.
        capture: Whether the repeated blocks run as rewritten graphs, as in `optimize`.
        check_config: Refuses a checkpoint whose configuration differs from the model's.
    """
    target, installations = target_device(device, backend, input_scales, capture), []
    with torch.inference_mode(False):  # the model may be used outside that mode
        for module, path in (sources := _sources(model, Path(folder).expanduser())):
            checkpoint = open_checkpoint(path)
            with checkpoint.named_in_errors():
                contents = read_contents(checkpoint, module, input_scales, commonest_dtype(state_of(module)))
                _cast_as_built(module, contents, checkpoint)
                if check_config:
                    configuration.require_same(module, checkpoint.stated or checkpoint.config)
                installations.append(Installation(module, contents, target, backend))
        commit(installations, capture)
    if not isinstance(model, nn.Module) and isinstance(joint := sources[0][0], nn.ModuleDict):
        for part in joint.values():  # denoisers from one file share its report
            vars(part)[ATTRIBUTE] = vars(joint)[ATTRIBUTE]
