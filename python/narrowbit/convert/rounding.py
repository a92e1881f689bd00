"""Choosing a weight's codes with more care than rounding each to the nearest.

A row's error d costs d H d^T, where H is the sum of x x^T over the layer's inputs x. With H = L^T D L, for a
lower triangular L of ones along its diagonal, that is a weighted sum of the squares of L d. Each element of
L d depends only on the columns so far, so each column in turn takes the level that brings its element
nearest to zero. This is GPTQ (Frantar and others, 2022) in the form of LDLQ (Chee and others, 2023).

Each group is rounded so under several scales, and keeps the one that costs least.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from narrowbit.convert.grids import GRIDS, Grid
from narrowbit.ops.formats import parse
from narrowbit.ops.quantized import QuantizedTensor
from narrowbit.ops.storage import geometry

ROUNDINGS = "nearest", "pinned", "searched", "balanced", "compensated"
NEAREST, PINNED, SEARCHED, BALANCED, COMPENSATED = ROUNDINGS

_DAMPING = 0.05
_WEAKEST = 0.01  # a column weaker than this share of the median counts as that strong
_COLUMNS_IN_TURN = 8
_COLUMNS_AT_ONCE = 32  # of a format with one scale for a row
# What a CPU's cache holds, or what keeps a GPU busy.
_VALUES_AT_ONCE = {"cpu": 1 << 20, "cuda": 1 << 25}


def best_without_examples(spelling: str) -> str:
    """Balancing needs a turn, which lets one column make up for another."""
    return BALANCED if parse(spelling).hadamard else SEARCHED


def round_weight(
    weight: Tensor, spelling: str, products: Tensor | None = None, *, balanced: bool = False
) -> QuantizedTensor:
    """Quantizes a matrix, or a stack of them, with the scales that give each group the least error.

    With `products`, which is H for each matrix, the columns also make up for each other's errors.
    `balanced` guesses the products from the weight.
    """
    format, matrices = parse(spelling), weight.reshape(-1, *weight.shape[-2:])
    grid, columns = GRIDS[format.name](spelling, weight), weight.shape[-1]
    group, turn = geometry(spelling).block_columns, format.hadamard or 1
    with torch.autocast(weight.device.type, enabled=False):
        cost, width = None, columns * len(grid.reaches)
        if products is not None:
            runs = products.reshape(-1, columns, columns)
            spare = -columns % (group or 1)
            cost = _cost(F.pad(runs, (0, spare) * 2) if spare else runs, turn, group or 1)
            width = max(columns // 4, group * len(grid.reaches))  # the trials hold one group at a time
        elif balanced:
            cost = _cost(_guess_products(matrices, max(turn, group)), turn, group or 1)
        pieces = [
            _round_rows(_turned(rows.float(), turn), grid, group, cost)
            for rows in torch.split(matrices, _rows_at_once(matrices, width), 1)
        ]
    return grid.tensor(*(torch.cat(parts, 1) for parts in zip(*pieces, strict=True)))


def _rows_at_once(matrices: Tensor, width: int) -> int:
    return max(1, _VALUES_AT_ONCE[matrices.device.type] // max(1, len(matrices) * width))


class _Cost(NamedTuple):
    """The factors of H, for each of the runs of columns that H does not tie to each other."""

    order: Tensor
    """[runs, size]. The strongest inputs come first, and a group's columns stay together."""
    lower: Tensor
    """L, in that order."""
    roots: Tensor
    """[runs, size]. The square roots of D."""


