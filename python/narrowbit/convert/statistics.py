"""What compensated rounding needs to know of a layer's inputs."""

from collections.abc import Hashable
from dataclasses import dataclass

import torch
from torch import Tensor

# A row counts as no longer than this many times the median. An attention sink may be a hundred times as long.
_LONGEST = 4
_BANDS = 4
# Few rows say little of other inputs. The diagonal gains this share of its mean, times columns over rows.
_DOUBT, _MOST_DOUBT = 0.25, 1.5


@dataclass
class _Sums:
    upper: Tensor
    """The sum of x x^T. Only its upper triangle is whole."""
    rows: int = 0


class Statistics:
    """The sums of x x^T over the rows x of inputs. Layers that are given one tensor in turn share theirs."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._sums: dict[Hashable, _Sums] = {}
        self._last: tuple[Tensor, _Sums] | None = None

    def add(self, key: Hashable, input: Tensor) -> None:
        """Counts a [..., columns] input under a key."""
        if (
            self._last
            and self._last[0] is input
            and self._sums.setdefault(key, self._last[1]) is self._last[1]
        ):
            return
        if input.numel() == 0:
            return
        columns = input.shape[-1]
        rows = input.reshape(-1, columns).to(self._device, torch.float32)
        lengths = rows.norm(dim=1, keepdim=True)
        usual = torch.where(lengths > 0, lengths, torch.nan).nanmedian()
        rows = rows * (_LONGEST * usual / lengths).nan_to_num(1).clamp_max(1)
        if key not in self._sums:
            self._sums[key] = _Sums(rows.new_zeros(columns, columns))
        sums, step = self._sums[key], -(-columns // _BANDS)
        for start in range(0, columns, step):
            sums.upper[start : start + step, start:].addmm_(rows[:, start : start + step].T, rows[:, start:])
        sums.rows += len(rows)
        self._last = input, sums

    def rows(self, key: Hashable) -> int:
        """How many were counted."""
        return self._sums[key].rows if key in self._sums else 0

    def products(self, key: Hashable) -> Tensor | None:
        """The sum under a key, drawn toward the identity. None: there were no inputs, or only zeros."""
        if key not in self._sums or not (upper := self._sums[key].upper).any():
            return None
        if not upper.isfinite().all():
            raise ValueError("example_inputs give a layer inputs that are not finite")
        products = upper.triu().add_(upper.triu(1).T)
        doubt = min(_DOUBT * len(upper) / self.rows(key), _MOST_DOUBT)
        products.diagonal().add_(doubt * products.diagonal().mean())
        return products
