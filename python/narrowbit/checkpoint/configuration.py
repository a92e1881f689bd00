"""A transformers or diffusers model's configuration: writing it down, building from it, comparing it."""

import contextlib
import importlib
import json
import math
import re
import sys
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from narrowbit import private

QUANTIZATION_KEYS = ("quantization_config", "compression_config")
# Entries that do not change what a model in eval mode computes from its weights.
_INCIDENTAL = re.compile(
    r"^_|_version$|dtype$|_token_ids?$|drop|^init|^output_(attentions|hidden_states|router_logits)$"
    r"|^(architectures|auto_map|use_cache|return_dict|id2label|label2id|problem_type|is_encoder_decoder"
    r"|tie_word_embeddings|task_specific_params|gradient_checkpointing|chunk_size_feed_forward"
    r"|cache_implementation|sample_size|quantization_config|compression_config)$"
)


def _is_instance(model: object, module: str, name: str) -> bool:
    return isinstance(model, getattr(sys.modules.get(module), name, ()))


def is_transformers(model: object) -> bool:
    """Whether this is one of transformers' models."""
    return _is_instance(model, "transformers.modeling_utils", "PreTrainedModel")


def is_diffusers(model: object) -> bool:
    """Whether this is one of diffusers' models."""
    return _is_instance(model, "diffusers.models.modeling_utils", "ModelMixin") and hasattr(model, "config")


def unquantized(config: Mapping[str, Any]) -> dict[str, Any]:
    """The configuration without any account of quantization, or of the folder that it came from."""
    return {
        key: unquantized(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in (*QUANTIZATION_KEYS, "_name_or_path")
    }


def _as_json(config: Any) -> dict[str, Any]:
    return unquantized(json.loads(config.to_json_string(use_diff=False)))


def describe(model: Any) -> dict[str, Any]:
    """The configuration that builds the model. It is empty for a module of neither library."""
    if is_diffusers(model):
        return unquantized(json.loads(model.to_json_string()))
    if is_transformers(model):
        return _as_json(model.config) | {"architectures": [type(model).__name__]}
    return {}


def class_named_in(config: Mapping[str, Any]) -> Any:
    """The library's model class that a configuration names."""
    if "_class_name" in config:
        library, base, name = "diffusers", "ModelMixin", config["_class_name"]
    elif config.get("architectures"):
        library, base, name = "transformers", "PreTrainedModel", config["architectures"][0]
    else:
        raise ValueError(
            "it names no transformers or diffusers model. Build the model and call narrowbit.load,"
            " or name a pipeline's subfolder"
        )
    package = importlib.import_module(library)
    kind = getattr(package, str(name), None)
    if not (isinstance(kind, type) and issubclass(kind, getattr(package, base))):
        raise ValueError(f"{name!r} is no model class of {library}. Build the model and call narrowbit.load")
    return kind


@contextlib.contextmanager
def _parameters_on_meta() -> Iterator[None]:
    """Buffers stay real, since a model computes some that no checkpoint holds."""
    thread = threading.get_ident()

    def to_meta(_module: nn.Module, _name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        if parameter.is_meta or threading.get_ident() != thread:
            return None
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        yield


def empty_model(model_class: Any, config: Mapping[str, Any]) -> Any:
    """A model whose parameters are on the meta device."""
    with _parameters_on_meta():
        if hasattr(model_class, "config_class"):
            return private.model_from_config(
                model_class, private.config_from_json(model_class.config_class, unquantized(config))
            )
        return model_class.from_config(unquantized(config))


def _is_same(first: object, second: object) -> bool:
    """GGUF keeps its numbers in f32."""
    if isinstance(first, float) and isinstance(second, int | float):
        return math.isclose(first, second, rel_tol=1e-6)
    return first == second


def differences(
    stored: Mapping[str, Any], own: Mapping[str, Any], owner: str = "the model", prefix: str = ""
) -> Iterator[str]:
    """A phrase for each entry that both configurations have, that matters, and that differs."""
    for key in sorted(stored.keys() & own.keys()):
        if _INCIDENTAL.search(key):
            continue
        if isinstance(stored[key], dict) and isinstance(own[key], dict):
            yield from differences(stored[key], own[key], owner, f"{prefix}{key}.")
        elif not _is_same(stored[key], own[key]):
            yield f"{prefix}{key} is {stored[key]!r} in the checkpoint and {own[key]!r} in {owner}"


def _comparable(model: Any, config: Mapping[str, Any]) -> Mapping[str, Any]:
    """The stored configuration in the form that `describe` gives, with its defaults and today's keys."""
    if not is_transformers(model) or "model_type" not in config:
        return config
    # The model may be one part of what was saved, such as its language model.
    for part in (config, *config.values()):
        if isinstance(part, dict) and part.get("model_type") == model.config.model_type:
            try:
                return _as_json(private.config_from_json(type(model.config), unquantized(part)))
            except Exception as error:  # a configuration's constructor may raise anything at a bad value
                raise ValueError(f"its configuration is not valid: {error}") from error
    return config


def require_same(model: Any, config: Mapping[str, Any]) -> None:
    """Refuses another model's checkpoint. Shapes alone do not tell, for one, the number of heads."""
    if found := list(differences(_comparable(model, config), describe(model))):
        raise ValueError(
            f"it was saved from another model: {'; '.join(found[:3])}."
            " If you changed that on purpose, pass check_config=False"
        )
