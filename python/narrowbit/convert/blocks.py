"""A model's repeated blocks, found by its structure alone.

A stack is a list of modules, or attributes that are numbered alike. Its members are blocks, unless they
only group further stacks, as the stages of a UNet do. A stack may have a single member.
"""

import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from torch import nn

# A stage may project into and out of its blocks. With more layers than that it computes by itself.
_MOST_LAYERS_OF_A_STAGE = 2


@dataclass(frozen=True)
class Block:
    """A member of a stack. `name` is its path from the root."""

    name: str
    module: nn.Module
    is_stage: bool = False
    """Whether it groups other blocks."""


def find_blocks(root: nn.Module) -> list[Block]:
    """The blocks within `root`, each once, in the model's order. None of them is within another."""
    return [block for block in find_blocks_and_stages(root) if not block.is_stage]


def find_blocks_and_stages(root: nn.Module) -> list[Block]:
    """As `find_blocks`, with the stages around the blocks too."""
    found: dict[nn.Module, Block] = {}

    def visit(module: nn.Module, prefix: str) -> None:
        members = _members(module)
        for name, child in module.named_children():
            if child in members:
                found.setdefault(child, Block(prefix + name, child, _is_stage(child)))
            if not is_layer(child) and (child not in found or found[child].is_stage):
                visit(child, f"{prefix}{name}.")

    visit(root, "")
    # A model without stacks may have one block: a child with two parts, such as attention and an MLP.
    return list(found.values()) or [
        Block(name, child)
        for name, child in root.named_children()
        if not _is_list(child) and sum(_matrices(part) > 1 for part in child.children()) > 1
    ]


def is_conv1d(module: nn.Module) -> bool:
    """Whether this is GPT-2's linear layer, whose weight is transposed."""
    return type(module) is getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)


def is_layer(module: nn.Module) -> bool:
    """Whether this is one linear layer, or an adapter around one."""
    if (adapted := module._modules.get("base_layer")) is not None:
        return is_layer(adapted)
    return isinstance(module, nn.Linear) or is_conv1d(module)


def layers_in(module: nn.Module) -> Iterator[nn.Module]:
    """The linear layers within a module, in its order. An adapter counts as the layer that it wraps."""
    if is_layer(module):
        yield module
    else:
        for child in module.children():
            yield from layers_in(child)


def _is_list(module: nn.Module) -> bool:
    return isinstance(module, nn.ModuleList) or type(module).forward is nn.Sequential.forward


def _matrices(module: nn.Module) -> int:
    if (adapted := module._modules.get("base_layer")) is not None:
        return _matrices(adapted)
    own = is_layer(module) or any(parameter.ndim >= 2 for parameter in module.parameters(recurse=False))
    return own + sum(map(_matrices, module.children()))


def _members(module: nn.Module) -> set[nn.Module]:
    """The children that stand in a stack, and are more than a wrapper around one layer."""
    listed = isinstance(module, nn.ModuleList | nn.Sequential)
    alike = defaultdict(list)
    for name, child in module._modules.items():
        if child is None or is_layer(child) or _is_list(child) or isinstance(child, nn.ModuleDict):
            continue
        if listed or name[-1].isdigit():
            alike[type(child), "" if listed else re.sub(r"\d+$", "", name)].append(child)
    members = set()
    for group in alike.values():
        # Among bare layers, a module that stands alone is one more step.
        if len(group) > 1 or (listed and not any(map(is_layer, module.children()))):
            members |= {
                child for child in group if _matrices(child) > (0 if listed and len(group) > 1 else 1)
            }
    return members


def _is_stage(module: nn.Module) -> bool:
    """Whether nearly all of its layers are in stacks of one kind each."""
    stacks = [
        stack
        for stack in module.modules()
        if _is_list(stack) and len({type(child) for child in stack.children()}) == 1 and _members(stack)
    ]
    stacked = {layer for stack in stacks for layer in layers_in(stack)}
    return bool(stacks) and len(set(layers_in(module)) - stacked) <= _MOST_LAYERS_OF_A_STAGE
