"""Moves a norm into the products of few tokens that read it, where a launch costs more than its work."""

import math
from typing import Any

from torch.fx import Node

from narrowbit.graph.passes import nodes, norms
from narrowbit.graph.passes.nodes import kind, same_sizes, value

_PRODUCTS = (nodes.LINEAR, "narrowbit::linear_stacked")
MOST_TOKENS = 64


def _takes_norm(call: Node, input: Node) -> bool:
    given = nodes.operands(call) if kind(call) in _PRODUCTS else None
    if not given or given["input"] is not input or call.args.count(input) > 1:
        return False
    unwanted = ("input_format", "norm", "branch_up")
    return all(given[name] is None for name in unwanted) and given["backend"] in (None, "cpu", "cuda")


def _terms(norm: norms.Norm, read: list[Node]) -> dict[str, Any] | None:
    """The call's operands for a norm whose terms have one number for each column."""
    fake = value(norm.input)
    terms = {"norm_weight": norm.weight, "norm_bias": norm.bias, "norm_scale": norm.scale}
    if norm.factor or norm.shift or not isinstance(norm.epsilon, float):
        return None
    for name, term in terms.items():
        if term is not None:
            if not same_sizes(value(term).shape, fake.shape[-1:]):
                return None
            terms[name] = nodes.as_stored(term, fake.dtype, read) or term
    return {"input": norm.input, "norm": norm.kind, "epsilon": norm.epsilon, **terms}


def fuse_norm(call: Node) -> str | None:
    """Applies to products whose input stays in floats. `quantization.fuse_prologue` serves the others."""
    input = nodes.operands(call)["input"] if kind(call) in _PRODUCTS else None
    if input is None or value(input).requires_grad:
        return None
    if math.prod(map(nodes.example_size, value(input).shape[:-1])) > MOST_TOKENS:
        return None
    calls = [user for user in nodes.readers(input) if kind(user) not in ("size", "sym_size")]
    if not all(_takes_norm(each, input) for each in calls):
        return None
    if (norm := norms.find(input, value(input).dtype)) is None or not nodes.is_fake(value(norm.input)):
        return None
    read = list(norm.read)
    inner = [step for step in norm.joined if step is not input]
    if (operands := _terms(norm, read)) is None or not nodes.is_private(inner, input):
        return None
    nodes.require_no_write([*norm.joined, *read], max(calls))
    for each in calls:
        each.args, each.kwargs = tuple((nodes.operands(each) | operands).values()), {}
    nodes.discard([*norm.joined, *read])
    return f"took in a {norm.kind} norm"
