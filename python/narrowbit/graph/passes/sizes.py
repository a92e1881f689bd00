"""Computes symbolic sizes from the graph's inputs, so that no tensor is needed for its size alone."""

import functools
import operator
from typing import Any

import sympy
import torch
from torch.fx import Node
from torch.fx.node import map_arg

from narrowbit.graph.passes import nodes
from narrowbit.graph.passes.formulas import symbolic
from narrowbit.graph.passes.nodes import emit, kind, source, value

_READS = ("size", "sym_size")


def _origins(node: Node) -> dict[sympy.Expr, tuple[Node, int | None]]:
    """The input that is each size, or that has it along an axis."""
    found: dict[sympy.Expr, tuple[Node, int | None]] = {}
    for input in node.graph.find_nodes(op="placeholder"):
        if input > node:
            break
        if isinstance(fake := value(input), torch.SymInt):
            found[symbolic(fake)] = input, None
        elif nodes.is_fake(fake):
            for axis, size in enumerate(fake.shape):
                found.setdefault(symbolic(size), (input, axis))
    return found


def _built(node: Node, size: sympy.Expr, origins: dict[sympy.Expr, tuple[Node, int | None]]) -> Any:
    """A number or a node that gives a size. None unless it is made of sums and products of the inputs'."""
    if size.is_Integer:
        return int(size)
    if size in origins:
        input, axis = origins[size]
        return input if axis is None else emit(node, torch.ops.aten.sym_size.int, input, axis)
    if not (size.is_Add or size.is_Mul):
        return None
    terms = [_built(node, term, origins) for term in size.args]
    join = functools.partial(emit, node, operator.add if size.is_Add else operator.mul)
    return None if None in terms else functools.reduce(join, terms)


def size_of(before: Node, tensor: Node, axis: int) -> Any:
    """A number, or a new node, that gives a tensor's size along an axis."""
    size = _built(before, symbolic(value(tensor).shape[axis]), _origins(before))
    return emit(before, torch.ops.aten.sym_size.int, tensor, axis) if size is None else size


def detach_size(node: Node) -> None:
    """Replaces a look at the size of a tensor that the graph computes."""
    read = source(node) if kind(node) == "getitem" else node
    if kind(read) not in _READS or source(read).op == "placeholder":
        return
    if isinstance(size := value(node), int | torch.SymInt):
        if (new := _built(node, symbolic(size), _origins(node))) is None:
            return
        for user in list(node.users):
            user.args, user.kwargs = map_arg(
                (user.args, user.kwargs), lambda each: new if each is node else each
            )
    for each in dict.fromkeys((node, read)):
        if not each.users:
            node.graph.erase_node(each)
