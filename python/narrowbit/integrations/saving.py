"""`save_pretrained` for optimized models, around each library's own.

A quantizer alone is not enough. Any part of a model may have been optimized without one, and the libraries
write over a folder's files one by one, so a failure would leave neither the old model nor the new.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from narrowbit import private
from narrowbit.checkpoint import files
from narrowbit.checkpoint.atomic import staged
from narrowbit.checkpoint.layouts.native import Encoded
from narrowbit.checkpoint.modules import is_optimized
from narrowbit.checkpoint.saving import encode_checked
from narrowbit.integrations.config import NarrowbitConfig

DIFFUSERS_FIXED = {"safe_serialization": True, "use_flashpack": False}
Dressing = Callable[[Any, NarrowbitConfig, Encoded, dict[str, Any]], contextlib.AbstractContextManager[Any]]


@contextlib.contextmanager
def holding(target: object, **attributes: object) -> Iterator[None]:
    """Gives an object these attributes within the block."""
    before = {name: vars(target)[name] for name in attributes if name in vars(target)}
    vars(target).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            vars(target).pop(name, None)
        vars(target).update(before)


def saves_our_layout(model: object) -> bool:
    """Whether this is a model whose `save_pretrained` has more to write than its library knows of."""
    return isinstance(model, nn.Module) and not private.saves_only_adapters(model) and is_optimized(model)


def require_fixed(arguments: Mapping[str, object], fixed: Mapping[str, object]) -> None:
    """Refuses an argument of `save_pretrained` that can have only the value in `fixed`."""
    for name in fixed.keys() & arguments.keys():
        if arguments[name] != fixed[name]:
            raise ValueError(f"{name} is {arguments[name]!r}, but an optimized model needs {fixed[name]!r}")


def wrap_save_pretrained(
    owner: Any, weights_name: str, dressed: Dressing, fixed: Mapping[str, object]
) -> None:
    """Makes a model class save our layout. A model that is not optimized is saved as before.

    Args:
        owner: The library's base class of models.
        weights_name: What it calls its safetensors file.
        dressed: Makes the model look to the library like one of our quantizer's. It gets the arguments too.
        fixed: Arguments that can have only this value.
    """
    original = owner.save_pretrained
    signature = inspect.signature(original)

    @functools.wraps(original)
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not saves_our_layout(self):
            return original(self, *args, **kwargs)
        arguments = dict(signature.bind(self, *args, **kwargs).arguments)
        arguments.update(arguments.pop("kwargs", {}))
        known: dict[str, Any] = {name: value for name, value in fixed.items() if name in signature.parameters}
        require_fixed(arguments := known | arguments, known)
        encoded, folder = encode_checked(self), Path(arguments["save_directory"])
        if arguments.get("push_to_hub"):
            arguments.setdefault("repo_id", folder.name)
        older = functools.partial(files.superseded_by, folder, weights_name, arguments.get("variant"))
        config = NarrowbitConfig.from_dict(encoded.quantization_config)
        with dressed(self, config, encoded, arguments), staged(folder, older) as stage:
            return original(**arguments | {"save_directory": str(stage)})

    owner.save_pretrained = save_pretrained
