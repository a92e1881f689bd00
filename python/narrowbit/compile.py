"""The `torch.compile` back end, and the same rewrites for a `torch.export` program."""

from narrowbit.graph.backend import backend
from narrowbit.graph.lowering import Note, lower, report

__all__ = ["Note", "backend", "lower", "report"]
