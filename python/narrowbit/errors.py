"""The package's exception, and checks of arguments' types."""

import torch


class UnsupportedError(RuntimeError):
    """A valid call that no kernel takes. The message gives each kernel's reason."""


def require_tensors(**arguments: object) -> None:
    """Raises a TypeError that names the first argument that is not a dense tensor."""
    for name, value in arguments.items():
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
        if value.is_nested or value.layout != torch.strided:
            raise TypeError(f"{name} must be a dense tensor, not a nested or sparse one")


def allow_tensors(**arguments: object) -> None:
    """As `require_tensors`, for arguments that may be None."""
    require_tensors(**{name: value for name, value in arguments.items() if value is not None})


def require_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    """Raises a ValueError that lists the choices."""
    if value not in choices:
        raise ValueError(f"{name} is {value!r}; expected one of {', '.join(map(repr, choices))}")
