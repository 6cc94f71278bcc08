"""The supervisor's state machine, fed with what srun and the agents print."""

import itertools
import random

import pytest

from psboot.backends.srun_agents import notice_of
from psboot.launcher.supervising.supervisor import TICK_SECONDS, Command, Supervisor
from psboot.lifecycle.scheduler import NO_ANSWER, JobPhase, JobState
from psboot.protocol import events
from psboot.protocol.agent_lines import AgentLine
from psboot.protocol.messages import AgentGone
from psboot.runs.view import RunView
from psboot.spec.settings import Settings

NODES = ("n1", "n2", "n3")
CANCELLED = "slurmstepd-n1: error: *** STEP 7.0 ON n1 CANCELLED AT 2025-01-01T00:00:00{} ***"
NODE_DOWN = (
    "salloc: error: Node failure on n2",
    "salloc: Job allocation 7 has been revoked.",
    CANCELLED.format(""),
)
TASK_FAILURE = events.Failure("task", "worker-1 on n2 exited with code 1", "n2", "worker", 1, 1)


class Harness:
    """A supervisor with a made-up clock, and a Slurm that answers with `job`."""

    def __init__(self, **flags):
        self.settings = Settings("x", "/x", num_nodes=3, submission="s", ready_timeout=30, **flags)
        self.now, self.job, self.actions = 0.0, JobState(JobPhase.RUNNING), []
        view = RunView([events.Record(0, "", events.Submitted("s", events.Process("h", 1, 1)))])
        self.supervisor = Supervisor(
            self.settings, view, 0, lambda event: events.Record(self.now, "", event, "s")
        )

    def feed(self, item):
        if isinstance(item, str):
            self.supervisor.take_text(item, notice_of)
        else:
            self.supervisor.take_live_record(events.Record(self.now, "s.0", item))

    def tick(self, seconds=TICK_SECONDS):
        for _ in range(round(seconds / TICK_SECONDS)):
            self.now += TICK_SECONDS
            self.supervisor.set_time(self.now)
            self.supervisor.tick(is_input_drained=True)
            while self.supervisor.actions:
                self.actions.append(self.supervisor.actions.pop(0))
                if self.actions[-1] is Command.QUERY_JOB:
                    self.supervisor.take_job_state(self.job)

    def suspend(self, seconds, *, with_supervisor):
        """In the foreground, the supervisor runs on while Slurm suspends the job."""
        self.job = JobState(JobPhase.SUSPENDED, suspended_at=str(self.now))
        if with_supervisor:
            self.now += seconds
        else:
            self.tick(seconds)
        self.job = JobState(JobPhase.RUNNING, suspended_at=str(self.now))
        self.tick(1)


def agent_line(word, node):
    return AgentLine(word, NODES.index(node), node, NODES[0], "7", "0").encode().decode().strip()


def start_up():
    launched = events.Launched(NODES, "7", "0", 0, events.Process("n1", 1, 1))
    joins = [events.NodeJoined(node, 1) for node in NODES]
    return [agent_line("hello", node) for node in NODES], [launched, *joins]


def killed(node):
    return f"srun: error: {node}: task {(NODES.index(node) + 1) % 3}: Killed"


def lost(node):
    return events.Outcome("failed", events.Failure("node", f"node {node} was lost", node))


# For each ending: the lines on stderr, the coordinator's outcome, and the right state and culprit.
ENDINGS = {
    "success": ([], events.Outcome("succeeded"), "succeeded", None),
    "failed task": ([], events.Outcome("failed", TASK_FAILURE), "failed", "n2"),
    "killed agent": ([killed("n3")], lost("n3"), "failed", "n3"),
    "silent agent": ([], lost("n3"), "failed", "n3"),
    "killed coordinator": ([killed("n1")], None, "failed", "n1"),
    "silent coordinator": ([], None, "failed", "n1"),
    "node down": (NODE_DOWN, events.Outcome("interrupted"), "failed", "n2"),
    "scancel": ([CANCELLED.format("")], events.Outcome("interrupted"), "cancelled", None),
    "time limit": ([CANCELLED.format(" DUE TO TIME LIMIT")], None, "timed_out", None),
    "preemption": (
        [CANCELLED.format(" DUE TO PREEMPTION")],
        events.Outcome("interrupted"),
        "preempted",
        None,
    ),
}


def interleaved(chance, *streams):
    """Merge streams at random. Each keeps its own order, as a pipe does."""
    streams = [list(stream) for stream in streams]
    while streams := [stream for stream in streams if stream]:
        yield chance.choice(streams).pop(0)


@pytest.mark.parametrize("ending", ENDINGS)
def test_random_histories_give_the_true_verdict_and_free_the_nodes(ending):
    lines, outcome, state, culprit = ENDINGS[ending]
    for seed in range(60):
        chance, harness = random.Random(seed), Harness()
        hellos, records = start_up()
        for item in interleaved(chance, *([hello] for hello in hellos), records):
            harness.feed(item)
            harness.tick(chance.choice([0, 0.25, 2]))
        for _ in range(chance.randrange(4)):
            harness.suspend(chance.choice([3, 20, 90]), with_supervisor=chance.random() < 0.5)
            harness.feed(events.Output(""))
        assert set(harness.actions) <= {Command.QUERY_JOB}, f"seed {seed} disturbs a healthy run"

        # Some agents never say goodbye, and srun never exits by itself.
        byes = [[agent_line("bye", n)] for n in NODES if n != culprit and chance.random() < 0.7]
        for item in interleaved(
            chance, *([line] for line in lines), filter(None, [outcome]), *byes
        ):
            harness.feed(item)
            harness.tick(chance.choice([0, 0, 0.25]) * (ending != "node down"))
        harness.tick(140)
        ended = harness.supervisor.conclude(harness.job)

        assert (ended.state, ended.failure and ended.failure.node) == (state, culprit), seed
        assert harness.actions[-2:] == [Command.KILL_AGENTS, Command.ABANDON_AGENTS], seed


@pytest.mark.parametrize("lines", list(itertools.permutations(NODE_DOWN)))
def test_a_node_failure_is_no_cancel_in_whatever_order_slurm_tells_it(lines):
    harness = Harness()
    for line in ("salloc: Granted job allocation 7", *lines):
        harness.feed(line)

    ended = harness.supervisor.conclude(NO_ANSWER)

    assert (ended.state, ended.failure.reason) == ("failed", "node n2 was lost: Slurm set it DOWN")


def test_a_node_that_goes_down_before_any_agent_has_spoken_is_left_to_a_spare():
    harness = Harness(spare_nodes=1)
    harness.feed("srun: error: Node failure on n2")
    harness.feed(agent_line("hello", "n1"))
    harness.tick()

    assert harness.actions == [AgentGone("n2", "", is_down=True)]


def test_an_agent_that_dies_before_any_has_spoken_is_named():
    harness = Harness()
    harness.feed("srun: error: n2: task 0: Exited with exit code 2")

    assert harness.supervisor.conclude(NO_ANSWER).failure.reason == (
        "node n2 could not start: its agent ended (Exited with exit code 2)"
    )


def test_a_record_that_the_log_has_given_first_counts_once():
    harness = Harness()
    harness.feed(events.Launched(NODES, "7", "0", 0, events.Process("n1", 1, 1)))
    supervisor, record = harness.supervisor, events.Record(1, "s.0", events.Alert("nan", "words"))

    assert supervisor.take_logged_record(record)
    assert (supervisor.take_live_record(record), len(supervisor.view.alerts)) == (False, 1)
