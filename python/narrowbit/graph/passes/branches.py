"""Makes cheap the low-rank branches beside a `narrowbit::linear`, such as a LoRA's."""

import operator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from narrowbit.graph.passes import linear, nodes
from narrowbit.graph.passes.nodes import LeftAloneError, argument, emit, kind, source, value
from narrowbit.ops.formats import DEFAULT_GROUP_SIZE, parse
from narrowbit.ops.storage import PLAIN

aten = torch.ops.aten
_ALIGNED_RANK = 8
_OF_THE_INPUT = (
    "input", "input_scales", "input_format", "input_group_size", "columns", "accumulate", "backend",
    "out_dtype",
)  # fmt: skip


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
    down = nodes.joined(last, [nodes.cast(last, each.down, dtype) for each in branches], 0)
    up = nodes.joined(last, [nodes.cast(last, each, dtype) for each in ups], 1)
    branch = emit(last, F.linear, emit(last, F.linear, source(call), down), up)
    nodes.replace(last, emit(last, aten.add.Tensor, call, branch))
    nodes.discard(steps)
    return f"adds {len(branches)} low-rank branch{'es' * (len(branches) > 1)} in one product"


def fuse_branch(call: Node) -> str | None:
    """Moves the branch that `join_branches` has left into its call, if the product can add it as it goes."""
    chain, term = linear.added(call) or ([], None)
    if not chain or not linear.is_bare(given := nodes.operands(call)) or linear.has_norm(given):
        return None
    if parse(given["input_format"] or "").name != "int8_row" or given["backend"] not in (None, "cpu", "cuda"):
        return None
    dtype = value(call).dtype
    branch = _branch(term, dtype)
    if not branch or branch.input is not nodes.before_casts(source(call), dtype, branch.read):
        return None
    if branch.scale != 1 or {value(each).dtype for each in (branch.down, branch.up, source(call))} != {dtype}:
        return None
    if not nodes.same_sizes(value(term).shape, value(call).shape) or nodes.may_write(chain[-1]):
        return None
    pairs = [(given["branch_down"], given["branch_up"])] * bool(given["branch_up"]) + [
        (branch.down, branch.up)
    ]
    rank = sum(value(up).shape[1] for _, up in pairs)
    if not isinstance(rank, int) or rank > linear.MOST_RANK:
        raise LeftAloneError(f"its branch has a rank over {linear.MOST_RANK}")
    last, (downs, ups) = chain[-1], map(list, zip(*pairs, strict=True))
    nodes.require_private(branch.steps, last)
    nodes.require_no_write([*chain, *branch.steps, *branch.read], last)
    linear.require_movable(chain)
    down = nodes.padded(last, nodes.joined(last, downs, 0), 0, -rank % _ALIGNED_RANK)
    up = nodes.padded(last, nodes.joined(last, ups, 1), -rank % _ALIGNED_RANK)
    linear.absorb(chain, branch_down=_in_rows(last, down), branch_up=_in_rows(last, up))
    nodes.discard(branch.steps)
    return "took in a low-rank branch"


def _in_rows(before: Node, matrix: Node) -> Node:
    return matrix if value(matrix).is_contiguous() else emit(before, aten.contiguous.default, matrix)


def _codes_of_branch(call: Node) -> tuple[Any, ...] | None:
    """What the first product of a call's branch depends on, if it starts from codes."""
    given = nodes.operands(call) if kind(call) == nodes.LINEAR else None
    if not given or not given["branch_down"] or not given["input_scales"]:
        return None
    shared = (given[name] for name in ("input", "input_scales", "input_format", "backend", "out_dtype"))
    return tuple(shared) if parse(given["input_format"]).name == "int8_row" else None


def share_first_product(call: Node) -> str | None:
    """Starts the branches of all calls on the same codes, such as Q's, K's and V's, with one product."""
    if (codes := _codes_of_branch(call)) is None or value(call).requires_grad:
        return None
    calls = sorted(user for user in source(call).users if user >= call and _codes_of_branch(user) == codes)
    if len(calls) < 2:
        return None
    downs = list(dict.fromkeys(nodes.operands(each)["branch_down"] for each in calls))
    ranks = [len(value(down)) for down in downs]
    if any(rank % _ALIGNED_RANK for rank in ranks) or len({value(down).dtype for down in downs}) > 1:
        return None
    nodes.require_no_write(calls, calls[-1])
    given = nodes.operands(call)
    format, matrix = (
        given["input_format"],
        nodes.joined(call, [nodes.hoisted(each, call) for each in downs], 0),
    )
    choices = DEFAULT_GROUP_SIZE, None, None, None, given["backend"]
    quantized = emit(call, torch.ops.narrowbit.quantize.default, matrix, format, *choices)
    data, scales = (emit(call, operator.getitem, quantized, index) for index in (0, 1))
    weight = {"data": data, "scales": scales, "layout": PLAIN, "format": format, "rows": sum(ranks)}
    kept = {name: given[name] for name in _OF_THE_INPUT} | {"group_size": DEFAULT_GROUP_SIZE}
    low = nodes.emit_linear(call, **kept, **weight)
    for each in calls:
        place = downs.index(nodes.operands(each)["branch_down"])
        part = emit(each, aten.slice.Tensor, low, -1, sum(ranks[:place]), sum(ranks[: place + 1]))
        nodes.change(each, branch_down=None, branch_low=part)
    return f"shares the first product of its branch among {len(calls)} calls"
