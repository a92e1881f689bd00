"""Moves the RMSNorm and RoPE of a step's queries and keys into the attention that appends those keys."""

from torch.fx import Node

from narrowbit.graph.passes import nodes, rotation, views
from narrowbit.graph.passes.nodes import Emitter, kind

_ROTATION = ("weight", "epsilon", "cos", "sin", "pairing")


def fuse_rotation(call: Node) -> str | None:
    """Takes in those that the call has none of yet."""
    given = nodes.operands(call) if kind(call) == "narrowbit::attention_step" else None
    if not given or given["backend"] not in (None, "cpu", "cuda"):
        return None
    emit, steps, taken = Emitter(call), list[Node](), list[str]()
    for name in ("query", "key"):
        names = [f"{name}_{each}" for each in _ROTATION]
        if any(given[each] is not None for each in names):
            continue
        if found := rotation.take_rotation(emit, given[name], views.HEADS_LAST):
            heads, operands, joined = found
            given[name] = views.permuted(call, heads, [*views.HEADS_LAST, 3])
            given.update(zip(names, operands, strict=True))
            steps, taken = steps + joined, [*taken, name]
    if not taken:
        return None
    call.args, call.kwargs = tuple(given.values()), {}
    nodes.discard(steps)
    return f"took in the rotation of its {' and '.join(taken)}"
