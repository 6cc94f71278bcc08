"""Tracks a run from another process: reads its event log, and checks that it is still alive."""

import contextlib
import functools
import math
import time
from typing import Protocol

from psboot.backends.backend import Listing
from psboot.backends.registry import backend_of
from psboot.base import locks
from psboot.base.errors import Refused
from psboot.base.waiting import wait_until
from psboot.launcher.control.surroundings import FolderSurroundings
from psboot.lifecycle.actions import Actor, Purpose
from psboot.lifecycle.loop import Journal, Lifecycle
from psboot.protocol import events
from psboot.runs.event_log import EventLog
from psboot.runs.folder import DamagedRunError, RunFolder
from psboot.runs.record import KnownRun, RunRecord

_SCHEDULER_POLL_SECONDS = 10
# A job may be pending for days, so after the first minute the scheduler is asked less often.
_PENDING_POLL_SECONDS = 30
# After this long, a launcher that has recorded no job will record none.
_SUBMITTING_SECONDS = 600
_POLL_SECONDS = 0.1


class TrackedRun(RunRecord):
    """A `RunRecord` that also asks the backend whether the run is alive.

    If the run has ended with nobody left to record that, and it is this user's, this records it.
    Pass `holds_lock` if the caller holds the run's lock, which then is no sign of a live launcher.
    A caller that reads many runs passes one `listing` to all.
    """

    def __init__(
        self, folder: RunFolder, *, holds_lock: bool = False, listing: Listing | None = None
    ) -> None:
        super().__init__(folder)
        # The error message while the backend cannot be reached, and otherwise empty.
        self.no_answer = ""
        self._holds_lock, self._listing = holds_lock, listing
        self._opened_at = time.monotonic()
        self._next_poll = 0.0
        self._is_first_wait = True
        self._news: list[events.Record] = []
        self.refresh()

    @property
    def doubt(self) -> str:
        """Return why the recorded state may be wrong, or "" if it is reliable."""
        if self.no_answer:
            return f"{self.no_answer}; this is the last recorded state"
        if self.view.live and self.original:
            return f"this folder is a copy of {self.original}, where the run goes on"
        if self.view.live and self.moved_from:
            return f"this folder was moved from {self.moved_from}, and its job needs it there"
        return ""

    def refresh(
        self, purpose: Purpose = Purpose.READ, *, asks_now: bool = False
    ) -> list[events.Record]:
        """Update the view and return the new records. `asks_now` skips the wait between polls."""
        self.catch_up()
        if not self.view.live or backend_of(self.settings).is_watched(
            self, is_locked=self._is_locked
        ):
            self.no_answer = ""
        elif asks_now or time.monotonic() >= self._next_poll:
            self._next_poll = time.monotonic() + self._seconds_between_polls()
            no_answer = self.advance(purpose).no_answer
            self.no_answer = str(no_answer) if no_answer and self.view.live else ""
        news, self._news = self._news, []
        return news

    def advance(self, purpose: Purpose) -> Lifecycle:
        """Do what the run's life calls for, and return the lifecycle with what has failed."""
        if purpose is Purpose.WAIT and not self._is_trusted:
            purpose = Purpose.READ
        lifecycle = lifecycle_of(self, self._listing)
        lifecycle.advance(Actor(purpose))
        return lifecycle

    def wait(self, timeout: float | None = None) -> bool:
        """Wait for the run to end, and tell whether it did. Raises Refused if it is removed.

        A job of this user's that can never start is cancelled, or the wait would never end.
        """
        if self._is_first_wait and self.view.state == "pending":
            self._is_first_wait, self._next_poll = False, 0

        def has_ended() -> bool:
            if not self.folder.exists():
                raise Refused(f"{self.folder.path} was removed or moved before its run ended.")
            self.refresh(Purpose.WAIT)
            return not self.view.live

        seconds = math.inf if timeout is None else timeout
        return not self.view.live or wait_until(has_ended, seconds, _POLL_SECONDS)

    def catch_up(self) -> None:
        self._news += self.read()

    def log(self, event: events.Event, turn: int | None = None) -> bool:
        """Apply an event to the view and try to log it. Returns whether it was written."""
        log = EventLog(self.folder, self.settings.submission)
        record, is_stored = log.record(event, turn), True
        if isinstance(event, events.Ended):
            record, is_stored = self._as_inferred(record), self._is_end_certain
        if is_stored:
            with contextlib.suppress(OSError):
                log.append(record.line())
                self.catch_up()
                return True
        self.view.apply(record._replace(turn=None))
        return False

    def _as_inferred(self, ended: events.Record) -> events.Record:
        if self.view.submitted is None:
            raise DamagedRunError(self.folder, "events.jsonl holds no submission")
        if self.view.has_gaps:
            self.view.notes.append("the event log has damaged lines, so its end may be missing")
        return ended._replace(time=self.view.updated_at)

    @property
    def _is_locked(self) -> bool:
        return not self._holds_lock and locks.is_locked(self.folder.lock)

    @property
    def _is_trusted(self) -> bool:
        return self.folder.is_mine and not (self.moved_from or self.view.has_gaps)

    @property
    def _is_end_certain(self) -> bool:
        """Tell whether to store an inferred end, which the scheduler will soon forget."""
        view = self.view
        has_job = view.job is not None or time.time() > view.submitted_at + _SUBMITTING_SECONDS
        may_be_stale = self._listing and self._listing.may_predate(view.updated_at)
        # Processes of one host cannot be seen from another.
        may_live_on = self._is_locked or self.settings.on_one_host or may_be_stale
        return has_job and self._is_trusted and not may_live_on

    def _seconds_between_polls(self) -> float:
        is_new = time.monotonic() < self._opened_at + 60
        if self.view.state == "pending" and self.settings.has_own_job and not is_new:
            return _PENDING_POLL_SECONDS
        return _SCHEDULER_POLL_SECONDS if self.view.job else 1


class KnownJournal(KnownRun, Journal, Protocol):
    """A run's log that also knows its folder."""


def lifecycle_of(run: KnownJournal, listing: Listing | None = None, inside: str = "") -> Lifecycle:
    """Return the lifecycle of a real run, for a process that is outside its jobs or `inside` one."""
    scheduler = backend_of(run.settings).scheduler(run, listing, inside)
    track = functools.partial(TrackedRun, listing=listing)
    return Lifecycle(run, scheduler, FolderSurroundings(run, track))
