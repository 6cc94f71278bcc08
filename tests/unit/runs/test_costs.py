"""A run's time by phase, and the flags that psboot suggests from its resource use."""

import pytest

from psboot.plan.tasks import Task
from psboot.protocol import events
from psboot.runs.costs import seconds_of, suggestions
from psboot.runs.view import RunView
from psboot.spec.settings import Settings

TASK, FAILURE = Task("worker", 0, "n1", rank=0), events.Failure("task", "failed", "n1", "worker", 0)


def view_of(*, cpu=10, use=90, quiet=0.1):
    def ended(attempt, state):
        vitals = events.TaskVitals(
            "worker-0", attempt, peak_memory=1 << 30, cpu_seconds=cpu, quiet_seconds=quiet
        )
        return events.TaskEnded("worker-0", state, 0, vitals=vitals)

    process = events.Process("login", 1, 1)
    history = [
        (10, events.Launched(("n1",), "7", "0", 0, process)),
        (11, events.NodeJoined("n1", 1, "", 2, 64 << 30)),
        (11, events.AttemptStarted(0, (TASK,))),
        (13, events.TaskStarted("worker-0", 0, 1)),
        (53, ended(0, "failed")),
        (55, events.Restarting(FAILURE)),
        (56, events.AttemptStarted(1, (TASK,))),
        (58, events.TaskStarted("worker-0", 1, 1)),
        (118, ended(1, "succeeded")),
        (
            118,
            events.GpuReport(
                (events.GpuUse("n1", "0", "worker-0", samples=9, mean_utilization=use),)
            ),
        ),
    ]
    first, last = (
        events.Record(0, "", events.Submitted("s", process)),
        events.Record(118, "", events.Ended("succeeded")),
    )
    return RunView([first, *(events.Record(time, "s.0", event) for time, event in history), last])


def test_the_time_from_a_failure_to_the_next_start_is_recovering():
    seconds = seconds_of(Settings("x", "/x", has_own_job=True), view_of())

    assert seconds == {"queued": 10, "starting": 3, "running": 100, "recovering": 5}


@pytest.mark.parametrize(
    ("flags", "figures", "expected"),
    [
        ({}, {"cpu": 95, "use": 30}, []),
        ({"exclusive": False}, {"cpu": 95}, ["--mem=2G"]),
        ({"asked": ("cpus_per_node",)}, {"use": 30}, []),
        (
            {"exclusive": False},
            {"cpu": 95, "use": 30, "quiet": 12},
            ["--mem=2G", "--cpus_per_node=4"],
        ),
    ],
)
def test_a_flag_is_suggested_only_when_the_measurements_support_it(flags, figures, expected):
    lines = suggestions(Settings("x", "/x", **flags), view_of(**figures))

    assert [line.split()[0] for line in lines] == expected
