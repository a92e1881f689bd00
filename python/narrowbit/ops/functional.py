"""`linear`, `attention` and `merge_attention`: PyTorch's conventions, reduced to the operators'."""

import math
from collections.abc import Sequence
from typing import Any, Literal, overload

import torch
from torch import Tensor

from narrowbit import _C
from narrowbit.errors import UnsupportedError, allow_tensors, require_tensors
from narrowbit.ops import operators
from narrowbit.ops.formats import DEFAULT_GROUP_SIZE, parse
from narrowbit.ops.quantized import QuantizedTensor
from narrowbit.ops.recipes import spell_recipe
from narrowbit.ops.storage import FLOATS, PLAIN, RESIDENT

_OPEN = -1  # a window's side
_NO_NORM = (None,) * 5  # among linear's operands; graph passes fill them in
_is_compiling = torch.compiler.is_dynamo_compiling
_any_autocast = torch._C._is_any_autocast_enabled


def _autocast(*tensors: Any) -> tuple[Any, ...]:
    """The tensors in the type that autocast gives a matrix product's operands."""
    device = tensors[0].device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return tensors
    dtype = torch.get_autocast_dtype(device)
    return tuple(t.to(dtype) if isinstance(t, Tensor) and t.dtype in FLOATS else t for t in tensors)


def _broadcast(name: str, tensor: Tensor, shape: Sequence[int]) -> Tensor:
    sizes = zip(reversed(tensor.shape), reversed(shape), strict=False)
    if tensor.ndim > len(shape) or any(size != target and size != 1 for size, target in sizes):
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}; expected one that broadcasts to {list(shape)}"
        )
    return tensor.expand(shape)


