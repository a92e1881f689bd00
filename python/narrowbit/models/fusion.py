"""Eager fusions within one parent module: of norms, quantizations, activations, gates and RoPE.

The parent's own `forward` runs on a view of it in which some children are replaced, so none of its code is
repeated here.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as hooks

from narrowbit.functional import linear
from narrowbit.models import stand_ins, vit, wan
from narrowbit.models.attention import run_within
from narrowbit.models.layer import QuantizedLinear
from narrowbit.models.normed import Normed, operand_of
from narrowbit.models.settings import AttentionSettings
from narrowbit.models.views import LIBRARIES, Swap, is_original, is_unhooked, view_of
from narrowbit.quantized import QuantizedTensor, quantize

_NATIVE = (None, "cuda", "cpu")  # the back ends that have fused kernels
# Parents that call this activation on this layer's result, and use neither in any other way.
_ACTIVATED = {
    ("fc1", "act"): ("Mlp",),
    ("fc1", "activation_fn"): ("ViTMLP", "CLIPMLP", "SiglipMLP"),
    ("c_fc", "act"): ("GPT2MLP",),
    ("dense", "intermediate_act_fn"): ("BertIntermediate", "RobertaIntermediate", "ViTIntermediate"),
    ("gate_proj", "act_fn"): ("LlamaMLP", "MistralMLP", "Qwen2MLP", "Qwen3MLP", "GemmaMLP", "Gemma2MLP"),
    ("proj", "gelu"): ("GELU",),
    ("proj_mlp", "act_mlp"): ("FluxSingleTransformerBlock",),
}
_GATE, _UP = "gate_proj", "up_proj"  # of the parents above, which multiply the one's activation by the other
_SIBLINGS = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("to_q", "to_k", "to_v"),
    ("add_q_proj", "add_k_proj", "add_v_proj"),
    ("gate_proj", "up_proj"),
)

_MODULATED = ("norm1.norm", "norm1_context.norm", "norm2", "norm2_context")
_OF_HEADS = ("norm_q", "norm_k", "norm_added_q", "norm_added_k")
# The norms of parents that do not write to a norm's input before its result has been read.
_NORMS = {
    "FluxTransformerBlock": _MODULATED,
    "FluxSingleTransformerBlock": ("norm.norm",),
    "JointTransformerBlock": _MODULATED,
    **{f"{name}DecoderLayer": ("input_layernorm", "post_attention_layernorm") for name in stand_ins.DECODERS},
    "FluxAttention": _OF_HEADS,
    "diffusers.models.attention_processor.Attention": _OF_HEADS,
    "Qwen3Attention": ("q_norm", "k_norm"),
}
_SWAPS: dict[str, Swap] = {
    f"{name}Attention": ("forward", (("apply_rotary_pos_emb", stand_ins.transformers_rope),))
    for name in stand_ins.DECODERS
}
# For each processor, a global name with its stand-in, and the one through which it reaches attention.
_PROCESSORS: dict[str, tuple[tuple[str, Callable[[Any], Any]], str]] = {
    "FluxAttnProcessor": (("apply_rotary_emb", stand_ins.diffusers_rope), "dispatch_attention_fn"),
    "JointAttnProcessor2_0": (("torch", stand_ins.JoiningTokens), "F"),
}


@dataclass(frozen=True)
class Fusion:
    """The children of one parent that may be fused."""

    sharing: tuple[str, ...]
    activated: str | None
    activation: str
    norms: tuple[tuple[str, str], ...]  # a child, and the norm within it unless it is one
    shortcut: Callable[..., Tensor | None] | None = None  # a forward that may stand for the parent's


def find_fusion(parent: nn.Module) -> Fusion | None:
    """What can be fused among `parent`'s quantized layers."""
    kind = type(parent)
    if not kind.__module__.startswith(LIBRARIES):
        return None
    layers = {name: child for name, child in parent._modules.items() if isinstance(child, QuantizedLinear)}
    sharing = tuple(
        name
        for siblings in _SIBLINGS
        if len(present := [name for name in siblings if name in layers and _can_share(layers[name])]) > 1
        for name in present
    )
    paths = _NORMS.get(kind.__name__) or _NORMS.get(f"{kind.__module__}.{kind.__name__}", ())
    norms = tuple(path.partition(".")[::2] for path in paths)
    for (layer, activation), parents in _ACTIVATED.items():
        if kind.__name__ in parents and layer in layers:
            return Fusion(sharing, layer, activation, norms)
    shortcut = next((each.forward for each in (vit, wan) if each.BLOCK.runs(parent)), None)
    fuses = sharing or norms or shortcut or kind.__name__ in _SWAPS
    backends = (
        {inner.settings.backend for inner in parent.modules() if isinstance(inner, QuantizedLinear)}
        if fuses
        else set()
    )
    if backends and backends <= set(_NATIVE):
        return Fusion(sharing, None, "", norms, shortcut)
    return None


def _can_share(layer: QuantizedLinear) -> bool:
    # Kernels make int8_group inputs themselves, at next to no cost.
    settings = layer.settings
    return settings.input_format not in (None, "int8_group") and settings.backend in _NATIVE


