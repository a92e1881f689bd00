"""What offloading has done to a model's weights."""

import contextlib
from collections.abc import Iterator
from typing import Literal, NamedTuple

import torch
from torch import nn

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
