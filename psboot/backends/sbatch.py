"""The backend for detached runs: sbatch queues a script that supervises srun on the first node."""

import os
import time
from collections.abc import Mapping, Sequence

from psboot.backends.agent_processes import AgentProcesses
from psboot.backends.backend import Target
from psboot.backends.new_job import negotiate
from psboot.backends.slurm_backend import SlurmBackend, SrunAgents
from psboot.base.errors import Refused, Unreachable
from psboot.runs.record import RunRecord
from psboot.runs.tail import last_lines
from psboot.slurm.commands import SlurmError, call
from psboot.slurm.job_plan import JobPlan
from psboot.slurm.job_request import JobRequest
from psboot.slurm.jobs import Job, JobFingerprint
from psboot.slurm.refusals import policy_advice
from psboot.slurm.request import Request, sbatch_request
from psboot.slurm.step import StepSpec, fit_to_own_job
from psboot.slurm.user_options import cluster_asked_for, job_name
from psboot.spec.arguments import Given
from psboot.spec.settings import Settings

_SBATCH_SECONDS = 120
# A controller that is slow to answer sbatch may still be working on the request.
_SEARCH_SECONDS = 10
# Slurm may still requeue a job after its batch script has recorded one of these states.
_REQUEUEABLE_STATES = ("failed", "preempted", "timed_out")
_REQUEUE_WINDOW_SECONDS = 30 * 86400


class SbatchBackend(SlurmBackend):
    """Submits a batch job, which outlives the launcher and can be requeued."""

    is_attached = False

    def target(self, settings: Settings, own: Given) -> Target | None:
        found = negotiate(settings, own) if settings.detach else None
        return found[2] if found else None

    def has_run(self, settings: Settings) -> bool:
        return settings.backend == self.name and settings.detach

    def request(self, target: Target, program: Sequence[str]) -> Request:
        return sbatch_request(JobPlan.of(target.settings), program)

    def start(
        self, settings: Settings, argv: Sequence[str], env: Mapping[str, str]
    ) -> AgentProcesses:
        """Start the agents as a child of the batch script, which stays to requeue the job."""
        job = Job(env["SLURM_JOB_ID"])
        srun = JobRequest.parse(argv)
        srun, variables = fit_to_own_job(StepSpec.of(JobPlan.of(settings)), srun, job, env)
        agents = SrunAgents(srun.words(), {**env, **variables}, owns_job=False)
        agents.job = job
        return agents

    def submit(self, settings: Settings, request: Request, env: Mapping[str, str]) -> Job:
        try:
            return Job.from_sbatch(call(request.argv, env, request.script, _SBATCH_SECONDS))
        except SlurmError as failure:
            if job := _find_submitted_job(settings, is_uncertain=failure.unanswered):
                return job
            advice = policy_advice(str(failure))
            raise Refused(
                f"sbatch did not take the job: {failure}" + f". {advice}" * bool(advice)
            ) from None

    def is_watched(self, run: RunRecord, *, is_locked: bool) -> bool:
        # The launcher of a detached run watches it only until sbatch returns.
        view = run.view
        is_recent = time.time() - view.submitted_at < _SBATCH_SECONDS
        return not view.job and (
            is_locked or (is_recent and super().is_watched(run, is_locked=False))
        )

    def may_return(self, run: RunRecord) -> bool:
        is_recent = time.time() - run.view.updated_at < _REQUEUE_WINDOW_SECONDS
        return run.view.job is not None and is_recent and run.view.state in _REQUEUEABLE_STATES

    def final_output(self, run: RunRecord) -> list[str]:
        return last_lines(run.folder.batch_log, 10)


def _find_submitted_job(settings: Settings, *, is_uncertain: bool) -> Job | None:
    """Look for a job that Slurm may have accepted even though sbatch failed."""
    fingerprint = JobFingerprint(settings.submission, job_name(settings), os.geteuid())
    deadline = time.monotonic() + _SEARCH_SECONDS * is_uncertain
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
