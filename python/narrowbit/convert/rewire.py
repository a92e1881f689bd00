"""Changes to a model, each of which can be undone."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import astuple
from typing import Any

import torch
from torch import nn

from narrowbit import private
from narrowbit.convert.distributed import style_and_mesh, wrap_again
from narrowbit.convert.fusing import fusing_methods
from narrowbit.convert.survey import Site
from narrowbit.layers.attention import run_within
from narrowbit.layers.linear import QuantizedLinear
from narrowbit.layers.settings import AttentionSettings
from narrowbit.layers.stored import load_codes_as_floats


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

    def install_layer(self, module: nn.Module, layer: Any) -> None:
        """Turns a module into `layer`, by that one's `install_in`."""
        self._remember(module)
        if (slot := private.innermost_forward(module)) and slot[0] is not module:
            self._remember(slot[0])
        parallel = style_and_mesh(module)
        layer.install_in(module)
        if parallel is not None:
            wrap_again(module, *parallel)

    def accept_codes(self, layer: nn.Module) -> None:
        """Lets a float layer load the state dict of a model in which it was converted."""
        if "narrowbit_accepts_codes" not in vars(layer):
            self._set(layer, narrowbit_accepts_codes=True)
            self.enter_context(layer.register_load_state_dict_pre_hook(load_codes_as_floats))  # type: ignore[no-untyped-call]

    def adapt_parents(self, model: nn.Module) -> None:
        """Fits the modules around quantized layers to them. Call it after installing the layers."""
        for parent in model.modules():
            # PyTorch's fast paths for these would read the weights and call no layer.
            if isinstance(parent, nn.TransformerEncoderLayer) and _has_quantized_layer(parent):
                self._set(parent, activation_relu_or_gelu=0)
            if isinstance(parent, nn.TransformerEncoder) and _has_quantized_layer(parent):
                self._set(parent, use_nested_tensor=False)
            if methods := fusing_methods(parent):
                self._set(parent, **methods)

    def route_attention(self, site: Site, settings: AttentionSettings) -> None:
        """Sends a module's attention to ours, by the site's route."""
        if site.route == "interface":
            self._register_attention(site.module, settings)
        elif site.route == "scope":
            self._scope_attention(site.module, settings)

    def _register_attention(self, module: nn.Module, settings: AttentionSettings) -> None:
        """Points a transformers module at narrowbit through that library's attention interface."""
        from narrowbit.integrations.transformers_attention import OPTIMIZED, InterfaceSettings

        self._set(module, narrowbit_attention=InterfaceSettings(*astuple(settings)))
        self._set(module.config, _attn_implementation_internal=OPTIMIZED)

    def _scope_attention(self, module: nn.Module, settings: AttentionSettings) -> None:
        """Catches the calls of PyTorch's attention within `module`'s forward."""
        if "narrowbit_scoped" not in vars(module):
            # Beneath the hooks, where it outlasts their removal.
            slot = private.innermost_forward(module)
            earlier = None if slot else module.forward
            forward = functools.partial(_scoped_forward, module, type(module).forward, earlier)
            vars(forward)["__wrapped__"] = earlier or type(module).forward.__get__(module)  # its signature
            holder, name = slot or (module, "forward")
            self._set(holder, **{name: forward})
        self._set(module, narrowbit_attention=settings, narrowbit_scoped=True)


def _has_quantized_layer(module: nn.Module) -> bool:
    return any(isinstance(child, QuantizedLinear) for child in module.modules())


def _scoped_forward(
    module: Any, own: Callable[..., Any], earlier: Callable[..., Any] | None, /, *args: Any, **kwargs: Any
) -> Any:
    """Runs the module's `own` forward, or the `earlier` replacement of it, in an attention scope.

    Dynamo cannot look `own` up on a class that is marked with `allow_in_graph`, as diffusers' blocks are.
    """
    if earlier is not None:
        return run_within(module.narrowbit_attention, earlier, args, kwargs)
    if not torch.compiler.is_compiling():
        own = type(module).forward  # its class may have been patched or swapped since
    return run_within(module.narrowbit_attention, own, (module, *args), kwargs)
