"""The short race on a card where narrowbit's kernels were never measured.

The library picks the problems and candidates, and stores the winners. This module says when it may run.
"""

import contextlib
import json
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from tqdm import tqdm

from narrowbit import _C, tracing
from narrowbit.layers.linear import QuantizedLinear
from narrowbit.ops.quantized import CUDA_BACKENDS

# For all the races of a process.
BUDGET_SECONDS = 10.0
# Where the inputs are not known yet. The first gain the most, should the budget end.
_TOKENS = (4096, 1024, 256, 64, 1)

_spent = 0.0
_one_at_a_time = threading.Lock()


def _run(**request: Any) -> dict[str, Any]:
    result: dict[str, Any] = json.loads(_C.run_tool("race", json.dumps(request)))
    return result


def _may_race() -> bool:
    return (
        _spent < BUDGET_SECONDS
        and torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
        and not torch.cuda.is_current_stream_capturing()
        # Two processes could find different winners, which round differently.
        and not torch.are_deterministic_algorithms_enabled()
        and bool(_run()["races"])
    )


def _race(calls: Iterable[tracing.Call]) -> None:
    global _spent
    problems = dict.fromkeys((call.device, call.problem) for call in calls if call.backend in CUDA_BACKENDS)
    label = "narrowbit: timing kernels on this card"
    with _one_at_a_time:
        for device in {device for device, _ in problems}:
            torch.cuda.synchronize(device)  # work in flight would distort the timings
        for device, problem in tqdm(problems, label, unit="shape", disable=None, delay=0.5, leave=False):
            if _spent >= BUDGET_SECONDS:
                break
            start = time.monotonic()
            if _run(device=device, problems=[problem])["results"]:
                _spent += time.monotonic() - start


@contextlib.contextmanager
def race_calls() -> Iterator[None]:
    """After the block, races the calls that it made, unless a table already serves them."""
    if not _may_race():
        yield
        return
    with tracing.trace() as calls:
        yield
    _race(calls)


def _kind(layer: QuantizedLinear) -> tuple[object, ...]:
    sizes = layer.out_features, layer.in_features, layer.bias is None
    return *sizes, layer.spelling, layer.weight_dtype, layer.settings, layer.codes.device


def race_layers(modules: Iterable[torch.nn.Module]) -> None:
    """Races the quantized layers among `modules` that are on a GPU, at several numbers of tokens."""
    layers = (module for module in modules if isinstance(module, QuantizedLinear))
    kinds = {_kind(layer): layer for layer in layers if layer.codes.is_cuda}
    if not kinds or not _may_race():
        return
    with race_calls(), torch.no_grad():
        for tokens in _TOKENS:
            for layer in kinds.values():
                with contextlib.suppress(torch.OutOfMemoryError):
                    input = layer.codes.new_zeros(tokens, layer.in_features, dtype=layer.weight_dtype)
                    layer.multiply(input, layer.bias)
