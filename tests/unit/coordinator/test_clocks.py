"""The clock that stops under suspension, and putting the times of different nodes in order."""

import pytest

from psboot.base.clock import Clock
from psboot.coordinator.shared.state import SharedState
from psboot.spec.settings import Settings


@pytest.mark.parametrize(
    ("lag", "messages", "correction"),
    [(0.05, 1, 0), (0.05, 10, 0.05), (30, 1, 30)],
    ids=["a slow first message", "a small skew that lasts", "a large skew"],
)
def test_a_delay_is_not_taken_for_a_skew(lag, messages, correction):
    state = SharedState(Settings("x", "/x"), ["a", "b"], 0)
    for second in range(messages):
        state.clock.advance(second)
        state.compare_clocks("a", 1000 + second)
        state.compare_clocks("b", 1000 + second - lag)
    assert state.coordinator_time("b", 1020) - state.coordinator_time("a", 1020) == pytest.approx(
        correction
    )


def test_the_clock_leaves_out_a_suspension_but_not_a_late_reading():
    clock = Clock(0, interval=1)

    assert [clock.advance(real) for real in (1, 2.25, 103.25, 104.25)] == [1, 2.25, 3.25, 4.25]
    assert [clock.from_real(real) for real in (2, 50, 104)] == [2, 3.25, 4]


@pytest.mark.parametrize(("suspension", "allowance"), [(4, 4), (100, 30)])
def test_others_get_time_to_resume_before_they_miss_a_deadline(suspension, allowance):
    clock = Clock(0, interval=1)
    for second in range(allowance):
        clock.advance(1 + suspension + second)
        assert not clock.has_passed(0)
    clock.advance(1 + suspension + allowance)

    assert clock.has_passed(0)
