"""What a model's code refers to, read without running it."""

import functools
import inspect
import sys
from collections.abc import Iterator
from importlib.machinery import SourceFileLoader
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from narrowbit.layers.attention import SDPA

_CALL_DEPTH = 3


def names_used(target: Any) -> frozenset[str]:
    """The names in what calling a module or a processor runs, and in the functions that it names in turn."""
    return _names_used(target.__class__)


def compares_implementation(module: Any) -> bool:
    """Whether any code in a module's file asks if transformers' attention implementation is "sdpa"."""
    return _compares_implementation(module.__class__)


@functools.cache
def _names_used(kind: Any) -> frozenset[str]:
    names: set[str] = set()
    functions = {inspect.unwrap(kind.forward if issubclass(kind, nn.Module) else kind.__call__)}
    for _ in range(_CALL_DEPTH):
        found = []
        for function in functions:
            if isinstance(function, FunctionType) and not function.__module__.startswith("torch."):
                used = {name for code in _nested(function.__code__) for name in code.co_names}
                names |= used
                found += [function.__globals__.get(name, getattr(kind, name, None)) for name in used]
                found += [getattr(base, function.__name__, None) for base in kind.__mro__ if "super" in used]
        if any(value is torch.nn.functional.scaled_dot_product_attention for value in found):
            names.add(SDPA.__name__)
        functions = {inspect.unwrap(value) for value in found if isinstance(value, FunctionType)}
    return frozenset(names)


@functools.cache
def _compares_implementation(kind: Any) -> bool:
    loader = getattr(sys.modules.get(kind.__module__), "__loader__", None)
    whole = loader.get_code(loader.name) if isinstance(loader, SourceFileLoader) else None
    for code in _nested(whole or inspect.unwrap(kind.forward).__code__):
        if "_attn_implementation" in code.co_names and "sdpa" in tree_leaves(code.co_consts):
            return True
    return False


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)
