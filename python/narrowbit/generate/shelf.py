"""What a model keeps from one call of `generate` to the next."""

import threading
import weakref
from typing import TYPE_CHECKING, Any

import torch

from narrowbit.generate.fingerprint import Fingerprint

if TYPE_CHECKING:
    from narrowbit.generate.program import Program

MOST_PROGRAMS = 4
_MOST_VERDICTS = 64
# A tape costs about ten steps to make, and saves a third of each.
_STEPS_FOR_A_TAPE = 64
# As shares of the weights' bytes: the room that a new cache is given beyond its need, and all that is kept.
_SPARE, _KEPT = 8, 2
_SMALL_MODEL_BYTES = 1 << 29


class Shelf:
    """The options of `optimize`, and the programs that no call is using, the latest last."""

    def __init__(self, name: str, capture: bool | str, kv_cache: str | None, reasons: dict[str, str]) -> None:
        self.name, self._capture, self.kv_cache, self.reasons = name, capture, kv_cache, reasons
        self.replays = capture is not False
        self.steps = 0
        """Those taken since the last program was made."""
        self._lock = threading.RLock()
        self._weight_bytes = 0
        self.clear()

    def __reduce__(self) -> Any:
        return type(self), (self.name, self._capture, self.kv_cache, self.reasons)

    def clear(self, *_: Any) -> None:
        """Forgets all that was learned of the model."""
        self.programs: list[Program] = []
        self.verdicts: dict[object, str | None] = {}
        """By a kind of step: its form of cache, or why it cannot be replayed."""
        self._marks: list[object] = []
        self._witness: object = None

    def check(self, model: Fingerprint) -> object:
        """Clears the shelf if the model has changed. The result stands for the model as it is now."""
        with self._lock:
            if model.marks != self._marks or len(self.verdicts) > _MOST_VERDICTS:
                self.clear()
                self._marks = model.marks
                self._weight_bytes = max(_SMALL_MODEL_BYTES, sum(each.nbytes for each in model.tensors))
                # A model that leaves its device takes its caches with it.
                largest = max(model.tensors, key=lambda tensor: tensor.nbytes)
                self._witness = weakref.ref(largest.untyped_storage(), self.clear)
            return self._marks

    def is_too_soon(self, device: torch.device) -> bool:
        """Whether a new program would only slow down a short generation."""
        return device.type == "cpu" and self._capture is not True and self.steps < _STEPS_FOR_A_TAPE

    def take(self, signature: object, tokens: int) -> "Program | None":
        """The smallest program for such steps whose cache holds so many tokens."""
        with self._lock:
            programs = self.programs
            fit = [each for each in programs if each.signature == signature and each.capacity >= tokens]
            if (program := min(fit, key=lambda each: each.capacity, default=None)) is not None:
                programs.remove(program)
            return program

    def put(self, program: "Program", state: object) -> None:
        """Keeps a program, unless it is too large or the model has changed since `check` gave `state`."""
        with self._lock:
            if state is self._marks and self.may_keep(program.nbytes):
                self.make_room(program.nbytes)
                self.programs = [*self.programs, program][-MOST_PROGRAMS:]

    def may_keep(self, nbytes: int) -> bool:
        """Whether a program of this size can outlast its call."""
        return nbytes <= self._weight_bytes // _KEPT

    def make_room(self, nbytes: int) -> None:
        """Drops the oldest programs, until one of this size may be kept beside the rest."""
        with self._lock:
            programs = self.programs
            while programs and not self.may_keep(nbytes + sum(each.nbytes for each in programs)):
                del programs[0]

    def spare_bytes(self, device: torch.device) -> int:
        """What a new cache may take so that later calls fit into it."""
        free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else self._weight_bytes
        return min(free, self._weight_bytes) // _SPARE
