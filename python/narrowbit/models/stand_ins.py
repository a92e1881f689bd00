"""What may stand for the libraries' activations, norms and RoPE. What is not known runs as it is."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from narrowbit import ops
from narrowbit.models.attention import run_within
from narrowbit.models.layer import QuantizedLinear
from narrowbit.models.normed import Norm, Normed
from narrowbit.models.settings import AttentionSettings
from narrowbit.models.views import LIBRARIES, is_original, is_sealed, is_stock, is_unhooked
from narrowbit.storage import FLOATS

DECODERS = ("Llama", "Mistral", "Qwen2", "Qwen3")
DEVICES = ("cuda",)
"""Where gates, norms and RoPE are fused: they save a GPU's memory traffic and launches."""

_EPILOGUES = {
    "ReLU": "relu",
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
}
# A class's kind of norm, and the attribute that holds its epsilon.
_NORMS = {
    "LayerNorm": ("layer", "eps"),
    "FP32LayerNorm": ("layer", "eps"),
    "RMSNorm": ("rms", "eps"),
    **{f"{name}RMSNorm": ("rms", "variance_epsilon") for name in DECODERS},
}


def is_bypassable(child: nn.Module | None) -> bool:
    """False once the layer has a hook or a LoRA around it, which must then run."""
    return (
        type(child) is QuantizedLinear and is_unhooked(child) and child._parameters["correction_up"] is None
    )


def epilogue_of(parent: nn.Module, name: str) -> str | None:
    """The epilogue that may stand for a parent's activation."""
    # diffusers' GELU is the parent, and has the activation as a method.
    activation = parent._modules.get(name, parent)
    if activation is None or (activation is not parent and not is_unhooked(activation)):
        return None
    kind: Any = type(activation)
    if not is_stock(kind, kind.forward):
        return None
    if kind.__name__ == "GELU":
        return "gelu_tanh" if getattr(activation, "approximate", None) == "tanh" else "gelu"
    return _EPILOGUES.get(kind.__name__)


def pays(tensor: Tensor) -> bool:
    """Whether a tensor is on one of `DEVICES`. Reading `device.type` would take several times as long."""
    return ("cuda" if tensor.is_cuda else "cpu" if tensor.is_cpu else None) in DEVICES


def are_plain(input: Any, *others: Any) -> bool:
    """Whether a direct call can take these tensors, on a device where fusing pays."""
    return bool(ops.is_direct(input, *others) and input.dtype in FLOATS and pays(input))


