"""`experts`, and the operator behind it."""

from typing import Any

import torch
from torch import Tensor

from narrowbit import _C
from narrowbit.errors import allow_tensors, require_tensors
from narrowbit.ops import operators
from narrowbit.ops.functional import _autocast
from narrowbit.ops.quantized import QuantizedTensor
from narrowbit.ops.storage import PLAIN, RESIDENT


def experts(
    input: Tensor,
    gate_up: QuantizedTensor,
    down: QuantizedTensor,
    indices: Tensor,
    weights: Tensor,
    *,
    activation: str = "silu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    limit: float | None = None,
    input_format: str | None = None,
    backend: str | None = None,
) -> Tensor:
    """The weighted sum of each token's experts, added in a fixed order. It never waits for the device.

    An expert gives `activation(x @ gate_up[e].T + gate_up_bias[e]) @ down[e].T + down_bias[e]`.

    Args:
        input: A float tensor of shape [..., H].
        gate_up: Quantized or packed, of shape [E, 2I, H] with the gate first, or [E, I, H] if ungated.
        down: Quantized or packed, of shape [E, H, I]. Its format may differ from `gate_up`'s.
        indices: int32 or int64, of shape [..., top]. An index outside 0..E-1 adds nothing.
        weights: Floats of that shape.
        activation: "silu", "gelu", "gelu_tanh" or "relu" of the gate, times up; any of those after
            "ungated_", or "ungated_relu2"; or "clamped", which is `gate * sigmoid(1.702 * gate) * (up + 1)`.
        gate_up_bias: Of shape [E, 2I], or [E, I].
        down_bias: Of shape [E, H].
        limit: First caps the gate, and up's magnitude. It is 7 for "clamped", and otherwise absent.
        input_format: Quantizes the input of each product first. None leaves them as floats.
        backend: The back end that must run the call. None takes the best.
    """
    require_tensors(input=input, indices=indices, weights=weights)
    allow_tensors(gate_up_bias=gate_up_bias, down_bias=down_bias)
    _check_shapes(input, gate_up, down, indices, weights)
    if backend is None and RESIDENT in (gate_up.layout, down.layout):
        backend = "vulkan"
    gate_up, down = _readable(gate_up, backend), _readable(down, backend)
    (input,) = _autocast(input)
    direct = operators.is_direct(input, indices, weights, gate_up_bias, down_bias)
    run = _run if direct else torch.ops.narrowbit.experts
    return run(
        input, indices, weights, *gate_up.operands(), *down.operands(), gate_up_bias, down_bias,
        activation, limit, input_format, backend,
        gate_up.offsets, gate_up.tensor_scale, down.offsets, down.tensor_scale,
    )  # fmt: skip


def _check_shapes(
    input: Tensor, gate_up: QuantizedTensor, down: QuantizedTensor, indices: Tensor, weights: Tensor
) -> None:
    """What the library cannot see, since it takes all leading axes as one."""
    for name, stack in (("gate_up", gate_up), ("down", down)):
        if not isinstance(stack, QuantizedTensor):
            raise TypeError(
                f"{name} must be a QuantizedTensor, not {type(stack).__name__}: see narrowbit.quantize"
            )
        if len(stack.shape) != 3:
            raise ValueError(f"{name} has shape {list(stack.shape)}; expected [experts, rows, columns]")
    count, _, outer = gate_up.shape
    if (down.shape[0], down.shape[1]) != (count, outer):
        raise ValueError(f"down has shape {list(down.shape)}; expected [{count}, {outer}, I], by gate_up's")
    if input.ndim == 0 or input.shape[-1] != outer:
        raise ValueError(f"input has shape {list(input.shape)}; expected {outer} columns, as gate_up has")
    if indices.ndim != input.ndim or indices.shape[:-1] != input.shape[:-1]:
        raise ValueError(
            f"indices has shape {list(indices.shape)}; expected the leading axes of {list(input.shape)}"
        )
    if weights.shape != indices.shape:
        raise ValueError(f"weights has shape {list(weights.shape)}; expected {list(indices.shape)}")


def _readable(stack: QuantizedTensor, backend: str | None) -> QuantizedTensor:
    """Unpacks a stack that was packed for another back end."""
    foreign = stack.data.is_cuda or (backend == "vulkan") != (stack.layout == RESIDENT)
    return stack.unpack() if stack.layout != PLAIN and foreign else stack


def _output(input: Tensor, *_: Any) -> Tensor:
    return input.new_empty(input.shape)


def _run(*operands: Any) -> Tensor:
    out = _output(*operands)
    _C.experts(out, *operands)
    return out


_STACK = (
    "Tensor {0}_data, Tensor {0}_scales, str {0}_layout, str {0}_format, int {0}_group_size,"
    " SymInt {0}_rows, SymInt {0}_columns"
)
operators.define(
    f"experts(Tensor input, Tensor indices, Tensor weights, {_STACK.format('gate_up')},"
    f" {_STACK.format('down')}, Tensor? gate_up_bias, Tensor? down_bias, str activation, float? limit,"
    " str? input_format, str? backend, Tensor? gate_up_offsets, Tensor? gate_up_tensor_scale,"
    " Tensor? down_offsets, Tensor? down_tensor_scale) -> Tensor",
    _run,
    _output,
    guard=True,
)
