"""The layers that keep their precision, told by where they stand in the model."""

from collections import Counter
from typing import Any

from torch import nn

from narrowbit.convert.blocks import find_blocks_and_stages, is_conv1d, is_layer, layers_in
from narrowbit.convert.code import attends

EMBEDDER, HEAD, MODULATION = "input embedder", "output head", "modulation"


def roles_in(root: nn.Module) -> dict[nn.Module, str]:
    """The embedders, heads and modulation layers within `root`.

    Embedders and heads lie outside the blocks. A model without blocks has only the heads that it declares.
    """
    roles = {}
    if found := find_blocks_and_stages(root):
        inside = {layer for block in found for layer in layers_in(block.module)}
        widths = Counter(_sizes(layer)[0] for layer in inside)
        roles = _outer_roles(root, inside, max(widths, key=lambda size: (widths[size], -size), default=0))
    for block in [each.module for each in found if not each.is_stage] or [root]:
        roles.update(dict.fromkeys(_modulation_in(block), MODULATION))
    roles.update(dict.fromkeys(_declared_heads(root), HEAD))
    return {inner: role for layer, role in roles.items() for inner in layer.modules()}


def _sizes(layer: Any) -> tuple[int, int]:
    """A layer's numbers of inputs and outputs."""
    layer = getattr(layer, "base_layer", layer)
    return (layer.nx, layer.nf) if is_conv1d(layer) else (layer.in_features, layer.out_features)


def _is_several(size: int, width: int) -> bool:
    return 0 < width < size and size % width == 0


def _outer_roles(root: nn.Module, inside: set[nn.Module], width: int) -> dict[nn.Module, str]:
    """All of these keep their precision, so the order and the sizes only choose the report's word."""
    alone = {layers[0] for module in root.children() if len(layers := list(layers_in(module))) == 1}
    roles, layers = {}, list(layers_in(root))
    last_inside = max((at for at, layer in enumerate(layers) if layer in inside), default=-1)
    for at, layer in enumerate(layers):
        inputs, outputs = _sizes(layer)
        if layer in inside:
            continue
        if layer in alone and layer not in root.children() and _is_several(outputs, width):
            roles[layer] = MODULATION
        elif at > last_inside:
            roles[layer] = EMBEDDER if inputs != width == outputs else HEAD
        else:
            is_final = inputs == width > outputs != _sizes(layers[at + 1])[0]
            roles[layer] = HEAD if is_final else EMBEDDER
    return roles


def _modulation_in(block: nn.Module) -> list[nn.Module]:
    """The layers that make a block's scales, shifts and gates from the conditioning.

    They form a branch that gives several vectors of the block's width, which no layer takes.
    """
    layers = list(layers_in(block))
    if len(layers) == 1 and sum(isinstance(child, nn.Conv2d | nn.Conv3d) for child in block.children()) > 1:
        return layers  # the tokens go through the convolutions
    found = []
    for branch in block.children():
        own = [] if is_layer(branch) else list(layers_in(branch))
        if own and own == layers:  # the block only wraps this one
            return _modulation_in(branch)
        if not own or any(map(attends, branch.modules())):
            continue
        inputs, outputs = _sizes(own[0])[0], _sizes(own[-1])[1]
        comes_back = any(_sizes(layer)[1] == inputs for layer in own)
        widths = {_sizes(layer)[0] for layer in layers if layer not in own}
        following = [_sizes(layer)[0] for layer in layers[layers.index(own[-1]) + 1 :][:1]]
        # A gated activation halves the width.
        is_taken = any(outputs == size or (outputs == 2 * size and size > inputs) for size in following)
        if not comes_back and not is_taken and any(_is_several(outputs, width) for width in widths):
            found += own
    return found


def _declared_heads(root: nn.Module) -> list[nn.Module]:
    """The layers that share an embedding's weight, or that transformers or timm calls the head."""
    modules: list[Any] = list(root.modules())
    tied = {id(module.weight) for module in modules if isinstance(module, nn.Embedding)}
    heads = [
        module for module in modules if is_layer(module) and id(module._parameters.get("weight")) in tied
    ]
    for module in modules:
        if hasattr(type(module), "get_output_embeddings"):
            heads.append(module.get_output_embeddings())
        if hasattr(type(module), "get_classifier") and hasattr(module, "pretrained_cfg"):
            heads.append(module.get_classifier())
    return [head for head in heads if isinstance(head, nn.Module)]
