"""A record of the kernels that ran."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from narrowbit import _C


@dataclass(frozen=True)
class Call:
    """One operation, and the kernel that ran it."""

    op: str
    backend: str
    kernel: str
    config: str
    source: str
    """What chose the kernel: "cost model", or a tuning table."""
    problem: str
    """The call's description, as the `narrowbit` program reads it."""
    device: int
    """The device's number within its back end."""


_open_traces: dict[int, list[Call]] = {}
_lock = threading.Lock()


def _record(*fields: Any) -> None:
    call = Call(*fields)
    for calls in tuple(_open_traces.values()):
        calls.append(call)


def is_open() -> bool:
    """Whether any thread is tracing."""
    return bool(_open_traces)


@contextlib.contextmanager
def trace() -> Iterator[list[Call]]:
    """Gives a list that receives every call made in the block, by any thread, compiled or not.

    The replay of a CUDA graph makes no calls: trace its capture.
    """
    calls: list[Call] = []
    with _lock:
        _open_traces[id(calls)] = calls
        _C.set_observer(_record)
    try:
        yield calls
    finally:
        with _lock:
            del _open_traces[id(calls)]
            if not _open_traces:
                _C.set_observer(None)
