"""Services in the coordinator: the order of starts and stops, and their failures."""

import pytest

from psboot.protocol import events
from psboot.spec.settings import Settings
from tests.unit.coordinator.simulation import World
from tests.unit.plan.test_services import services


def begin(nodes=1, gpus=0, **flags):
    flags = {"framework": "plain", "num_ps": 0, **services(a=gpus, b=0), **flags}
    settings = Settings("x", "/runs/x", backend="slurm", num_nodes=nodes, **flags)
    world = World(settings, [["0", "1"]] * nodes)
    world.deliver()
    return world


def running(world):
    return sorted(name for node in world.reachable() for name in node.running)


def make_ready(world, *names):
    for name in names:
        world.node_of(name).become_ready(name)
    world.deliver()


def test_the_services_come_first_then_the_gate_and_a_long_wait_is_no_hang():
    world = begin(framework="tf_ps", num_ps=1, synchronous=True, hang_timeout=5)
    make_ready(world, "service-0")
    world.tick(30)
    assert running(world) == ["service-0", "service-1"]

    make_ready(world, "service-1")
    assert running(world) == ["ps-0", "service-0", "service-1", "worker-1"]
    make_ready(world, "ps-0", "worker-1")
    world.tick(2)
    world.wind_down()

    assert "worker-0" in running(world)
    assert world.coordinator.outcome is None


@pytest.mark.parametrize("code", [0, 3])
def test_a_service_that_ends_is_blamed_before_the_worker_that_lost_it(code):
    world = begin()
    make_ready(world, "service-0", "service-1")
    node = world.node_of("service-1")

    node.exit("worker-0", 1, "ConnectionRefusedError: [Errno 111] Connection refused")
    world.deliver()
    world.tick()
    node.exit("service-1", code)
    world.deliver()
    assert node.asked == {"worker-1"}
    assert "service-0" in running(world)
    world.wind_down()

    assert world.coordinator.outcome.failure.reason.startswith("service-1 (b) on node0 exited")


def test_a_late_service_fails_the_attempt_before_any_worker_starts():
    world = begin(ready_timeout=10)
    make_ready(world, "service-0")

    world.tick(12)
    world.wind_down()

    failure = world.coordinator.outcome.failure
    assert failure.reason == "not ready within 10 s: service-1 (b) on node0"
    assert {e.task for e in world.of_kind(events.TaskStarted)} == {"service-0", "service-1"}


@pytest.mark.parametrize("gpus", [1, 2])
def test_a_service_moves_off_a_lost_node_if_it_fits_elsewhere(gpus):
    world = begin(nodes=2, gpus=gpus, min_nodes=1)

    world.silent.add("node1")
    for _ in range(160):
        world.tick()
        world.wind_down()

    if gpus == 1:
        make_ready(world, "service-0", "service-1")
        assert running(world) == ["service-0", "service-1", "worker-0"]
    else:
        assert "leaves no GPU for a worker" in world.coordinator.outcome.failure.reason
