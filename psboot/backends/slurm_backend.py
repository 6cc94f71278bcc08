"""What the three Slurm backends share: the srun process, and finding and stopping a run's job."""

import contextlib
import re
import signal
import time
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from psboot.backends.agent_processes import AgentProcesses, start_process
from psboot.backends.backend import Backend, ExecOptions, Liveness, NodeCommand
from psboot.backends.exit_signal import ExitSignal
from psboot.base.errors import Refused, Unreachable
from psboot.base.signals import CANCEL_SIGNAL
from psboot.lifecycle.chain import next_step
from psboot.lifecycle.conclusion import infer_ending
from psboot.protocol import events
from psboot.runs.folder import RunFolder
from psboot.runs.record import RunRecord
from psboot.runs.view import RunView
from psboot.slurm import site
from psboot.slurm.commands import SlurmError, fields
from psboot.slurm.environment import client_environment
from psboot.slurm.job_plan import JobPlan
from psboot.slurm.jobs import Job, JobFingerprint, JobInfo
from psboot.slurm.pending import why_never
from psboot.slurm.queue_listing import QueueListing
from psboot.slurm.user_options import job_name, value_of
from psboot.spec.settings import Settings


def fingerprint_of(settings: Settings, view: RunView, folder: RunFolder) -> JobFingerprint:
    """Return the details that identify the run's job, since Slurm can reuse a job id."""
    return JobFingerprint(
        settings.submission,
        job_name(settings),
        folder.owner,
        not_before=view.submitted_at if settings.has_own_job else 0,
        not_after=view.queued_at if view.job else time.time(),
        is_enclosing=not settings.has_own_job,
    )


def job_of(run: RunRecord, listing: QueueListing | None = None) -> Job | None:
    if run.view.job is None:
        return None
    fingerprint = fingerprint_of(run.settings, run.view, run.folder)
    return Job(run.view.job.job_id, run.view.job.cluster, fingerprint, listing)


def _successor_of(run: RunRecord, listing: QueueListing | None = None) -> Job | None:
    job = job_of(run, listing)
    return replace(job, id=run.view.successor) if job and run.view.successor else None


def queued(job: Job, info: JobInfo) -> events.Queued:
    """Return the event that says what a job waits for."""
    is_held = re.search("held|hold", info.reason, re.IGNORECASE)
    start = info.start if info.waiting and not is_held else None
    return events.Queued(job.id, job.cluster, info.reason, start, info.failed_prolog)


def _node_options(nodes: Sequence[str]) -> list[str]:
    return [f"--nodelist={','.join(nodes)}", f"--nodes={len(nodes)}", f"--ntasks={len(nodes)}"]


class SrunAgents(AgentProcesses):
    """Agents started by one srun. Without `owns_job`, only the step is ever cancelled."""

    def __init__(self, argv: Sequence[str], env: Mapping[str, str], *, owns_job: bool) -> None:
        # If this process is killed, srun gets SIGALRM, which makes a waiting srun leave the queue.
        # A running srun ignores it, and the coordinator stops the run cleanly when its stdin
        # closes. A second SIGALRM could kill a waiting srun before it has withdrawn its job.
        self._exit_signal = ExitSignal(signal.SIGALRM)

        def before_exec() -> None:
            self._exit_signal.arm()
            # Slurm 26.05's srun would kill the tasks as soon as its output has no reader.
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGPIPE})

        srun = start_process(argv, env, before_exec, [self._exit_signal.reader.fileno()])
        super().__init__([srun])
        self._owns_job = owns_job

    def ask_to_leave(self) -> None:
        if self.job and self.step:
            # The timeout is short because scancel, after signalling the other nodes, waits a long
            # time for one that is unreachable.
            with contextlib.suppress(SlurmError):
                self.job.signal(str(int(CANCEL_SIGNAL)), self.step, timeout=2)

    def end(self) -> None:
        self.processes[0].terminate()  # srun then has Slurm kill them.

    def abandon(self) -> None:
        super().abandon()  # srun would wait for ever for an unreachable node.
        if self.job and (self._owns_job or self.step):
            with contextlib.suppress(SlurmError):
                self.job.cancel("" if self._owns_job else self.step)


