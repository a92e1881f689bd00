"""Takes the quantization out of linear calls, to share it and to fuse it with what comes before."""

import operator
from typing import Any

import torch
from torch.fx import Node

from narrowbit.graph.passes import nodes, norms
from narrowbit.graph.passes.nodes import LeftAloneError, emit, kind, same_sizes, source, value


def _quantization(call: Node) -> tuple[Any, ...] | None:
    """What a call quantizes on the fly: the input, the format, its group size and the back end."""
    given = nodes.operands(call) if kind(call) == "narrowbit::linear" else None
    # Vulkan would bring the codes back to the host.
    if (
        not given
        or not given["input_format"]
        or given["input_scales"] is not None
        or given["backend"] == "vulkan"
    ):
        return None
    format, _, group_size = given["input_format"].partition(":")  # as in "int8_group:32"
    backend = given["backend"] if given["backend"] in ("cpu", "cuda") else None
    return given["input"], format, int(group_size or given["input_group_size"]), backend


def _feed(calls: list[Node], quantized: Node) -> None:
    """Gives the calls the codes and scales that `quantized` makes."""
    data, scales = (emit(calls[0], operator.getitem, quantized, index) for index in (0, 1))
    _, format, group_size = quantized.args[:3]
    codes = {"input": data, "input_scales": scales, "input_format": format, "input_group_size": group_size}
    for call in calls:
        call.args, call.kwargs = tuple((nodes.operands(call) | codes).values()), {}


def share_quantization(call: Node) -> str | None:
    """Quantizes once the input that several calls share, as Q, K and V do."""
    if (wanted := _quantization(call)) is None:
        return None
    input, format, group_size, backend = wanted
    sharing = sorted(user for user in input.users if user >= call and _quantization(user) == wanted)
    if len(sharing) < 2:
        return None
    if value(input).requires_grad:
        raise LeftAloneError("its input needs gradients: use torch.no_grad()")
    nodes.require_no_write(sharing, sharing[-1])
    operands = input, format, group_size, None, None, None, backend
    _feed(sharing, emit(call, torch.ops.narrowbit.quantize.default, *operands))
    return f"shares its input's quantization among {len(sharing)} calls"


def _activated(last: Node) -> tuple[Node, str, Node | None, list[Node]] | None:
    """The input, the activation, the multiplier and the steps of `activation(input) * multiplier`."""
    fake = value(last)
    steps: list[Node] = []
    node = nodes.before_casts(last, fake.dtype, steps)
    for activated, multiplier in [(node, None), *nodes.factors(node, "mul")]:
        if (name := nodes.activation(activated)) is None:
            continue
        input, joined = source(activated), [*steps, *{node, activated}]
        operands = [value(each) for each in (input, multiplier) if each is not None]
        if not any(map(nodes.may_write, joined)) and all(
            nodes.is_fake(each) and each.dtype == fake.dtype and same_sizes(each.shape, fake.shape)
            for each in operands
        ):
            return input, name, multiplier, joined
    return None


def fuse_prologue(call: Node) -> str | None:
    """Joins a quantization with the norm, modulation or activation that makes its input."""
    if kind(call) == "narrowbit::quantize":
        input, format, group_size, *choices, backend = nodes.operands(call).values()
        if any(choice is not None for choice in choices) or backend == "vulkan":
            return None
    elif wanted := _quantization(call):
        input, format, group_size, backend = wanted
    else:
        return None

    prologue: tuple[Any, ...]
    if norm := norms.find(input, value(input).dtype):
        first, joined, read, what = norm.input, norm.joined, norm.read, f"a {norm.kind} norm"
        prologue = None, None, norm.kind, norm.epsilon, norm.weight, norm.bias, norm.scale, norm.shift
    elif activated := _activated(input):
        (first, what, multiplier, joined), read = activated, []
        prologue = what, multiplier, None, None, None, None, None, None
    else:
        return None
    if value(input).requires_grad:
        raise LeftAloneError("its input needs gradients: use torch.no_grad()")
    if not nodes.is_fake(value(first)) or call.args.count(input) > 1:
        return None
    nodes.require_private(joined, call)
    nodes.require_no_write([*joined, *read], call)

    fused = emit(call, torch.ops.narrowbit.transform.default, first, format, group_size, *prologue, backend)
    if kind(call) == "narrowbit::quantize":
        call.replace_all_uses_with(fused)
        joined.append(call)
    else:
        _feed([call], fused)
    nodes.discard([*joined, *read])
    return f"took {what} into the quantization of its input"
