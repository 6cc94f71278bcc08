"""Sending a detached run back to the queue, when that can help."""

import contextlib
import os
import time

from psboot.launcher.supervising.supervision import Supervision
from psboot.protocol import events
from psboot.slurm.commands import OUTAGE_SECONDS, RETRY_SECONDS, SlurmError, through_outage
from psboot.slurm.jobs import Job, JobInfo
from psboot.spec.settings import Settings


def requeue(
    settings: Settings,
    supervision: Supervision,
    job: Job,
    ended: events.Ended,
    info: JobInfo | None,
) -> bool:
    """Return whether the job is back in the queue, by Slurm's doing or by ours."""
    view, failure = supervision.view, ended.failure
    may_move = ended.state in ("timed_out", "preempted") or (failure and failure.kind == "node")
    info = info or (_info_after_outage(job) if may_move else job.info_if_known())
    supervision.catch_up()  # A cancel may have come meanwhile.
    if _was_requeued(info):
        if view.cancel_requested or ended.state == "succeeded":
            with contextlib.suppress(SlurmError):
                job.cancel()
            return False
        reason = "it was preempted" if ended.state == "preempted" else "Slurm requeued it"
        if is_timed_out := ended.state == "timed_out":
            reason = "it reached its time limit, and the trainer asked for a requeue"
        supervision.record(events.Requeued(reason, counted=is_timed_out, failure=failure))
        return True

    # A job that is no longer running was cancelled meanwhile, and a requeue would revive it.
    is_ours_to_move = info is None or info.state == "RUNNING"
    if ended.state == "timed_out" and (is_ours_to_move or (info and info.reason == "TimeLimit")):
        event = events.Requeued("it reached its time limit", counted=True)
    elif ended.state == "preempted" and is_ours_to_move:
        event = events.Requeued("it was preempted", counted=False)  # Within the site's GraceTime.
    elif failure and failure.kind == "node" and is_ours_to_move:
        event = events.Requeued(failure.reason, counted=True, failure=failure)
    else:
        return False
    if view.cancel_requested or (event.counted and view.requeues >= settings.max_requeues):
        return False
    supervision.record(event)
    try:
        _insist_on_requeue(job)
    except SlurmError as error:
        supervision.record(events.Note(f"Slurm refused the requeue: {error}"))
        return False
    left = view.launch.left if view.launch else []
    bad = [*left, *([failure.node] if failure and failure.node else [])]
    # Where it cannot keep off all, the one that ended the run matters most.
    tries = dict.fromkeys((tuple(bad), tuple(bad[-1:])))
    if bad and not (info and any(job.avoid(own, info, settings.worker_nodes) for own in tries)):
        supervision.record(events.Note(f"the job cannot avoid {bad[-1]}: too few other nodes"))
    return True


def _was_requeued(info: JobInfo | None) -> bool:
    restarts = int(os.environ.get("SLURM_RESTART_COUNT", "0"))
    return info is not None and (info.restarts > restarts or info.waiting)


def _info_after_outage(job: Job) -> JobInfo | None:
    """Ask until the controller is back. Returns None if it stays away."""
    with contextlib.suppress(SlurmError):
        return through_outage(job.info)
    return None


def _insist_on_requeue(job: Job) -> None:
    """Requeue through an outage. A request that timed out may have been carried out."""
    deadline = time.monotonic() + OUTAGE_SECONDS
    while True:
        try:
            job.requeue()
        except SlurmError as error:
            if not error.unanswered or time.monotonic() > deadline:
                raise
            time.sleep(RETRY_SECONDS)
            info = _info_after_outage(job)
            if info is None or info.state == "CANCELLED":
                raise
            if not _was_requeued(info):
                continue
        return
