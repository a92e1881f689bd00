"""The private names of PyTorch and transformers that we use. None is resolved at import."""

import contextlib
import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, TypeVar

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils import _python_dispatch

_Function = TypeVar("_Function", bound=Callable[..., Any])
_COLLECTING = "transformers.utils.output_capturing"
ASK_WHETHER_TO_COMPILE = "_valid_auto_compile_criteria"
"""The method of a transformers model by which `generate` does so."""
MOVE = "_apply"
"""The method through which `to`, `cuda` and `half` reach each module."""
OTHER_HOOK_TABLES = ("._backward_hooks", "._backward_pre_hooks", "_with_kwargs", "_always_called")
"""The ends of the names of a module's tables that are for gradients, or only describe its forward hooks."""
ASK_FOR_STOPPING_CRITERIA = "_get_stopping_criteria"
TorchDispatchMode = _python_dispatch.TorchDispatchMode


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


def while_tracing() -> Callable[[Callable[[Any], None]], None]:
    """A function that has Dynamo call its argument, with a context whose `graph()` is being built."""
    from torch._dynamo.comptime import comptime

    return comptime


def is_attribute(context: Any, local: str, name: str) -> bool:
    """Whether a local variable of the traced frame is some object's attribute `name`. Adds no guard."""
    # The context's own `get_local` reads the value.
    source = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().symbolic_locals[local].source
    return source is not None and source.name.endswith(f".{name}")


def guarded_int(context: Any, local: str) -> int:
    """The value of a local variable of the traced frame. The graph will serve no other value."""
    variable = context.get_local(local)
    return int(variable.as_python_constant() if variable.is_python_constant() else variable.as_fake())


def traced_code() -> list[CodeType]:
    """The code of each function that Dynamo has gone through in the trace that is under way."""
    return torch._guards.TracingContext.get().traced_code


def was_written(tensor: torch.Tensor) -> bool:
    """False only if nothing has changed a tensor in place. Making a fake view may count as a change."""
    return tensor._version > 0


def writes_unseen(target: object) -> bool:
    """Whether a node's target is Dynamo's for `tensor.data = ...`, or for a model's own Triton kernel."""
    return target is torch.Tensor.set_ or getattr(target, "__name__", "") == "triton_kernel_wrapper_mutation"


def is_view(tensor: torch.Tensor) -> bool:
    """Whether a tensor remembers another, whose memory it shares."""
    return tensor._base is not None


