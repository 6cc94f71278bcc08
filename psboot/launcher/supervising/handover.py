"""The end of a detached run's job: the run ends, goes on in its successor, or is requeued."""

import contextlib
import os
import time

from psboot.launcher.supervising.successor import Successor, keep_off
from psboot.launcher.supervising.supervision import Supervision
from psboot.launcher.supervising.takeover import progress_mark
from psboot.lifecycle.chain import needs_successor, next_step, reason_to_go_on
from psboot.protocol import events
from psboot.runs.view import RunView
from psboot.slurm.commands import OUTAGE_SECONDS, RETRY_SECONDS, SlurmError, through_outage
from psboot.slurm.jobs import Job, JobInfo


def hand_over(
    supervision: Supervision,
    job: Job,
    successor: Successor,
    ended: events.Ended,
    info: JobInfo | None,
) -> events.Ended | None:
    """Queue the run again where that can help. Returns its last event, or None if it goes on."""
    settings, view = supervision.settings, supervision.view
    may_go_on = reason_to_go_on(view, ended)
    info = info or _ask_slurm(supervision, job, waits=bool(may_go_on))
    supervision.catch_up()  # A cancel may have come meanwhile.
    if supervision.is_replaced:
        return None
    if _was_requeued(info):
        return _accept_requeue(supervision, job, ended)
    if not reason_to_go_on(view, ended) or _was_cancelled(view, info):
        return events.Ended("cancelled") if may_go_on and view.successor else ended
    if needs_successor(settings, view):
        successor.queue(supervision)
    elif view.successor and successor.is_gone(view):
        supervision.record(events.Note(f"its next job, {view.successor}, has been cancelled"))
        return ended
    step = next_step(settings, view, ended, progress_mark(settings, view))
    if isinstance(step, events.Ended):
        return step
    if step.job_id:
        successor.avoid_lost_nodes(supervision, ended.failure)
        supervision.record(step)
        return None
    # Slurm has ended the job without requeueing it, as the site wants.
    if info and info.state != "RUNNING" and info.reason != "TimeLimit":
        return ended
    return _requeue(supervision, job, step, ended)


def _accept_requeue(supervision: Supervision, job: Job, ended: events.Ended) -> events.Ended | None:
    """Record a requeue by Slurm or by the trainer, or undo it if the run is over."""
    if supervision.view.cancel_requested or ended.state == "succeeded":
        with contextlib.suppress(SlurmError):
            job.cancel()
        return ended
    reason = "it was preempted" if ended.state == "preempted" else "Slurm requeued it"
    if is_timed_out := ended.state == "timed_out":
        reason = "it reached its time limit, and the trainer asked for a requeue"
    supervision.record(events.Requeued(reason, counted=is_timed_out, failure=ended.failure))
    return None


def _was_cancelled(view: RunView, info: JobInfo | None) -> bool:
    """Tell whether a scancel came while the run was stopping for another reason."""
    if info is None or info.state in ("RUNNING", "NODE_FAIL") or info.preempted:
        return False
    has_lost_node = view.interrupted is not None and view.interrupted.state == "failed"
    return not (has_lost_node or info.reason in ("TimeLimit", "NodeDown"))


def _requeue(
    supervision: Supervision, job: Job, event: events.Requeued, ended: events.Ended
) -> events.Ended | None:
    supervision.record(event)
    try:
        _insist_on_requeue(supervision, job)
    except SlurmError as error:
        advice = "; --max_jobs needs none" if supervision.settings.max_jobs == 1 else ""
        supervision.record(events.Note(f"Slurm refused the requeue: {error}{advice}"))
        return ended
    launch, node = supervision.view.launch, ended.failure and ended.failure.node
    lost = [*(launch.left if launch else ()), *([node] if node else ())]
    keep_off(supervision.settings, supervision, job, lost)
    return None


def _was_requeued(info: JobInfo | None) -> bool:
    restarts = int(os.environ.get("SLURM_RESTART_COUNT", "0"))
    return info is not None and (info.restarts > restarts or info.waiting)


def _ask_slurm(supervision: Supervision, job: Job, *, waits: bool = True) -> JobInfo | None:
    """Return what Slurm says of the job, or None. With `waits`, ask until the controller is back."""

    def ask() -> JobInfo | None:
        # A script on a node that is cut off would otherwise wait for the controller in vain.
        return None if supervision.is_replaced else job.info()

    with contextlib.suppress(SlurmError):
        return through_outage(ask) if waits else ask()
    return None


def _insist_on_requeue(supervision: Supervision, job: Job) -> None:
    """Requeue through an outage. A request that timed out may have been carried out."""
    deadline = time.monotonic() + OUTAGE_SECONDS
    while True:
        try:
            job.requeue()
        except SlurmError as error:
            if not error.unanswered or time.monotonic() > deadline:
                raise
            time.sleep(RETRY_SECONDS)
            info = _ask_slurm(supervision, job)
            if info is None or info.state == "CANCELLED":
                raise
            if not _was_requeued(info):
                continue
        return
