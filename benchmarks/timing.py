"""Times GPU calls side by side.

Each contender's calls rotate through 200 MB of inputs, so that L2 is cold, in one CUDA graph of about
8 ms. Contenders take turns, and the median of 7 rounds counts.
"""

import statistics
from collections.abc import Callable, Sequence
from functools import partial

import torch

Call = Callable[[], object]
# Each contender's call on one fresh set of inputs, and the fewest bytes that any of them reads.
Contest = tuple[Sequence[Call], int]

COLD_BYTES = 200e6
GRAPH_MICROSECONDS = 8000
ROUNDS = 7


def normal(*shape: int) -> torch.Tensor:
    """Random bf16 values on the GPU."""
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def microseconds(run: Call) -> float:
    """The GPU's time for one run."""
    start, stop = torch.Event(enable_timing=True), torch.Event(enable_timing=True)
    start.record()
    run()
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop) * 1000


def capture(calls: Sequence[Call], count: int) -> torch.cuda.CUDAGraph:
    """A graph of `count` calls, taken in rotation."""
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):  # type: ignore[no-untyped-call]
        calls[0]()
        graph.capture_begin()
        for index in range(count):
            calls[index % len(calls)]()
        graph.capture_end()
    torch.cuda.synchronize()
    return graph


def compare(make: Callable[[], Contest]) -> list[float]:
    """Each contender's microseconds per call."""
    first, size = make()
    sets = [first, *(make()[0] for _ in range(int(COLD_BYTES // size)))]
    for call in first:
        call()
    count = max(len(sets), int(GRAPH_MICROSECONDS / min(microseconds(call) for call in first)))
    graphs = [capture(calls, count) for calls in zip(*sets, strict=True)]
    rounds = [[microseconds(graph.replay) / count for graph in graphs] for _ in range(ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def compare_on(tensors: Sequence[torch.Tensor], *functions: Callable[..., object]) -> list[float]:
    """The same for functions that all take copies of these tensors."""

    def contest() -> Contest:
        copies = [each.clone() for each in tensors]
        return [partial(function, *copies) for function in functions], sum(each.nbytes for each in copies)

    return compare(contest)
