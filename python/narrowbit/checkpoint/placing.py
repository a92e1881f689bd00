"""Turning what a checkpoint holds into a model's layers and attention."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from narrowbit.checkpoint.contents import Contents, StoredExperts, StoredLayer, prefix_of
from narrowbit.checkpoint.modules import is_optimized, modules_of, recipe_of
from narrowbit.checkpoint.reporting import leave_report
from narrowbit.convert.finish import start_capture
from narrowbit.convert.rewire import Changes
from narrowbit.convert.stacks import Source
from narrowbit.convert.survey import Site, Survey, is_conv1d, why_not_plain
from narrowbit.errors import UnsupportedError
from narrowbit.layers.experts import QuantizedExperts
from narrowbit.layers.linear import QuantizedLinear
from narrowbit.layers.mapped_linear import MappedLinear, check_input_map
from narrowbit.layers.settings import AttentionSettings, LinearSettings, choose_settings
from narrowbit.layers.static_linear import StaticLinear
from narrowbit.ops.quantized import QuantizedTensor, pack
from narrowbit.ops.recipes import check_spelling


def _check_static(prefix: str, layer: StoredLayer) -> None:
    limit = layer.amax_limit
    if limit is not None and not (isinstance(limit, int | float) and limit > 0 and layer.input_scale is None):
        raise ValueError(f"{prefix}weight has the input limit {limit!r}; expected a positive number")
    if layer.input_format not in ("fp8_tensor", "fp8_row", "int8_row"):
        raise ValueError(f"{prefix}weight has stored scales for inputs of format {layer.input_format!r}")
    if layer.input_map:
        raise ValueError(
            f'{prefix}weight has both reordered columns and stored input scales; pass input_scales="measured"'
        )


def fitting_module(modules: Mapping[str, nn.Module], name: str, stored: StoredLayer) -> Any:
    """The module that a stored layer will replace. Raises if it cannot."""
    module, prefix = modules.get(name), prefix_of(name)
    # Only our own checkpoints are known to hold a Conv1D's weight transposed.
    transposed = module is not None and is_conv1d(module) and stored.dtype is not None
    if module is None or not (isinstance(module, nn.Linear) or transposed):
        raise ValueError(
            f"{prefix}weight is quantized in the checkpoint, but the model has no nn.Linear there"
        )
    if reason := why_not_plain(module):
        raise ValueError(f"{prefix}weight is quantized in the checkpoint, but {reason}")
    current: Any = module.weight
    if (shape := list(current.shape[:: -1 if transposed else 1])) != (found := list(stored.weight.shape)):
        raise ValueError(f"{prefix}weight has shape {found} in the checkpoint; expected {shape}")
    if stored.correction is not None:
        up, down = stored.correction
        if up.ndim != 2 or [up.shape, down.shape] != [(shape[0], up.shape[1]), (up.shape[1], shape[1])]:
            raise ValueError(f"{prefix}correction_up and correction_down do not make a {shape} matrix")
    check_input_map(prefix, stored.input_map, shape[1])
    if stored.is_static:
        _check_static(prefix, stored)
    return module


def _copied(weight: QuantizedTensor, home: torch.device) -> QuantizedTensor:
    parts = {part: each.to(home, copy=True).contiguous() for part, each in weight.parts.items()}
    return QuantizedTensor.from_parts(parts, weight.spelling, weight.shape)


class LayerBuilder:
    """Makes layers that do not depend on the mapped files. Those that were tied share their weight."""

    def __init__(self, backend: str | None, runs_on: torch.device | None) -> None:
        """If `runs_on` is None, each layer runs where it is."""
        self._backend, self._runs_on = backend, runs_on
        self._built: dict[tuple[object, ...], QuantizedLinear] = {}

    def _settings(
        self, prefix: str, stored: StoredLayer, dtype: torch.dtype, device: torch.device, bias: bool
    ) -> LinearSettings:
        try:
            return choose_settings(
                stored.weight.operands()[3:], dtype, device, bias=bias,
                input_format=stored.input_format, accumulate=stored.accumulate, backend=self._backend,
            )  # fmt: skip
        except UnsupportedError as error:
            advice = '. With input_scales="measured" it need not use its stored input scale'
            raise UnsupportedError(f"{prefix}weight: {error}{advice if stored.is_static else ''}") from None
        except (TypeError, ValueError) as error:
            raise ValueError(f"{prefix}weight: {error}") from None

    def build(
        self, name: str, module: Any, stored: StoredLayer, dtype: torch.dtype, home: torch.device
    ) -> QuantizedLinear:
        """The replacement of `module`, with its tensors on `home`."""
        runs_on, source = self._runs_on or home, stored.weight
        settings = self._settings(prefix_of(name), stored, dtype, runs_on, module.bias is not None)
        key = home, source.shape, source.spelling, *(part.data_ptr() for part in source.parts.values())
        if twin := self._built.get(key):
            weight = twin.quantized
        else:
            weight = _copied(source, home)
            weight = pack(weight, self._backend) if home.type == runs_on.type == "cpu" else weight
        bias = module._parameters.get("bias")
        layer: QuantizedLinear
        if stored.is_static:
            scale = None if stored.input_scale is None else stored.input_scale.to(home)
            layer = StaticLinear(
                weight, bias, dtype=dtype, settings=settings, input_scale=scale, amax_limit=stored.amax_limit
            )
        elif stored.input_map:
            input_map = {part: each.to(home, copy=True) for part, each in stored.input_map.items()}
            layer = MappedLinear(weight, bias, dtype=dtype, settings=settings, input_map=input_map)
        else:
            layer = QuantizedLinear(weight, bias, dtype=dtype, settings=settings)
        if twin is not None:
            layer.share_weight(twin)
        if stored.correction is not None:
            up, down = (factor.to(home, dtype, copy=True) for factor in stored.correction)
            layer._set_correction((up, down))
        self._built[key] = layer  # not its tensors, which stacking the projections is to free
        return layer

    def build_experts(
        self, name: str, source: Source, stored: StoredExperts, dtype: torch.dtype, home: torch.device
    ) -> QuantizedExperts:
        """The replacement of a module of experts, with its tensors on `home`."""
        gate_up, down = (_copied(stack.weight, home) for stack in stored.stacks)
        biases = (None if bias is None else bias.to(home, copy=True) for bias in stored.biases)
        try:
            return source.layer(
                gate_up, down, *biases, device=self._runs_on or home, dtype=dtype,
                input_format=stored.stacks[0].input_format, backend=self._backend,
            )  # fmt: skip
        except UnsupportedError as error:
            raise UnsupportedError(f"{name}: {error}") from None
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name}: {error}") from None


def attention_sites(model: nn.Module) -> dict[str, Site]:
    """The model's attention modules, under each of their names."""
    sites = {site.module: site for site in Survey(model, "", []).sites() if site.kind == "attention"}
    return {name: sites[module] for name, module in modules_of(model).items() if module in sites}


def route_attention(
    changes: Changes, sites: Mapping[str, Site], recipes: Mapping[str, str], backend: str | None
) -> None:
    """Gives attention modules their stored recipes, where `optimize` would take them over."""
    for name, recipe in recipes.items():
        check_spelling(f"the recipe of {name}", recipe)
        if name not in sites:
            raise ValueError(
                f"the checkpoint has a recipe for {name}, which is no attention module of the model"
            )
        changes.route_attention(sites[name], AttentionSettings(recipe, backend))


def finish_loading(model: nn.Module, contents: Contents, capture: bool | str, backend: str | None) -> None:
    """Captures blocks as `optimize` did, and leaves the report. Attention without a recipe stays."""
    uncaptured = {}
    if is_optimized(model):
        sites = attention_sites(model).values()
        skipped = {site.module for site in sites if site.route and not recipe_of(site.module)}
        if any(map(recipe_of, model.modules())):
            uncaptured = start_capture({"": model}, capture, skipped, backend, contents.kv_cache)
        else:
            uncaptured = start_capture({"": model}, capture, None, backend)
    leave_report(model, contents, uncaptured)
