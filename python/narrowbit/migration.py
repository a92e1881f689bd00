"""Opens the pickles of 0.1.0, which name modules that are gone. Only such a pickle imports this file."""

import functools
from collections.abc import Callable
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from torch import nn

from narrowbit.convert.fusing import fusing_methods
from narrowbit.convert.report import Entry, Report
from narrowbit.convert.rewire import _scoped_forward
from narrowbit.layers.linear import QuantizedLinear
from narrowbit.layers.settings import AttentionSettings, LinearSettings
from narrowbit.layers.static_linear import StaticLinear
from narrowbit.ops.formats import parse
from narrowbit.ops.functional import attention, linear, merge_attention
from narrowbit.ops.quantized import QuantizedTensor, pack, quantize


class _Fields:
    """A dataclass of 0.1.0, until the module that holds it is upgraded."""


class _Report:
    """Turns into a `Report` as it is filled."""

    def __setstate__(self: Any, state: dict[str, Any]) -> None:
        self.__class__ = Report
        vars(self).update(state, uncaptured={})


def _managed_forward(
    module: nn.Module,
    own: Callable[..., Any],
    earlier: Callable[..., Any] | None,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """0.1.0's forward without its fusions. It stays only where the user's own has wrapped it."""
    if "narrowbit_scoped" in vars(module):
        return _scoped_forward(module, own, earlier, *args, **kwargs)
    return own(module, *args, **kwargs) if earlier is None else earlier(*args, **kwargs)


def _upgrade_layer(state: dict[str, Any]) -> None:
    spelling, old = parse(state.pop("format"), state.pop("group_size")).spelling, state["settings"]
    # A back end that got float inputs may take no others.
    automatic = old.automatic and (old.backend is None or old.input_format is not None)
    # "fast" is what "auto" stood for on CUDA, and those narrow sums can lose much of a result.
    settings = LinearSettings(old.input_format, "precise", old.backend, spelling if automatic else None)
    state.update(spelling=spelling, settings=settings)


def _upgrade_forward(state: dict[str, Any]) -> None:
    """Drops the eager fusions, and keeps the attention scope."""
    del state["narrowbit_fusion"], state["narrowbit_forward"]
    is_scoped, forward = state.pop("narrowbit_scope") is not None, state.get("forward")
    if is_scoped:
        state["narrowbit_scoped"] = True
    if not isinstance(forward, functools.partial) or forward.func is not _managed_forward:
        return
    if is_scoped:
        state["forward"] = functools.partial(_scoped_forward, *forward.args)
        vars(state["forward"]).update(vars(forward))
    elif (earlier := forward.args[-1]) is not None:
        state["forward"] = earlier
    else:
        del state["forward"]


def _upgrade_interface(state: dict[str, Any]) -> None:
    """The implementation that 0.1.0 named would now take the attention of skipped modules too."""
    from narrowbit.integrations.transformers_attention import IMPLEMENTATION, OPTIMIZED, InterfaceSettings

    state["narrowbit_attention"] = InterfaceSettings(**vars(state["narrowbit_attention"]))
    if (config := vars(state["config"])).get("_attn_implementation_internal") == IMPLEMENTATION:
        config["_attn_implementation_internal"] = OPTIMIZED


def _holds_layers(module: Any) -> bool:
    """Unlike `modules()`, it allows for a child that is not filled yet."""
    children = getattr(module, "_modules", {}).values()
    return isinstance(module, QuantizedLinear) or any(map(_holds_layers, children))


def _upgrade(module: nn.Module) -> None:
    """Changes only a module that 0.1.0 had changed."""
    state = vars(module)
    if isinstance(module, QuantizedLinear) and "format" in state:
        _upgrade_layer(state)
    if "narrowbit_fusion" in state:
        _upgrade_forward(state)
    if isinstance(state.get("narrowbit_attention"), _Fields):
        _upgrade_interface(state)
    if (methods := fusing_methods(module)) and _holds_layers(module):
        state.update(methods | state)


def _upgrade_unpickled_modules() -> None:
    """The modules around our layers are of other libraries' classes, so only their base class sees them."""
    base: Any = nn.Module
    fill = base.__setstate__

    @functools.wraps(fill)
    def fill_and_upgrade(module: nn.Module, state: dict[str, Any]) -> None:
        fill(module, state)
        _upgrade(module)

    base.__setstate__ = fill_and_upgrade


_PACKAGE = "narrowbit.models"
_NAMES: dict[str, dict[str, object]] = {
    "narrowbit.functional": {"attention": attention, "linear": linear, "merge_attention": merge_attention},
    "narrowbit.quantized": {"QuantizedTensor": QuantizedTensor, "pack": pack, "quantize": quantize},
    _PACKAGE: {},
    f"{_PACKAGE}.fusion": {"Fusion": _Fields},
    f"{_PACKAGE}.huggingface": {"InterfaceSettings": _Fields},
    f"{_PACKAGE}.layer": {"QuantizedLinear": QuantizedLinear},
    f"{_PACKAGE}.report": {"Entry": Entry, "Report": _Report},
    f"{_PACKAGE}.rewire": {"_managed_forward": _managed_forward},
    f"{_PACKAGE}.settings": {"AttentionSettings": AttentionSettings, "LinearSettings": _Fields},
    f"{_PACKAGE}.static_layer": {"StaticLinear": StaticLinear},
    f"{_PACKAGE}.vit": {"forward": None},
    f"{_PACKAGE}.wan": {"forward": None},
}


class _Loader(Loader):
    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(_NAMES[module.__name__])
        if module.__name__ == _PACKAGE:
            _upgrade_unpickled_modules()


def find_spec(name: str) -> ModuleSpec | None:
    """A module with just the names that a pickle of 0.1.0 may ask it for."""
    return ModuleSpec(name, _Loader(), is_package=name == _PACKAGE) if name in _NAMES else None
