"""The linear layer whose codes are for an input in another order, or with other signs."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from narrowbit.layers.linear import QuantizedLinear
from narrowbit.layers.stored import INPUT_MAP as INPUT_MAP
from narrowbit.ops.quantized import QuantizedTensor

ORDER, SIGNS = INPUT_MAP


def _mapped(rows: Tensor, input_map: Mapping[str, Tensor | None]) -> Tensor:
    if (order := input_map.get(ORDER)) is not None:
        rows = rows.index_select(-1, order.to(rows.device))
    signs = input_map.get(SIGNS)
    return rows if signs is None else rows * signs.to(rows.device)


def unmapped(weight: Tensor, input_map: Mapping[str, Tensor | None]) -> Tensor:
    """The matrix for the input as it is given, from the one that the codes stand for."""
    if (signs := input_map.get(SIGNS)) is not None:
        weight = weight * signs
    order = input_map.get(ORDER)
    return weight if order is None else weight.index_select(-1, order.argsort())


def check_input_map(prefix: str, input_map: Mapping[str, Tensor], columns: int) -> None:
    """Raises a ValueError unless the tensors map an input of this width one to one."""
    order, signs = input_map.get(ORDER), input_map.get(SIGNS)
    each_once = torch.arange(columns, dtype=torch.int32, device="cpu")
    if order is not None and not (order.dtype == torch.int32 and order.sort().values.equal(each_once)):
        raise ValueError(f"{prefix}{ORDER} is not an order of {columns} columns, in int32")
    if signs is not None and (signs.dtype, signs.abs().tolist()) != (torch.int8, [1] * columns):
        raise ValueError(f"{prefix}{SIGNS} is not 1 or -1 for each of {columns} columns, in int8")


class MappedLinear(QuantizedLinear):
    """Keeps the codes of GPTQ's reordered groups and of ConvRot, at the cost of one pass over the input.

    `quantized` and the correction are for the mapped input, and `weight` is for the given one.
    """

    def __init__(self, *args: Any, input_map: Mapping[str, Tensor], **options: Any) -> None:
        super().__init__(*args, **options)
        for name in INPUT_MAP:
            part = input_map.get(name)
            self.register_parameter(name, None if part is None else nn.Parameter(part, requires_grad=False))

    def _product(self, input: Tensor, bias: Tensor | None, codes: QuantizedTensor | None) -> Tensor:
        if codes is not None:
            raise ValueError("a layer that maps its input takes none that is quantized already")
        return super()._product(_mapped(input, self._parameters), bias, None)

    def dense_weight(self) -> Tensor:
        """A float copy of the weight, with its correction."""
        return unmapped(super().dense_weight(), self._parameters)

    def _correct(self, change: Tensor, given: Tensor) -> bool:
        mapped = _mapped(change, self._parameters)
        return super()._correct(mapped, mapped if given is change else given)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        weight = state_dict.get(prefix + "weight")
        if weight is not None and weight.is_floating_point() and weight.shape == self.weight.shape:
            state_dict[prefix + "weight"] = _mapped(weight, self._parameters)
            own = ((prefix + name, self._parameters[name]) for name in INPUT_MAP)
            state_dict.update({name: part for name, part in own if part is not None})
        super()._load_from_state_dict(state_dict, prefix, *rest)
