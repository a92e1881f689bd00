"""Learns whether the device waits for the host during a kind of call."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import torch

# The host keeps up if the device takes this many times its shortest time, which leaves out the guards.
# Recordings hold memory, so they are not made just in case.
MARGIN = 1.5
# Or this many, if the host's work between the calls often leaves the device with nothing to do.
_WIDE_MARGIN = 2
_OFTEN = 1 / 4
FEWEST_TRIALS = 3
_FIRST_TRIALS = 8
PERIOD = 16


class Pace:
    """Times some of the calls, and never waits for the device.

    Other work on the device or on the host only lengthens a time, so the shortest of each counts. Calls are
    timed for as long as the device seems to be the slower, since it may have been busy with another program.
    """

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._stream = stream
        self._calls = self._idle_calls = self._trials = 0
        self._device_seconds = self._host_seconds = math.inf
        self._pending: deque[tuple[torch.Event, torch.Event, float]] = deque(maxlen=_FIRST_TRIALS)
        self._lock = threading.Lock()

    def device_waits(self) -> bool:
        """What the calls that have finished show."""
        with self._lock:
            while self._pending and self._pending[0][1].query():
                start, end, host_seconds = self._pending.popleft()
                self._device_seconds = min(self._device_seconds, start.elapsed_time(end) / 1000)
                self._host_seconds = min(self._host_seconds, host_seconds)
                self._trials += 1
        is_often_idle = self._idle_calls >= max(FEWEST_TRIALS, _OFTEN * self._calls)
        margin = max(MARGIN, _WIDE_MARGIN * is_often_idle)
        return self._trials >= FEWEST_TRIALS and self._device_seconds < margin * self._host_seconds

    def run(self, work: Callable[..., Any], *inputs: Any) -> Any:
        """Makes a call that works on the stream."""
        self._calls += 1
        self._idle_calls += self._stream.query()
        if self._calls > _FIRST_TRIALS and self._calls % PERIOD:
            return work(*inputs)
        start = self._now()
        before = time.perf_counter()
        outputs = work(*inputs)
        host_seconds = time.perf_counter() - before
        end = self._now()
        with self._lock:
            self._pending.append((start, end, host_seconds))
        return outputs

    def _now(self) -> torch.Event:
        event = torch.Event(self._stream.device, enable_timing=True)
        event.record(self._stream)
        return event