def linear(
    input: Tensor | QuantizedTensor,
    weight: QuantizedTensor,
    bias: Tensor | None = None,
    *,
    input_format: str | None = None,
    epilogue: str | None = None,
    residual: Tensor | None = None,
    up: QuantizedTensor | None = None,
    up_bias: Tensor | None = None,
    branch: tuple[Tensor, Tensor] | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    accumulate: str = "precise",
    backend: str | None = None,
) -> Tensor:
    """`epilogue(input @ weight.T + bias) + residual`, as `F.linear` with a quantized weight.

    Args:
        input: A float or quantized tensor of shape [..., K].
        weight: A quantized or packed matrix of shape [N, K], or a quantized vector. If it is turned,
            a float input is turned to match, and a quantized one must have the same `hadamard`.
        bias: Of shape [N] or, unless the call is gated, one that broadcasts to the result.
        input_format: Quantizes a float input first. None leaves it as it is.
        epilogue: "gelu", "gelu_tanh", "silu" or "relu".
        residual: Of the result's type. It may be `out` itself.
        up: A second weight, of `weight`'s shape and format, that makes the call a gated one:
            `epilogue(input @ weight.T + bias) * (input @ up.T + up_bias)`. It takes no residual.
        up_bias: Of shape [N]. A gated call has both biases or neither.
        branch: Float matrices `(A, B)` of shapes [rank, K] and [N, rank], such as a LoRA's. It adds
            `input @ A.T @ B.T` before the epilogue, as accurately as an 8-bit product. In a gated call
            `B` has 2N rows, `up`'s last. It takes an epilogue or a residual, not both.
        out_dtype: Defaults to `out`'s type, else the input's, or bf16 for a quantized input.
        out: Receives the result.
        accumulate: "precise" adds FP8 partial sums in f32 every 128 elements; "fast" does not.
        backend: The back end that must run the call. None takes the best.
    """
    if not isinstance(weight, QuantizedTensor):
        raise TypeError(
            f"weight must be a QuantizedTensor, not {type(weight).__name__}: see narrowbit.quantize"
        )
    if len(weight.shape) == 1:  # as in F.linear: one row, whose axis the result lacks
        bias, residual, up_bias, column = (_as_column(part) for part in (bias, residual, up_bias, out))
        result = linear(
            input, _as_row(weight), bias, input_format=input_format, epilogue=epilogue, residual=residual,
            up=_as_row(up), up_bias=up_bias, branch=branch, out_dtype=out_dtype, out=column,
            accumulate=accumulate, backend=backend,
        )  # fmt: skip
        return result.squeeze(-1) if out is None else out
    try:
        rows, columns = weight.shape
    except ValueError:
        raise ValueError(f"weight has shape {list(weight.shape)}; expected one or two dimensions") from None
    if (layout := weight.layout) != PLAIN:
        if layout == RESIDENT and backend is None:
            backend = "vulkan"
        elif weight.data.is_cuda or (backend == "vulkan") != (layout == RESIDENT):
            weight = weight.unpack()

    plain = residual is None and out is None and out_dtype is None and up is None and up_bias is None
    if plain and branch is None and type(input) is Tensor and not _is_compiling() and not _any_autocast():
        product = _C.plain_linear(
            input, bias, weight.data, weight.scales, weight.layout, weight.spelling, DEFAULT_GROUP_SIZE,
            rows, columns, input_format, epilogue, accumulate, backend, weight.offsets, weight.tensor_scale,
        )  # fmt: skip
        if product is not None:
            return product

    up_parts: tuple[Tensor | None, ...] = None, None, None, None
    if up is not None:
        weight, up = _in_one_layout(weight, up)
        up_parts = up.data, up.scales, up.offsets, up.tensor_scale
    scales = None
    if isinstance(input, QuantizedTensor):
        _check_quantized_input(input, input_format, columns)
        codes = input.unpack()
        input, scales, input_format = codes.data, codes.scales, codes.spelling
    branch_down, branch_up = (None, None) if branch is None else _branch_pair(branch)
    direct = operators.is_direct(input, bias, residual, out, up_bias, branch_down, branch_up)
    if not direct or input is None:
        require_tensors(input=input)
        allow_tensors(bias=bias, residual=residual, out=out, up_bias=up_bias)
    if _is_compiling() or _any_autocast():
        cast, cast_residual = _autocast(input, residual)
        if scales is None and out_dtype is None and out is None:
            residual = cast_residual
        input = cast

    if out_dtype is None:
        out_dtype = out.dtype if out is not None else input.dtype if scales is None else torch.bfloat16
    elif not isinstance(out_dtype, torch.dtype):
        raise TypeError(f"out_dtype must be a torch.dtype, not {type(out_dtype).__name__}")
    if bias is not None and bias.shape != (rows,) and up is None:
        bias, residual = _spread_bias(bias, residual, epilogue, (*input.shape[:-1], rows), out_dtype)
    if residual is not None and residual.shape != (*input.shape[:-1], rows):
        residual = _broadcast("residual", residual, (*input.shape[:-1], rows))

    operands = (
        input, scales, input_format, DEFAULT_GROUP_SIZE,
        weight.data, weight.scales, weight.layout, weight.spelling, DEFAULT_GROUP_SIZE, rows, columns,
        bias, residual, *up_parts[:2], up_bias, epilogue, accumulate, backend,
        weight.offsets, weight.tensor_scale, *up_parts[2:], branch_down, None, branch_up, *_NO_NORM,
    )  # fmt: skip
    if out is not None:
        _check_out(out, (*input.shape[:-1], rows), out_dtype, input.device)
        if direct and operators.write_linear(out, *operands):
            torch.autograd.graph.increment_version(out)
            return out
    result = (operators.linear if direct else torch.ops.narrowbit.linear)(*operands, out_dtype)
    return result if out is None else out.copy_(result)


def _branch_pair(branch: Any) -> tuple[Tensor, Tensor]:
    if not isinstance(branch, tuple | list) or len(branch) != 2:
        raise TypeError(f"branch must be a pair of tensors, not {type(branch).__name__}")
    require_tensors(branch_down=branch[0], branch_up=branch[1])
    return branch[0], branch[1]


def _as_column(tensor: Any) -> Any:
    return tensor.unsqueeze(-1) if isinstance(tensor, Tensor) else tensor


