"""The loop that every actor runs: read the log, ask the scheduler, decide and act."""

import time
from collections.abc import Iterator, Sequence
from typing import Protocol

from msgspec.structs import replace

from psboot.base.errors import OUTAGE_SECONDS, RETRY_SECONDS, SchedulerError
from psboot.lifecycle import actions
from psboot.lifecycle.actions import Action, Actor, Awaited, Facts, Purpose
from psboot.lifecycle.chain import cause_to_go_on
from psboot.lifecycle.decide import decide
from psboot.lifecycle.scheduler import NO_ANSWER, JobPhase, JobState, Notice, Scheduler
from psboot.protocol import events
from psboot.runs.view import RunView
from psboot.spec.settings import Settings

_READERS = (Purpose.READ, Purpose.WAIT)
_WITHIN_THE_LOG = (actions.Record, actions.Assume, actions.Say)


class Journal(Protocol):
    """A run's event log, and the view over it."""

    settings: Settings
    view: RunView

    def catch_up(self) -> object:
        """Apply to the view what other processes have logged."""

    def log(self, event: events.Event, turn: int | None = None) -> object:
        """Log an event, and apply it after all that came before it in the log."""


class Surroundings(Protocol):
    """What a decision needs from outside the log and the scheduler."""

    def now(self) -> float: ...

    def last_output(self) -> Sequence[Notice]: ...

    def progress(self, view: RunView) -> str: ...

    def awaited(self) -> Awaited: ...

    def pass_on_waiters(self, job: str) -> None: ...

    def fence(self, view: RunView) -> float:
        """Mark the latest launch as replaced. Returns how long its tasks may take to die."""


class Lifecycle:
    """Carries out the decisions of one process about one submission."""

    def __init__(self, journal: Journal, scheduler: Scheduler, surroundings: Surroundings) -> None:
        self.journal = journal
        # Why the scheduler gave no answer to the latest question, if it gave none.
        self.no_answer: SchedulerError | None = None
        self.tried: dict[Action, SchedulerError | None] = {}
        self._scheduler, self._surroundings = scheduler, surroundings

    def advance(self, actor: Actor) -> None:
        """Do all that there is to do now."""
        for seconds in self.steps(actor):
            if seconds:
                time.sleep(seconds)

    def steps(self, actor: Actor) -> Iterator[float]:
        """Do the same, but yield between any two actions, with the seconds to wait."""
        journal, view, deadline = self.journal, self.journal.view, self._now + OUTAGE_SECONDS
        # What may work next time is tried again, and nothing is said or changed twice.
        self.tried = {
            action: error
            for action, error in self.tried.items()
            if not (isinstance(action, actions.Submit) or (error and error.unanswered))
        }
        progress, facts, asked_about = "", None, view.standing
        submission = journal.settings.submission
        while True:
            journal.catch_up()
            if view.submitted and view.submitted.submission != submission:
                return
            if facts is None or view.standing != asked_about:
                asked_about, jobs = view.standing, self._describe(actor)
                if not progress and self._needs_progress(actor):
                    progress = self._surroundings.progress(view)
                facts = self._facts(actor, jobs, progress, deadline)
                yield 0
                continue  # The log may have moved on while the scheduler answered.
            if not (decided := decide(journal.settings, view, facts, actor)):
                return
            yield from self._carry_out(decided, actor, view.turn)
            if not all(isinstance(action, _WITHIN_THE_LOG) for action in decided):
                facts = None

    @property
    def _now(self) -> float:
        return self._surroundings.now()

    def _describe(self, actor: Actor) -> dict[str, JobState]:
        """Ask about the recorded jobs, and search for others where those could matter."""
        view, self.no_answer = self.journal.view, None
        jobs: dict[str, JobState] = {}
        if actor.purpose is Purpose.REPORT or (actor.purpose is Purpose.READ and not view.live):
            return jobs
        for job in dict.fromkeys([*view.job_ids, *filter(None, [actor.job])]):
            jobs[job] = self._state_of(job)
            # A job that has run and is queued again may be held up by one that is stale.
            may_be_held_up = actor.purpose is Purpose.WAIT and jobs[job].phase is JobPhase.QUEUED
            is_enough = not (jobs[job].is_gone or (may_be_held_up and view.has_run_in(job)))
            if actor.purpose in _READERS and view.live and is_enough:
                return jobs
        if not (self.no_answer or (actor.job and self.journal.settings.max_jobs == 1)):
            try:
                found = self._scheduler.find()
            except SchedulerError as error:
                self.no_answer = error
                return jobs if actor.job else dict.fromkeys(jobs or [""], NO_ANSWER)
            jobs |= {job: self._state_of(job) for job in found if job not in jobs}
        return jobs

    def _state_of(self, job: str) -> JobState:
        try:
            return NO_ANSWER if self.no_answer else self._scheduler.describe(job)
        except SchedulerError as error:
            self.no_answer = error
            return NO_ANSWER

    def _needs_progress(self, actor: Actor) -> bool:
        view = self.journal.view
        may_go_on = actor.job and actor.ending and cause_to_go_on(view, actor.ending)
        return view.live and bool(actor.purpose is Purpose.START_JOB or may_go_on)

    def _facts(
        self, actor: Actor, jobs: dict[str, JobState], progress: str, deadline: float
    ) -> Facts:
        view, surroundings = self.journal.view, self._surroundings
        is_refused = self.no_answer and not self.no_answer.unanswered
        facts = Facts(
            jobs, self._now, self.tried, self._now < deadline and not is_refused, progress
        )
        current = facts.state_of(view.job.job_id if view.job else "")
        is_orphan = view.live and actor.purpose in _READERS and current.is_gone
        if is_orphan:
            facts = replace(facts, output=surroundings.last_output())
        if (is_orphan or actor.purpose is Purpose.START_JOB) and not view.last_claim:
            facts = replace(facts, awaited=surroundings.awaited())
        return facts

    def _carry_out(self, decided: list[Action], actor: Actor, turn: int) -> Iterator[float]:
        """Take the actions in order, until one fails."""
        for action in decided:
            try:
                seconds, self.tried[action] = self._take(action, actor, turn), None
            except SchedulerError as error:
                self.tried[action] = error
                return
            if isinstance(action, actions.Record | actions.Assume):
                del self.tried[action]
            yield seconds

    def _take(self, action: Action, actor: Actor, turn: int) -> float:
        """Take one action, and return the seconds to wait after it."""
        journal, scheduler = self.journal, self._scheduler
        match action:
            case actions.Record(event):
                # The launcher's own word counts even after another process has inferred the end.
                journal.log(event, None if actor.purpose is Purpose.REPORT else turn)
            case actions.Assume(event):
                journal.view.apply(events.Record(self._now, "", event))
            case actions.Say(text) if actor.purpose in _READERS:
                journal.view.notes += [] if text in journal.view.notes else [text]
            case actions.Say(text, is_warning):
                journal.log(events.Note(text, is_warning))
            case actions.Submit(after):
                journal.log(events.SuccessorQueued(scheduler.submit(after)), turn)
            case actions.Cancel(job):
                scheduler.cancel(job)
            case actions.Requeue(job):
                scheduler.requeue(job)
            case actions.Change(job, change):
                scheduler.change(job, change)
            case actions.PassOnWaiters(job):
                self._surroundings.pass_on_waiters(job)
            case actions.Fence():
                return self._surroundings.fence(journal.view)
            case actions.Pause():
                return RETRY_SECONDS
        return 0
