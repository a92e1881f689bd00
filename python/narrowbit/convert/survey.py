"""Finding a model's linear layers and attention modules, and the reasons to leave some alone."""

import fnmatch
import inspect
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from torch import nn

from narrowbit.convert.blocks import is_conv1d as is_conv1d
from narrowbit.convert.bytecode import compares_implementation, names_used
from narrowbit.convert.distributed import style_and_mesh
from narrowbit.convert.known_code import KnownCode
from narrowbit.layers.attention import SDPA
from narrowbit.layers.linear import QuantizedLinear

_DENOISER = re.compile(r"transformer|unet|controlnet|prior$")
_EMBEDDER = re.compile(r"embed|^(img|txt|time|vector|guidance|proj)_in$|^caption_projection$|^time_proj")
_HEAD = re.compile(r"(^|_)head(s|_dist)?$|^(classifier|score|cls|qa_outputs|final_layer|proj_out(_\d)?)$")
_MODULATION_NAME = re.compile(r"(?i)modulation|adaln|(^|_)mod$|^time_emb_proj$")
_MODULATION_CLASS = re.compile(r"^(\w*Ada\w*Norm\w*|\w*Modulation\w*|\w+LayerNormZero)$")
_ATTENTION_CLASS = re.compile(r"Attention|Attn")
# Subclasses of nn.Linear whose forward spells the same product in another way.
_PLAIN_PRODUCTS = (
    KnownCode("transformers.models.falcon.modeling_falcon.FalconLinear", "weight T bias"),
    KnownCode("timm.layers.linear.Linear", "torch jit is_scripting bias to dtype F linear weight"),
)
# What a subclass may define and lose: it plays no part once the layer is built.
_DISPENSABLE = re.compile(r"__(?!call__|getattr)\w+__|_abc_impl|_?(reset|init)\w*|extra_repr")


@dataclass
class Site:
    """A module of interest. `reason` says why it stays as it is."""

    name: str
    module: nn.Module
    kind: Literal["linear", "attention", "other"]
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
    """What a linear layer's class does beyond the plain product, which a quantized layer would not do."""
    if is_conv1d(layer) or isinstance(layer, QuantizedLinear):
        return None
    kind = type(layer)
    added = {name for base in kind.__mro__ if base not in nn.Linear.__mro__ for name in vars(base)}
    if any(known.runs(layer) for known in _PLAIN_PRODUCTS):
        added.discard("forward")
    lost = sorted(name for name in added if not _DISPENSABLE.fullmatch(name))
    if not lost:
        return None
    return f"{kind.__name__} has its own {'forward' if 'forward' in lost else lost[0]}"


class Survey:
    """One root module's sites."""

    def __init__(self, root: nn.Module, prefix: str, skip: Sequence[str]) -> None:
        self._root, self._prefix, self._skip = root, prefix, skip
        self._paths: dict[nn.Module, list[str]] = defaultdict(list)
        self._tied: set[int] = set()
        self._heads = set()
        self.used_globs: set[str] = set()
        for path, module in root.named_modules(remove_duplicate=False):
            self._paths[module].append(path)
            if isinstance(module, nn.Embedding):
                self._tied.add(id(module.weight))
            if _is_transformers_model(module):
                self._heads.add(module.get_output_embeddings())

    def sites(self) -> Iterator[Site]:
        """Every site once, under its first name."""
        for module, paths in self._paths.items():
            name = self._full_name(paths[0]) or type(module).__name__
            skipped = "named in skip" if sum(map(self._is_skipped, paths)) else None
            if isinstance(module, nn.Linear) or is_conv1d(module):
                reasons = (self._why_leave_layer(module, path) for path in paths)
                reason = skipped or next(filter(None, reasons), None)
                yield Site(name, module, "linear", reason, module.weight.numel())  # type: ignore[operator]
            elif experts := _expert_weights(module):
                yield Site(name, module, "other", "mixture-of-experts weights are not nn.Linear", experts)
            elif site := self._attention_site(name, module, paths[0]):
                yield Site(name, module, "attention", skipped) if skipped else site

    def _full_name(self, path: str) -> str:
        return ".".join(filter(None, (self._prefix, path)))

    def _is_skipped(self, path: str) -> bool:
        """A glob names a module, and so all within it, with or without the pipeline's component."""
        names = {*_prefixes(path), *_prefixes(self._full_name(path))}
        matching = {glob for glob in self._skip for name in names if fnmatch.fnmatchcase(name, glob)}
        self.used_globs |= matching
        return bool(matching)

    def _ancestors(self, path: str) -> list[nn.Module]:
        return [self._root, *map(self._root.get_submodule, _prefixes(path)[:-1])] if path else []

    def _why_leave_layer(self, layer: nn.Module, path: str) -> str | None:
        ancestors = self._ancestors(path)
        return _obstacle(layer, path, ancestors) or self._role(layer, path, ancestors)

    def _role(self, layer: nn.Module, path: str, ancestors: list[nn.Module]) -> str | None:
        """The part that a layer plays, if it is one that should keep its precision."""
        parts = path.split(".")
        # Names such as proj_out mean other things within the repeated blocks.
        in_block = any(part.isdigit() for part in parts[:-1]) or any(
            isinstance(ancestor, nn.ModuleList) for ancestor in ancestors
        )
        if layer in self._heads or id(layer.weight) in self._tied:
            return "output head"
        if not in_block and (any(map(_HEAD.search, parts)) or _is_timm_classifier(layer, ancestors)):
            return "output head"
        if not in_block and any(map(_EMBEDDER.search, parts)):
            return "input embedder"
        classes = [type(ancestor).__name__ for ancestor in ancestors[1:][-2:]]
        if any(map(_MODULATION_NAME.search, parts)) or any(map(_MODULATION_CLASS.match, classes)):
            return "modulation"
        for ancestor in ancestors:
            if any(
                f".{kept}." in f".{path}." for kept in getattr(ancestor, "_keep_in_fp32_modules", None) or ()
            ):
                return "in the model's _keep_in_fp32_modules"
        return None

    def _attention_site(self, name: str, module: nn.Module, path: str) -> Site | None:
        if isinstance(module, nn.MultiheadAttention):
            packed = sum(weight.numel() for weight in module.parameters(recurse=False) if weight.ndim == 2)
            return Site(name, module, "attention", "nn.MultiheadAttention runs inside PyTorch", packed)
        calls = names_used(module)
        if "ALL_ATTENTION_FUNCTIONS" in calls and hasattr(module, "config"):
            if compares_implementation(module):
                # Under another name it may, for one, leave a sparse pattern out of its mask.
                is_sdpa = module.config._attn_implementation == "sdpa"  # type: ignore[union-attr]
                return Site(name, module, "attention", None if is_sdpa else _NEEDS_SDPA, route="scope")
            models = filter(_is_transformers_model, reversed([*self._ancestors(path), module]))
            reason = _why_keep_implementation(module.config, next(models, None))
            return Site(name, module, "attention", reason, route=None if reason else "interface")
        if _calls_sdpa(module):
            chosen = getattr(getattr(module, "config", None), "_attn_implementation", None)
            is_eager = chosen == "eager" and "_attn_implementation" in calls
            by_hand = is_eager or getattr(module, "fused_attn", True) is False
            return Site(name, module, "attention", _BY_HAND if by_hand else None, route="scope")
        if _ATTENTION_CLASS.search(type(module).__name__) and not any(
            _ATTENTION_CLASS.search(type(inner).__name__) or _calls_sdpa(inner)
            for inner in list(module.modules())[1:]
        ):
            # Scoped all the same: it may reach SDPA in a way that its code does not show.
            has_layers = any(isinstance(inner, nn.Linear) or is_conv1d(inner) for inner in module.modules())
            if has_layers and "Processor" not in type(module).__name__:
                return Site(name, module, "attention", _BY_HAND, route="scope")
        return None


