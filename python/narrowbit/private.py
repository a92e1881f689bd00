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
    return [mode for mode in mode_stack() if not sets_default_device(mode)]


def has_hooks(module: nn.Module) -> bool:
    """Whether a module has hooks of its own that run with its forward."""
    return bool(module._forward_hooks or module._forward_pre_hooks)


def is_observed() -> bool:
    """Whether a global hook or forward derivatives must see what modules compute."""
    modules = torch.nn.modules.module
    return bool(modules._global_forward_hooks or modules._global_forward_pre_hooks or tracks_tangents())


# The operators that an attention scope catches. It compares every call with them.
SDPA = torch._C._nn.scaled_dot_product_attention
SDPA_WITH_LSE = torch.ops.aten._scaled_dot_product_cudnn_attention


def mode_stack() -> list[Any]:
    """All of this thread's `TorchFunctionMode`s. The last sees a call first."""
    return [torch._C._get_function_stack_at(at) for at in range(torch._C._len_torch_function_stack())]


def set_mode_stack(modes: list[Any]) -> None:
    """The inverse of `mode_stack`."""
    for _ in range(torch._C._len_torch_function_stack()):
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


def sets_default_device(mode: object) -> bool:
    """Whether a mode is that of `torch.set_default_device` or `with torch.device(...)`."""
    return type(mode).__name__ == "DeviceContext"


def without_modes() -> contextlib.AbstractContextManager[Any]:
    """Within it, no `__torch_function__` is called."""
    return torch._C.DisableTorchFunction()


def tracks_tangents() -> bool:
    """Whether forward derivatives are being computed."""
    return torch.autograd.forward_ad._current_level >= 0


def innermost_forward(module: nn.Module) -> tuple[Any, str] | None:
    """The object and attribute through which a module's hooks reach its class's `forward`.

    The hooks of diffusers and accelerate call what is there, and put it back when they are removed.
    None: something else has replaced the forward.
    """
    if "forward" not in vars(module):
        return module, "forward"
    slots: list[tuple[Any, str]] = [(module, "forward"), (module, "_old_forward")]
    for link in getattr(vars(module).get("_diffusers_hook"), "_fn_refs", ()):
        slots += [(link, "original_forward"), (link, "forward")]
    own = type(module).forward.__get__(module)
    return next((slot for slot in slots if vars(slot[0]).get(slot[1]) == own), None)


def accelerate_hooks(module: nn.Module) -> list[Any]:
    """The hooks that accelerate has put on a module."""
    hook = vars(module).get("_hf_hook")
    return [] if hook is None else list(getattr(hook, "hooks", [hook]))


def offload_group(module: nn.Module) -> Any:
    """The `ModuleGroup` that diffusers' hook on a module moves, or None."""
    registry = vars(module).get("_diffusers_hook")
    return getattr(registry and registry.get_hook("group_offloading"), "group", None)


def regroup(model: nn.Module) -> None:
    """Makes diffusers' group offloading, if it is on, take stock of the model's parameters again."""
    from diffusers.hooks.group_offloading import _maybe_remove_and_reapply_group_offloading

    _maybe_remove_and_reapply_group_offloading(model)


def is_fake_tensor(tensor: object) -> bool:
    """Whether `tensor` is what a trace has in place of an ordinary tensor."""
    return isinstance(tensor, torch._subclasses.FakeTensor)


@contextlib.contextmanager
def faking(mode: Any) -> Iterator[None]:
    """Runs operators on the fake tensors of `mode`, as a trace does."""
    from torch._dispatch.python import enable_python_dispatcher

    with mode, enable_python_dispatcher():
        yield


def unset_fake_temporarily() -> contextlib.AbstractContextManager[Any]:
    """Makes real tensors within a trace."""
    return torch._subclasses.fake_tensor.unset_fake_temporarily()


def tree_leaves(tree: Any) -> list[Any]:
    """All that nested tuples, lists and dictionaries hold."""
    return torch.utils._pytree.tree_leaves(tree)


def harmless_calls() -> tuple[Any, ...]:
    """What Dynamo records for a note of usage, and for the two ends of an autocast block."""
    autocast = torch.amp.autocast_mode
    return torch._C._log_api_usage_once, autocast._enter_autocast, autocast._exit_autocast
