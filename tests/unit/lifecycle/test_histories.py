"""The lifecycle over seeded histories, in which anything may go wrong at any moment."""

import random

import pytest

from psboot.protocol.events import Cause, Requeued
from tests.unit.lifecycle.simulation import World

# A chain must get through these.
HARMLESS = ("reader", "outage", "lost answer", "preemption", "lost node", "cut-off script")
OTHERS = ("death", "cancel", "scancel", "going back", "short memory", "refusal", "bug")


def played(seed, faults, **flags):
    world = World(seed, faults, **flags)
    try:
        world.run()
    except AssertionError as error:
        raise AssertionError(f"seed {seed}, {faults}: {error}") from error
    return world


@pytest.mark.parametrize("first", range(0, 10_000, 1000))
def test_a_run_ends_once_and_leaves_nothing(first):
    for seed in range(first, first + 1000):
        draw = random.Random(-seed)
        faults = draw.sample(HARMLESS + OTHERS, draw.randint(1, 8))
        world = played(seed, faults, max_jobs=draw.choice((1, 2, 4, 30)))
        state, context = world.truth.state, (seed, faults)

        assert world.ends == world.end_commands == [state], context
        assert not world.cluster.queued(), context
        assert state != "succeeded" or world.has_finished, context
        # To all but its own script, a job that was stopped and then forgotten looks cancelled.
        may_seem_cancelled = "going back" in faults and {"death", "reader"} & set(faults)
        assert state != "cancelled" or world.is_cancelled or may_seem_cancelled, context


def test_a_chain_gets_through_all_that_another_job_can_mend():
    for seed in range(500):
        assert played(seed, HARMLESS).truth.state == "succeeded", seed


def test_a_chain_goes_on_when_the_scheduler_goes_back():
    for seed in range(500):
        assert played(seed, ("going back",)).truth.state == "succeeded", seed


@pytest.mark.parametrize("faults", [(), ("cancel",), ("bug",), ("preemption", "lost node")])
def test_no_job_starts_after_the_end_if_the_scheduler_answers(faults):
    for seed in range(200):
        world = played(seed, faults)
        assert len(world.scripts) <= world.truth.requeues + 1 + world.is_cancelled, seed


def test_only_jobs_that_had_their_time_count_as_idle():
    for seed in range(200):
        world = played(seed, ("no save", "preemption", "lost node"))
        causes = [r.event.cause for r in world.log if isinstance(r.event, Requeued)]

        assert "saved no checkpoint" in world.truth.failure.reason, seed
        assert causes.count(Cause.TIME_LIMIT) == 1, seed
