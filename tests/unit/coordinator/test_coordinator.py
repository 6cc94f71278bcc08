"""The coordinator's state machine, with no process, socket or sleep."""

import random

import pytest

from psboot.coordinator.gangs.gang import FREEZE_SECONDS
from psboot.protocol import events, messages
from psboot.spec.grid import Axis
from psboot.spec.settings import Settings
from tests.unit.coordinator.simulation import World


def started(gpus=("01", "01"), **flags):
    world = World(Settings("x", "/runs/x", num_nodes=len(gpus), backend="slurm", **flags), gpus)
    world.deliver()
    return world


def all_ready(world):
    for node in world.nodes.values():
        for name in node.running:
            node.become_ready(name)
    world.deliver()


def random_world(seed):
    choose = random.Random(seed).choice
    gpus = [choose(["", "0", "01"]) for _ in range(choose([1, 2, 4]))]
    kind = choose(
        [
            {"synchronous": True, "num_ps": choose([1, 3])},
            {"synchronous": True, "framework": "tf_coordinator"},
            {"synchronous": False},
            {"framework": "torch", "num_ps": 0},
            {"sweep": (Axis("a", tuple("1234567")),), "num_ps": 0},
        ]
    )
    limits = {"ready_timeout": 20, "node_timeout": 3, "hang_timeout": choose([None, 4])}
    settings = Settings(
        "x",
        "/x",
        backend="slurm",
        num_nodes=len(gpus),
        max_restarts=choose([0, 2]),
        **limits,
        **kind,
    )
    return World(settings, gpus, seed)


def misbehave(world, rate):
    chance, choose = world.random.random, world.random.choice
    name = choose(list(world.nodes))
    if chance() < rate / 4:
        world.silent.add(name)
        if chance() < 0.5:
            gone = messages.AgentGone(name, "Killed")
            world.coordinator.instruct(world.now, gone)
    if chance() < rate / 4:
        cause = choose(["cancel", "signal", "kill"])
        world.coordinator.instruct(world.now, messages.Interrupt(cause))
    if world.exits and chance() < 0.2:
        node, old = choose(world.exits)
        node.up.extend([events.TaskReady(old.task, old.attempt), old])  # Late, from the past.
    for node in world.reachable():
        for task in sorted(node.running):
            if chance() < rate:
                node.exit(task, 1, choose(["ValueError", "UnavailableError"]))
            elif task not in node.ready and chance() < 0.3:
                node.become_ready(task)
            elif task in node.ready and world.is_driver(task) and chance() < 0.05:
                node.exit(task, 0)


@pytest.mark.parametrize("batch", range(4))
def test_random_histories(batch):
    endings = set()
    for seed in range(batch * 400, (batch + 1) * 400):
        world = random_world(seed)
        rate = world.random.choice([0, 0.005, 0.05])
        while not world.coordinator.outcome:
            assert world.now < 1000, f"seed {seed} does not end"
            misbehave(world, rate)
            world.deliver(chance=0.8)
            world.tick()
        for _ in range(10):
            misbehave(world, 0.5)
            world.deliver()
            world.tick()

        (outcome,) = world.of_kind(events.Outcome)
        assert world.events[-1] is outcome, seed
        assert (outcome.failure is not None) == (outcome.state == "failed"), seed
        attempts = world.of_kind(events.AttemptStarted)
        assert len(attempts) <= 1 + world.settings.max_restarts, seed
        assert len({attempt for attempt, _ in world.releases}) == len(world.releases), seed
        for attempt, ready in world.releases:
            others = {task.name for task in attempts[attempt].tasks} - {attempts[attempt].held}
            assert {(name, attempt) for name in others} <= ready, f"seed {seed}: early chief"
        if outcome.state == "succeeded" and world.settings.sweep:
            done = [e.task for e in world.of_kind(events.TaskEnded) if e.state == "succeeded"]
            assert len(done) == len(set(done)) == 7, seed
        if not rate and not world.settings.hang_timeout:
            assert outcome.state == "succeeded", seed
        endings.add(outcome.failure.kind if outcome.failure else outcome.state)
    assert endings == {"succeeded", "interrupted", "task", "node", "hang"}


def test_stuck_workers_are_stopped_a_minute_after_the_chief():
    world = started(synchronous=True)
    all_ready(world)
    world.node_of("worker-0").exit("worker-0", 0)
    world.deliver()
    world.tick(59)
    world.wind_down()
    assert not world.coordinator.outcome

    world.tick(2)
    world.wind_down()
    assert world.coordinator.outcome.state == "succeeded"
    assert "stopping worker-1, worker-2, worker-3" in world.of_kind(events.Note)[0].text


