"""The batch script of a detached run: it supervises the agents, watches the time limit, and requeues."""

import os
import signal
import time
from collections.abc import Sequence

from psboot.backends.registry import backend_of
from psboot.launcher.control.tracking import unmet_predecessor
from psboot.launcher.supervising.requeue import requeue
from psboot.launcher.supervising.streams import Signals
from psboot.launcher.supervising.supervision import Supervision, Viewer
from psboot.protocol import events
from psboot.protocol.messages import PassOn
from psboot.runs.conclusion import exit_status
from psboot.runs.event_log import EventLog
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


def run_batch(
    settings: Settings, folder: RunFolder, srun: Sequence[str], signals: Signals, viewer: Viewer
) -> tuple[RunView, int]:
    """Return the run as this job leaves it, and the job's exit status."""
    log = EventLog(folder, settings.submission)
    past = RunView(log.read())
    if past.live and past.cancel_requested:
        log.add(events.Ended("cancelled"))
    elif past.live and not past.launch and (unmet := unmet_predecessor(settings)):
        log.add(unmet)
    # A launcher that gave up on sbatch has said that nothing will run.
    elif past.live or (past.job and not past.cancel_requested and past.state != "succeeded"):
        env, job = client_environment(os.environ, new_job=False), Job(os.environ["SLURM_JOB_ID"])
        deadline = time.monotonic() + OUTAGE_SECONDS
        while True:
            agents = backend_of(settings).start(settings, srun, env)
            supervision = Supervision(settings, folder, agents, signals, viewer)
            _supervise(settings, supervision, job, signals)
            if not supervision.supervisor.has_met_outage or time.monotonic() > deadline:
                return supervision.view, _conclude(settings, supervision, job)
            supervision.record(events.Note("Slurm's controller does not answer; trying again"))
            time.sleep(RETRY_SECONDS)
    past.update(log.read())
    return past, exit_status(past.state)


def _supervise(settings: Settings, supervision: Supervision, job: Job, signals: Signals) -> None:
    next_check = 0.0
    if supervision.view.job is None:
        supervision.record(events.Queued(job.id))
    while supervision.running:
        supervision.step()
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


def _conclude(settings: Settings, supervision: Supervision, job: Job) -> int:
    """Record the run's end, or send it back to the queue. Returns the job's exit status."""
    # Requeueing makes Slurm signal this script's children too.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    ended, info = supervision.conclusion()
    if not requeue(settings, supervision, job, ended, info):
        supervision.record(ended)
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
