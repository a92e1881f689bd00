"""Spells the RoPE that attention cannot take in a way that Inductor makes one pass of."""

from typing import Any

import torch
from torch.fx import Node

from narrowbit.graph.passes import nodes, rope, views
from narrowbit.graph.passes.nodes import Emitter, kind, source, value

aten = torch.ops.aten


def make_real(node: Node) -> str | None:
    """Spells a product of pairs and a complex table in real numbers, the only ones that Inductor fuses."""
    product: Any = source(node) if kind(node) == "view_as_real" else None
    for pairs, table in nodes.factors(product, "mul"):
        if kind(pairs) != "view_as_complex" or not nodes.is_fake(fake := value(table)) or fake.is_conj():
            continue
        if fake.dtype != value(pairs).dtype or nodes.may_write(product) or value(node).requires_grad:
            continue
        nodes.require_private([product], node)
        nodes.require_no_write([product], node)
        emit = Emitter(node)
        real, angles = source(pairs), emit(aten.view_as_real.default, table)
        a, b, cos, sin = (emit(aten.select.int, each, -1, part) for each in (real, angles) for part in (0, 1))
        first = emit(aten.sub.Tensor, emit(aten.mul.Tensor, a, cos), emit(aten.mul.Tensor, b, sin))
        second = emit(aten.add.Tensor, emit(aten.mul.Tensor, a, sin), emit(aten.mul.Tensor, b, cos))
        nodes.replace(node, views.like(node, emit(aten.stack.default, [first, second], -1)))
        nodes.discard([node, product, pairs])
        return "is computed in real numbers"
    return None


def drop_writes(last: Node) -> str | None:
    """Replaces RoPE that adds into slices of its result, which Inductor would store between the steps."""
    if (
        kind(last) not in nodes.RESHAPES
        or len(users := nodes.readers(last)) != 1
        or not nodes.is_tensor(last)
    ):
        return None
    fake, slices = value(last), nodes.readers(source(last))
    written = any(nodes.may_write(user) for each in slices for user in each.users if each is not last)
    if not written or fake.ndim != 4 or fake.dtype != torch.float32 or fake.requires_grad:
        return None
    axes = sorted(range(3), key=lambda axis: -nodes.example_size(fake.stride(axis)))
    if (found := rope.find(last, users[0], axes, None)) is None or max(found.steps) is not last:
        return None
    nodes.require_private(found.steps[:-1], last)
    nodes.require_no_write(found.steps, last)
    if (result := found.formula(Emitter(last))) is None:
        return None
    result = views.permuted(last, nodes.cast(last, result, fake.dtype), [*map(axes.index, range(3)), 3])
    nodes.replace(last, views.like(last, result))
    nodes.discard(found.steps)
    return "is computed with no write in place"
