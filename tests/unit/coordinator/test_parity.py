"""A cluster and a sweep of one trial give the same verdict for the same history."""

import random
from collections import Counter

import pytest

from psboot.plan.frameworks import FRAMEWORKS
from psboot.protocol import events, messages
from psboot.spec.grid import Axis
from psboot.spec.settings import Settings
from tests.unit.coordinator.simulation import World

ERRORS = ("ValueError: bad", "ConnectionResetError: Connection reset by peer")


def cluster_and_trial(framework, **flags):
    """Return two worlds in which the same four workers run on the same two nodes."""
    flags |= {"backend": "slurm", "num_nodes": 2, "framework": framework}
    flags |= {
        "num_ps": int(FRAMEWORKS[framework](Settings("x", "/x")).has_ps),
        "node_timeout": 3,
        "grace": 2,
    }
    swept = {"sweep": (Axis("a", ("1",)),), "has_cluster_trials": True, "workers_per_trial": 4}
    return [World(Settings("x", "/x", **flags, **more), ["01", "01"]) for more in ({}, swept)]


def name_in(world, task):
    if not world.settings.sweep:
        return task
    return (
        "trial-0"
        if task == FRAMEWORKS[world.settings.framework](world.settings).chief
        else f"trial-0.{task}"
    )


def random_history(chance, tasks):
    """Return steps that name tasks as a cluster does."""
    makers = {
        "exit": lambda: (
            chance.choice(tasks),
            chance.choice([0, 0, 0, 1, -9]),
            chance.choice(ERRORS),
        ),
        "print": lambda: (chance.sample(tasks, chance.randint(1, 2)), chance.choice([1, 5, 70])),
        "wait": lambda: (chance.choice([0.5, 1, 3, 10]),),
        "suspend": lambda: (chance.choice([5, 100]),),
        "lose": tuple,
    }
    kinds = chance.choices(list(makers), weights=(12, 4, 4, 2, 1), k=chance.randint(1, 9))
    return [(kind, *makers[kind]()) for kind in kinds]


def let_time_pass(world, seconds):
    for _ in range(round(2 * seconds)):
        if not world.coordinator.outcome:
            world.tick()
            world.wind_down()


def exit_if_running(world, task, *how):
    for node in world.reachable():
        if name_in(world, task) in node.running:
            node.exit(name_in(world, task), *how)
    world.wind_down()


def play(world, history, tasks):
    """Return the verdict, with the culprit named as in a cluster."""
    world.deliver()
    for step in history:
        match step:
            case "exit", task, code, error:
                exit_if_running(world, task, code, error)
            case "print", printing, seconds:
                world.active = {name_in(world, task) for task in printing}
                let_time_pass(world, seconds)
                world.active = set()
            case "wait", seconds:
                let_time_pass(world, seconds)
            case "suspend", seconds:
                world.now += seconds
                let_time_pass(world, 0.5)
            case ("lose",):
                world.silent.add("node1")
                world.coordinator.instruct(world.now, messages.AgentGone("node1", "Killed"))
                world.wind_down()
    for task in filter(world.is_driver, tasks):
        exit_if_running(world, task, 0)
    let_time_pass(world, 60)

    outcome = world.coordinator.outcome
    if not (failure := outcome.failure):
        return outcome.state, None, None
    chief = FRAMEWORKS[world.settings.framework](world.settings).chief
    reason = failure.reason.replace("trial-0.", "").replace("trial-0", chief)
    return outcome.state, failure.kind, (reason, failure.followers, failure.exit_code)


@pytest.mark.parametrize("framework", ["tf_ps", "tf_coordinator", "torch", "plain"])
def test_the_same_history_gives_the_same_verdict_and_culprit(framework):
    seen = Counter()
    for seed in range(300):
        chance = random.Random(seed)
        cluster, trial = cluster_and_trial(framework, hang_timeout=chance.choice([None, 4]))
        cluster.deliver()
        tasks = [task.name for task in cluster.of_kind(events.AttemptStarted)[0].tasks]
        history = random_history(chance, tasks)

        verdict = play(cluster, history, tasks)

        assert play(trial, history, tasks) == verdict, (seed, history)
        seen[verdict[1] or verdict[0]] += 1
    assert seen.keys() == {"succeeded", "task", "hang", "node"}
