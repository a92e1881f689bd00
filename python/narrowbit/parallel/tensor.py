"""Tensor parallelism: each rank keeps a slice of a layer's codes and scales, with no requantization.

A turned run cannot be cut. A rank whose share ends within one keeps the whole run, and fills its input
with zeros for the other ranks' columns.
"""

import fnmatch
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import _functional_collectives as collectives

from narrowbit.convert.survey import why_not_plain
from narrowbit.layers.linear import CORRECTION, QuantizedLinear, pack_as
from narrowbit.layers.mapped_linear import MappedLinear
from narrowbit.ops.quantized import QuantizedTensor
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
    """The part from `start` to `stop` of an axis of `size` features."""

    axis: int
    start: int
    stop: int
    size: int

    def of(self, tensor: Tensor) -> Tensor:
        """That part of a tensor, whose elements may each stand for several features."""
        start, stop = (end * tensor.shape[self.axis] // self.size for end in (self.start, self.stop))
        return (
            tensor.detach()
            .narrow(self.axis, start, stop - start)
            .clone(memory_format=torch.contiguous_format)
        )

    def in_whole(self, run: int) -> "_Slice":
        """The least slice around this one that cuts no run."""
        return replace(self, start=self.start - self.start % run, stop=self.stop + -self.stop % run)


@dataclass(frozen=True)
class _FillInput:
    """A forward pre-hook for a layer that keeps more columns than its share."""

    before: int
    after: int

    def __call__(self, _layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return (F.pad((*args, *kwargs.values())[0], (self.before, self.after)),), {}


class _SumOverRanks:
    """A forward hook for a layer that gives partial sums."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group

    def __call__(self, _layer: nn.Module, _args: object, output: Tensor) -> Tensor:
        total: Tensor = collectives.wait_tensor(collectives.all_reduce(output, "sum", self._group))  # type: ignore[no-untyped-call]
        return total


def _share_of(name: str, layer: nn.Linear, axis: int, rank: int, ranks: int) -> _Slice:
    """Raises a ValueError if the layer cannot be split equally."""
    step = 1
    if isinstance(layer, MappedLinear) and axis == 1:
        raise ValueError(f"{name} reorders its inputs or changes their signs, so they cannot be split")
    if isinstance(layer, QuantizedLinear):
        format = geometry(layer.spelling)
        columns = format.block_columns, format.codes_per_byte
        step = max((format.block_rows, 1) if axis == 0 else columns)
    size = (layer.out_features, layer.in_features)[axis]
    if size % (step * ranks):
        raise ValueError(
            f"{name} has {size} {('output', 'input')[axis]} features;"
            f" expected {ranks} ranks' equal shares of whole blocks of {step}"
        )
    return _Slice(axis, size // ranks * rank, size // ranks * (rank + 1), size)


def _slice_codes(layer: QuantizedLinear, share: _Slice) -> None:
    whole = layer.quantized.unpack()
    shape = list(whole.shape)
    shape[share.axis] = share.stop - share.start
    parts = {
        name: part.clone() if name != "data" and part.shape[share.axis] == 1 else share.of(part)
        for name, part in whole.parts.items()
    }
    layer.set_weight(pack_as(QuantizedTensor.from_parts(parts, whole.spelling, shape), layer.layout))


def _slice_layer(layer: nn.Linear, share: _Slice) -> None:
    names, is_first = ["weight"], share.start == 0
    if isinstance(layer, QuantizedLinear):
        kept = share.in_whole(layer.hadamard or 1) if share.axis == 1 else share
        if kept != share:
            fill = _FillInput(share.start - kept.start, kept.stop - share.stop)
            layer.register_forward_pre_hook(fill, with_kwargs=True)
        share = kept
        _slice_codes(layer, share)
        names = [CORRECTION[share.axis]]
    if share.axis == 0:
        layer.out_features = share.stop - share.start
        names.append("bias")
    else:
        layer.in_features = share.stop - share.start
        if not is_first:  # the sum must hold the bias once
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
        shares[module] = _share_of(name, module, _AXES[styles[0]], rank, ranks)
    if not shares:
        raise ValueError("plan names no linear layer of the model")

    for layer, share in shares.items():
        _slice_layer(layer, share)
        if share.axis == 1:
            layer.register_forward_hook(
                _SumOverRanks(group or dist.distributed_c10d._get_default_group()), prepend=True
            )
    vars(model)["narrowbit_shares"] = ranks
