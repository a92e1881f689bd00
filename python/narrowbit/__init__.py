"""Attention and linear layers in 16, 8 and 4 bits."""

from narrowbit import _C
from narrowbit.checkpoint import from_pretrained, load, save
from narrowbit.convert.optimize import optimize
from narrowbit.convert.report import Report
from narrowbit.errors import UnsupportedError
from narrowbit.integrations.config import NarrowbitConfig
from narrowbit.integrations.importing import follow_libraries as _follow_libraries
from narrowbit.layers.attention import recipe
from narrowbit.layers.experts import QuantizedExperts
from narrowbit.layers.linear import QuantizedLinear
from narrowbit.ops.experts import experts
from narrowbit.ops.functional import attention, linear, merge_attention
from narrowbit.ops.quantized import QuantizedTensor, pack, quantize
from narrowbit.ops.texts import append_to_cache, attention_paged, attention_varlen
from narrowbit.tracing import Call, trace
from narrowbit.tuning import explain, tune

__version__ = _C.version()
_follow_libraries()

__all__ = [
    "Call",
    "NarrowbitConfig",
    "QuantizedExperts",
    "QuantizedLinear",
    "QuantizedTensor",
    "Report",
    "UnsupportedError",
    "append_to_cache",
    "attention",
    "attention_paged",
    "attention_varlen",
    "experts",
    "explain",
    "from_pretrained",
    "linear",
    "load",
    "merge_attention",
    "optimize",
    "pack",
    "quantize",
    "recipe",
    "save",
    "trace",
    "tune",
]
