"""Sweeps on places that fail every trial, and with trials that fail everywhere."""

import random
from collections import Counter

import pytest

from psboot.protocol import events
from psboot.spec.grid import Axis
from psboot.spec.settings import Settings
from tests.unit.coordinator.simulation import World

ECC = "CUDA error: uncorrectable ECC error encountered"


def sweep(count, fails, *, gpus=("01", "01"), error="RuntimeError", seed=0, **flags):
    """Run trials that take 5 s, or fail at once where `fails(trial, task)`."""
    grid = (Axis("n", tuple(map(str, range(count)))),)
    settings = Settings(
        "x", "/x", num_nodes=len(gpus), backend="slurm", num_ps=0, sweep=grid, **flags
    )
    world, began = World(settings, gpus, seed), {}
    while not world.coordinator.outcome:
        assert world.now < 100 * count
        world.deliver()
        tasks = {event.task.name: event.task for event in world.of_kind(events.TrialAssigned)}
        exits = len(world.exits)
        for node in world.nodes.values():
            for name, attempt in list(node.running.items()):
                if (name, attempt) not in began and fails(tasks[name]):
                    node.exit(name, 1, error)
                elif world.now >= began.setdefault((name, attempt), world.now) + 5:
                    node.exit(name, 0)
        if exits == len(world.exits):
            world.tick()
    world.collect()
    return world


def starts(world):
    return [event.task for event in world.of_kind(events.TrialAssigned)]


def failed(world):
    states = {event.task: event.state for event in world.of_kind(events.TaskEnded)}
    return {int(name.split("-")[1]) for name, state in states.items() if state != "succeeded"}


def notes(world):
    return "\n".join(note.text for note in world.of_kind(events.Note))


def on_bad_gpu(task):
    return (task.node, task.gpus) == ("node1", ("1",))


@pytest.mark.parametrize("error", [ECC, "RuntimeError"])
@pytest.mark.parametrize("count", [4, 40])
def test_one_bad_gpu(count, error):
    world = sweep(count, on_bad_gpu, error=error)
    assert world.coordinator.outcome.state == "succeeded"
    assert sum(map(on_bad_gpu, starts(world))) <= 8
    assert "GPU 1 of node1 is set aside" in notes(world) or (count, error) == (4, "RuntimeError")


@pytest.mark.parametrize("max_restarts", [0, 1])
def test_one_full_disk(max_restarts):
    world = sweep(
        200,
        lambda task: task.node == "node0",
        gpus=("0123", "0123"),
        error="OSError: [Errno 28] No space left on device",
        max_restarts=max_restarts,
    )
    assert world.coordinator.outcome.state == "succeeded"
    assert "node node0 is set aside" in notes(world)
    assert sum(task.node == "node0" for task in starts(world)) <= 20


def test_a_sweep_in_which_every_trial_fails_ends_at_once():
    world = sweep(100, lambda _: True)
    assert (len(failed(world)), notes(world)) == (100, "")
    assert len(starts(world)) <= 108
    assert world.now < 5


@pytest.mark.parametrize("seed", range(40))
def test_only_trials_at_fault_fail_and_none_runs_more_than_twice(seed):
    chance = random.Random(seed)
    first = chance.randrange(40)
    faulty = {*range(first, min(40, first + chance.randrange(15))), *chance.sample(range(40), 5)}
    has_bad_gpu = seed % 2

    world = sweep(40, lambda t: t.index in faulty or (has_bad_gpu and on_bad_gpu(t)), seed=seed)

    assert failed(world) == faulty
    assert max(Counter(task.index for task in starts(world)).values()) <= 2
    assert {note.split(" is ")[0] for note in notes(world).splitlines()} <= (
        {"GPU 1 of node1"} if has_bad_gpu else set()
    )
    assert world.now <= (40 - len(faulty)) * 5 / (4 - has_bad_gpu) + 20


def test_flaky_trials_do_not_use_up_the_slots():
    chance = random.Random(0)
    world = sweep(300, lambda _: chance.random() < 0.3, max_restarts=3)
    assert len({(task.node, task.gpus) for task in starts(world)[-40:]}) >= 3
