"""A norm's result that is computed only when it is read, so that a layer can get its codes in one pass."""

from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from narrowbit import ops
from narrowbit.quantized import QuantizedTensor
from narrowbit.storage import DEFAULT_GROUP_SIZE

aten = torch.ops.aten
Norm = tuple[str, float, Tensor | None, Tensor | None]
"""The kind ("layer" or "rms"), epsilon, the weight and the bias."""


class Normed(Tensor):
    """Stands for `(norm(input) * weight + bias) * (1 + scale) + shift`. Its operands must not change.

    It takes in a modulation's product and sum. Any other operation gets the floats. It has no memory of its
    own, so it must not reach a user's code: see `views.is_sealed`.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _input: Tensor
    _norm: Norm
    _modulation: tuple[Tensor | None, Tensor | None]
    _floats: Tensor | None
    _codes: dict[str, QuantizedTensor]

    @staticmethod
    def __new__(
        cls,
        input: Tensor,
        norm: Norm,
        modulation: tuple[Tensor | None, Tensor | None] = (None, None),
    ) -> Self:
        """`modulation` is the scale and the shift."""
        self: Self = Tensor._make_wrapper_subclass(cls, input.shape, dtype=input.dtype, device=input.device)
        self._input, self._norm, self._modulation, self._floats, self._codes = (
            input,
            norm,
            modulation,
            None,
            {},
        )
        return self

    def floats(self) -> Tensor:
        """The values."""
        if self._floats is None:
            self._floats = ops.transform_to_floats(
                self._input, None, None, *self._norm, *self._modulation, None
            )
        return self._floats

    def codes(self, format: str) -> QuantizedTensor | None:
        """The values quantized. None once the floats exist, since those may have been written."""
        if self._floats is not None or ":" in format:
            return None
        if format not in self._codes:
            prologue = None, None, *self._norm, *self._modulation
            data, scales = ops.transform(self._input, format, DEFAULT_GROUP_SIZE, *prologue, None)
            self._codes[format] = QuantizedTensor.unchecked(data, scales, format, self.shape)
        return self._codes[format]

    def _takes(self, term: object) -> bool:
        """Whether `term` has one row for each batch entry, and may still be applied."""
        if self._floats is not None or self._modulation[1] is not None or type(term) is not Tensor:
            return False
        per_entry = self.ndim == 3 and term.shape == (self.shape[0], 1, self.shape[2])
        return per_entry and (term.dtype, term.device) == (self.dtype, self.device)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        self = args[0]
        if type(self) is cls and len(args) == 2 and not kwargs and self._takes(args[1]):
            scale = self._modulation[0]
            if func is aten.mul.Tensor and scale is None:
                return cls(self._input, self._norm, (args[1] - 1, None))
            if func is aten.add.Tensor:
                return cls(self._input, self._norm, (scale, args[1]))
        args, kwargs = tree_map_only(cls, cls.floats, (args, kwargs or {}))
        return func(*args, **kwargs)


def operand_of(input: Tensor, format: str | None) -> Tensor | QuantizedTensor:
    """What a layer should multiply, if it quantizes its input to `format`."""
    # Codes are detached, and a backward pass must raise rather than stop there.
    if type(input) is not Normed or input.requires_grad:
        return input
    return (input.codes(format) if format else None) or input.floats()
