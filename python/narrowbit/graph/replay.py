"""Replays a block as a CUDA graph where the device would otherwise wait for the host.

A recording reads the weights where they are, so it serves only calls whose weights have the same addresses.
The other inputs are copied in and the outputs out, so no later call overwrites them. It launches the same
kernels as the generated code, and gives the same bits.
"""

import contextlib
import itertools
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from narrowbit import private, tracing
from narrowbit.graph.pace import Pace
from narrowbit.graph.recorder import Recorder

_Addresses = tuple[int, ...]

# Recording takes the host as long as a few calls, so a size that comes only twice is not worth it.
_RECORDED_AT = 3
_MOST_SIZES = 4
_MOST_RECORDINGS = 512
_THROUGH_THE_HOST = ("narrowbit::dequantize", "narrowbit::unpack")


def _is_float(node: Node) -> bool:
    """Whether a node is a float that has become a variable, which Dynamo passes as a tensor on the CPU."""
    value = node.meta.get("example_value")
    is_scalar = node.op == "placeholder" and isinstance(value, Tensor) and value.is_cpu and value.ndim == 0
    return is_scalar and all(user.target == "item" for user in node.users)


def can_replay(module: GraphModule) -> bool:
    """Whether all of a graph's work is known to stay on one CUDA device."""
    devices: set[torch.device] = set()
    for node in itertools.filterfalse(_is_float, module.graph.nodes):
        name = private.operator_name(node.target)
        if name is not None and (name in _THROUGH_THE_HOST or not name.startswith(("aten::", "narrowbit::"))):
            return False
        if node.meta.get("unbacked_bindings") and not any(map(_is_float, node.all_input_nodes)):
            return False  # the host reads a value, or a size that depends on values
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


def _like(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device)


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


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    outputs: list[Any]
    """They lie in the arena, where the next replay of any recording may overwrite them."""


class _Size:
    """The calls with one set of sizes and numbers, on one stream."""

    def __init__(self, device: torch.device) -> None:
        self.pace = Pace(torch.cuda.current_stream(device))
        self.is_replayed: bool | None = None
        """None: not so far. False: it cannot be."""
        self.sightings = Counter[_Addresses]()
        self.recordings: dict[_Addresses, _Recording] = {}
        self.inputs: list[Tensor] = []
        """What all of its recordings read."""
        self.arena: _Arena | None = None

    def forget(self) -> None:
        self.sightings, self.recordings = Counter(), {}


class Replayer:
    """Called as the generated code is."""

    def __init__(self, run: Callable[..., Any], example_inputs: Sequence[Any]) -> None:
        self._run = run
        self._weights, self._copied, self._floats, self._integers = (list[int]() for _ in range(4))
        for place, input in enumerate(example_inputs):
            if not isinstance(input, Tensor):
                self._integers.append(place)
            elif input.is_cpu:
                self._floats.append(place)
            else:
                self._device = input.device
                (self._weights if isinstance(input, nn.Parameter) else self._copied).append(place)
        self._sizes: dict[tuple[Any, ...], _Size] = {}
        self._lock = threading.Lock()

    def __call__(self, *inputs: Any) -> Any:
        """The graph's outputs."""
        size = self._size(inputs)
        if size.is_replayed is False or torch.cuda.is_current_stream_capturing():
            return self._run(*inputs)
        if tracing.is_open():
            size.forget()  # tuning may follow, and choose other kernels
            return self._run(*inputs)
        addresses = tuple([inputs[place].data_ptr() for place in self._weights])
        if addresses in size.recordings:
            return self._replay(size, addresses, inputs)
        if len(size.sightings) > _MOST_RECORDINGS:
            size.forget()
        size.sightings[addresses] = sightings = size.sightings[addresses] + 1
        if sightings == 1:  # such a call may plan its kernels
            return self._run(*inputs)
        if not (size.is_replayed or size.pace.device_waits()):
            return size.pace.run(self._run, *inputs)
        return self._replay(size, addresses, inputs) if sightings >= _RECORDED_AT else self._run(*inputs)

    def _size(self, inputs: Sequence[Any]) -> _Size:
        """Forgets the sizes that have not been seen for longest."""
        integers = [inputs[place] for place in self._integers]
        key = private.stream_handle(self._device), *integers, *[inputs[at].item() for at in self._floats]
        with self._lock:
            size = self._sizes[key] = self._sizes.pop(key) if key in self._sizes else _Size(self._device)
            if len(self._sizes) > _MOST_SIZES:
                del self._sizes[next(iter(self._sizes))]
        return size

    def _replay(self, size: _Size, addresses: _Addresses, inputs: Sequence[Any]) -> Any:
        with self._lock:
            arena = size.arena = size.arena or self._arena()
        with arena.lock:
            recording = size.recordings.get(addresses) or self._record(size, arena, addresses, inputs)
            if recording is None:
                return self._run(*inputs)
            _copy(size.inputs, [inputs[place] for place in self._copied])
            recording.graph.replay()
            outputs = [_like(output) for output in recording.outputs]
            _copy(outputs, recording.outputs)
        return outputs

    def _arena(self) -> _Arena:
        stream = torch.cuda.current_stream(self._device)
        return _arenas.get(stream) or _arenas.setdefault(stream, _Arena(self._device))

    def _record(
        self, size: _Size, arena: _Arena, addresses: _Addresses, inputs: Sequence[Any]
    ) -> _Recording | None:
        """None: calls of this size cannot be replayed."""
        if size.is_replayed is False:  # as another thread has just found
            return None
        with contextlib.suppress(RuntimeError):  # it draws random numbers, or memory is short
            with torch.inference_mode(False):
                size.inputs = size.inputs or [_like(inputs[place]) for place in self._copied]
            fixed = list(inputs)
            for place, tensor in zip(self._copied, size.inputs, strict=True):
                fixed[place] = tensor
            graph, outputs = arena.recorder.record(lambda: self._run(*fixed))
            if _are_apart(outputs, fixed):
                borrowed = [private.borrowed(each) if isinstance(each, Tensor) else each for each in outputs]
                size.is_replayed = True
                return size.recordings.setdefault(addresses, _Recording(graph, borrowed))
        size.is_replayed, size.inputs = False, []
        size.forget()
        return None
