"""The decoding steps of one call of `generate`.

The first step runs on a cache of fixed size, the second is recorded, and the rest replay it until the cache
is full. No recording outlives the call, and a change to the model within the call ends the replays.
"""

import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from narrowbit import private
from narrowbit.generate.audit import Audit
from narrowbit.generate.fixed_cache import FixedCache
from narrowbit.generate.snapshot import Snapshot
from narrowbit.graph.caches import is_dynamic
from narrowbit.graph.obstacles import ObstacleError, why_observed
from narrowbit.graph.recorder import Recorder
from narrowbit.graph.variant import summary

_CACHE, _MASK = "past_key_values", "attention_mask"
_WINDOW_MASKS = ("create_sliding_window_causal_mask", "create_chunked_causal_mask")


class Steps:
    """Called as the model is. A call that it cannot replay goes to the model."""

    def __init__(
        self, model: nn.Module, blocks: list[nn.Module], idle: list[Recorder], note: Callable[[str], None]
    ) -> None:
        """`idle` lends a recorder until this object goes. `note` is told why steps are not replayed."""
        self._model, self._blocks, self._idle, self._note = model, blocks, idle, note
        self._recorder: Recorder | None = None
        self._has_given_up, self._may_record = False, True
        self._forget()

    def _forget(self) -> None:
        self._fixed: FixedCache | None = None
        self._inputs: dict[str, Any] = {}
        self._has_run = False
        self._snapshot: Snapshot | None = None
        self._replay: tuple[torch.cuda.CUDAGraph, Any] | None = None

    def __call__(self, **inputs: Any) -> Any:
        """The model's output."""
        tokens = inputs.get("input_ids")
        is_step = tokens is not None and tokens.shape[1:] == (1,) and inputs[_CACHE].get_seq_length()
        if is_step and not self._has_given_up:
            try:
                return self._step(inputs)
            except ObstacleError as obstacle:  # the dynamic cache is as it was
                self._give_up(str(obstacle))
        return self._model(**inputs)

    def _give_up(self, reason: str) -> None:
        self._has_given_up = True
        self._forget()
        self._note(reason)

    def _step(self, inputs: dict[str, Any]) -> Any:
        if self._fixed is not None and not self._fixed.continues(inputs[_CACHE]):
            self._forget()
        fixed = self._fixed = self._fixed or self._start(inputs)
        if not self._take(inputs, fixed.length):
            raise ObstacleError("the inputs of its steps differ in more than their values")
        output = self._run(fixed)
        fixed.publish()
        return type(output)(**{**output, "logits": output.logits.clone(), _CACHE: inputs[_CACHE]})

    def _start(self, inputs: dict[str, Any]) -> FixedCache:
        """Moves the cache's tokens to where they have room."""
        observers = filter(None, map(why_observed, self._model.modules()))
        if reason := next(observers, None) or self._objection(inputs[_CACHE], inputs):
            raise ObstacleError(reason)
        try:
            fixed = FixedCache(inputs[_CACHE])
        except torch.OutOfMemoryError:
            raise ObstacleError("there was no memory for its cache to grow into") from None
        self._inputs = {name: it.clone() if isinstance(it, Tensor) else it for name, it in inputs.items()}
        self._inputs[_CACHE] = fixed.cache
        if (mask := inputs.get(_MASK)) is not None:
            self._inputs[_MASK] = mask.new_zeros(len(mask), fixed.span)
        return fixed

    def _objection(self, dynamic: Any, inputs: dict[str, Any]) -> str | None:
        length, device = dynamic.get_seq_length(), inputs["input_ids"].device
        for layer in dynamic.layers:
            if not is_dynamic(layer) or layer.get_seq_length() != length or layer.keys.device != device:
                return "its cache has layers that are not plain keys and values"
        libraries = (vars(sys.modules[type(block).__module__]) for block in self._blocks)
        if any(dynamic.is_sliding) and not all(names.keys() & _WINDOW_MASKS for names in libraries):
            return "its cache has a sliding window, and its masks have none"
        for name, value in inputs.items():
            is_plain = value.device == device if isinstance(value, Tensor) else isinstance(value, int | None)
            if not is_plain and name != _CACHE:
                return f"a replay cannot take its {name}"
        return None

    def _take(self, inputs: dict[str, Any], length: int) -> bool:
        """Copies a step's inputs to where the recording reads them."""
        if inputs.keys() != self._inputs.keys():
            return False
        for name, kept in self._inputs.items():
            value = inputs[name]
            if isinstance(kept, Tensor):
                kept = kept[:, : length + 1] if name == _MASK else kept
                if not isinstance(value, Tensor) or value.shape != kept.shape:
                    return False
                kept.copy_(value)
            elif name != _CACHE and (isinstance(value, Tensor) or value != kept):
                return False
        return True

    def _run(self, fixed: FixedCache) -> Any:
        def step() -> Any:
            output = self._model(**self._inputs)
            fixed.advance()
            return output

        if not self._has_run:
            return self._run_first(step)
        if self._replay is None:
            self._require_no_change()
            self._record(step)
        if self._replay is None:
            return step()
        graph, output = self._replay
        graph.replay()
        self._require_no_change()  # while the device is busy
        return output

    def _run_first(self, step: Callable[[], Any]) -> Any:
        """Captures the blocks, and finds whether a replay would leave anything out."""
        try:
            with private.on_this_thread(audit := Audit()):
                output = step()
        except Exception as error:  # if the fault is not the fixed cache's, it comes again
            raise ObstacleError(f"its step fails on a cache of fixed size: {summary(error)}") from None
        self._has_run = True
        if any(vars(block)["narrowbit_capture"].reason for block in self._blocks):
            self._give_up("a block runs uncaptured")
        elif others := output.keys() - {"logits", _CACHE}:
            self._give_up(f"its steps return {min(others)}")
        elif audit.objection:
            self._stop_recording(audit.objection)
        elif self._may_record:
            self._snapshot = Snapshot(self._model)
        return output

    def _require_no_change(self) -> None:
        if self._snapshot is not None and not self._snapshot.holds():
            raise ObstacleError("the model changed between two steps")

    def _record(self, step: Callable[[], Any]) -> None:
        device = self._inputs["input_ids"].device
        if self._may_record and device.type == "cuda":
            try:
                self._replay = self._borrow_recorder(device).record(step)
            except RuntimeError as error:
                self._stop_recording(f"its step could not be recorded: {summary(error)}")

    def _stop_recording(self, reason: str) -> None:
        self._may_record = False
        self._note(reason)

    def _borrow_recorder(self, device: torch.device) -> Recorder:
        if self._recorder is None:
            try:
                self._recorder = self._idle.pop()
            except IndexError:
                self._recorder = Recorder(device)
            if self._recorder.device != device:
                self._recorder = Recorder(device)
            weakref.finalize(self, self._idle.append, self._recorder)
        return self._recorder
