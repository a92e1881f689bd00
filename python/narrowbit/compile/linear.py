"""Fuses what surrounds a `narrowbit::linear` into it."""

import operator

import torch
from torch.fx import Node

from narrowbit.compile import nodes
from narrowbit.compile.nodes import LeftAloneError, argument, emit, kind, same_sizes, source, value


def _next_step(call: Node) -> list[Node]:
    """The call, the identities after it and their one user. Empty if the result has other users."""
    chain = [call]
    while len(users := nodes.readers(chain[-1])) == 1:
        chain.append(users[0])
        if not nodes.is_identity(users[0]) or source(users[0]) is not chain[-2]:
            return chain
    return []


def _absorb(chain: list[Node], **changes: object) -> None:
    call, last = chain[0], chain[-1]
    if value(last).requires_grad and not value(call).requires_grad:
        raise LeftAloneError(f"{last.name} needs gradients: use torch.no_grad()")
    nodes.require_no_write(chain, last)
    fused = emit(last, torch.ops.narrowbit.linear.default, *{**nodes.operands(call), **changes}.values())
    last.replace_all_uses_with(fused)
    nodes.erase(chain)


def fuse_activation(call: Node) -> str | None:
    """Moves the activation that follows a call into its epilogue."""
    if kind(call) != "narrowbit::linear" or not (chain := _next_step(call)):
        return None
    given, last = nodes.operands(call), chain[-1]
    if kind(last) not in ("gelu", "silu", "relu") or given["epilogue"] or given["residual"] is not None:
        return None
    if [kind(user) for user in nodes.readers(last)] == ["mul"]:
        raise LeftAloneError(f"{last.name} is a gate, which costs nothing in the product that follows it")
    tanh = kind(last) == "gelu" and argument(last, 1, "approximate") == "tanh"
    epilogue = "gelu_tanh" if tanh else kind(last)
    _absorb(chain, epilogue=epilogue)
    return f"took {epilogue} into its epilogue"


def fuse_residual(call: Node) -> str | None:
    """Moves the sum that follows a call into its epilogue."""
    if kind(call) != "narrowbit::linear" or not (chain := _next_step(call)):
        return None
    *_, result, last = chain
    if (
        kind(last) != "add"
        or len(last.args) != 2
        or last.kwargs
        or nodes.operands(call)["residual"] is not None
    ):
        return None
    residual = last.args[1] if last.args[0] is result else last.args[0]
    if residual is result or not nodes.is_tensor(residual):
        return None
    if nodes.may_write(last) and last.args[0] is residual:
        raise LeftAloneError(f"{last.name} writes to the residual")
    ours, theirs, total = value(call), value(residual), value(last)
    if (theirs.dtype, theirs.device) != (ours.dtype, ours.device) or not isinstance(theirs, type(ours)):
        raise LeftAloneError(f"{last.name} adds a tensor of another type")
    if not (same_sizes(theirs.shape, ours.shape) and same_sizes(total.stride(), ours.stride())):
        raise LeftAloneError(f"{last.name} adds a tensor of another shape or memory order")
    _absorb(chain, residual=residual)
    return "took a residual into its epilogue"


def _quantization(call: Node) -> tuple[object, ...] | None:
    """What a call quantizes on the fly, and how."""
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
    return given["input"], format, int(group_size or given["input_group_size"]), given["backend"]


def share_quantization(call: Node) -> str | None:
    """Quantizes once the input that several calls share, as Q, K and V do."""
    if (wanted := _quantization(call)) is None:
        return None
    given = nodes.operands(call)
    sharing = sorted(user for user in given["input"].users if user >= call and _quantization(user) == wanted)
    if len(sharing) < 2:
        return None
    if value(given["input"]).requires_grad:
        raise LeftAloneError("its input needs gradients: use torch.no_grad()")
    nodes.require_no_write(sharing, sharing[-1])
    backend = given["backend"] if given["backend"] in ("cpu", "cuda") else None
    quantized = emit(call, torch.ops.narrowbit.quantize.default, *wanted[:3], None, None, None, backend)
    data, scales = (emit(call, operator.getitem, quantized, index) for index in (0, 1))
    shared = {"input": data, "input_scales": scales, "input_format": wanted[1], "input_group_size": wanted[2]}
    for user in sharing:
        user.args, user.kwargs = tuple((nodes.operands(user) | shared).values()), {}
    return f"shares its input's quantization among {len(sharing)} calls"
