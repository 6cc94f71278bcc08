"""What the three Slurm backends share: finding, entering and stopping a run's job."""

import contextlib
import os
import re
import shutil
import signal
from collections.abc import Callable, Mapping, Sequence

from msgspec.structs import replace

from psboot.backends.backend import Backend, ExecOptions, Listing, NodeCommand
from psboot.backends.slurm_scheduler import SlurmScheduler, StepScheduler
from psboot.base.errors import Refused, Unreachable
from psboot.base.signals import CANCEL_SIGNAL
from psboot.lifecycle.scheduler import Scheduler
from psboot.runs.folder import RunFolder
from psboot.runs.record import KnownRun, RunRecord
from psboot.slurm import site
from psboot.slurm.commands import SlurmError, fields
from psboot.slurm.environment import client_environment
from psboot.slurm.job_plan import JobPlan
from psboot.slurm.jobs import Job, JobFingerprint
from psboot.slurm.user_options import cluster_asked_for, passed_on, value_of
from psboot.spec.settings import Settings


def _node_options(nodes: Sequence[str]) -> list[str]:
    return [f"--nodelist={','.join(nodes)}", f"--nodes={len(nodes)}", f"--ntasks={len(nodes)}"]


class SlurmBackend(Backend):
    """The base of the Slurm backends. By default, the run has a job of its own."""

    name = "slurm"

    def environment(self, environ: Mapping[str, str]) -> Mapping[str, str]:
        return client_environment(environ, new_job=True)

    def exec_environment(self, environ: Mapping[str, str]) -> Mapping[str, str]:
        # If this process is inside a job, that job's variables must not shape the new step.
        return client_environment(environ, new_job=True)

    def scheduler(
        self, run: KnownRun, listing: Listing | None = None, inside: str = ""
    ) -> Scheduler:
        kind = SlurmScheduler if run.settings.has_own_job else StepScheduler
        return kind(run, listing, inside)

    def smaller_request(self, settings: Settings, job: str) -> tuple[tuple[str, object], ...]:
        is_unread = job and not JobPlan.of(settings).knows_limits
        info = Job(job, cluster_asked_for(settings)).info_if_known() if is_unread else None
        return (("limiting_qos", info.qos if info else ""),)

    def waiting_for(self, settings: Settings, run: KnownRun, *, needs_success: bool) -> Settings:
        if not (run.view.job and run.settings.has_own_job):
            return super().waiting_for(settings, run, needs_success=needs_success)
        if cluster_asked_for(settings) != cluster_asked_for(run.settings):
            raise Refused(
                f"--after cannot wait for {run.folder.name}, which has another --clusters."
            )
        earlier = passed_on(settings, "--dependency", "-d")
        if earlier and "?" in earlier:
            raise Refused(
                "--after cannot be combined with a --dependency that has `?`, since Slurm cannot "
                'mix "and" with "or". Leave one of them out.'
            )
        # A requeued job keeps its id, so the dependency survives requeues.
        condition = f"{'afterok' if needs_success else 'afterany'}:{':'.join(run.view.job_ids)}"
        dependency = ",".join(filter(None, (earlier, condition)))
        options = (f"--dependency={dependency}", "--kill-on-invalid-dep=yes")
        return replace(settings, slurm_arg=(*settings.slurm_arg, *options))

    def find_running(self, submission: str, folder: RunFolder) -> list[Callable[[], object]]:
        if not (shutil.which("squeue") and site.configuration(os.environ)):
            return []
        jobs = list(Job.find_all(JobFingerprint(submission, folder.name, folder.owner)))
        return [job.cancel for job in reversed(jobs)]  # A successor goes first, or it would start.

    def release_nodes(self, job: str, _step: str) -> None:
        Job(job).cancel()

    def seconds_until_kill(self) -> float:
        with contextlib.suppress(SlurmError):
            return float(site.local_config().get("KillWait", 0))
        return 0

    def exec_on(
        self, run: RunRecord, nodes: Sequence[str], options: ExecOptions
    ) -> list[NodeCommand]:
        """Return srun commands that run a program as an extra step of the run's job.

        A step can always be started from a login node, and only by the job's owner.
        """
        job, launch = _job_of(run), run.view.launch
        try:
            record = fields(job.describe() or "") if job else {}
            info = job.info_from(record) if job else None
        except SlurmError as error:
            raise Unreachable(f"Slurm gave no answer ({error}). Try again later.") from None
        if not (job and launch and info and info.state == "RUNNING"):
            raise Refused(f"the job of {run.folder.name} is not running. See `psboot status`.")
        settings = JobPlan.of(run.settings.on_nodes(launch.event.nodes))
        nodes_by_group: dict[str | None, list[str]] = {}
        for node in nodes:
            is_ps = settings.ps_options and node in launch.event.nodes[settings.worker_nodes :]
            group = (
                value_of(settings.ps_options, "--het-group") or "1"
                if is_ps
                else record.get("HetJobOffset")
            )
            nodes_by_group.setdefault(group, []).append(node)
        asks_for_gpus = options.has_gpus and not settings.has_unlisted_gpus
        gpus = launch.gpu_counts.get(nodes[0], 0) if asks_for_gpus else 0
        gres = [f"--gres=gpu:{gpus}" if gpus else "--gres=none"]
        if gpus and re.search("shard|mps", record.get("TresPerNode", "")):
            gres = []  # The job holds no whole GPU, so let the step inherit its request.
        srun_options = [
            f"--jobid={record.get('HetJobId', job.id)}",
            *([f"--clusters={job.cluster}"] if job.cluster else []),
            *("--overlap", "--whole", "--quiet", "--job-name=psboot-visit"),
            f"--chdir={run.view.submitted.work_dir if run.view.submitted else '/'}",
            *gres,
            *(["--pty"] if options.has_terminal else []),
            *(["--quit-on-interrupt"] if options.has_input else ["--input=none"]),
        ]
        return [
            NodeCommand(
                group_nodes,
                [
                    "srun",
                    *srun_options,
                    *([f"--het-group={group}"] if group else []),
                    *_node_options(group_nodes),
                ],
            )
            for group, group_nodes in nodes_by_group.items()
        ]

    def ask_to_stop(self, run: RunRecord) -> bool:
        """Signal the launcher and the step. A plain scancel would limit the grace to KillWait."""
        launch, job = run.view.launch, _job_of(run)
        has_launcher = self.signal_launcher(run, signal.SIGTERM)
        if not (launch and not launch.over and job):
            return has_launcher
        try:
            job.signal(str(int(CANCEL_SIGNAL)), launch.event.step)
        except SlurmError as error:
            if error.unanswered and not has_launcher:
                raise
            return error.unanswered  # A refusal means the step has ended or is suspended.
        return True


def _job_of(run: KnownRun) -> Job | None:
    return SlurmScheduler(run).job(run.view.job.job_id) if run.view.job else None
