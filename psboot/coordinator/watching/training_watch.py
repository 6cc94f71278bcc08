"""Watches the training of one gang."""

from psboot.coordinator.shared.state import SharedState
from psboot.coordinator.watching.follower import Follower
from psboot.protocol.messages import Sample


class TrainingWatch:
    """Takes the samples of one attempt, or of one start of the trial with the name `trial`."""

    def __init__(self, state: SharedState, trial: str) -> None:
        self._state, self._follower = state, Follower(trial)

    def take_sample(self, sample: Sample) -> None:
        if self._follower.take(self._state.now, sample):
            self._publish()

    def close(self) -> None:
        self._publish(is_last=True)

    def _publish(self, *, is_last: bool = False) -> None:
        if progress := self._follower.progress(is_last=is_last):
            self._state.new_progress.append(progress)
