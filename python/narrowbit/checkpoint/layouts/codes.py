"""Another tool's codes in the narrowest of our formats that holds them."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from narrowbit.checkpoint.contents import StoredLayer, checked_weight
from narrowbit.layers.mapped_linear import ORDER
from narrowbit.ops.quantized import quantize

GROUP_SIZES = (128, 64, 32)
_WIDEST = "int8_group:32"


def unpack(data: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` codes of each row of bytes or words, whose first code is in the lowest bits."""
    data = data.contiguous().view(torch.uint8)
    if 8 % bits == 0:
        fields = [data >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
        return torch.stack(fields, -1).flatten(-2)[..., :count]
    starts, wide = torch.arange(count, device="cpu") * bits, F.pad(data, (0, 1)).int()
    pairs = wide[..., starts // 8] | wide[..., starts // 8 + 1] << 8
    return (pairs >> (starts % 8).int() & (1 << bits) - 1).to(torch.uint8)


def pack_nibbles(codes: Tensor, spare: int = 0) -> Tensor:
    """Two codes to a byte, the first in the low half. `spare` fills a last half that is left over."""
    codes = F.pad(codes, (0, codes.shape[-1] % 2), value=spare)
    return codes[..., ::2] | codes[..., 1::2] << 4


def swap_nibbles(data: Tensor) -> Tensor:
    """For tools that put the first code in the high half."""
    return data << 4 | data >> 4


def rounded_again(values: Callable[[], Tensor], origin: str) -> StoredLayer:
    """For a type that we lack. The result is within about 0.5% of `values`."""
    return StoredLayer(quantize(values(), _WIDEST), None, origin=origin, exact_values=values)


def _run_length(groups: Tensor) -> int | None:
    """The size of the groups, if they follow one another in the order of the columns."""
    size = int((groups == 0).sum())
    return size if size and groups.equal(torch.arange(len(groups), device="cpu") // size) else None


def from_integers(
    names: str, data: Tensor, bits: int, scales: Tensor, zeros: Tensor, groups: Tensor
) -> StoredLayer:
    """The weight `(codes - zeros) * scales`.

    Args:
        names: The stored tensors, for errors.
        data: N rows of unsigned codes, as `unpack` takes them.
        bits: The width of a code.
        scales: [N, G].
        zeros: Unsigned, [N, G].
        groups: Each of the K columns' index along G.
    """
    rows, columns, middle = len(data), groups.numel(), 1 << bits - 1
    spare_bits = 8 * data.shape[1] * data.itemsize - columns * bits
    is_whole = groups.ndim == 1 and 0 <= spare_bits < 8 * data.itemsize
    if scales.ndim != 2 or len(scales) != rows or zeros.shape != scales.shape or not is_whole:
        shapes = ", ".join(str(list(each.shape)) for each in (data, scales, zeros, groups))
        raise ValueError(f"{names} do not fit together: codes, scales, zeros and groups are {shapes}")
    if groups.is_floating_point() or not columns or groups.min() < 0 or groups.max() != scales.shape[1] - 1:
        raise ValueError(f"{names} have {scales.shape[1]} scales in a row, which is not the number of groups")
    groups, symmetric = groups.long(), bool((zeros == middle).all())
    origin = f"{bits}-bit{'' if symmetric else ' with zero points'}"

    def values() -> Tensor:
        return (unpack(data, bits, columns).float() - zeros.float()[:, groups]) * scales.float()[:, groups]

    in_order, order = groups.sort(stable=True)
    length, is_reordered = _run_length(in_order), not in_order.equal(groups)
    size = next((each for each in GROUP_SIZES if length and (length % each == 0 or length == columns)), None)
    if size is None or (bits == 8 and not symmetric):
        return rounded_again(values, f"{origin} in groups of {length or 'unequal sizes'}")

    def codes() -> Tensor:
        return unpack(data, bits, columns)[:, order] if is_reordered else unpack(data, bits, columns)

    if bits > 4:
        kind, stored = "int8", (codes() - (middle if symmetric else zeros[:, in_order])).view(torch.int8)
    elif bits == 4 and not is_reordered and spare_bits == 0:
        kind, stored = "int4" if symmetric else "uint4", data.contiguous().view(torch.uint8)
    elif symmetric:
        kind, stored = "int4", pack_nibbles(codes() + (8 - middle), spare=8)
    else:
        kind, stored = "uint4", pack_nibbles(codes())
    steps = scales[:, in_order[::size]].contiguous()
    format, parts = f"{kind}_group:{size}", {"data": stored.contiguous(), "scales": steps}
    if kind == "uint4":  # 16 bits would not hold the product
        parts |= {"scales": steps.float(), "offsets": -steps.float() * zeros[:, in_order[::size]]}
    elif length == columns:
        format, parts["scales"] = f"{kind}_row", scales.float()
    layer = StoredLayer(checked_weight(names, parts, format, (rows, columns)), None)
    if is_reordered:
        layer.input_map = {ORDER: order.int()}
    if bits not in (4, 8):
        layer.origin = origin
    return layer
