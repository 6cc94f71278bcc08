"""The coordinator under any order of deaths, losses, sick GPUs, spares and restarts."""

import random
from collections import Counter

import pytest
from msgspec.structs import replace

from psboot.protocol import events, messages
from psboot.spec.grid import Axis
from psboot.spec.settings import Settings
from psboot.spec.sidecars import Sidecar
from tests.unit.coordinator.simulation import World

GRID = (Axis("a", tuple("1234567")),)
KINDS = (
    {"max_worker_restarts": 2, "num_ps": 3},
    {"max_worker_restarts": 1, "ps_nodes": 1, "evaluator": True},
    {"max_worker_restarts": 1, "framework": "tf_coordinator", "synchronous": True},
    {"max_worker_restarts": 1, "framework": "plain", "num_ps": 0, "hold": 2, "resume_arg": ("-r",)},
    {"synchronous": True, "sidecar": (Sidecar("board", ("true",)),)},
    {"framework": "torch", "num_ps": 0, "resume_arg": ("-r",)},
    {"sweep": GRID, "num_ps": 0, "hold": 2},
    {"sweep": GRID, "has_cluster_trials": True, "workers_per_trial": 2, "resume_arg": ("-r",)},
    {"sweep": GRID, "has_cluster_trials": True, "workers_per_trial": 3, "framework": "torch"},
)


def world_of(seed=0, gpus="01", **flags):
    timeouts = {"node_timeout": 3, "ready_timeout": 20, "grace": 2}
    settings = Settings("x", "/x", backend="slurm", **(timeouts | flags))
    return World(settings, [gpus] * settings.worker_nodes + [""] * settings.ps_nodes, seed)


def lose(world, name):
    world.silent.add(name)
    world.coordinator.instruct(world.now, messages.AgentGone(name, "Killed"))


def wait_out_cut_off_nodes(world):
    while world.coordinator.state.maybe_writing:
        world.tick()
        world.wind_down()


def misbehave(world, rate):
    chance, names = world.random.random, list(world.nodes)
    name = world.random.choice(names)
    if chance() < rate and name != names[0]:
        lose(world, name) if chance() < 0.6 else world.silent.add(name)
    if chance() < rate / 2 and world.nodes[name].report.gpus:
        world.nodes[name].faults = {"1": "is lost"}
    if chance() < rate / 2:
        world.nodes[names[0]].up.append(messages.Restart())
    if chance() < rate / 10:
        world.coordinator.instruct(world.now, messages.Interrupt("cancel"))
    for node in world.reachable():
        for task in sorted(node.running):
            if task in node.asked and chance() < 0.5:
                node.exit(task, -15)
            elif chance() < rate:
                node.exit(task, 1, world.random.choice(["ValueError", "UnavailableError"]))
            elif task not in node.ready and chance() < 0.5:
                node.become_ready(task)
            elif (
                task in node.ready
                and (world.is_driver(task) or "evaluator" in task)
                and chance() < 0.1
            ):
                node.exit(task, 0)


def check_history(world):
    settings, out, tasks, done = world.settings, set(), {}, Counter()
    for event in world.events:
        match event:
            case events.NodeLeft():
                assert event.failure.node not in out
                assert event.remaining >= settings.fewest_nodes
                out.add(event.failure.node)
            case events.AttemptStarted() if event.tasks:
                tasks, done = {task.name: task for task in event.tasks}, Counter()
                placed = [task for task in event.tasks if task.role in ("worker", "ps")]
                assert not out & {task.node for task in placed}
                assert len({task.address for task in event.tasks}) == len(tasks)
                assert [task.rank for task in placed if task.rank >= 0] == list(
                    range(len(placed) - settings.num_ps)
                )
                assert not any(
                    world.sick_at[event.attempt] & {task.node} for task in placed if task.gpus
                )
            case events.RestartingAlone():
                first = tasks[event.task.name]
                assert (event.task.address, event.task.gpus) == (first.address, first.gpus)
                assert 0 < event.task.restarts <= settings.max_worker_restarts
                assert event.task.node not in out
            case events.TrialAssigned():
                assert event.task.node not in out
                assert not done[event.task.name]
            case events.TaskEnded():
                done[event.task] += event.state == "succeeded"
    paid = [event for event in world.of_kind(events.Restarting) if event.failure.kind != "node"]
    assert len(paid) <= settings.max_restarts
    if world.coordinator.outcome.state == "succeeded":
        needed = [
            name for name, task in tasks.items() if world.is_driver(name) and task.node not in out
        ]
        needed += [f"trial-{n}" for n in range(settings.trial_count)]
        dismissed = "".join(
            note.text for note in world.of_kind(events.Note) if "idle for" in note.text
        )
        assert all(done[name] == 1 or name in dismissed for name in needed)


