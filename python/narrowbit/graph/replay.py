"""Replays a block as a CUDA graph where the device would otherwise wait for the host.

A recording reads the weights where they are, so it serves only calls whose weights have the same addresses.
The other inputs are copied in and the outputs out, so no later call overwrites them. It launches the same
kernels as the generated code, and gives the same bits.
"""

import itertools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from narrowbit import private, tracing
from narrowbit.graph.pace import Pace
from narrowbit.graph.recorder import Recorder

_MOST_SIZES = 4
_MOST_RECORDINGS = 512
_THROUGH_THE_HOST = ("narrowbit::dequantize", "narrowbit::unpack")


def can_replay(module: GraphModule) -> bool:
    """Whether all of a graph's work is known to stay on one CUDA device."""
    devices: set[torch.device] = set()
    for node in module.graph.nodes:
        name = private.operator_name(node.target)
        if name is not None and (name in _THROUGH_THE_HOST or not name.startswith(("aten::", "narrowbit::"))):
            return False
        values = private.tree_leaves(node.meta.get("example_value"))
        devices.update(value.device for value in values if isinstance(value, Tensor))
    return len(devices) == 1 and devices.pop().type == "cuda"


class _Arena:
    """The memory that all recordings for one stream work in."""

    def __init__(self, device: torch.device) -> None:
        self.recorder, self.lock = Recorder(device), threading.Lock()


_arenas: weakref.WeakValueDictionary[torch.cuda.Stream, _Arena] = weakref.WeakValueDictionary()


def _extent(tensor: Tensor) -> Tensor:
    """All the memory that a tensor spans. Unlike a tensor that repeats its elements, this can be written."""
    if tensor.is_contiguous():
        return tensor
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((reach + 1,), (1,))


def _like(value: Any, device: torch.device | str) -> Any:
    if not isinstance(value, Tensor):
        return value
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=device)


def _copy(targets: Sequence[Any], sources: Sequence[Any]) -> None:
    for target, source in zip(targets, sources, strict=True):
        if isinstance(target, Tensor):
            _extent(target).copy_(_extent(source))


def _are_apart(outputs: Sequence[Any], inputs: Sequence[Any]) -> bool:
    """Whether no output shares memory with another or with an input, as their copies would not."""

    def spans(values: Sequence[Any]) -> list[tuple[int, int]]:
        extents = (_extent(value) for value in values if isinstance(value, Tensor))
        return [(extent.data_ptr(), extent.data_ptr() + extent.nbytes) for extent in extents]

    made = spans(outputs)
    pairs = itertools.chain(itertools.combinations(made, 2), itertools.product(made, spans(inputs)))
    return all(first[1] <= second[0] or second[1] <= first[0] for first, second in pairs)


class _Size:
    """The calls with one set of sizes, on one stream."""

    def __init__(self, device: torch.device) -> None:
        self.pace = Pace(device)
        self.is_replayed: bool | None = None
        """None: not so far. False: it cannot be."""
        self.graphs: dict[tuple[int, ...], torch.cuda.CUDAGraph | None] = {}
        """By the weights' addresses. None: they have been seen once."""
        self.inputs: list[Tensor] = []
        self.outputs: list[Any] = []
        """What all of its recordings read and write."""
        self.arena: _Arena | None = None


class Replayer:
    """Called as the generated code is."""

    def __init__(self, run: Callable[..., Any], example_inputs: Sequence[Any]) -> None:
        self._run = run
        places = list(enumerate(example_inputs))
        self._weights = [place for place, it in places if isinstance(it, nn.Parameter)]
        self._numbers = [place for place, it in places if not isinstance(it, Tensor)]
        self._copied = [place for place, _ in places if place not in {*self._weights, *self._numbers}]
        self._device = next(it.device for it in example_inputs if isinstance(it, Tensor))
        self._sizes: dict[tuple[Any, ...], _Size] = {}
        self._lock = threading.Lock()

    def __call__(self, *inputs: Any) -> Any:
        """The graph's outputs."""
        size = self._size((private.stream_handle(self._device), *[inputs[place] for place in self._numbers]))
        if size.is_replayed is False or torch.cuda.is_current_stream_capturing():
            return self._run(*inputs)
        if tracing.is_open():
            size.graphs.clear()  # tuning may follow, and choose other kernels
            return self._run(*inputs)
        addresses = tuple([inputs[place].data_ptr() for place in self._weights])
        if addresses not in size.graphs:
            if len(size.graphs) >= _MOST_RECORDINGS:
                size.graphs.clear()
            size.graphs[addresses] = None
            return self._run(*inputs)
        if size.is_replayed:
            return self._replay(size, addresses, inputs)
        if not size.pace.device_waits():
            return size.pace.run(self._run, *inputs)
        outputs = self._run(*inputs)
        with self._lock:
            if size.is_replayed is None:
                size.outputs = [_like(output, "meta") for output in outputs]
                size.is_replayed = _are_apart(outputs, inputs)
        return outputs

    def _size(self, key: tuple[Any, ...]) -> _Size:
        """Forgets the sizes that have not been seen for longest."""
        with self._lock:
            size = self._sizes[key] = self._sizes.pop(key) if key in self._sizes else _Size(self._device)
            if len(self._sizes) > _MOST_SIZES:
                del self._sizes[next(iter(self._sizes))]
        return size

    def _replay(self, size: _Size, addresses: tuple[int, ...], inputs: Sequence[Any]) -> Any:
        with self._lock:
            arena = size.arena = size.arena or self._arena()
        given = [inputs[place] for place in self._copied]
        with arena.lock:
            if not size.is_replayed:  # another thread's recording has failed
                return self._run(*inputs)
            if (graph := size.graphs.get(addresses)) is None:
                try:
                    graph = size.graphs[addresses] = self._record(size, arena, inputs)
                except RuntimeError:  # it draws random numbers, or memory is short
                    size.is_replayed, size.inputs, size.outputs, size.graphs = False, [], [], {}
                    return self._run(*inputs)
            _copy(size.inputs, given)
            graph.replay()
            outputs = [_like(output, self._device) for output in size.outputs]
            _copy(outputs, size.outputs)
        return outputs

    def _arena(self) -> _Arena:
        stream = torch.cuda.current_stream(self._device)
        return _arenas.get(stream) or _arenas.setdefault(stream, _Arena(self._device))

    def _record(self, size: _Size, arena: _Arena, inputs: Sequence[Any]) -> torch.cuda.CUDAGraph:
        if not size.inputs:
            with torch.inference_mode(False):
                size.inputs = [_like(inputs[place], self._device) for place in self._copied]
                size.outputs = [_like(output, self._device) for output in size.outputs]
        fixed = list(inputs)
        for place, tensor in zip(self._copied, size.inputs, strict=True):
            fixed[place] = tensor
        return arena.recorder.record(lambda: _copy(size.outputs, self._run(*fixed)))[0]
