"""The batch script of a detached run: it supervises the agents, watches the time limit, and hands over."""

import math
import os
import signal
import time
from collections.abc import Sequence

from msgspec.structs import replace

from psboot.backends.registry import backend_of
from psboot.base.errors import OUTAGE_SECONDS, RETRY_SECONDS
from psboot.launcher.control.tracking import lifecycle_of
from psboot.launcher.supervising.job_log import JobLog
from psboot.launcher.supervising.streams import Signals
from psboot.launcher.supervising.supervision import Supervision, Viewer
from psboot.lifecycle.actions import Actor, Purpose
from psboot.lifecycle.chain import SETTLING_SECONDS
from psboot.lifecycle.conclusion import exit_status
from psboot.lifecycle.loop import Lifecycle
from psboot.lifecycle.scheduler import CLEANUP_SECONDS, JobEnd, JobPhase, JobState
from psboot.protocol import events
from psboot.protocol.messages import PassOn
from psboot.protocol.node_facts import LAUNCH_VARIABLE
from psboot.runs.folder import RunFolder
from psboot.runs.view import RunView
from psboot.spec.settings import Settings

# Slurm's TERM reaches the agents too, and they act on it. This script stays to write the last event.
SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGTSTP)
# A limit can be changed while the job runs.
_LIMIT_CHECK_SECONDS = 300
# A full queue may have room later.
_SUCCESSOR_CHECK_SECONDS = 600
# A scheduler that crashes this soon after a handover may forget that. Once it is back, this script
# has only seconds to set that right, before it is killed.
_HANDOVER_SECONDS, _HANDOVER_CHECK_SECONDS = 8, 1
# The agents must find the job's claim in the log, so it waits this long for a full disk.
_DISK_SECONDS = 300
# An exit is near the time limit within this time, or this share of the job's.
_NEAR_LIMIT_SECONDS, _NEAR_LIMIT_SHARE = 60, 0.1


def run_batch(
    settings: Settings, folder: RunFolder, srun: Sequence[str], signals: Signals, viewer: Viewer
) -> tuple[RunView, int]:
    """Return the run as this job leaves it, and the job's exit status."""
    backend, log = backend_of(settings), JobLog(settings, folder, _DISK_SECONDS)
    job = backend.own_job()
    actor = Actor(Purpose.START_JOB, job, f"{settings.submission}.{job}.{os.urandom(3).hex()}")
    lifecycle = lifecycle_of(log, inside=job)
    lifecycle.advance(actor)
    if not log.view.live or log.view.claim != actor.launch:
        return log.view, 0 if log.view.live else exit_status(log.view.state)
    env, deadline = {**os.environ, LAUNCH_VARIABLE: actor.launch}, time.monotonic() + OUTAGE_SECONDS
    while True:
        agents = backend.start(settings, srun, env)
        lifecycle.journal = supervision = Supervision(settings, folder, agents, signals, viewer)
        supervision.launch = actor.launch
        _supervise(supervision, lifecycle, replace(actor, purpose=Purpose.RUN_JOB), signals)
        if not supervision.supervisor.has_met_outage or time.monotonic() > deadline:
            return supervision.view, _conclude(supervision, lifecycle, actor)
        supervision.record(events.Note("Slurm's controller does not answer; trying again"))
        time.sleep(RETRY_SECONDS)


