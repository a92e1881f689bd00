"""Importing this lets transformers' models save themselves once optimized, and name our attention."""

import contextlib
import importlib
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor
from transformers.modeling_utils import PreTrainedModel

from narrowbit import private
from narrowbit.checkpoint.files import TRANSFORMERS_NAME
from narrowbit.checkpoint.layouts.native import Encoded
from narrowbit.integrations import transformers_quantizer
from narrowbit.integrations.config import NarrowbitConfig
from narrowbit.integrations.saving import holding, wrap_save_pretrained


def _addresses(state: Mapping[str, Tensor]) -> set[int]:
    return {each.data_ptr() for each in state.values() if each.is_floating_point()}


@contextlib.contextmanager
def _dressed(
    model: Any, config: NarrowbitConfig, encoded: Encoded, arguments: dict[str, Any]
) -> Iterator[None]:
    quantizer = transformers_quantizer.Quantizer(config)
    quantizer.encoded = encoded
    given = arguments.get("state_dict")
    if given is not None and _addresses(given) != _addresses(model.state_dict()):
        raise ValueError("state_dict is not the model's own, and an optimized model saves only that")
    with (
        holding(model, hf_quantizer=quantizer, **private.SAVE_EVERY_TENSOR),
        holding(model.config, quantization_config=config),
    ):
        yield


wrap_save_pretrained(
    PreTrainedModel,
    TRANSFORMERS_NAME,
    _dressed,
    {"save_original_format": False, "distributed_checkpoint": False},
)
if transformers_quantizer.SUPPORTED:
    importlib.import_module("narrowbit.integrations.transformers_attention")
    importlib.import_module("narrowbit.generate.batching")
