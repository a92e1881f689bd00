"""One module's way from float weights to codes."""

import math
from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor, nn

from narrowbit import _C
from narrowbit.convert.blocks import is_conv1d
from narrowbit.convert.distributed import local
from narrowbit.convert.pinning import pin_columns
from narrowbit.convert.rounding import (
    BALANCED,
    COMPENSATED,
    NEAREST,
    PINNED,
    best_without_examples,
    round_weight,
)
from narrowbit.convert.statistics import Statistics
from narrowbit.convert.survey import Site
from narrowbit.layers.linear import QuantizedLinear
from narrowbit.layers.settings import LinearSettings
from narrowbit.ops.quantized import QuantizedTensor, pack, quantize
from narrowbit.ops.storage import DTYPES


class Conversion(ABC):
    """A module that kernels take. It does not hold the float weights, which are freed with the change."""

    def __init__(self, site: Site, device: torch.device, rounding: str) -> None:
        """`device` is where the module will run."""
        self.site, self.device, self.rounding = site, device, rounding
        self.layer: Any = None
        """The replacement. It is called as the module is, and its `install_in` turns the module into it."""
        self.is_installed = self.is_unreached = False
        self.sources = {id(weight): local(weight).nbytes for weight in self.floats()}
        """The bytes of each float weight, by its identity."""
        self.twins = [self]
        """All of this kind that have the same float weights."""

    @abstractmethod
    def floats(self) -> list[Tensor]:
        """The module's parameters that the replacement does without."""

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """The memory of the codes and scales."""

    @property
    @abstractmethod
    def formats(self) -> str:
        """What the report says of the weights and the inputs."""

    @abstractmethod
    def observe(self, statistics: Statistics, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Counts the inputs of one call of the float module, for compensated rounding."""

    @abstractmethod
    def build(self, statistics: Statistics | None) -> None:
        """Sets `layer`, whose tensors are where the floats are. None: no example reached the module."""

    def rounded(self, weight: Tensor, spelling: str, products: Tensor | None) -> QuantizedTensor:
        """A matrix, or a stack of them, by this conversion's rounding. Compensating needs the products."""
        if self.rounding == NEAREST or weight.numel() == 0:
            return quantize(weight, spelling)
        if self.rounding == PINNED:
            return pin_columns(quantize(weight, spelling), weight)
        rounding = self.rounding
        if rounding == COMPENSATED and products is None:
            rounding = best_without_examples(spelling)
        products = None if products is None else products.to(self.device)
        return round_weight(weight.to(self.device), spelling, products, balanced=rounding == BALANCED).to(
            weight.device
        )


def float_weight(layer: nn.Module) -> Tensor:
    """A float layer's [outputs, inputs] matrix, or this rank's share of it."""
    weight = local(layer.weight).detach()
    return weight.T if is_conv1d(layer) else weight


class LinearConversion(Conversion):
    """An `nn.Linear` or a `Conv1D`. Layers that share a float weight will share its codes."""

    def __init__(
        self,
        site: Site,
        device: torch.device,
        rounding: str,
        description: tuple[str, int, int, int],
        settings: LinearSettings,
    ) -> None:
        super().__init__(site, device, rounding)
        self._description, self._settings = description, settings
        # The back end whose layout the weight takes. CUDA reads plain weights.
        self._packer = None if device.type == "cuda" else settings.backend or "cpu"

    def floats(self) -> list[Tensor]:
        return [self.site.module.weight]  # type: ignore[list-item]

    @property
    def nbytes(self) -> int:
        _, *stored = _C.storage(*self._description, "cpu" if self._packer == "cpu" else None)
        return sum(DTYPES[dtype].itemsize * math.prod(shape) for dtype, shape in stored)

    @property
    def formats(self) -> str:
        return f"{self._description[0]} weights, {self._settings.input_format or 'float'} inputs"

    def observe(self, statistics: Statistics, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        statistics.add(self.twins[0], (*args, *kwargs.values())[0])

    def build(self, statistics: Statistics | None) -> None:
        source, spelling = float_weight(self.site.module), self._description[0]
        products = statistics.products(self.twins[0]) if statistics else None
        weight = self.rounded(source, spelling, products)
        if self._packer and weight.data.is_cpu:
            weight = pack(weight, self._packer)
        first = None
        for twin in self.twins:
            assert isinstance(twin, LinearConversion)
            bias = twin.site.module._parameters.get("bias")
            twin.layer = QuantizedLinear(weight, bias, dtype=source.dtype, settings=twin._settings)
            first = first or twin.layer
            twin.layer.share_weight(first)
            if twin.rounding == COMPENSATED and products is None:
                twin.rounding, twin.is_unreached = best_without_examples(spelling), True