def _as_row(vector: Any) -> Any:
    if not isinstance(vector, QuantizedTensor) or len(vector.shape) != 1:
        return vector
    shape = torch.Size((1, *vector.shape))
    return QuantizedTensor.of_parts(vector.parts | {"data": vector.data[None]}, vector.spelling, shape)


def _in_one_layout(weight: QuantizedTensor, up: QuantizedTensor) -> tuple[QuantizedTensor, QuantizedTensor]:
    if not isinstance(up, QuantizedTensor):
        raise TypeError(f"up must be a QuantizedTensor, not {type(up).__name__}: see narrowbit.quantize")
    if (up.spelling, *up.shape) != (weight.spelling, *weight.shape):
        raise ValueError(f"up is {up!r}; expected the format and shape of weight, {weight!r}")
    return (weight, up) if up.layout == weight.layout else (weight.unpack(), up.unpack())


def _check_quantized_input(input: QuantizedTensor, input_format: str | None, columns: int) -> None:
    if input_format is not None and parse(input_format).name != input.format:
        raise ValueError(f"input_format is {input_format!r}, but input is already {input.spelling}")
    if input.offsets is not None or input.tensor_scale is not None:
        raise UnsupportedError(f"input is {input.format}, which linear takes only as a weight")
    if input.shape[-1] != columns:
        raise ValueError(f"input has {input.shape[-1]} columns; expected {columns}, as weight has")


