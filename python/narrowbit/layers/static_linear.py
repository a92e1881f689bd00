"""The linear layer whose inputs are quantized as a checkpoint's calibration says."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from narrowbit.layers.linear import QuantizedLinear
from narrowbit.layers.settings import LinearSettings
from narrowbit.ops.quantized import QuantizedTensor, quantize


class StaticLinear(QuantizedLinear):
    """Has one stored scale for all inputs, or a limit on the magnitude that their scales come from."""

    input_scale: nn.Parameter | None

    def __init__(
        self, *args: Any, input_scale: Tensor | None, amax_limit: float | None, **options: Any
    ) -> None:
        """`input_scale` is f32 [1, 1]. It is kept as integer bits, as the weight's scales are."""
        super().__init__(*args, **options)
        self.amax_limit = amax_limit
        bits = (
            None if input_scale is None else nn.Parameter(input_scale.view(torch.int32), requires_grad=False)
        )
        self.register_parameter("input_scale", bits)

    def _quantize(self, input: Tensor) -> QuantizedTensor:
        format, scales = str(self.settings.input_format), self._parameters["input_scale"]
        given = None if scales is None else scales.view(torch.float32)
        if given is not None and format.endswith("_row"):
            given = given.repeat(math.prod(input.shape[:-1]), 1)
        return quantize(input, format, amax_limit=self.amax_limit, scales=given)

    def _settings_for(self, weight: QuantizedTensor) -> LinearSettings:
        if weight.hadamard != self.hadamard:
            raise ValueError(f"it is {weight.spelling}, and the layer's input scales are for {self.spelling}")
        return super()._settings_for(weight)

    def multiply(self, input: Tensor, bias: Tensor | None, codes: QuantizedTensor | None = None) -> Tensor:
        """The product."""
        if torch.is_autocast_enabled(input.device.type):
            input = input.to(torch.get_autocast_dtype(input.device.type))
        if input.requires_grad:  # quantizing detaches, and a backward pass must raise rather than stop there
            bias = input[..., :0].sum() + (0 if bias is None else bias)
        return super().multiply(input, bias, self._quantize(input) if codes is None else codes)
