"""Finds a norm over the last axis, with what scales and shifts its result, from its end."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from narrowbit.graph.passes import nodes
from narrowbit.graph.passes.nodes import argument, before_casts, factors, kind, same_sizes, source, value
from narrowbit.ops.storage import FLOATS

_MOST_STEPS = 4  # a weight, a bias, a scale and a shift
_DEFAULT_LAYER_EPSILON = 1e-5


@dataclass
class Norm:
    """`(norm(input) * weight + bias) * (1 + scale) + shift`. A `factor` stands for `1 + scale`."""

    input: Node
    kind: str
    epsilon: Any
    weight: Node | None = None
    bias: Node | None = None
    scale: Node | None = None
    factor: Node | None = None
    shift: Node | None = None
    joined: list[Node] = field(default_factory=list)
    """The steps, which nothing else should need."""
    read: list[Node] = field(default_factory=list)
    """Cheap steps on the way to its operands, which others may need."""


def _is_term(term: Any, input: Node) -> bool:
    fake = value(term)
    return nodes.is_fake(fake) and fake.dtype in FLOATS and fake.device == value(input).device


def _is_per_column(term: Any, input: Node) -> bool:
    return _is_term(term, input) and same_sizes(value(term).shape, value(input).shape[-1:])


def is_per_entry(term: Any, input: Node) -> bool:
    """Whether each of a term's rows meets an equal run of the input's."""
    rows = value(input).shape
    if not _is_term(term, input) or not 0 < value(term).ndim <= len(rows):
        return False
    shape = [1] * (len(rows) - value(term).ndim) + list(value(term).shape)
    return any(
        same_sizes(shape, [*rows[:axes], *[1] * (len(rows) - 1 - axes), rows[-1]])
        for axes in range(len(rows))
    )


def _built_in(node: Node, dtype: torch.dtype) -> Norm | None:
    layer = kind(node) == "layer_norm"
    shape, weight = argument(node, 1, "normalized_shape"), argument(node, 2, "weight")
    bias = argument(node, 3, "bias") if layer else None
    epsilon = argument(node, 4, "eps", _DEFAULT_LAYER_EPSILON) if layer else argument(node, 3, "eps")
    read: list[Node] = []
    input = nodes.as_stored(source(node), dtype, read)
    if input is None or epsilon is None or not isinstance(shape, list | tuple) or len(shape) != 1:
        return None
    if not all(term is None or _is_per_column(term, input) for term in (weight, bias)):
        return None
    return Norm(input, "layer" if layer else "rms", epsilon, weight, bias, joined=[node], read=read)


def _squared(node: Node) -> Node | None:
    if kind(node) == "square" or (kind(node) == "pow" and argument(node, 1, "exponent") == 2):
        return source(node)  # type: ignore[no-any-return]
    return next((first for first, second in factors(node, "mul") if first is second), None)


def _written_out(node: Node, input: Node, factor: Any, dtype: torch.dtype) -> Norm | None:
    """`input * rsqrt(mean(input ** 2) + epsilon)`."""
    joined = [node]
    if kind(root := before_casts(factor, dtype, joined)) != "rsqrt":
        return None
    for mean, epsilon in factors(total := source(root), "add"):
        if kind(mean) != "mean" or nodes.is_tensor(epsilon) or not argument(mean, 2, "keepdim"):
            continue
        axes, last = argument(mean, 1, "dim"), value(mean).ndim - 1
        squared = _squared(source(mean))
        if squared is None or axes not in (-1, [-1], (-1,), last, [last], (last,)):
            return None
        read: list[Node] = []
        stored = nodes.as_stored(input, dtype, read)
        if stored is not None and stored is nodes.as_stored(squared, dtype, read):
            return Norm(stored, "rms", epsilon, joined=[*joined, root, total, mean, source(mean)], read=read)
    return None


def _multiply(norm: Norm, term: Any) -> bool:
    if norm.scale or norm.factor or norm.shift:
        return False
    for one, scale in factors(term, "add"):
        if isinstance(one, int | float) and one == 1 and is_per_entry(scale, norm.input):
            norm.scale = scale
            norm.read.append(term)
            return True
    if not (norm.weight or norm.bias) and _is_per_column(term, norm.input):
        norm.weight = term
    elif is_per_entry(term, norm.input):
        norm.factor = term
    else:
        return False
    return True


def _add(norm: Norm, term: Any) -> bool:
    if not (norm.bias or norm.scale or norm.factor or norm.shift) and _is_per_column(term, norm.input):
        norm.bias = term
    elif not norm.shift and is_per_entry(term, norm.input):
        norm.shift = term
    else:
        return False
    return True


def find(last: Any, dtype: torch.dtype, steps: int = _MOST_STEPS) -> Norm | None:
    """The norm of a tensor of `dtype` that ends in `last`. Its steps may compute in f32."""
    casts: list[Node] = []
    node = before_casts(last, dtype, casts)
    norm = _ending_in(node, dtype, steps) if nodes.is_tensor(node) else None
    if norm is None or any(map(nodes.may_write, [*norm.joined, *norm.read])):
        return None
    norm.joined += casts
    return norm if all(value(step).dtype in (dtype, torch.float32) for step in norm.joined) else None


def _ending_in(node: Node, dtype: torch.dtype, steps: int) -> Norm | None:
    if kind(node) in ("layer_norm", "rms_norm"):
        return _built_in(node, dtype)
    for first, second in factors(node, "mul"):
        if norm := _written_out(node, first, second, dtype):
            return norm
    for name, take in (("mul", _multiply), ("add", _add)):
        for earlier, term in factors(node, name) if steps else ():
            if (norm := find(earlier, dtype, steps - 1)) and take(norm, term):
                norm.joined.append(node)
                return norm
    return None
