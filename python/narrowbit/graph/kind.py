"""The captures that blocks of one structure share, and the limits on making more."""

import contextlib
import itertools
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

from narrowbit.graph.call import Call
from narrowbit.graph.obstacles import ObstacleError, Situation, examine
from narrowbit.graph.variant import MISS, CaptureError, Policy, Variant
from narrowbit.racing import race_calls

# In one setting: the first size, and two more. Each new size makes variables of the axes that changed.
MOST_SIZES = 3
# With the same sizes and setting, as for an attribute that differs between blocks or calls.
MOST_ALIKE = 4
MOST_CAPTURES = 24

_numbers = itertools.count()
# Dynamo's settings are the whole process's.
_capturing = threading.RLock()


class _Capture(NamedTuple):
    variant: Variant
    situation: Situation


class Kind:
    """Serves each call with the oldest variant that takes it, so that its bits never change."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self._family = f"narrowbit_block_{next(_numbers)}"
        self._captures: list[_Capture] = []
        self._failures: dict[tuple[object, ...], str] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> Any:
        return type(self), (self.policy,)

    def run(self, call: Call) -> tuple[Any, str | None]:
        """Makes the call through a graph, which is captured now if need be, or else as it stands.

        Returns:
            Its result, and the reason if it ran uncaptured.
        """
        if (result := self._replay(call)) is not MISS:
            return result, None
        try:
            situation = examine(call, self.policy.anywhere)
            return self._capture(call, situation), None
        except ObstacleError as obstacle:
            reason, failed = str(obstacle), False
        except CaptureError as error:
            reason, failed = f"it could not be captured: {error}", True
        result = call.run()
        if failed:  # and not because the block itself refuses the input
            self._failures[tuple(situation.setting)] = reason
        return result, reason

    def _replay(self, call: Call) -> Any:
        for variant, _ in self._captures:
            if (result := variant.run(call)) is not MISS:
                return result
        return MISS

    def _capture(self, call: Call, situation: Situation) -> Any:
        if self._failures and (reason := self._failures.get(tuple(situation.setting))):
            raise ObstacleError(reason)
        with _capturing:
            if (result := self._replay(call)) is not MISS:  # another thread has captured it
                return result
            captures = [capture for capture in self._captures if capture.variant.is_captured]
            _check_limits([capture.situation for capture in captures], situation)
            variant = Variant(self._family, self.policy)
            try:
                with race_calls(), _progress(type(call.block).__name__):
                    return variant.capture(call)
            finally:
                if variant.is_captured:
                    self._captures = [*captures, _Capture(variant, situation)]


def _check_limits(captured: list[Situation], new: Situation) -> None:
    if len(captured) >= MOST_CAPTURES:
        raise ObstacleError(f"blocks of its kind have been captured {MOST_CAPTURES} times")
    like = [situation for situation in captured if situation.setting == new.setting]
    if len({tuple(situation.shapes) for situation in (*like, new)}) > MOST_SIZES:
        raise ObstacleError(f"it was captured at {MOST_SIZES} other sizes, and none covers this one")
    if like.count(new) >= MOST_ALIKE:
        raise ObstacleError("it reads a value that differs between blocks or between calls")


@contextlib.contextmanager
def _progress(name: str) -> Iterator[None]:
    terminal = sys.stderr
    if terminal is None or not terminal.isatty():
        yield
        return
    start = time.monotonic()
    print(f"narrowbit: capturing {name} ...", end="", file=terminal, flush=True)
    try:
        yield
    finally:
        print(f" {time.monotonic() - start:.1f} s", file=terminal, flush=True)
