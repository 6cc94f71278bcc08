"""A chain's decisions over seeded histories of endings."""

import random

import pytest

from psboot.lifecycle.chain import needs_successor, next_step
from psboot.lifecycle.conclusion import infer_ending
from psboot.protocol import events
from psboot.protocol.events import Ended, Failure, Record
from psboot.runs.view import RunView
from psboot.slurm.jobs import JobInfo
from psboot.spec.settings import Settings

PROCESS = events.Process("host", 1, 0)
GOES_ON = {
    "limit": Ended("timed_out"),
    "preempted": Ended("preempted"),
    "node": Ended("failed", Failure("node", "lost", "n2")),
    # With these, the batch script has died, and only Slurm's word is left, if that.
    "first node": JobInfo("NODE_FAIL", batch_host="n1"),
    "forgotten": None,
}
ENDS = {
    "success": Ended("succeeded"),
    "bug": Ended("failed", Failure("task", "raised", "n1", "worker", 0, 1)),
    "hang": Ended("failed", Failure("hang", "hung")),
    "scancel": Ended("cancelled"),
    "scancel that kills the script": JobInfo("CANCELLED"),
    "psboot cancel at the limit": Ended("timed_out"),
}


class Chain:
    def __init__(self, seed):
        self.random, self.view, self.time = random.Random(seed), RunView(), 0
        max_jobs = self.random.randint(2, 8)
        self.settings = Settings("x", "/x", submission="s", max_jobs=max_jobs, checkpoint="c*")
        self.saved, self.idle_jobs, self.restarts, self.counted = 0, 0, 0, 1
        self.apply(events.Submitted("s", PROCESS))
        self.apply(events.Queued("1"))

    def apply(self, event, launch=""):
        self.time += 1
        self.view.apply(Record(self.time, launch, event))

    def run_job(self, fate):
        job = self.view.job.job_id
        self.apply(events.JobStarted(str(self.saved)))
        if needs_successor(self.settings, self.view) and self.random.random() < 0.8:
            self.apply(events.SuccessorQueued(str(int(job) + 1)))
        name = self.settings.launch_name(job, self.restarts)
        self.apply(events.Launched(("n1", "n2"), job, "0", self.restarts, PROCESS), name)
        assert (self.view.launch.name, self.view.state) == (name, "starting")
        has_saved = self.random.random() < 0.7
        self.saved, self.idle_jobs = self.saved + has_saved, 0 if has_saved else self.idle_jobs + 1
        if fate.startswith("psboot cancel"):
            self.apply(events.Interrupted("cancelled", by="user"))
        ended = (GOES_ON | ENDS)[fate]
        ended = ended if isinstance(ended, Ended) else infer_ending(self.view, ended)
        return next_step(self.settings, self.view, ended, str(self.saved))


@pytest.mark.parametrize("seeds", [range(n, n + 250) for n in range(0, 1000, 250)], ids=str)
def test_a_chain_goes_on_exactly_when_that_can_help(seeds):
    for seed in seeds:
        chain = Chain(seed)
        view, settings = chain.view, chain.settings
        while view.live:
            fate = chain.random.choice([*GOES_ON] * 5 + [*ENDS])
            step, successor, old = chain.run_job(fate), view.successor, view.launch
            is_free = fate == "preempted" and not successor
            has_room = is_free or chain.counted < settings.max_jobs
            should_go_on = fate in GOES_ON and chain.idle_jobs < 2 and has_room
            assert isinstance(step, events.Requeued) == should_go_on, (seed, fate)
            chain.apply(step)
            if should_go_on:
                assert step.job_id == successor
                chain.counted += not is_free
                chain.restarts = 0 if successor else chain.restarts + 1
                # A coordinator that was only cut off changes nothing any more.
                chain.apply(events.Outcome("succeeded"), old.name)
                chain.apply(old.event, old.name)
                assert (view.state, view.launch.outcome) == ("pending", None)
            elif fate in GOES_ON and chain.idle_jobs == 2:
                assert "saved no checkpoint" in view.failure.reason
            assert (view.state == "succeeded") == (fate == "success")
        assert len({launch.event.job_id for launch in view.launches}) <= settings.max_jobs


def test_a_job_that_is_cancelled_while_it_waits_is_not_judged_by_the_one_before():
    chain = Chain(0)
    chain.run_job("node")
    chain.apply(events.Outcome("failed", GOES_ON["node"].failure), chain.view.launch.name)
    chain.apply(events.Requeued("lost", counted=True))
    assert infer_ending(chain.view, JobInfo("CANCELLED"), ()).state == "cancelled"


@pytest.mark.parametrize(
    ("job", "is_detached", "lost"),
    [
        (JobInfo("NODE_FAIL", batch_host="n1"), True, "n1"),
        # Slurm forgets a job after some minutes, and its successor may wait for longer.
        (None, True, "n1"),
        # A run in the foreground has no batch script on its first node.
        (None, False, "n2"),
    ],
)
def test_a_first_node_that_was_cut_off_cannot_blame_a_sound_node(job, is_detached, lost):
    chain = Chain(0)
    chain.run_job("node")
    chain.apply(events.Outcome("failed", GOES_ON["node"].failure), chain.view.launch.name)
    assert infer_ending(chain.view, job, is_detached=is_detached).failure.node == lost
