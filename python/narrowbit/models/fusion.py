"""Eager fusions within one parent module: of norms, quantizations, activations and gates.

The parent's own `forward` runs on a view of it in which some children are replaced, so none of its code is
repeated here. Only modules of known libraries are fused, since their data flow must be known.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as hooks

from narrowbit import ops
from narrowbit.functional import linear
from narrowbit.models.layer import QuantizedLinear
from narrowbit.models.normed import Normed, operand_of
from narrowbit.quantized import QuantizedTensor, quantize

_DECODERS = ("Llama", "Mistral", "Qwen2", "Qwen3")
_LIBRARIES = ("transformers.", "diffusers.", "timm.")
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
_EPILOGUES = {
    "ReLU": "relu",
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
}
_SIBLINGS = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("to_q", "to_k", "to_v"),
    ("add_q_proj", "add_k_proj", "add_v_proj"),
    ("gate_proj", "up_proj"),
)

_MODULATED = ("norm1.norm", "norm1_context.norm", "norm2", "norm2_context")
# Blocks whose norms feed linear layers, and that do not write to a norm's input before those have run.
_NORMS = {
    "timm.models.vision_transformer.Block": ("norm1", "norm2"),
    "FluxTransformerBlock": _MODULATED,
    "FluxSingleTransformerBlock": ("norm.norm",),
    "JointTransformerBlock": _MODULATED,
    **{f"{name}DecoderLayer": ("input_layernorm", "post_attention_layernorm") for name in _DECODERS},
}
# Gates and norms are fused for the sake of a GPU's memory traffic and launches.
_FUSING_DEVICES = ("cuda",)


@dataclass(frozen=True)
class Fusion:
    """The children of one parent that may be fused."""

    sharing: tuple[str, ...]
    activated: str | None
    activation: str
    norms: tuple[str, ...] = ()


def find_fusion(parent: nn.Module) -> Fusion | None:
    """What can be fused among `parent`'s quantized layers."""
    if not type(parent).__module__.startswith(_LIBRARIES):
        return None
    layers = {name: child for name, child in parent._modules.items() if isinstance(child, QuantizedLinear)}
    sharing = [
        name
        for siblings in _SIBLINGS
        if len(present := [name for name in siblings if name in layers and _can_share(layers[name])]) > 1
        for name in present
    ]
    kind = type(parent)
    norms = _NORMS.get(kind.__name__) or _NORMS.get(f"{kind.__module__}.{kind.__name__}", ())
    if norms and not any(isinstance(inner, QuantizedLinear) for inner in parent.modules()):
        norms = ()
    for (layer, activation), parents in _ACTIVATED.items():
        if kind.__name__ in parents and layer in layers:
            return Fusion(tuple(sharing), layer, activation, norms)
    return Fusion(tuple(sharing), None, "", norms) if sharing or norms else None


def _can_share(layer: QuantizedLinear) -> bool:
    # Kernels make int8_group inputs themselves, at next to no cost.
    settings = layer.settings
    return settings.input_format not in (None, "int8_group") and settings.backend in (None, "cuda", "cpu")