def test_an_asynchronous_worker_that_computes_outlasts_the_chief():
    world = started()
    world.busy = {"worker-3"}
    world.node_of("worker-0").exit("worker-0", 0)
    world.deliver()
    world.tick(600)
    world.wind_down()
    assert [name for node in world.nodes.values() for name in node.running] == ["ps-0", "worker-3"]
    world.node_of("worker-3").exit("worker-3", 1)
    world.wind_down()
    assert world.coordinator.outcome.state == "failed"


def test_a_crash_loop_backs_off_and_a_long_attempt_resets_it():
    world, waits = started(max_restarts=20), []
    for lifetime in (0, 0, 0, 0, 0, 0, 0, 0, 100, 0):
        world.tick(lifetime)
        world.node_of("worker-1").exit("worker-1", 1)
        world.wind_down()
        failed_at = world.now
        while not any(node.running for node in world.nodes.values()):
            world.tick()
            world.deliver()
        waits.append(world.now - failed_at)
    assert waits == [0, 1, 2, 4, 8, 16, 30, 30, 0, 0]


def test_nodes_that_wake_later_than_the_coordinator_are_not_lost():
    world = started(node_timeout=3)
    world.now += 100
    world.silent = {"node1"}
    world.tick(20)
    world.silent = set()
    world.tick(5)
    world.wind_down()
    assert not world.coordinator.outcome


def test_the_ps_is_ended_only_after_the_workers():
    world = started()
    world.coordinator.instruct(0, messages.Interrupt("cancel"))
    world.tick(5)
    world.deliver()
    assert "ps-0" not in world.node_of("ps-0").asked

    world.wind_down()
    assert world.exits[-1][1].task == "ps-0"
    assert world.coordinator.outcome.state == "interrupted"


def test_a_cause_that_is_reported_after_its_effect_is_still_blamed():
    world = started()
    world.node_of("worker-3").exit("worker-3", 1, "UnavailableError: Socket closed")
    world.deliver()
    world.tick(1)
    world.node_of("ps-0").exit("ps-0", -9)
    world.wind_down()

    failure = world.coordinator.outcome.failure
    assert (failure.role, failure.exit_code, failure.followers) == ("ps", -9, 1)


def test_a_late_message_from_the_last_attempt_is_ignored():
    world = started(synchronous=True, max_restarts=1)
    all_ready(world)
    stale = [events.TaskReady(name, 0) for name, _ in world.said_ready]
    node = world.node_of("worker-2")
    node.exit("worker-2", 1)
    world.wind_down()
    node.up.extend([*stale, world.exits[0][1]])
    world.wind_down()

    assert [attempt for attempt, _ in world.releases] == [0]
    assert node.running == {"worker-2": 1, "worker-3": 1}


def test_a_pause_of_the_coordinator_itself_loses_no_node():
    world = started()
    world.now += 100
    world.coordinator.tick(world.now)
    world.tick(30)
    world.wind_down()

    assert not world.coordinator.outcome


def test_nodes_that_never_join_are_named():
    world = World(
        Settings("x", "/x", local_gpus=((),) * 3, num_nodes=3, ready_timeout=5), ["", "", ""]
    )
    world.silent = {"local1", "local2"}
    world.deliver()
    world.tick(6)

    assert world.coordinator.outcome.failure.reason == "local1, local2 did not join within 5 s"


def test_a_free_slot_takes_the_next_trial_while_the_others_run():
    world = started(sweep=(Axis("a", tuple("123456")),), num_ps=0)
    node = world.node_of("trial-1")
    node.exit("trial-1", 1)
    world.deliver()

    assert sorted(node.running) == ["trial-3", "trial-4"]
    assert sum(len(node.running) for node in world.nodes.values()) == 4


def hung_with_a_node_that_has_not_frozen():
    world = started(hang_timeout=3)
    quick, slow = world.nodes.values()
    while not any(isinstance(order, messages.Freeze) for order in slow.down):
        assert world.now < 20
        world.tick()
    slow.down.clear()
    world.deliver()
    return world, quick, slow


def test_no_hung_task_is_aborted_before_every_node_has_frozen():
    world, quick, slow = hung_with_a_node_that_has_not_frozen()
    assert not quick.asked

    slow.obey(messages.Freeze(tuple(slow.running), 0))
    world.deliver()
    assert quick.asked == {"ps-0", "worker-0", "worker-1"}


def test_a_node_that_never_freezes_does_not_cost_the_others_their_stacks():
    world, quick, _ = hung_with_a_node_that_has_not_frozen()
    world.tick(FREEZE_SECONDS + 1)
    world.deliver()

    assert quick.asked == {"ps-0", "worker-0", "worker-1"}
