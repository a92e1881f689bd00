"""`optimize`: survey a model, quantize its layers beside it, then change it in one step."""

import bisect
import itertools
import math
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from narrowbit import _C
from narrowbit.convert.calibration import Calibration
from narrowbit.convert.distributed import local
from narrowbit.convert.finish import start_capture
from narrowbit.convert.report import Entry, Report
from narrowbit.convert.rewire import Changes
from narrowbit.convert.survey import Site, Survey, is_conv1d, roots_of
from narrowbit.errors import UnsupportedError, require_choice
from narrowbit.layers.linear import QuantizedLinear
from narrowbit.layers.settings import (
    AUTO,
    RECIPES,
    AttentionSettings,
    LinearSettings,
    choose_settings,
    default_weight_format,
)
from narrowbit.ops import operators
from narrowbit.ops.quantized import BACKENDS, CUDA_BACKENDS, QuantizedTensor, pack, quantize
from narrowbit.ops.storage import DEFAULT_GROUP_SIZE, DTYPES, geometry


@dataclass
class _Conversion:
    """A layer that a kernel takes."""

    site: Site
    whole: object
    """The parameter, of which `source` may be one rank's share."""
    source: Tensor
    description: tuple[str, int, int, int]
    device: torch.device
    settings: LinearSettings
    layer: QuantizedLinear | None = None
    error: float | None = None

    @property
    def packer(self) -> str | None:
        """The back end whose layout the weight takes. CUDA reads plain weights."""
        return None if self.device.type == "cuda" else self.settings.backend or "cpu"

    @property
    def nbytes(self) -> int:
        _, *stored = _C.storage(*self.description, "cpu" if self.packer == "cpu" else None)
        return sum(DTYPES[dtype].itemsize * math.prod(shape) for dtype, shape in stored)


def optimize(
    model: Any,
    *,
    weight_format: str | None = AUTO,
    input_format: str | None = AUTO,
    attention: str | None = AUTO,
    accumulate: str = AUTO,
    device: torch.device | str | int | None = None,
    backend: str | None = None,
    skip: Iterable[str] = (),
    example_inputs: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    max_error: float | None = None,
    dry_run: bool = False,
    strict: bool = False,
    group_size: int = DEFAULT_GROUP_SIZE,
    capture: bool | str = AUTO,
) -> Report:
    """Puts a model's linear layers and attention on narrowbit's kernels, in place.

    Input embedders, modulation layers and output heads keep their precision. A failure leaves the model
    as it was.

    Args:
        model: An `nn.Module`, or a diffusers pipeline, whose denoisers are then optimized.
        weight_format: "auto" is fp8_row on cards with FP8, else int8_row. None leaves the layers alone.
        input_format: What the layers' inputs are quantized to. None is weight-only.
        attention: A recipe. None leaves attention alone.
        accumulate: "precise" or "fast", which "auto" takes on CUDA.
        device: Where the model will run, if it is elsewhere now. It is not moved.
        backend: The back end that must run the calls. None takes the best.
        skip: Globs that name modules to leave, with all that is within them.
        example_inputs: Keyword arguments for the model, or a list of such. The report then has errors.
        max_error: Bounds the relative L2 error of the output on the examples, by leaving the worst layers.
        dry_run: Only reports.
        strict: Raises where a layer or an attention call would be left because no kernel takes it.
        group_size: For int8_group and int4_group weights.
        capture: Whether the repeated blocks run as rewritten graphs. "auto" does on CUDA.
    """
    _check_format("weight_format", weight_format, group_size)
    _check_format("input_format", input_format, DEFAULT_GROUP_SIZE)
    require_choice("attention", attention, (*RECIPES, None))
    require_choice("accumulate", accumulate, (AUTO, "precise", "fast"))
    require_choice("backend", backend, BACKENDS)
    _check_switch("capture", capture)
    if max_error is not None and (example_inputs is None or not max_error >= 0):
        raise ValueError(f"max_error is {max_error!r}; expected a number of 0 or more, with example_inputs")
    target = _target_device(device, backend)
    roots, sites = _survey(model, skip)
    calibration = None if example_inputs is None else Calibration(model, roots, example_inputs)

    for site in sites:
        if site.kind == "linear" and weight_format is None:
            site.reason = "weight_format is None"
        if site.kind == "attention" and attention is None:
            site.reason, site.route = "attention is None", None
    choices = {"input_format": input_format, "accumulate": accumulate, "backend": backend}
    conversions = _plan(sites, weight_format or AUTO, group_size, target, strict, choices)
    tensors = {id(t): t for root in roots for t in itertools.chain(root.parameters(), root.buffers())}
    total_weights = sum(t.numel() for t in tensors.values() if isinstance(t, nn.Parameter))
    uses = Counter(id(p) for root in roots for module in root.modules() for p in module._parameters.values())

    plan = _Plan(roots, sites, conversions, AttentionSettings(attention or AUTO, backend, strict))
    output_error = None
    if calibration or not dry_run:
        _quantize(conversions)
    if calibration:
        output_error = plan.calibrate(calibration, max_error)
    report = plan.report(
        sum(local(t).nbytes for t in tensors.values()), total_weights, uses, output_error, dry_run
    )
    if not dry_run:
        with Changes() as changes:
            plan.apply(changes)
            changes.keep()
        operators.rearm_fallback_warning()
        left = {site.module for site in sites if site.reason == "named in skip"}
        reasons = start_capture(roots_of(model)[0], capture, None if attention is None else left, backend)
        report = replace(report, uncaptured=reasons)
    return report


