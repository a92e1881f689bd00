"""Runs a function through the graph rewrites, but not through Inductor, which takes long."""

import torch
import torch.nn.functional as F
from measures import error
from torch import nn

import narrowbit as nb
from narrowbit.compile import lower, report
from narrowbit.graph.passes.nodes import is_tensor, kind, operands, same_sizes, value

TOKENS = 24
WIDTH = 64
CODES_MAY_MOVE = 1e-3


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


class Lowered:
    """A function's result through the rewrites, with the graph and the notes."""

    def __init__(self, front, function, *args, dynamic=False, choices=None, **kwargs):
        def rewrite(module, _inputs):
            self.module = lower(module, **choices or {})
            return self.module

        torch.compiler.reset()
        with report() as notes:
            if front == "export":
                run = rewrite(torch.export.export(Function(function), args), None)
            else:
                run = torch.compile(function, backend=rewrite, fullgraph=True, dynamic=dynamic)
            with nb.trace() as self.calls:
                self.result = run(*args, **kwargs)
        self.run, self.reasons = run, " ".join(note.text for note in notes if not note.rewritten)

    def nodes(self, name):
        return [node for node in self.module.graph.nodes if kind(node) == name]

    def only(self, op):
        (node,) = self.nodes(f"narrowbit::{op}")
        return operands(node)

    def holds(self, *sizes):
        return any(
            is_tensor(node) and same_sizes(value(node).shape[-2:], sizes) for node in self.module.graph.nodes
        )


def lowered_and_equal(front, function, *inputs, tolerance=1e-5):
    def fresh():
        torch.manual_seed(1)
        return [tensor.clone() for tensor in inputs]

    with torch.no_grad():
        lowered = Lowered(front, function, *fresh())
        result = lowered.run(*fresh())
        assert error(result, function(*fresh())) < tolerance
    return lowered


def layer_norm(x, *affine):
    return F.layer_norm(x, (WIDTH,), *affine)


def rms(x, axis=-1):
    return x * torch.rsqrt(x.pow(2).mean(axis, keepdim=True) + 0.5)


def qkv(kv_heads=4):
    return [torch.randn(2, heads, TOKENS, 64) for heads in (4, kv_heads, kv_heads)]
