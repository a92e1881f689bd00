"""The operators under `torch.ops.narrowbit`, and the functions behind them.

Eager calls on ordinary tensors use the functions directly. Everything else (tracing, autograd,
subclasses, negated views) goes through PyTorch's dispatcher. Each operator's outputs are allocated by
the same code for real and for fake tensors.
"""

import itertools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from narrowbit import _C
from narrowbit.errors import UnsupportedError
from narrowbit.ops.fallback import as_one_mask, attend_in_pytorch, rotate_in_pytorch
from narrowbit.ops.storage import PLAIN, RESIDENT, geometry

_C.attach(
    Tensor,
    torch.nn.Parameter,
    torch.is_grad_enabled,
    lambda tensor: tensor.clone(memory_format=torch.contiguous_format),
    # Inductor's allocation, which skips the dispatcher.
    torch._C._dynamo.guards._empty_strided_cpu,  # type: ignore[attr-defined]
    torch.get_num_threads,
    UnsupportedError,
    torch.OutOfMemoryError,
    torch._C._len_torch_dispatch_stack,
    torch._C._is_tracing,
    torch._C._are_functorch_transforms_active,
)
_C.attach_cuda(
    torch._C._accelerator_getDeviceIndex,
    torch._C._dynamo.guards._empty_strided_cuda,  # type: ignore[attr-defined]
)

_is_compiling = torch.compiler.is_dynamo_compiling


def is_direct(*tensors: Any) -> bool:
    """Whether a call on these tensors (or Nones) may skip the dispatcher."""
    return not _is_compiling() and _C.is_direct(*tensors)


def _quantize_outputs(input: Tensor, format: str, group_size: int, *_: Any) -> list[Tensor]:
    return geometry(format, int(group_size)).allocate(input, input.shape)


def _write_codes(
    write: Callable[..., None], input: Tensor, format: str, group_size: int, *options: Any
) -> list[Tensor]:
    kind = geometry(format, int(group_size))
    parts = kind.allocate(input, input.shape)
    *leading, columns = input.shape
    extra = kind.extra_operands(parts) if kind.extra_parts else ()
    write(input, parts[0], parts[1], PLAIN, format, group_size, math.prod(leading), columns, *options, *extra)
    return parts


def quantize(*operands: Any) -> list[Tensor]:
    """Runs `narrowbit::quantize`."""
    return _write_codes(_C.quantize, *operands)


def transform(*operands: Any) -> list[Tensor]:
    """Runs `narrowbit::transform`."""
    return _write_codes(_C.transform, *operands)


def _unpack_outputs(*operands: Any) -> list[Tensor]:
    data, _, _, format, group_size, rows, columns, _, tensor_scale = operands
    parts = geometry(format, int(group_size)).allocate(data, (rows, columns))
    if tensor_scale is not None:  # it may have one for each row
        parts[2] = data.new_empty(tensor_scale.shape, dtype=torch.float32)
    return parts


def _on_host(operands: Sequence[Any]) -> list[Any]:
    return [each.cpu() if isinstance(each, Tensor) else each for each in operands]


def unpack(*operands: Any) -> list[Tensor]:
    """Runs `narrowbit::unpack`."""
    data, scales, layout, *description, offsets, tensor_scale = packed = _on_host(operands)
    plain = _unpack_outputs(*packed)
    if layout == RESIDENT:
        tickets = [each for each in (data, scales, offsets, tensor_scale) if each is not None]
        for ticket, part in zip(tickets, plain, strict=True):
            _C.download(ticket, part)
    else:
        extra = offsets, tensor_scale, *geometry(*description[:2]).extra_operands(plain)
        _C.repack(data, scales, layout, *description, *plain[:2], PLAIN, *description, *extra)
    return [part.to(operands[0].device) for part in plain]


def _dequantize_output(data: Tensor, *operands: Any) -> Tensor:
    *_, rows, columns, _, _, dtype = operands
    return data.new_empty((rows, columns), dtype=dtype)


def dequantize(*operands: Any) -> Tensor:
    """Runs `narrowbit::dequantize`."""
    host = _on_host(operands)
    data, scales, layout, *description, offsets, tensor_scale, _ = host
    if layout != PLAIN:
        data, scales, *_ = plain = unpack(*host[:-1])
        offsets, tensor_scale = geometry(*description[:2]).extra_operands(plain)
    out = _dequantize_output(*host)
    _C.dequantize(data, scales, PLAIN, *description, out, offsets, tensor_scale)
    return out.to(operands[0].device)


_WEIGHT_DATA, _WEIGHT_ROWS, _BIAS, _OFFSETS, _BRANCH_UP = 4, 9, 11, 19, 25  # places among linear's operands


