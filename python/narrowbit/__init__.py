"""Attention and linear layers in 16, 8 and 4 bits."""

from narrowbit import _C
from narrowbit.errors import UnsupportedError
from narrowbit.functional import attention, linear, merge_attention
from narrowbit.quantized import QuantizedTensor, pack, quantize
from narrowbit.tracing import Call, trace

__version__ = _C.version()

__all__ = [
    "Call",
    "QuantizedTensor",
    "UnsupportedError",
    "attention",
    "linear",
    "merge_attention",
    "pack",
    "quantize",
    "trace",
]
