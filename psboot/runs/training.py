"""Describes how far the training has got, and works out when it should finish."""

import time

from msgspec import Struct

from psboot.base.text import duration
from psboot.protocol.events import Metrics, Progress
from psboot.runs.view import RunView


class TrainingProgress(Struct, frozen=True):
    """How far the training has got. What is unknown is None."""

    step: int | None
    """The latest step."""
    total: int | None
    """The step at which it ends."""
    steps_per_second: float | None
    """Its rate over the last half hour."""
    eta: float | None
    """When it should finish, as a Unix time."""
    metrics: Metrics
    """The latest values, with the training loss as `loss`. One that is not finite is a string."""
    time: float | None = None
    """When the latest step was made, as a Unix time."""


def training_progress(view: RunView, progress: Progress | None) -> TrainingProgress | None:
    """Return the status of the run's progress, or of one of its trials'."""
    if progress is None:
        return None
    return TrainingProgress(
        progress.step,
        progress.total or None,
        progress.steps_per_second,
        _eta(view, progress),
        progress.metrics,
        progress.time or None,
    )


def _eta(view: RunView, progress: Progress) -> float | None:
    is_over = not view.live or (progress.trial and progress.is_last)
    if is_over or not (progress.total and progress.steps_per_second and progress.step is not None):
        return None
    now, seconds = time.time(), max(0, progress.total - progress.step) / progress.steps_per_second
    launches = [launch for launch in view.launches if launch.started >= view.submitted_at]
    if len(launches) > 1 and not progress.trial:
        # Expect the jobs to come to wait as long, for their share of the work, as these have.
        seconds *= (now - launches[0].started) / max(1, view.time_account.seconds(now)["running"])
    return round(max(now, (view.job and view.job.expected_start) or 0) + seconds, 3)


def progress_words(progress: TrainingProgress, *, is_live: bool) -> str:
    """Return a text such as `step 120 of 500, loss 0.31, 2.0 s ago, should finish at 14:05`."""
    now, parts = time.time(), []
    if progress.step is not None:
        parts.append(
            f"step {progress.step:,}" + (f" of {progress.total:,}" if progress.total else "")
        )
    if (loss := progress.metrics.get("loss")) is not None:
        parts.append(f"loss {float(loss):.4g}")
    if is_live and progress.time:
        parts.append(f"{duration(max(0, now - progress.time))} ago")
    if progress.eta and progress.eta < now + 1e9:
        when = "at %R" if progress.eta < now + 12 * 3600 else "on %F at %R"
        parts.append(time.strftime(f"should finish {when}", time.localtime(progress.eta)))
    return ", ".join(parts)


def words_for(view: RunView, progress: Progress | None) -> str:
    """Describe the run's progress or a trial's, or return "" if there is none."""
    status = training_progress(view, progress)
    is_live = view.live and not (progress and progress.trial and progress.is_last)
    return progress_words(status, is_live=is_live) if status else ""
