"""A call of a block, and the form in which graphs take it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from narrowbit import private
from narrowbit.graph.caches import Loan, is_plain_cache

Operands = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]


class Call:
    """One call of a block's forward, or of `earlier`, which is our replacement of it."""

    def __init__(
        self,
        block: nn.Module,
        earlier: Callable[..., Any] | None,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        layer: int | None,
    ) -> None:
        """`layer` is the one of a cache that the block is expected to use."""
        self.block, self.args, self.kwargs = block, args, kwargs
        # The block's class may have been patched or swapped since optimize.
        self._forward = earlier or type(block).forward
        self._bound = () if earlier else (block,)
        self._operands: Operands | None = None
        self._stand_ins: dict[int, tuple[Tensor, Tensor]] = {}
        self.loan: Loan | None = None
        self.used_another_layer = False
        if (
            layer is not None
            and (cache := next(filter(is_plain_cache, (*args, *kwargs.values())), None)) is not None
        ):
            self.loan = Loan.of(cache, layer)

    def run(self) -> Any:
        """Makes the call uncaptured."""
        return self._forward(*self._bound, *self.args, **self.kwargs)

    def operands(self) -> Operands:
        """The function and its arguments, with tensors that are in rows and no views, as new ones are.

        Otherwise the first block of a stack and the rest, whose inputs are often laid out differently, would
        need a graph each.
        """
        if self._operands is None:
            forward, args = self._forward, (*self._bound, *map(self._for_graphs, self.args))
            if (collector := private.output_collector()) is not None:
                forward, args = _collecting_nothing, (collector, forward, *args)
            self._operands = forward, args, {k: self._for_graphs(v) for k, v in self.kwargs.items()}
        return self._operands

    def finish(self, result: Any, wrote_inputs: bool) -> Any:
        """Passes on to the arguments what a graph did to their stand-ins, and gives the call's result."""
        if (loan := self.loan) is not None:
            if not loan.settle():
                self.used_another_layer = True
                return self.run()
            if type(result) is tuple:
                result = tuple(loan.cache if part is loan.stand_in else part for part in result)
        for original, stand_in in self._stand_ins.values() if wrote_inputs else ():
            if original.data_ptr() != stand_in.data_ptr():
                original.copy_(stand_in)
        return result

    def _for_graphs(self, value: Any) -> Any:
        if self.loan is not None and value is self.loan.cache:
            return self.loan.stand_in
        if type(value) is not Tensor or value.is_nested or value.layout != torch.strided or value.ndim < 2:
            return value
        if id(value) not in self._stand_ins:
            stand_in = _in_rows(value)
            # With variable sizes, Dynamo compares those of a view's base too.
            if private.is_view(stand_in) and not stand_in.requires_grad:
                stand_in = stand_in.data
            if stand_in is value:
                return value
            vars(stand_in).update(vars(value))
            self._stand_ins[id(value)] = value, stand_in
        return self._stand_ins[id(value)][1]


def _in_rows(tensor: Tensor) -> Tensor:
    if tensor.is_contiguous():
        # Dynamo compares even the stride of a batch of one.
        is_odd = tensor.shape[0] == 1 and tensor.stride(0) != tensor.numel()
    else:
        # Tokens that come from a convolution are transposed, and every residual would keep them so.
        is_odd = tensor.ndim == 3 and tensor.mT.is_contiguous()
    return tensor.contiguous().view(-1).view(tensor.shape) if is_odd else tensor


def _collecting_nothing(collector: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Lets Dynamo through the hooks that transformers leaves in a model once asked for hidden states."""
    token = collector.set(None)
    result = forward(*args, **kwargs)
    collector.reset(token)
    return result