def _cost(runs: Tensor, turn: int, group: int) -> _Cost:
    # A wide layer's H takes gigabytes, so each step frees the one before.
    runs = _turned(runs, turn).mT.contiguous()
    runs = _turned(runs, turn)
    runs = runs / runs.diagonal(0, 1, 2).mean(1).clamp_min(2**-100)[:, None, None]
    runs.diagonal(0, 1, 2).add_(_DAMPING)
    strengths = runs.diagonal(0, 1, 2).reshape(len(runs), -1, group)
    groups = strengths.mean(2, keepdim=True).argsort(dim=1, descending=True, stable=True)
    within = strengths.argsort(dim=2, descending=True, stable=True).take_along_dim(groups, 1)
    order = (groups * group + within).flatten(1)
    # Cholesky's factor of the reversed matrix, reversed again, is the upper triangular one.
    runs = runs.gather(1, order.flip(1)[:, :, None].expand_as(runs))
    runs = runs.gather(2, order.flip(1)[:, None, :].expand_as(runs))
    factor, failures = torch.linalg.cholesky_ex(runs)
    if failures.any():  # products in TF32 may have left it slightly indefinite
        runs.diagonal(0, 1, 2).add_(1)
        factor = torch.linalg.cholesky(runs)
    del runs
    lower = factor.mT.flip(1, 2)
    roots = lower.diagonal(0, 1, 2).clone()
    return _Cost(order, lower.div_(roots[..., None]), roots)


def _guess_products(matrices: Tensor, run: int) -> Tensor:
    """Takes the inputs to be unrelated, and strong where their columns are weak, as in trained models."""
    sizes = matrices.nan_to_num(0, 0, 0).abs_()
    sizes = sizes.div_(sizes.amax((1, 2), keepdim=True).clamp_min(torch.finfo(sizes.dtype).tiny))
    squares = torch.linalg.vector_norm(sizes, dim=1).float().square()
    least = (_WEAKEST * squares.median(1, keepdim=True).values).clamp_min(2**-100)
    return torch.diag_embed(_in_runs(least / torch.maximum(squares, least), run).flatten(0, 1))


def hadamard_signs(size: int, like: Tensor) -> Tensor:
    """Sylvester's matrix of ones and minus ones, with `like`'s type and device."""
    signs = like.new_ones(1, 1)
    while len(signs) < size:
        signs = torch.cat([torch.cat([signs, signs], 1), torch.cat([signs, -signs], 1)])
    return signs


def _turned(matrix: Tensor, size: int) -> Tensor:
    if size == 1:
        return matrix
    turned: Tensor = _in_runs(matrix, size) @ (hadamard_signs(size, matrix) * size**-0.5)
    return turned.flatten(-2)[..., : matrix.shape[-1]]


def _in_runs(values: Tensor, size: int) -> Tensor:
    """Splits the last axis into runs, and fills the last of them with zeros."""
    if spare := -values.shape[-1] % size:
        values = F.pad(values, (0, spare))
    return torch.unflatten(values, -1, (-1, size))


