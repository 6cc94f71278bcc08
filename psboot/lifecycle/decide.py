"""The one decision about a run's life between jobs, and the only place that ends a run.

`decide` is pure, and looks only at the present state. So any process may die between two actions,
and the next one to look does what is left.
"""

from msgspec.structs import replace

from psboot.lifecycle import chain
from psboot.lifecycle.actions import (
    Action,
    Actor,
    Assume,
    Cancel,
    Change,
    Facts,
    Fence,
    PassOnWaiters,
    Pause,
    Purpose,
    Record,
    Requeue,
    Say,
    Submit,
)
from psboot.lifecycle.conclusion import Ending, infer_ending, lost_job
from psboot.lifecycle.scheduler import JobChange, JobEnd, JobPhase, JobState
from psboot.protocol.events import Cause, Ended, Failure, JobStarted, Queued, Requeued
from psboot.runs.view import RunView
from psboot.spec.settings import Settings

# Slurm saves its queue within 5 s. A job stays that long after it has queued its successor, since
# after a crash nobody else would be left to queue it again.
_SAVING_SECONDS = 6
_CANCELLED = Ending("cancelled")
_SENT_BACK = Requeued("Slurm requeued it", counted=False)


def decide(settings: Settings, view: RunView, facts: Facts, actor: Actor) -> list[Action]:
    """Return what the actor must do next. It asks again afterwards, until nothing is returned."""
    decision = _Decision(settings, view, facts, actor)
    # The launcher has seen more than a process that has only inferred the end.
    if not (view.live or (actor.purpose is Purpose.REPORT and view.is_end_inferred)):
        return decision.after_the_end()
    if actions := chain.after_going_back(view, facts, actor):
        return actions
    match actor.purpose:
        case Purpose.READ | Purpose.WAIT:
            return decision.as_reader()
        case Purpose.CANCEL:
            return decision.as_canceller()
        case Purpose.REPORT:
            return decision.end(actor.ending or _CANCELLED)
        case Purpose.START_JOB:
            return decision.at_job_start()
        case Purpose.RUN_JOB:
            is_current = view.claim == actor.launch and not facts.state_of(actor.job).is_restarted
            return chain.keep_successor(settings, view, facts, actor) if is_current else []
        case Purpose.END_JOB:
            return decision.at_job_end(actor.ending or _CANCELLED)