@pytest.mark.parametrize("kind", range(len(KINDS)))
def test_random_histories(kind):
    seen = Counter()
    for seed in range(150):
        choose = random.Random(seed).choice
        shape = {
            "num_nodes": choose([2, 3]),
            "spare_nodes": choose([0, 1, 2]),
            "min_nodes": choose([None, 1, 2]),
        }
        world = world_of(seed, max_restarts=choose([0, 2]), **shape, **KINDS[kind])
        rate = choose([0, 0.01, 0.04])
        while not world.coordinator.outcome:
            assert world.now < 2000, f"seed {seed} does not end"
            misbehave(world, rate)
            world.deliver(chance=0.9)
            world.tick()
        try:
            check_history(world)
            assert rate or world.coordinator.outcome.state == "succeeded"
        except AssertionError as error:
            raise AssertionError(f"seed {seed}") from error
        seen.update({type(event) for event in world.events} | {world.coordinator.outcome.state})
    assert all(seen[each] for each in ("succeeded", "failed", events.NodeLeft, events.RestartAsked))


def running(world):
    return {
        task: name
        for name, node in world.nodes.items()
        for task in node.running
        if name not in world.silent
    }


def test_a_dead_ps_restarts_no_worker_alone():
    world = world_of(num_nodes=2, max_worker_restarts=1, max_restarts=1)
    world.deliver()
    world.node_of("worker-3").exit("worker-3", 1, "UnavailableError: Socket closed")
    world.deliver()
    world.tick(1)
    world.node_of("ps-0").exit("ps-0", -9)
    world.wind_down()

    assert not world.of_kind(events.RestartingAlone)
    assert [(e.failure.role, e.failure.followers) for e in world.of_kind(events.Restarting)] == [
        ("ps", 1)
    ]


def test_tasks_that_die_of_a_silent_node_use_up_no_restart():
    world = world_of(num_nodes=2, spare_nodes=1, framework="torch", num_ps=0)
    world.deliver()
    world.silent.add("node1")
    world.node_of("worker-0").exit("worker-0", 1, "DistNetworkError")
    for _ in range(10):
        world.tick()
        world.wind_down()
    assert "worker-3" not in running(world)  # The one on the silent node may still be writing.
    wait_out_cut_off_nodes(world)

    assert not world.coordinator.outcome
    assert running(world)["worker-3"] == "node2"


@pytest.mark.parametrize(
    ("flags", "attempts"), [({}, 1), ({"num_ps": 3}, 2), ({"framework": "plain", "num_ps": 0}, 2)]
)
def test_only_workers_with_a_ps_to_share_can_be_done_without(flags, attempts):
    world = world_of(num_nodes=3, min_nodes=2, **flags)
    world.deliver()
    lose(world, "node2")
    world.wind_down()

    assert len(world.of_kind(events.AttemptStarted)) == attempts
    assert len(running(world)) == 4 + world.settings.num_ps


