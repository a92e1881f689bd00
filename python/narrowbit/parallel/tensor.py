"""Tensor parallelism: each rank keeps a slice of a layer's codes and scales.

Only a slice of eight-bit codes that ends within a turned run is rounded again.
"""

import fnmatch
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import _functional_collectives as collectives

from narrowbit import _C
from narrowbit.convert.survey import why_not_plain
from narrowbit.layers.linear import CORRECTION, QuantizedLinear, pack_as
from narrowbit.layers.mapped_linear import MappedLinear
from narrowbit.ops.formats import parse
from narrowbit.ops.quantized import QuantizedTensor, quantize
from narrowbit.ops.storage import geometry

# transformers' styles, by the axis of the weight that they split.
_AXES = {"colwise": 0, "rowwise": 1}
# These take and give whole tensors, so a module that stays whole has the same results.
_WHOLE = (
    "colwise_gather_output", "colwise_rep", "rowwise_split_input", "rowwise_rep", "embedding_rowwise",
    "replicated_with_grad_allreduce",
)  # fmt: skip
_HEAD_COUNTS = ("num_attention_heads", "num_key_value_heads")


@dataclass(frozen=True)
class _Slice:
    """One rank's equal share of an axis."""

    axis: int
    rank: int
    ranks: int

    def of(self, tensor: Tensor) -> Tensor:
        return (
            tensor.detach()
            .tensor_split(self.ranks, self.axis)[self.rank]
            .clone(memory_format=torch.contiguous_format)
        )


class _SumOverRanks:
    """A forward hook for a layer that gives partial sums."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group

    def __call__(self, _layer: nn.Module, _args: object, output: Tensor) -> Tensor:
        total: Tensor = collectives.wait_tensor(collectives.all_reduce(output, "sum", self._group))  # type: ignore[no-untyped-call]
        return total


def _require_divisible(name: str, layer: Any, share: _Slice) -> None:
    step = 1
    if isinstance(layer, MappedLinear) and share.axis == 1:
        raise ValueError(f"{name} reorders its inputs or changes their signs, so they cannot be split")
    if isinstance(layer, QuantizedLinear):
        format = geometry(layer.spelling)
        columns = format.block_columns, format.codes_per_byte
        step = max((format.block_rows, 1) if share.axis == 0 else columns)
    size = (layer.out_features, layer.in_features)[share.axis]
    if size % (step * share.ranks):
        raise ValueError(
            f"{name} has {size} {('output', 'input')[share.axis]} features;"
            f" expected {share.ranks} ranks' equal shares of whole blocks of {step}"
        )
    if _cuts_a_turn(layer, share) and geometry(layer.spelling).codes_per_byte > 1:
        raise ValueError(
            f"{name} is turned in runs of {layer.hadamard}, and a rank's share is {size // share.ranks} input"
            " features; expected whole runs. Optimize with a hadamard that divides the share, or shard first"
        )


def _cuts_a_turn(layer: Any, share: _Slice) -> bool:
    turn = layer.hadamard if isinstance(layer, QuantizedLinear) and share.axis == 1 else None
    return turn is not None and layer.in_features // share.ranks % turn != 0


def _slice_codes(layer: QuantizedLinear, share: _Slice) -> None:
    whole = layer.quantized.unpack()
    if _cuts_a_turn(layer, share):
        values = share.of(whole.dequantize())
        format = parse(whole.spelling)._replace(hadamard=_C.default_hadamard(values.shape[1]) or None)
        layer.set_weight(pack_as(quantize(values, format.spelling), layer.layout))
        return
    shape = list(whole.shape)
    shape[share.axis] //= share.ranks
    parts = {
        name: part.clone() if name != "data" and part.shape[share.axis] == 1 else share.of(part)
        for name, part in whole.parts.items()
    }
    layer.set_weight(pack_as(QuantizedTensor.from_parts(parts, whole.spelling, shape), layer.layout))


def _slice_layer(layer: nn.Linear, share: _Slice) -> None:
    names = ["weight"]
    if isinstance(layer, QuantizedLinear):
        _slice_codes(layer, share)
        names = [CORRECTION[share.axis]]
    if share.axis == 0:
        layer.out_features //= share.ranks
        names.append("bias")
    else:
        layer.in_features //= share.ranks
        if share.rank > 0:  # the sum must hold the bias once
            layer.register_parameter("bias", None)
    for name in names:
        if (parameter := layer._parameters[name]) is not None:
            layer.register_parameter(name, nn.Parameter(share.of(parameter), requires_grad=False))


def _styles_of(name: str, plan: Mapping[str, str]) -> list[str]:
    depth = name.count(".")
    return [
        style for glob, style in plan.items() if glob.count(".") == depth and fnmatch.fnmatchcase(name, glob)
    ]


def shard(
    model: nn.Module, plan: Mapping[str, str] | None = None, *, group: dist.ProcessGroup | None = None
) -> None:
    """Leaves each rank with its share of a model's linear layers, in place. Call it on every rank.

    A layer that cannot be split raises a ValueError before anything changes.

    Args:
        model: The same on every rank. Its layers may be quantized or not.
        plan: Globs over module names, each with "colwise" or "rowwise". Defaults to transformers' `tp_plan`.
        group: None is the default group.
    """
    if not (plan := plan or getattr(model, "tp_plan", None)):
        raise ValueError(f"plan is missing, and {type(model).__name__} has no tp_plan")
    if "narrowbit_shares" in vars(model) or vars(model).get("_device_mesh") is not None:
        raise ValueError("model is already sharded")
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    config: Any = getattr(model, "config", None)
    config = config.get_text_config() if hasattr(config, "get_text_config") else config
    for key in _HEAD_COUNTS:
        if (heads := getattr(config, key, None) or 0) % ranks:
            raise ValueError(f"the model's {key} is {heads}; expected a multiple of the {ranks} ranks")

    for name, _ in model.named_parameters():
        if any(style not in _WHOLE for style in _styles_of(name, plan)):
            raise ValueError(f"plan splits the parameter {name}; expected only linear layers")
    shares = {}
    for name, module in model.named_modules():
        styles = _styles_of(name, plan)
        if not styles or styles[0] in _WHOLE:
            continue
        if styles[0] not in _AXES or not isinstance(module, nn.Linear):
            raise ValueError(
                f"{name} is a {type(module).__name__} in style {styles[0]!r};"
                " expected a colwise or rowwise nn.Linear"
            )
        if reason := why_not_plain(module):
            raise ValueError(f"{name} cannot be split: {reason}")
        shares[module] = _Slice(_AXES[styles[0]], rank, ranks)
        _require_divisible(name, module, shares[module])
    if not shares:
        raise ValueError("plan names no linear layer of the model")

    for layer, share in shares.items():
        _slice_layer(layer, share)
        if share.axis == 1:
            layer.register_forward_hook(
                _SumOverRanks(group or dist.distributed_c10d._get_default_group()), prepend=True
            )
    vars(model)["narrowbit_shares"] = ranks