def _is_unhooked(module: nn.Module) -> bool:
    return not (module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def _bypassable(child: nn.Module | None) -> bool:
    """False once the layer has a hook or a LoRA around it, which must then run."""
    return (
        type(child) is QuantizedLinear and _is_unhooked(child) and child._parameters["correction_up"] is None
    )


def _epilogue(parent: nn.Module, name: str) -> str | None:
    # diffusers' GELU is the parent, and has the activation as a method.
    activation = parent._modules.get(name, parent)
    if activation is None or (activation is not parent and not _is_unhooked(activation)):
        return None
    if type(activation).__name__ == "GELU":
        return "gelu_tanh" if getattr(activation, "approximate", None) == "tanh" else "gelu"
    known = type(activation).__module__.startswith(("torch.", *_LIBRARIES))
    return _EPILOGUES.get(type(activation).__name__) if known else None


class _SharedInput:
    """The latest quantized input, kept for one call of the parent."""

    def __init__(self) -> None:
        self._input: Tensor | None = None
        self._key: tuple[str, int] | None = None
        self._codes: QuantizedTensor | None = None

    def codes(self, layer: QuantizedLinear, input: Tensor) -> QuantizedTensor | None:
        format = layer.settings.input_format_for(input)
        # Quantizing detaches, and a backward pass must raise rather than stop there.
        if format is None or input.requires_grad or type(input) is Normed:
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

    native = gate.settings.backend in (None, "cuda", "cpu") and gate.codes.device.type in _FUSING_DEVICES
    return native and _bypassable(up) and signature(gate) == signature(up)


def _normalize(module: Any, input: Tensor) -> Tensor:
    weight, bias = module._parameters.get("weight"), module._parameters.get("bias")
    layer = isinstance(module, nn.LayerNorm)
    plain = ops.is_direct(input, weight, bias) and input.device.type in _FUSING_DEVICES
    if not plain or input.dtype == torch.float64 or (weight is not None and weight.dtype != input.dtype):
        return module(input)  # type: ignore[no-any-return]
    return Normed(
        input, ("layer" if layer else "rms", module.eps if layer else module.variance_epsilon, weight, bias)
    )


def _fused_norm(module: nn.Module | None, path: str) -> Any:
    """What stands for `module`, which is a norm or has one at `path`. None if it must run as it is."""
    kind = type(module)
    if module is None or not _is_unhooked(module) or not kind.__module__.startswith(("torch.", *_LIBRARIES)):
        return None
    if path:
        inner = _fused_norm(module._modules.get(path), "")
        return inner and _view(module, {path: inner})
    if isinstance(module, nn.LayerNorm):
        known = kind.__name__ == "LayerNorm" and len(module.normalized_shape) == 1
    else:
        known = kind.__name__.removesuffix("RMSNorm") in _DECODERS
    return functools.partial(_normalize, module) if known else None


def _unchanged(tensor: Tensor) -> Tensor:
    return tensor


@functools.cache
def _view_type(parent_type: type, names: tuple[str, ...]) -> type:
    # Slots take precedence over the dictionary, which the view shares with the parent.
    return type(parent_type.__name__, (parent_type,), {"__slots__": names, "__module__": __name__})


def _view(parent: nn.Module, replaced: dict[str, Any]) -> nn.Module:
    parent_type: type = type(parent)
    view: nn.Module = object.__new__(_view_type(parent_type, tuple(replaced)))
    object.__setattr__(view, "__dict__", vars(parent))
    for name, child in replaced.items():
        object.__setattr__(view, name, child)
    return view


def fused_view(parent: nn.Module, fusion: Fusion) -> nn.Module:
    """`parent` with those fusions that are safe at this moment, for one call."""
    if hooks._global_forward_hooks or hooks._global_forward_pre_hooks or torch._C._is_any_autocast_enabled():
        return parent
    children, shared = parent._modules, _SharedInput()
    replaced: dict[str, Any] = {
        name: _FusedLayer(children[name], shared)
        for name in fusion.sharing
        if _bypassable(children.get(name))
    }
    name = fusion.activated
    if name and _bypassable(children.get(name)) and (epilogue := _epilogue(parent, fusion.activation)):
        replaced[name] = _FusedLayer(children[name], shared if name in fusion.sharing else None, epilogue)
        replaced[fusion.activation] = _unchanged
        if name == _GATE and _can_gate(children[name], children.get(_UP)):
            replaced |= {name: _Gate(children[name], children[_UP], epilogue), _UP: _unchanged}
    for path in fusion.norms:
        name, _, within = path.partition(".")
        if norm := _fused_norm(children.get(name), within):
            replaced[name] = norm
    return _view(parent, replaced) if replaced else parent
