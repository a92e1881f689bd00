"""`optimize`: survey a model, quantize its layers beside it, then change it in one step."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from narrowbit.convert.calibration import Calibration
from narrowbit.convert.conversion import Conversion, LinearConversion, float_weight
from narrowbit.convert.experts import ExpertsConversion
from narrowbit.convert.finish import start_capture
from narrowbit.convert.grids import GRIDS
from narrowbit.convert.offloading import offloading_of
from narrowbit.convert.plan import Plan
from narrowbit.convert.report import Report
from narrowbit.convert.rewire import Changes
from narrowbit.convert.rounding import COMPENSATED, NEAREST, PINNED, ROUNDINGS, best_without_examples
from narrowbit.convert.stacks import Source, source_of
from narrowbit.convert.survey import SKIPPED, Site, Survey, roots_of
from narrowbit.errors import UnsupportedError, require_choice
from narrowbit.generate.attach import check_kv_cache
from narrowbit.layers.experts import ExpertsSettings
from narrowbit.layers.settings import (
    AUTO,
    AttentionSettings,
    check_weight_format,
    choose_settings,
    choose_weight_format,
)
from narrowbit.ops import operators
from narrowbit.ops.formats import DEFAULT_GROUP_SIZE, parse
from narrowbit.ops.quantized import BACKENDS, CUDA_BACKENDS
from narrowbit.ops.recipes import RECIPES, spell_recipe
from narrowbit.ops.storage import geometry

_WEIGHTED = ("linear", "experts")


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
    hadamard: bool | int | str | None = AUTO,
    rounding: str = AUTO,
    include: Iterable[str] = (),
    capture: bool | str = AUTO,
    kv_cache: str | None = None,
    sparse_error: float | None = None,
) -> Report:
    """Puts a model's linear layers, experts and attention on narrowbit's kernels, in place.

    Input embedders, modulation layers, routers and heads keep their precision. A failure leaves the model
    as it was, unless the GPU could not hold the old and new weights together: then some layers are converted.

    Args:
        model: An `nn.Module`, or a diffusers pipeline, whose denoisers are then optimized.
        weight_format: "auto" is turned int8_row, and "4bit" the best of four bits. None leaves the layers.
        input_format: What the layers' inputs are quantized to. None is weight-only.
        attention: A recipe. None leaves attention alone.
        accumulate: "precise", which "auto" takes, or "fast".
        device: Where the model will run, if it is elsewhere now. It is not moved.
        backend: The back end that must run the calls. None takes the best.
        skip: Globs that name modules to leave, with all that is within them.
        example_inputs: Keyword arguments for the model, or a list of such. The report then has errors.
        max_error: Bounds the relative L2 error of the output on the examples, by leaving the worst layers.
        dry_run: Only reports. The model may then be on the meta device.
        strict: Raises where a layer or an attention call would be left because no kernel takes it.
        group_size: For int8_group and int4_group weights.
        hadamard: Whether weights and inputs are turned before rounding, or the length of the turned runs.
            "auto" turns the formats "auto" and "4bit".
        rounding: "nearest"; "pinned" also keeps the columns of the largest weights exact; "searched" picks
            each scale by its error; "balanced" also spares weak columns; "compensated" makes up for each
            error on `example_inputs`. "auto" pins turned int8_row, and is the best for four bits.
        include: Globs that name layers to convert although they would keep their precision.
        capture: Whether the repeated blocks run as rewritten graphs, which "auto" does on CUDA, and whether
            `generate` replays its steps.
        kv_cache: "fp8" keeps the keys and values of `generate`'s steps in 8 bits.
        sparse_error: The error that long attention may add to each head, by approximating what matters least.
    """
    layers = _LayerOptions(
        AUTO if weight_format is None else weight_format, group_size, hadamard, rounding,
        example_inputs is not None, input_format, accumulate, backend,
    )  # fmt: skip
    require_choice("attention", attention, (*RECIPES, None))
    if attention is None and sparse_error is not None:
        raise ValueError("sparse_error needs narrowbit's attention, but attention is None")
    recipe = spell_recipe(attention or AUTO, sparse_error)
    if not isinstance(capture, bool) and capture != AUTO:
        raise ValueError(f"capture is {capture!r}; expected True, False or 'auto'")
    if max_error is not None and (example_inputs is None or not max_error >= 0):
        raise ValueError(f"max_error is {max_error!r}; expected a number of 0 or more, with example_inputs")
    target = _target_device(device, backend)
    roots, sites = _survey(model, skip, include, counts_only=dry_run and example_inputs is None)
    check_kv_cache(kv_cache, roots.values(), attention)
    calibration = None if example_inputs is None else Calibration(model, roots.values(), example_inputs)

    for site in sites:
        if site.kind in _WEIGHTED and weight_format is None:
            site.reason = "weight_format is None"
        if site.kind == "attention" and attention is None:
            site.reason, site.route = "attention is None", None
    conversions = _conversions(roots.values(), sites, layers, target, strict)
    settings, may_free = (
        AttentionSettings(recipe, backend, strict),
        not dry_run and max_error is None,
    )
    plan = Plan(list(roots.values()), sites, conversions, settings, may_free=may_free)
    if calibration is None and not dry_run:
        plan.quantize()
    report = plan.report(plan.calibrate(calibration, max_error) if calibration else None, dry_run)
    if not dry_run:
        with Changes() as changes:
            plan.apply(changes)
            changes.keep()
        operators.rearm_fallback_warning()
        skipped = None if attention is None else {site.module for site in sites if site.reason == SKIPPED}
        report = replace(report, uncaptured=start_capture(roots, capture, skipped, backend, kv_cache))
    return report


@dataclass(frozen=True)
class _LayerOptions:
    """The arguments that decide how a layer is converted. Making it checks them."""

    weight_format: str
    group_size: int
    hadamard: bool | int | str | None
    rounding: str
    has_examples: bool
    input_format: str | None
    accumulate: str
    backend: str | None

    def __post_init__(self) -> None:
        check_weight_format(self.weight_format, self.group_size, self.hadamard)
        if self.input_format not in (None, AUTO):
            try:
                geometry(self.input_format)
            except (TypeError, ValueError) as error:
                raise type(error)(f"input_format: {error}") from None
        require_choice("rounding", self.rounding, (AUTO, *ROUNDINGS))
        if self.rounding == COMPENSATED and not self.has_examples:
            raise ValueError(f"rounding is {COMPENSATED!r}, which needs example_inputs")
        require_choice("accumulate", self.accumulate, (AUTO, "precise", "fast"))
        require_choice("backend", self.backend, BACKENDS)

    def convert(self, site: Site, device: torch.device) -> Conversion:
        """Raises an UnsupportedError if no kernel takes the layer on `device`."""
        if self.backend in CUDA_BACKENDS and device.type != "cuda":
            device = torch.device("cuda")
        if site.kind == "experts":
            return self._convert_experts(site, device)
        weight = float_weight(site.module)
        rows, columns = weight.shape
        spelling = self._spelling(columns, device)
        description = spelling, DEFAULT_GROUP_SIZE, rows, columns
        settings = choose_settings(
            description, weight.dtype, device, bias=site.module.bias is not None,
            input_format=self.input_format, accumulate=self.accumulate, backend=self.backend,
        )  # fmt: skip
        return LinearConversion(site, device, self.rounding_of(spelling), description, settings)

    def _convert_experts(self, site: Site, device: torch.device) -> Conversion:
        source = source_of(site.module)
        assert isinstance(source, Source)
        first, second = (self._spelling(shape[-1], device) for shape in source.shapes)
        settings = ExpertsSettings(self.input_format, self.backend)
        rounding, _ = self.rounding_of(first), self.rounding_of(second)
        if self.rounding == AUTO and rounding == PINNED:
            rounding = NEAREST  # many narrow matrices would take several times as long
        return ExpertsConversion(site, device, rounding, source, (first, second), settings)

    def _spelling(self, columns: int, device: torch.device) -> str:
        wants_fp8 = self.weight_format == AUTO and self.input_format in ("fp8_row", "fp8_tensor")
        format = "fp8_row" if wants_fp8 else self.weight_format  # no product takes such inputs with integers
        return choose_weight_format(format, self.group_size, self.hadamard, columns, device)

    def rounding_of(self, spelling: str) -> str:
        """What `rounding` stands for in this format."""
        format = parse(spelling)
        has_grid, can_pin = format.name in GRIDS, format.name == "int8_row" and format.hadamard is not None
        if self.rounding == PINNED and not can_pin:
            raise ValueError(f"rounding is {PINNED!r}, which takes turned int8_row and not {spelling}")
        if self.rounding == AUTO:
            if can_pin:
                return PINNED
            if not has_grid or geometry(spelling).codes_per_byte == 1:
                return NEAREST
            return COMPENSATED if self.has_examples else best_without_examples(spelling)
        if self.rounding != NEAREST and not has_grid:
            raise ValueError(f"rounding is {self.rounding!r}, but {spelling} is only rounded to the nearest")
        return self.rounding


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


def _globs(argument: str, given: Iterable[str]) -> list[str]:
    globs = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(glob, str) for glob in globs):
        raise TypeError(f"{argument} is {given!r}; expected globs over module names")
    return globs


def _survey(
    model: Any, skip: Iterable[str], include: Iterable[str], *, counts_only: bool
) -> tuple[dict[str, nn.Module], list[Site]]:
    globs = {"skip": _globs("skip", skip), "include": _globs("include", include)}
    roots, others = roots_of(model)
    surveys = [
        Survey(root, name, globs["skip"], globs["include"], counts_only=counts_only)
        for name, root in roots.items()
    ]
    sites = {site.module: site for survey in surveys for site in survey.sites()}
    for argument, given in globs.items():
        for glob in set(given).difference(*(survey.used_globs for survey in surveys)):
            warnings.warn(f"{argument} has {glob!r}, which names no module", stacklevel=3)
    return roots, [*sites.values(), *others]


def _conversions(
    roots: Iterable[nn.Module],
    sites: list[Site],
    options: _LayerOptions,
    target: torch.device | None,
    strict: bool,
) -> list[Conversion]:
    """The layers that kernels take. The other sites get their reason."""
    onloaded = {module: how.device for root in roots for module, how in offloading_of(root).items()}
    conversions = []
    for site in sites:
        if site.kind not in _WEIGHTED or site.reason:
            continue
        try:
            device = target or onloaded.get(site.module) or next(site.module.parameters()).device
            conversions.append(
                options.convert(site, torch.device("cpu") if device.type == "meta" else device)
            )
        except UnsupportedError as error:
            if strict:
                raise UnsupportedError(f"{site.name}: {error}") from None
            site.reason = str(error)
        except ValueError as error:
            raise ValueError(f"{site.name}: {error}") from None
    return conversions