class _SharedInput:
    """The latest quantized input, kept for one call of the parent."""

    def __init__(self) -> None:
        self._input: Tensor | None = None
        self._key: tuple[str, int] | None = None
        self._codes: QuantizedTensor | None = None

    def codes(self, layer: QuantizedLinear, input: Tensor) -> QuantizedTensor | None:
        # Quantizing detaches, and a backward pass must raise rather than stop there.
        if (
            type(input) is Normed
            or input.requires_grad
            or not (format := layer.settings.input_format_for(input))
        ):
            return None
        key = format, 0 if input.is_inference() else input._version
        if input is not self._input or key != self._key:
            self._input, self._key = input, key
            self._codes = quantize(input, format, backend=layer.settings.backend)
        return self._codes


class _FusedLayer:
    """A layer as its parent's view has it."""

    def __init__(self, layer: Any, shared: _SharedInput | None, epilogue: str | None = None) -> None:
        self._layer, self._shared, self._epilogue = layer, shared, epilogue

    def __call__(self, input: Tensor) -> Tensor:
        layer: QuantizedLinear = self._layer
        codes = None if self._shared is None else self._shared.codes(layer, input)
        return layer.multiply(input, layer._parameters["bias"], self._epilogue, codes)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)


class _Gate:
    """Stands for `activation(gate(x))`, and computes the gated product when it is multiplied by x."""

    def __init__(self, gate: QuantizedLinear, up: QuantizedLinear, epilogue: str) -> None:
        self._gate, self._up, self._epilogue = gate, up, epilogue

    def __call__(self, _input: Tensor) -> "_Gate":
        return self

    def __mul__(self, input: Tensor) -> Tensor:
        gate, up, settings = self._gate, self._up, self._gate.settings
        format = settings.input_format_for(input)
        return linear(
            operand_of(input, format),
            gate._bits(),
            gate._parameters["bias"],
            input_format=format,
            epilogue=self._epilogue,
            up=up._bits(),
            up_bias=up._parameters["bias"],
            out_dtype=input.dtype,
            accumulate=settings.accumulate,
            backend=settings.backend,
        )


def _can_gate(gate: Any, up: Any) -> bool:
    def signature(layer: QuantizedLinear) -> tuple[object, ...]:
        return (
            layer.format,
            layer.group_size,
            layer.settings,
            getattr(layer._parameters["bias"], "dtype", None),
        )

    native = gate.settings.backend in _NATIVE and stand_ins.pays(gate._parameters["codes"])
    return native and stand_ins.is_bypassable(up) and signature(gate) == signature(up)


def _unchanged(tensor: Tensor) -> Tensor:
    return tensor


@functools.cache
def _processor_swap(kind: type, call: Any, scope: AttentionSettings | None) -> Swap | None:
    """It narrows the scope to the attention call, since a scope sends every operation through Python."""
    if not is_original(call) or kind.__name__ not in _PROCESSORS or scope is None:
        return None
    swapped, attention = _PROCESSORS[kind.__name__]
    scoped = attention, functools.partial(stand_ins.Scoped, scope)
    return ("__call__", (swapped, scoped)) if attention in call.__code__.co_names else None


def _fused_view(parent: nn.Module, fusion: Fusion, processor: Any) -> Any:
    """`parent` with those fusions that are safe at this moment, for one call."""
    children: dict[str, Any] = parent._modules
    shared = _SharedInput()
    replaced: dict[str, Any] = {
        name: _FusedLayer(children[name], shared)
        for name in fusion.sharing
        if stand_ins.is_bypassable(children.get(name))
    }
    name = fusion.activated
    if (
        name
        and stand_ins.is_bypassable(children.get(name))
        and (epilogue := stand_ins.epilogue_of(parent, fusion.activation))
    ):
        replaced[name] = _FusedLayer(children[name], shared if name in fusion.sharing else None, epilogue)
        replaced[fusion.activation] = _unchanged
        if name == _GATE and _can_gate(children[name], children.get(_UP)):
            replaced |= {name: _Gate(children[name], children[_UP], epilogue), _UP: _unchanged}
    deferral = stand_ins.Deferral(parent)
    for name, within in fusion.norms:
        if (child := children.get(name)) is None:
            continue
        if not within:
            replaced[name] = stand_ins.FusedNorm(child, deferral)
        elif is_unhooked(child) and (norm := child._modules.get(within)) is not None:
            replaced[name] = view_of(child, {within: stand_ins.FusedNorm(norm, deferral)})
    if processor is not None:
        replaced["processor"] = processor
    swap = _SWAPS.get(type(parent).__name__)
    return view_of(parent, replaced, swap) if replaced or swap else parent


def fused_forward(parent: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`parent`'s forward, with its fusions and its scope."""
    own, fusion, scope = type(parent).forward, parent.narrowbit_fusion, parent.narrowbit_scope
    hooked = hooks._global_forward_hooks or hooks._global_forward_pre_hooks
    if hooked or torch._C._is_any_autocast_enabled() or not is_original(own):
        return run_within(scope, own, parent, *args, **kwargs)
    if fusion.shortcut and (out := run_within(scope, fusion.shortcut, parent, *args, **kwargs)) is not None:
        return out
    processor = parent.__dict__.get("processor")
    kind: Any = type(processor)
    swap = None if processor is None else _processor_swap(kind, kind.__call__, scope)
    view = _fused_view(parent, fusion, swap and view_of(processor, {}, swap))
    return run_within(None if swap else scope, type(view).forward, view, *args, **kwargs)
