"""The changes that `optimize` is about to make, and their report."""

import bisect
import contextlib
import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from narrowbit.convert.blocks import find_blocks, is_conv1d, layers_in
from narrowbit.convert.calibration import Calibration, LayerErrors, progress
from narrowbit.convert.conversion import Conversion
from narrowbit.convert.distributed import local
from narrowbit.convert.offloading import offloading_of
from narrowbit.convert.recording import Recording
from narrowbit.convert.report import Entry, Report
from narrowbit.convert.rewire import Changes
from narrowbit.convert.rounding import COMPENSATED, NEAREST
from narrowbit.convert.statistics import Statistics
from narrowbit.convert.survey import SKIPPED, Site
from narrowbit.layers.settings import AttentionSettings

_Result = TypeVar("_Result")


class Plan:
    """Make it before the model changes."""

    def __init__(
        self,
        roots: list[nn.Module],
        sites: list[Site],
        conversions: list[Conversion],
        attention: AttentionSettings,
        *,
        may_free: bool,
    ) -> None:
        """With `may_free`, running out of memory puts the layers built so far into the model."""
        self._roots, self._sites, self._conversions, self._attention = roots, sites, conversions, attention
        self._may_free, self._errors = may_free, LayerErrors()
        tensors = {id(t): t for root in roots for t in itertools.chain(root.parameters(), root.buffers())}
        self._bytes = sum(local(tensor).nbytes for tensor in tensors.values())
        self._weights = sum(t.numel() for t in tensors.values() if isinstance(t, nn.Parameter))
        self._uses = Counter(id(p) for root in roots for m in root.modules() for p in m._parameters.values())
        twins = defaultdict[object, list[Conversion]](list)
        for conversion in conversions:
            conversion.twins = twins[type(conversion), is_conv1d(conversion.site.module), *conversion.sources]
            conversion.twins.append(conversion)

    def quantize(self) -> None:
        """Builds the replacements beside the model, with no examples."""
        for conversion in progress("Rounding", "layer", self._conversions):
            self._with_room(functools.partial(_build, conversion, None))

    def calibrate(self, calibration: Calibration, max_error: float | None) -> float:
        """Builds the replacements, and leaves out what `max_error` requires. Gives the output's error."""
        blocks = {
            module: block.module
            for root in self._roots
            for block in find_blocks(root)
            for module in block.module.modules()
        }
        compensated, others = defaultdict[nn.Module, list[Conversion]](list), list[Conversion]()
        for conversion in self._conversions:
            module = conversion.site.module
            is_compensated = conversion.rounding == COMPENSATED
            (compensated[blocks.get(module, module)] if is_compensated else others).append(conversion)
        for conversion in progress("Rounding", "layer", others):
            _build(conversion, None)

        recording = Recording({each.site.module: block for block, own in compensated.items() for each in own})
        visitors = self._visitors(blocks)
        # Of two hooks that end a call, the later runs first.
        with (
            recording.noting() if compensated else contextlib.nullcontext(),
            calibration.visiting(visitors),
            self._errors.measuring({each.site.module: each.layer for each in others}),
        ):
            calibration.run_floats()
        with calibration.evaluating():
            for block in progress("Compensating", "block", recording.blocks):
                self._with_room(functools.partial(self._compensate, recording, block, compensated[block]))
                recording.forget(block)
        for conversion in self._conversions:  # those that no example reached
            self._with_room(functools.partial(_build, conversion, None))
        return self._with_room(functools.partial(self._bound_error, calibration, visitors, max_error))

    def _visitors(self, blocks: dict[nn.Module, nn.Module]) -> dict[nn.Module, torch.device]:
        """The blocks and other layers of the models that are on the CPU, and will run elsewhere."""
        visitors: dict[nn.Module, torch.device] = {}
        for root in self._roots:
            within = set(root.modules())
            device = next((each.device for each in self._conversions if each.site.module in within), None)
            is_here = not offloading_of(root) and all(parameter.is_cpu for parameter in root.parameters())
            if device is not None and device.type != "cpu" and is_here:
                units = *(blocks[module] for module in within if module in blocks), *layers_in(root)
                visitors |= {blocks.get(unit, unit): device for unit in units}
        return visitors

    def _compensate(self, recording: Recording, block: nn.Module, conversions: list[Conversion]) -> None:
        """Runs a block's calls for its layers' statistics, rounds them, and measures each on a call."""
        home = next(conversions[0].site.module.parameters()).device
        device = conversions[0].device if home.type == "cpu" else home
        statistics, reached = Statistics(device), {}

        def observe(conversion: Conversion, module: nn.Module, args: Any, kwargs: Any) -> None:
            reached[module] = conversion
            conversion.observe(statistics, args, kwargs)

        with contextlib.ExitStack() as hooks:
            for conversion in conversions:
                if conversion.layer is None:
                    hook = functools.partial(observe, conversion)
                    hooks.enter_context(
                        conversion.site.module.register_forward_pre_hook(hook, with_kwargs=True)
                    )
            recording.run(block, device)
        for conversion in reached.values():
            _build(conversion, statistics)
        floats = {
            each.site.module: each.layer for each in conversions if each.layer and not each.is_installed
        }
        with self._errors.measuring(floats):
            recording.run(block, device, until=lambda: None not in map(self._errors.of, reached))

    def _with_room(self, work: Callable[[], _Result]) -> _Result:
        """If the work runs out of memory, frees the built layers' floats, and starts it again."""
        while True:
            try:
                return work()
            except torch.OutOfMemoryError:
                waiting = [each for each in self._conversions if each.layer and not each.is_installed]
                if not (self._may_free and waiting):
                    raise
            # Here the failed attempt's memory is free again.
            with Changes() as changes:
                self._install(changes, waiting)
                changes.keep()
            for conversion in waiting:
                conversion.is_installed = True

    def apply(self, changes: Changes, leaving: int = 0) -> None:
        """Changes the model, except for the first `leaving` layers."""
        self._install(changes, self._conversions[leaving:])
        for site in self._sites:
            changes.route_attention(site, self._attention)
            # Loading into a tied weight would round the embedding too.
            is_own = self._uses[id(site.module._parameters.get("weight"))] == 1
            if self._conversions and type(site.module) is nn.Linear and is_own and site.reason != SKIPPED:
                changes.accept_codes(site.module)

    def _install(self, changes: Changes, conversions: list[Conversion]) -> None:
        for conversion in conversions:
            if not conversion.site.reason and not conversion.is_installed:
                changes.install_layer(conversion.site.module, conversion.layer)
        for root in self._roots:
            changes.adapt_parents(root)

    def _bound_error(
        self, calibration: Calibration, visitors: dict[nn.Module, torch.device], max_error: float | None
    ) -> float:
        self._conversions.sort(key=lambda conversion: -(self._errors.of(conversion.site.module) or 0))
        measured: dict[int, float] = {}

        def fits(leaving: int) -> bool:
            if leaving not in measured:
                with calibration.visiting(visitors), Changes() as changes:
                    self.apply(changes, leaving)
                    measured[leaving] = calibration.output_error()
            return max_error is None or measured[leaving] <= max_error

        count, reason = len(self._conversions), f"to keep the error within max_error={max_error}"
        if not fits(0) and not fits(count):
            for site in self._sites:
                if site.route:
                    site.reason, site.route = site.reason or reason, None
            measured.clear()
            if not fits(count):
                raise ValueError(
                    f"max_error is {max_error}, but two runs of the model differ by {measured[count]:.2g}"
                )
        # The error need not fall with every layer left, but bisection ends on a count that it saw fit.
        leaving = 0 if fits(0) else bisect.bisect_left(range(count), True, lo=1, key=fits)
        for conversion in self._conversions[:leaving]:
            conversion.site.reason = reason
        return measured[leaving]

    def report(self, output_error: float | None, dry_run: bool) -> Report:
        """Describes the plan."""
        conversions = {conversion.site.module: conversion for conversion in self._conversions}
        entries, bytes_after, converted_uses = [], self._bytes, Counter[int]()
        for site in self._sites:
            conversion = conversions.get(site.module)
            detail, weights = site.reason or f"{self._attention.recipe} recipe", site.weights
            if conversion and not site.reason:
                detail = conversion.formats
                detail += "" if conversion.rounding == NEAREST else f", {conversion.rounding}"
                detail += " as no example reached it" if conversion.is_unreached else ""
                if any(converted_uses[source] for source in conversion.sources):
                    weights = 0
                else:
                    bytes_after += conversion.nbytes
                for source, size in conversion.sources.items():
                    converted_uses[source] += 1
                    bytes_after -= size if converted_uses[source] == self._uses[source] else 0
            error = self._errors.of(site.module)
            entries.append(Entry(site.name, site.kind, not site.reason, detail, weights, error))
        return Report(tuple(entries), self._bytes, bytes_after, self._weights, output_error, dry_run)


def _build(conversion: Conversion, statistics: Statistics | None) -> None:
    if conversion.layer is None:  # a twin may have built it
        conversion.build(statistics)
