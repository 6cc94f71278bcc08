"""What an Executor's caller is told when a worker ends: whether its call has failed, and when."""

import pytest

from psboot.protocol import calls, messages
from psboot.spec.settings import Settings
from tests.unit.coordinator.simulation import World


def started(gpus=("0", "0"), **flags):
    """Return a run whose workers are all ready. worker-1 is on the second node."""
    nodes = len(gpus) - flags.get("spare_nodes", 0)
    settings = Settings(
        "x", "/x", num_nodes=nodes, min_nodes=1, backend="slurm", is_executor=True, **flags
    )
    world = World(settings, gpus)
    world.deliver()
    for node in world.nodes.values():
        node.up += [calls.WorkerReady(calls.worker_id(*task)) for task in node.running.items()]
    world.deliver()
    return world


def crash(world, code):
    """End worker-1 during call 7, and return its node."""
    node = world.node_of("worker-1")
    node.exit("worker-1", code)
    node.up.append(calls.WorkerLeft("worker-1 0", 7))
    world.deliver()
    return node


def exits(world):
    return [m for m in world.coordinator.state.to_caller if isinstance(m, calls.WorkerLeft)]


def workers(world):
    return [sorted(node.running) for node in world.reachable()]


@pytest.mark.parametrize(("code", "seconds"), [(-11, 0), (0, 0), (-9, 2.5)])
def test_a_crash_fails_its_call_and_the_worker_starts_again(code, seconds):
    world = started()
    crash(world, code)
    world.tick(seconds)

    ((call, exit_code),) = [(left.call, left.failure.exit_code) for left in exits(world)]
    assert (call, exit_code) == (7, code)
    assert workers(world) == [["worker-0"], ["worker-1"]]


def test_a_worker_that_is_killed_with_its_node_does_not_fail_its_call():
    world = started()
    name = crash(world, -9).report.name
    world.silent.add(name)
    world.coordinator.instruct(world.now, messages.AgentGone(name, "it was killed"))

    assert exits(world) == [calls.WorkerLeft("worker-1 0")]


def test_a_cut_off_nodes_calls_wait_until_its_workers_must_be_dead_and_a_spare_takes_over():
    world = started(("0", "0", "01"), spare_nodes=1)
    world.silent.add(world.node_of("worker-1").report.name)

    world.tick(world.settings.node_timeout + 2)
    world.deliver()
    assert (exits(world), workers(world)) == ([], [["worker-0"], ["worker-2", "worker-3"]])

    world.tick(world.settings.grace + 10)
    assert exits(world) == [calls.WorkerLeft("worker-1 0")]


def test_a_crash_on_a_faulty_gpu_does_not_fail_its_call_and_the_gpu_gets_no_worker():
    world = started()
    world.node_of("worker-1").faults = {"0": "has fallen off the bus"}
    crash(world, -6)

    assert [left.failure for left in exits(world)] == [None]
    assert workers(world) == [["worker-0"], []]


def test_the_run_fails_when_no_sound_gpu_is_left():
    world = started(("0",))
    node = world.node_of("worker-0")
    node.faults = {"0": "has fallen off the bus"}
    node.exit("worker-0", -6)
    world.wind_down()

    assert "too few sound GPUs" in world.coordinator.outcome.failure.reason
