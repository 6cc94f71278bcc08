"""Turns the samples of a gang's tasks into the progress of the training."""

from collections import deque

from psboot.protocol.events import Progress
from psboot.protocol.messages import Sample

# The rate covers this long, so that it includes the usual saves and validations.
_RATE_SECONDS, _RATE_MARKS = 1800, 200
# Another task takes over once the followed one has been silent for this many of its samples.
_MISSED_SAMPLES = 50


class Follower:
    """Follows the task that says most, so that the step does not jump from one to another."""

    def __init__(self, trial: str) -> None:
        self.latest: dict[str, Sample] = {}
        self.sample: Sample | None = None
        self._trial = trial
        self._missed: dict[str, int] = {}
        # Times, each with the number of steps that had been made by then.
        self._marks: deque[tuple[float, int]] = deque()
        self._last = (0.0, 0)

    def take(self, now: float, sample: Sample) -> bool:
        """Tell whether the sample is the followed task's."""
        self.latest[sample.task], before = sample, self.sample
        if before and sample.task != before.task:
            self._missed[sample.task] = missed = self._missed.get(sample.task, 0) + 1
            if _preference(sample) > _preference(before) and missed < _MISSED_SAMPLES:
                return False
        self._missed.clear()
        self.sample = sample
        if not (before and is_same_counter(before, sample)):
            self._marks.clear()
            self._last = now, 0
        elif sample.step != before.step:
            self._last = now, self._last[1] + steps_between(before, sample)
        if not self._marks or self._last[0] > self._marks[-1][0] + _RATE_SECONDS / _RATE_MARKS:
            self._marks.append(self._last)
        while len(self._marks) > 3 and self._marks[1][0] < now - _RATE_SECONDS:
            self._marks.popleft()
        return True

    def progress(self, *, is_last: bool = False) -> Progress | None:
        if (sample := self.sample) is None:
            return None
        (began, steps_then), (ended, steps) = self._marks[0], self._last
        has_rate = steps > steps_then and ended > began
        return Progress(
            sample.task,
            sample.attempt,
            sample.step,
            sample.total,
            sample.metrics,
            sample.time,
            float(f"{(steps - steps_then) / (ended - began):.4g}") if has_rate else None,
            self._trial,
            sample.is_guess,
            is_last,
        )


def is_same_counter(before: Sample, after: Sample) -> bool:
    return (before.task, before.first_step) == (after.task, after.first_step) and not (
        before.is_guess and before.total != after.total
    )


def steps_between(before: Sample, after: Sample) -> int:
    """Return the steps from one sample to the next. A counter that falls has begun again."""
    if before.step is None or after.step is None:
        return 0
    if after.step < before.step:
        return after.step if 2 * after.step <= before.step else 0
    return after.step - before.step


def _preference(sample: Sample) -> tuple[object, ...]:
    """Return a key by which the best task to follow comes first."""
    has_loss, has_step = "loss" in sample.metrics, sample.step is not None
    return sample.is_guess, not has_step, not sample.is_told, not has_loss, sample.task
