"""What offloading has done to a model's weights, and lending weights to a device for a while."""

import contextlib
import functools
from collections.abc import Callable, Iterator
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


def _offloading_hooks(module: nn.Module) -> list[Any]:
    """Those of accelerate's hooks that take the module's weights away between calls."""
    return [hook for hook in private.accelerate_hooks(module) if getattr(hook, "offload", False)]


def offloading_of(model: nn.Module) -> dict[nn.Module, Offloading]:
    """Each module whose weights a hook of diffusers or accelerate moves."""
    found = {}
    for module in model.modules():
        if (group := private.offload_group(module)) is not None:
            how = Offloading("memory" if group.stream is None else "stream", group.onload_device)
            if group.offload_to_disk_path is not None:
                how = how._replace(kind="disk")
            found.update({inner: how for member in group.modules for inner in member.modules()})
        for hook in _offloading_hooks(module):
            never_loaded = any(device.type == "meta" for device in hook.original_devices.values())
            how = Offloading("disk" if never_loaded else "sequential", torch.device(hook.execution_device))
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
            for hook in _offloading_hooks(module):
                hook.detach_hook(module)
                hook.weights_map = None  # so that the hook makes a new one
                later.callback(hook.init_hook, module)
        yield


@contextlib.contextmanager
def lent_to(device: torch.device, module: nn.Module) -> Iterator[None]:
    """Within the block, the module has copies on `device` of the tensors that are on the CPU."""
    is_due = device.type != "cpu"
    with _replacing(
        module, lambda _, tensor: tensor.detach().to(device) if is_due and tensor.is_cpu else None
    ):
        yield


@contextlib.contextmanager
def offloaded_values(model: nn.Module) -> Iterator[None]:
    """Within the block, modules hold the tensors that accelerate's hooks have taken away."""
    kinds = offloading_of(model)
    with contextlib.ExitStack() as later:
        for module in model.modules():
            for hook in _offloading_hooks(module):
                if kinds[module].kind == "sequential":
                    later.enter_context(_replacing(module, functools.partial(_kept_by, hook)))
        yield


def _kept_by(hook: Any, name: str, tensor: Tensor) -> Tensor | None:
    value = hook.weights_map.get(name) if tensor.is_meta else None
    return None if value is None else value.detach().to(tensor.dtype)  # the model may have been cast since


@contextlib.contextmanager
def _replacing(module: nn.Module, value_of: Callable[[str, Tensor], Tensor | None]) -> Iterator[None]:
    """Within the block, each parameter and buffer has the value that its name gives, unless that is None."""
    places: list[tuple[Any, str, Tensor, str]] = [
        (table, name, tensor, f"{path}.{name}".lstrip("."))
        for path, owner in module.named_modules()
        for table in (owner._parameters, owner._buffers)
        for name, tensor in table.items()
        if tensor is not None
    ]
    replaced = []
    try:
        for table, name, tensor, path in places:
            if (value := value_of(path, tensor)) is not None:
                replaced.append((table, name, tensor))
                table[name] = nn.Parameter(value, False) if isinstance(tensor, nn.Parameter) else value
        yield
    finally:
        for table, name, tensor in replaced:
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
