"""What offloading has done to a model's weights, and lending weights to a device for a while."""

import contextlib
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from narrowbit import private


class Offloading(NamedTuple):
    """How a module's weights reach the device that it runs on."""

    kind: Literal["memory", "stream", "sequential", "disk"]
    """But for "memory", hooks keep a table of the weights, and restore them from it."""
    device: torch.device


def offloading_of(model: nn.Module) -> dict[nn.Module, Offloading]:
    """Each module whose weights a hook of diffusers or accelerate moves."""
    found = {}
    for module in model.modules():
        if (group := private.offload_group(module)) is not None:
            how = Offloading("memory" if group.stream is None else "stream", group.onload_device)
            if group.offload_to_disk_path is not None:
                how = how._replace(kind="disk")
            found.update({inner: how for member in group.modules for inner in member.modules()})
        for hook in private.accelerate_hooks(module):
            if getattr(hook, "offload", False):
                never_loaded = any(device.type == "meta" for device in hook.original_devices.values())
                how = Offloading(
                    "disk" if never_loaded else "sequential", torch.device(hook.execution_device)
                )
                found.update(dict.fromkeys(module.modules() if hook.place_submodules else [module], how))
    return found


@contextlib.contextmanager
def weights_at_hand(model: nn.Module) -> Iterator[None]:
    """Within the block, a diffusers model's parameters hold their values, and may be added or replaced.

    Its weights must not be on disk.
    """
    with contextlib.ExitStack() as later:
        later.callback(private.regroup, model)
        for module in model.modules():
            for hook in private.accelerate_hooks(module):
                if getattr(hook, "offload", False):
                    hook.detach_hook(module)
                    hook.weights_map = None  # so that the hook makes a new one
                    later.callback(hook.init_hook, module)
        yield


@contextlib.contextmanager
def lent_to(device: torch.device, module: nn.Module) -> Iterator[None]:
    """Within the block, the module has copies on `device` of the tensors that are on the CPU."""
    tables: list[Any] = [table for each in module.modules() for table in (each._parameters, each._buffers)]
    places = [
        (table, name, tensor)
        for table in tables
        for name, tensor in table.items()
        if tensor is not None and tensor.is_cpu and device.type != "cpu"
    ]
    try:
        for table, name, tensor in places:
            copy = tensor.detach().to(device)
            table[name] = nn.Parameter(copy, False) if isinstance(tensor, nn.Parameter) else copy
        yield
    finally:
        for table, name, tensor in places:
            table[name] = tensor


@contextlib.contextmanager
def running_on(devices: dict[nn.Module, torch.device]) -> Iterator[None]:
    """Within the block, these modules of a model on the CPU each visit their device for each call.

    A module that another of them calls stays on that one's device.
    """
    visit, visitor = contextlib.ExitStack(), list[nn.Module]()

    def moved(value: Any, device: torch.device) -> Any:
        """A container with nothing to move stays the same object, which the module may be meant to fill."""
        if all(leaf.device.type == device.type for leaf in tree_leaves(value) if isinstance(leaf, Tensor)):
            return value
        return tree_map_only(Tensor, lambda tensor: tensor.to(device), value)

    def arrive(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        visitor.append(module)
        if len(visitor) > 1:
            return None
        device = devices[module]
        visit.enter_context(lent_to(device, module))
        return tuple(moved(each, device) for each in args), {
            k: moved(each, device) for k, each in kwargs.items()
        }

    def leave(module: nn.Module, args: object, output: Any) -> Any:
        visitor.pop()
        if visitor:
            return None
        visit.close()
        return moved(output, torch.device("cpu"))

    with contextlib.ExitStack() as hooks, visit:
        for module in devices:
            hooks.enter_context(module.register_forward_pre_hook(arrive, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(leave, prepend=True))
        yield
