"""The choice to replay a block, on a made-up clock."""

import itertools
from types import SimpleNamespace

import pytest

from narrowbit.graph import pace


def verdicts(monkeypatch, times, idle=(False,)):
    """What is known after each call, given the seconds that the host and the device take for it."""
    clock = SimpleNamespace(host=0, device=0)

    def now(_):
        at = clock.device
        return SimpleNamespace(at=at, query=lambda: True, elapsed_time=lambda end: (end.at - at) * 1000)

    def work(host, device):
        clock.host += host
        clock.device += max(host, device)

    monkeypatch.setattr(pace.Pace, "_now", now)
    monkeypatch.setattr(pace, "time", SimpleNamespace(perf_counter=lambda: clock.host))
    learner = pace.Pace(SimpleNamespace(query=itertools.cycle(idle).__next__))
    return [learner.run(work, *each) or learner.device_waits() for each in times]


@pytest.mark.parametrize("busy_calls", [0, 2, 100])
def test_a_device_that_was_busy_with_other_work_is_seen_to_wait_afterwards(monkeypatch, busy_calls):
    found = verdicts(monkeypatch, [(1, 50)] * busy_calls + [(1, 0.2)] * pace.PERIOD)
    assert not any(found[:busy_calls])
    assert found[-1]


def test_a_host_that_stalls_now_and_then_is_not_taken_for_a_slow_one(monkeypatch):
    stalls = itertools.cycle([(50, 5), (50, 5), (1, 5)])
    assert not any(verdicts(monkeypatch, itertools.islice(stalls, 100)))


@pytest.mark.parametrize(("blocks", "device", "waits"), [(2, 1.8, True), (30, 1.8, False), (2, 3, False)])
def test_a_device_that_is_often_idle_between_calls_waits_too(monkeypatch, blocks, device, waits):
    idle = [True] + [False] * (blocks - 1)
    assert any(verdicts(monkeypatch, [(1, device)] * 200, idle)) == waits