def _check_switch(name: str, value: object) -> None:
    if not isinstance(value, bool) and value != AUTO:
        raise ValueError(f"{name} is {value!r}; expected True, False or 'auto'")


def _check_format(name: str, format: str | None, group_size: int) -> None:
    if format in (None, AUTO):
        if group_size != DEFAULT_GROUP_SIZE:
            raise ValueError(f"group_size is {group_size!r}, but {name} is not int8_group or int4_group")
        return
    try:
        geometry(format, group_size)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name}: {error}") from None


def _target_device(device: torch.device | str | int | None, backend: str | None) -> torch.device | None:
    """None: each layer runs where it is."""
    target = None if device is None else torch.device(device)
    if target is not None and backend is not None and (target.type == "cuda") != (backend in CUDA_BACKENDS):
        raise ValueError(f"backend is {backend!r}, which does not run on device {str(target)!r}")
    wants_cuda = backend in CUDA_BACKENDS or (target is not None and target.type == "cuda")
    if wants_cuda and not torch.cuda.is_available():
        raise UnsupportedError(
            f"device is {device!r} and backend {backend!r}, but PyTorch finds no CUDA device"
        )
    return target


def _survey(model: Any, skip: Iterable[str]) -> tuple[list[nn.Module], list[Site]]:
    globs = [skip] if isinstance(skip, str) else list(skip)
    if not all(isinstance(glob, str) for glob in globs):
        raise TypeError(f"skip is {skip!r}; expected globs over module names")
    roots, others = roots_of(model)
    surveys = [Survey(root, name, globs) for name, root in roots.items()]
    sites = {site.module: site for survey in surveys for site in survey.sites()}
    for glob in set(globs).difference(*(survey.used_globs for survey in surveys)):
        warnings.warn(f"skip has {glob!r}, which names no module", stacklevel=3)
    return list(roots.values()), [*sites.values(), *others]


def _plan(
    sites: list[Site], format: str, group_size: int, target: torch.device | None, strict: bool, choices: Any
) -> list[_Conversion]:
    """The layers that kernels take. The other sites get their reason."""
    conversions = []
    for site in sites:
        if site.kind != "linear" or site.reason:
            continue
        source = local(site.module.weight)
        device = target or source.device
        if choices["backend"] in CUDA_BACKENDS and device.type != "cuda":
            device = torch.device("cuda")
        rows, columns = source.shape[:: -1 if is_conv1d(site.module) else 1]
        description = default_weight_format(device) if format == AUTO else format, group_size, rows, columns
        try:
            settings = choose_settings(
                description, source.dtype, device, bias=site.module.bias is not None, **choices
            )
        except UnsupportedError as error:
            if strict:
                raise UnsupportedError(f"{site.name}: {error}") from None
            site.reason = str(error)
        else:
            conversions.append(_Conversion(site, site.module.weight, source, description, device, settings))
    return conversions


