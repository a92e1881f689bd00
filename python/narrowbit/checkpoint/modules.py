"""A live model as checkpoints see it: its parts, their names, and the states in which it cannot be used."""

import re
from typing import Any

from torch import Tensor, nn

from narrowbit.convert.offloading import offloading_of
from narrowbit.convert.survey import roots_of
from narrowbit.layers.experts import QuantizedExperts
from narrowbit.layers.linear import QuantizedLinear

# What torch.compile and activation checkpointing put between a module and its parent.
_WRAPPERS = re.compile(r"(^|(?<=\.))(_orig_mod|_checkpoint_wrapped_module)(\.|$)")


def plain_name(name: str) -> str:
    """A module's or a tensor's name as it is without wrappers."""
    return _WRAPPERS.sub("", name).removesuffix(".")


def modules_of(model: nn.Module) -> dict[str, nn.Module]:
    """Every module under each of its plain names. A wrapper gives way to what it wraps."""
    return {plain_name(name): each for name, each in model.named_modules(remove_duplicate=False)}


def state_of(model: nn.Module) -> dict[str, Tensor]:
    """The model's own parameters and persistent buffers, under their plain names."""
    return {plain_name(name): each for name, each in model.state_dict(keep_vars=True).items()}


def parts_of(model: Any) -> dict[str, nn.Module]:
    """A module under the empty name, or a pipeline's denoisers under theirs."""
    parts = {name: modules_of(root)[""] for name, root in roots_of(model)[0].items()}
    if not parts:
        raise ValueError(f"{type(model).__name__} has no denoiser; pass one of its modules")
    return parts


def remove_modules(model: nn.Module, names: list[str]) -> None:
    """Leaves None in place of optional modules, as their parents' constructors do."""
    modules = modules_of(model)
    for name in names:
        owner, _, attribute = name.rpartition(".")
        if not name or name not in modules:
            raise ValueError(f"the checkpoint names a module {name!r}, which the model lacks")
        setattr(modules[owner], attribute, None)


def recipe_of(module: nn.Module) -> str | None:
    """The recipe that `optimize` gave an attention module."""
    return getattr(vars(module).get("narrowbit_attention"), "recipe", None)


def is_optimized(model: nn.Module) -> bool:
    """Whether any part of the model runs on narrowbit."""
    return any(
        isinstance(each, QuantizedLinear | QuantizedExperts) or recipe_of(each) for each in model.modules()
    )


def is_sharded(model: nn.Module) -> bool:
    """Whether `parallel.shard` or transformers has split the model across ranks."""
    return any(
        "narrowbit_shares" in vars(each) or vars(each).get("_device_mesh") is not None
        for each in model.modules()
    )


def require_whole(model: nn.Module, *, writing: bool) -> None:
    """Refuses a model whose tensors are not all there to be read, or to be written."""
    action = "load" if writing else "save"
    if is_sharded(model):
        raise ValueError(f"model holds only this rank's share; {action} before sharding")
    # The hooks' copies equal the tensors, but would undo a write to them.
    harmless = ("memory",) if writing else ("memory", "stream", "sequential")
    if any(how.kind not in harmless for how in offloading_of(model).values()):
        raise ValueError(f"model is offloaded; {action} before offloading")
