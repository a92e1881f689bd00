"""The `torch.compile` back end."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from narrowbit import _C, private
from narrowbit.graph.direct import calling_directly
from narrowbit.graph.lowering import INDUCTOR_OPTIONS, lower


def generate(
    module: GraphModule,
    example_inputs: Sequence[Any],
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """Inductor's code for a graph that holds our operators."""
    # Inductor's cache does not notice that a custom operator has changed.
    tag = f"{torch.compiler.config.cache_key_tag}narrowbit-{_C.version()}"
    with torch.compiler.config.patch(cache_key_tag=tag), calling_directly():  # type: ignore[attr-defined]
        return private.inductor(mode, INDUCTOR_OPTIONS | (options or {}))(module, example_inputs)


def backend(
    module: GraphModule,
    example_inputs: Sequence[Any],
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """`torch.compile(model, backend="narrowbit")`: our rewrites, then Inductor with `mode` or `options`."""
    return generate(lower(module), example_inputs, mode, options)
