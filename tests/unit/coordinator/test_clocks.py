"""Putting the times of different nodes in order."""

import pytest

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
        state.now = second
        state.compare_clocks("a", 1000 + second)
        state.compare_clocks("b", 1000 + second - lag)
    assert state.coordinator_time("b", 1020) - state.coordinator_time("a", 1020) == pytest.approx(
        correction
    )
