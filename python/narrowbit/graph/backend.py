"""The `torch.compile` back end."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

import narrowbit
from narrowbit.graph.lowering import lower
from narrowbit.graph.passes import nodes


def backend(
    module: GraphModule,
    example_inputs: Sequence[Any],
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """`torch.compile(model, backend="narrowbit")`: our rewrites, then Inductor with `mode` or `options`."""
    needs_gradients = any(getattr(nodes.value(node), "grad_fn", None) for node in module.graph.nodes)
    inductor = torch._TorchCompileInductorWrapper(mode, options, None)  # type: ignore[no-untyped-call]
    # Inductor's cache does not notice that a custom operator has changed.
    tag = f"{torch.compiler.config.cache_key_tag}narrowbit-{narrowbit.__version__}"
    with torch.compiler.config.patch(cache_key_tag=tag):  # type: ignore[attr-defined]
        compiled: Callable[..., Any] = inductor(lower(module), example_inputs)
    if needs_gradients:
        return compiled

    # Our operators refuse a backward pass in Python, which would take a third of their host time.
    def run(*inputs: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return compiled(*inputs)

    return run
