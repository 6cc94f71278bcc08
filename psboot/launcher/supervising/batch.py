"""The batch script of a detached run: it supervises the agents, watches the time limit, and hands over."""

import os
import signal
import time
from collections.abc import Sequence

from psboot.backends.registry import backend_of
from psboot.launcher.supervising.handover import hand_over
from psboot.launcher.supervising.streams import Signals
from psboot.launcher.supervising.successor import Successor
from psboot.launcher.supervising.supervision import Supervision, Viewer
from psboot.launcher.supervising.takeover import Takeover
from psboot.lifecycle.chain import needs_successor
from psboot.lifecycle.conclusion import exit_status
from psboot.protocol import events
from psboot.protocol.messages import PassOn
from psboot.runs.folder import RunFolder
from psboot.runs.view import RunView
from psboot.slurm.commands import OUTAGE_SECONDS, RETRY_SECONDS
from psboot.slurm.durations import warning_seconds
from psboot.slurm.environment import client_environment
from psboot.slurm.jobs import CLEANUP_SECONDS, Job, JobInfo
from psboot.spec.settings import Settings

# Slurm's TERM reaches the agents too, and they act on it. This script stays to write the last event.
SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGTSTP)
# A limit can be changed while the job runs.
_LIMIT_CHECK_SECONDS = 300
# A full queue may have room later.
_SUCCESSOR_RETRY_SECONDS = 600


def run_batch(
    settings: Settings, folder: RunFolder, srun: Sequence[str], signals: Signals, viewer: Viewer
) -> tuple[RunView, int]:
    """Return the run as this job leaves it, and the job's exit status."""
    job = Job(os.environ["SLURM_JOB_ID"])
    takeover, successor = Takeover(settings, folder, job), Successor(settings, job)
    if not takeover.claim():
        if takeover.has_ended_run:
            successor.cancel(takeover.view)
        return takeover.view, 0 if takeover.view.live else exit_status(takeover.view.state)
    if needs_successor(settings, takeover.view):
        successor.queue(takeover)
    env, deadline = client_environment(os.environ, new_job=False), time.monotonic() + OUTAGE_SECONDS
    launch = settings.launch_name(job.id, int(os.environ.get("SLURM_RESTART_COUNT", "0")))
    while True:
        agents = backend_of(settings).start(settings, srun, env)
        supervision = Supervision(settings, folder, agents, signals, viewer)
        supervision.launch = launch
        _supervise(supervision, job, successor, signals)
        if not supervision.supervisor.has_met_outage or time.monotonic() > deadline:
            return supervision.view, _conclude(supervision, job, successor)
        supervision.record(events.Note("Slurm's controller does not answer; trying again"))
        time.sleep(RETRY_SECONDS)


def _supervise(supervision: Supervision, job: Job, successor: Successor, signals: Signals) -> None:
    settings, view = supervision.settings, supervision.view
    next_check, next_try = 0.0, time.monotonic() + _SUCCESSOR_RETRY_SECONDS
    while supervision.running:
        supervision.step()
        if not (view.interrupted or supervision.supervisor.has_verdict):
            if needs_successor(settings, view) and time.monotonic() > next_try:
                successor.queue(supervision)
                next_try = time.monotonic() + _SUCCESSOR_RETRY_SECONDS
            successor.avoid_lost_nodes(supervision)
        taken = signals.take()
        if signal.SIGUSR2 in taken:
            supervision.agents.tell(PassOn(signal.SIGUSR2))
        was_warned = signal.SIGUSR1 in taken
        if (was_warned or time.monotonic() >= next_check) and not supervision.view.interrupted:
            info = job.info_if_known()
            seconds = _seconds_to_warning(settings, info, was_warned=was_warned)
            if info and info.preempted:  # The site has sent the warning at the start of its grace.
                grace = max(settings.grace, info.grace_left - CLEANUP_SECONDS)
                supervision.supervisor.stop(events.Interrupted("preempted", by="slurm"), grace)
            elif seconds <= 0:
                supervision.supervisor.stop(events.Interrupted("timed_out", by="psboot"))
            next_check = time.monotonic() + min(seconds, _LIMIT_CHECK_SECONDS)


def _conclude(supervision: Supervision, job: Job, successor: Successor) -> int:
    """Record the run's end, or send it back to the queue. Returns the job's exit status."""
    # Requeueing makes Slurm signal this script's children too.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    ended, info = supervision.conclusion()
    if last := hand_over(supervision, job, successor, ended, info):
        successor.cancel(supervision.view)
        supervision.record(last)
    supervision.finish_log()
    return exit_status(ended.state)


def _seconds_to_warning(settings: Settings, info: JobInfo | None, *, was_warned: bool) -> float:
    """Slurm's own warning may come a minute early, so it only makes us look at the clock."""
    if info is None:
        return 0 if was_warned else 30
    if info.limit is None:
        return _LIMIT_CHECK_SECONDS
    warning = warning_seconds(settings.warn_before, info.limit)
    return info.limit - info.elapsed - (warning if warning < info.limit else info.limit / 4)
