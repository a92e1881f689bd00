"""`load`: check a checkpoint against a model, build its layers beside it, then change it in one step."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from narrowbit.checkpoint import files, foreign, native
from narrowbit.checkpoint.contents import Contents, StoredLayer, prefix_of
from narrowbit.checkpoint.names import as_named_in
from narrowbit.checkpoint.saving import as_module, require_whole
from narrowbit.convert.rewire import Changes
from narrowbit.convert.survey import Site, Survey, is_conv1d, why_not_plain
from narrowbit.errors import UnsupportedError, require_choice
from narrowbit.layers.linear import CORRECTION, QuantizedLinear
from narrowbit.layers.settings import AUTO, RECIPES, AttentionSettings, choose_settings
from narrowbit.layers.static_linear import StaticLinear
from narrowbit.ops.quantized import BACKENDS, CUDA_BACKENDS, QuantizedTensor, pack

Device = torch.device | str | int | None


def read_contents(checkpoint: files.Checkpoint, model: nn.Module, input_scales: str) -> Contents:
    """The checkpoint's layers and tensors, under the model's names."""
    require_choice("input_scales", input_scales, ("stored", "measured"))
    try:
        if checkpoint.manifest is None:
            contents = foreign.decode(checkpoint)
        else:
            contents = native.decode(dict(checkpoint.tensors), checkpoint.manifest)
    except (KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"{checkpoint.path} has a damaged description: {error!r}") from None
    for layer in contents.layers.values():
        if input_scales == "measured" and _is_static(layer):
            layer.input_format, layer.input_scale, layer.amax_limit = AUTO, None, None
    return as_named_in(model, contents) if checkpoint.manifest is None else contents


def _is_static(layer: StoredLayer) -> bool:
    return layer.input_scale is not None or layer.amax_limit is not None


def _check_static(prefix: str, layer: StoredLayer) -> None:
    limit = layer.amax_limit
    if limit is not None and not (isinstance(limit, int | float) and limit > 0 and layer.input_scale is None):
        raise ValueError(f"{prefix}weight has the input limit {limit!r}; expected a positive number")
    if layer.input_format not in ("fp8_tensor", "fp8_row", "int8_row"):
        raise ValueError(f"{prefix}weight has stored scales for inputs of format {layer.input_format!r}")


class Installation:
    """Everything that loading will do. Making one raises on any mismatch, and changes nothing."""

    def __init__(self, model: nn.Module, contents: Contents, device: Device, backend: str | None) -> None:
        """Tensors that the model has on the meta device go to `device`, in their stored type."""
        require_choice("backend", backend, BACKENDS)
        if device is None and backend in CUDA_BACKENDS:
            device = "cuda"
        require_whole(model, "load")
        self._model, self._backend = model, backend
        self._device = None if device is None else torch.device(device)
        self._modules = dict(model.named_modules(remove_duplicate=False))
        self._stored = dict(contents.tensors)
        self._weights: dict[int, QuantizedTensor] = {}
        self._layers = {name: self._build_layer(name, stored) for name, stored in contents.layers.items()}
        self._tensors = self._match_tensors()
        self._attention = self._match_attention(contents.attention)

    def _home(self, tensor: Tensor) -> torch.device:
        return self._device or torch.device("cpu") if tensor.is_meta else tensor.device

    def _placed(self, weight: QuantizedTensor, home: torch.device, runs_on: torch.device) -> QuantizedTensor:
        """A copy, so that the model does not depend on the mapped file. Tied layers share it."""
        key = weight.data.data_ptr()
        if key not in self._weights:
            parts = (part.to(home, copy=True).contiguous() for part in (weight.data, weight.scales))
            placed = QuantizedTensor(next(parts), next(parts), weight.format, weight.shape, weight.group_size)
            self._weights[key] = pack(placed, self._backend) if home.type == runs_on.type == "cpu" else placed
        return self._weights[key]

    def _build_layer(self, name: str, stored: StoredLayer) -> QuantizedLinear:
        module, prefix, weight = self._modules.get(name), prefix_of(name), stored.weight
        # Only our own checkpoints are known to hold a Conv1D's weight transposed.
        transposed = module is not None and is_conv1d(module) and stored.dtype is not None
        if module is None or not (isinstance(module, nn.Linear) or transposed):
            raise ValueError(
                f"{prefix}weight is quantized in the checkpoint, but the model has no nn.Linear there"
            )
        if reason := why_not_plain(module):
            raise ValueError(f"{prefix}weight is quantized in the checkpoint, but {reason}")
        current: Any = module.weight
        if (shape := list(current.shape[:: -1 if transposed else 1])) != list(weight.shape):
            raise ValueError(
                f"{prefix}weight has shape {list(weight.shape)} in the checkpoint; expected {shape}"
            )
        dtype = stored.dtype if current.is_meta and stored.dtype else current.dtype
        home = self._home(current)
        runs_on = self._device or home
        if static := _is_static(stored):
            _check_static(prefix, stored)
        try:
            settings = choose_settings(
                weight.operands()[3:], dtype, runs_on, bias=module.bias is not None,
                input_format=stored.input_format, accumulate=stored.accumulate, backend=self._backend,
            )  # fmt: skip
        except UnsupportedError as error:
            advice = '. With input_scales="measured" it need not use its stored input scale' if static else ""
            raise UnsupportedError(f"{prefix}weight: {error}{advice}") from None
        except (TypeError, ValueError) as error:
            raise ValueError(f"{prefix}weight: {error}") from None
        parts = self._placed(weight, home, runs_on), module._parameters.get("bias")
        layer: QuantizedLinear
        if static:
            scale = None if stored.input_scale is None else stored.input_scale.to(home)
            layer = StaticLinear(
                *parts, dtype=dtype, settings=settings, input_scale=scale, amax_limit=stored.amax_limit
            )
        else:
            layer = QuantizedLinear(*parts, dtype=dtype, settings=settings)

        if all(prefix + part in self._stored for part in CORRECTION):
            up, down = (self._stored.pop(prefix + part).to(home, dtype, copy=True) for part in CORRECTION)
            if up.ndim != 2 or [up.shape, down.shape] != [(shape[0], up.shape[1]), (up.shape[1], shape[1])]:
                raise ValueError(f"{prefix}correction_up and correction_down do not make a {shape} matrix")
            layer._set_correction((up, down))
        return layer

    def _match_tensors(self) -> list[tuple[list[str], Tensor, Tensor]]:
        """For each of the model's other tensors: its names, itself, and its new value."""
        for name, module in self._modules.items():
            if isinstance(module, QuantizedLinear) and name not in self._layers:
                raise ValueError(
                    f"{prefix_of(name)}weight is quantized in the model, but not in the checkpoint"
                )
        replaced = {
            prefix_of(name) + part
            for name in self._layers
            for part in ("weight", "codes", "scales", "input_scale", *CORRECTION)
        }
        state = {
            name: each
            for name, each in self._model.state_dict(keep_vars=True).items()
            if name not in replaced
        }
        if strangers := self._stored.keys() - state.keys():
            raise ValueError(f"the checkpoint holds {min(strangers)}, which the model lacks")
        for name, buffer in self._model.named_buffers():
            if buffer.is_meta and name not in state:
                raise ValueError(
                    f"{name} is on the meta device, and is in no checkpoint since the model computes it."
                    " Use narrowbit.from_pretrained, or build the model under accelerate.init_empty_weights()"
                )
        tied = defaultdict(list)
        for name, tensor in state.items():
            tied[id(tensor)].append(name)
        return [(names, state[names[0]], self._value_for(names, state[names[0]])) for names in tied.values()]

    def _value_for(self, names: list[str], current: Tensor) -> Tensor:
        present = [name for name in names if name in self._stored]
        if not present:
            raise ValueError(f"the checkpoint lacks {names[0]}")
        value = self._stored[present[0]]
        if value.shape != current.shape or value.is_floating_point() != current.is_floating_point():
            raise ValueError(
                f"{present[0]} is {value.dtype} {list(value.shape)} in the checkpoint;"
                f" expected {current.dtype} {list(current.shape)}"
            )
        for name in present[1:]:
            if self._stored[name] is not value and not torch.equal(self._stored[name], value):
                raise ValueError(f"the model ties {name} to {present[0]}, but they differ in the checkpoint")
        return value.to(self._home(current), copy=True) if current.is_meta else value

    def _match_attention(self, recipes: dict[str, str]) -> list[tuple[Site, AttentionSettings]]:
        sites = {site.module: site for site in Survey(self._model, "", []).sites() if site.route}
        matched = []
        for name, recipe in recipes.items():
            require_choice(f"the recipe of {name}", recipe, RECIPES)
            if self._modules.get(name) not in sites:
                raise ValueError(
                    f"the checkpoint has a recipe for {name}, which is no attention module of the model"
                )
            matched.append((sites[self._modules[name]], AttentionSettings(recipe, self._backend)))
        return matched

    def commit(self) -> None:
        """Changes the model."""
        with Changes() as changes:
            for name, layer in self._layers.items():
                changes.install_layer(self._modules[name], layer)
            changes.adapt_parents(self._model)
            for site, settings in self._attention:
                changes.route_attention(site, settings)
            changes.keep()
        for name, layer in self._layers.items():
            if not isinstance(layer, StaticLinear):  # it may replace one that was
                self._modules[name]._parameters.pop("input_scale", None)
        for names, current, value in self._tensors:
            if not current.is_meta:
                with torch.no_grad():
                    current.copy_(value)
                continue
            filled = (
                nn.Parameter(value, current.requires_grad) if isinstance(current, nn.Parameter) else value
            )
            for name in names:
                owner, _, attribute = name.rpartition(".")
                setattr(self._modules[owner], attribute, filled)


def load(
    model: Any,
    folder: files.Location,
    *,
    device: Device = None,
    backend: str | None = None,
    input_scales: str = "stored",
) -> None:
    """Puts a checkpoint's weights into a model, in place, converting the layers that it has quantized.

    A truncated or mismatched checkpoint raises a ValueError that names the tensor, and leaves the model
    as it was.

    Args:
        model: An `nn.Module` or a diffusers pipeline, optimized or not. It may be on the meta device.
        folder: What `save` or another tool wrote: a folder, or one safetensors file.
        device: Where the model will run, if it is elsewhere now. Only meta tensors are put there.
        backend: The back end that must run the calls. None takes the best.
        input_scales: "stored" uses the checkpoint's static input scales or limit, where it has any.
            "measured" drops them, and quantizes inputs as `optimize` would.
    """
    module = as_module(model)
    Installation(module, read_contents(files.read(folder), module, input_scales), device, backend).commit()
