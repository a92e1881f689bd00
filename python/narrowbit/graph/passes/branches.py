"""Makes cheap the low-rank branches beside a `narrowbit::linear`, such as a LoRA's."""

import operator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from narrowbit.graph.passes import nodes, quantization
from narrowbit.graph.passes.nodes import LeftAloneError, argument, emit, kind, source, value
from narrowbit.ops.formats import DEFAULT_GROUP_SIZE, parse
from narrowbit.ops.storage import PLAIN

aten = torch.ops.aten
_ROW_FORMATS = ("int8_row", "fp8_row")
_ALIGNED_RANK = 8


@dataclass
class _Branch:
    """`input @ down.T @ up.T * scale`."""

    input: Node
    down: Node
    up: Node
    scale: Any
    steps: list[Node]
    read: list[Node]  # casts of the input, which other branches may share


def _matrix(product: Any) -> Node | None:
    """The matrix of a `linear` that has no bias."""
    matrix = argument(product, 1, "weight") if kind(product) == "linear" else None
    plain = nodes.is_fake(value(matrix)) and value(matrix).ndim == 2 and argument(product, 2, "bias") is None
    return matrix if plain else None


def _branch(term: Any, dtype: torch.dtype) -> _Branch | None:
    steps: list[Node] = []
    node, scale = nodes.before_casts(term, dtype, steps), 1
    for product, number in nodes.factors(node, "mul"):
        if isinstance(value(number), int | float | torch.SymFloat):
            steps.append(node)
            node, scale = product, number
    if not (up := _matrix(node)) or not (down := _matrix(low := source(node))):
        return None
    if len(value(down)) >= min(value(up).shape[0], value(down).shape[1]):
        return None
    input = nodes.before_casts(source(low), dtype, read := list[Node]())
    return _Branch(input, down, up, scale, [*steps, node, low], read)


def _terms(total: Any, dtype: torch.dtype, steps: list[Node]) -> tuple[Node, list[_Branch]] | None:
    """The call, and the branches on its input, that a sum adds up."""
    total = nodes.before_casts(total, dtype, steps)
    if kind(total) == nodes.LINEAR:
        return total, []
    for earlier, term in nodes.factors(total, "add"):
        if (branch := _branch(term, dtype)) and (found := _terms(earlier, dtype, taken := list[Node]())):
            call, branches = found
            if branch.input is nodes.before_casts(source(call), dtype, branch.read):
                steps += [*taken, *branch.steps, total]
                return call, [*branches, branch]
    return None


def _joined(before: Node, parts: list[Node], axis: int) -> Node:
    return parts[0] if len(parts) == 1 else emit(before, aten.cat.default, parts, axis)


def join_branches(last: Node) -> str | None:
    """Makes one branch, in a call's type and with no scale, of all that are added to the call."""
    if not nodes.may_end_a_sum(last):
        return None
    dtype, steps = value(last).dtype, list[Node]()
    call, branches = _terms(last, dtype, steps) or (last, [])
    if not branches or any(_terms(user, dtype, []) for user in nodes.readers(last) if kind(user) == "add"):
        return None
    matrices = [matrix for branch in branches for matrix in (branch.down, branch.up)]
    if value(call).dtype != dtype or value(source(call)).dtype != dtype or value(last).requires_grad:
        return None
    if not nodes.same_sizes(value(last).shape, value(call).shape) or any(map(nodes.may_write, steps)):
        return None
    if any(len(value(branch.up)) != value(call).shape[-1] for branch in branches):
        return None
    if dtype == torch.float16 and any(value(matrix).dtype != dtype for matrix in matrices):
        raise LeftAloneError("its branch is in a type of wider range")
    nodes.require_private([step for step in steps if step is not last], last)
    nodes.require_no_write([call, *steps, *(step for branch in branches for step in branch.read)], last)

    ups = [each.up if each.scale == 1 else emit(last, operator.mul, each.up, each.scale) for each in branches]
    down = _joined(last, [nodes.cast(last, each.down, dtype) for each in branches], 0)
    up = _joined(last, [nodes.cast(last, each, dtype) for each in ups], 1)
    branch = emit(last, F.linear, emit(last, F.linear, source(call), down), up)
    nodes.replace(last, emit(last, aten.add.Tensor, call, branch))
    nodes.discard(steps)
    return f"adds {len(branches)} low-rank branch{'es' * (len(branches) > 1)} in one product"


def _is_down(node: Node) -> bool:
    """Whether a node starts the branch that a call has as its residual."""
    up, *others = nodes.readers(node) or [node]
    if others or not _matrix(node) or not _branch(up, value(node).dtype):
        return False
    calls = [nodes.operands(user) for user in up.users if kind(user) == nodes.LINEAR]
    return any(call["residual"] is up and call["input"] is source(node) for call in calls)


def share_codes(call: Node) -> str | None:
    """Starts all branches on a call's input in one product of its codes, so that nothing needs its floats."""
    given = nodes.operands(call) if kind(call) == nodes.LINEAR else None
    if (
        not given
        or not given["input_format"]
        or given["input_scales"]
        or given["backend"] not in (None, "cpu", "cuda")
    ):
        return None
    input, format = given["input"], given["format"]
    downs = sorted(user for user in input.users if _is_down(user))
    if not downs or parse(format).name not in _ROW_FORMATS or not quantization.has_prologue(input):
        return None
    if parse(given["input_format"]).name != parse(format).name or value(downs[0]).requires_grad:
        return None
    matrices = [argument(down, 1, "weight") for down in downs]
    first, ranks = downs[0], [len(value(matrix)) for matrix in matrices]
    if any(rank % _ALIGNED_RANK for rank in ranks) or any(
        value(down).dtype != value(input).dtype for down in downs
    ):
        return None
    nodes.require_no_write(downs, downs[-1])
    matrix = _joined(first, [nodes.hoisted(each, first) for each in matrices], 0)
    quantized = emit(
        first,
        torch.ops.narrowbit.quantize.default,
        matrix,
        format,
        DEFAULT_GROUP_SIZE,
        None,
        None,
        None,
        given["backend"],
    )
    data, scales = (emit(first, operator.getitem, quantized, index) for index in (0, 1))
    bare = dict.fromkeys(
        (
            "bias",
            "residual",
            "up_data",
            "up_scales",
            "up_bias",
            "epilogue",
            "offsets",
            "tensor_scale",
            "up_offsets",
            "up_tensor_scale",
            "branch_down",
            "branch_low",
            "branch_up",
        )
    )
    weight = {"data": data, "scales": scales, "layout": PLAIN, "rows": sum(ranks)}
    low = emit(first, call.target, *(given | bare | weight).values())  # type: ignore[arg-type]
    for place, down in enumerate(downs):
        down.replace_all_uses_with(
            emit(down, aten.slice.Tensor, low, -1, sum(ranks[:place]), sum(ranks[: place + 1]))
        )
    nodes.erase(downs)
    return f"shares its input's codes with {len(downs)} low-rank branch{'es' * (len(downs) > 1)}"
