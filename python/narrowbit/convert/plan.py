"""The changes that `optimize` is about to make, and their report."""

import bisect
import itertools
import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from narrowbit import _C
from narrowbit.convert.blocks import is_conv1d
from narrowbit.convert.calibration import Calibration
from narrowbit.convert.distributed import local
from narrowbit.convert.report import Entry, Report
from narrowbit.convert.rewire import Changes
from narrowbit.convert.survey import Site
from narrowbit.layers.linear import QuantizedLinear
from narrowbit.layers.settings import AttentionSettings, LinearSettings
from narrowbit.ops.quantized import QuantizedTensor, pack, quantize
from narrowbit.ops.storage import DTYPES


def float_weight(layer: nn.Module) -> Tensor:
    """A float layer's [outputs, inputs] matrix, or this rank's share of it."""
    weight = local(layer.weight).detach()
    return weight.T if is_conv1d(layer) else weight


@dataclass
class Conversion:
    """A layer that a kernel takes. It does not hold the float weight, which is freed with the change."""

    site: Site
    description: tuple[str, int, int, int]
    device: torch.device
    settings: LinearSettings
    layer: QuantizedLinear | None = None
    error: float | None = None

    def __post_init__(self) -> None:
        self.source = id(self.site.module.weight)
        self.source_bytes = float_weight(self.site.module).nbytes

    @property
    def packer(self) -> str | None:
        """The back end whose layout the weight takes. CUDA reads plain weights."""
        return None if self.device.type == "cuda" else self.settings.backend or "cpu"

    @property
    def nbytes(self) -> int:
        """The memory of the codes and scales."""
        _, *stored = _C.storage(*self.description, "cpu" if self.packer == "cpu" else None)
        return sum(DTYPES[dtype].itemsize * math.prod(shape) for dtype, shape in stored)


def build(twins: list[Conversion], weight: QuantizedTensor) -> None:
    """Gives layers that shared a float weight their replacements, which share its codes."""
    first: Any = None
    if twins[0].packer and weight.data.is_cpu:
        weight = pack(weight, twins[0].packer)
    for conversion in twins:
        module = conversion.site.module
        layer = QuantizedLinear(
            weight,
            module._parameters.get("bias"),
            dtype=float_weight(module).dtype,
            settings=conversion.settings,
        )
        first = first or layer
        layer.codes, layer.scales = first.codes, first.scales
        conversion.layer = layer


class Plan:
    """Make it before the model changes."""

    def __init__(
        self,
        roots: list[nn.Module],
        sites: list[Site],
        conversions: list[Conversion],
        attention: AttentionSettings,
    ) -> None:
        self._roots, self._sites, self._conversions, self._attention = roots, sites, conversions, attention
        tensors = {id(t): t for root in roots for t in itertools.chain(root.parameters(), root.buffers())}
        self._bytes = sum(local(tensor).nbytes for tensor in tensors.values())
        self._weights = sum(t.numel() for t in tensors.values() if isinstance(t, nn.Parameter))
        self._uses = Counter(id(p) for root in roots for m in root.modules() for p in m._parameters.values())

    def twins(self) -> list[list[Conversion]]:
        """The conversions, grouped by their float weight."""
        groups: dict[tuple[int, bool], list[Conversion]] = {}
        for conversion in self._conversions:
            groups.setdefault((conversion.source, is_conv1d(conversion.site.module)), []).append(conversion)
        return list(groups.values())

    def quantize(self, may_commit: bool) -> None:
        """Builds the replacements beside the model.

        If memory runs out and `may_commit`, those built so far go into the model, which frees their floats.
        """
        for twins in self.twins():
            spelling = twins[0].description[0]
            try:
                build(twins, quantize(float_weight(twins[0].site.module), spelling))
            except torch.OutOfMemoryError:
                if not may_commit:
                    raise
                with Changes() as changes:
                    self._install(changes, self._conversions)
                    changes.keep()
                build(twins, quantize(float_weight(twins[0].site.module), spelling))

    def apply(self, changes: Changes, leaving: int = 0) -> None:
        """Changes the model, except for the first `leaving` layers."""
        self._install(changes, self._conversions[leaving:])
        for site in self._sites:
            changes.route_attention(site, self._attention)

    def _install(self, changes: Changes, conversions: list[Conversion]) -> None:
        for conversion in conversions:
            module = conversion.site.module
            if conversion.layer and not conversion.site.reason and not isinstance(module, QuantizedLinear):
                changes.install_layer(module, conversion.layer)
        for root in self._roots:
            changes.adapt_parents(root)

    def calibrate(self, calibration: Calibration, max_error: float | None) -> float:
        """Measures the errors, and leaves out what `max_error` requires. Gives the output's error."""
        errors = calibration.layer_errors({c.site.module: c.layer for c in self._conversions if c.layer})
        for conversion in self._conversions:
            conversion.error = errors.get(conversion.site.module)
        self._conversions.sort(key=lambda conversion: -(conversion.error or 0))
        measured: dict[int, float] = {}

        def fits(leaving: int) -> bool:
            if leaving not in measured:
                with Changes() as changes:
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
                settings, source = conversion.settings, conversion.source
                detail = f"{conversion.description[0]} weights, {settings.input_format or 'float'} inputs"
                converted_uses[source] += 1
                if converted_uses[source] == 1:
                    bytes_after += conversion.nbytes
                else:
                    weights = 0
                if converted_uses[source] == self._uses[source]:
                    bytes_after -= conversion.source_bytes
            error = conversion.error if conversion else None
            entries.append(Entry(site.name, site.kind, not site.reason, detail, weights, error))
        return Report(tuple(entries), self._bytes, bytes_after, self._weights, output_error, dry_run)
