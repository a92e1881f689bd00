"""The way of a module of experts from float weights to codes."""

import math
from collections import defaultdict
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from narrowbit import _C
from narrowbit.convert.conversion import Conversion
from narrowbit.convert.rounding import COMPENSATED, NEAREST, best_without_examples
from narrowbit.convert.stacks import Source
from narrowbit.convert.statistics import Statistics
from narrowbit.convert.survey import Site
from narrowbit.layers.experts import ExpertsSettings, routing_by_expert, routing_of
from narrowbit.ops.formats import DEFAULT_GROUP_SIZE
from narrowbit.ops.quantized import QuantizedTensor
from narrowbit.ops.storage import DTYPES

_LEAST_TOKENS = 32  # an expert that the examples give fewer is rounded without them
_VALUES_AT_ONCE = (
    1 << 26
)  # of the experts that are rounded together: of their weights, or of their statistics


class ExpertsConversion(Conversion):
    """A module with two stacks of weights. Each expert is rounded by the tokens that reach it."""

    def __init__(
        self,
        site: Site,
        device: torch.device,
        rounding: str,
        source: Source,
        spellings: tuple[str, str],
        settings: ExpertsSettings,
    ) -> None:
        """Raises an UnsupportedError if no kernel takes the experts on `device`."""
        self._source, self._spellings, self._settings = source, spellings, settings
        super().__init__(site, device, rounding)
        self._dtype = self.floats()[0].dtype
        self._input_format = settings.planned_input(source.kind(*spellings), device, self._dtype)

    def floats(self) -> list[Tensor]:
        return [self.site.module.get_parameter(name) for name in self._source.names]

    @property
    def nbytes(self) -> int:
        packer = "cpu" if self.device.type != "cuda" and self._settings.backend in (None, "cpu") else None
        return sum(
            DTYPES[dtype].itemsize * math.prod(shape)
            for spelling, (count, rows, columns) in zip(self._spellings, self._source.shapes, strict=True)
            for dtype, shape in _C.storage(spelling, DEFAULT_GROUP_SIZE, count * rows, columns, packer)[1:]
        )

    @property
    def formats(self) -> str:
        return (
            f"{' and '.join(dict.fromkeys(self._spellings))} weights, {self._input_format or 'float'} inputs"
        )

    def observe(self, statistics: Statistics, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        module, source = self.site.module, self._source
        count, outer, _ = source.shapes[1]
        named = dict(kwargs)
        tokens, *routing = *([] if args else [named.pop("hidden_states")]), *args, *named.values()
        tokens = tokens.reshape(-1, outer)
        indices, _ = routing_by_expert(tokens, count) if source.by_expert else routing_of(*routing)
        indices, bias = indices.reshape(len(tokens), -1), source.biases(module)[0]
        for expert in range(count):
            rows = tokens[(indices == expert).any(1)]
            weight = source.weight(module, 0, slice(expert, expert + 1))[0]
            products = F.linear(rows.to(weight.dtype), weight, None if bias is None else bias[expert])
            statistics.add((self.twins[0], 0, expert), rows)
            statistics.add((self.twins[0], 1, expert), source.activate(products.float()))

    def build(self, statistics: Statistics | None) -> None:
        stacks = self._stack(0, statistics), self._stack(1, statistics)
        first = None
        for twin in self.twins:
            assert isinstance(twin, ExpertsConversion)
            twin.layer = twin._source.layer(
                *stacks, *twin._source.biases(twin.site.module), device=twin.device, dtype=twin._dtype,
                input_format=twin._settings.input_format, backend=twin._settings.backend,
            )  # fmt: skip
            first = first or twin.layer
            twin.layer._parameters.update({k: v for k, v in first._parameters.items() if "bias" not in k})
            if twin.rounding == COMPENSATED and statistics is None:
                twin.rounding, twin.is_unreached = best_without_examples(twin._spellings[0]), True

    def _stack(self, index: int, statistics: Statistics | None) -> QuantizedTensor:
        module, source, spelling = self.site.module, self._source, self._spellings[index]
        if self.rounding == NEAREST:
            return self.rounded(source.weight(module, index), spelling, None)
        count, rows, columns = shape = source.shapes[index]
        at_once = max(1, _VALUES_AT_ONCE // (columns * max(rows, columns if statistics else 0)))
        parts: dict[str, Tensor] = {}
        for start in range(0, count, at_once):
            # The experts that have statistics are rounded together, and so are the others.
            batches = defaultdict[bool, dict[int, Any]](dict)
            for expert in range(start, min(start + at_once, count)):
                key = self.twins[0], index, expert
                products = (
                    statistics.products(key) if statistics and statistics.rows(key) >= _LEAST_TOKENS else None
                )
                batches[products is not None][expert] = products
            for is_reached, batch in batches.items():
                some = list(batch)
                products = torch.stack(list(batch.values())) if is_reached else None
                for name, part in self.rounded(
                    source.weight(module, index, some), spelling, products
                ).parts.items():
                    # Each part has a row for each of the weight's, or one for all.
                    by_row = part.reshape(-1, part.shape[-1]).expand(len(some) * rows, -1)
                    if name not in parts:
                        parts[name] = part.new_empty(count, rows, part.shape[-1])
                    for place, expert in enumerate(some):
                        parts[name][expert] = by_row[place * rows : (place + 1) * rows]
        flat = {name: part if name == "data" else part.flatten(0, 1) for name, part in parts.items()}
        return QuantizedTensor.from_parts(flat, spelling, shape)
