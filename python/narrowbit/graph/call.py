"""A call of a block, and the form in which graphs take it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

Operands = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]


class Call:
    """One call of a block's forward, or of `earlier`, which is our replacement of it."""

    def __init__(
        self,
        block: nn.Module,
        earlier: Callable[..., Any] | None,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        self.block, self.args, self.kwargs = block, args, kwargs
        # The block's class may have been patched or swapped since optimize.
        self._forward = earlier or type(block).forward
        self._bound = () if earlier else (block,)
        self._operands: Operands | None = None
        self._stand_ins: dict[int, tuple[Tensor, Tensor]] = {}

    def run(self) -> Any:
        """Makes the call uncaptured."""
        return self._forward(*self._bound, *self.args, **self.kwargs)

    def operands(self) -> Operands:
        """The function and its arguments, with tensors in rows, as new ones are.

        Otherwise the first block of a stack and the rest, whose inputs are often laid out differently, would
        need a graph each.
        """
        if self._operands is None:
            args = (*self._bound, *map(self._in_rows, self.args))
            self._operands = self._forward, args, {k: self._in_rows(v) for k, v in self.kwargs.items()}
        return self._operands

    def write_back(self) -> None:
        """Passes on to the inputs whatever a graph wrote into their copies."""
        for original, stand_in in self._stand_ins.values():
            if not original.is_contiguous():
                original.copy_(stand_in)

    def _in_rows(self, value: Any) -> Any:
        if type(value) is not Tensor or value.is_nested or value.layout != torch.strided or value.ndim < 2:
            return value
        if value.is_contiguous():
            # Dynamo compares even the stride of a batch of one.
            if value.shape[0] != 1 or value.stride(0) == value.numel():
                return value
        elif value.ndim != 3 or not value.mT.is_contiguous():
            return value
        if id(value) not in self._stand_ins:
            # Tokens that come from a convolution are transposed, and every residual would keep them so.
            stand_in = value.contiguous().view(-1).view(value.shape)
            vars(stand_in).update(vars(value))
            self._stand_ins[id(value)] = value, stand_in
        return self._stand_ins[id(value)][1]
