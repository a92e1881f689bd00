"""Finding a model's linear layers and attention modules, and the reasons to leave some alone."""

import fnmatch
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from torch import nn

from narrowbit import private
from narrowbit.convert.blocks import is_conv1d as is_conv1d
from narrowbit.convert.blocks import layers_in
from narrowbit.convert.code import calls_sdpa, compares_implementation, names_used, weights_read
from narrowbit.convert.distributed import style_and_mesh
from narrowbit.convert.known_code import KnownCode
from narrowbit.convert.offloading import offloading_of
from narrowbit.convert.roles import roles_in
from narrowbit.convert.stacks import expert_count, source_of
from narrowbit.layers.linear import OWN_NAMES, QuantizedLinear

_DENOISER = re.compile(r"transformer|unet|controlnet|prior$")
_ATTENTION_CLASS = re.compile(r"Attention|Attn")
# Subclasses of nn.Linear whose forward spells the same product in another way.
_PLAIN_PRODUCTS = (
    KnownCode("transformers.models.falcon.modeling_falcon.FalconLinear", "weight T bias"),
    KnownCode("timm.layers.linear.Linear", "torch jit is_scripting bias to dtype F linear weight"),
)
# What a subclass may define and lose: it plays no part once the layer is built.
_DISPENSABLE = re.compile(r"__(?!call__|getattr)\w+__|_abc_impl|_?(reset|init)\w*|extra_repr")
# transformers' attention implementations whose calls carry all that they mean in a mask and known options.
_REPLACEABLE = (None, "eager", "sdpa", "narrowbit", "narrowbit_optimized")
SKIPPED = "named in skip"
_ADAPTED = "an adapter is added to its weight at each call; merge that first"
_BY_HAND = "no call of SDPA found; capturing and compiling fuse attention that is written out"
_NEEDS_SDPA = "it is converted only if the model's attn_implementation is sdpa"


@dataclass
class Site:
    """A module of interest. `reason` says why it stays as it is."""

    name: str
    module: nn.Module
    kind: Literal["linear", "experts", "attention", "other"]
    reason: str | None = None
    weights: int = 0
    route: Literal["interface", "scope"] | None = None


def roots_of(model: Any) -> tuple[dict[str, nn.Module], list[Site]]:
    """The modules to work on, by name, and a pipeline's other components."""
    if isinstance(model, nn.Module):
        return {"": model}, []
    components = getattr(model, "components", None)
    if not isinstance(components, dict):
        raise TypeError(f"model must be an nn.Module or a diffusers pipeline, not {type(model).__name__}")
    modules = {name: part for name, part in components.items() if isinstance(part, nn.Module)}
    roots = {name: part for name, part in modules.items() if _DENOISER.search(name)}
    reason = "not the denoiser; optimize it by itself"
    return roots, [Site(name, part, "other", reason) for name, part in modules.items() if name not in roots]


def why_not_plain(layer: nn.Module) -> str | None:
    """What a linear layer has beyond the plain product, which a quantized layer would lose."""
    if isinstance(layer, QuantizedLinear):
        return None
    kind = type(layer)
    added = {name for base in kind.__mro__ if base not in nn.Linear.__mro__ for name in vars(base)}
    if any(known.runs(layer) for known in _PLAIN_PRODUCTS):
        added.discard("forward")
    if not is_conv1d(layer) and (lost := sorted(name for name in added if not _DISPENSABLE.fullmatch(name))):
        return f"{kind.__name__} has its own {'forward' if 'forward' in lost else lost[0]}"
    base = kind if is_conv1d(layer) else nn.Linear
    if getattr(base.forward, "__globals__", {}).get("__name__") != base.__module__:
        return f"{base.__name__}.forward is replaced"
    if layer.bias is not None and "bias" not in layer._parameters:
        return "its bias is not a parameter"
    held = {*layer._parameters, *layer._buffers, *layer._modules} - {"weight", "bias"}
    if extra := held | (OWN_NAMES & vars(layer).keys()):
        return f"it has a {min(extra)} of its own"
    return None


