"""Step rates."""

import random

import pytest

from psboot.agent.tasks.meter import StepRate


def paced(steps, gap, *, shared):
    pace = StepRate(may_share_steps=shared)
    for turn, step in enumerate(steps):
        pace.report(turn * gap, [step])
    return pace, (len(steps) - 1) * gap


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize(("stride", "gap"), [(1, 0.1), (100, 2), (1, 60)])
def test_own_steps_at_any_stride(shared, stride, gap):
    pace, now = paced(range(0, 200 * stride, stride), gap, shared=shared)

    assert [pace.rate(now + gap), pace.mean_rate()] == pytest.approx([stride / gap] * 2)


def test_a_global_step_counts_only_the_workers_own():
    steps = sorted(random.Random(0).sample(range(10_000), 100))

    assert paced(steps, 0.5, shared=True)[0].mean_rate() == 2


def test_a_worker_that_stalls_falls_to_zero():
    pace, now = paced(range(500), 0.1, shared=False)

    assert pace.rate(now + 5) == pytest.approx(5, abs=0.5)
    assert pace.rate(now + 11) == 0
