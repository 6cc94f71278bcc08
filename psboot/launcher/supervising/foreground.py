"""Supervises an attached run until it ends, and acts on the launcher's signals."""

import signal
import time
from collections.abc import Callable
from typing import BinaryIO

from psboot.backends.slurm_backend import queued
from psboot.base.signals import USER_SIGNALS
from psboot.launcher.supervising.streams import Signals
from psboot.launcher.supervising.supervision import Supervision
from psboot.protocol import events
from psboot.protocol.messages import PassOn
from psboot.slurm.job_plan import JobPlan
from psboot.slurm.jobs import Job, JobInfo
from psboot.slurm.pending import reason_to_give_up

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
        if agents.job and not supervision.supervisor.greeted and time.monotonic() > next_check:
            info = agents.job.info_if_known()
            if info and info.waiting:
                _take_pending(supervision, agents.job, info)
            next_check = time.monotonic() + pause
            pause = min(2 * pause, _MAX_QUEUE_CHECK_SECONDS)
        viewer.refresh(view)
    ended, _ = supervision.conclusion()
    lock.close()  # Whoever sees the end may submit again at once.
    supervision.record(ended)
    supervision.finish_log()


def _take_pending(supervision: Supervision, job: Job, info: JobInfo) -> None:
    """Record what the job waits for when that changes, and end a job that should not wait."""
    known, event = supervision.view.job, queued(job, info)
    if known and (known.reason, known.expected_start is None) != (info.reason, info.start is None):
        supervision.record(event)
    if reason := reason_to_give_up(JobPlan.of(supervision.settings), job, info):
        supervision.supervisor.refuse(reason)
