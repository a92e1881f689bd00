"""bitsandbytes' 4-bit weights: indices into a table of 16 values, with scales that may be quantized too."""

import math

import torch
from torch import Tensor

from narrowbit.checkpoint.contents import StoredLayer, take
from narrowbit.checkpoint.files import parse_json
from narrowbit.checkpoint.layouts.codes import rounded_again, swap_nibbles, unpack


def _looked_up(name: str, indices: Tensor, table: Tensor, scales: Tensor, block: int) -> Tensor:
    if len(table) <= int(indices.max()) or scales.shape != (-(-len(indices) // block),):
        raise ValueError(f"{name} does not fit its quant_map and absmax")
    return table.float()[indices.int()] * scales.float().repeat_interleave(block)[: len(indices)]


def read(tensors: dict[str, Tensor], prefix: str, marker: str) -> StoredLayer:
    """Takes one layer's tensors. `marker` names the one that describes them."""
    name = prefix + "weight"
    state = parse_json(take(tensors, marker).numpy().tobytes(), marker)
    data, table, scales = (take(tensors, name + part) for part in ("", ".quant_map", ".absmax"))
    if "nested_blocksize" in state:
        nested = take(tensors, f"{name}.nested_quant_map"), take(tensors, f"{name}.nested_absmax")
        scales = _looked_up(name, scales, *nested, state["nested_blocksize"]) + state["nested_offset"]
    if data.nbytes != ((count := math.prod(state["shape"])) + 1) // 2:
        raise ValueError(f"{name} has {data.nbytes} bytes, which do not make {state['shape']}")

    def values() -> Tensor:
        indices = unpack(swap_nibbles(data.flatten().view(torch.uint8)), 4, count)
        return _looked_up(name, indices, table, scales, state["blocksize"]).view(state["shape"])

    return rounded_again(values, str(state["quant_type"]).upper())
