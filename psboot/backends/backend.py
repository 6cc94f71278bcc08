"""The interface of a backend, which starts a run's agents and later finds or stops the run."""

import abc
import signal
import time
from collections.abc import Callable, Mapping, Sequence

from msgspec import Struct

from psboot.backends.agent_processes import AgentProcesses
from psboot.base import procfs
from psboot.base.errors import Refused
from psboot.lifecycle.scheduler import Notice, Scheduler
from psboot.plan.request import Request
from psboot.protocol.events import Queued
from psboot.protocol.node_facts import NodeFacts
from psboot.runs.folder import RunFolder
from psboot.runs.record import KnownRun, RunRecord
from psboot.slurm.accounting import Accounting
from psboot.slurm.queue_listing import QueueListing
from psboot.slurm.site import Site
from psboot.spec.arguments import Given
from psboot.spec.settings import Settings

_CLOCK_SKEW_SECONDS = 60


class Target(Struct, frozen=True):
    """Where a run will go, and what the backend will request for it."""

    # The user's settings, plus the values that the backend chose.
    settings: Settings
    # The GPUs that each node is expected to have.
    gpus: Sequence[Sequence[str]]
    notes: list[str]
    site: Site = Site()
    # The partitions in which a new job is expected to run.
    partitions: Sequence[str] = ()
    # What is known about the nodes in advance, and the srun options that fit the step to them.
    facts: NodeFacts | None = None
    step_options: Sequence[str] = ()
    accounting: Accounting = Accounting()
    # The nodes may turn out to have more GPUs than `gpus` shows.
    may_have_more_gpus: bool = False
    # Nobody has said how many GPUs to ask for, so `gpus` is only a guess.
    is_gpu_count_unknown: bool = False
    # If the job turns out to be over a limit, a smaller request can be tried.
    may_shrink: bool = False


class Listing:
    """Lets a backend answer for many runs at once. `uid` is their owner, if they have only one."""

    def __init__(self, uid: int | None) -> None:
        self._made_at = time.time()
        self.queue = QueueListing(uid)

    def may_predate(self, event_time: float) -> bool:
        """Tell whether an event, timed by another host's clock, may have come after the answers."""
        return event_time > self._made_at - _CLOCK_SKEW_SECONDS


class ExecOptions(Struct, frozen=True):
    """What a program needs when it is run on the nodes of a live run."""

    has_input: bool = False
    has_terminal: bool = False
    has_gpus: bool = False


class NodeCommand(Struct, frozen=True):
    """The words to put in front of a program, for it to run on `nodes`."""

    nodes: Sequence[str]
    prefix: Sequence[str] = ()


class Backend(abc.ABC):
    """One way to start agents."""

    # The value of --backend that allows it.
    name: str

    @abc.abstractmethod
    def negotiate(self, settings: Settings, own: Given, /) -> Target | None:
        """Decide what to request, or return None if this backend does not apply. Raises Refused."""

    @abc.abstractmethod
    def has_run(self, settings: Settings) -> bool:
        """Tell whether the run with these stored settings was started by this backend."""

    @abc.abstractmethod
    def request(self, target: Target, program: Sequence[str]) -> Request:
        """Return the request that runs `program` once on each node."""

    def environment(self, environ: Mapping[str, str]) -> Mapping[str, str]:
        """Return the environment in which to run the request's command."""
        return environ

    @abc.abstractmethod
    def start(
        self, settings: Settings, argv: Sequence[str], env: Mapping[str, str]
    ) -> AgentProcesses:
        """Start the agents as children of this process."""

    def submit(self, target: Target, request: Request, env: Mapping[str, str]) -> Queued:
        """Submit a detached run and return its job. Raises Refused or Unreachable."""
        raise NotImplementedError

    def check_new_job(self, _target: Target, _job: Queued) -> str | None:
        """Return a warning about a detached run's new job, or cancel the job and raise Refused."""
        return None

    def smaller_request(self, _settings: Settings, _job: str) -> tuple[tuple[str, object], ...]:
        """Return the `backend_fields` with which to ask again, after a request was too large."""
        return ()

    def waiting_for(self, settings: Settings, run: KnownRun, *, needs_success: bool) -> Settings:  # noqa: ARG002
        """Return settings whose job waits for the jobs of a run on this backend. Raises Refused."""
        raise Refused(
            f"--after needs a run with a Slurm job of its own, and {run.folder.name} has none. "
            f"Use `psboot wait {run.folder.name} && psboot ...`."
        )

    @abc.abstractmethod
    def scheduler(
        self, run: KnownRun, listing: Listing | None = None, inside: str = ""
    ) -> Scheduler:
        """Return the run's jobs, for a process that is outside them or `inside` one."""

    def own_job(self) -> str:
        """Return the job whose batch script this process is. Raises Refused."""
        raise Refused("it is not in a Slurm job")

    def is_watched(self, run: RunRecord, *, is_locked: bool) -> bool:
        """Tell whether a launcher will record the run's end, so that nobody need be asked."""
        launcher = run.view.submitted.launcher.state_here() if run.view.submitted else None
        is_awake = launcher is not None and launcher not in "Tt"
        return is_awake or (is_locked and not run.view.job and not (launcher and run.view.launch))

    @abc.abstractmethod
    def exec_on(
        self, run: RunRecord, nodes: Sequence[str], options: ExecOptions
    ) -> list[NodeCommand]:
        """Return how to run a program once on each of these nodes of a live run. Raises Refused."""

    def exec_environment(self, environ: Mapping[str, str]) -> Mapping[str, str]:
        """Return the environment for the commands of `exec_on`."""
        return environ

    def final_output(self, _run: KnownRun) -> list[Notice]:
        """Return the last lines of output that may explain a run with no Ended event."""
        return []

    @abc.abstractmethod
    def find_running(self, submission: str, folder: RunFolder) -> list[Callable[[], object]]:
        """Return a way to stop each thing that runs of a damaged run. Raises SchedulerError."""

    def release_nodes(self, _job: str, _step: str) -> None:  # noqa: B027 - there may be none
        """Give up the nodes of a launch, from one of those nodes. Raises SchedulerError."""

    def seconds_until_kill(self) -> float:
        """Return how long a job lives on after the scheduler's stop signal, or 0 if unknown."""
        return 0

    def check_can_stop(self, _run: RunRecord) -> None:  # noqa: B027 - the default allows any host
        """Raise Refused if the run cannot be stopped from this host."""

    @abc.abstractmethod
    def ask_to_stop(self, run: RunRecord) -> bool:
        """Ask the run to stop cleanly. Return False if nothing was reached. Raises SchedulerError."""

    def kill_tasks(self, _run: RunRecord) -> None:  # noqa: B027 - an attached run has its launcher
        """Cut short the grace of a detached run that is stopping. Raises SchedulerError."""

    def signal_launcher(self, run: RunRecord, *numbers: int) -> bool:
        """Signal the run's attached launcher if it is on this host, and tell whether it is.

        SIGCONT follows the signals, in case the launcher is suspended.
        """
        launcher = run.view.submitted.launcher if run.view.submitted else None
        if launcher is None or run.settings.detach or not launcher.runs_here():
            return False
        for number in (*numbers, signal.SIGCONT):
            procfs.send(launcher.id, number)
        return True
