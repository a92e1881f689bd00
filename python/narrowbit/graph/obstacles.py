"""What keeps a call of a block from being captured."""

import enum
import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from narrowbit import private
from narrowbit.graph.call import Call
from narrowbit.layers.attention import current_recipe

_PLAIN = (type(None), bool, int, float, str, slice, enum.Enum, torch.dtype, torch.device)
_TENSORS = (Tensor, nn.Parameter)


class ObstacleError(Exception):
    """Says why a call runs uncaptured."""


def is_ours(thing: object) -> bool:
    """Whether narrowbit defines this function, or this object's class."""
    if isinstance(thing, functools.partial):
        thing = thing.func
    return str(getattr(thing, "__module__", "")).startswith("narrowbit.")


@dataclass
class Situation:
    """Describes a call, so that like ones are known."""

    setting: list[object] = field(default_factory=list)
    """The types of the block's modules and of its arguments, and PyTorch's modes."""
    shapes: list[torch.Size] = field(default_factory=list)
    strides: list[tuple[int, ...]] = field(default_factory=list)


def examine(call: Call, anywhere: bool) -> Situation:
    """Describes a call that may be captured. The cheapest checks come first.

    Raises:
        ObstacleError: It may not.
    """
    situation, tensors = Situation(), list[Tensor]()
    arguments = [*call.args, *call.kwargs.values()]
    if (loan := call.loan) is not None:
        lent = loan.stand_in.past, loan.stand_in.position, loan.stand_in.pages
        arguments = [lent if value is loan.cache else value for value in arguments]
    _read_arguments(arguments, situation.setting, tensors)
    if loan is not None and tensors:
        # Prompts and single tokens each have their own count of sizes.
        situation.setting.append(tensors[0].shape[1:2] == (1,))
        # So have the pages of `generate` and those of continuous batching.
        situation.setting.append(loan.stand_in.pages and loan.stand_in.pages.keys.stride())
    on_cuda = any(tensor.is_cuda for tensor in tensors)
    if not (on_cuda or (anywhere and any(tensor.is_cpu for tensor in tensors))):
        raise ObstacleError("its inputs are not on a CUDA device")
    if on_cuda and torch.cuda.is_current_stream_capturing():
        raise ObstacleError("a CUDA graph was being recorded before the block had run at this size")
    for mode in private.function_modes():
        if not is_ours(mode):
            raise ObstacleError(f"it runs within {type(mode).__name__}, which must see each call")
    for tensor in tensors:
        _check_tensor(tensor)
        situation.shapes.append(tensor.shape)
        situation.strides.append(tensor.stride())
    _read_modules(call.block, situation.setting)
    autocast = torch.is_autocast_enabled("cuda" if on_cuda else "cpu")
    situation.setting += autocast, torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    situation.setting.append(current_recipe())
    return situation


def _read_arguments(values: Iterable[Any], setting: list[object], tensors: list[Tensor]) -> None:
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
            setting += value.dtype, value.device, value.ndim
        elif isinstance(value, tuple | list | dict):
            _read_arguments(value.values() if isinstance(value, dict) else value, setting, tensors)
        elif isinstance(value, _PLAIN):
            setting.append(type(value))
        else:
            raise ObstacleError(f"a graph cannot take the {type(value).__name__} that it is passed")


def _check_tensor(tensor: Tensor) -> None:
    if type(tensor) not in _TENSORS or tensor.is_nested or tensor.layout != torch.strided:
        raise ObstacleError("a weight or an input is nested, sparse or of a subclass of Tensor")
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ObstacleError("gradients are on: call the model within torch.no_grad()")


def why_observed(module: nn.Module, idle: Callable[[str], bool] = bool) -> str | None:
    """What of another's runs with a module's forward.

    `idle` says, by the name of the output, which of transformers' collecting hooks do not count.
    """
    for hook in private.hooks(module):
        if (output := private.collected_by(hook)) is None or not idle(output):
            return "a module within it has a hook"
    if "forward" in vars(module) and not is_ours(module.forward):
        return "a module within it has had its forward replaced, as offloading does"
    return None


def _is_checked_at_each_call(output: str) -> bool:
    """See `private.collects_within_blocks`."""
    return "hidden_states" not in output


def _read_modules(block: nn.Module, setting: list[object]) -> None:
    pending = [block]
    while pending:
        module = pending.pop()
        # The block's own hooks run around its forward.
        if module is not block and (reason := why_observed(module, _is_checked_at_each_call)):
            raise ObstacleError(reason)
        for parameter in module._parameters.values():
            if parameter is not None:
                _check_tensor(parameter)
        setting += type(module), type(vars(module).get("processor"))
        pending += [child for child in module._modules.values() if child is not None]
