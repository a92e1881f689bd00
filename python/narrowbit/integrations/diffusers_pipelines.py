"""Importing this lets diffusers' pipelines take a `NarrowbitConfig`, as its models do."""

import functools
from typing import Any

from diffusers.pipelines.pipeline_utils import DiffusionPipeline

from narrowbit.convert.survey import _DENOISER
from narrowbit.integrations.config import NarrowbitConfig

_from_pretrained = vars(DiffusionPipeline)["from_pretrained"].__func__


def _for_denoisers(config: NarrowbitConfig) -> Any:
    """The only kind of `quantization_config` that a pipeline takes. Its components are not known yet."""
    from diffusers.quantizers import PipelineQuantizationConfig

    whole = PipelineQuantizationConfig(quant_mapping={"transformer": config})
    whole.quant_mapping = _Denoisers(config)
    return whole


class _Denoisers(dict[str, NarrowbitConfig]):
    """Has the configuration under any name that `optimize` takes for a denoiser's."""

    def __init__(self, config: NarrowbitConfig) -> None:
        self._config = config

    def __contains__(self, name: object) -> bool:
        return _DENOISER.search(str(name)) is not None

    def __missing__(self, name: str) -> NarrowbitConfig:
        return self._config


@functools.wraps(_from_pretrained)
def from_pretrained(cls: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(config := kwargs.get("quantization_config"), NarrowbitConfig):
        kwargs["quantization_config"] = _for_denoisers(config)
    return _from_pretrained(cls, *args, **kwargs)


DiffusionPipeline.from_pretrained = classmethod(from_pretrained)
