"""The `torch.compile` back end, and the same rewrites for a `torch.export` program."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule

import narrowbit
from narrowbit.compile import attention, linear, nodes, operands, quantization, rotation, weights
from narrowbit.compile.nodes import LeftAloneError

__all__ = ["Note", "backend", "lower", "report"]

# Each looks at one node, and says what it did, if anything.
_PASSES = (
    nodes.name_the_type,
    attention.fuse_attention,
    operands.drop_mask,
    operands.narrow_mask,
    operands.group_heads,
    rotation.fuse_rotation,
    weights.fuse_dequantization,
    linear.fuse_bias,
    linear.fuse_gate,
    linear.fuse_activation,
    linear.fuse_residual,
    quantization.share_quantization,
    quantization.fuse_prologue,
    operands.lay_out_rows,
    linear.fuse_concatenation,
)


@dataclass(frozen=True)
class Note:
    """What became of one node of a graph."""

    node: str
    rewritten: bool
    text: str
    """What was done, or why nothing was."""

    def __str__(self) -> str:
        return f"{self.node} {self.text}" if self.rewritten else f"{self.node} was left alone: {self.text}"


_notes: ContextVar[list[Note] | None] = ContextVar("notes", default=None)


@contextlib.contextmanager
def report() -> Iterator[list[Note]]:
    """Gives a list that receives the notes on every graph that is compiled or lowered in the block."""
    notes: list[Note] = []
    token = _notes.set(notes)
    try:
        yield notes
    finally:
        _notes.reset(token)


def _rewrite(module: GraphModule) -> None:
    notes = _notes.get()
    for graph in [each for each in module.modules() if isinstance(each, GraphModule)]:
        for rewrite in _PASSES:
            for node in graph.graph.nodes:
                try:
                    rewritten, text = True, rewrite(node)
                except LeftAloneError as reason:
                    rewritten, text = False, str(reason)
                if text and notes is not None:
                    notes.append(Note(node.name, rewritten, text))
        graph.recompile()


def lower(program: ExportedProgram | GraphModule) -> GraphModule:
    """Rewrites a graph that has not been decomposed, and returns it as a module.

    Args:
        program: An exported program, which is not changed, or a graph with fake values, which is.
    """
    if not isinstance(program, ExportedProgram | GraphModule):
        raise TypeError(f"program must be an ExportedProgram or a GraphModule, not {type(program).__name__}")
    module = program.module() if isinstance(program, ExportedProgram) else program
    _rewrite(module)
    return module


def backend(
    module: GraphModule,
    example_inputs: Sequence[Any],
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """`torch.compile(model, backend="narrowbit")`: our rewrites, then Inductor with `mode` or `options`."""
    needs_gradients = any(getattr(nodes.value(node), "grad_fn", None) for node in module.graph.nodes)
    inductor = torch._TorchCompileInductorWrapper(mode, options, None)  # type: ignore[no-untyped-call]
    # Inductor's cache does not notice that a custom operator has changed.
    tag = f"{torch.compiler.config.cache_key_tag}narrowbit-{narrowbit.__version__}"
    with torch.compiler.config.patch(cache_key_tag=tag):  # type: ignore[attr-defined]
        compiled: Callable[..., Any] = inductor(lower(module), example_inputs)
    if needs_gradients:
        return compiled

    # Our operators refuse a backward pass in Python, which would take a third of their host time.
    def run(*inputs: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return compiled(*inputs)

    return run
