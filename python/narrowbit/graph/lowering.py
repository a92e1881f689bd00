"""Runs the passes over a graph, and keeps their notes."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial

from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from narrowbit.graph.passes import (
    activations,
    appending,
    attention,
    branches,
    few_tokens,
    joins,
    linear,
    nodes,
    operands,
    padding,
    quantization,
    respelling,
    rotation,
    scales,
    sizes,
    splits,
    stacks,
    views,
    weights,
)
from narrowbit.graph.passes.nodes import LeftAloneError

INDUCTOR_OPTIONS = {"pattern_matcher": False}
"""What Inductor needs after `lower`. Its own patterns ignore axes, and so take a softmax over the queries, or
another order of heads, for attention."""

Pass = Callable[[Node], str | None]
"""Looks at one node, and says what it did, if anything."""


def _passes(sdpa: bool, written_out: bool, backend: str | None) -> list[Pass]:
    return [
        nodes.name_the_type,
        views.drop_cast,
        sizes.detach_size,
        activations.name_activation,
        activations.narrow_activation,
        views.rejoin,
        views.share_upload,
        *[partial(attention.fuse_sdpa, backend=backend)] * sdpa,
        *[partial(attention.fuse_written_out, backend=backend)] * written_out,
        operands.drop_mask,
        operands.narrow_mask,
        operands.drop_copies,
        operands.group_heads,
        operands.fold_factor,
        rotation.fuse_rotation,
        appending.fuse_rotation,
        respelling.make_real,
        respelling.drop_writes,
        weights.fuse_dequantization,
        branches.join_branches,
        branches.fuse_branch,
        linear.fuse_bias,
        splits.split_at_gate,
        scales.fuse_stretch,
        scales.fuse_input_factor,
        linear.fuse_gate,
        linear.fuse_activation,
        linear.fuse_residual,
        scales.fuse_gated_residual,
        padding.pad_to_vectors,
        quantization.share_quantization,
        quantization.fuse_prologue,
        branches.share_first_product,
        operands.lay_out_rows,
        joins.join_tokens,
        joins.fuse_concatenation,
        stacks.stack_calls,
        few_tokens.fuse_norm,
    ]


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


def _rewrite(module: GraphModule, passes: list[Pass]) -> None:
    notes = _notes.get()
    for graph in [each for each in module.modules() if isinstance(each, GraphModule)]:
        for rewrite in passes:
            for node in graph.graph.nodes:
                try:
                    rewritten, text = True, rewrite(node)
                except LeftAloneError as reason:
                    rewritten, text = False, str(reason)
                if text and notes is not None:
                    notes.append(Note(node.name, rewritten, text))
        graph.recompile()


def lower(
    program: ExportedProgram | GraphModule,
    *,
    sdpa: bool = True,
    written_out: bool = True,
    backend: str | None = None,
) -> GraphModule:
    """Rewrites a graph that has not been decomposed, and returns it as a module.

    Args:
        program: An exported program, which is not changed, or a graph with fake values, which is.
        sdpa: Whether calls of PyTorch's attention become ours.
        written_out: Whether attention that is written out as products and a softmax does.
        backend: The back end of the attention calls that those two make. Others keep their own.
    """
    if not isinstance(program, ExportedProgram | GraphModule):
        raise TypeError(f"program must be an ExportedProgram or a GraphModule, not {type(program).__name__}")
    module = program.module() if isinstance(program, ExportedProgram) else program
    _rewrite(module, _passes(sdpa, written_out, backend))
    return module
