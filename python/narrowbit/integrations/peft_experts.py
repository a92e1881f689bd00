"""Lets PEFT adapt experts that have been quantized. Importing this joins it.

PEFT finds stacks of experts by their parameters' names, and would pass over ours. It adds an adapter to the
whole float stack at each call, so the experts that it takes become floats again.
"""

import functools
import warnings
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTuner
from torch import nn

from narrowbit.layers.experts import QuantizedExperts

_inject = BaseTuner.inject_adapter


@functools.wraps(_inject)
def _inject_adapter(tuner: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    layers = [each for each in model.modules() if isinstance(each, QuantizedExperts)]
    sources = {layer: layer.source for layer in layers if layer.source is not None}
    if not sources:
        return _inject(tuner, model, *args, **kwargs)
    dtype = getattr(model, "dtype", None) or next(
        (each.dtype for each in model.parameters() if each.is_floating_point()), torch.float32
    )
    try:
        for layer, source in sources.items():
            nothing = layer.get_parameter("down_codes").new_zeros((), dtype=dtype)
            for name, shape in zip(source.names, source.shapes, strict=True):
                stand_in = nothing.expand(shape).mT if source.is_transposed else nothing.expand(shape)
                layer._parameters[name] = nn.Parameter(stand_in, requires_grad=False)
        return _inject(tuner, model, *args, **kwargs)
    finally:
        for layer, source in sources.items():
            for name in source.names:
                layer._parameters.pop(name, None)
        wrapped = {each._modules.get("base_layer") for each in model.modules()}
        for layer in filter(wrapped.__contains__, sources):
            warnings.warn(
                "an adapter has turned quantized experts back into floats;"
                " merge it and call narrowbit.optimize again to quantize them",
                stacklevel=1,  # so that it is shown once
            )
            layer.become_float(dtype)


BaseTuner.inject_adapter = _inject_adapter
