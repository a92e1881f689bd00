"""`NarrowbitConfig`: what transformers and diffusers take as a `quantization_config`."""

import copy
import enum
import inspect
import json
from collections.abc import Iterator, Mapping
from typing import Any, Self

from torch import nn

from narrowbit.checkpoint.files import MANIFEST_KEY
from narrowbit.convert.optimize import optimize

_GLOBS = ("skip", "include")


class Method(enum.StrEnum):
    """Both libraries name their methods by such an enum."""

    NARROWBIT = MANIFEST_KEY


class NarrowbitConfig:
    """Has `from_pretrained` optimize a model as it loads, a layer at a time.

    It takes the keyword arguments of `optimize`, but for `dry_run`. With `example_inputs`, the float model
    is loaded whole first.
    """

    quant_method = Method.NARROWBIT

    def __init__(self, **options: Any) -> None:
        known = inspect.signature(optimize).parameters.keys() - {"model", "dry_run"}
        if unknown := options.keys() - known:
            raise TypeError(
                f"NarrowbitConfig has no argument {min(unknown)!r}; expected any of {sorted(known)}"
            )
        for name in options.keys() & _GLOBS:
            options[name] = [options[name]] if isinstance(options[name], str) else list(options[name])
        if options.get("example_inputs") is None:  # a bad value should not wait for a download
            optimize(nn.Module(), **{name: each for name, each in options.items() if name not in _GLOBS})
        self.options = options
        self.saved: dict[str, Any] = {}
        """What config.json says of a folder that narrowbit wrote."""

    @classmethod
    def from_dict(cls, config: Mapping[str, Any]) -> Self:
        """The inverse of `to_dict`."""
        entries = {name: each for name, each in config.items() if name != "quant_method"}
        if "version" not in entries:
            return cls(**entries)
        self = cls()
        self.saved = entries
        return self

    def to_dict(self) -> dict[str, Any]:
        """As config.json has it. Examples are left out."""
        options = {name: each for name, each in self.options.items() if name != "example_inputs"}
        return dict(
            json.loads(json.dumps({"quant_method": MANIFEST_KEY, **options, **self.saved}, default=str))
        )

    def for_component(self, name: str) -> Self:
        """For a pipeline's denoiser, whose name the globs may start with, as in `optimize`."""
        own = copy.copy(self)
        own.options = self.options | {
            key: ["*" if glob == name else glob.removeprefix(f"{name}.") for glob in self.options[key]]
            for key in self.options.keys() & _GLOBS
        }
        return own

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return iter(self.to_dict().items())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, NarrowbitConfig) and self.to_dict() == other.to_dict()

    def __repr__(self) -> str:
        entries = (f"{name}={each!r}" for name, each in self if name != "quant_method")
        return f"NarrowbitConfig({', '.join(entries)})"
