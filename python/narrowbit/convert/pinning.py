"""Rounding turned `int8_row` to the nearest, but so that a few columns come back almost exactly.

In trained models a few inputs can be a thousand times the others, as at a language model's first token,
and they meet the columns that hold the largest weights. Such a column's error is the sum of its run's
errors, under the signs of the turn. A few codes of the run, which lie nearly halfway between two levels,
cancel that sum by taking the other level, at almost no cost to the other columns.
"""

import torch
from torch import Tensor

from narrowbit.convert.rounding import hadamard_signs
from narrowbit.ops.quantized import QuantizedTensor

_MOST_COLUMNS = 16
_STANDS_OUT = 2.5  # a column's largest weight, over that of the median column


def pin_columns(rounded: QuantizedTensor, weight: Tensor) -> QuantizedTensor:
    """Changes the nearest codes of a matrix, or of a stack of them, in place."""
    assert rounded.hadamard is not None
    stacks = (each.view(-1, weight.shape[-2], each.shape[-1]) for each in (rounded.data, rounded.scales))
    with torch.autocast(weight.device.type, enabled=False):
        for matrix, codes, scales in zip(weight.reshape(-1, *weight.shape[-2:]), *stacks, strict=True):
            if columns := _outstanding_columns(matrix):
                _pin(matrix, codes, scales, columns, rounded.hadamard)
    return rounded


def _outstanding_columns(matrix: Tensor) -> list[int]:
    """The largest comes last, since pinning a column disturbs the others of its run a little."""
    peaks = torch.maximum(matrix.amax(0), -matrix.amin(0)).float()
    largest, columns = peaks.topk(_MOST_COLUMNS)
    return columns[largest > _STANDS_OUT * peaks.median()].flip(0).tolist()


def _pin(matrix: Tensor, codes: Tensor, scales: Tensor, columns: list[int], run: int) -> None:
    turn = hadamard_signs(run, scales)
    for column in columns:
        own, signs = slice(column // run * run, (column // run + 1) * run), turn[column % run]
        levels = codes[:, own].float()
        # A row that is not finite has a NaN scale.
        misses = (matrix[:, own].float() @ turn).div_(scales * run**0.5).sub_(levels).nan_to_num_(0, 0, 0)
        moves = misses.mul_(signs).sum(1, keepdim=True).round_()
        count, direction = moves.abs(), moves.sign()
        # Misses are spread evenly, so a few more than `count` pass this bar. Sorting would take far longer.
        moved = misses.mul_(direction).gt_(0.5 - (1.5 * count + 4) / run)
        moved.mul_(moved.cumsum(1, dtype=torch.int32).le_(count.int()))
        codes[:, own] = levels.addcmul_(moved.mul_(direction), signs).clamp_(-127, 127)