class _Decision:
    """The inputs of one decision, and its rules for each kind of actor."""

    def __init__(self, settings: Settings, view: RunView, facts: Facts, actor: Actor) -> None:
        self._settings, self._view, self._facts, self._actor = settings, view, facts, actor
        self._current = view.job.job_id if view.job else ""
        self._own = facts.state_of(actor.job)

    def end(self, ending: Ending) -> list[Action]:
        is_inferred = not (self._actor.job or self._actor.ending)
        return [Record(Ended(ending.state, ending.failure, is_inferred, ending.given_up))]

    def after_the_end(self) -> list[Action]:
        """Empty the queue. A job that escapes this finds that the run has ended, and exits."""
        if self._actor.purpose is Purpose.READ:
            return []
        queued = (
            job
            for job, state in self._facts.jobs.items()
            if state.phase is JobPhase.QUEUED or state.is_restarted
        )
        return self._facts.untried(*map(Cancel, queued))

    def as_reader(self) -> list[Action]:
        view, facts = self._view, self._facts
        state = facts.state_of(self._current)
        if not state.is_gone:
            return self._read_live_job(state)
        others = [job for job, other in facts.jobs.items() if not other.is_gone]
        if others and view.job is None:
            return [Assume(Queued(others[0]))] if facts.jobs[others[0]].is_known else []
        step: Requeued | Ending = (ending := self._infer(state))
        if others:
            # That job has yet to look for progress, and to log and count the step.
            step = chain.next_step(self._settings, view, ending, "", others[0])
        if isinstance(step, Ending):
            return self.end(ending)
        if step.job_id in view.earlier_jobs or not facts.jobs[step.job_id].is_known:
            return []
        return [Assume(Requeued(step.reason, counted=False, job_id=step.job_id))]

    def _read_live_job(self, state: JobState) -> list[Action]:
        view, facts, obstacle = self._view, self._facts, state.obstacle
        if state.phase is JobPhase.QUEUED and view.has_begun:
            return [Assume(_SENT_BACK)]
        if view.state == "pending" and state.waiting and state.waiting != view.job:
            return [Assume(state.waiting)]
        if not (obstacle and obstacle.is_certain):
            return []
        # Waiting for a job that can never start would never end.
        if self._actor.purpose is Purpose.WAIT and Cancel(self._current) not in facts.tried:
            ending = Ending("failed", Failure("setup", obstacle.reason), obstacle.kind)
            return [Cancel(self._current), *self.end(ending)]
        return facts.untried(Say(obstacle.reason))

    def _infer(self, state: JobState) -> Ending:
        """Return how the run has ended, if its job has gone and has recorded nothing."""
        view, facts, is_detached = self._view, self._facts, self._settings.detach
        if facts.awaited.unmet and not view.cancel_requested:
            return Ending("cancelled", Failure("setup", facts.awaited.unmet))
        if state.is_known or view.launch or view.has_gaps or (view.job and is_detached):
            return infer_ending(view, state, facts.output, is_detached=is_detached)
        return _CANCELLED  # The launcher was killed before anything ran.

    def as_canceller(self) -> list[Action]:
        facts = self._facts
        live = [job for job, state in facts.jobs.items() if not state.is_gone]
        # The current job goes last, or its successor would start.
        cancels = [Cancel(job) for job in sorted(live, key=lambda job: job == self._current)]
        if any(facts.tried.values()):
            return []
        if actions := facts.untried(*cancels):
            return actions
        # A job that is running records the end itself, once its tasks have stopped.
        return self.end(_CANCELLED) if self._view.state == "pending" else []

    def at_job_start(self) -> list[Action]:
        """Make this job the run's current one, unless it is not to start any task."""
        view, facts, actor = self._view, self._facts, self._actor
        if view.claim == actor.launch:
            return chain.keep_successor(self._settings, view, facts, actor)
        if view.job and actor.job == self._current and Requeue(actor.job) in facts.tried:
            return self._wait_in_same_job()
        if self._own.is_restarted or self._own.is_gone:
            return []  # The scheduler has taken this start back.
        if view.job is None:
            return [Record(Queued(actor.job))]
        if actor.job != self._current:
            return self._follow(facts.state_of(self._current))
        if view.has_begun:  # An earlier start of this very job has ended without a word.
            ending = infer_ending(view, self._own)
            return self.end(ending) if ending.state == "succeeded" else [Record(_SENT_BACK)]
        if view.cancel_requested:
            return self.end(_CANCELLED)
        return self._claim()

    def _follow(self, before: JobState) -> list[Action]:
        """Take over from a job that has ended without handing the run on, as when its node died."""
        facts = self._facts
        if not before.is_gone:
            return [Pause()] if before.phase is JobPhase.NO_ANSWER and facts.is_patient else []
        ending = infer_ending(self._view, before)
        step = chain.next_step(self._settings, self._view, ending, facts.progress, self._actor.job)
        return self.end(step) if isinstance(step, Ending) else [Record(step)]

    def _claim(self) -> list[Action]:
        facts = self._facts
        if facts.awaited.unmet:
            return self.end(Ending("cancelled", Failure("setup", facts.awaited.unmet)))
        if facts.awaited.jobs:
            return self._wait_again()
        fences = facts.untried(Fence(self._view.last_claim)) if self._view.last_claim else []
        return fences or [Record(JobStarted(facts.progress, self._actor.launch))]

    def _wait_again(self) -> list[Action]:
        """Go back to the queue, since an `--after` run has gone on in a job that is new to us."""
        facts, job = self._facts, self._actor.job
        reason = "the run that it waits for is still going on"
        if successor := chain.live_successor(self._view, facts):
            step = Requeued(reason, counted=False, job_id=successor)
            return [PassOnWaiters(successor), Record(step)]
        submit = Submit((job, *facts.awaited.jobs))
        return facts.untried(submit) or [Record(Requeued(reason, counted=False)), Requeue(job)]

    def _wait_in_same_job(self) -> list[Action]:
        facts, job = self._facts, self._actor.job
        change = Change(job, JobChange(after=facts.awaited.jobs))
        if error := facts.tried[Requeue(job)] or facts.tried.get(change):
            problem = "the run that it waits for is still going on, and Slurm does not let it wait"
            return self.end(Ending("failed", Failure("setup", f"{problem} again: {error}")))
        return facts.untried(change)

    def at_job_end(self, ending: Ending) -> list[Action]:
        """End the run, leave it to the successor, or send this job back to the queue."""
        view, facts, actor, own = self._view, self._facts, self._actor, self._own
        if actor.job != self._current or view.claim not in (actor.launch, ""):
            return []  # Another start has the run.
        if ending.state == "succeeded" or view.cancel_requested:
            return self.end(_CANCELLED if ending.state in ("timed_out", "preempted") else ending)
        is_doubtful = ending.state == "cancelled" or chain.cause_to_go_on(view, ending)
        if own.phase is JobPhase.NO_ANSWER and is_doubtful and facts.is_patient:
            return [Pause()]
        if own.phase is JobPhase.FORGOTTEN and not (ending.failure and ending.failure.role):
            ending = lost_job(actor.job)
        if not view.claim:
            return self._requeue(ending)
        if own.is_restarted:
            return [Record(_requeued_by_others(ending))]
        if not chain.cause_to_go_on(view, ending):
            return self.end(ending)
        if self._was_cancelled():
            return self.end(_CANCELLED if view.successor else ending)
        return chain.keep_successor(self._settings, view, facts, actor) or self._hand_over(ending)

    def _was_cancelled(self) -> bool:
        """Tell whether the job was cancelled while the run was stopping for another reason."""
        interrupted, own = self._view.interrupted, self._own
        has_lost_node = interrupted is not None and interrupted.state == "failed"
        is_ending = own.phase in (JobPhase.ENDING, JobPhase.OVER)
        return is_ending and own.cause in (None, JobEnd.CANCELLED) and not has_lost_node

    def _hand_over(self, ending: Ending) -> list[Action]:
        view, facts, own = self._view, self._facts, self._own
        if chain.is_successor_withdrawn(view, facts):
            return [Say(f"its next job, {view.successor}, has been cancelled"), *self.end(ending)]
        successor = chain.live_successor(view, facts)
        step = chain.next_step(self._settings, view, ending, facts.progress, successor)
        if isinstance(step, Ending):
            return self.end(step)
        is_new = successor and facts.now < view.successor_queued_at + _SAVING_SECONDS
        if is_new and own.phase is JobPhase.RUNNING and facts.is_patient:
            return [Pause()]
        # The scheduler may have ended the job without requeueing it, as the site wants.
        is_ended = own.is_gone or (
            own.phase is JobPhase.ENDING and own.cause is not JobEnd.TIME_LIMIT
        )
        return self.end(ending) if is_ended and not successor else [Record(step)]

    def _requeue(self, ending: Ending) -> list[Action]:
        """Carry out the requeue that the log now shows. One that timed out may have worked."""
        facts, requeue = self._facts, Requeue(self._actor.job)
        error = facts.tried.get(requeue)
        if self._own.is_restarted or (requeue in facts.tried and not error):
            return chain.avoid_lost_nodes(self._view, facts, requeue.job, ending)
        if self._own.cause is JobEnd.CANCELLED:
            return self.end(_CANCELLED)
        if error is None:
            return [requeue]
        if error.unanswered and facts.is_patient:
            return [Pause(), requeue]
        advice = "; --max_jobs needs none" if self._settings.max_jobs == 1 else ""
        return [Say(f"Slurm refused the requeue: {error}{advice}"), *self.end(ending)]


def _requeued_by_others(ending: Ending) -> Requeued:
    """Return the event for a job that the scheduler or the trainer has sent back to the queue."""
    if ending.state == "timed_out":
        reason = "it reached its time limit, and the trainer asked for a requeue"
        return Requeued(reason, counted=True, failure=ending.failure, cause=Cause.TIME_LIMIT)
    if ending.state == "preempted":
        return Requeued("it was preempted", counted=False, cause=Cause.PREEMPTION)
    return replace(_SENT_BACK, failure=ending.failure)
