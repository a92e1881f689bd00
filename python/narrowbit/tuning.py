"""Tuning and explaining the calls of a trace."""

import json
import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any, TypeVar

from narrowbit import _C
from narrowbit.ops.quantized import CUDA_BACKENDS
from narrowbit.tracing import Call

_MICROSECOND = 1e-6
_Record = TypeVar("_Record", "Tuning", "Explanation")


@dataclass(frozen=True)
class Choice:
    """A kernel in one configuration, with its measured or estimated time."""

    backend: str
    kernel: str
    config: str
    seconds: float | None

    def __str__(self) -> str:
        time = "" if self.seconds is None else f" ({self.seconds / _MICROSECOND:.1f} us)"
        return f"{self.backend}/{self.kernel} {self.config}{time}"


@dataclass(frozen=True)
class Tuning:
    """What `tune` found for one problem."""

    problem: str
    outcome: str
    """One of improved, kept, out of time, refused and failed."""
    before: Choice
    after: Choice
    rejected: list[str]
    """The candidates that gave wrong results."""
    table: str
    """The file that received the winner, if any."""

    def __str__(self) -> str:
        winner = f" -> {self.after}" if self.outcome == "improved" else ""
        return f"{self.problem}\n  {self.outcome}: {self.before}{winner}"


@dataclass(frozen=True)
class Explanation:
    """Which kernel a call would get now, and why."""

    problem: str
    device: str
    backend: str
    kernel: str
    config: str
    source: str
    candidates: list[Choice]
    """With the cost model's estimates."""
    refusals: list[str]

    def __str__(self) -> str:
        choice = f"On {self.device}: {self.backend}/{self.kernel} {self.config}, from {self.source}"
        candidates = (f"  candidate {candidate}" for candidate in self.candidates)
        return "\n".join(
            [self.problem, choice, *candidates, *(f"  refused {line}" for line in self.refusals)]
        )


def _place(call: Call) -> tuple[str, int]:
    """A call's back end and device. On CUDA the back end is left open, so that all three compete."""
    if not isinstance(call, Call):
        raise TypeError(f"calls must come from narrowbit.trace, not be of type {type(call).__name__}")
    return "" if call.backend in CUDA_BACKENDS else call.backend, call.device


def _run(tool: str, place: tuple[str, int], problems: Iterable[str], **options: Any) -> list[dict[str, Any]]:
    request = {"backend": place[0], "device": place[1], "problems": list(problems), **options}
    results: list[dict[str, Any]] = json.loads(_C.run_tool(tool, json.dumps(request)))["results"]
    return results


def _record(kind: type[_Record], result: dict[str, Any], **converted: Any) -> _Record:
    return kind(**{field.name: (result | converted)[field.name] for field in fields(kind)})


def tune(
    calls: Iterable[Call], output: str | os.PathLike[str] | None = None, *, budget: float | None = None
) -> list[Tuning]:
    """Times the kernels that take each traced call, and stores the winners. Formats and recipes stay.

    Args:
        calls: From `narrowbit.trace`.
        output: A file to write, in place of the user's tuning folder, which later calls read.
        budget: Seconds to spend on each device. The default is 120.
    """
    problems = defaultdict(list)
    for call in calls:
        problems[_place(call)].append(call.problem)
    path = None if output is None else os.fspath(output)
    return [
        _record(Tuning, result, before=Choice(**result["before"]), after=Choice(**result["after"]))
        for place, listed in problems.items()
        for result in _run("tune", place, dict.fromkeys(listed), output=path, budget=budget)
    ]


def explain(call: Call) -> Explanation:
    """The kernel for a traced call, where that choice comes from, and which kernels refused."""
    (result,) = _run("explain", _place(call), [call.problem])
    candidates = [Choice(seconds=option.pop("estimate"), **option) for option in result["candidates"]]
    refusals = ["{backend}/{kernel}: {reason}".format_map(refusal) for refusal in result["refusals"]]
    return _record(Explanation, result, candidates=candidates, refusals=refusals)
