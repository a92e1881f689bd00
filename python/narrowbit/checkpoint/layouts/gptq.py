"""GPTQ and AWQ: `qweight`, `qzeros` and `scales`, each with the output features along its last axis."""

import torch
from torch import Tensor

from narrowbit.checkpoint.contents import StoredLayer, take
from narrowbit.checkpoint.layouts.codes import from_integers, pack_nibbles, unpack
from narrowbit.checkpoint.layouts.schemes import Scheme

# Where each of eight columns lies in one of AWQ's words.
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]


def _plus_one(words: Tensor, bits: int, count: int) -> Tensor:
    """The zeros of GPTQ's first version. Where a zero is 0, subtracting has borrowed from its neighbour."""
    if 32 % bits:
        return unpack(words, bits, count) + 1 & (1 << bits) - 1
    return unpack(words + sum(1 << shift for shift in range(0, 32, bits)), bits, count)


def read(tensors: dict[str, Tensor], prefix: str, scheme: Scheme) -> StoredLayer:
    """Takes one layer's tensors."""
    words, zeros, scales = (take(tensors, prefix + part) for part in ("qweight", "qzeros", "scales"))
    names = f"{prefix}qweight, qzeros and scales"
    if scheme.kind not in ("awq", "gptq", "gptq_v2"):
        raise ValueError(f"{prefix}qweight needs a configuration that says whether it is GPTQ or AWQ")
    if not words.dtype == zeros.dtype == torch.int32 or not words.ndim == zeros.ndim == scales.ndim == 2:
        raise ValueError(f"{names} are not matrices, the first two of int32")
    rows = scales.shape[1]
    # A configuration may give each layer other bits and groups, and the shapes tell them.
    if (bits := zeros.shape[1] * 32 // max(rows, 1)) not in ((4,) if scheme.kind == "awq" else range(2, 9)):
        raise ValueError(f"{prefix}qzeros has shape {list(zeros.shape)}, which does not fit {rows} outputs")
    is_awq = scheme.kind == "awq"
    columns, size = len(words) if is_awq else len(words) * 32 // bits, scheme.group_size
    if rows * bits != zeros.shape[1] * 32 or words.shape[1] != (rows // 8 if is_awq else rows):
        raise ValueError(f"{names} do not fit together: qweight is {list(words.shape)}, for {rows} outputs")
    if is_awq:
        order = torch.arange(rows, device="cpu").view(-1, 8)[:, _AWQ_PLACES].flatten()
        data = pack_nibbles(unpack(words, 4, rows).T).contiguous()[order]
        zeros = unpack(zeros, 4, rows)[:, order]
    else:
        data = words.T
        zeros = _plus_one(zeros, bits, rows) if scheme.kind == "gptq" else unpack(zeros, bits, rows)
    if size is None or -(-columns // size) != len(scales):
        size = -(-columns // max(len(scales), 1))
    groups = tensors.pop(prefix + "g_idx", torch.arange(columns, device="cpu") // max(size, 1))
    return from_integers(names, data, bits, scales.T, zeros.T, groups)
