"""Makes a transformers model's `generate` run its decoding steps through `Steps`.

`generate` asks its model whether the steps should be compiled, and then for the function that runs them. We
answer both.
"""

import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from narrowbit import private, tracing
from narrowbit.graph.caches import is_plain_cache

_ASK_FOR_STEPS = "get_compiled_call"
# The steps that the first answer made, until the second hands them over.
_pending = threading.local()


@dataclass
class _State:
    name: str
    anywhere: bool
    reasons: dict[str, str]
    recorders: list[Any] = field(default_factory=list)
    """Those that no call is using: as many as there have been calls at once."""

    def __reduce__(self) -> Any:
        return type(self), (self.name, self.anywhere, self.reasons)


def install(name: str, model: nn.Module, anywhere: bool, reasons: dict[str, str]) -> None:
    """Applies to a decoder whose blocks are captured. `reasons` learns why its steps were not replayed."""
    if private.decodes_on_fixed_caches(model):
        state = _State(f"{name}.generate".lstrip("."), anywhere, reasons)
        vars(model)[private.ASK_WHETHER_TO_COMPILE] = functools.partial(_has_steps, model, state)
        vars(model)[_ASK_FOR_STEPS] = functools.partial(_steps, model)


def _has_steps(model: Any, state: _State, inputs: dict[str, Any], generation_config: Any) -> bool:
    if getattr(type(model), private.ASK_WHETHER_TO_COMPILE)(model, inputs, generation_config):
        return True
    sites = {module: vars(module).get("narrowbit_capture") for module in model.modules()}
    blocks = [module for module, site in sites.items() if site and site.kind]
    if not blocks or not (state.anywhere or model.device.type == "cuda"):
        return False
    state.reasons.pop(state.name, None)
    note = functools.partial(state.reasons.__setitem__, state.name)
    if reason := _objection(inputs.get("past_key_values"), generation_config):
        note(reason)
        return False

    from narrowbit.generate.steps import Steps  # it imports transformers

    _pending.steps = Steps(model, blocks, state.recorders, note)
    return True


def _objection(cache: Any, generation_config: Any) -> str | None:
    if generation_config.disable_compile:
        return "disable_compile is set"
    if not is_plain_cache(cache) or cache.is_compileable:
        return "it has no DynamicCache, or offloads it"
    if generation_config.output_hidden_states or generation_config.output_attentions:
        return "it was asked for hidden states or attentions"
    return "a trace must see each call" if tracing.is_open() else None


def _steps(model: Any, *args: Any, **kwargs: Any) -> Callable[..., Any]:
    steps: Callable[..., Any] | None = vars(_pending).pop("steps", None)
    return steps or getattr(type(model), _ASK_FOR_STEPS)(model, *args, **kwargs)
