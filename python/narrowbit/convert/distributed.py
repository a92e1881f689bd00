"""Layers that transformers' tensor parallelism has split. Each rank converts its own share."""

import inspect
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

# These styles let a quantized layer multiply local tensors, and do the collectives around it.
_STYLES = ("ColwiseParallel", "RowwiseParallel")


def style_and_mesh(layer: nn.Module) -> tuple[Any, Any] | None:
    """What transformers wrapped the layer's forward with, if narrowbit can run inside that."""
    forward = vars(layer).get("forward")
    if not isinstance(forward, FunctionType) or not forward.__module__.startswith("transformers."):
        return None
    enclosed = inspect.getclosurevars(forward).nonlocals
    style, mesh = enclosed.get("self"), enclosed.get("mesh")
    return (style, mesh) if type(style).__name__ in _STYLES and mesh is not None else None


def local(tensor: Any) -> Tensor:
    """The tensor, or this rank's share of a distributed one."""
    with torch.no_grad():
        share: Tensor = tensor.to_local() if hasattr(tensor, "device_mesh") else tensor
    return share


def wrap_again(layer: nn.Module, style: Any, mesh: Any) -> None:
    """Puts the style around the forward of the layer's new class."""
    del vars(layer)["forward"]
    vars(layer)["_hf_quantized_needs_local_tp"] = True
    style.install_forward(layer, mesh)
