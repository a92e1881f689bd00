"""A `weight` beside its `weight_scale`: compressed-tensors, Quark, ModelOpt, FP8 methods and ComfyUI."""

import torch
from torch import Tensor

from narrowbit.checkpoint.contents import StoredLayer, checked_weight, take
from narrowbit.checkpoint.layouts.codes import GROUP_SIZES, from_integers, pack_nibbles, unpack
from narrowbit.checkpoint.layouts.schemes import Scheme
from narrowbit.ops.quantized import quantize
from narrowbit.ops.storage import geometry

_KINDS = {torch.float8_e4m3fn: "fp8", torch.float8_e5m2: "e5m2", torch.int8: "int8", torch.uint8: "fp4"}
_E4M3_EXPONENT = 8


def _per_row(scales: Tensor, rows: int) -> Tensor:
    """One scale, or a vector of them, as a column. A fused projection's scale per part then fails."""
    if scales.numel() == 1:
        return scales.reshape(1, 1).expand(rows, 1)
    return scales[:, None] if scales.ndim == 1 else scales


def _integers(
    tensors: dict[str, Tensor], prefix: str, names: str, data: Tensor, scales: Tensor, scheme: Scheme
) -> StoredLayer:
    """compressed-tensors offsets codes and zero points by half their range where it packs them in words."""
    shape, zeros = tensors.pop(prefix + "weight_shape", None), tensors.pop(prefix + "weight_zero_point", None)
    (rows, columns), is_packed = data.shape, data.dtype == torch.int32
    if is_packed:
        if shape is None or shape.shape != (2,) or shape.is_floating_point() or shape.min() <= 0:
            raise ValueError(f"{prefix}weight_shape is missing, or is not two sizes")
        columns = int(shape[1])
    bits = int(scheme.kind[3:]) if scheme.kind else min(data.shape[1] * 32 // max(columns, 1), 8)
    if is_packed and (bits < 2 or data.shape[1] != -(-columns * bits // 32)):
        raise ValueError(f"{names}: {data.shape[1]} words are not {columns} codes of {bits} bits")
    middle, scales = 1 << bits - 1, _per_row(scales if scales.itemsize == 2 else scales.float(), rows)
    if not is_packed and bits < 8 and not -middle <= int(data.min()) <= int(data.max()) < middle:
        raise ValueError(f"{names} hold int8 codes, but quantization_config says {scheme.kind}")
    size = scheme.group_size or -(-columns // max(scales.shape[-1:].numel(), 1))
    groups = tensors.pop(prefix + "weight_g_idx", None)
    groups = None if groups is None or (groups == -1).all() else groups

    is_plain = not is_packed and bits == 8 and zeros is None and groups is None
    if is_plain and (size in GROUP_SIZES or size >= columns):  # the codes stay mapped from the file
        format, scales = ("int8_row", scales.float()) if size >= columns else (f"int8_group:{size}", scales)
        return StoredLayer(checked_weight(names, {"data": data, "scales": scales}, format, data.shape), None)

    if zeros is None:
        zeros = torch.full(scales.shape, middle, dtype=torch.uint8, device="cpu")
    elif is_packed and zeros.dtype == torch.int32 and zeros.shape[:-1] == (-(-rows * bits // 32),):
        zeros = unpack(zeros.T, bits, rows).T
    else:
        zeros = _per_row((zeros.int() + middle).to(torch.uint8), rows)
    if groups is None:
        groups = torch.arange(columns, device="cpu") // max(size, 1)
    if groups.shape != (columns,):
        raise ValueError(f"{prefix}weight_g_idx has shape {list(groups.shape)}; expected [{columns}]")
    if not is_packed:  # each code has a byte, and keeps its value in the next width that fills bytes
        bits = 4 if bits <= 4 else 8
        data, zeros = data.view(torch.uint8) + (1 << bits - 1), zeros + ((1 << bits - 1) - middle)
        data = pack_nibbles(data) if bits == 4 else data
    return from_integers(names, data, bits, scales, zeros, groups)


def _nvfp4(tensors: dict[str, Tensor], prefix: str, names: str, data: Tensor, scales: Tensor) -> StoredLayer:
    """compressed-tensors divides by the scale of the whole tensor, and the others multiply."""
    divides = prefix + "weight_global_scale" in tensors
    whole = take(tensors, prefix + ("weight_global_scale" if divides else "weight_scale_2")).float()
    if whole.numel() != 1 or not 0 <= float(1 / whole if divides else whole) < float("inf"):
        raise ValueError(f"{names} are NVFP4, which needs one finite scale for the whole tensor")
    parts = {"data": data, "scales": scales, "tensor_scale": (1 / whole if divides else whole).reshape(1, 1)}
    return StoredLayer(checked_weight(names, parts, "nvfp4", (len(data), 2 * data.shape[1])), None)


def _e5m2(names: str, data: Tensor, scales: Tensor) -> StoredLayer:
    """Shifted by a power of two, e4m3 holds each value that is at least 2^-15 of its row's largest."""
    if (scales := _per_row(scales.float(), len(data))).shape != (len(data), 1):
        raise ValueError(f"{names} are e5m2, which needs one scale, or one for each row")
    shifts = 2.0 ** (data.float().abs().amax(1, keepdim=True).frexp().exponent - 1 - _E4M3_EXPONENT)
    weight = quantize(data.float(), "fp8_row", scales=shifts)
    weight.scales = shifts * scales
    return StoredLayer(weight, None)


def _floats(names: str, kind: str, data: Tensor, scales: Tensor) -> StoredLayer:
    shape = len(data), data.shape[1] * (2 if kind == "fp4" else 1)
    exponents = scales.dtype in (torch.uint8, torch.float8_e8m0fnu)
    if kind == "fp4" or (exponents and scales.shape == geometry("mxfp8").scales_shape(shape)):
        format, scales = f"mx{kind}", scales.view(torch.uint8) if exponents else scales
    else:
        scales = (scales.view(torch.float8_e8m0fnu) if exponents else scales).float()
        scales = scales.squeeze(1, 3) if scales.ndim == 4 else scales  # ModelOpt's blocks
        if scales.numel() == 1:
            format, scales = "fp8_tensor", scales.reshape(1, 1)
        elif scales.ndim == 1 or scales.shape == (shape[0], 1):
            format, scales = "fp8_row", scales.reshape(-1, 1)
        else:
            format = "fp8_block" if scales.shape == geometry("fp8_block").scales_shape(shape) else "fp8_group"
    return StoredLayer(checked_weight(names, {"data": data, "scales": scales}, format, shape), None)


def read(tensors: dict[str, Tensor], prefix: str, scales_name: str, scheme: Scheme) -> StoredLayer:
    """Takes one layer's tensors."""
    name = prefix + ("weight_packed" if prefix + "weight_packed" in tensors else "weight")
    data, scales, names = take(tensors, name), take(tensors, scales_name), f"{name} and {scales_name}"
    data = data.view(torch.uint8) if data.dtype == torch.float4_e2m1fn_x2 else data
    is_packed = data.dtype == torch.int32 and name.endswith("packed")
    if data.ndim != 2 or not (is_packed or data.dtype in _KINDS):
        raise ValueError(
            f"{name} has a scale, but is {data.dtype} {list(data.shape)}; expected a matrix of codes"
        )
    kind = "packed integer" if is_packed else _KINDS[data.dtype]
    is_integer = is_packed or kind == "int8"
    if scheme.kind and not (scheme.kind.startswith("int") if is_integer else scheme.kind == kind):
        raise ValueError(f"{name} holds {kind} codes, but quantization_config says {scheme.kind}")
    if is_integer:
        if not scales.is_floating_point():
            raise ValueError(f"{scales_name} is {scales.dtype}; expected floats")
        return _integers(tensors, prefix, names, data, scales, scheme)
    tensors.pop(prefix + "weight_shape", None)
    if (zeros := tensors.pop(prefix + "weight_zero_point", None)) is not None and zeros.float().any():
        raise ValueError(f"{prefix}weight_zero_point is not zero, but {kind} has no zero points")
    if kind == "fp4" and scales.dtype == torch.float8_e4m3fn:
        return _nvfp4(tensors, prefix, names, data, scales)
    if scheme.group_size not in (None, 128 if scales.dtype.itemsize > 1 else 32):
        raise ValueError(f"{name} is {kind} in groups of {scheme.group_size}, which narrowbit lacks")
    return _e5m2(names, data, scales) if kind == "e5m2" else _floats(names, kind, data, scales)
