"""Makes a transformers model's `generate` run its decoding steps through `Steps`.

transformers' own loop still runs. It asks its model for the stopping criteria, whether the steps should be
compiled, and for the function that runs them. Within a call of `generate` we answer all three.
"""

import functools
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from narrowbit import private
from narrowbit.errors import UnsupportedError, require_choice
from narrowbit.generate.shelf import Shelf
from narrowbit.graph.obstacles import is_ours

if TYPE_CHECKING:
    from narrowbit.generate.steps import Steps

# The arguments of `generate` that bring code of the user's, which runs between the steps.
_CALLBACKS = ("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "streamer")

_current: ContextVar["Steps | None"] = ContextVar("steps", default=None)


def can_step(model: nn.Module) -> bool:
    """Whether a module is a decoder whose `generate` can take our steps."""
    own = vars(model).get("generate")
    return private.decodes_on_fixed_caches(model) and (own is None or is_ours(own))


def check_kv_cache(kv_cache: str | None, roots: Iterable[nn.Module], attention: str | None) -> None:
    """Raises if `optimize` cannot honour its argument. An empty module stands for any model."""
    require_choice("kv_cache", kv_cache, (None, "fp8"))
    if kv_cache is None:
        return
    if attention is None:
        raise ValueError(
            f"kv_cache is {kv_cache!r}, which needs narrowbit's attention, but attention is None"
        )
    modules = [module for root in roots for module in root.modules()]
    if [type(module) for module in modules] != [nn.Module] and not any(map(can_step, modules)):
        raise UnsupportedError(
            f"kv_cache is {kv_cache!r}, but the model is no decoder of transformers' that can be compiled"
        )


def kv_cache_of(model: nn.Module) -> str | None:
    """The `kv_cache` that `optimize` gave a model, or a decoder within it."""
    own = (vars(module).get("generate") for module in model.modules())
    shelves = (each.args[1] for each in own if isinstance(each, functools.partial) and each.func is _generate)
    return next((shelf.kv_cache for shelf in shelves if shelf.kv_cache), None)


def install(
    name: str, model: nn.Module, capture: bool | str, kv_cache: str | None, reasons: dict[str, str]
) -> None:
    """Applies to a module that `can_step`. `reasons` learns why its steps were not replayed."""
    shelf = Shelf(f"{name}.generate".lstrip("."), capture, kv_cache, reasons)
    methods = {
        "generate": functools.partial(_generate, model, shelf),
        "init_continuous_batching": functools.partial(_manager, model, shelf),
        "get_compiled_call": functools.partial(_steps, model),
        private.ASK_WHETHER_TO_COMPILE: functools.partial(_has_steps, model),
        private.ASK_FOR_STOPPING_CRITERIA: functools.partial(_criteria, model),
    }
    for method, function in methods.items():
        vars(function)["__wrapped__"] = getattr(type(model), method).__get__(model)  # for inspect.signature
        if shelf.replays or kv_cache or method == "init_continuous_batching":
            vars(model)[method] = function
        else:
            vars(model).pop(method, None)


def _generate(model: Any, shelf: Shelf, /, *args: Any, **kwargs: Any) -> Any:
    kv_cache = kwargs.pop("kv_cache", shelf.kv_cache)
    require_choice("kv_cache", kv_cache, (None, "fp8"))
    if torch.compiler.is_compiling() or not (shelf.replays or kv_cache):
        return type(model).generate(model, *args, **kwargs)
    from narrowbit.generate.steps import Steps  # it imports transformers

    has_callbacks = len(args) > 2 or any(kwargs.get(name) is not None for name in _CALLBACKS)
    steps = Steps(model, shelf, has_callbacks, in_fp8=kv_cache is not None)
    if kwargs.get("custom_generate"):
        steps.require_steps("it has a loop of its own")
    outer = _current.get()
    try:
        _current.set(None if kwargs.get("custom_generate") else steps)
        result = type(model).generate(model, *args, **kwargs)
        steps.finish()
    except torch.OutOfMemoryError:
        shelf.clear()
        raise
    finally:
        _current.set(outer)
        steps.close()
    return result


def _manager(model: Any, shelf: Shelf, /, *args: Any, **kwargs: Any) -> Any:
    from narrowbit.generate.batching import make_manager  # it imports transformers

    if shelf.kv_cache:
        raise UnsupportedError(
            f"kv_cache is {shelf.kv_cache!r}, but continuous batching has a cache of its own."
            " Call optimize(model, weight_format=None, kv_cache=None) first"
        )
    return make_manager(model, shelf.replays, args, kwargs)


def _steps_of(model: Any) -> "Steps | None":
    steps = _current.get()
    return steps if steps is not None and steps.model is model else None


def _criteria(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    criteria = getattr(type(model), private.ASK_FOR_STOPPING_CRITERIA)(model, *args, **kwargs)
    return criteria if (steps := _steps_of(model)) is None else steps.watch(criteria)


class _TrueOnce:
    """Later versions of the loop look again, and for compiled steps would stop one token late and undo it."""

    def __init__(self) -> None:
        self._answers = iter([True])

    def __bool__(self) -> bool:
        return next(self._answers, False)


def _has_steps(model: Any, inputs: dict[str, Any], generation_config: Any) -> object:
    if getattr(type(model), private.ASK_WHETHER_TO_COMPILE)(model, inputs, generation_config):
        return True
    steps = _steps_of(model)
    return steps is not None and steps.accept(inputs, generation_config) and _TrueOnce()


def _steps(model: Any, /, *args: Any, **kwargs: Any) -> Callable[..., Any]:
    steps = _steps_of(model)
    if steps is not None and steps.is_accepted:
        return steps
    return type(model).get_compiled_call(model, *args, **kwargs)  # type: ignore[no-any-return]