_BY_HAND = "no call of SDPA found; torch.compile's narrowbit back end fuses hand-written attention"
_NEEDS_SDPA = "it is converted only if the model's attn_implementation is sdpa"


def _prefixes(path: str) -> list[str]:
    parts = path.split(".")
    return [".".join(parts[:count]) for count in range(1, len(parts) + 1)]


def _is_transformers_model(module: nn.Module) -> bool:
    return isinstance(module, getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ()))


def _is_timm_classifier(layer: nn.Module, ancestors: list[nn.Module]) -> bool:
    return any(
        hasattr(model, "pretrained_cfg") and model.get_classifier() is layer  # type: ignore[operator]
        for model in ancestors
        if hasattr(model, "get_classifier")
    )


def _obstacle(layer: nn.Module, path: str, ancestors: list[nn.Module]) -> str | None:
    """What keeps a layer from being replaced without changing its meaning."""
    if isinstance(layer, QuantizedLinear):
        return f"already {layer.format}"
    weight = layer._parameters.get("weight")
    if ancestors and isinstance(ancestors[-1], nn.MultiheadAttention):
        return "nn.MultiheadAttention runs inside PyTorch"
    if "lora_" in path or (ancestors and getattr(ancestors[-1], "fan_in_fan_out", False)):
        return "part of a LoRA adapter"
    if style_and_mesh(layer) is not None:
        return why_not_plain(layer)
    if type(weight) is not nn.Parameter:
        return "its weight is not a plain parameter"
    if reason := why_not_plain(layer):
        return reason
    if weight.is_meta:
        return "its weight has no data; optimize before offloading"
    if "forward" in vars(layer) and not inspect.ismethod(vars(layer).get("_old_forward")):
        return "its forward is replaced; optimize before offloading"
    return None


def _expert_weights(module: nn.Module) -> int:
    if not re.search(r"(?i)expert|moe", type(module).__name__):
        return 0
    return sum(weight.numel() for weight in module.parameters(recurse=False) if weight.ndim >= 2)


def _why_keep_implementation(config: Any, model: Any) -> str | None:
    if config.output_attentions:
        return "the model returns its attention weights"
    if str(config._attn_implementation).startswith("paged"):
        return "paged attention"
    if model is None:
        return _NEEDS_SDPA if config._attn_implementation == "eager" else None
    # A model that has only ever had additive masks may compute with them. Ours are boolean, or absent.
    if not (model._supports_sdpa or (model._supports_attention_backend and model._supports_flash_attn)):
        return "the model supports only its own attention"
    return None


def _calls_sdpa(module: nn.Module) -> bool:
    # diffusers' modules leave the call to a processor, which may be changed later.
    if callable(processor := getattr(module, "processor", None)) and (
        hasattr(module, "set_processor") or SDPA.__name__ in names_used(processor)
    ):
        return True
    return SDPA.__name__ in names_used(module)
