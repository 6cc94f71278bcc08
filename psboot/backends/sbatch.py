"""The backend for detached runs: sbatch queues a script that supervises srun on the first node."""

import contextlib
import os
import time
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from psboot.backends.agent_processes import AgentProcesses
from psboot.backends.backend import Target
from psboot.backends.continuation_check import warning_for
from psboot.backends.new_job import negotiate_job
from psboot.backends.slurm_backend import SlurmBackend
from psboot.backends.slurm_scheduler import SlurmScheduler, obstacle_of
from psboot.backends.srun_agents import SrunAgents, notice_of
from psboot.base.errors import Refused, TooLargeError, Unreachable
from psboot.lifecycle.scheduler import Notice
from psboot.plan.request import Request
from psboot.protocol.events import GivenUp, Queued
from psboot.runs.record import KnownRun, RunRecord
from psboot.runs.tail import last_lines
from psboot.slurm.commands import SlurmError, call
from psboot.slurm.environment import client_environment
from psboot.slurm.job_plan import JobPlan
from psboot.slurm.job_request import JobRequest
from psboot.slurm.jobs import Job, JobFingerprint
from psboot.slurm.pending import is_examined, names_a_size_limit
from psboot.slurm.refusals import policy_advice
from psboot.slurm.request import sbatch_request
from psboot.slurm.step import StepSpec, fit_to_own_job
from psboot.slurm.user_options import cluster_asked_for, job_name
from psboot.spec.arguments import Given
from psboot.spec.settings import Settings

_SBATCH_SECONDS = 120
# A controller that is slow to answer sbatch may still be working on the request.
_SEARCH_SECONDS = 10
# The scheduler first looks at a new job within about this time.
_FIRST_LOOK_SECONDS = 3
_POLL_SECONDS = 0.5


class SbatchBackend(SlurmBackend):
    """Submits a batch job, which outlives the launcher and can be requeued."""

    def negotiate(self, settings: Settings, own: Given) -> Target | None:
        found = negotiate_job(settings, own) if settings.detach else None
        return found[2] if found else None

    def has_run(self, settings: Settings) -> bool:
        return settings.backend == self.name and settings.detach

    def request(self, target: Target, program: Sequence[str]) -> Request:
        return sbatch_request(JobPlan.of(target.settings), program)

    def start(
        self, settings: Settings, argv: Sequence[str], env: Mapping[str, str]
    ) -> AgentProcesses:
        """Start the agents as a child of the batch script, which stays to requeue the job."""
        job, env = Job(self.own_job()), client_environment(env, new_job=False)
        srun = JobRequest.parse(argv)
        srun, variables = fit_to_own_job(StepSpec.of(JobPlan.of(settings)), srun, job, env)
        agents = SrunAgents(srun.words(), {**env, **variables}, owns_job=False)
        agents.job_id = job.id
        return agents

    def own_job(self) -> str:
        return os.environ.get("SLURM_JOB_ID") or super().own_job()

    def submit(self, target: Target, request: Request, env: Mapping[str, str]) -> Queued:
        try:
            job = Job.from_sbatch(call(request.argv, env, request.script, _SBATCH_SECONDS))
        except SlurmError as failure:
            if found := _find_submitted_job(target.settings, is_uncertain=failure.unanswered):
                return Queued(found.id, found.cluster)
            parts = (f"sbatch did not take the job: {failure}", policy_advice(str(failure)))
            is_too_large = target.may_shrink and names_a_size_limit(str(failure))
            raise (TooLargeError if is_too_large else Refused)(
                ". ".join(filter(None, parts))
            ) from None
        return Queued(job.id, job.cluster)

    def check_new_job(self, target: Target, queued: Queued) -> str | None:
        """Wait for the scheduler's first look, which shows the limits that psboot cannot read."""
        plan, job = JobPlan.of(target.settings), Job(queued.job_id, queued.cluster)
        deadline = time.monotonic() + _FIRST_LOOK_SECONDS
        while plan.has_limits and (info := job.info_if_known()) and info.waiting:
            if obstacle := obstacle_of(plan, info, job.cluster):
                with contextlib.suppress(SlurmError):
                    job.cancel()
                    if obstacle.kind is GivenUp.TOO_LARGE:
                        raise TooLargeError(obstacle.reason, job.id)
                    raise Refused(obstacle.reason)
            if is_examined(info) or time.monotonic() > deadline:
                break
            time.sleep(_POLL_SECONDS)
        return warning_for(plan, target.site, job)

    def is_watched(self, run: RunRecord, *, is_locked: bool) -> bool:
        # The launcher of a detached run watches it only until sbatch returns.
        view = run.view
        is_recent = time.time() - view.submitted_at < _SBATCH_SECONDS
        return not view.job and (
            is_locked or (is_recent and super().is_watched(run, is_locked=False))
        )

    def kill_tasks(self, run: RunRecord) -> None:
        if run.view.job:
            SlurmScheduler(run).job(run.view.job.job_id).signal_batch_script("INT")

    def final_output(self, run: KnownRun) -> list[Notice]:
        lines = last_lines(run.folder.batch_log, 10)
        return [replace(notice_of(line), problem=line) for line in lines]


def _find_submitted_job(settings: Settings, *, is_uncertain: bool) -> Job | None:
    """Look for a job that Slurm may have accepted even though sbatch failed."""
    fingerprint = JobFingerprint(settings.submission, job_name(settings), os.geteuid())
    deadline = time.monotonic() + (_SEARCH_SECONDS if is_uncertain else 0)
    while True:
        is_last = time.monotonic() >= deadline
        try:
            job = next(Job.find_all(fingerprint, cluster_asked_for(settings)), None)
            if job or is_last:
                return job
        except SlurmError:
            if not is_uncertain:
                return None
            if time.monotonic() >= deadline:
                raise Unreachable(
                    "Slurm stopped answering, and may have taken the job all the same. Once it is "
                    "back, `psboot status` and `psboot cancel` will find it."
                ) from None
        time.sleep(1)
