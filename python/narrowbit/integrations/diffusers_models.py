"""Importing this lets diffusers' models save themselves once optimized."""

import contextlib
from typing import Any

from diffusers.models.modeling_utils import ModelMixin

from narrowbit import private
from narrowbit.checkpoint.files import DIFFUSERS_NAME
from narrowbit.checkpoint.layouts.native import Encoded
from narrowbit.integrations import diffusers_quantizer
from narrowbit.integrations.config import NarrowbitConfig
from narrowbit.integrations.saving import DIFFUSERS_FIXED, holding, wrap_save_pretrained


def _dressed(
    model: Any, config: NarrowbitConfig, encoded: Encoded, _arguments: dict[str, Any]
) -> contextlib.AbstractContextManager[None]:
    quantizer = diffusers_quantizer.Quantizer(config)
    quantizer.encoded = encoded
    return holding(
        model, hf_quantizer=quantizer, **private.with_config_entries(model, quantization_config=config)
    )


wrap_save_pretrained(ModelMixin, DIFFUSERS_NAME, _dressed, DIFFUSERS_FIXED)