def write_linear(out: Tensor, *operands: Any) -> bool:
    """Takes `narrowbit::linear`'s operands but the last. False: `out` cannot be written in place."""
    return _C.linear(*operands[:_OFFSETS], out, *operands[_OFFSETS:])


def _linear_output(*operands: Any) -> Tensor:
    input: Tensor = operands[0]
    return input.new_empty((*input.shape[:-1], operands[_WEIGHT_ROWS]), dtype=operands[-1])


def linear(*operands: Any) -> Tensor:
    """Runs `narrowbit::linear`."""
    out = _linear_output(*operands)
    write_linear(out, *operands[:-1])
    return out


def linear_into(out: Tensor, *operands: Any) -> None:
    """Runs `narrowbit::linear` into a tensor that exists."""
    if not write_linear(out, *operands[:-1]):
        out.copy_(linear(*operands))


def _copy_rows(rows: Tensor, out: Tensor) -> None:
    """PyTorch copies to strided rows one element at a time, so wide elements are over twice as fast."""
    wide = torch.complex128
    if not out.is_contiguous() and rows.is_contiguous():
        places = rows.storage_offset(), rows.shape[-1], out.storage_offset(), out.stride(-2)
        if math.gcd(*places) * rows.itemsize % wide.itemsize == 0 and rows.data_ptr() % wide.itemsize == 0:
            rows, out = rows.view(-1).view(wide).view(*rows.shape[:-1], -1), out.view(wide)
    out.copy_(rows)


def _joined_output(before: Sequence[Tensor], after: Sequence[Tensor], axis: int, *operands: Any) -> Tensor:
    shape = [*operands[0].shape[:-1], operands[_WEIGHT_ROWS]]
    shape[axis] += sum(part.shape[axis] for part in (*before, *after))
    return operands[0].new_empty(shape, dtype=operands[-1])  # type: ignore[no-any-return]


def _linear_among(before: Sequence[Tensor], after: Sequence[Tensor], axis: int, *operands: Any) -> Tensor:
    out = _joined_output(before, after, axis, *operands)
    sizes = [part.shape[axis] for part in (*before, *after)]
    sizes.insert(len(before), out.shape[axis] - sum(sizes))
    places = list(out.split_with_sizes(sizes, axis))
    own = places.pop(len(before))
    for place, part in zip(places, (*before, *after), strict=True):
        _copy_rows(part, place)
    linear_into(own, *operands)
    return out


def _stacked(parts: Sequence[Tensor]) -> Tensor | None:
    """A view of all the parts, if they lie end to end in one storage."""
    first, rows = parts[0], 0
    storage, end = first.untyped_storage(), first.data_ptr()
    for part in parts:
        if part.data_ptr() != end or part.untyped_storage() is not storage or not part.is_contiguous():
            return None
        end, rows = end + part.nbytes, rows + part.shape[0]
    return first.as_strided((rows, *first.shape[1:]), first.stride())


def _with_weight(
    operands: Sequence[Any], data: Tensor, scales: Tensor, offsets: Tensor | None, bias: Tensor | None
) -> list[Any]:
    changed = list(operands)
    changed[_WEIGHT_DATA : _WEIGHT_DATA + 2] = data, scales
    changed[_WEIGHT_ROWS], changed[_BIAS], changed[_OFFSETS] = data.shape[0], bias, offsets
    return changed


def _linear_stacked(
    data: Sequence[Tensor],
    scales: Sequence[Tensor],
    offsets: Sequence[Tensor],
    biases: Sequence[Tensor],
    *operands: Any,
) -> Tensor:
    parts = data, scales, offsets, biases
    whole: list[Any] = [_stacked(each) if each else None for each in parts]
    if all(joined is not None or not each for joined, each in zip(whole, parts, strict=True)):
        return linear(*_with_weight(operands, *whole))
    out = _linear_output(*operands)
    sizes, branch_up = [len(each) for each in data], operands[_BRANCH_UP]
    ups = () if branch_up is None else branch_up.split_with_sizes(sizes)
    for place, up, *weight in itertools.zip_longest(out.split_with_sizes(sizes, -1), ups, *parts):
        own = _with_weight(operands, *weight)
        own[_BRANCH_UP] = up
        linear_into(place, *own)
    return out


def _empty_in_order(like: Tensor, dim: int) -> Tensor:
    """A dense tensor with `like`'s first three axes, in their memory order."""
    strides = like.stride()[:3]
    broadcasts = any(stride == 0 for stride in strides)
    order = [0, 1, 2] if broadcasts else sorted(range(3), key=lambda axis: -strides[axis])
    return torch.empty_permuted((*like.shape[:3], dim), (*order, 3), dtype=like.dtype, device=like.device)


