"""Slurm as a `Scheduler`: the jobs of one submission, and their states in psboot's own terms."""

import contextlib
import functools
import itertools
import os
import re
import time
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from psboot.backends.backend import Listing
from psboot.base.errors import SchedulerError
from psboot.base.hidden_variables import with_hidden
from psboot.lifecycle.scheduler import (
    FORGOTTEN,
    NO_ANSWER,
    JobChange,
    JobEnd,
    JobPhase,
    JobState,
    Obstacle,
)
from psboot.protocol.events import GivenUp, Queued
from psboot.runs.record import KnownRun
from psboot.slurm import hostlist, pending, site
from psboot.slurm.commands import SlurmError, call
from psboot.slurm.durations import warning_seconds
from psboot.slurm.environment import client_environment
from psboot.slurm.job_plan import JobPlan
from psboot.slurm.jobs import Job, JobFingerprint, JobInfo
from psboot.slurm.request import sbatch_request
from psboot.slurm.user_options import cluster_asked_for, grouped, job_name

# These say when the run may begin, which it has by the time that it queues a successor.
_FIRST_JOB_ONLY = (
    *("--dependency", "-d", "--kill-on-invalid-dep", "--hold", "-H", "--begin", "-b"),
    *("--wait", "-W"),
)
# A controller that is back has asked all nodes what they run by then.
_DELAY_SECONDS = 30
_PHASES = {
    "SUSPENDED": JobPhase.SUSPENDED,
    "STOPPED": JobPhase.SUSPENDED,
    "COMPLETING": JobPhase.ENDING,
    "STAGE_OUT": JobPhase.ENDING,
}
_CAUSES = {
    "CANCELLED": JobEnd.CANCELLED,
    "REVOKED": JobEnd.CANCELLED,
    "PREEMPTED": JobEnd.PREEMPTED,
    "TIMEOUT": JobEnd.TIME_LIMIT,
    "DEADLINE": JobEnd.TIME_LIMIT,
    "NODE_FAIL": JobEnd.NODE_FAILURE,
    "BOOT_FAIL": JobEnd.BOOT_FAILURE,
    "OUT_OF_MEMORY": JobEnd.OUT_OF_MEMORY,
}


class SlurmScheduler:
    """Asks about each job by itself or, with a `listing`, about all of the user's at once."""

    def __init__(self, run: KnownRun, listing: Listing | None = None, inside: str = "") -> None:
        self._run, self._listing, self._inside = run, listing, inside
        self._queue = listing.queue if listing else None
        # When the job that this process is in had started, at the first look.
        self._own_start: int | None = None

    def job(self, job_id: str) -> Job:
        """Return a job of the run, which is never mistaken for a later one with the same id."""
        if job_id == self._inside:
            return Job(job_id)
        return Job(job_id, self._cluster, self._fingerprint(), self._queue)

    def describe(self, job: str) -> JobState:
        with self._asking():
            info = self.job(job).info()
            if info and self._run.view.state == "pending" and not self._inside:
                info = self.job(job).with_failed_prolog(info, self._run.view.submitted_at)
        return self._state(job, info) if info else self._unknown_job()

    def find(self) -> list[str]:
        with self._asking():
            jobs = [job.id for job in Job.find_all(self._fingerprint(), self._cluster, self._queue)]
            if JobPlan.of(self._run.settings).ps_options and not self._listing:
                jobs = [job for job in jobs if self.job(job).is_first_component()]
        if not jobs and self._run.view.job is None:
            self._unknown_job()
        return jobs

    def submit(self, after: Sequence[str]) -> str:
        plan = JobPlan.of(self._run.settings)
        kept = (words for name, words in grouped(plan.slurm_arg) if name not in _FIRST_JOB_ONLY)
        dependency = [f"--dependency=afterany:{':'.join(after)}"] if after else []
        later = replace(plan, slurm_arg=(*itertools.chain(*kept), *dependency))
        request = sbatch_request(later, later.role_command("node"))
        env = client_environment(with_hidden(os.environ), new_job=True)
        return Job.from_sbatch(call(request.argv, env, request.script)).id

    def cancel(self, job: str) -> None:
        self.job(job).cancel()

    def requeue(self, job: str) -> None:
        self.job(job).requeue()

    def change(self, job: str, change: JobChange) -> None:
        slurm_job = self.job(job)
        if change.forbids_requeue:
            slurm_job.update("Requeue=0")
        if change.is_delayed:
            slurm_job.update(f"StartTime=now+{_DELAY_SECONDS}")
        if not (change.after or change.avoid) or (info := slurm_job.info()) is None:
            return
        if change.after:
            slurm_job.wait_for(change.after, info)
        tries, needed = (
            dict.fromkeys((change.avoid, change.avoid[-1:])),
            self._run.settings.worker_nodes,
        )
        if change.avoid and not any(slurm_job.avoid(nodes, info, needed) for nodes in tries):
            raise SchedulerError("too few other nodes")

    @property
    def _cluster(self) -> str:
        job = self._run.view.job
        asked = (job.cluster if job else "") or cluster_asked_for(self._run.settings)
        return "" if self._inside else asked

    @functools.cached_property
    def _config(self) -> dict[str, str]:
        return self._queue.config() if self._queue else site.local_config()

    def _fingerprint(self) -> JobFingerprint:
        settings, view = self._run.settings, self._run.view
        return JobFingerprint(
            settings.submission,
            job_name(settings),
            self._run.folder.owner,
            not_before=view.submitted_at if settings.has_own_job else 0,
            not_after=view.queued_at if view.job else time.time(),
            is_enclosing=not settings.has_own_job,
        )

    @contextlib.contextmanager
    def _asking(self) -> Iterator[None]:
        """Refuse to ask the wrong cluster, which may share our home folders, and word any error."""
        submitted = self._run.view.submitted
        is_asked = submitted and submitted.site and not (self._inside or self._cluster)
        try:
            if submitted and is_asked and self._config.get("ClusterName") != submitted.site:
                raise SchedulerError(
                    f"its job is on the cluster {submitted.site}, which Slurm here does not answer for"
                )
            yield
        except SlurmError as error:
            message = f"Slurm gave no answer ({error})"
            raise SchedulerError(message, unanswered=error.unanswered) from None

    def _unknown_job(self) -> JobState:
        """Return the state of a job that Slurm has not shown."""
        if not self._run.folder.is_mine:
            with self._asking():
                is_hidden = re.search("jobs|all", self._config.get("PrivateData", ""))
            if is_hidden:
                raise SchedulerError(
                    "Slurm hides other users' jobs, so this one's state is unknown"
                )
        may_be_newer = self._listing and self._listing.may_predate(self._run.view.updated_at)
        return NO_ANSWER if may_be_newer else FORGOTTEN

    def _state(self, job: str, info: JobInfo) -> JobState:
        phase = JobPhase.QUEUED if info.waiting else _PHASES.get(info.state, JobPhase.RUNNING)
        is_own = job == self._inside
        return JobState(
            JobPhase.OVER if info.over else phase,
            _cause(info),
            f"{info.state} ({info.reason})" if info.reason else info.state,
            _waiting(self.job(job), info),
            None if self._listing or self._inside else self._obstacle(info),
            is_restarted=is_own and self._is_restarted(info),
            may_requeue=info.may_requeue,
            seconds_left=_seconds_left(self._run.settings.warn_before, info),
            grace_left=info.grace_left,
            suspended_at=info.suspended_at,
            nodes=hostlist.expand(info.nodes) if is_own and info.nodes else (),
            batch_host=info.batch_host,
            has_lost_batch_host=bool(info.lost_batch_host),
            failed_prolog=info.failed_prolog,
        )

    def _is_restarted(self, info: JobInfo) -> bool:
        """A controller that has gone back after a crash starts a job again without counting it."""
        self._own_start = self._own_start or info.start
        is_requeued = info.restarts > int(os.environ.get("SLURM_RESTART_COUNT", "0"))
        return is_requeued or info.waiting or (not info.over and info.start != self._own_start)

    def _obstacle(self, info: JobInfo) -> Obstacle | None:
        return (
            obstacle_of(JobPlan.of(self._run.settings), info, self._cluster)
            if info.waiting
            else None
        )