class Survey:
    """One root module's sites."""

    def __init__(
        self,
        root: nn.Module,
        prefix: str,
        skip: Sequence[str],
        include: Sequence[str] = (),
        *,
        counts_only: bool = False,
    ) -> None:
        """With `counts_only`, a weight needs no data."""
        self._counts_only = counts_only
        self._root, self._prefix, self._skip, self._include = root, prefix, skip, include
        self._paths: dict[nn.Module, list[str]] = defaultdict(list)
        self._roles = roles_in(root)
        self._offloading = offloading_of(root)
        self._named_configs = set()
        self.used_globs: set[str] = set()
        for path, module in root.named_modules(remove_duplicate=False):
            self._paths[module].append(path)
            if _uses_interface(module) and compares_implementation(module):
                self._named_configs.add(id(module.config))

    def sites(self) -> Iterator[Site]:
        """Every site once, under its first name."""
        for module, paths in self._paths.items():
            name = self._full_name(paths[0]) or type(module).__name__
            skipped = SKIPPED if self._is_named(paths, self._skip) else None
            included = self._is_named(paths, self._include)
            if isinstance(module, nn.Linear) or is_conv1d(module):
                reasons = [self._obstacle(module, path) for path in paths]
                reasons += [] if included else [self._role(module, path) for path in paths]
                reason = skipped or next(filter(None, reasons), None)
                yield Site(name, module, "linear", reason, module.weight.numel())  # type: ignore[operator]
            elif experts := _expert_weights(module):
                reason = skipped or self._experts_obstacle(module, paths[0])
                yield Site(name, module, "experts", reason, experts)
            elif site := self._attention_site(name, module, paths[0]):
                yield Site(name, module, "attention", skipped) if skipped else site

    def _full_name(self, path: str) -> str:
        return ".".join(filter(None, (self._prefix, path)))

    def _is_named(self, paths: list[str], globs: Sequence[str]) -> bool:
        """A glob names a module, and so all within it, with or without the pipeline's component."""
        names = {name for path in paths for name in (*_prefixes(path), *_prefixes(self._full_name(path)))}
        matching = {glob for glob in globs for name in names if fnmatch.fnmatchcase(name, glob)}
        self.used_globs |= matching
        return bool(matching)

    def _ancestors(self, path: str) -> list[nn.Module]:
        return [self._root, *map(self._root.get_submodule, _prefixes(path)[:-1])] if path else []

    def _role(self, layer: nn.Module, path: str) -> str | None:
        """Why a layer that could be converted is better left."""
        if _is_router(layer, self._ancestors(path)):
            return "router"
        if layer in self._roles:
            return self._roles[layer]
        for depth, ancestor in enumerate(self._ancestors(path)):
            if path.split(".", depth)[-1].removesuffix(".base_layer") in weights_read(ancestor):
                return f"{type(ancestor).__name__} reads its weight"
            if any(
                f".{kept}." in f".{path}." for kept in getattr(ancestor, "_keep_in_fp32_modules", None) or ()
            ):
                return "in the model's _keep_in_fp32_modules"
        return None

    def _obstacle(self, layer: nn.Module, path: str) -> str | None:
        """What keeps a layer from being replaced without changing its meaning."""
        if isinstance(layer, QuantizedLinear):
            return f"already {layer.format}"
        parent = self._ancestors(path)[-1] if path else None
        if isinstance(parent, nn.MultiheadAttention):
            return "nn.MultiheadAttention runs inside PyTorch"
        if "lora_" in path or getattr(parent, "fan_in_fan_out", False):
            return "part of a LoRA adapter"
        if _adapts_parameter(parent):
            return _ADAPTED
        if style_and_mesh(layer) is not None:
            return why_not_plain(layer)
        weight = layer._parameters.get("weight")
        if type(weight) is not nn.Parameter:
            return "its weight is not a plain parameter"
        if reason := why_not_plain(layer):
            return reason
        return self._why_out_of_reach(layer, weight)

    def _experts_obstacle(self, module: nn.Module, path: str) -> str | None:
        if path and _adapts_parameter(self._ancestors(path)[-1]):
            return _ADAPTED
        source = source_of(module)
        if isinstance(source, str):
            return source
        return self._why_out_of_reach(module, module.get_parameter(source.names[0]))

    def _why_out_of_reach(self, module: nn.Module, weight: nn.Parameter) -> str | None:
        is_offloaded = module in self._offloading and self._offloading[module].kind != "memory"
        if is_offloaded or (weight.is_meta and not self._counts_only):
            return "its weight is offloaded or has no data; optimize before offloading"
        return None if private.innermost_forward(module) else "its forward is replaced"

    def _attention_site(self, name: str, module: Any, path: str) -> Site | None:
        if isinstance(module, nn.MultiheadAttention):
            packed = sum(weight.numel() for weight in module.parameters(recurse=False) if weight.ndim == 2)
            return Site(name, module, "attention", "nn.MultiheadAttention runs inside PyTorch", packed)
        chosen = getattr(getattr(module, "config", None), "_attn_implementation", None)
        if _uses_interface(module):
            if id(module.config) in self._named_configs:
                # Under another name it may, for one, leave a sparse pattern out of its mask.
                return Site(
                    name, module, "attention", None if chosen == "sdpa" else _NEEDS_SDPA, route="scope"
                )
            models = filter(_is_transformers_model, reversed([*self._ancestors(path), module]))
            reason = _why_keep_implementation(module.config, next(models, None))
            return Site(name, module, "attention", reason, route=None if reason else "interface")
        if calls_sdpa(module):
            is_eager = chosen == "eager" and "_attn_implementation" in names_used(module)
            by_hand = is_eager or getattr(module, "fused_attn", True) is False
            return Site(name, module, "attention", _BY_HAND if by_hand else None, route="scope")
        if _ATTENTION_CLASS.search(type(module).__name__) and not any(
            _ATTENTION_CLASS.search(type(inner).__name__) or calls_sdpa(inner)
            for inner in list(module.modules())[1:]
        ):
            # Scoped all the same: it may reach SDPA in a way that its code does not show.
            has_layers = any(isinstance(inner, nn.Linear) or is_conv1d(inner) for inner in module.modules())
            if has_layers and "Processor" not in type(module).__name__:
                return Site(name, module, "attention", _BY_HAND, route="scope")
        return None


