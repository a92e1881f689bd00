"""The fixture of the tests that capture blocks."""

import logging

import pytest
import torch

from narrowbit.graph import backend

REAL_GENERATE = backend.generate


@pytest.fixture(autouse=True)
def graphs(monkeypatch):
    """The graphs that are captured. On the CPU they run without Inductor, which takes long."""
    seen = []

    def generate(module, inputs, *options):
        seen.append(module)
        on_cuda = any(isinstance(input, torch.Tensor) and input.is_cuda for input in inputs)
        return REAL_GENERATE(module, inputs, *options) if on_cuda else module.forward

    monkeypatch.setattr(backend, "generate", generate)
    # pytest's handlers would have Dynamo describe all that it does, which takes as long again.
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "handlers", [])
    return seen
