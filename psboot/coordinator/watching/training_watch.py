"""Watches the training of one gang: samples and the time go in, progress and alerts come out."""

from collections.abc import Collection, Iterable

from msgspec.structs import replace

from psboot.coordinator.shared.state import SharedState
from psboot.coordinator.watching import alert_texts
from psboot.coordinator.watching.follower import Follower, is_same_counter, steps_between
from psboot.coordinator.watching.idle_gpus import IdleGpus
from psboot.coordinator.watching.resumption import has_begun_again, take_position
from psboot.coordinator.watching.rhythm import Pace, Pauses
from psboot.protocol import events
from psboot.protocol.messages import DiskSpace, Sample
from psboot.spec.value_types import USUAL_HANG_FLOOR

# The loss has stayed bad after this many reports, or after fewer that are far apart.
_BAD_LOSSES, _FEWER_BAD_LOSSES, _BAD_LOSS_SECONDS = 5, 3, 60
_NEARLY_ALL = 0.9


class TrainingWatch:
    """Watches one attempt, or one start of the trial with the name `trial`."""

    def __init__(self, state: SharedState, trial: str, trainers: Collection[str]) -> None:
        # Why it would be better to stop at once. Whether to do so is the gang's decision.
        self.ruin: events.Failure | None = None
        self._state, self._settings = state, state.settings
        self._trial, self._trainers = trial, trainers
        self._baseline = state.baselines[trial]
        self._follower, self._gpus = Follower(trial), IdleGpus(trainers)
        self._is_closed = False
        self.begin("")

    def begin(self, checkpoint: str) -> None:
        """Start the clocks, when the trainers start."""
        settings, now = self._settings, self._state.now
        floor = settings.hang_timeout if settings.learns_hang_timeout else None
        self.pauses = Pauses(self._baseline, floor or USUAL_HANG_FLOOR, now)
        self._pace = Pace(self._baseline, len(self._trainers), now)
        self._checkpoint = checkpoint
        self._stepped_at = now
        # Whether this attempt has begun from nothing by right, wrongly, or not at all.
        self._is_origin = self._is_judged = self._has_begun_again = False

    @property
    def goes_by_steps(self) -> bool:
        """Tell whether another step is to be expected, so that other output is no sign of health."""
        return bool(self._baseline.startup) and not self._is_finished

    @property
    def pause_limit(self) -> float:
        return self.pauses.limit(self.step, is_finished=self._is_finished)

    @property
    def bad_since(self) -> float | None:
        """Return when the loss went bad for good: 0 if it was so from the start, None if it is not."""
        sample = self._follower.sample
        if not (sample and _has_stayed_bad(sample)):
            return None
        return 0 if sample.first_loss is None else sample.bad_since

    def take_sample(self, sample: Sample) -> None:
        if self._is_closed:
            return
        now, follower = self._state.now, self._follower
        own_last, followed = follower.latest.get(sample.task), follower.sample
        is_followed = follower.take(now, sample)
        if sample.is_guess and sample.total and sample.total == self._baseline.total:
            sample = replace(sample, is_guess=False)  # An earlier attempt has shown what it counts.
        has_moved = not own_last or (own_last.step, own_last.losses) != (sample.step, sample.losses)
        if has_moved:
            self.pauses.take_work(now, is_step=not sample.is_guess)
            self._clear("stalled")
        if is_followed and not sample.is_guess:
            before = followed if followed and is_same_counter(followed, sample) else None
            self._check_resumption(sample, before)
            self._check_loss(sample)
            self._check_pace(sample, before)
        if is_followed:
            self._publish()

    def take_work(self, names: Iterable[str]) -> None:
        if any(name in self._trainers for name in names):
            self.pauses.take_work(self._state.now, is_step=False)

    def take_gpus(self, report: events.GpuReport) -> None:
        was_idle = bool(self._gpus.idle)
        self._gpus.take(self._state.now, report, self.pauses.steps_seen)
        if self._gpus.idle:
            self._raise("idle_gpu", alert_texts.idle_gpu(self._gpus.idle))
        elif was_idle:
            self._clear("idle_gpu")

    def take_disk(self, space: DiskSpace) -> None:
        shared = self._state.baselines[""]  # The trials of a sweep share a disk, and so one alert.
        if space.is_short and "disk" not in shared.alerts:
            shared.alerts |= {"disk"}
            self._state.record(events.Alert("disk", ". ".join(alert_texts.disk(space))))
        elif not (space.is_short or self._trial):
            self._clear("disk")

    def take_hang(self) -> None:
        self.pauses.take_hang(self.step)

    def tick(self) -> None:
        state, sample, last_work = self._state, self._follower.sample, self.pauses.last_work
        is_expected = sample and self.pauses.steps_seen and self.goes_by_steps
        if sample and is_expected and state.clock.has_passed(last_work + self.pause_limit):
            text = alert_texts.stalled(
                self._settings, sample, state.now - last_work, self._baseline
            )
            self._raise("stalled", text)

    def take_stop(self, names: Iterable[str]) -> None:
        """Take the workers that psboot stops, although the run succeeds."""
        for sample in filter(None, map(self._follower.latest.get, names)):
            self._check_finished(sample, "was stopped")

    def close(self, *, has_succeeded: bool) -> None:
        if has_succeeded and self._follower.sample:
            self._check_finished(self._follower.sample, "exited with code 0")
        self._publish(is_last=True)
        self._is_closed = True

    @property
    def step(self) -> int | None:
        return self._follower.sample.step if self._follower.sample else None

    @property
    def _is_finished(self) -> bool:
        sample = self._follower.sample
        return bool(sample and sample.total and (sample.step or 0) + sample.stride >= sample.total)

    def _check_resumption(self, sample: Sample, before: Sample | None) -> None:
        baseline = self._baseline
        is_telling = sample.first_loss is not None or baseline.first_loss is None
        if is_telling and not self._is_judged:
            self._is_judged = True
            is_new_run = baseline.is_from_earlier_submission and not self._checkpoint
            self._has_begun_again = not is_new_run and has_begun_again(baseline, sample)
            self._is_origin = not self._checkpoint and (is_new_run or baseline.first_step is None)
            if self._has_begun_again:
                text = alert_texts.not_resumed(sample, baseline, self._checkpoint)
                is_sure = bool(self._checkpoint) and None not in (sample.first_loss, baseline.loss)
                self._raise("not_resumed", text, is_ruin=is_sure)
            else:
                self._clear("not_resumed")
                baseline.is_from_earlier_submission = False
        if self._is_origin:
            baseline.first_step, baseline.first_loss = sample.first_step, sample.first_loss
        baseline.has_epochs |= bool(before and (sample.step or 0) < (before.step or 0))
        # The next attempt must be judged by how far the training had really got.
        if self._is_judged and (not self._has_begun_again or (sample.step or 0) >= baseline.step):
            take_position(baseline, sample, sample.losses - (before.losses if before else 0))

    def _check_loss(self, sample: Sample) -> None:
        if _has_stayed_bad(sample):
            self._raise("nan", alert_texts.nan(self._settings, sample), is_ruin=True)
        elif sample.losses and not sample.bad_losses:
            self._clear("nan")

    def _check_pace(self, sample: Sample, before: Sample | None) -> None:
        now, steps = self._state.now, steps_between(before, sample) if before else 0
        if before and not steps:
            return
        seconds, self._stepped_at = now - self._stepped_at, now
        is_slow = self._pace.take(now, seconds / steps) if steps and seconds else None
        if is_slow:
            self._raise("slow", alert_texts.slow(self._settings, self._pace.recent, self._baseline))
        elif is_slow is not None:
            self._clear("slow")

    def _check_finished(self, sample: Sample, how: str) -> None:
        # The steps after the last report, and with one report alone all of them, are unknown.
        is_known = not sample.is_guess and sample.step not in (None, sample.first_step)
        if is_known and (sample.step or 0) + sample.stride < _NEARLY_ALL * sample.total:
            self._raise("unfinished", alert_texts.unfinished(self._settings, sample, how))

    def _raise(
        self, kind: events.AlertKind, text: alert_texts.Text, *, is_ruin: bool = False
    ) -> None:
        evidence, advice = text
        evidence = f"{self._trial}: {evidence}" if self._trial else evidence
        if is_ruin:
            self.ruin = self.ruin or events.Failure("training", evidence, hint=advice)
        if kind not in self._baseline.alerts:
            self._baseline.alerts |= {kind}
            self._state.record(events.Alert(kind, f"{evidence}. {advice}"))

    def _clear(self, kind: events.AlertKind) -> None:
        self._baseline.alerts -= {kind}

    def _publish(self, *, is_last: bool = False) -> None:
        if progress := self._follower.progress(is_last=is_last):
            self._state.new_progress.append(replace(progress, baseline=replace(self._baseline)))


def _has_stayed_bad(sample: Sample) -> bool:
    is_long = sample.time > sample.bad_since + _BAD_LOSS_SECONDS
    return sample.bad_losses >= (_FEWER_BAD_LOSSES if is_long else _BAD_LOSSES)