_RETURN_LSE = 15  # its place among attention's operands; may_fall_back and the rotations follow


def _attention_outputs(*operands: Any) -> tuple[Tensor, Tensor]:
    query, _, value = operands[:3]
    lse = query.new_empty(query.shape[:3] if operands[_RETURN_LSE] else (0,), dtype=torch.float32)
    return _empty_in_order(query, value.shape[-1]), lse


def attention(*operands: Any) -> tuple[Tensor, Tensor]:
    """Runs `narrowbit::attention`, or `narrowbit::rotated_attention`."""
    out, lse = _attention_outputs(*operands)
    inputs, (return_lse, may_fall_back, *rotations) = operands[:_RETURN_LSE], operands[_RETURN_LSE:]
    try:
        _C.attention(out, lse if return_lse else None, *inputs, False, *rotations)
    except UnsupportedError as refusal:
        if not may_fall_back:
            raise
        warn_of_fallback(str(refusal))
        query, key, value, mask, _, sinks, is_causal, scale, enable_gqa, _, align, left, right, softcap, _ = (
            inputs
        )
        if rotations:
            query, key = rotate_in_pytorch(query, *rotations[:5]), rotate_in_pytorch(key, *rotations[5:])
        mask, is_causal = as_one_mask(query, key, mask, is_causal, align, left, right)
        out.copy_(attend_in_pytorch(query, key, value, mask, sinks, is_causal, scale, enable_gqa, softcap))
    return out, lse


def block_attention(*operands: Any) -> tuple[Tensor, Tensor]:
    """Runs `narrowbit::block_attention`."""
    out, lse = _attention_outputs(*operands)
    inputs, (return_lse, _, *blocks) = operands[:_RETURN_LSE], operands[_RETURN_LSE:]
    _C.attention(out, lse if return_lse else None, *inputs, True, *blocks)
    return out, lse


_warned_of_fallback = False


def warn_of_fallback(reason: str) -> None:
    """Warns that attention went to PyTorch, once until `rearm_fallback_warning`."""
    global _warned_of_fallback
    if not _warned_of_fallback:
        _warned_of_fallback = True
        warnings.warn(f"narrowbit left an attention call to PyTorch: {reason}", stacklevel=2)


def rearm_fallback_warning() -> None:
    """Lets each newly optimized model warn once."""
    global _warned_of_fallback
    _warned_of_fallback = False


def _merge_outputs(outputs: Sequence[Tensor], *_: Any) -> tuple[Tensor, Tensor]:
    first = outputs[0]
    return _empty_in_order(first, first.shape[3]), first.new_empty(first.shape[:3], dtype=torch.float32)


def merge(outputs: Sequence[Tensor], lses: Sequence[Tensor], backend: str | None) -> tuple[Tensor, Tensor]:
    """Runs `narrowbit::merge`."""
    out, lse = _merge_outputs(outputs)
    _C.merge(out, lse, outputs, lses, backend)
    return out, lse


def _refuse_backward(*_: Any) -> Tensor:
    raise RuntimeError("narrowbit is for inference: its operations have no backward pass")


