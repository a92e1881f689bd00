"""Gives GELU and SiLU their names where a model writes out their formulas."""

import operator
from collections.abc import Callable

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from narrowbit import private
from narrowbit.graph.passes import nodes
from narrowbit.graph.passes.nodes import emit, kind, source, value

aten = torch.ops.aten
_CURVES = ("tanh", "erf", "sigmoid")
# All are smooth, so two formulas of them that agree at many points agree everywhere.
_SMOOTH = {*_CURVES, "add", "sub", "mul", "div", "truediv", "pow", "square", "neg"}
_NAMED: dict[str, tuple[Callable[..., Tensor], dict[str, str]]] = {
    "gelu": (aten.gelu.default, {}),
    "gelu_tanh": (aten.gelu.default, {"approximate": "tanh"}),
    "silu": (aten.silu.default, {}),
    "relu": (aten.relu.default, {}),
}
# Each is activation(x * stretch) / stretch. The last is known as the quick GELU.
_FORMULAS = [("gelu", 1), ("gelu_tanh", 1), ("silu", 1), ("silu", 1.702)]
_TOLERANCE = 1e-6  # the two GELUs differ by 5e-4


def _emit(before: Node, name: str, input: Node) -> Node:
    return emit(before, _NAMED[name][0], input, **_NAMED[name][1])


def _is_step(node: Node) -> bool:
    plain = kind(node) in _SMOOTH and not node.kwargs and not nodes.may_write(node)
    return plain and all(
        nodes.is_fake(value(each)) and value(each).dtype == value(node).dtype for each in node.all_input_nodes
    )


def _formula(last: Node) -> tuple[Node, list[Node]] | None:
    """The nearest tensor of which `last` is a function alone, and the steps from it in order."""
    steps, pending = list[Node](), {last}
    while not steps or len(pending) > 1:
        pending.remove(node := max(pending))
        if not _is_step(node):
            return None
        steps.insert(0, node)
        pending.update(node.all_input_nodes)
    return pending.pop(), steps


def _values(input: Node, steps: list[Node], points: Tensor) -> Tensor:
    results = {input: points}
    for step in steps:
        results[step] = nodes.call(step, *map_arg((step.args, step.kwargs), results.__getitem__))
    return results[steps[-1]]


def narrow_activation(last: Node) -> str | None:
    """Drops the casts around an activation in f32: PyTorch computes one of a narrower type in f32 too."""
    if kind(last) not in nodes.CASTS or not (name := nodes.activation(wide := source(last))):
        return None
    steps = [wide]
    input = nodes.as_stored(source(wide), value(last).dtype, steps)
    if not input or value(wide).dtype != torch.float32 or len(steps) == 1 or nodes.may_write(wide):
        return None
    if value(last).device != value(input).device or not nodes.is_private(steps, last):
        return None
    nodes.require_no_write(steps, last)
    nodes.replace(last, _emit(last, name, input))
    nodes.discard([*steps, last])
    return f"is {name}"


def name_activation(last: Node) -> str | None:
    """Replaces a product that ends a formula with a curve in it, if the formula equals an activation."""
    if kind(last) != "mul" or not nodes.is_tensor(last) or not value(last).is_floating_point():
        return None
    found = _formula(last)
    if found is None or not any(kind(step) in _CURVES for step in found[1]):
        return None
    input, steps = found
    with private.unset_fake_temporarily():
        points = torch.linspace(-12, 12, 480, dtype=torch.float64, device="cpu").sinh()
        got = _values(input, steps, points)
        equal = [
            (name, stretch)
            for name, stretch in _FORMULAS
            if torch.allclose(
                got, _NAMED[name][0](points * stretch, **_NAMED[name][1]) / stretch, _TOLERANCE, _TOLERANCE
            )
        ]
    if not equal:
        return None
    nodes.require_private(steps[:-1], last)
    nodes.require_no_write(steps, last)
    name, stretch = equal[0]
    if stretch == 1:
        named = _emit(last, name, input)
    else:  # the layers on either side can take in the factors
        named = emit(
            last, operator.mul, _emit(last, name, emit(last, operator.mul, input, stretch)), 1 / stretch
        )
    nodes.replace(last, named)
    nodes.discard(steps)
    return f"is {name}"
