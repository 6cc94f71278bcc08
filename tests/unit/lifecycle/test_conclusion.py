"""How a launch is taken to have ended, when its supervisor has said nothing."""

import pytest

from psboot.lifecycle.conclusion import infer_ending
from psboot.lifecycle.scheduler import FORGOTTEN, JobEnd, JobPhase, JobState
from psboot.protocol import events
from psboot.runs.view import RunView

PROCESS = events.Process("host", 1, 0)


def view_after_losing_n2():
    return RunView(
        events.Record(0, launch, event)
        for launch, event in (
            ("", events.Submitted("s", PROCESS)),
            ("s.0", events.Launched(("n1", "n2"), "1", "0", 0, PROCESS)),
            ("s.0", events.Outcome("failed", events.Failure("node", "lost", "n2"))),
        )
    )


def test_a_job_that_is_cancelled_while_it_waits_is_not_judged_by_the_one_before():
    view = view_after_losing_n2()
    view.apply(events.Record(1, "", events.Requeued("lost", counted=True)))
    assert infer_ending(view, JobState(JobPhase.OVER, JobEnd.CANCELLED)).state == "cancelled"


@pytest.mark.parametrize(
    ("job", "is_detached", "lost"),
    [
        (JobState(JobPhase.OVER, JobEnd.NODE_FAILURE, batch_host="n1"), True, "n1"),
        # Slurm forgets a job after some minutes, and its successor may wait for longer.
        (FORGOTTEN, True, "n1"),
        # A run in the foreground has no batch script on its first node.
        (FORGOTTEN, False, "n2"),
    ],
)
def test_a_first_node_that_was_cut_off_cannot_blame_a_sound_node(job, is_detached, lost):
    assert infer_ending(view_after_losing_n2(), job, is_detached=is_detached).failure.node == lost
