"""Importing this lets diffusers' pipelines take a `NarrowbitConfig`, as its models do, and save safely."""

import functools
import inspect
from typing import Any

from diffusers.pipelines.pipeline_utils import DiffusionPipeline

from narrowbit.checkpoint.modules import modules_of, parts_of
from narrowbit.checkpoint.reporting import ATTRIBUTE
from narrowbit.checkpoint.saving import require_loadable
from narrowbit.convert.optimize import optimize
from narrowbit.convert.survey import _DENOISER
from narrowbit.integrations.config import NarrowbitConfig
from narrowbit.integrations.saving import DIFFUSERS_FIXED, require_fixed, saves_our_layout

_from_pretrained = vars(DiffusionPipeline)["from_pretrained"].__func__
_save_pretrained = DiffusionPipeline.save_pretrained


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
        return self._config.for_component(name)


@functools.wraps(_from_pretrained)
def from_pretrained(cls: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(config := kwargs.get("quantization_config"), NarrowbitConfig):
        return _from_pretrained(cls, *args, **kwargs)
    if config.options.get("example_inputs") is None:
        return _from_pretrained(cls, *args, **kwargs | {"quantization_config": _for_denoisers(config)})
    del kwargs["quantization_config"]  # the examples are the pipeline's, so it must be whole
    report = optimize(pipeline := _from_pretrained(cls, *args, **kwargs), **config.options)
    for denoiser in parts_of(pipeline).values():
        vars(denoiser)[ATTRIBUTE] = report
    return pipeline


@functools.wraps(_save_pretrained)
def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
    # The components are saved in turn, so a late refusal would leave a folder of old and new ones.
    bound = inspect.signature(_save_pretrained).bind(self, *args, **kwargs)
    for component in filter(saves_our_layout, vars(self).values()):
        require_fixed(bound.arguments | kwargs, DIFFUSERS_FIXED)
        require_loadable(modules_of(component)[""])
    return _save_pretrained(self, *args, **kwargs)


DiffusionPipeline.from_pretrained = classmethod(from_pretrained)
DiffusionPipeline.save_pretrained = save_pretrained