def _prefixes(path: str) -> list[str]:
    parts = path.split(".")
    return [".".join(parts[:count]) for count in range(1, len(parts) + 1)]


def _is_transformers_model(module: nn.Module) -> bool:
    return isinstance(module, getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ()))


def _uses_interface(module: nn.Module) -> bool:
    return "ALL_ATTENTION_FUNCTIONS" in names_used(module) and hasattr(module, "config")


def _expert_weights(module: nn.Module) -> int:
    """Of a module that holds experts in stacks, whether or not they can be converted."""
    own = dict(module.named_parameters(recurse=False))
    if expert_count(module):
        return sum(weight.numel() for name, weight in own.items() if "bias" not in name)
    name = type(module).__name__
    if not re.search(r"(?i)expert|moe", name) or re.search(r"Router|Gat(e|ing)$", name):
        return 0
    return sum(weight.numel() for weight in own.values() if weight.ndim >= 2)


def _adapts_parameter(module: nn.Module | None) -> bool:
    """Whether it is the wrapper that PEFT makes for `target_parameters`."""
    return hasattr(module, "base_layer") and hasattr(module, "parameter_name")


def _is_router(layer: Any, ancestors: list[nn.Module]) -> bool:
    """Whether it stands beside experts, alone or in a wrapper, and scores them or a shared one."""
    wrapped = len(ancestors) > 1 and len(list(layers_in(ancestors[-1]))) == 1
    counts = {
        len(child)
        if name == "experts" and isinstance(child, nn.ModuleList | nn.ModuleDict)
        else expert_count(child)
        for parent in ancestors[-2 if wrapped else -1 :]
        for name, child in parent.named_children()
    } - {0}
    return bool(counts) and getattr(layer, "out_features", 0) in {1, *counts}


def _why_keep_implementation(config: Any, model: Any) -> str | None:
    chosen = config._attn_implementation
    if config.output_attentions:
        return "the model returns its attention weights"
    if chosen not in _REPLACEABLE:
        return f"its attn_implementation is {chosen}; only sdpa and eager are replaced"
    if model is None:
        return _NEEDS_SDPA if chosen == "eager" else None
    # A model that has only ever had additive masks may compute with them. Ours are boolean, or absent.
    if not (model._supports_sdpa or (model._supports_attention_backend and model._supports_flash_attn)):
        return "the model supports only its own attention"
    return None
