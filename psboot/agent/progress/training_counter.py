"""Picks the training's counter among all that a task prints, and counts on over its epochs."""

import enum

from msgspec import Struct
from msgspec.structs import replace

from psboot.agent.progress.line_forms import Line, Look

# A counter in words that comes without a loss must rise this often before it counts.
_CONFIRMATIONS = 2
_MAX_SOURCES = 64


class Trust(enum.IntEnum):
    """How sure it is that a source of progress is the training. A surer one replaces the others."""

    GUESS = enum.auto()  # A bar with neither a label nor a loss.
    LOSS_ALONE = enum.auto()
    COUNTER_ALONE = enum.auto()
    COUNTER_AND_LOSS = enum.auto()
    TOLD = enum.auto()  # It comes from --progress or from `client.progress`.


class Reading(Struct, frozen=True):
    """One report of the training. A total of 0 is unknown."""

    trust: Trust
    step: int | None
    total: int
    metrics: dict[str, float]


class TrainingCounter:
    """Takes a task's lines in order. `is_working` is set when any counter has moved."""

    def __init__(self) -> None:
        self.is_working = False
        self._current, self._trust = Line({}), 0
        self._reading: Reading | None = None
        # Each source's last step, and how often it has risen.
        self._sources: dict[str, tuple[int, int]] = {}
        # The steps of earlier epochs, once the counter has begun again.
        self._offset = 0
        # The latest line such as `Epoch 2/10`, for counters that do not name their epoch.
        self._heading: Line | None = None
        self._first_epoch = 1
        self._spans_epochs = False

    def take(self, line: Line) -> Reading | None:
        self._first_epoch = 0 if line.epoch == 0 else self._first_epoch
        if line.step is None:
            reading = self._take_uncounted(line)
        else:
            before, rises = self._sources.pop(line.source, (line.step, 0))
            rises += line.step > before
            self._sources[line.source] = line.step, rises
            if len(self._sources) > _MAX_SOURCES:
                del self._sources[next(iter(self._sources))]
            self.is_working |= line.step != before
            reading = self._take_count(self._with_epoch(line), line.step, rises)
        self._reading = reading or self._reading
        return reading

    def _with_epoch(self, line: Line) -> Line:
        if line.epoch is None and self._heading:
            return replace(line, epoch=self._heading.epoch, epochs=self._heading.epochs)
        return line

    def _take_uncounted(self, line: Line) -> Reading | None:
        """Take a line without a counter. Its loss belongs to the bar that it has interrupted."""
        last, metrics, current = self._reading, line.metrics, self._current
        if line.epochs and not line.is_other_work:
            self._heading = line
        is_counted = last is not None and last.step is not None
        if "train_runtime" in metrics:  # Hugging Face's last line has the mean of all losses.
            return self._confirmed(Trust.COUNTER_ALONE, {}) if is_counted else None
        if (
            "loss" not in metrics
            or line.is_other_work
            or (is_counted and "loss" in current.metrics)
        ):
            return self._scores(line)
        is_open = current.step != current.total or "learning_rate" in metrics
        if is_counted and (is_open or self._trust > Trust.GUESS):
            return self._confirmed(Trust.COUNTER_AND_LOSS, metrics)
        self._current, self._trust = line, Trust.LOSS_ALONE
        return Reading(Trust.LOSS_ALONE, None, 0, metrics)

    def _confirmed(self, trust: Trust, metrics: dict[str, float]) -> Reading | None:
        self._trust = max(self._trust, trust)
        last = self._reading
        return last and Reading(Trust(self._trust), last.step, last.total, metrics)

    def _scores(self, line: Line) -> Reading | None:
        """Return the results of a validation, which belong to the last step."""
        scores = {n: value for n, value in line.metrics.items() if n.startswith(("eval", "val"))}
        return self._confirmed(Trust.GUESS, scores) if scores and self._reading else None

    def _take_count(self, line: Line, step: int, rises: int) -> Reading | None:
        # Keras draws the same bar for `evaluate`, but with no epoch.
        if line.is_other_work or (line.source == "keras" and line.epoch is None):
            return self._scores(line)
        # A bar is first drawn at 0, even if it then jumps to where the trainer has resumed.
        if line.look is Look.BAR and not step:
            return None
        trust, current = _trust_of(line), self._current
        if self._trust == Trust.LOSS_ALONE and "learning_rate" in current.metrics:
            trust = Trust.COUNTER_AND_LOSS  # Hugging Face draws its bar again after each loss.
        before, is_new_epoch = current.step or 0, line.epoch != current.epoch
        if line.source != current.source:
            is_unproven = line.look is Look.WORDS and "loss" not in line.metrics
            if (is_unproven and rises < _CONFIRMATIONS) or not self._gives_way(line, trust):
                return None
            self._offset, self._trust, self._spans_epochs = 0, trust, False
        # Several processes may print one counter, so a small fall is no new epoch.
        elif 2 * step <= before != step and (is_new_epoch or 0 < current.total <= 2 * before):
            self._offset += current.total or before
        elif is_new_epoch and step > before:
            self._spans_epochs = True
        self._current, self._trust = line, max(self._trust, trust)
        if line.source == "keras" and step == line.total:
            self._heading = None
        return Reading(Trust(self._trust), *self._overall(line, step), line.metrics)

    def _gives_way(self, line: Line, trust: Trust) -> bool:
        """Tell whether another counter replaces the current one."""
        current = self._current
        if trust != self._trust:
            return trust > self._trust
        if trust is Trust.GUESS:
            return current.step == current.total or line.total > current.total
        return line.look is current.look is Look.WORDS and (line.step or 0) >= (current.step or 0)

    def _overall(self, line: Line, step: int) -> tuple[int, int]:
        """Return the step and the total over all epochs."""
        if line.epoch is not None and line.total and (line.is_per_epoch or self._offset):
            first = self._first_epoch if line.first_epoch is None else line.first_epoch
            return (line.epoch - first) * line.total + step, line.epochs * line.total
        # Until an epoch has ended, the total may be that of one epoch.
        is_overall = not self._offset and (line.epoch is None or self._spans_epochs)
        return self._offset + step, line.total if is_overall else 0


def _trust_of(line: Line) -> Trust:
    if "loss" in line.metrics:
        return Trust.COUNTER_AND_LOSS
    return Trust.COUNTER_ALONE if line.look is Look.WORDS or line.is_labelled else Trust.GUESS
