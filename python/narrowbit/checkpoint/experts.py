"""Matching stored stacks of experts with a model's modules."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import nn

from narrowbit.checkpoint.contents import Contents, Stack, StoredExperts, StoredLayer, prefix_of
from narrowbit.checkpoint.rows import rows_of, without_input_map
from narrowbit.convert.stacks import Source, expert_count, source_of
from narrowbit.layers.experts import STACKS, QuantizedExperts, reshaped
from narrowbit.layers.settings import AUTO


def source_in(module: nn.Module | None) -> Source | None:
    """How a module holds experts that narrowbit can run, whether it is float or quantized."""
    if isinstance(module, QuantizedExperts):
        first, second = map(module.kind.shape, STACKS)
        names = "up_proj" if first[1] == second[2] else "gate_up_proj", "down_proj"
        return Source(names, (first, second), False, False, **module.arguments())
    source = source_of(module) if module is not None and expert_count(module) else None
    return source if isinstance(source, Source) else None


def fitting_source(modules: Mapping[str, nn.Module], name: str, stored: StoredExperts) -> Source:
    """That of the module which stored experts will replace. Raises if they cannot."""
    if (source := source_in(modules.get(name))) is None:
        raise ValueError(f"{name} holds quantized experts in the checkpoint, but not in the model")
    held = modules[name]._parameters
    for own, part, shape, stack, bias in zip(
        STACKS, source.names, source.shapes, stored.stacks, stored.biases, strict=True
    ):
        if stack.weight.shape != shape:
            raise ValueError(
                f"{prefix_of(name)}{part} has shape {list(stack.weight.shape)} in the checkpoint;"
                f" expected {list(shape)}"
            )
        expected = list(shape[:2]) if held.get(f"{part}_bias", held.get(f"{own}_bias")) is not None else None
        if (found := None if bias is None else list(bias.shape)) != expected:
            raise ValueError(
                f"{prefix_of(name)}{part}_bias is {found or 'absent'} in the checkpoint;"
                f" expected {expected or 'none'}"
            )
    return source


def _as_experts_take_it(name: str, stack: Stack, source: Source, index: int) -> StoredLayer:
    layer, shape = without_input_map(stack.layer), source.shapes[index]
    if stack.shape != shape:
        raise ValueError(f"{name} has shape {list(stack.shape)} in the checkpoint; expected {list(shape)}")
    if index == 0:
        rows = torch.arange(shape[0] * shape[1], device="cpu").view(shape[:2])
        layer = rows_of(layer, source.gate_first(rows).flatten())
    return replace(layer, weight=reshaped(layer.weight, shape), input_format=layer.input_format and AUTO)


def sort_stacks(modules: Mapping[str, nn.Module], contents: Contents) -> None:
    """Makes another tool's stacks into experts. Those of a module that narrowbit cannot run become floats."""
    stacks, tensors = contents.stacks, contents.tensors
    for owner in dict.fromkeys(name.rpartition(".")[0] for name in stacks):
        if (source := source_in(modules.get(owner))) is None:
            continue
        names = [prefix_of(owner) + name for name in source.names]
        if all(name in stacks and stacks[name].is_transposed == source.is_transposed for name in names):
            first, second = (
                _as_experts_take_it(name, stacks.pop(name), source, at) for at, name in enumerate(names)
            )
            gate_up, down = (tensors.pop(f"{name}_bias", None) for name in names)
            fits = gate_up is not None and gate_up.shape == source.shapes[0][:2]
            biases = source.gate_first(gate_up) if gate_up is not None and fits else gate_up, down
            contents.experts[owner] = StoredExperts((first, second), biases)
    while stacks:
        name, stack = stacks.popitem()
        floats = stack.layer.floats(contents.dtype).view(stack.shape)
        tensors[name] = floats.mT.contiguous() if stack.is_transposed else floats
        contents.floats_from.append(name)