def test_a_spare_stands_in_for_a_ps_node_and_a_lost_spare_changes_nothing():
    world = world_of(num_nodes=1, spare_nodes=2, ps_nodes=1, num_ps=2)
    world.deliver()
    lose(world, "node1")
    world.wind_down()
    assert len(world.of_kind(events.AttemptStarted)) == 1
    lose(world, "node3")
    world.wind_down()

    assert running(world) == {
        "worker-0": "node0",
        "worker-1": "node0",
        "ps-0": "node2",
        "ps-1": "node2",
    }


@pytest.mark.parametrize("is_whole_job", [False, True])
def test_a_signal_to_one_node_is_its_loss_and_one_to_all_is_a_stop(is_whole_job):
    world = world_of(num_nodes=2, spare_nodes=1)
    world.deliver()
    for name in ("node1", "node0") if is_whole_job else ("node1",):
        world.nodes[name].up.append(messages.Interrupt("signal"))
        world.nodes[name].asked |= set(filter(world.is_driver, world.nodes[name].running))
        world.wind_down()
    world.tick(3)
    world.wind_down()

    assert bool(world.coordinator.outcome) == is_whole_job
    assert (
        len(world.of_kind(events.NodeLeft))
        == len(world.of_kind(events.Restarting))
        == (not is_whole_job)
    )


def test_finished_training_outlives_its_ps_and_its_nodes_while_the_evaluator_works():
    world = world_of(num_nodes=2, spare_nodes=1, evaluator=True, max_restarts=1)
    world.deliver()
    for worker in range(4):
        world.node_of(f"worker-{worker}").exit(f"worker-{worker}", 0)
    world.deliver()
    world.node_of("ps-0").exit("ps-0", -9)
    lose(world, "node1")
    world.node_of("evaluator-0").exit("evaluator-0", 0)
    world.wind_down()

    assert world.coordinator.outcome.state == "succeeded"


def test_an_asynchronous_cluster_carries_on_without_a_sick_node():
    world = world_of(num_nodes=3, min_nodes=2)
    world.deliver()
    world.nodes["node2"].faults = {"0": "is lost"}
    world.nodes["node2"].exit("worker-4", 1)
    world.wind_down()

    assert set(running(world).values()) == {"node0", "node1"}
    assert (len(running(world)), len(world.of_kind(events.AttemptStarted))) == (5, 1)


def test_a_lost_gpu_that_nothing_makes_up_for_is_its_nodes_failure():
    world = world_of(num_nodes=2, max_restarts=1)
    world.deliver()
    world.nodes["node1"].faults = {"0": "is lost"}
    world.nodes["node1"].exit("worker-2", 1)
    world.wind_down()

    assert (world.coordinator.outcome.failure.kind, world.coordinator.outcome.failure.node) == (
        "node",
        "node1",
    )


def test_a_first_node_that_is_short_of_a_gpu_keeps_the_evaluator():
    world = world_of(num_nodes=1, spare_nodes=1, evaluator=True)
    joined = world.nodes["node0"].up[0]
    joined.report = replace(joined.report, missing_gpus=1, ports=(1, 2, 3))
    world.deliver()

    assert running(world) == {
        "evaluator-0": "node0",
        **dict.fromkeys(("ps-0", "worker-0", "worker-1"), "node1"),
    }


@pytest.mark.parametrize("fate", ["lost", "sick"])
def test_a_sweeps_last_trial_goes_to_the_spare(fate):
    world = world_of(gpus="0", num_nodes=2, spare_nodes=1, sweep=(Axis("a", ("1", "2")),), num_ps=0)
    world.deliver()
    world.nodes["node0"].exit("trial-0", 0)
    world.deliver()
    node = world.nodes["node1"]
    node.faults = {"0": "is lost"} if fate == "sick" else {}
    node.exit("trial-1", -9)
    world.coordinator.receive(world.now, "node1", node.up.pop())
    if fate == "lost":
        lose(world, "node1")
    world.deliver()
    world.node_of("trial-1").exit("trial-1", 0)
    world.deliver()

    assert world.coordinator.outcome.state == "succeeded"
    assert world.of_kind(events.NodeLeft)[0].spare == "node2"


