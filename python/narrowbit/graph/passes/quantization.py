"""Takes the quantization out of linear calls, to share it and to fuse it with what comes before."""

import operator
from typing import Any

import torch
from torch.fx import Node

from narrowbit.graph.passes import linear, nodes, norms, views
from narrowbit.graph.passes.nodes import LeftAloneError, emit, kind, same_sizes, source, value
from narrowbit.ops.formats import DEFAULT_GROUP_SIZE, input_spelling, parse

aten = torch.ops.aten


def _quantization(call: Node) -> tuple[Any, ...] | None:
    """What a call quantizes on the fly: the input, the format, its group size and the back end."""
    given = nodes.operands(call) if kind(call) == "narrowbit::linear" else None
    # Vulkan would bring the codes back to the host.
    if (
        not given
        or not given["input_format"]
        or given["input_scales"] is not None
        or given["backend"] == "vulkan"
        or linear.has_norm(given)
    ):
        return None
    wanted = parse(input_spelling(given["input_format"], given["format"]), given["input_group_size"])
    backend = given["backend"] if given["backend"] in ("cpu", "cuda") else None
    return given["input"], wanted._replace(group_size=DEFAULT_GROUP_SIZE).spelling, wanted.group_size, backend


def _feed(calls: list[Node], quantized: Node) -> None:
    """Gives the calls the codes and scales that `quantized` makes."""
    data, scales = (emit(calls[0], operator.getitem, quantized, index) for index in (0, 1))
    _, format, group_size = quantized.args[:3]
    codes = {"input": data, "input_scales": scales, "input_format": format, "input_group_size": group_size}
    for call in calls:
        nodes.change(call, **codes)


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


def _of_norm(call: Node, norm: norms.Norm) -> tuple[Any, ...]:
    """The operands of `narrowbit::transform` that stand for a norm."""
    scale = norm.scale
    if norm.factor:
        scale = emit(call, aten.sub.Tensor, nodes.cast(call, norm.factor, torch.float32), 1)
    return None, None, norm.kind, norm.epsilon, norm.weight, norm.bias, scale, norm.shift


def _is_made_per_token(term: Node | None, input: Node) -> bool:
    """Whether the graph computes a term as large as the input, which Inductor would never store."""
    if term is None or not same_sizes([value(term).numel()], [value(input).numel()]):
        return False
    if same_sizes([value(term).numel()], value(term).shape[-1:]):
        return False
    while kind(term) in nodes.RESHAPES | views.SPLITS | {"getitem", "slice", "select", "unbind"}:
        term = source(term)
    return kind(term) in ("add", "mul", "where", "tanh", *nodes.CASTS)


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

    if norm := norms.find(input, value(input).dtype):
        first, joined, read, what = norm.input, norm.joined, norm.read, f"a {norm.kind} norm"
        if any(_is_made_per_token(term, input) for term in (norm.scale, norm.factor, norm.shift)):
            raise LeftAloneError(
                "its modulation is computed for each token, which costs less beside the norm"
            )
    elif activated := _activated(input):
        (first, what, multiplier, joined), read = activated, []
    else:
        return None
    if value(input).requires_grad:
        raise LeftAloneError("its input needs gradients: use torch.no_grad()")
    if not nodes.is_fake(value(first)) or call.args.count(input) > 1:
        return None
    # A norm that is modulated in several ways is computed again for each, at no cost in memory traffic.
    last = nodes.before_casts(input, value(input).dtype, casts := list[Node]())
    nodes.require_private([last, *casts] if norm else joined, call)
    nodes.require_no_write([*joined, *read], call)

    prologue = _of_norm(call, norm) if norm else (what, multiplier, None, None, None, None, None, None)
    fused = emit(call, torch.ops.narrowbit.transform.default, first, format, group_size, *prologue, backend)
    if kind(call) == "narrowbit::quantize":
        call.replace_all_uses_with(fused)
        joined.append(call)
    else:
        _feed([call], fused)
    nodes.discard([*joined, *read])
    return f"took {what} into the quantization of its input"
