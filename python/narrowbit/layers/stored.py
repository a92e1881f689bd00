"""A quantized weight as a layer and its state dict hold it."""

import json
from typing import Any

import torch
from torch import Tensor, nn

from narrowbit import _C
from narrowbit.ops.formats import parse
from narrowbit.ops.quantized import QuantizedTensor
from narrowbit.ops.storage import PLAIN, RESIDENT, geometry

CORRECTION = ("correction_up", "correction_down")
INPUT_MAP = ("input_order", "input_signs")
"""A `MappedLinear`'s codes multiply `input[..., input_order] * input_signs`. Either may be absent."""
MISFITS = (KeyError, RuntimeError, TypeError, ValueError)
"""What reading a state dict raises for entries that a layer cannot take."""


def _as_integers(tensor: Tensor) -> Tensor:
    if not tensor.is_floating_point():
        return tensor
    return tensor.view({4: torch.int32, 2: torch.int16, 1: torch.uint8}[tensor.itemsize])


def stored_parts(weight: QuantizedTensor, prefix: str = "") -> dict[str, Tensor]:
    """A weight's parts as a layer keeps them."""
    return {
        prefix + ("codes" if name == "data" else name): _as_integers(part)
        for name, part in weight.parts.items()
    }


def typed(bits: QuantizedTensor) -> QuantizedTensor:
    """A weight whose parts are as a layer keeps them, with their own types again."""
    parts = {name: part.detach() for name, part in bits.parts.items()}
    if bits.layout != RESIDENT:
        types = geometry(bits.spelling)
        names = list(parts) if bits.layout == PLAIN else parts.keys() & {"tensor_scale"}
        parts |= {name: parts[name].view(types.part_dtype(name)) for name in names}
    return QuantizedTensor.of_parts(parts, bits.spelling, torch.Size(bits.shape), bits.layout, bits.buffers)


def entries_of(weight: QuantizedTensor, prefix: str) -> dict[str, Tensor]:
    """What stands in a state dict beside a layer's parameters, or for those that are on a Vulkan device."""
    is_resident = weight.layout == RESIDENT
    description = [weight.spelling, weight.group_size, *weight.shape, PLAIN if is_resident else weight.layout]
    entry = torch.tensor(list(json.dumps(description).encode()), dtype=torch.uint8, device="cpu")
    return (stored_parts(weight.unpack(), prefix) if is_resident else {}) | {prefix + "weight": entry}


def read_codes(
    layer: nn.Module, shape: torch.Size, state_dict: dict[str, Any], prefix: str
) -> QuantizedTensor:
    """Takes a quantized weight's entries out of a state dict. Raises one of `MISFITS` if it is in doubt."""
    if prefix + "weight" not in state_dict:
        raise ValueError("that entry, which says what the codes mean, is missing")
    format, group_size, *sizes, layout = json.loads(bytes(state_dict.pop(prefix + "weight").tolist()))
    if sizes != list(shape):
        raise ValueError(f"it has shape {sizes}; expected {list(shape)}")
    for name in INPUT_MAP:
        if (prefix + name in state_dict) != (layer._parameters.get(name) is not None):
            raise ValueError(f"only one of the two has an {name}")
    parts = {name: state_dict.pop(prefix + name) for name in ("scales", *geometry(format).extra_parts)}
    parts["data"] = state_dict.pop(prefix + "codes")
    if any(part.is_floating_point() or part.is_meta for part in parts.values()):
        raise ValueError("its codes and scales must be the integers that state_dict gave")
    weight = typed(QuantizedTensor.of_parts(parts, parse(format, group_size).spelling, shape, layout))
    _C.validate(*weight.operands(), weight.offsets, weight.tensor_scale)
    return weight


def load_codes_as_floats(layer: nn.Module, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
    """A hook by which a layer that keeps its floats loads from a model in which it was converted."""
    if (own := layer._parameters.get("weight")) is None or prefix + "codes" not in state_dict:
        return
    try:
        values = read_codes(layer, own.shape, state_dict, prefix).dequantize()
        if prefix + CORRECTION[0] in state_dict:
            up, down = (state_dict.pop(prefix + name).float() for name in CORRECTION)
            values += up @ down
    except MISFITS as error:
        rest[-1].append(f"{prefix}weight does not fit this layer: {error}")
    else:
        state_dict[prefix + "weight"] = values.to(own.dtype)
