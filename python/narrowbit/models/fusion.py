"""Eager fusions within one parent module: a shared quantization, and activations as epilogues.

The parent's own `forward` runs on a view of it in which some children are replaced, so none of its code is
repeated here. Only modules of known libraries are fused, since their data flow must be known.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as hooks

from narrowbit.models.layer import QuantizedLinear
from narrowbit.quantized import QuantizedTensor, quantize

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


@dataclass(frozen=True)
class Fusion:
    """The children of one parent that may be fused."""

    sharing: tuple[str, ...]
    activated: str | None
    activation: str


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
    for (layer, activation), parents in _ACTIVATED.items():
        if type(parent).__name__ in parents and layer in layers:
            return Fusion(tuple(sharing), layer, activation)
    return Fusion(tuple(sharing), None, "") if sharing else None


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
        if format is None or input.requires_grad:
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


@functools.cache
def _view_type(parent_type: type, names: tuple[str, ...]) -> type:
    # Slots take precedence over the dictionary, which the view shares with the parent.
    return type(parent_type.__name__, (parent_type,), {"__slots__": names, "__module__": __name__})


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
        replaced[fusion.activation] = lambda activated: activated
    if not replaced:
        return parent

    parent_type: type = type(parent)
    view: nn.Module = object.__new__(_view_type(parent_type, tuple(replaced)))
    object.__setattr__(view, "__dict__", vars(parent))
    for name, child in replaced.items():
        object.__setattr__(view, name, child)
    return view
