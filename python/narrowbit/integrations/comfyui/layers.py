"""narrowbit's weights as one of ComfyUI's quantized layouts, which it then patches and offloads itself."""

import functools
from dataclasses import dataclass
from typing import Any

import comfy.model_management
import comfy.ops
import torch
import torch.nn.functional as F
from comfy_kitchen import tensor as kitchen
from torch import Tensor, nn

from narrowbit.layers.settings import LinearSettings, choose_settings
from narrowbit.ops.formats import DEFAULT_GROUP_SIZE, parse
from narrowbit.ops.functional import linear
from narrowbit.ops.quantized import QuantizedTensor, quantize

LAYOUT = "narrowbit"
# Rounded to its old steps, a patched weight would fall back on its old codes, and lose a weak LoRA.
# Steps that are wider by this factor put its values anywhere between two codes.
_WIDER = 1.0618


@functools.cache
def _turning_back(size: int, device: torch.device) -> Tensor:
    codes, scales = torch.eye(size, dtype=torch.int8, device="cpu"), torch.ones(size, 1, device="cpu")
    return (
        QuantizedTensor(codes, scales.float(), "int8_row", (size, size), hadamard=size)
        .dequantize()
        .to(device)
    )


class Layout(kitchen.QuantizedLayout):  # type: ignore[misc]
    """`int8_row`, turned or not."""

    @dataclass(frozen=True)
    class Params(kitchen.BaseLayoutParams):  # type: ignore[misc]
        scale: Tensor
        orig_dtype: torch.dtype
        orig_shape: tuple[int, ...]
        spelling: str

    @classmethod
    def quantize(
        cls, tensor: Tensor, *, spelling: str, patched: bool = False, **_: Any
    ) -> tuple[Tensor, Params]:
        weight = quantize(tensor, spelling)
        if patched:
            weight = quantize(tensor, spelling, scales=weight.scales * _WIDER)
        return weight.data, cls.Params(weight.scales, tensor.dtype, tuple(tensor.shape), spelling)

    @classmethod
    def requantize_kwargs(cls, qtensor: Any) -> dict[str, Any]:
        return {"spelling": qtensor.params.spelling, "patched": True}

    @classmethod
    def dequantize(cls, qdata: Tensor, params: Params) -> Tensor:
        """On the weight's own device, since an offloaded layer is patched at every call."""
        values = qdata * params.scale
        if size := parse(params.spelling).hadamard:
            values = (torch.unflatten(values, 1, (-1, size)) @ _turning_back(size, values.device)).flatten(1)
        return values.to(params.orig_dtype)

    @classmethod
    def get_plain_tensors(cls, qtensor: Any) -> tuple[Tensor, Tensor]:
        return qtensor._qdata, qtensor.params.scale

    @classmethod
    def state_dict_tensors(cls, qdata: Tensor, params: Params) -> dict[str, Tensor]:
        return {"": qdata, "_scale": params.scale}


kitchen.register_layout_class(LAYOUT, Layout)


@functools.cache
def settings_for(
    spelling: str, shape: tuple[int, int], dtype: torch.dtype, device: torch.device
) -> LinearSettings:
    """Raises an UnsupportedError if no kernel takes such a layer."""
    return choose_settings((spelling, DEFAULT_GROUP_SIZE, *shape), dtype, device, bias=True)


class Linear(comfy.ops.mixed_precision_ops().Linear):  # type: ignore[misc]
    """ComfyUI's quantized layer, with narrowbit's product."""

    layout_type = LAYOUT

    def __init__(self, codes: Tensor, params: Layout.Params, bias: Tensor | None) -> None:
        super().__init__(*codes.shape[::-1], bias=False)
        self.quant_format = f"{LAYOUT}:{params.spelling}"  # what ComfyUI writes when it saves the model
        self.weight = nn.Parameter(kitchen.QuantizedTensor(codes, LAYOUT, params), requires_grad=False)
        if bias is not None:
            self.bias = nn.Parameter(bias.to(params.orig_dtype), requires_grad=False)
        comfy.model_management.archive_model_dtypes(self)

    def forward(self, input: Tensor) -> Tensor:
        comfy.ops.run_every_op()
        weight, bias, stream = comfy.ops.cast_bias_weight(
            self, input, dtype=self.weight.dtype, bias_dtype=input.dtype,
            offloadable=True, compute_dtype=input.dtype, want_requant=True,
        )  # fmt: skip
        try:
            return _product(input, weight, bias)
        finally:
            comfy.ops.uncast_bias_weight(self, weight, bias, stream)


def _product(input: Tensor, weight: Any, bias: Tensor | None) -> Tensor:
    """ComfyUI gives floats for an offloaded weight that it has patched. Training takes floats too."""
    is_quantized = isinstance(weight, kitchen.QuantizedTensor)
    is_training = torch.is_grad_enabled() and input.requires_grad
    if not is_quantized or is_training or (input.is_cuda and input.dtype == torch.float32):
        return F.linear(input, (weight.dequantize() if is_quantized else weight).to(input.dtype), bias)
    spelling = weight.params.spelling
    settings = settings_for(spelling, tuple(weight.shape), input.dtype, input.device)
    ours = QuantizedTensor.unchecked(*Layout.get_plain_tensors(weight), spelling, weight.shape)
    input_format = settings.input_format_for(input, *weight.shape)
    return linear(input, ours, bias, input_format=input_format, accumulate=settings.accumulate)
