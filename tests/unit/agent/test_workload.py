"""Telling a busy task from an idle one by its CPU time, after the chief has succeeded."""

import itertools

import pytest

from psboot.agent.tasks.workload import Workload


def busy_windows(cpu_seconds):
    workload = Workload()
    totals = itertools.accumulate([0, *cpu_seconds])
    return [number for number, total in enumerate(totals) if workload.is_busy((total, 0))]


def test_a_poll_twice_a_minute_is_no_work():
    assert busy_windows([0.3, 0, 0, 0, 0, 0] * 10) == []


@pytest.mark.parametrize("share", [0.04, 1])
def test_steady_work_shows_within_the_minute_and_ends_with_its_last_window(share):
    windows = busy_windows([5 * share] * 20 + [0] * 20)
    assert windows[0] < 12
    assert windows == list(range(windows[0], 21))


@pytest.mark.parametrize(
    ("line", "is_new"),
    [
        ("I1230 06:27:{:02}.123456 1400 session_manager.py:436] Waiting for model", False),
        ("2026-12-30 06:27:{:02},123 CreateSession still waiting for worker: /job:ps", False),
        ("scored batch {}", True),
        ("2026-12-30 06:27:00 step {}", True),
    ],
)
def test_only_a_line_that_differs_in_more_than_its_time_is_new(line, is_new):
    workload = Workload()
    assert workload.has_news([line.format(1)])
    assert workload.has_news([line.format(1), line.format(31)]) == is_new
