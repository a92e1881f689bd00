"""Changes to a model, each of which can be undone."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import astuple
from typing import Any

import torch
from torch import nn

from narrowbit.convert.distributed import style_and_mesh, wrap_again
from narrowbit.layers.attention import run_within
from narrowbit.layers.linear import QuantizedLinear
from narrowbit.layers.settings import AttentionSettings


class Changes(ExitStack):
    """Undoes its changes when the block ends, unless `keep` was called."""

    def keep(self) -> None:
        """Makes the changes so far final."""
        self.pop_all()

    def _remember(self, target: Any) -> None:
        kind, state = type(target), dict(vars(target))
        parameters = dict(state.get("_parameters", {}))

        def restore() -> None:
            target.__class__ = kind
            vars(target).clear()
            vars(target).update(state)
            if "_parameters" in state:
                state["_parameters"].clear()
                state["_parameters"].update(parameters)

        self.callback(restore)

    def _set(self, target: Any, **attributes: Any) -> None:
        self._remember(target)
        vars(target).update(attributes)

    def install_layer(self, module: nn.Module, layer: QuantizedLinear) -> None:
        """Turns an `nn.Linear` or a `Conv1D` into `layer`."""
        self._remember(module)
        parallel = style_and_mesh(module)
        layer.install_in(module)
        if parallel is not None:
            wrap_again(module, *parallel)

    def adapt_parents(self, model: nn.Module) -> None:
        """Fits the modules around quantized layers to them. Call it after installing the layers."""
        for parent in model.modules():
            # PyTorch's fast paths for these would read the weights and call no layer.
            if isinstance(parent, nn.TransformerEncoderLayer) and _has_quantized_layer(parent):
                self._set(parent, activation_relu_or_gelu=0)
            if isinstance(parent, nn.TransformerEncoder) and _has_quantized_layer(parent):
                self._set(parent, use_nested_tensor=False)

    def scope_attention(self, module: nn.Module, settings: AttentionSettings) -> None:
        """Catches the calls of PyTorch's attention within `module`'s forward."""
        self._manage_forward(module)
        self._set(module, narrowbit_attention=settings, narrowbit_scope=settings)

    def register_attention(self, module: nn.Module, settings: AttentionSettings) -> None:
        """Points a transformers module at narrowbit through that library's attention interface."""
        from narrowbit.integrations.transformers_attention import IMPLEMENTATION, InterfaceSettings

        self._set(module, narrowbit_attention=InterfaceSettings(*astuple(settings)))
        self._set(module.config, _attn_implementation_internal=IMPLEMENTATION)

    def _manage_forward(self, module: nn.Module) -> None:
        if "narrowbit_scope" in vars(module):
            return
        earlier = vars(module).get("forward")
        forward = functools.partial(_managed_forward, module, type(module).forward, earlier)
        vars(forward)["__wrapped__"] = module.forward  # for inspect.signature
        self._set(module, forward=forward, narrowbit_scope=None)


def _has_quantized_layer(module: nn.Module) -> bool:
    return any(isinstance(child, QuantizedLinear) for child in module.modules())


def _managed_forward(
    module: Any, own: Callable[..., Any], earlier: Callable[..., Any] | None, /, *args: Any, **kwargs: Any
) -> Any:
    """Runs the module's `own` forward, or the `earlier` replacement of it, with its scope.

    Dynamo cannot look `own` up on a class that is marked with `allow_in_graph`, as diffusers' blocks are.
    """
    if earlier is not None:
        return run_within(module.narrowbit_scope, earlier, *args, **kwargs)
    if torch.compiler.is_compiling():
        return run_within(module.narrowbit_scope, own, module, *args, **kwargs)
    # Its class may have been patched or swapped since.
    return run_within(module.narrowbit_scope, type(module).forward, module, *args, **kwargs)
