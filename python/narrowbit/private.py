"""The private names of PyTorch and transformers that we use. None is resolved at import."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule


def inductor(mode: str | None, options: dict[str, Any]) -> Callable[..., Callable[..., Any]]:
    """Inductor as a back end of `torch.compile`."""
    return torch._TorchCompileInductorWrapper(mode, options, None)  # type: ignore[no-untyped-call]


def generated_modules() -> list[ModuleType]:
    """The Python modules that Inductor has generated and loaded, oldest first."""
    from torch._inductor.codecache import PyCodeCache

    return PyCodeCache.modules


@contextlib.contextmanager
def compiler_settings(dynamo: Mapping[str, Any], inductor: Mapping[str, Any]) -> Iterator[None]:
    """Changes those of the settings that this version of PyTorch has, within the block."""
    import torch._dynamo.config
    import torch._inductor.config

    def patch(config: Any, settings: Mapping[str, Any]) -> Any:
        return config.patch({name: value for name, value in settings.items() if hasattr(config, name)})

    with patch(torch._dynamo.config, dynamo), patch(torch._inductor.config, inductor):
        yield


def is_within_compiled_call() -> bool:
    """Whether Dynamo is set to take over the functions that this thread calls."""
    return torch._C._dynamo.eval_frame.get_eval_frame_callback() is not None


def run_without_compiling(function: FunctionType, *args: Any) -> Any:
    """Runs the code that Dynamo made for a function if its guards pass, and else the function."""
    set_callback = torch._C._dynamo.eval_frame.set_eval_frame
    previous = set_callback(False)
    try:
        return function(*args)
    finally:
        set_callback(previous)


def has_compiled_code(function: FunctionType) -> bool:
    """Whether Dynamo holds code for a function."""
    return bool(torch._C._dynamo.eval_frame._debug_get_cache_entry_list(function.__code__))


def writes_inputs(module: GraphModule) -> bool:
    """Whether a graph that Dynamo traced changes any of its inputs in place."""
    values = (node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder"))
    return any(isinstance(value, torch.Tensor) and value._version for value in values)


def function_modes() -> list[object]:
    """This thread's `TorchFunctionMode`s, but for one that only sets the default device."""
    from torch.utils._device import DeviceContext

    modes = torch.overrides._get_current_function_mode_stack()  # type: ignore[no-untyped-call]
    return [mode for mode in modes if not isinstance(mode, DeviceContext)]


def has_hooks(module: nn.Module) -> bool:
    """Whether a module has hooks of its own that run with its forward."""
    return bool(module._forward_hooks or module._forward_pre_hooks)


def is_observed() -> bool:
    """Whether a global hook or forward derivatives must see what modules compute."""
    modules = torch.nn.modules.module
    return bool(
        modules._global_forward_hooks
        or modules._global_forward_pre_hooks
        or torch.autograd.forward_ad._current_level >= 0
    )