class StepScheduler(SlurmScheduler):
    """For a run inside the user's own job, whose step is all that psboot looks at or cancels."""

    def describe(self, job: str) -> JobState:
        state, launch = super().describe(job), self._run.view.launch
        if self._inside or state.is_gone or not state.is_known:
            return state
        with self._asking():
            is_running = launch and self.job(job).has_step(launch.event.step)
        return replace(state, waiting=None) if is_running else FORGOTTEN

    def find(self) -> list[str]:
        return []

    def cancel(self, job: str) -> None:
        if launch := self._run.view.launch:
            self.job(job).cancel(launch.event.step)


def obstacle_of(plan: JobPlan, info: JobInfo, cluster: str) -> Obstacle | None:
    is_too_large = plan.may_shrink and pending.names_a_size_limit(info.reason)
    kind = GivenUp.TOO_LARGE if is_too_large else GivenUp.NEVER_STARTS
    if reason := pending.why_never(info, cluster):
        return Obstacle(reason, kind)
    if pending.may_be_too_large(plan, info, cluster):
        return Obstacle(f"the job is over a limit ({info.reason})", kind, is_certain=False)
    return None


def _cause(info: JobInfo) -> JobEnd | None:
    if info.preempted:
        return JobEnd.PREEMPTED
    if info.reason == "TimeLimit":
        return JobEnd.TIME_LIMIT
    # Later releases report this as signal 53.
    if info.over and info.reason.startswith(("JobLaunchFailure", "RaisedSignal:53(")):
        return JobEnd.FAILED_LAUNCH
    if info.state == "COMPLETING" and info.reason == "NodeDown":
        return JobEnd.NODE_FAILURE
    return _CAUSES.get(info.state)


def _waiting(job: Job, info: JobInfo) -> Queued:
    is_held = re.search("held|hold", info.reason, re.IGNORECASE)
    start = info.start if info.waiting and not is_held else None
    explanation = pending.explanation(info.reason, job.id)
    return Queued(
        job.id,
        job.cluster,
        info.reason,
        start,
        info.failed_prolog,
        explanation,
        pending.is_examined(info),
    )


def _seconds_left(warn_before: float | None, info: JobInfo) -> float | None:
    if info.limit is None:
        return None
    warning = warning_seconds(warn_before, info.limit)
    return info.limit - info.elapsed - (warning if warning < info.limit else info.limit / 4)