def _supervise(
    supervision: Supervision, lifecycle: Lifecycle, actor: Actor, signals: Signals
) -> None:
    settings, view = supervision.settings, supervision.view
    next_check, failures = 0.0, len(view.earlier_failures)
    next_upkeep = time.monotonic() + _seconds_to_upkeep(view)
    young_until = time.monotonic() + _HANDOVER_SECONDS if view.earlier_jobs else 0
    began, stop_time = time.monotonic(), math.inf
    while supervision.running:
        supervision.step()
        is_due = time.monotonic() > next_upkeep or len(view.earlier_failures) > failures
        is_stopping = view.interrupted or supervision.supervisor.has_verdict
        if is_due and settings.max_jobs > 1 and not is_stopping:
            lifecycle.advance(actor)
            next_upkeep = time.monotonic() + _seconds_to_upkeep(view)
            failures = len(view.earlier_failures)
        taken = signals.take()
        if signal.SIGUSR2 in taken:
            supervision.agents.tell(PassOn(signal.SIGUSR2))
        if signal.SIGINT in taken:  # A second Ctrl-C, from a laptop.
            supervision.catch_up()
            if view.cancel_requested:
                supervision.supervisor.kill()
        was_warned = signal.SIGUSR1 in taken
        if (was_warned or time.monotonic() >= next_check) and not view.interrupted:
            job = supervision.job_state()
            seconds = _watch_limit(supervision, job, was_warned=was_warned)
            stop_time = (
                stop_time if job.seconds_left is None else time.monotonic() + job.seconds_left
            )
            if next_check < young_until:
                seconds = min(seconds, _HANDOVER_CHECK_SECONDS)
                if job.phase is JobPhase.NO_ANSWER:
                    young_until = time.monotonic() + _HANDOVER_SECONDS
                elif job.phase is JobPhase.QUEUED:
                    # Slurm must find this job running and kill it, or it would drain the node.
                    lifecycle.advance(actor)
            next_check = time.monotonic() + seconds
    _note_exit_near_limit(supervision, time.monotonic() - began, stop_time - time.monotonic())


def _note_exit_near_limit(supervision: Supervision, seconds: float, left: float) -> None:
    """Say how to go on, if the trainer may have stopped by a timer of its own."""
    settings, view = supervision.settings, supervision.view
    outcome, progress = view.launch and view.launch.outcome, view.progress
    has_finished = progress and progress.total and (progress.step or 0) >= progress.total
    is_near = left < max(_NEAR_LIMIT_SECONDS, _NEAR_LIMIT_SHARE * seconds)
    may_go_on = view.requeues < settings.further_jobs and not (has_finished or settings.trial_count)
    if outcome and outcome.state == "succeeded" and is_near and may_go_on:
        warning = (
            "warning: the trainer exited with 0 shortly before the time limit, so no next job "
            "follows. If it stopped by a timer of its own, remove that and go on with "
            f"`{settings.verb_command('resume')}`"
        )
        supervision.record(events.Note(warning, is_warning=True))


def _seconds_to_upkeep(view: RunView) -> float:
    is_new = view.successor and not view.is_successor_settled
    return SETTLING_SECONDS + 1 if is_new else _SUCCESSOR_CHECK_SECONDS


def _watch_limit(supervision: Supervision, job: JobState, *, was_warned: bool) -> float:
    """Stop the tasks if the job is about to end. Returns the seconds until the next look.

    Slurm's own warning may come a minute early, so it only makes us look at the clock.
    """
    seconds = _LIMIT_CHECK_SECONDS if job.seconds_left is None else job.seconds_left
    if not job.is_known:
        seconds = 0 if was_warned else 30
    if job.cause is JobEnd.PREEMPTED:  # The site has sent the warning at the start of its grace.
        grace = max(supervision.settings.grace, job.grace_left - CLEANUP_SECONDS)
        supervision.supervisor.stop(events.Interrupted("preempted", by="slurm"), grace)
    elif seconds <= 0:
        supervision.supervisor.stop(events.Interrupted("timed_out", by="psboot"))
    return min(seconds, _LIMIT_CHECK_SECONDS)


def _conclude(supervision: Supervision, lifecycle: Lifecycle, actor: Actor) -> int:
    """Record the run's end, or hand the run on. Returns the job's exit status."""
    # Requeueing makes Slurm signal this script's children too.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    ending = supervision.conclusion()
    for seconds in lifecycle.steps(replace(actor, purpose=Purpose.END_JOB, ending=ending)):
        # A script on a node that is cut off would otherwise wait for the controller in vain.
        if supervision.view.live and supervision.is_replaced:
            break
        time.sleep(seconds)
    supervision.finish_log()
    return exit_status(ending.state)