@pytest.mark.parametrize("shape", [{"num_nodes": 3, "min_nodes": 1}, {"spare_nodes": 2}])
def test_the_first_node_goes_on_alone_where_it_is_enough(shape):
    world = world_of(framework="plain", num_ps=0, **shape)
    world.deliver()
    world.silent = {"node1", "node2"}
    for _ in range(12):
        world.tick()
        world.wind_down()
    wait_out_cut_off_nodes(world)

    assert running(world) == {"worker-0": "node0", "worker-1": "node0"}
    assert not world.coordinator.outcome


def test_the_first_node_blames_itself_where_it_is_not_enough():
    world = world_of(num_nodes=3, min_nodes=2)
    world.deliver()
    world.silent = {"node1", "node2"}
    world.tick(4)
    world.wind_down()

    assert world.coordinator.outcome.failure.node == "node0"


def test_a_restart_does_not_wait_for_a_silent_spare():
    world = world_of(num_nodes=1, spare_nodes=1, max_restarts=1)
    world.deliver()
    world.silent = {"node1"}
    world.node_of("worker-1").exit("worker-1", 1)
    world.wind_down()

    assert world.nodes["node0"].running == {"ps-0": 1, "worker-0": 1, "worker-1": 1}


def trained_with_an_evaluator():
    world = world_of(num_nodes=1, evaluator=True, max_restarts=1)
    world.deliver()
    for worker in ("worker-0", "worker-1"):
        world.node_of(worker).exit(worker, 0)
    world.deliver()
    return world, world.nodes["node0"]


def test_a_slow_evaluator_is_asked_to_stop_before_it_is_killed():
    world, node = trained_with_an_evaluator()
    world.tick(world.settings.grace + 1)
    world.deliver()
    assert (node.asked, set(node.running)) == ({"evaluator-0"}, {"evaluator-0", "ps-0"})

    world.wind_down()
    assert world.coordinator.outcome.state == "succeeded"


@pytest.mark.parametrize(
    ("interrupt", "state"),
    [
        (messages.Interrupt("cancel", is_deadline=True), "succeeded"),
        (messages.Interrupt("signal"), "succeeded"),
        (messages.Interrupt("cancel"), "interrupted"),
    ],
)
def test_the_end_of_the_job_during_the_evaluator_leaves_the_training_finished(interrupt, state):
    world, _ = trained_with_an_evaluator()
    world.tick(2)
    world.coordinator.instruct(world.now, interrupt)
    world.wind_down()

    assert world.coordinator.outcome.state == state


def test_a_dismissed_worker_that_never_exits_does_not_hold_up_the_end():
    world = world_of(gpus="0", num_nodes=2)
    world.deliver()
    world.node_of("worker-0").exit("worker-0", 0)
    stuck = world.node_of("worker-1")
    for _ in range(200):
        world.tick(1)
        world.deliver()
        if world.coordinator.outcome:
            break
    assert not stuck.running
    assert world.coordinator.outcome.state == "succeeded"


def test_a_slow_search_for_a_trials_checkpoint_is_no_hang():
    world = world_of(gpus="0", sweep=GRID, num_ps=0, resume_arg=("-r",), hang_timeout=2)
    (node,) = world.nodes.values()
    world.coordinator.receive(0, node.report.name, node.up.popleft())
    world.tick(10)
    assert [type(order) for order in node.down] == [messages.Locate]


@pytest.mark.parametrize(("seconds", "still_writing"), [(1, set()), (15, {"node1"})])
def test_only_a_prompt_hang_up_shows_that_a_down_node_is_dead(seconds, still_writing):
    world = world_of(num_nodes=2, spare_nodes=1, node_timeout=15, grace=20)
    world.deliver()
    world.silent.add("node1")
    world.coordinator.instruct(world.now, messages.AgentGone("node1", "", is_down=True))
    world.tick(seconds)
    world.coordinator.take_hang_up(world.now, "node1")
    assert set(world.coordinator.state.maybe_writing) == still_writing
