"""What a model's code refers to, read without running it."""

import ast
import functools
import inspect
import sys
import textwrap
from collections.abc import Iterator
from importlib.machinery import SourceFileLoader
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

_CALL_DEPTH = 3
_SDPA = "scaled_dot_product_attention"
# What a quantized layer's `weight` gives at no cost.
_FREE_ATTRIBUTES = ("device", "dim", "dtype", "is_cuda", "is_meta", "ndim", "requires_grad", "shape", "size")
_FREE_CALLS = ("hasattr", "isinstance", "linear", "to", "type", "type_as")


def names_used(target: Any) -> frozenset[str]:
    """The names in what calling a module or a processor runs, and in the functions that it names in turn."""
    return _reach(target.__class__)[0]


def calls_sdpa(module: nn.Module) -> bool:
    """Whether a module calls PyTorch's attention."""
    # diffusers' modules leave the call to a processor, which may be changed later.
    if callable(processor := getattr(module, "processor", None)) and (
        hasattr(module, "set_processor") or _SDPA in names_used(processor)
    ):
        return True
    return _SDPA in names_used(module)


def attends(module: nn.Module) -> bool:
    """Whether a module computes attention, in any way."""
    return calls_sdpa(module) or bool({"softmax", "ALL_ATTENTION_FUNCTIONS"} & names_used(module))


def compares_implementation(module: Any) -> bool:
    """Whether a module's file, or what it calls, asks if transformers' attention implementation is "sdpa"."""
    return _compares_implementation(module.__class__)


def weights_read(module: Any) -> frozenset[str]:
    """The paths of the layers whose `weight` a module computes with, in place of calling them.

    A branch that only slices the weight or hands it on does not count, if the layer is called too. Code
    without source shows no reads.
    """
    return _weights_read(module.__class__)


@functools.cache
def _reach(kind: Any) -> tuple[frozenset[str], tuple[FunctionType, ...]]:
    """The names that a call uses, and the functions that hold them."""
    names: set[str] = set()
    reached = set()
    functions = {inspect.unwrap(kind.forward if issubclass(kind, nn.Module) else kind.__call__)}
    for _ in range(_CALL_DEPTH):
        found = []
        for function in functions:
            if isinstance(function, FunctionType) and not str(function.__module__).startswith("torch."):
                reached.add(function)
                used = {name for code in _nested(function.__code__) for name in code.co_names}
                names |= used
                found += [function.__globals__.get(name, getattr(kind, name, None)) for name in used]
                found += [getattr(base, function.__name__, None) for base in kind.__mro__ if "super" in used]
        if any(value is torch.nn.functional.scaled_dot_product_attention for value in found):
            names.add(_SDPA)
        functions = {inspect.unwrap(value) for value in found if isinstance(value, FunctionType)}
    return frozenset(names), tuple(reached)


@functools.cache
def _compares_implementation(kind: Any) -> bool:
    codes = [function.__code__ for function in _reach(kind)[1]]
    loader = getattr(sys.modules.get(kind.__module__), "__loader__", None)
    if isinstance(loader, SourceFileLoader) and (whole := loader.get_code(loader.name)):
        codes.append(whole)
    return any(
        "_attn_implementation" in code.co_names and "sdpa" in tree_leaves(code.co_consts)
        for outer in codes
        for code in _nested(outer)
    )


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


@functools.cache
def _weights_read(kind: Any) -> frozenset[str]:
    names, functions = _reach(kind)
    always, sometimes, called = set[str](), set[str](), set[str]()
    for function in functions if "weight" in names else ():
        try:
            tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
        except (OSError, SyntaxError):
            continue
        for node, user, in_branch in _walk(tree, False):
            if isinstance(node, ast.Call):
                called.add(ast.unparse(node.func))
            elif isinstance(node, ast.Attribute) and node.attr == "weight" and _needs_values(user):
                is_sure = not in_branch or isinstance(user, ast.BinOp)
                (always if is_sure else sometimes).add(ast.unparse(node.value))
    read = always | (sometimes - called)
    return frozenset(path.removeprefix("self.") for path in read if path.startswith("self."))


def _walk(parent: ast.AST, in_branch: bool) -> Iterator[tuple[ast.AST, ast.AST, bool]]:
    """Each node, the node that uses it, and whether it runs only on a condition."""
    in_branch = in_branch or isinstance(parent, ast.If | ast.IfExp)
    for child in ast.iter_child_nodes(parent):
        node = child.value if isinstance(child, ast.keyword) else child
        yield node, parent, in_branch
        yield from _walk(node, in_branch)


def _needs_values(user: ast.AST) -> bool:
    if isinstance(user, ast.Attribute):
        return user.attr not in _FREE_ATTRIBUTES
    if isinstance(user, ast.Call):
        return ast.unparse(user.func).rpartition(".")[2] not in _FREE_CALLS
    # What becomes of a variable is not followed.
    return not isinstance(user, ast.Assign | ast.Compare)
