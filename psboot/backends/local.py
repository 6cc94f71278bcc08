"""The local backend: each node is a process on this machine."""

import functools
import os
import signal
from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

from msgspec.structs import replace

from psboot.backends.agent_processes import AgentProcesses, start_process
from psboot.backends.backend import Backend, ExecOptions, Listing, NodeCommand, Target
from psboot.base import procfs
from psboot.base.errors import Refused, SchedulerError
from psboot.base.signals import CANCEL_SIGNAL
from psboot.base.text import counted
from psboot.hardware.visibility import machine_gpus, machine_variable
from psboot.lifecycle.scheduler import FORGOTTEN, JobPhase, JobState, Scheduler
from psboot.plan.layout import local_node_name
from psboot.plan.request import Request
from psboot.protocol.events import Process
from psboot.protocol.node_facts import LOCAL_RANK_VARIABLE
from psboot.protocol.node_facts import VARIABLE as FACTS_VARIABLE
from psboot.runs.folder import RunFolder
from psboot.runs.record import KnownRun, RunRecord
from psboot.spec.arguments import Given
from psboot.spec.options import options_of
from psboot.spec.run_options import Resources
from psboot.spec.settings import Settings
from psboot.spec.value_types import ALL_NODES

_MAX_NODES = 256


class _LocalAgents(AgentProcesses):
    def node_of(self, process: int) -> str:
        return local_node_name(process)

    def ask_to_leave(self) -> None:
        for process in self.processes:
            process.send_signal(CANCEL_SIGNAL)

    def end(self) -> None:
        self.abandon()


class _NoScheduler:
    """Shows a local run as one job without an id, which runs for as long as its coordinator."""

    def __init__(self, run: KnownRun) -> None:
        self._run = run

    def describe(self, _job: str) -> JobState:
        return JobState(JobPhase.RUNNING) if self.find() else FORGOTTEN

    def find(self) -> list[str]:
        launch = self._run.view.launch
        return [""] if launch and launch.event.coordinator.runs_here() else []

    def cancel(self, *_: object) -> NoReturn:
        raise SchedulerError("the local backend has no jobs")

    submit = requeue = change = cancel


class LocalBackend(Backend):
    """Divides this machine's GPUs among the nodes. `--backend=auto` tries it last."""

    name = "local"

    def negotiate(self, settings: Settings, own: Given) -> Target:
        names = [name for name in options_of(Resources) if name != "num_nodes"]
        slurm_flags = [
            f"--{n}" for n in names if n in own.assignments and own[n] not in ("none", None)
        ]
        if settings.ssh_host:
            raise Refused(
                f"a run over --ssh is a Slurm job, and {settings.login} has no Slurm in a login "
                "shell, or --backend=local was given. To run on the laptop, add --ssh=."
            )
        if settings.unattended and settings.detach and not own.on_command_line("detach"):
            raise Refused("--unattended submits to Slurm. To run on this machine, add --nodetach.")
        slurm_flags += ["--detach"] if settings.detach else []
        if slurm_flags and not self.has_run(settings):
            raise no_cluster(slurm_flags[0])
        if settings.detach:
            raise Refused("--detach needs Slurm. With --backend=local, use nohup or tmux instead.")
        settings = replace(
            settings, num_nodes=settings.max_nodes or settings.num_nodes, max_nodes=None
        )
        count = settings.worker_nodes
        if settings.num_nodes == ALL_NODES:
            raise Refused("--num_nodes all is for use inside salloc or sbatch. Give a number.")
        if settings.all_nodes > _MAX_NODES:
            raise Refused(f"--num_nodes is at most {_MAX_NODES} on one machine. Lower it.")
        gpus = machine_gpus(os.environ) if settings.gres != "none" else ()
        bounds = [-(-len(gpus) * rank // count) for rank in range(count + 1)]
        shares = tuple(gpus[bounds[rank] : bounds[rank + 1]] for rank in range(count))
        shares += ((),) * settings.ps_nodes
        why = "as asked" if self.has_run(settings) else "no Slurm cluster is configured here"
        notes = [
            f"using the local backend ({why}): {counted(len(shares), 'node')} on this machine, "
            f"with {counted(len(gpus), 'GPU')} in all"
        ]
        if slurm_flags:
            notes.append(f"the local backend ignores {', '.join(slurm_flags)}")
        return Target(replace(settings, backend=self.name, local_gpus=shares), shares, notes)

    def has_run(self, settings: Settings) -> bool:
        return settings.backend == self.name

    def request(self, target: Target, program: Sequence[str]) -> Request:
        where = f"start {counted(target.settings.all_nodes, 'agent')} on this machine"
        return Request(tuple(program), effect=where)

    def start(
        self, settings: Settings, argv: Sequence[str], env: Mapping[str, str]
    ) -> AgentProcesses:
        node_variables = (
            {
                LOCAL_RANK_VARIABLE: f"{rank}/{settings.all_nodes}",
                machine_variable(env): ",".join(gpus),
                FACTS_VARIABLE: "{}",
            }
            for rank, gpus in enumerate(settings.local_gpus)
        )
        return _LocalAgents(
            [start_process(argv, {**env, **variables}) for variables in node_variables]
        )

    def scheduler(
        self, run: KnownRun, _listing: Listing | None = None, _inside: str = ""
    ) -> Scheduler:
        return _NoScheduler(run)

    def find_running(self, submission: str, _folder: RunFolder) -> list[Callable[[], object]]:
        agents = _local_agents(submission)
        return [functools.partial(procfs.send, agent, CANCEL_SIGNAL) for agent in agents]

    def exec_on(
        self, run: RunRecord, nodes: Sequence[str], _options: ExecOptions
    ) -> list[NodeCommand]:
        _require_this_host(run, "Do this there.")
        return [NodeCommand([node]) for node in nodes]

    def check_can_stop(self, run: RunRecord) -> None:
        _require_this_host(run, "Cancel it there.")

    def ask_to_stop(self, run: RunRecord) -> bool:
        has_launcher = self.signal_launcher(run, signal.SIGTERM)
        agents = _local_agents(run.settings.submission)
        for agent in agents:
            procfs.send(agent, CANCEL_SIGNAL)
        return has_launcher or bool(agents)


def _require_this_host(run: RunRecord, advice: str) -> None:
    host = run.view.submitted.launcher.host if run.view.submitted else None
    if host not in (None, Process.current().host):
        raise Refused(f"{run.folder.name} runs on {host}. {advice}")


def _local_agents(submission: str) -> list[procfs.ProcessId]:
    """Return the submission's agents on this machine."""

    def is_agent(pid: int) -> bool:
        words = procfs.arguments(pid)
        return words[1:5] == ["-m", "psboot", "--role", "node"] and submission in words

    return [found.id for found in procfs.everyone() if is_agent(found.pid)]


def no_cluster(asked: str) -> Refused:
    """Return the error for a flag that needs Slurm on a machine that has none."""
    return Refused(
        f"{asked} needs Slurm, and no cluster is configured here. "
        "Run this on a login node, or use --backend=local."
    )
