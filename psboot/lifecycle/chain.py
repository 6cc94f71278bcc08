"""Decides whether a detached run goes on when its job ends: in its successor, or by a requeue."""

from psboot.protocol.events import Ended, Failure, Requeued
from psboot.runs.view import RunView
from psboot.spec.settings import Settings

# A chain ends when this many jobs in a row have made no progress.
_MAX_IDLE_JOBS = 2


def reason_to_go_on(view: RunView, ended: Ended) -> str | None:
    """Say what has stopped a run, if another job can help. It cannot mend a trainer's bug."""
    launch = view.launch
    if view.cancel_requested:
        return None
    if ended.state in ("timed_out", "preempted"):
        return "it reached its time limit" if ended.state == "timed_out" else "it was preempted"
    if ended.state != "failed" or ended.failure is None:
        return None
    has_failed = launch and launch.outcome and launch.outcome.failure
    has_vanished = ended.is_inferred and launch and not (launch.over or has_failed)
    return ended.failure.reason if ended.failure.kind == "node" or has_vanished else None


def needs_successor(settings: Settings, view: RunView) -> bool:
    return settings.max_jobs > 1 and view.requeues < settings.further_jobs and not view.successor


def next_step(settings: Settings, view: RunView, ended: Ended, progress: str) -> Requeued | Ended:
    """Return the event that follows a job which `ended` so. A `progress` of "" is unknown."""
    if (reason := reason_to_go_on(view, ended)) is None:
        return ended
    if progress and view.progress_at_starts[-_MAX_IDLE_JOBS:] == [progress] * _MAX_IDLE_JOBS:
        return Ended("failed", _no_progress(settings, reason))
    if ended.state == "preempted" and not view.successor:
        return Requeued(reason, counted=False)
    if view.requeues >= settings.further_jobs:
        return ended
    return Requeued(reason, counted=True, failure=ended.failure, job_id=view.successor)


def _no_progress(settings: Settings, reason: str) -> Failure:
    what, fix = "saved no checkpoint", "Save more often, or when the trainer gets --stop_signal"
    if settings.trial_count:
        what, fix = "finished no trial", "Let the trials save, and name that with --checkpoint"
        what += " and saved no checkpoint" if settings.checkpoint else ""
    if settings.checkpoint:
        fix += f"; check that --checkpoint {settings.checkpoint} matches"
    return Failure(
        "setup",
        f"two jobs in a row {what}, so more would not help; the last one ended since {reason}",
        hint=f"{fix}; or raise --time.",
    )
