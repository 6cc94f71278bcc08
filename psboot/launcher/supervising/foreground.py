"""Supervises an attached run until it ends, and acts on the launcher's signals."""

import signal
import time
from collections.abc import Callable
from typing import BinaryIO

from psboot.base.signals import USER_SIGNALS
from psboot.launcher.control.tracking import lifecycle_of
from psboot.launcher.supervising.streams import Signals
from psboot.launcher.supervising.supervision import Supervision
from psboot.lifecycle.actions import Actor, Purpose
from psboot.lifecycle.scheduler import JobPhase, JobState
from psboot.protocol import events
from psboot.protocol.messages import PassOn

_MAX_QUEUE_CHECK_SECONDS = 30


def supervise_until_end(
    supervision: Supervision,
    signals: Signals,
    lock: BinaryIO,
    is_wanted: Callable[[], bool] = lambda: True,
) -> None:
    """Supervise a run, and record its end. It is cancelled once it is no longer wanted."""
    view, agents, viewer = supervision.view, supervision.agents, supervision.viewer
    next_check, pause, interrupts = 0.0, 1, 0
    while supervision.running:
        for number in signals.take() or (() if is_wanted() else (signal.SIGHUP,)):
            interrupts += number == signal.SIGINT
            if number in USER_SIGNALS:
                agents.tell(PassOn(number))
            elif not view.cancel_requested:
                supervision.supervisor.stop(events.Interrupted("cancelled", by="user"))
            elif number == signal.SIGINT and interrupts > 1:
                viewer.say("killing all tasks")
                supervision.supervisor.kill()
        supervision.step()
        if agents.job_id and not supervision.supervisor.greeted and time.monotonic() > next_check:
            _take_pending(supervision, supervision.job_state())
            next_check = time.monotonic() + pause
            pause = min(2 * pause, _MAX_QUEUE_CHECK_SECONDS)
        viewer.refresh(view)
    supervision.before_end = lock.close  # Whoever sees the end may submit again at once.
    lifecycle_of(supervision).advance(Actor(Purpose.REPORT, ending=supervision.conclusion()))
    lock.close()
    supervision.finish_log()


def _take_pending(supervision: Supervision, job: JobState) -> None:
    """Record what a queued job waits for when that changes, and end one that should not wait."""
    known, now = supervision.view.job, job.waiting
    if not (job.phase is JobPhase.QUEUED and known and now):
        return
    if (known.reason, known.expected_start is None) != (now.reason, now.expected_start is None):
        supervision.record(now)
    if job.obstacle:
        supervision.supervisor.give_up(job.obstacle)
