"""A decoding step on tensors that stay where they are, and its recording."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from narrowbit import private
from narrowbit.generate.fixed_cache import FixedCache
from narrowbit.generate.tape import Tape
from narrowbit.graph.capture import OutsideBlocks
from narrowbit.graph.recorder import Recorder, recording_lock

CACHE, MASK, TOKENS = private.cache_argument(), "attention_mask", "input_ids"
_POSITIONS = ("position_ids", "cache_position")


@contextlib.contextmanager
def stepping() -> Iterator[None]:
    """PyTorch's modes for a program's tensors, which serve calls in any mode."""
    cached_casts = torch.is_autocast_cache_enabled()
    try:
        torch.set_autocast_cache_enabled(False)  # a recording would outlive them
        with torch.inference_mode(False), torch.no_grad():
            yield
    finally:
        torch.set_autocast_cache_enabled(cached_casts)


class _Unread:
    """Stands for an input that `grows`. A step that looks into it fails, and is not replayed."""


def grows(name: str, inputs: dict[str, Any]) -> bool:
    """Whether an input other than the mask has an entry for each token so far."""
    value, tokens = inputs[name], inputs[CACHE].get_seq_length() + 1
    return name != MASK and isinstance(value, Tensor) and value.shape[1:] == (tokens,)


class Program:
    """Serves one call at a time. Running a step twice does the same as running it once."""

    def __init__(self, signature: object, inputs: dict[str, Any], fixed: FixedCache, nbytes: int) -> None:
        self.signature, self.fixed, self.capacity, self.nbytes = signature, fixed, fixed.capacity, nbytes
        self._unread = {name: _Unread() for name in inputs if grows(name, inputs)}
        inputs = inputs | self._unread
        self._tensors = {name: it.clone() for name, it in inputs.items() if isinstance(it, Tensor)}
        if (mask := inputs.get(MASK)) is not None:
            self._tensors[MASK] = mask.new_zeros(len(mask), self.capacity)
        self._inputs = inputs | self._tensors | {CACHE: fixed.cache}
        self._device = inputs[TOKENS].device
        self._recordings: dict[int, tuple[Tape | torch.cuda.CUDAGraph, Any]] = {}
        self.output: Any = None
        self._stream: torch.cuda.Stream | None = None
        self._done: torch.cuda.Event | None = None

    def start(self, inputs: dict[str, Any]) -> None:
        """Takes the tokens of the inputs' cache."""
        self.wait()
        self.fixed.borrow(inputs[CACHE], inputs.get(MASK))
        if (mask := self._tensors.get(MASK)) is not None:
            mask.zero_()[:, : self.fixed.tokens.length + 1] = inputs[MASK]

    def takes(self, inputs: dict[str, Any]) -> bool:
        """Whether a step's inputs differ from the first step's only in the values of their tensors."""
        return inputs.keys() == self._inputs.keys() and all(
            isinstance(value, Tensor) and value.shape == self._place(name).shape
            if name in self._tensors
            else name == CACHE or (not isinstance(value, Tensor) and value == self._inputs[name])
            for name, value in inputs.items()
            if name not in self._unread
        )

    def has(self, inputs: dict[str, Any], name: str | None = None) -> bool:
        """Whether it holds these values, or the one that is named. This waits for the device."""
        names = [each for each in self._tensors if name in (None, each)]
        return all(torch.equal(self._place(each), inputs[each]) for each in names)

    def _place(self, name: str) -> Tensor:
        kept = self._tensors[name]
        return kept[:, : self.fixed.tokens.length + 1] if name == MASK else kept

    def load(self, inputs: dict[str, Any]) -> None:
        """Makes ready for the step with these inputs, whose mask shows its token."""
        self.wait()
        for name, kept in self._tensors.items():
            if name != MASK:
                kept.copy_(inputs[name])
        self._seek()

    def load_next(self, tokens: Tensor) -> None:
        """Makes ready for the step that usually follows the last."""
        self._tensors[TOKENS].copy_(tokens)
        for name in self._tensors.keys() & _POSITIONS:
            self._tensors[name].add_(1)
        self._seek()

    def _seek(self) -> None:
        self.fixed.seek()
        if (mask := self._tensors.get(MASK)) is not None:
            mask[:, self.fixed.tokens.length].fill_(1)

    def call(self, model: nn.Module, reach: int | None = None) -> Any:
        """Runs the step through the model's Python. `reach` is one of the cache's `reaches`."""
        with self.fixed.step(reach or self.fixed.reach):
            return model(**self._inputs)

    @property
    def is_recorded(self) -> bool:
        """Whether `replay` may be called."""
        return bool(self._recordings)

    def record(self, model: nn.Module) -> None:
        """The step must have run before.

        Raises:
            RuntimeError, MemoryError: It cannot be recorded.
        """
        if self._device.type == "cuda":
            recorder, self._stream = Recorder(self._device), torch.cuda.Stream(self._device)  # type: ignore[no-untyped-call]
            self._recordings = {
                reach: recorder.record(functools.partial(self.call, model, reach))
                for reach in self.fixed.reaches
            }
            return
        sites = (vars(module).get("narrowbit_capture") for module in model.modules())
        blocks = sum(site is not None and site.kind is not None for site in sites)
        tape = Tape()
        output = tape.record(lambda: self.call(model), OutsideBlocks)
        if tape.blocks != blocks:  # one ran uncaptured, and so unseen
            tape = Tape()
            output = tape.record(lambda: self.call(model), private.TorchDispatchMode)
        self._recordings = {self.capacity: (tape, output)}

    def replay(self, aside: bool = False) -> None:
        """Repeats the step, into `output`. `aside` leaves the current stream free until `wait`."""
        recording, self.output = self._recordings[self.fixed.reach]
        if not aside or self._stream is None:
            recording.replay()
            return
        # PyTorch has few streams, and may have given this one to a recorder too.
        with recording_lock:
            self._stream.wait_stream(torch.cuda.current_stream(self._device))
            try:
                with torch.cuda.stream(self._stream):
                    recording.replay()
            finally:
                self._done = self._stream.record_event()

    def wait(self) -> None:
        """Puts the current stream's later work after all earlier work on the program's tensors."""
        if self._done is not None:
            torch.cuda.current_stream(self._device).wait_event(self._done)
            self._done = None

    def leave(self) -> None:
        """Ends a call. The next may be on another stream."""
        self.wait()
        if self._device.type == "cuda":
            self._done = torch.cuda.current_stream(self._device).record_event()
