"""Fuses what surrounds a `narrowbit::linear` into it."""

from typing import Any

import torch
from torch.fx import Node

from narrowbit.graph.passes import nodes, views
from narrowbit.graph.passes.nodes import LeftAloneError, emit, kind, same_sizes, source, value

_OWN = ("data", "scales", "offsets", "tensor_scale", "bias")  # what an up projection has a second of
_BRANCH = ("branch_down", "branch_up")
MOST_RANK = 256
"""Of a branch that a product adds as it goes."""


def _next_step(call: Node) -> list[Node]:
    """The call, the identities after it and their one user. Empty if the result has other users."""
    chain = [call]
    while len(users := nodes.readers(chain[-1])) == 1:
        chain.append(users[0])
        if not nodes.is_identity(users[0]) or source(users[0]) is not chain[-2]:
            return chain
    return []


def require_movable(chain: list[Node]) -> None:
    """Raises unless the call that starts a chain of steps can run at its end."""
    call, last = chain[0], chain[-1]
    if value(last).requires_grad and not value(call).requires_grad:
        raise LeftAloneError(f"{last.name} needs gradients: use torch.no_grad()")
    nodes.require_no_write(chain, last)


def absorb(chain: list[Node], **changes: object) -> None:
    """Replaces a chain of steps by the call that starts it, with changed operands."""
    require_movable(chain)
    call, last = chain[0], chain[-1]
    fused = nodes.emit_linear(last, **nodes.operands(call) | changes)
    nodes.replace(last, views.like(last, fused))
    nodes.erase(chain)


def is_bare(given: dict[str, Any]) -> bool:
    """Whether a call's operands ask for a product, a branch and a bias alone."""
    return not given["epilogue"] and given["residual"] is None and given["up_data"] is None


def has_norm(given: dict[str, Any]) -> bool:
    """Whether a call's operands ask for a norm of its input, or for any part of one."""
    return any(given[name] for name in ("norm", "norm_weight", "norm_bias", "norm_scale"))


def _signature(call: Node) -> list[Any]:
    """What a gate and an up projection must have in common."""
    given = nodes.operands(call)
    types = [given[name] and value(given[name]).dtype for name in ("bias", *_BRANCH)]
    return [given[name] for name in given if name not in (*_OWN, *_BRANCH)] + types


def _gated_branch(before: Node, gate: dict[str, Any], up: dict[str, Any]) -> dict[str, Node]:
    """One branch for a gated call, from those of its two halves."""
    if not gate["branch_up"]:
        return {}
    downs, ups = ([half[name] for half in (gate, up)] for name in _BRANCH)
    if downs[0] is downs[1]:
        return {"branch_up": nodes.joined(before, ups, 0)}
    first, second = (value(each).shape[1] for each in ups)
    if first + second > MOST_RANK:
        raise LeftAloneError(f"its two branches together have a rank over {MOST_RANK}")
    sides = [0, second], [first, 0]
    ups = [
        emit(before, torch.ops.aten.constant_pad_nd.default, *each) for each in zip(ups, sides, strict=True)
    ]
    return {"branch_down": nodes.joined(before, downs, 0), "branch_up": nodes.joined(before, ups, 0)}


def fuse_gate(call: Node) -> str | None:
    """Makes one call of `activation(call) * up`, where `up` is another call on the same input."""
    if kind(call) != "narrowbit::linear" or not (chain := _next_step(call)):
        return None
    given, epilogue = nodes.operands(call), nodes.activation(chain[-1])
    if not epilogue or not is_bare(given) or given["backend"] not in (None, "cpu", "cuda"):
        return None
    *steps, product = _next_step(chain[-1]) or [call]
    for gate, up in nodes.factors(product, "mul"):
        if gate is not steps[-1] or kind(up) != "narrowbit::linear" or _signature(up) != _signature(call):
            continue
        if len(nodes.readers(up)) > 1:
            raise LeftAloneError(f"{up.name} has another user")
        theirs = nodes.operands(up)
        weight = {f"up_{name}": theirs[name] for name in _OWN}
        require_movable(chain := [*chain[:-1], *steps, up, product])
        absorb(chain, epilogue=epilogue, **weight, **_gated_branch(product, given, theirs))
        return f"took {epilogue} and {up.name} into a gated product"
    return None


def fuse_activation(call: Node) -> str | None:
    """Moves the activation that follows a call into its epilogue."""
    if kind(call) != "narrowbit::linear" or not (chain := _next_step(call)):
        return None
    last = chain[-1]
    if not (epilogue := nodes.activation(last)) or not is_bare(nodes.operands(call)):
        return None
    if [kind(user) for user in nodes.readers(last)] == ["mul"]:
        raise LeftAloneError(f"{last.name} is a gate, which costs nothing in the product that follows it")
    absorb(chain, epilogue=epilogue)
    return f"took {epilogue} into its epilogue"


def added(call: Node) -> tuple[list[Node], Node] | None:
    """The steps to the sum that follows a call, and its other term."""
    if kind(call) != "narrowbit::linear" or not (chain := _next_step(call)):
        return None
    *_, result, last = chain
    terms = [term for first, term in nodes.factors(last, "add") if first is result and term is not result]
    return (chain, terms[0]) if terms and nodes.is_tensor(terms[0]) else None


def fuse_bias(call: Node) -> str | None:
    """Moves a sum with one number for each column into a call that has no bias."""
    if not (found := added(call)) or not is_bare(given := nodes.operands(call)) or given["bias"] is not None:
        return None
    chain, bias = found
    ours, theirs = value(call), value(bias)
    if not nodes.is_fake(theirs) or (theirs.dtype, theirs.device) != (ours.dtype, ours.device):
        return None
    if not same_sizes(theirs.shape, ours.shape[-1:]) or (
        nodes.may_write(chain[-1]) and source(chain[-1]) is bias
    ):
        return None
    absorb(chain, bias=bias)
    return "took in a bias"


def fuse_residual(call: Node) -> str | None:
    """Moves the sum that follows a call into its epilogue."""
    if not (found := added(call)) or any(
        nodes.operands(call)[name] is not None for name in ("residual", "up_data")
    ):
        return None
    if all(nodes.operands(call)[name] for name in ("epilogue", "branch_up")):
        raise LeftAloneError("a call with a branch takes an activation or a residual, not both")
    chain, residual = found
    require_residual(call, residual, chain[-1])
    absorb(chain, residual=residual)
    return "took a residual into its epilogue"


def require_residual(call: Node, residual: Node, total: Node) -> None:
    """Raises unless a call's epilogue can add `residual` and give `total`."""
    if nodes.may_write(total) and total.args[0] is residual:
        raise LeftAloneError(f"{total.name} writes to the residual")
    ours, theirs = value(call), value(residual)
    if (theirs.dtype, theirs.device) != (ours.dtype, ours.device) or not isinstance(theirs, type(ours)):
        raise LeftAloneError(f"{total.name} adds a tensor of another type")
    if not (same_sizes(theirs.shape, ours.shape) and same_sizes(value(total).stride(), ours.stride())):
        raise LeftAloneError(f"{total.name} adds a tensor of another shape or memory order")