def _rms_of_heads(heads: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    if heads.shape[1] <= heads.shape[2]:
        return ops.rotate(heads, weight, epsilon, None, None, None)
    return ops.rotate(heads.transpose(1, 2), weight, epsilon, None, None, None).transpose(1, 2)


@functools.cache
def _described(kind: type) -> tuple[str, str] | None:
    known = kind.__module__.startswith(("torch.", *LIBRARIES))
    # Another library's RMSNorm may scale by 1 + weight.
    if kind.__name__ == "RMSNorm" and not kind.__module__.endswith(
        ("nn.modules.normalization", "models.normalization")
    ):
        return None
    if kind.__name__ == "LayerNorm" and not issubclass(kind, nn.LayerNorm):
        return None
    return _NORMS.get(kind.__name__) if known else None


def _term(module: nn.Module, name: str) -> Any:
    """As `getattr` with a default of None, in a fraction of its time."""
    return module.__dict__.get(name, module._parameters.get(name, module._buffers.get(name)))


def norm_of(module: Any, input: Tensor) -> Norm | None:
    """What a module does to a plain `input`, if it is a norm that may be bypassed."""
    kind: Any = type(module)
    if not ((described := _described(kind)) and is_unhooked(module) and is_original(kind.forward)):
        return None
    state, weight, bias = module.__dict__, _term(module, "weight"), _term(module, "bias")
    # With a weight of another type, the other norms would promote or raise.
    dtypes = FLOATS if kind.__name__ == "FP32LayerNorm" else (input.dtype,)
    fits = weight is None or (weight.dtype in dtypes and weight.shape == input.shape[-1:])
    if not fits or state[described[1]] is None or len(state.get("normalized_shape", ())) > 1:
        return None
    return (described[0], state[described[1]], weight, bias) if ops.is_direct(weight, bias) else None


class Deferral:
    """Hands out the results of one parent's norms, for one call."""

    def __init__(self, parent: nn.Module) -> None:
        self._parent = parent
        self._sealed: bool | None = None

    def result(self, normed: Normed) -> Tensor:
        """`normed` itself, or its floats if a hook or other unknown code might get it."""
        if self._sealed is None:
            self._sealed = is_sealed(self._parent)
        return normed if self._sealed else normed.floats()


class FusedNorm:
    """A norm as its parent's view has it."""

    def __init__(self, module: nn.Module, deferral: Deferral) -> None:
        self._module, self._deferral = module, deferral

    def __call__(self, input: Any, *args: Any, **kwargs: Any) -> Any:
        """A norm of tokens is deferred, and an RMSNorm of heads takes one pass."""
        with torch._C.DisableTorchFunction():
            if not (args or kwargs) and are_plain(input) and (norm := norm_of(self._module, input)):
                kind, epsilon, weight, bias = norm
                if input.ndim < 4:
                    return self._deferral.result(Normed(input, norm))
                if input.ndim == 4 and kind == "rms" and weight is not None and bias is None:
                    return _rms_of_heads(input, weight, epsilon)
        return self._module(input, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _fit(heads: Tensor, cos: Any, sin: Any) -> bool:
    """Whether the tables have a row for each token of `heads`, which is [batch, heads, tokens, dim]."""
    if not (type(cos) is type(sin) is Tensor and are_plain(heads, cos, sin) and heads.ndim == 4):
        return False
    batch, _, tokens, dim = heads.shape
    alike = sin.shape == cos.shape and sin.dtype == cos.dtype and sin.device == cos.device == heads.device
    shapes = (tokens, dim), (1, tokens, dim), (batch, tokens, dim)
    return alike and cos.dtype in FLOATS and dim % 2 == 0 and cos.shape in shapes


def _standing_in(ours: Callable[..., Any]) -> Callable[[Any], Any]:
    """A swap that calls `ours` with the library's function first, unless the user has replaced that."""

    return lambda found: functools.partial(ours, found) if is_original(found) else found


@_standing_in
def transformers_rope(original: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Stands for `apply_rotary_pos_emb`."""
    if len(args) == 4 and not options:
        query, key, cos, sin = args
        if (
            _fit(query, cos, sin)
            and _fit(key, cos, sin)
            and cos.ndim == 3
            and cos.dtype == query.dtype == key.dtype
        ):
            return tuple(ops.rotate(heads, None, None, cos, sin, "halves") for heads in (query, key))
    return original(*args, **options)


@_standing_in
def diffusers_rope(original: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Stands for `apply_rotary_emb` on [batch, tokens, heads, dim]."""
    if len(args) == 2 and options == {"sequence_dim": 1} and type(args[1]) in (tuple, list):
        with torch._C.DisableTorchFunction():
            heads, (cos, sin) = args[0].transpose(1, 2), args[1]
            if _fit(heads, cos, sin) and cos.ndim == 2:
                return ops.rotate(heads, None, None, cos, sin, "interleaved").transpose(1, 2)
    return original(*args, **options)


class JoiningTokens:
    """Stands for `torch` where heads that lie token by token are joined along their tokens.

    The result lies so too. Then the parts are copied in long runs, and attention's output needs no copy.
    """

    def __init__(self, module: Any) -> None:
        self._module = module

    def cat(self, parts: Any, dim: int = 0) -> Any:
        """`torch.cat`, in another memory order."""
        with torch._C.DisableTorchFunction():
            if dim == 2 and all(are_plain(part) and part.ndim == 4 for part in parts):
                return self._module.cat([part.transpose(1, 2) for part in parts], 1).transpose(1, 2)
        return self._module.cat(parts, dim)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


class Scoped:
    """Stands for a function, or a module of functions, that then runs within an attention scope."""

    def __init__(self, settings: AttentionSettings, target: Any) -> None:
        self._settings, self._target = settings, target

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """The function's result."""
        return run_within(self._settings, self._target, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._target, name)
        return Scoped(self._settings, found) if callable(found) else found
