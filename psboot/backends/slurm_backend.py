"""What the three backends that use Slurm share: srun's process, and answering for a job."""

import contextlib
import ctypes
import re
import signal
import time
from collections.abc import Callable, Mapping, Sequence

from msgspec.structs import replace

from psboot.backends.agent_processes import AgentProcesses, start_process
from psboot.backends.backend import Backend, ExecOptions, Liveness, NodeCommand
from psboot.base.errors import Refused, Unreachable
from psboot.base.signals import CANCEL_SIGNAL
from psboot.protocol import events
from psboot.runs.chain import next_step
from psboot.runs.conclusion import infer_ending
from psboot.runs.folder import RunFolder
from psboot.runs.record import RunRecord
from psboot.runs.view import RunView
from psboot.slurm import site
from psboot.slurm.commands import SlurmError, fields
from psboot.slurm.environment import client_environment
from psboot.slurm.jobs import Job, JobFingerprint, JobInfo
from psboot.slurm.pending import why_never
from psboot.slurm.queue_listing import QueueListing
from psboot.slurm.user_options import value_of
from psboot.spec.settings import Settings

_PR_SET_PDEATHSIG = 1


def fingerprint_of(settings: Settings, view: RunView, folder: RunFolder) -> JobFingerprint:
    """Return what the run's job must match."""
    return JobFingerprint(
        settings.submission,
        settings.run_name,
        folder.owner,
        not_before=0 if settings.in_allocation else view.submitted_at,
        not_after=view.queued_at if view.job else time.time(),
        is_enclosing=settings.in_allocation,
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


def _on(nodes: Sequence[str]) -> list[str]:
    return [f"--nodelist={','.join(nodes)}", f"--nodes={len(nodes)}", f"--ntasks={len(nodes)}"]


def on_parents_death(number: int) -> Callable[[], object]:
    """Return what a new process calls to be sent a signal when its parent ends."""
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_PR_SET_PDEATHSIG, int(number))


class SrunAgents(AgentProcesses):
    """One srun. `owns_job` says whether its job may be cancelled, or only its step."""

    def __init__(self, argv: Sequence[str], env: Mapping[str, str], *, owns_job: bool) -> None:
        # If we are killed, ALRM makes a waiting srun leave the queue. A running one ignores it, and
        # the coordinator, whose stdin has closed, stops the run in good order. INT would not do:
        # the signal can come once for each of our threads, and a second INT kills the tasks.
        super().__init__([start_process(argv, env, on_parents_death(signal.SIGALRM))])
        self._owns_job = owns_job

    def ask_to_leave(self) -> None:
        if self.job and self.step:
            # scancel would wait long for a node that is cut off, having reached the others.
            with contextlib.suppress(SlurmError):
                self.job.signal(str(int(CANCEL_SIGNAL)), self.step, timeout=2)

    def end(self) -> None:
        self.processes[0].terminate()  # srun then has Slurm kill them.

    def abandon(self) -> None:
        super().abandon()  # srun would wait for ever on a node that is cut off.
        if self.job and (self._owns_job or self.step):
            with contextlib.suppress(SlurmError):
                self.job.cancel("" if self._owns_job else self.step)


class SlurmBackend(Backend):
    """A run in a job of its own, unless a subclass says otherwise."""

    name = "slurm"

    def environment(self, environ: Mapping[str, str]) -> Mapping[str, str]:
        return client_environment(environ, new_job=True)

    def look(self, run: RunRecord, listing: QueueListing | None) -> Liveness:
        view = run.view
        try:
            config = listing.config() if listing else site.local_config()
            # Clusters share home folders, and this one knows nothing of another's jobs.
            home = view.submitted.site if view.submitted else ""
            if home and not (view.job and view.job.cluster) and config.get("ClusterName") != home:
                raise Unreachable(
                    f"its job is on the cluster {home}, which Slurm here does not answer for"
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
        """Look for a chain whose job has ended without handing over. Its successor will take it."""
        step = next_step(run.settings, run.view, infer_ending(run.view, last), "")
        successor = _successor_of(run, listing)
        info = successor.info() if successor and isinstance(step, events.Requeued) else None
        if info is None or info.over or not isinstance(step, events.Requeued):
            return Liveness(is_alive=False, job=last)
        # The successor will log and count this itself.
        run.view.apply(
            events.Record.now(events.Requeued(step.reason, counted=False, job_id=step.job_id))
        )
        return self._ask_slurm(run, listing)

    def exec_on(
        self, run: RunRecord, nodes: Sequence[str], needs: ExecOptions
    ) -> list[NodeCommand]:
        """Go through a step of the job: a login node can always do that, and only as its owner."""
        job, launch, settings = job_of(run), run.view.launch, run.settings
        try:
            info = job.info() if job else None
            record = fields(job.describe() or "") if job and info else {}
        except SlurmError as error:
            raise Unreachable(f"Slurm gave no answer ({error}). Try again later.") from None
        if not (job and launch and info and info.state == "RUNNING"):
            raise Refused(f"the job of {run.folder.name} is not running. See `psboot status`.")
        settings = settings.on_nodes(launch.event.nodes)
        parts: dict[str | None, list[str]] = {}
        for node in nodes:
            is_ps = settings.ps_options and node in launch.event.nodes[settings.worker_nodes :]
            group = (
                value_of(settings.ps_options, "--het-group") or "1"
                if is_ps
                else record.get("HetJobOffset")
            )
            parts.setdefault(group, []).append(node)
        gpus = launch.gpu_counts.get(nodes[0], 0) * (
            needs.has_gpus and not settings.has_unlisted_gpus
        )
        gres = [f"--gres=gpu:{gpus}" if gpus else "--gres=none"]
        if gpus and re.search("shard|mps", record.get("TresPerNode", "")):
            gres = []  # The job holds no whole GPU, and a step takes after the job's request.
        options = [
            f"--jobid={record.get('HetJobId', job.id)}",
            *([f"--clusters={job.cluster}"] if job.cluster else []),
            *("--overlap", "--whole", "--quiet", "--job-name=psboot-visit"),
            f"--chdir={run.view.submitted.work_dir if run.view.submitted else '/'}",
            *gres,
            *(["--pty"] if needs.has_terminal else []),
            *(["--quit-on-interrupt"] if needs.has_input else ["--input=none"]),
        ]
        return [
            NodeCommand(
                own, ["srun", *options, *([f"--het-group={group}"] if group else []), *_on(own)]
            )
            for group, own in parts.items()
        ]

    def ask_to_stop(self, run: RunRecord) -> bool:
        """Prefer our own signal: a plain scancel would cut the grace down to the site's KillWait."""
        launch, job = run.view.launch, job_of(run)
        has_launcher = self.signal_launcher(run, signal.SIGTERM)
        if not (launch and not launch.over and job):
            return has_launcher
        try:
            job.signal(str(int(CANCEL_SIGNAL)), launch.event.step)
        except SlurmError as error:
            if error.unanswered and not has_launcher:
                raise
            return error.unanswered  # Else the step has just ended, or is suspended.
        return True

    def force_stop(self, run: RunRecord) -> bool:
        if successor := _successor_of(run):  # It goes first, or it would start.
            successor.cancel()
        if job := job_of(run):
            job.cancel()
        return job is not None