def borrowed(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor on another's memory, which it does not keep from being freed."""
    owner = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(owner.data_ptr(), tensor.device, owner.nbytes())
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def is_mutating(target: object) -> bool:
    """Whether this is an overload of an operator that may change its arguments."""
    return isinstance(target, torch._ops.OpOverload) and target._schema.is_mutable


def is_compiled(module: nn.Module) -> bool:
    """Whether `torch.compile` wraps a module, or its `compile` has been called."""
    return module._compiled_call_impl is not None or "_orig_mod" in module._modules


def function_modes() -> list[object]:
    """This thread's `TorchFunctionMode`s, but for one that only sets the default device."""
    return [mode for mode in mode_stack() if not sets_default_device(mode)]


def expect_other_sizes(tensor: torch.Tensor, axis: int) -> None:
    """Has Dynamo take a size for a variable, if the code allows that."""
    from torch._dynamo import maybe_mark_dynamic

    maybe_mark_dynamic(tensor, axis)


def hooks(module: nn.Module) -> tuple[Callable[..., Any], ...]:
    """A module's own hooks that run with its forward."""
    return (*module._forward_pre_hooks.values(), *module._forward_hooks.values())


def output_collector() -> Any:
    """The variable that tells transformers' hooks which outputs to collect, within one of its models."""
    collector = getattr(sys.modules.get(_COLLECTING), "_active_collector", None)
    return None if collector is None or collector.get() is None else collector


def collected_by(hook: Callable[..., Any]) -> str | None:
    """The output that one of transformers' hooks collects on request. None for any other hook."""
    if getattr(hook, "__module__", None) != _COLLECTING:
        return None
    return inspect.getclosurevars(hook).nonlocals.get("key")


def collects_within_blocks() -> bool:
    """Whether transformers has been asked for more than the hidden states, which blocks return."""
    collector = output_collector()
    return collector is not None and any("hidden_states" not in key for key in collector.get())


def decodes_on_fixed_caches(model: Any) -> bool:
    """Whether this is a decoder of transformers' that keeps its step's position in tensors."""
    if not hasattr(type(model), ASK_WHETHER_TO_COMPILE) or model.config.is_encoder_decoder:
        return False
    # A loop of the model's own may ask for other reasons.
    has_common_loop = model._sample.__qualname__ == "GenerationMixin._sample"
    return has_common_loop and bool(getattr(model, "_can_compile_fullgraph", False))


def prepare_tracing_without_gpu() -> None:
    """Call it on a thread that lasts.

    With no GPU, PyTorch's first trace puts a stand-in for CUDA where all threads find it, and frees that when
    its own thread ends. The next trace then crashes.
    """
    if not torch.cuda.is_available() and hasattr(torch._C, "_ensureCUDADeviceGuardSet"):
        torch._C._ensureCUDADeviceGuardSet()


def cache_argument() -> str:
    """The name under which `generate` passes a cache to a model, and gets it back."""
    from transformers.generation.utils import ALL_CACHE_NAMES

    return "cache" if "cache" in ALL_CACHE_NAMES else "past_key_values"


def switch_attention(model: Any, name: str) -> None:
    """Unlike `set_attn_implementation`, this loads nothing for a name that has "flash" in it."""
    model.config._attn_implementation = name


def restore_attention_on_stop(manager: Any, name: str) -> None:
    """Has a manager of continuous batching set its model to this attention when it stops."""
    manager._original_attn_impl = name


def order_batching_steps(manager: Any) -> None:
    """Has each step of continuous batching wait for its inputs.

    Unless batching is asynchronous, transformers writes them on the thread's stream and reads them on
    another, with nothing between. A step whose first kernel reads its lengths could then see zeros.
    """
    step, owner = type(manager)._generation_step, weakref.proxy(manager)

    def ordered() -> None:
        tensors = getattr(owner.batch_processor, "inputs_and_outputs", None)
        if (stream := getattr(tensors, "compute_stream", None)) is not None:
            stream.wait_stream(torch.cuda.current_stream(stream.device))
        step(owner)

    manager._generation_step = ordered


def attention_name(model: Any) -> str:
    """The implementation that a transformers model's text is set to."""
    return str(model.config.get_text_config()._attn_implementation)


def batching_defaults() -> Callable[[Any, Any], Any] | None:
    """Fills in the sizes of a `ContinuousBatchingConfig` from hints. None: this transformers has no such."""
    library: Any = sys.modules.get("transformers.generation.continuous_batching.initialization")

    def resolve(config: Any, hints: Any) -> Any:
        library.resolve_using_hints(config, hints)
        library.resolve_without_hints(config)
        return config

    return resolve if hasattr(library, "resolve_without_hints") else None


def has_common_inputs(model: Any) -> bool:
    """Whether `generate` makes each step's inputs as it does for most of transformers' models."""
    methods = model.prepare_inputs_for_generation, model._update_model_kwargs_for_generation
    return all(getattr(each, "__qualname__", "").startswith("GenerationMixin.") for each in methods)


@contextlib.contextmanager
def on_this_thread(mode: TorchDispatchMode) -> Iterator[None]:
    """Enters a mode. Its own `with` also sets flags that all threads share."""
    _python_dispatch._push_mode(mode)
    try:
        yield
    finally:
        _python_dispatch._pop_mode()


def operator_name(target: object) -> str | None:
    """The namespace::name of the operator that a graph's node calls, if it calls one."""
    name: str | None = getattr(getattr(target, "overloadpacket", target), "_qualified_op_name", None)
    return name


def stream_handle(device: torch.device) -> int:
    """Tells a CUDA device's current stream from others, in a tenth of `current_stream`'s time."""
    return torch._C._cuda_getCurrentRawStream(device.index)


def top_dispatch_mode() -> object:
    """The `TorchDispatchMode` that sees a call first, or None."""
    return _python_dispatch._get_current_dispatch_mode()


def without_top_dispatch_mode() -> contextlib.AbstractContextManager[Any]:
    """Within it, that mode is off."""
    return _python_dispatch._pop_mode_temporarily()


@contextlib.contextmanager
def spare_generator(device: torch.device) -> Iterator[None]:
    """Gives a device's default generator another state, within the block.

    A recording claims the state that it finds at its start, and other threads could then draw no numbers.
    """
    generator = torch.cuda.default_generators[device.index]
    state = generator.graphsafe_get_state()
    generator.graphsafe_set_state(generator.clone_state())
    try:
        yield
    finally:
        generator.graphsafe_set_state(state)


def abandon_pool(device: torch.device, pool: Any) -> None:
    """Tells the allocator that a recording is over, which a failed `capture_end` may not have done."""
    with contextlib.suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(device.index, pool)
        torch._C._cuda_releasePool(device.index, pool)


def is_observed() -> bool:
    """Whether a global hook or forward derivatives must see what modules compute."""
    modules = torch.nn.modules.module
    return bool(modules._global_forward_hooks or modules._global_forward_pre_hooks or tracks_tangents())


# The operators that an attention scope catches. It compares every call with them.
SDPA = torch._C._nn.scaled_dot_product_attention
SDPA_WITH_LSE = torch.ops.aten._scaled_dot_product_cudnn_attention


class Detour:
    """Sends some ATen operators to functions of ours, on the threads that ask. Others pay nothing.

    It takes the one dispatch key that comes before autocast and has no use in PyTorch.
    """

    def __init__(self, functions: Mapping[str, Callable[..., Any]]) -> None:
        name = "TESTING_ONLY_GenericMode"
        key = torch._C._dispatch_key_parse(name)
        self._libraries: Any = [torch.library.Library(space, "IMPL", name) for space in ("_", "aten")]  # type: ignore[no-untyped-call]
        self._libraries[0].fallback(torch.library.fallthrough_kernel)
        for operator, function in functions.items():
            self._libraries[1].impl(operator, function)
        # FlexAttention and its like have a dispatcher of their own.
        torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(key)
        for other in torch._ops._higher_order_ops.values():
            other.fallthrough(key)  # type: ignore[no-untyped-call]
        # These two make contexts that also end when they are freed, wherever Ctrl-C comes.
        self.taken = functools.partial(torch._C._IncludeDispatchKeyGuard, key)
        self.closed = functools.partial(torch._C._ExcludeDispatchKeyGuard, torch._C.DispatchKeySet(key))


def attention_kernels() -> dict[str, Callable[..., Any]]:
    """By their operators' names, the kernels that PyTorch's Python may call in place of its attention."""
    math = "_scaled_dot_product_attention_math"
    fused = (
        "_scaled_dot_product_flash_attention", "_scaled_dot_product_efficient_attention",
        "_flash_attention_forward", "_efficient_attention_forward", "_cudnn_attention_forward",
    )  # fmt: skip
    return {math: getattr(torch, math)} | {name: getattr(torch.ops.aten, name) for name in fused}


def names_no_overload(caller: FrameType) -> bool:
    """Whether this frame calls `torch.ops.aten.name`, as people write it. Compiled code adds `.default`."""
    return caller.f_code is torch._ops.OpOverloadPacket.__call__.__code__


def is_being_traced() -> bool:
    """Whether a compiler is running operators on this thread, to see what they give."""
    return torch._guards.TracingContext.try_get() is not None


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


without_modes = torch._C.DisableTorchFunction
"""Within it, no `__torch_function__` is called."""


def is_plain_product(input: torch.Tensor) -> bool:
    """Whether `F.linear` would take this input as it is, with no nesting, autocast or forward derivatives."""
    return not (input.is_nested or torch._C._is_any_autocast_enabled() or forward_ad._current_level >= 0)


def version_of(tensor: torch.Tensor) -> int | None:
    """How often a tensor was changed in place. None: it was made in inference mode, which does not count."""
    return None if tensor.is_inference() else tensor._version


def tracks_tangents() -> bool:
    """Whether forward derivatives are being computed."""
    return forward_ad._current_level >= 0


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


def dispatches_experts(module: nn.Module) -> bool:
    """Whether the module's forward is the one that transformers' `use_experts_implementation` gave it."""
    code = getattr(type(module).forward, "__code__", None)
    return code is not None and "_experts_implementation" in code.co_names


def activate_experts(module: Any, products: torch.Tensor) -> torch.Tensor:
    """What transformers' experts interface does between a module's two products."""
    has_gate = getattr(module, "has_gate", True)  # early versions know no others
    activated: torch.Tensor = (module._apply_gate if has_gate else module.act_fn)(products)
    return activated


def accelerate_hooks(module: nn.Module) -> list[Any]:
    """The hooks that accelerate has put on a module."""
    hook = vars(module).get("_hf_hook")
    return [] if hook is None else list(getattr(hook, "hooks", [hook]))


def offload_group(module: nn.Module) -> Any:
    """The `ModuleGroup` that diffusers' hook on a module moves, or None."""
    registry = vars(module).get("_diffusers_hook")
    return getattr(registry and registry.get_hook("group_offloading"), "group", None)


def casts_layerwise(module: nn.Module) -> bool:
    """Whether a hook of diffusers keeps the module's weights in another type than it computes in."""
    return "layerwise_casting" in getattr(vars(module).get("_diffusers_hook"), "hooks", ())


def config_from_json(config_class: Any, config: dict[str, Any]) -> Any:
    """A transformers configuration from what its JSON file holds."""
    return config_class.from_dict(config_class._decode_special_floats(config))


def model_from_config(model_class: Any, config: Any) -> Any:
    """A transformers model, built in its configuration's float type."""
    return model_class._from_config(config)


def compute_buffers_again(model: Any) -> None:
    """Has a transformers model fill the buffers that no checkpoint holds, as it does when it loads."""
    for module in model.modules():
        if module._non_persistent_buffers_set:
            vars(module).pop("_is_hf_initialized", None)
    model.initialize_weights()


def is_loaded(tensor: torch.Tensor) -> bool:
    """Whether transformers has read this tensor, and so will draw no values for it."""
    return bool(getattr(tensor, "_is_hf_initialized", False))


def mark_loaded(tensor: Any) -> None:
    """Makes `is_loaded` hold."""
    tensor._is_hf_initialized = True


def ignored_keys(model: Any) -> tuple[str, ...]:
    """Patterns for the stored tensors that a transformers or diffusers model has no use for."""
    return tuple(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ())


def ignore_keys(model: Any, pattern: str) -> None:
    """Adds to `ignored_keys`. They are a list in early versions of transformers, and later a set."""
    kind = set if isinstance(model._keys_to_ignore_on_load_unexpected, set) else list
    model._keys_to_ignore_on_load_unexpected = kind([*ignored_keys(model), pattern])


def kept_in_f32(model: Any, *, strictly: bool) -> tuple[str, ...]:
    """The modules that a library's loader leaves in f32: in any 16-bit model, or at least in fp16."""
    return tuple(getattr(model, "_keep_in_fp32_modules" + ("_strict" if strictly else ""), None) or ())


def asked_for_eager(model: Any) -> bool:
    """Whether a transformers model computes attention by hand although it could call SDPA."""
    return bool(model._supports_sdpa and model.config._attn_implementation == "eager")


def saves_only_adapters(model: Any) -> bool:
    """Whether this is a transformers model whose `save_pretrained` writes its adapters and nothing else."""
    return hasattr(model, "base_model_prefix") and model._hf_peft_config_loaded


def has_own_code(model: Any) -> bool:
    """Whether a transformers model's class came with its checkpoint."""
    return model._auto_class is not None


SAVE_EVERY_TENSOR = {"_keys_to_ignore_on_save": None}
"""The attributes with which a transformers model leaves nothing out of its files."""


def with_config_entries(model: Any, **entries: object) -> dict[str, Any]:
    """The attributes with which a diffusers model's configuration has these entries too."""
    return {"_internal_dict": type(model.config)({**model.config, **entries})}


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


def constant_under_dynamo(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, which would import Dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function