class SlurmBackend(Backend):
    """The base of the Slurm backends. By default, the run has a job of its own."""

    name = "slurm"

    def environment(self, environ: Mapping[str, str]) -> Mapping[str, str]:
        return client_environment(environ, new_job=True)

    def look(self, run: RunRecord, listing: QueueListing | None) -> Liveness:
        view = run.view
        try:
            config = listing.config() if listing else site.local_config()
            # Clusters can share home folders, so the run may belong to another cluster, whose jobs
            # this one does not know.
            run_cluster = view.submitted.site if view.submitted else ""
            if (
                run_cluster
                and not (view.job and view.job.cluster)
                and config.get("ClusterName") != run_cluster
            ):
                raise Unreachable(
                    f"its job is on the cluster {run_cluster}, which Slurm here does not answer for"
                )
            liveness = self._ask_slurm(run, listing)
        except SlurmError as error:
            raise Unreachable(f"Slurm gave no answer ({error})") from None
        may_be_hidden = (
            re.search("jobs|all", config.get("PrivateData", "")) and not run.folder.is_mine
        )
        if may_be_hidden and view.live and not (liveness.is_alive or liveness.job):
            raise Unreachable("Slurm hides other users' jobs, so this one's state is unknown")
        return liveness

    def _ask_slurm(self, run: RunRecord, listing: QueueListing | None) -> Liveness:
        view, launch = run.view, run.view.launch
        if view.job is None and (
            found := Job.find(fingerprint_of(run.settings, view, run.folder), listing)
        ):
            view.apply(events.Record.now(events.Queued(found.id)))
        job = job_of(run, listing)
        info = job.info() if job else None
        if job and info and view.state == "pending":
            info = job.with_failed_prolog(info, view.submitted_at)
        if job is None or info is None or info.over:
            if view.live and view.successor:
                return self._ask_about_successor(run, info, listing)
            return Liveness(is_alive=False, job=info)
        is_same_job = launch and launch.event.job_id == job.id
        if launch and is_same_job and (info.waiting or info.restarts > launch.event.restarts):
            view.apply(events.Record.now(events.Requeued("Slurm requeued it", counted=False)))
        if view.state == "pending":
            view.job = queued(job, info)
        obstacle = None if listing else why_never(info, job.cluster)
        if obstacle and obstacle not in view.notes:
            view.notes.append(obstacle)
        return Liveness(is_alive=True, job=info, obstacle=obstacle)

    def _ask_about_successor(
        self, run: RunRecord, last: JobInfo | None, listing: QueueListing | None
    ) -> Liveness:
        """Check the successor of a job that ended without recording a handover.

        The run is still alive if that successor is queued and will continue it.
        """
        step = next_step(run.settings, run.view, infer_ending(run.view, last), "")
        successor = _successor_of(run, listing)
        info = successor.info() if successor and isinstance(step, events.Requeued) else None
        if info is None or info.over or not isinstance(step, events.Requeued):
            return Liveness(is_alive=False, job=last)
        # Only the view is updated, because the successor will log and count the requeue itself.
        run.view.apply(
            events.Record.now(events.Requeued(step.reason, counted=False, job_id=step.job_id))
        )
        return self._ask_slurm(run, listing)

    def exec_on(
        self, run: RunRecord, nodes: Sequence[str], options: ExecOptions
    ) -> list[NodeCommand]:
        """Return srun commands that run a program as an extra step of the run's job.

        A step can always be started from a login node, and only by the job's owner.
        """
        job, launch = job_of(run), run.view.launch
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
        gpus = launch.gpu_counts.get(nodes[0], 0) * (
            options.has_gpus and not settings.has_unlisted_gpus
        )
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
        launch, job = run.view.launch, job_of(run)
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

    def force_stop(self, run: RunRecord) -> bool:
        if successor := _successor_of(run):  # Cancel it first, or it starts when the job ends.
            successor.cancel()
        if job := job_of(run):
            job.cancel()
        return job is not None