def _round_rows(values: Tensor, grid: Grid, group: int, cost: _Cost | None) -> list[Tensor]:
    """The codes, scales and any offsets of [matrices, rows, columns] values. A `group` of 0 is a row."""
    matrices, rows, columns = values.shape

    def as_columns(size: int) -> Tensor:
        return _in_runs(values, size).permute(0, 2, 3, 1).reshape(-1, size, rows)

    def as_rows(parts: Tensor, count: int) -> Tensor:
        return parts.reshape(matrices, -1, rows)[:, :count].mT

    if cost is None:
        levels, *scaling = _round_group(as_columns(group or columns).contiguous(), grid)
    else:
        order = cost.order[..., None]
        ordered = as_columns(order.shape[1]).take_along_dim(order, 1)
        if group:
            levels, *scaling = _round_groups(ordered, grid, cost, group)
            scaling = [part.take_along_dim(order[:, ::group].argsort(1), 1) for part in scaling]
        else:
            pieces = torch.split(values.mT, _rows_at_once(values, columns * len(grid.reaches)), 2)
            scaling = [torch.cat([_round_group(piece.contiguous(), grid)[1] for piece in pieces], 2)]
            scales = scaling[0].repeat_interleave(len(order) // matrices, 0)
            levels = _round_under(ordered / scales, grid, cost.lower)
        levels = levels.take_along_dim(order.argsort(1), 1)
    groups = -(-columns // (group or columns))
    # A NaN has made its group's scale NaN.
    return [grid.codes(as_rows(levels, columns).nan_to_num(0)), *(as_rows(part, groups) for part in scaling)]


def _round_groups(columns: Tensor, grid: Grid, cost: _Cost, group: int) -> list[Tensor]:
    """The levels, scales and any offsets of [runs, size, rows] columns, which then hold their errors."""
    found = []
    for start in range(0, columns.shape[1], group):
        own = slice(start, start + group)
        lower = cost.lower[:, own, own]
        values = columns[:, own]
        if start:
            carried = cost.lower[:, own, :start] @ columns[:, :start]
            values = values + torch.linalg.solve_triangular(lower, carried, upper=False, unitriangular=True)
        levels, scales, *offsets = _round_group(values, grid, lower, cost.roots[:, own, None])
        columns[:, own] -= levels * scales + sum(offsets)
        found.append([levels, scales, *offsets])
    return [torch.cat(parts, 1) for parts in zip(*found, strict=True)]


def _round_under(values: Tensor, grid: Grid, lower: Tensor) -> Tensor:
    """The levels of [runs, size, rows] values, which are in units of a scale that is fixed."""
    levels = torch.empty_like(values)
    for start in range(0, values.shape[1], _COLUMNS_AT_ONCE):
        own = slice(start, start + _COLUMNS_AT_ONCE)
        levels[:, own] = _in_turn(lower[:, own, : own.stop] @ values[:, : own.stop], grid, lower[:, own, own])
        values[:, own] -= levels[:, own]  # they now hold their errors
    return levels


def _in_turn(targets: Tensor, grid: Grid, lower: Tensor) -> Tensor:
    """Turns targets into the levels q for which L q comes nearest to them, a column at a time."""
    for at in range(targets.shape[1]):
        start = at - at % _COLUMNS_IN_TURN
        # The first of a few columns takes all earlier levels off them all, in one product.
        own, earlier = (
            (slice(at, at + 1), slice(start, at))
            if at > start
            else (slice(at, at + _COLUMNS_IN_TURN), slice(at))
        )
        if at:
            targets[:, own].sub_(lower[:, own, earlier] @ targets[:, earlier])
        grid.round_(targets[:, at])
    return targets


def _round_group(
    values: Tensor, grid: Grid, lower: Tensor | None = None, roots: Tensor | None = None
) -> list[Tensor]:
    """The best levels, scales and any offsets of [runs, group, rows] values. L and D default to ones."""
    runs, group, rows = values.shape
    scales, offsets = grid.trials(
        values.amin(1, keepdim=True)[:, :, None], values.amax(1, keepdim=True)[:, :, None]
    )
    level, weights = values.new_ones(1, group, 1), values.new_ones(runs, 1, group)
    if lower is not None and roots is not None:
        values, level, weights = lower @ values, lower.sum(2, keepdim=True), roots.square().mT
    # The trials lie side by side, each in units of its scale.
    shifted = (
        values[:, :, None]
        if offsets is None
        else values[:, :, None].addcmul(level[..., None], offsets, value=-1)
    )
    targets = (shifted / scales).flatten(2)
    levels = grid.round_(targets.clone()) if lower is None else _in_turn(targets.clone(), grid, lower)
    reached = levels if lower is None else lower @ levels
    misses = targets.sub_(reached)

    # By least squares, a scale may stretch and an offset may shift to fit the levels.
    losses, overlaps, squares = (
        weights @ (a * b) for a, b in ((misses, misses), (misses, reached), (reached, reached))
    )
    if offsets is not None:
        weight, miss, reach = ((weights * level.mT) @ each for each in (level, misses, reached))
        losses, overlaps = losses - miss * miss / weight, overlaps - miss * reach / weight
        squares = squares - reach * reach / weight
    stretch = overlaps / (squares + 0.01) if grid.has_fine_scales else torch.zeros_like(overlaps)
    losses = (losses - stretch * overlaps).view(scales.shape) * (scales / scales[:, :, :1]).square()
    best = losses.min(2, keepdim=True).indices

    def chosen(trials: Tensor) -> Tensor:
        return trials.view(runs, trials.shape[1], -1, rows).take_along_dim(best, 2).squeeze(2)

    scale = chosen(scales)
    found = [chosen(levels), grid.stored(scale + scale * chosen(stretch))]
    if offsets is not None:
        found.append(grid.stored(chosen(offsets) + scale * chosen((miss - stretch * reach) / weight)))
    return found