def _quantize(conversions: list[_Conversion]) -> None:
    """Builds each replacement. Layers that shared a weight share its codes."""
    made: dict[tuple[int, bool], tuple[QuantizedTensor, QuantizedLinear]] = {}
    for conversion in conversions:
        module, source = conversion.site.module, conversion.source
        key = id(source), is_conv1d(module)
        weight, twin = made.get(key, (None, None))
        if weight is None:
            format, group_size, *_ = conversion.description
            weight = quantize(source.T if is_conv1d(module) else source, format, group_size=group_size)
            if conversion.packer and weight.data.is_cpu:
                weight = pack(weight, conversion.packer)
        layer = QuantizedLinear(
            weight, module._parameters.get("bias"), dtype=source.dtype, settings=conversion.settings
        )
        if twin is not None:
            layer.codes, layer.scales = twin.codes, twin.scales
        made[key], conversion.layer = (weight, layer), layer


@dataclass
class _Plan:
    """The changes to make."""

    roots: list[nn.Module]
    sites: list[Site]
    conversions: list[_Conversion]
    attention: AttentionSettings

    def apply(self, changes: Changes, leaving: int = 0) -> None:
        """Changes the model, except for the first `leaving` layers."""
        for conversion in self.conversions[leaving:]:
            if conversion.layer is not None and not conversion.site.reason:
                changes.install_layer(conversion.site.module, conversion.layer)
        for root in self.roots:
            changes.adapt_parents(root)
        for site in self.sites:
            if site.route == "interface":
                changes.register_attention(site.module, self.attention)
            elif site.route == "scope":
                changes.scope_attention(site.module, self.attention)

    def calibrate(self, calibration: Calibration, max_error: float | None) -> float:
        """Measures the errors, and leaves out what `max_error` requires. Gives the output's error."""
        errors = calibration.layer_errors({c.site.module: c.layer for c in self.conversions if c.layer})
        for conversion in self.conversions:
            conversion.error = errors.get(conversion.site.module)
        self.conversions.sort(key=lambda conversion: -(conversion.error or 0))
        measured: dict[int, float] = {}

        def fits(leaving: int) -> bool:
            if leaving not in measured:
                with Changes() as changes:
                    self.apply(changes, leaving)
                    measured[leaving] = calibration.output_error()
            return max_error is None or measured[leaving] <= max_error

        count, reason = len(self.conversions), f"to keep the error within max_error={max_error}"
        if not fits(0) and not fits(count):
            for site in self.sites:
                if site.route:
                    site.reason, site.route = site.reason or reason, None
            measured.clear()
            if not fits(count):
                raise ValueError(
                    f"max_error is {max_error}, but two runs of the model differ by {measured[count]:.2g}"
                )
        # The error need not fall with every layer left, but bisection ends on a count that it saw fit.
        leaving = 0 if fits(0) else bisect.bisect_left(range(count), True, lo=1, key=fits)
        for conversion in self.conversions[:leaving]:
            conversion.site.reason = reason
        return measured[leaving]

    def report(
        self,
        bytes_before: int,
        total_weights: int,
        uses: Counter[int],
        output_error: float | None,
        dry_run: bool,
    ) -> Report:
        """Describes the plan. `uses` counts the modules that hold each parameter."""
        conversions = {conversion.site.module: conversion for conversion in self.conversions}
        entries, bytes_after, converted_uses = [], bytes_before, Counter[int]()
        for site in self.sites:
            conversion = conversions.get(site.module)
            detail, weights = site.reason or f"{self.attention.recipe} recipe", site.weights
            if conversion and not site.reason:
                settings, source = conversion.settings, id(conversion.whole)
                detail = f"{conversion.description[0]} weights, {settings.input_format or 'float'} inputs"
                converted_uses[source] += 1
                if converted_uses[source] == 1:
                    bytes_after += conversion.nbytes
                else:
                    weights = 0
                if converted_uses[source] == uses[source]:
                    bytes_after -= conversion.source.nbytes
            error = conversion.error if conversion else None
            entries.append(Entry(site.name, site.kind, not site.reason, detail, weights, error))
        return Report(tuple(entries), bytes_before, bytes_after, total_weights, output_error, dry_run)
