"""Sending a module's calls of PyTorch's attention to ours."""

import contextlib
import functools
import inspect
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from narrowbit import private
from narrowbit.errors import UnsupportedError
from narrowbit.layers.settings import AttentionSettings
from narrowbit.ops import operators
from narrowbit.ops.functional import attend
from narrowbit.ops.recipes import spell_recipe
from narrowbit.ops.storage import FLOATS
from narrowbit.private import SDPA, SDPA_WITH_LSE

_UNFLATTEN = Tensor.unflatten


class _Override(threading.local):
    """Read by compiled code too, which guards on it."""

    def __init__(self) -> None:
        self.recipe: str | None = None
        self.settings: AttentionSettings | None = None  # of the innermost module that takes the detour


_override = _Override()


@contextlib.contextmanager
def recipe(name: str, sparse_error: float | None = None) -> Iterator[None]:
    """Makes optimized models' attention use this recipe and budget within the block, on this thread."""
    previous, _override.recipe = _override.recipe, spell_recipe(name, sparse_error)
    try:
        yield
    finally:
        _override.recipe = previous


def current_recipe() -> str | None:
    """What `recipe` has set on this thread."""
    return _override.recipe


def leave_call(settings: AttentionSettings, reason: str) -> None:
    """Reports that an attention call is left to PyTorch, or raises if that is not allowed."""
    if settings.strict:
        raise UnsupportedError(f"attention cannot run on narrowbit: {reason}")
    if not torch.compiler.is_compiling():
        operators.warn_of_fallback(reason)


def pytorch_alone_handles(query: Tensor, dropout_p: float) -> str | None:
    """What a call has that only PyTorch handles, if anything."""
    if dropout_p != 0:
        return "dropout is on; call model.eval()"
    if query.dtype not in FLOATS or not (query.is_cuda or query.is_cpu):
        return f"no kernel takes {query.dtype} on {query.device.type}"
    if query.is_nested or hasattr(query, "device_mesh") or F.scaled_dot_product_attention is not SDPA:
        # PyTorch's context_parallel patches the function. Our kernels would see only this rank's keys.
        return "its tensors are nested or distributed, or scaled_dot_product_attention is patched"
    return "forward derivatives are being computed" if private.tracks_tangents() else None


def goes_to_pytorch(settings: AttentionSettings, query: Tensor, dropout_p: float) -> bool:
    """Whether a call has something that only PyTorch handles. If so, warns or raises."""
    if (reason := pytorch_alone_handles(query, dropout_p)) is not None:
        leave_call(settings, reason)
    return reason is not None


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
    causal_align: str = "top_left",
    window: tuple[int | None, int | None] | None = None,
    **unknown: Any,
) -> Tensor | None:
    """A model's attention call. None: it is for PyTorch."""
    if unknown:  # a later PyTorch's
        leave_call(settings, f"it has the option {min(unknown)}")
        return None
    if goes_to_pytorch(settings, query, dropout_p):
        return None
    return attend(
        query, key, value, attn_mask, None, sinks, is_causal, scale, enable_gqa,
        _override.recipe or settings.recipe, causal_align, window, softcap, settings.backend, False,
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
        self.settings: AttentionSettings | None = settings

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not SDPA and func is not SDPA_WITH_LSE and func is not _UNFLATTEN:
            return func(*args, **kwargs) if kwargs else func(*args)
        kwargs, result = kwargs or {}, None
        if func is _UNFLATTEN:
            return torch.unflatten(*args, **kwargs)  # Dynamo cannot follow the method's super()
        if self.settings is not None:
            result = (attend_with if func is SDPA else _attend_with_lse)(self.settings, *args, **kwargs)
        return func(*args, **kwargs) if result is None else result


def _beneath(modes: list[Any], scope: AttentionScope) -> list[Any]:
    """The stack with the scope under the other modes, and in place of any other scope."""
    devices = [mode for mode in modes if private.sets_default_device(mode)]  # these replace no attention
    others = [
        mode for mode in modes if not (private.sets_default_device(mode) or isinstance(mode, AttentionScope))
    ]
    return [*devices, scope, *others]


def _on_detour(theirs: Callable[..., Any], ours: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with _detour.closed():
        settings, result = _override.settings, None
        if settings is not None and private.is_being_traced():
            leave_call(settings, "it is compiled apart from its module")
        # On CUDA, attention that a compiler was left with may have become one of its kernels' operators.
        elif settings is not None and (
            inspect.isbuiltin(theirs) or private.names_no_overload(sys._getframe(1))
        ):
            result = ours(settings, *args, **kwargs)
        return theirs(*args, **kwargs) if result is None else result


def _leave_named_kernel(settings: AttentionSettings, *_: Any, **__: Any) -> None:
    leave_call(settings, "it names a kernel of PyTorch's, as nested tensors and causal_lower_right do")


_detour = private.Detour({
    **{name: functools.partial(_on_detour, kernel, _leave_named_kernel)
       for name, kernel in private.attention_kernels().items()},
    "scaled_dot_product_attention": functools.partial(_on_detour, SDPA, attend_with),
    "_scaled_dot_product_cudnn_attention": functools.partial(_on_detour, SDPA_WITH_LSE, _attend_with_lse),
})  # fmt: skip


def run_within(
    settings: AttentionSettings, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """Calls a function, and sends its calls of PyTorch's attention to ours. Modes see each call first."""
    if torch.compiler.is_compiling() or private.is_within_compiled_call() or private.mode_stack():
        return _run_in_scope(settings, function, args, kwargs)
    # A mode, which is all that Dynamo can follow, would see every operation and take half as long again.
    previous, _override.settings = _override.settings, settings
    try:
        with _detour.taken():
            return function(*args, **kwargs)
    finally:
        _override.settings = previous


def _run_in_scope(
    settings: AttentionSettings, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    scope, outer = AttentionScope(settings), private.mode_stack()
    if not outer and torch.compiler.is_compiling():
        with scope:
            return function(*args, **kwargs)
    # Ctrl-C may come between any two steps, which a `with` or a `finally` does not allow for.
    try:
        private.set_mode_stack(_beneath(outer, scope) if outer else [scope])
        result = function(*args, **kwargs)
        private.set_mode_stack(outer)
    except BaseException as failure:
        scope.settings = None
        if not isinstance(failure, Exception):
            # A frame of PyTorch's may hold a generator that puts the scope back when it is freed.
            traceback.clear_frames(failure.__traceback__)
        private.set_mode_stack(outer)
        raise
    return result
