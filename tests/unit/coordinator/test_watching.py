"""The alerts and the unattended rules, on the real coordinator with a made-up clock."""

import random

import pytest

from psboot.plan.tasks import Checkpoint, Checkpoints
from psboot.protocol import events, messages
from psboot.spec.settings import Settings
from tests.unit.coordinator.simulation import World

AUTO = {"hang_timeout": 600, "learns_hang_timeout": True}
UNATTENDED = {"unattended": True, "restarts_by_cause": True, "checkpoint": "ck/*", **AUTO}
ECC = "RuntimeError: CUDA error: uncorrectable ECC error encountered"


class Training:
    """A chief that reports steps, in a world of its own."""

    def __init__(self, seed=0, total=10**6, **flags):
        settings = Settings("x", "/x", backend="slurm", framework="plain", grace=2, **flags)
        self.world = World(settings, ["0"] * settings.worker_nodes, seed)
        self.random, self.total = random.Random(seed), total
        self.world.deliver()
        self.begin(0)

    def begin(self, step, counts_from=None):
        self.step, self.sample = step, messages.Sample("worker-0", self.attempt, total=self.total)
        self.offset = 0 if counts_from is None else counts_from - step

    @property
    def attempt(self):
        return self.world.of_kind(events.AttemptStarted)[-1].attempt

    @property
    def alerts(self):
        return [alert.kind for alert in self.world.of_kind(events.Alert)]

    def send(self, message):
        self.world.node_of("worker-0").up.append(message)
        self.world.deliver()

    def train(self, reports, seconds=1.0, stride=1, loss=None):
        for _ in range(reports):
            self.world.tick(seconds)
            if "worker-0" not in self.world.nodes["node0"].running:
                return
            self.step, sample = self.step + stride, self.sample
            value = loss or (1 + 10 / self.step**0.5) * self.random.uniform(0.97, 1.03)
            sample.step, sample.stride, sample.time = (
                self.step + self.offset,
                stride,
                self.world.now,
            )
            sample.metrics, sample.losses = {"loss": value}, sample.losses + 1
            if sample.first_step is None:
                sample.first_step, sample.first_loss = sample.step, None if loss else value
            sample.bad_since = sample.bad_since if sample.bad_losses else self.world.now
            sample.bad_losses = sample.bad_losses + 1 if loss else 0
            self.send(messages.Sample(*(getattr(sample, f) for f in sample.__struct_fields__)))

    def work(self, seconds):
        """Validate or save, which the agent sees."""
        for _ in range(seconds // 10):
            self.world.tick(10)
            self.send(messages.Heartbeat(self.world.now, working=("worker-0",)))

    def save(self):
        saved = Checkpoint(f"ck/step-{self.step}", int(self.world.now * 1e9))
        self.world.checkpoints = Checkpoints((saved, *self.world.checkpoints.usable))

    def settle(self):
        """Let the attempt end, and the next one start if there is to be one."""
        attempt = self.attempt
        for _ in range(200):
            self.world.wind_down()
            if self.world.coordinator.outcome or self.attempt > attempt:
                return self.world.coordinator.outcome
            self.world.tick()
        pytest.fail("the attempt does not end")

    def crash(self, error="ValueError: bad batch", task="worker-0"):
        self.world.node_of(task).exit(task, 1, error)
        return self.settle()


@pytest.mark.parametrize("seed", range(30))
def test_a_healthy_run_of_any_rhythm_raises_nothing(seed):
    run = Training(seed, **UNATTENDED)
    choose = run.random.choice
    seconds, stride = choose([0.5, 2, 15]), choose([1, 10, 500])
    run.world.tick(choose([1, 30, 700]))
    for _ in range(4):
        for _ in range(12):
            run.train(1, seconds * choose([1, 1, 1, 2]), stride)
        run.train(choose([0, 1, 2]), 0.5, stride, loss="nan")
        run.train(1, 0.5, stride)
        run.work(choose([0, 60, 700]))
        run.save()
        if choose([False, True]):
            assert run.crash() is None
            run.begin(run.step, counts_from=choose([None, 0]))

    assert (run.alerts, run.world.coordinator.outcome) == ([], None)


def test_a_nan_loss_is_one_alert_for_as_long_as_it_lasts():
    run = Training()
    for _ in range(2):
        run.train(10)
        run.train(30, loss="nan")

    assert (run.alerts, run.world.coordinator.outcome) == (["nan", "nan"], None)


def test_a_nan_loss_ends_an_unattended_run_with_no_chance_to_save():
    run = Training(**UNATTENDED)
    run.train(10)
    run.train(5, loss="nan")

    assert run.world.exits[0][1].exit_code == -9
    assert run.settle().failure.kind == "training"
    assert run.world.of_kind(events.LossWentBad) == [events.LossWentBad("", 11 * 10**9)]


def test_a_stall_is_an_alert_whatever_is_printed_and_stops_nothing():
    run = Training()
    run.train(10)
    run.world.active.add("worker-0")
    run.world.tick(590)
    assert run.alerts == []
    run.world.tick(900)
    assert (run.alerts, run.world.of_kind(events.TaskEnded)) == (["stalled"], [])


def test_one_line_that_looks_like_a_step_makes_no_stall():
    run = Training(**AUTO)
    run.train(1)
    run.world.active.add("worker-0")
    run.world.tick(4000)
    assert (run.alerts, run.world.nodes["node0"].asked) == ([], set())


def test_a_stall_that_comes_again_at_the_same_step_gets_longer():
    run = Training(**UNATTENDED | {"hang_timeout": 20})
    run.world.active.add("worker-0")
    run.train(10)
    run.world.tick(26)
    assert run.settle() is None
    run.begin(0)
    run.train(10)
    run.world.tick(70)
    run.train(5)

    (restart,) = run.world.of_kind(events.Restarting)
    assert restart.failure.reason.startswith("hung: no step for 20 s")


def test_a_lasting_slowdown_is_an_alert_and_a_short_one_is_not():
    run = Training()
    run.train(100)
    run.train(8, 5)
    run.train(30)
    assert run.alerts == []
    run.train(60, 5)
    assert run.alerts == ["slow"]


@pytest.mark.parametrize(("is_stepping", "alerts"), [(True, ["idle_gpu"]), (False, [])])
def test_a_card_that_is_idle_amid_steps(is_stepping, alerts):
    run = Training()
    for _ in range(40):
        run.train(1, 10) if is_stepping else run.work(10)
        run.send(events.GpuReport((events.GpuUse("node0", "0", "worker-0", 0),)))

    assert run.alerts == alerts


@pytest.mark.parametrize(("flags", "kind"), [({"max_restarts": 1}, None), (UNATTENDED, "training")])
def test_a_trainer_that_ignores_its_checkpoint(flags, kind):
    run = Training(**{"checkpoint": "ck/*"} | flags)
    run.train(100)
    run.save()
    run.crash()
    run.begin(0)
    run.train(3)

    assert run.alerts == ["not_resumed"]
    assert (run.settle().failure.kind if kind else run.world.coordinator.outcome) == kind


@pytest.mark.parametrize(("reports", "alerts"), [(4, ["unfinished"]), (9, [])])
def test_an_exit_well_short_of_the_total_stays_a_success(reports, alerts):
    run = Training(total=1000)
    run.train(reports, stride=100)
    run.world.node_of("worker-0").exit("worker-0", 0)

    assert (run.settle().state, run.alerts) == ("succeeded", alerts)


def test_an_unattended_run_restarts_for_as_long_as_it_saves():
    run = Training(**UNATTENDED)
    for _ in range(12):
        run.train(5)
        run.save()
        assert run.crash() is None
        run.begin(run.step)


@pytest.mark.parametrize(
    ("errors", "rule"),
    [(["A: 1", "A: 2"], "the same error came twice"), (["A", "B", "C"], "three attempts in a row")],
)
def test_an_unattended_run_that_saves_nothing_ends(errors, rule):
    run = Training(**UNATTENDED)
    *earlier, last = map(run.crash, errors)

    assert earlier == [None] * len(earlier)
    assert rule in last.failure.hint


def test_a_save_on_the_way_out_at_the_same_step_is_no_gain():
    run, outcomes = Training(**UNATTENDED), []
    for _ in range(3):
        run.begin(40)
        run.train(2)
        run.save()
        outcomes.append(run.crash())

    assert [outcome and outcome.state for outcome in outcomes] == [None, None, "failed"]


def test_a_spare_takes_over_from_a_node_that_a_gpu_error_follows():
    run = Training(num_nodes=2, spare_nodes=1, max_restarts=1)
    assert [run.crash(ECC, "worker-1") for _ in range(2)] == [None, None]

    assert [event.node for event in run.world.of_kind(events.BadNode)] == ["node1"]
    assert run.world.node_of("worker-1").report.name == "node2"


def test_an_illegal_memory_access_condemns_no_node():
    run = Training(num_nodes=2, max_restarts=1)
    error = "RuntimeError: CUDA error: an illegal memory access was encountered"
    run.crash(error, "worker-1")

    assert run.crash(error, "worker-1").failure.kind == "task"


def test_workers_that_keep_waiting_for_a_ps_have_it_blamed():
    world = World(Settings("x", "/x", backend="slurm", ready_timeout=40), ["0"])
    world.deliver()
    for _ in range(5):
        assert not world.nodes["node0"].asked
        world.tick(10)
        world.nodes["node0"].up.append(messages.StillWaiting("worker-0", 0, "ps-0"))
        world.deliver()
    world.wind_down()

    assert world.coordinator.outcome.failure.role == "ps"