def _check_out(out: Tensor, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
    if out.shape != shape:
        raise ValueError(f"out has shape {list(out.shape)}; expected {list(shape)}")
    if out.dtype != dtype:
        raise TypeError(f"out is {out.dtype}; expected {dtype}, which is out_dtype")
    if out.device != device:
        raise ValueError(f"out is on {out.device}; expected {device}, as input is")


def _spread_bias(
    bias: Tensor, residual: Tensor | None, epilogue: str | None, shape: tuple[int, ...], dtype: torch.dtype
) -> tuple[Tensor | None, Tensor | None]:
    """The bias and residual that stand for a bias of a shape other than [N]."""
    whole = _broadcast("bias", bias, shape)
    if math.prod(bias.shape[:-1]) == 1:
        return bias.reshape(-1).expand(shape[-1]), residual
    if epilogue is not None:
        raise ValueError(f"bias has shape {list(bias.shape)}; expected [{shape[-1]}] before an epilogue")
    return None, (whole if residual is None else whole + _broadcast("residual", residual, shape)).to(dtype)


@overload
def attention(
    query: Tensor, key: Tensor, value: Tensor, *args: Any, return_lse: Literal[False] = False, **options: Any
) -> Tensor: ...
@overload
def attention(
    query: Tensor, key: Tensor, value: Tensor, *args: Any, return_lse: Literal[True], **options: Any
) -> tuple[Tensor, Tensor]: ...
def attention(  # type: ignore[misc]
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    recipe: str = "exact",
    causal_align: str = "top_left",
    kv_lengths: Tensor | None = None,
    window: tuple[int | None, int | None] | None = None,
    sinks: Tensor | None = None,
    softcap: float | None = None,
    block_mask: Any = None,
    sparse_error: float | None = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`F.scaled_dot_product_attention`, with more options. The result has the query's memory order.

    Args:
        query: Of shape [..., heads, queries, dim], with any strides.
        key: Of shape [..., kv_heads, keys, dim].
        value: Of shape [..., kv_heads, keys, value_dim].
        attn_mask: Boolean (True attends) or additive. It broadcasts to the scores.
        dropout_p: Must be 0.
        is_causal: Hides the keys after each query's position.
        scale: Defaults to 1 / sqrt(dim).
        enable_gqa: Lets groups of query heads share a key and value head.
        recipe: "exact", "int8", "fp8", "mxfp8" or "auto".
        causal_align: "top_left", or "bottom_right", where the last query sits at the last key.
        kv_lengths: int32, the number of keys that count in each batch entry.
        window: How far a query sees to the (left, right), both ends included. None leaves a side open.
        sinks: f32, one unscaled logit per head that joins only the denominator.
        softcap: Turns a score s into softcap * tanh(s / softcap).
        block_mask: FlexAttention's `BlockMask`, of whole blocks. Those that it skips are never read.
        sparse_error: The relative L2 error that approximating the keys that matter least may add to each
            head. Only long calls on the CPU use it.
        return_lse: Also returns the f32 log-sum-exp of each query's scores.
        backend: The back end that must run the call. None takes the best.
    """
    if sparse_error is not None:
        recipe = spell_recipe(recipe, sparse_error)
    if dropout_p != 0:
        raise ValueError(f"dropout_p is {dropout_p!r}; expected 0, since narrowbit is for inference")
    out, lse = attend(
        query, key, value, attn_mask, kv_lengths, sinks, is_causal, scale, enable_gqa,
        recipe, causal_align, window, softcap, backend, return_lse, False, block_mask,
    )  # fmt: skip
    return (out, lse) if return_lse else out


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    kv_lengths: Tensor | None,
    sinks: Tensor | None,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    recipe: str,
    causal_align: str,
    window: tuple[int | None, int | None] | None,
    softcap: float | None,
    backend: str | None,
    return_lse: bool,
    may_fall_back: bool,
    block_mask: Any = None,
) -> tuple[Tensor, Tensor]:
    """`narrowbit::attention` on tensors of any rank. Without `return_lse` the second result means nothing."""
    if mask is not None and type(mask).__name__ == "CausalBias":  # torch.nn.attention.bias's stand-in
        lower_right = mask.variant.name == "LOWER_RIGHT"  # type: ignore[attr-defined]
        mask, is_causal, causal_align = None, True, "bottom_right" if lower_right else "top_left"
    direct = operators.is_direct(query, key, value, mask, kv_lengths, sinks)
    if not direct or query is None or key is None or value is None:
        require_tensors(query=query, key=key, value=value)
        allow_tensors(attn_mask=mask, kv_lengths=kv_lengths, sinks=sinks)
    if _is_compiling() or _any_autocast():
        query, key, value, mask = _autocast(query, key, value, mask)

    leading, shape = None, key.shape
    ordinary = query.ndim == 4 and len(shape) == 4 and value.ndim == 4 and shape[:2] == value.shape[:2]
    if not (ordinary and query.shape[0] == shape[0] and (enable_gqa or query.shape[1] == shape[1])):
        leading, query, key, value, mask = _to_four_axes(query, key, value, mask, enable_gqa)
        enable_gqa = True
    elif mask is not None and mask.ndim != 4:
        mask = _broadcast("attn_mask", mask, (*query.shape[:3], shape[2]))

    operands = (
        query, key, value, mask, kv_lengths, sinks, is_causal, scale, enable_gqa,
        recipe, causal_align, *window_sides(window), softcap, backend,
    )  # fmt: skip
    if block_mask is not None:
        from narrowbit.ops.block_mask import operands as lists_of  # FlexAttention takes seconds to import

        run = operators.block_attention if direct else torch.ops.narrowbit.block_attention
        out, lse = run(*operands, return_lse, False, *lists_of(block_mask, query, key))
    elif direct and not return_lse and (out := _attend_plainly(query, value, operands)) is not None:
        lse = out
    else:
        run = operators.attention if direct else torch.ops.narrowbit.attention
        out, lse = run(*operands, return_lse, may_fall_back)
    if leading is None:
        return out, lse
    return out.view(*leading, *out.shape[2:]), lse.view(*leading, lse.shape[2]) if return_lse else lse


def _attend_plainly(query: Tensor, value: Tensor, operands: tuple[Any, ...]) -> Any:
    """The commonest call, in the least host time. None: it is for the operator's function."""
    strides = query.stride()
    if strides[3] != 1 or 0 in strides or query.shape[3] != value.shape[3] or query.shape[3] < 2:
        return None
    out = torch.empty_like(query)
    try:
        _C.attention(out, None, *operands)
    except UnsupportedError:
        return None
    return out


def window_sides(window: tuple[int | None, int | None] | None) -> tuple[int, int]:
    """A window as the operators take it."""
    if window is None:
        return _OPEN, _OPEN
    if not isinstance(window, tuple | list) or len(window) != 2:
        raise TypeError(f"window is {window!r}; expected (left, right)")
    left, right = window
    return _OPEN if left is None else left, _OPEN if right is None else right


def _to_four_axes(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, enable_gqa: bool
) -> tuple[tuple[int, ...], Tensor, Tensor, Tensor, Tensor | None]:
    """Broadcasts as PyTorch does, and joins the batch axes. Also gives the result's leading axes."""
    named = {"query": query, "key": key, "value": value}
    for name, tensor in named.items():
        if tensor.ndim < 2:
            raise ValueError(f"{name} has shape {list(tensor.shape)}; expected at least [tokens, dim]")
    rank = max(query.ndim, key.ndim, value.ndim)
    named = {name: tensor[(None,) * (max(rank, 4) - tensor.ndim)] for name, tensor in named.items()}

    sizes = list(named["query"].shape[:-2])
    for name in ("key", "value"):
        for axis, size in enumerate(named[name].shape[:-2]):
            grouped = enable_gqa and axis == len(sizes) - 1
            if sizes[axis] == 1 and not grouped:
                sizes[axis] = size
            elif size not in (1, sizes[axis]) and not (grouped and size > 0 and sizes[axis] % size == 0):
                hint = "" if enable_gqa or axis < len(sizes) - 1 else ", or enable_gqa=True"
                raise ValueError(
                    f"{name} has leading axes {list(named[name].shape[:-2])}; expected ones that broadcast"
                    f" with {sizes}{hint}"
                )
    *batch, heads = sizes
    query, key, value = named.values()
    kv_heads = key.shape[-3] if key.shape[-3] == value.shape[-3] else heads

    def join(tensor: Tensor, heads: int) -> Tensor:
        if tensor.shape[-3] not in (1, heads):
            tensor = tensor.repeat_interleave(heads // tensor.shape[-3], -3)
        return tensor.expand(*batch, heads, *tensor.shape[-2:]).flatten(0, -4)

    if mask is not None:
        _broadcast("attn_mask", mask, (*sizes, query.shape[-2], key.shape[-2]))
        mask = mask[(None,) * (query.ndim - mask.ndim)]
        mask = join(mask, mask.shape[-3])
    leading = tuple(sizes[len(sizes) - (rank - 2) :])
    return leading, join(query, heads), join(key, kv_heads), join(value, kv_heads), mask


def merge_attention(
    outputs: Sequence[Tensor], lses: Sequence[Tensor], *, backend: str | None = None
) -> tuple[Tensor, Tensor]:
    """Joins attention over disjoint sets of keys. Returns the output and the LSE over all of them.

    Args:
        outputs: Each part's output, of shape [..., queries, dim].
        lses: Each part's LSE, of shape [..., queries].
        backend: The back end that must run the call. None takes the best.
    """
    outputs, lses = list(outputs), list(lses)
    if not outputs or len(outputs) != len(lses):
        raise ValueError(
            f"outputs has {len(outputs)} parts and lses {len(lses)}; expected one or more of both"
        )
    for output, lse in zip(outputs, lses, strict=True):
        require_tensors(outputs=output, lses=lse)
        if output.ndim < 2 or output.shape != outputs[0].shape:
            raise ValueError(
                f"outputs has shape {list(output.shape)}; expected [..., queries, dim], all alike"
            )
        if lse.shape != output.shape[:-1]:
            raise ValueError(f"lses has shape {list(lse.shape)}; expected {list(output.shape[:-1])}")
    shape = outputs[0].shape
    if len(shape) != 4:
        folded = (1, math.prod(shape[:-2]), *shape[-2:])
        outputs, lses = (
            [part.reshape(folded) for part in outputs],
            [part.reshape(folded[:3]) for part in lses],
        )
    run = operators.merge if operators.is_direct(*outputs, *lses) else torch.ops.narrowbit.merge
    out, lse = run(outputs, lses, backend)
    return (out, lse) if len(shape) == 4 else (out.reshape(shape), lse.reshape(shape[:-1]))
