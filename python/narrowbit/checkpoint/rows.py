"""Splitting and joining stored weights by rows, with their codes as they are."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from narrowbit.checkpoint.contents import StoredLayer
from narrowbit.checkpoint.layouts.codes import rounded_again
from narrowbit.layers.settings import AUTO
from narrowbit.ops.formats import parse
from narrowbit.ops.quantized import QuantizedTensor
from narrowbit.ops.storage import geometry

# For the formats whose rows share scales, the one that has the same values with scales for each row.
_BY_ROWS = {"fp8_tensor": "fp8_row", "fp8_block": "fp8_group"}


def _by_rows(weight: QuantizedTensor) -> QuantizedTensor:
    """The same values, with a row of each part for each of the weight's."""
    rows, parts, format = weight.shape[0], weight.parts, parse(weight.spelling)
    if format.name in _BY_ROWS:
        repeats = geometry(weight.spelling).block_rows or rows
        parts["scales"] = weight.scales.repeat_interleave(repeats, 0)[:rows]
        format = format._replace(name=_BY_ROWS[format.name])
    parts = {name: part.expand(rows, -1) for name, part in parts.items()}
    return QuantizedTensor.from_parts(parts, format.spelling, weight.shape)


def rows_of(layer: StoredLayer, rows: Tensor) -> StoredLayer:
    """The layer that has only these rows of the weight, in this order."""
    whole, first, exact = layer.weight, int(rows[0]), layer.exact_values
    is_run, block = bool((rows.diff() == 1).all()), geometry(whole.spelling).block_rows
    if is_run and len(rows) == whole.shape[0]:
        return layer
    chosen = slice(first, first + len(rows)) if is_run else rows  # a run stays mapped from the file
    if block > 1 and not (is_run and first % block == 0):
        whole, block = _by_rows(whole), 1
    parts = {
        name: part[chosen] if len(part) == whole.shape[0] else part for name, part in whole.parts.items()
    }
    if block > 1:
        parts["scales"] = whole.scales[first // block : -(-(first + len(rows)) // block)]
    weight = QuantizedTensor.from_parts(parts, whole.spelling, (len(rows), whole.shape[1]))
    return replace(layer, weight=weight, exact_values=exact and (lambda: exact()[chosen]))


def without_input_map(layer: StoredLayer) -> StoredLayer:
    """For a weight that is to share its input with others."""
    return _widened(layer, "weights with columns in an order of their own") if layer.input_map else layer


def _widened(layer: StoredLayer, origin: str) -> StoredLayer:
    return rounded_again(functools.partial(layer.floats, torch.float32), layer.origin or origin)


def joined(name: str, layers: Sequence[StoredLayer]) -> StoredLayer:
    """One weight below the other. Inputs that had stored scales are measured."""
    if len(layers) == 1:
        return layers[0]
    if len(widths := {layer.weight.shape[1] for layer in layers}) > 1:
        raise ValueError(f"{name} joins quantized weights of different widths")
    layers = [without_input_map(layer) for layer in layers]
    if len({layer.weight.spelling for layer in layers}) > 1:
        layers = [_widened(layer, "joined weights of several types") for layer in layers]
    weights = [layer.weight for layer in layers]
    block = geometry(weights[0].spelling).block_rows
    if block <= 1 or any(weight.shape[0] % block for weight in weights):
        weights = [_by_rows(weight) for weight in weights]
    parts = {part: torch.cat([weight.parts[part] for weight in weights]) for part in weights[0].parts}
    result = StoredLayer(
        QuantizedTensor.from_parts(parts, weights[0].spelling, (len(parts["data"]), *widths)),
        AUTO if all(layer.input_format for layer in layers) else None,
        origin=next(filter(None, (layer.origin for layer in layers)), None),
    )
    if any(layer.exact_values for layer in layers):
        readers = [layer.exact_values or layer.weight.dequantize for layer in layers]
        result.exact_values = lambda: torch.cat([read() for read in readers])
    return result
