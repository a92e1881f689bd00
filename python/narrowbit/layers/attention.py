"""Sending a module's calls of PyTorch's attention to ours."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from narrowbit.errors import UnsupportedError, require_choice
from narrowbit.layers.settings import RECIPES, AttentionSettings
from narrowbit.ops import operators
from narrowbit.ops.functional import attend
from narrowbit.ops.storage import FLOATS

SDPA = torch._C._nn.scaled_dot_product_attention
_SDPA_WITH_LSE = torch.ops.aten._scaled_dot_product_cudnn_attention


class _Override(threading.local):
    """Read by compiled code too, which guards on it."""

    def __init__(self) -> None:
        self.recipe: str | None = None


_override = _Override()


@contextlib.contextmanager
def recipe(name: str) -> Iterator[None]:
    """Makes optimized models' attention use this recipe within the block, on this thread."""
    require_choice("recipe", name, RECIPES)
    previous, _override.recipe = _override.recipe, name
    try:
        yield
    finally:
        _override.recipe = previous


def goes_to_pytorch(settings: AttentionSettings, query: Tensor, dropout_p: float) -> bool:
    """Whether a call has something that only PyTorch handles. If so, warns or raises."""
    if dropout_p != 0:
        reason = "dropout is on; call model.eval()"
    elif query.dtype not in FLOATS or not (query.is_cuda or query.is_cpu):
        reason = f"no kernel takes {query.dtype} on {query.device.type}"
    elif query.is_nested or hasattr(query, "device_mesh") or F.scaled_dot_product_attention is not SDPA:
        # PyTorch's context_parallel patches the function. Our kernels would see only this rank's keys.
        reason = "its tensors are nested or distributed, or scaled_dot_product_attention is patched"
    else:
        return False
    if settings.strict:
        raise UnsupportedError(f"attention cannot run on narrowbit: {reason}")
    if not torch.compiler.is_compiling():
        operators.warn_of_fallback(reason)
    return True


def attend_with(
    settings: AttentionSettings,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    sinks: Tensor | None = None,
    softcap: float | None = None,
) -> Tensor | None:
    """A model's attention call. None: it is for PyTorch."""
    if goes_to_pytorch(settings, query, dropout_p):
        return None
    return attend(
        query, key, value, attn_mask, None, sinks, is_causal, scale, enable_gqa,
        _override.recipe or settings.recipe, "top_left", None, softcap, settings.backend, False,
        not settings.strict,
    )[0]  # fmt: skip


def _attend_with_lse(
    settings: AttentionSettings,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | None,
    compute_log_sumexp: bool,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...] | None:
    """Stands for PyTorch's cuDNN operator, which gives diffusers' ring attention its LSE."""
    if return_debug_mask or goes_to_pytorch(settings, query, dropout_p):
        return None
    out, lse = attend(
        query, key, value, attn_bias, None, None, is_causal, scale, True,
        _override.recipe or settings.recipe, "top_left", None, None, settings.backend, True, False,
    )  # fmt: skip
    return out, lse[..., None], None, None, query.shape[2], key.shape[2], None, None, None


class AttentionScope(TorchFunctionMode):
    """Catches `F.scaled_dot_product_attention` while it is entered, on this thread."""

    def __init__(self, settings: AttentionSettings) -> None:
        super().__init__()
        self.settings = settings

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is SDPA and (out := attend_with(self.settings, *args, **kwargs)) is not None:
            return out
        if func is _SDPA_WITH_LSE and (results := _attend_with_lse(self.settings, *args, **kwargs)):
            return results
        if func is Tensor.unflatten:
            return torch.unflatten(*args, **kwargs)  # Dynamo cannot follow the method's super()
        return func(*args, **kwargs)


def run_within(
    scope: AttentionSettings | None, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Calls a function within an `AttentionScope`, if there are settings for one."""
    if scope is None:
        return function(*args, **kwargs)
    with AttentionScope(scope):
        return function(*args, **kwargs)