def _remember_inputs(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    def describe(value: Any) -> Any:
        if isinstance(value, list):
            return [describe(item) for item in value]
        return (value.shape, value.dtype) if isinstance(value, Tensor) and value.requires_grad else None

    ctx.inputs = [describe(value) for value in inputs]


def _backward(ctx: Any, gradient: Tensor, *_: Any) -> tuple[Any, ...]:
    # An operator raises, not this function: compilers trace a backward pass that may never run.
    def refuse(input: Any) -> Any:
        if isinstance(input, list):
            return [refuse(item) for item in input]
        return input and torch.ops.narrowbit.refuse_backward(gradient, *input)

    return tuple(refuse(input) for input in ctx.inputs)


_library = torch.library.Library("narrowbit", "DEF")  # type: ignore[no-untyped-call]

FUNCTIONS: dict[str, Callable[..., Any]] = {}
"""What each operator runs, by its name without the namespace."""


def define(schema: str, run: Callable[..., Any], fake: Callable[..., Any], *, guard: bool = False) -> None:
    """Registers an operator. With `guard`, a backward pass through it raises."""
    tags = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
    name = _library.define(schema, tags=tags)  # type: ignore[no-untyped-call]
    FUNCTIONS[name] = run
    _library.impl(name, run, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    torch.library.register_fake(f"narrowbit::{name}", fake, lib=_library)
    if guard:
        torch.library.register_autograd(
            f"narrowbit::{name}", _backward, setup_context=_remember_inputs, lib=_library
        )


_MATRIX = "Tensor data, Tensor scales, str layout, str format, int group_size, SymInt rows, SymInt columns"
_EXTRA = "Tensor? offsets, Tensor? tensor_scale"

# These give the codes, the scales and any further part.
define(
    "quantize(Tensor input, str format, int group_size, float? amax_limit, str? scale_rule, Tensor? scales,"
    " str? backend) -> Tensor[]",
    quantize,
    _quantize_outputs,
)
# Quantizes activation(input) * multiplier, or (norm(input) * weight + bias) * (1 + scale) + shift.
define(
    "transform(Tensor input, str format, int group_size, str? activation, Tensor? multiplier, str? norm,"
    " float? epsilon, Tensor? weight, Tensor? bias, Tensor? scale, Tensor? shift, str? backend)"
    " -> Tensor[]",
    transform,
    _quantize_outputs,
)
define(f"unpack({_MATRIX}, {_EXTRA}) -> Tensor[]", unpack, _unpack_outputs)
define(f"dequantize({_MATRIX}, {_EXTRA}, ScalarType dtype) -> Tensor", dequantize, _dequantize_output)

# With input_scales, `input` holds codes of input_format. Without, input_format quantizes it on the fly.
# The branch and the norm are those of nb_linear_args.
_LINEAR = (
    f"Tensor input, Tensor? input_scales, str? input_format, int input_group_size, {_MATRIX}, Tensor? bias,"
    " Tensor? residual, Tensor? up_data, Tensor? up_scales, Tensor? up_bias, str? epilogue, str accumulate,"
    f" str? backend, {_EXTRA}, Tensor? up_offsets, Tensor? up_tensor_scale, Tensor? branch_down,"
    " Tensor? branch_low, Tensor? branch_up, str? norm, float? epsilon, Tensor? norm_weight,"
    " Tensor? norm_bias, Tensor? norm_scale, ScalarType out_dtype"
)
define(f"linear({_LINEAR}) -> Tensor", linear, _linear_output, guard=True)
# cat([*before, linear(...), *after], axis), with the product written in place.
define(
    f"linear_among(Tensor[] before, Tensor[] after, int axis, {_LINEAR}) -> Tensor",
    _linear_among,
    _joined_output,
    guard=True,
)
# linear(...) on the lists' tensors, as if joined along their rows. It is one product if they lie so.
define(
    "linear_stacked(Tensor[] all_data, Tensor[] all_scales, Tensor[] all_offsets, Tensor[] biases,"
    f" {_LINEAR}) -> Tensor",
    _linear_stacked,
    lambda _data, _scales, _offsets, _biases, *operands: _linear_output(*operands),
    guard=True,
)

# Tensors have four axes. A window's side is open at -1. Without return_lse the second result is empty.
_ATTENTION = (
    "Tensor query, Tensor key, Tensor value, Tensor? attn_mask, Tensor? kv_lengths, Tensor? sinks,"
    " bool is_causal, float? scale, bool enable_gqa, str recipe, str causal_align, SymInt window_left,"
    " SymInt window_right, float? softcap, str? backend, bool return_lse, bool may_fall_back"
)
_ROTATION = "Tensor? {0}_weight, float? {0}_epsilon, Tensor? {0}_cos, Tensor? {0}_sin, str? {0}_pairing"
ROTATIONS = f"{_ROTATION.format('query')}, {_ROTATION.format('key')}"
define(f"attention({_ATTENTION}) -> (Tensor, Tensor)", attention, _attention_outputs, guard=True)
# Applies RMSNorm and then RoPE to the queries and keys first. Tables broadcast to [batch, tokens, dim].
define(
    f"rotated_attention({_ATTENTION}, {ROTATIONS}) -> (Tensor, Tensor)",
    attention,
    _attention_outputs,
    guard=True,
)
# Each block of queries sees the blocks of keys in either list. It never falls back.
define(
    f"block_attention({_ATTENTION}, int query_block, int key_block, Tensor counts, Tensor indices,"
    " Tensor? more_counts, Tensor? more_indices) -> (Tensor, Tensor)",
    block_attention,
    _attention_outputs,
    guard=True,
)
define(
    "merge(Tensor[] outputs, Tensor[] lses, str? backend) -> (Tensor, Tensor)",
    merge,
    _merge_outputs,
    guard=True,
)
define(
    "refuse_backward(Tensor gradient, SymInt[] shape, ScalarType dtype) -> Tensor",
    _refuse_backward,
    lambda gradient, shape, dtype: gradient.new_empty(shape, dtype=dtype),
)
