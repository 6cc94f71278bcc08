"""`--role batch`: the batch script of a detached run. It minds the time limit and requeues."""

import contextlib
import os
import signal
import sys
import time
from collections.abc import Sequence

from psboot.agent.briefing import read_submission
from psboot.backends.agent_processes import Agents
from psboot.base.errors import UsageError
from psboot.display.console import PlainConsole
from psboot.display.summary import summary
from psboot.launcher.streams import Signals
from psboot.launcher.supervisor import Supervisor
from psboot.protocol import events
from psboot.protocol.messages import PassOn
from psboot.runs.conclusion import EXIT_CODES
from psboot.runs.event_log import EventLog
from psboot.runs.view import RunView
from psboot.slurm.commands import SlurmError
from psboot.slurm.durations import warning_seconds
from psboot.slurm.jobs import Job, JobInfo
from psboot.slurm.request import client_environment
from psboot.spec.settings import Settings

# A limit can be changed while the job runs.
_LIMIT_CHECK_SECONDS = 300
# How long the nodes are kept for a requeue while slurmctld is away, and the pause between tries.
_OUTAGE_SECONDS, _RETRY_SECONDS = 1800, 2


def run_batch(run_dir: str, submission: str, srun: Sequence[str]) -> int:
    # Slurm's TERM reaches the agents too, and they act on it; we stay to write the last event.
    signals = Signals([signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGTSTP])
    try:
        job = Job(os.environ["SLURM_JOB_ID"])
        settings, _, folder = read_submission(run_dir, submission)
    except (KeyError, UsageError) as error:
        print(f"psboot: the batch script cannot start: {error}", file=sys.stderr)
        return 2
    log = EventLog(folder, submission)
    past = RunView(log.read())
    # A launcher that gave up on sbatch has said that nothing will run.
    was_given_up = not past.live and past.job is None
    if past.cancel_requested or past.state == "succeeded" or was_given_up:
        if past.live:
            log.add(events.Ended("cancelled"))
        return 0

    agents = Agents(settings, srun, client_environment(os.environ, new_job=False))
    agents.job = job
    console = PlainConsole(settings, shows_output=False)
    supervisor = Supervisor(settings, folder, agents, signals, console.observe)
    if past.job is None:
        supervisor.record(events.Queued(job.id))
    next_check = 0.0
    while supervisor.running:
        supervisor.step()
        taken = signals.take()
        if signal.SIGUSR2 in taken:
            agents.tell(PassOn(signal.SIGUSR2))
        was_warned = signal.SIGUSR1 in taken
        if (was_warned or time.monotonic() >= next_check) and not supervisor.view.interrupted:
            seconds = _seconds_to_warning(settings, job.info_if_known(), was_warned=was_warned)
            if seconds <= 0:
                supervisor.stop(events.Interrupted("timed_out", by="psboot"))
            next_check = time.monotonic() + min(seconds, _LIMIT_CHECK_SECONDS)

    # Requeueing makes Slurm signal this script's children too.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    ended, info = supervisor.conclusion()
    if not _requeue(settings, supervisor, job, ended, info):
        supervisor.record(ended)
        console.write("".join(f"{line}\n" for line in summary(settings, supervisor.view)))
    if problem := supervisor.finish_log():
        console.say(problem)
    console.close()
    return EXIT_CODES.get(ended.state, 1)


def _seconds_to_warning(settings: Settings, info: JobInfo | None, *, was_warned: bool) -> float:
    """Slurm's own warning may come a minute early, so it only makes us look at the clock."""
    if info is None:
        return 0 if was_warned else 30
    if info.limit is None:
        return _LIMIT_CHECK_SECONDS
    warning = warning_seconds(settings.warn_before, info.limit)
    return info.limit - info.elapsed - (warning if warning < info.limit else info.limit / 4)


def _requeue(
    settings: Settings, supervisor: Supervisor, job: Job, ended: events.Ended, info: JobInfo | None
) -> bool:
    """Return whether the job is back in the queue, by Slurm's doing or by ours."""
    view, failure = supervisor.view, ended.failure
    may_move = ended.state in ("timed_out", "preempted") or (failure and failure.kind == "node")
    info = info or (_info_after_outage(job) if may_move else job.info_if_known())
    supervisor.catch_up()  # A cancel may have come meanwhile.
    if _was_requeued(info):
        if view.cancel_requested or ended.state == "succeeded":
            with contextlib.suppress(SlurmError):
                job.cancel()
            return False
        reason = "it was preempted" if ended.state == "preempted" else "Slurm requeued it"
        supervisor.record(events.Requeued(reason, counted=False, failure=failure))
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
    supervisor.record(event)
    try:
        _insist_on_requeue(job)
    except SlurmError as error:
        supervisor.record(events.Note(f"Slurm refused the requeue: {error}"))
        return False
    if (
        failure
        and failure.node
        and not (info and job.avoid(failure.node, info, settings.num_nodes))
    ):
        supervisor.record(events.Note(f"the job cannot avoid {failure.node}: too few other nodes"))
    return True


def _was_requeued(info: JobInfo | None) -> bool:
    restarts = int(os.environ.get("SLURM_RESTART_COUNT", "0"))
    return info is not None and (info.restarts > restarts or info.waiting)


def _info_after_outage(job: Job) -> JobInfo | None:
    """Ask until the controller is back. Returns None if it stays away."""
    deadline = time.monotonic() + _OUTAGE_SECONDS
    while True:
        try:
            return job.info()
        except SlurmError as error:
            if not error.unanswered or time.monotonic() > deadline:
                return None
        time.sleep(_RETRY_SECONDS)


def _insist_on_requeue(job: Job) -> None:
    """Requeue through an outage. A request that timed out may have been carried out."""
    deadline = time.monotonic() + _OUTAGE_SECONDS
    while True:
        try:
            job.requeue()
        except SlurmError as error:
            if not error.unanswered or time.monotonic() > deadline:
                raise
            time.sleep(_RETRY_SECONDS)
            info = _info_after_outage(job)
            if info is None or info.state == "CANCELLED":
                raise
            if not _was_requeued(info):
                continue
        return
