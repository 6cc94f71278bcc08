"""The rules of a chain: when another job can help, and how the next one is kept in the queue."""

from psboot.lifecycle.actions import (
    Action,
    Actor,
    Cancel,
    Change,
    Facts,
    PassOnWaiters,
    Purpose,
    Record,
    Say,
    Submit,
)
from psboot.lifecycle.conclusion import Ending
from psboot.lifecycle.scheduler import JobChange, JobEnd, JobPhase
from psboot.protocol.events import Cause, Failure, Requeued, SuccessorQueued
from psboot.runs.view import RunView
from psboot.spec.settings import Settings

# A chain ends when this many jobs have reached their time limit since it last made progress.
_MAX_IDLE_JOBS = 2
# A scheduler that crashes, even a busy one, forgets no job that is older than this.
SETTLING_SECONDS = 60
_REASONS = {Cause.TIME_LIMIT: "it reached its time limit", Cause.PREEMPTION: "it was preempted"}


def cause_to_go_on(view: RunView, ending: Ending) -> Cause | None:
    """Return what has stopped a run, if another job can help. It cannot mend a trainer's bug."""
    if view.cancel_requested:
        return None
    if ending.failure and ending.state == "failed":
        return Cause.LOSS if ending.failure.kind == "node" or ending.is_job_lost else None
    return {"timed_out": Cause.TIME_LIMIT, "preempted": Cause.PREEMPTION}.get(ending.state)


def next_step(
    settings: Settings, view: RunView, ending: Ending, progress: str, successor: str
) -> Requeued | Ending:
    """Return what follows a job that has ended so. Without a `successor`, it may be requeued."""
    if (cause := cause_to_go_on(view, ending)) is None:
        return ending
    reason = _REASONS.get(cause) or (ending.failure.reason if ending.failure else "")
    # A job that was preempted or lost may have had no time to save.
    idle_jobs = [start for start in view.timed_out_from if start == progress]
    is_idle = cause is Cause.TIME_LIMIT and progress and progress == view.progress_at_start
    if is_idle and len(idle_jobs) + 1 >= _MAX_IDLE_JOBS:
        return Ending("failed", _no_progress(settings, reason))
    if cause is Cause.PREEMPTION and not successor:
        return Requeued(reason, counted=False, cause=cause)
    if view.requeues >= settings.further_jobs:
        return ending
    return Requeued(reason, counted=True, failure=ending.failure, job_id=successor, cause=cause)


def is_successor_withdrawn(view: RunView, facts: Facts) -> bool:
    """Tell whether somebody has cancelled the successor, as opposed to the scheduler losing it."""
    state = facts.state_of(view.successor)
    is_long_gone = state.phase is JobPhase.FORGOTTEN and view.is_successor_settled
    return bool(view.successor) and (state.cause is JobEnd.CANCELLED or is_long_gone)


def live_successor(view: RunView, facts: Facts) -> str:
    return "" if facts.state_of(view.successor).is_gone else view.successor


def keep_successor(settings: Settings, view: RunView, facts: Facts, actor: Actor) -> list[Action]:
    """Return what the current job must do next, for exactly one job to wait behind it."""
    successor, state = live_successor(view, facts), facts.state_of(view.successor)
    is_withdrawn = is_successor_withdrawn(view, facts)
    is_old = state.is_known and facts.now > view.successor_queued_at + SETTLING_SECONDS
    if (is_withdrawn or (successor and is_old)) and not view.is_successor_settled:
        return [Record(SuccessorQueued(view.successor, is_settled=True))]
    # These come from a request whose answer was lost, or from a scheduler that has gone back.
    strays = [
        job
        for job, other in facts.jobs.items()
        if other.phase is JobPhase.QUEUED and job not in (actor.job, successor)
    ]
    is_wanted = settings.max_jobs > 1 and view.requeues < settings.further_jobs
    if is_wanted and not (successor or is_withdrawn):
        if unused := [job for job in strays if job not in view.earlier_jobs]:
            return [Record(SuccessorQueued(unused[0]))]
        if actions := _submit(facts, actor.job):
            return actions
    actions = facts.untried(*map(Cancel, strays))
    if successor:
        # The scheduler's own requeue would hold the successor up, and takes minutes longer.
        no_requeue = Change(actor.job, JobChange(forbids_requeue=True))
        actions += facts.untried(no_requeue, PassOnWaiters(successor))
        actions += avoid_lost_nodes(view, facts, successor, actor.ending)
    return actions


def after_going_back(view: RunView, facts: Facts, actor: Actor) -> list[Action]:
    """Deal with a scheduler that has crashed, and takes a job that has run to be still queued.

    It may take the job before to be still running, and would make this one wait for that in vain.
    """
    job = view.job.job_id if view.job else ""
    has_run = actor.job == job or (actor.purpose is Purpose.WAIT and view.has_run_in(job))
    if not has_run or facts.state_of(job).phase is not JobPhase.QUEUED:
        return []
    stale = [Cancel(j) for j in view.earlier_jobs if facts.state_of(j).phase is JobPhase.RUNNING]
    # Slurm drains a node on which it finds a job still running that it means to start.
    delay = Change(job, JobChange(is_delayed=True))
    is_needed = stale or actor.purpose is Purpose.RUN_JOB
    return facts.untried(delay, *stale) if is_needed and not facts.tried.get(delay) else []


def avoid_lost_nodes(view: RunView, facts: Facts, job: str, ending: Ending | None) -> list[Action]:
    failures = (*view.earlier_failures, ending.failure if ending else None)
    lost = tuple(dict.fromkeys(f.node for f in failures if f and f.node and f.kind == "node"))
    if not lost:
        return []
    change = Change(job, JobChange(avoid=lost))
    error = facts.tried.get(change)
    return facts.untried(Say(f"the job cannot avoid {lost[-1]}: {error}") if error else change)


def _submit(facts: Facts, job: str) -> list[Action]:
    """Try once to queue the successor. Until that works, a requeue takes its place."""
    own = facts.state_of(job)
    # The id of a forgotten job may be another's by now.
    submit = Submit(() if own.phase is JobPhase.FORGOTTEN else (job,))
    if (error := facts.tried.get(submit)) is None:
        return facts.untried(submit)
    instead = "psboot keeps trying, and otherwise requeues this one"
    if not own.may_requeue:
        instead = "this one cannot be requeued either, so the run may end with it"
    warning = f"warning: the next job could not be queued ({error}); {instead}"
    return facts.untried(Say(warning, is_warning=True))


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
