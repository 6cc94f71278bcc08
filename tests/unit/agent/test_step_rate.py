"""A task's steps per second, computed from its progress reports."""

import random

import pytest

from psboot.agent.tasks.meter import StepRate


def fed_meter(steps, gap, *, shared):
    meter = StepRate(may_share_steps=shared)
    for turn, step in enumerate(steps):
        meter.report(turn * gap, [step])
    return meter, (len(steps) - 1) * gap


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize(("stride", "gap"), [(1, 0.1), (100, 2), (1, 60)])
def test_the_rate_is_right_at_any_reporting_interval(shared, stride, gap):
    meter, now = fed_meter(range(0, 200 * stride, stride), gap, shared=shared)

    assert [meter.rate(now + gap), meter.mean_rate()] == pytest.approx([stride / gap] * 2)


def test_a_shared_global_step_counts_only_this_workers_steps():
    steps = sorted(random.Random(0).sample(range(10_000), 100))

    assert fed_meter(steps, 0.5, shared=True)[0].mean_rate() == 2


def test_a_worker_that_stalls_falls_to_zero():
    meter, now = fed_meter(range(500), 0.1, shared=False)

    assert meter.rate(now + 5) == pytest.approx(5, abs=0.5)
    assert meter.rate(now + 11) == 0
