"""One capture of a block: a graph, and the guards that say which calls it serves.

Dynamo traces the block, so whatever its Python read is guarded, and whatever it changed is changed again at
each call. Parameters are inputs of the graph: it serves every block of its kind, and holds no weight.
"""

import contextlib
import gc
import types
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule

from narrowbit import private
from narrowbit.generate.tape import taped
from narrowbit.graph.call import Call
from narrowbit.graph.methods import Methods
from narrowbit.graph.obstacles import is_ours
from narrowbit.graph.replay import Replayer, can_replay

MISS = object()
"""The result of a call that a variant does not serve. Nothing has run."""

MOST_NODES = 3000

# These hold only while a block is captured.
_DYNAMO = {
    # Guards that are off by default, and that a hook or `parameter.data = ...` needs.
    "skip_nnmodule_hook_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "use_recursive_dict_tags_for_guards": False,
    # It costs each call two marks for the profiler.
    "record_runtime_overhead": False,
    # The defaults, which the user may have changed for models of their own.
    "assume_static_by_default": True,
    "automatic_dynamic_shapes": True,
    "caching_precompile": False,
    "inline_inbuilt_nn_modules": True,
    "recompile_limit": 8,
    "replay_side_effects": True,
    "specialize_float": False,
    "suppress_errors": False,
}
_INDUCTOR = {
    # Timing kernels against each other is slow, takes memory, and lets two processes round differently.
    "deterministic": True,
    "triton.autotune_pointwise": False,
    # The guards have checked the inputs.
    "size_asserts": False,
    "alignment_asserts": False,
    # A seed gives the numbers that it gives uncaptured.
    "fallback_random": True,
    # These would keep one block's weights, overwrite outputs, and go through the dispatcher.
    "freezing": False,
    "triton.cudagraphs": False,
    "cpp_wrapper": False,
}


class Policy(NamedTuple):
    """What `optimize` was asked for."""

    anywhere: bool
    """Whether calls on the CPU are captured too."""
    written_out: bool
    """Whether attention that is written out by hand becomes ours."""
    backend: str | None


class CaptureError(Exception):
    """A block could not be traced or compiled. It has not run."""


def _limit_graph(context: Any) -> None:
    """Stops a trace that unrolls a loop over tokens or experts, which could take minutes."""
    graph = context.graph()

    def create_node(*args: Any, **kwargs: Any) -> Any:
        if len(graph.nodes) >= MOST_NODES:
            raise CaptureError(f"its graph has more than {MOST_NODES} nodes")
        return type(graph).create_node(graph, *args, **kwargs)

    graph.create_node = create_node


_while_tracing: Any  # each variant's globals have it


def _entry(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # Python runs this only where the guards fail.
    if not torch.compiler.is_dynamo_compiling():
        return MISS
    _while_tracing(_limit_graph)  # noqa: F821
    return forward(*args, **kwargs)


class Variant:
    """Has a function of its own, on which Dynamo keeps the graph and its guards."""

    def __init__(self, family: str, policy: Policy) -> None:
        """A size or number that differs from those of earlier variants of `family` becomes a variable."""
        code = _entry.__code__.replace(co_name=family)
        # Dynamo keeps the graph among the function's globals.
        self._entry = types.FunctionType(code, {**globals(), "_while_tracing": private.while_tracing()})
        self._policy = policy
        self._writes_inputs = False
        self._traced: list[types.CodeType] = []
        self._methods = Methods((), ())

    @property
    def is_captured(self) -> bool:
        """False before `capture`, and after `torch.compiler.reset`."""
        return private.has_compiled_code(self._entry)

    def run(self, call: Call) -> Any:
        """The call's result through the graph, or MISS."""
        if self._methods.have_changed():
            return MISS
        return self._finish(call, private.run_without_compiling(self._entry, *call.operands()))

    def capture(self, call: Call) -> Any:
        """Captures the call, and runs it."""
        if call.loan is not None:
            _, args, kwargs = call.operands()
            call.loan.expect_other_lengths((*args, *kwargs.values()))
        try:
            with _without_advice(), _without_collecting(), private.compiler_settings(_DYNAMO, _INDUCTOR):
                options: Any = {"guard_filter_fn": partial(self._choose_guards, type(call.block))}
                compiled = torch.compile(self._entry, backend=self._compile, fullgraph=True, options=options)
                result = compiled(*call.operands())
        except Exception as error:
            if self.is_captured:
                raise
            raise CaptureError(summary(error)) from error
        if result is MISS:
            raise CaptureError("torch.compile is turned off")
        return self._finish(call, result)

    def _finish(self, call: Call, result: Any) -> Any:
        return MISS if result is MISS else call.finish(result, self._writes_inputs)

    def _choose_guards(self, block: type, guards: Sequence[Any]) -> list[bool]:
        """Each object that the trace has read has a guard."""
        classes = [guard.value if isinstance(guard.value, type) else type(guard.value) for guard in guards]
        self._methods = Methods([block, *classes], self._traced)
        return [*map(_is_needed, guards)]

    def _compile(self, module: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        # These take a while to import.
        from narrowbit.graph import backend, lowering
        from narrowbit.graph.passes.nodes import writes_inputs

        vars(module.graph).pop("create_node", None)
        self._traced, self._writes_inputs = private.traced_code(), writes_inputs(module.graph)
        # A call of PyTorch's attention that is still in the graph was left on purpose.
        policy = self._policy
        lowered = lowering.lower(module, sdpa=False, written_out=policy.written_out, backend=policy.backend)
        replayable = not self._writes_inputs and can_replay(lowered)
        run = backend.generate(lowered, example_inputs)
        return Replayer(run, example_inputs) if replayable else taped(run)


@contextlib.contextmanager
def _without_advice() -> Iterator[None]:
    """Warnings on torch.compile and on its settings mean nothing to a user who did not call it."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"torch\.|narrowbit\.private")
        yield


@contextlib.contextmanager
def _without_collecting() -> Iterator[None]:
    """Python's garbage collector would take a quarter of a capture's time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _is_needed(guard: Any) -> bool:
    """Whether to keep one of Dynamo's guards. A block has about a thousand, and each call checks them all."""
    if guard.guard_type == "EMPTY_NN_MODULE_HOOKS_DICT":
        return not str(guard.name).endswith(private.OTHER_HOOK_TABLES)
    # This one would tie a graph to one module's replaced forward. Its parts have guards too.
    return not (guard.guard_type == "CLOSURE_MATCH" and type(guard.value) is partial and is_ours(guard.value))


def summary(error: BaseException) -> str:
    """One line, with the place in the model's code if Dynamo knows it."""
    error = getattr(error, "inner_exception", error)
    first, *_ = str(error).strip().splitlines() or [""]
    frames = getattr(error, "real_stack", None)
    place = f" ({frames[-1].filename}:{frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {first}{place}"
