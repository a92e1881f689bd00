"""The fixtures of the tests that capture blocks."""

import math

import pytest
import torch

from narrowbit.graph import backend, pace
from narrowbit.graph.recorder import Recorder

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
    # Whether a block is replayed must not depend on a time.
    monkeypatch.setattr(pace, "MARGIN", math.inf)
    monkeypatch.setattr(pace, "FEWEST_TRIALS", 1)
    return seen


@pytest.fixture
def recordings(monkeypatch):
    """Gains an entry for each CUDA graph that narrowbit records."""
    seen, record = [], Recorder.record
    monkeypatch.setattr(Recorder, "record", lambda *args: seen.append(1) or record(*args))
    return seen
