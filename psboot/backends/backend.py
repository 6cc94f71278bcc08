"""The interface of a backend, which starts a run's agents and later finds or stops the run."""

import abc
import signal
from collections.abc import Mapping, Sequence

from msgspec import Struct

from psboot.backends.agent_processes import AgentProcesses
from psboot.base import procfs
from psboot.protocol.node_facts import NodeFacts
from psboot.runs.record import RunRecord
from psboot.slurm.accounting import Accounting
from psboot.slurm.jobs import Job, JobInfo
from psboot.slurm.queue_listing import QueueListing
from psboot.slurm.request import Request
from psboot.slurm.site import Site
from psboot.spec.arguments import Given
from psboot.spec.settings import Settings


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


class Liveness(Struct, frozen=True):
    """Whether a run is still queued or running, and what Slurm says about its job."""

    is_alive: bool
    job: JobInfo | None = None
    # Why its pending job can never start, if that is so.
    obstacle: str | None = None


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
    # True if the launcher supervises the run itself. If False, it calls `submit` instead.
    is_attached = True

    @abc.abstractmethod
    def target(self, settings: Settings, own: Given, /) -> Target | None:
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

    def submit(self, settings: Settings, request: Request, env: Mapping[str, str]) -> Job:
        """Submit a detached run and return its job. Raises Refused or Unreachable."""
        raise NotImplementedError

    def is_watched(self, run: RunRecord, *, is_locked: bool) -> bool:
        """Tell whether a launcher will record the run's end, so that `look` is not needed."""
        launcher = run.view.submitted.launcher.state_here() if run.view.submitted else None
        is_awake = launcher is not None and launcher not in "Tt"
        return is_awake or (is_locked and not run.view.job and not (launcher and run.view.launch))

    def may_return(self, _run: RunRecord) -> bool:
        """Tell whether a run that has ended could still be requeued."""
        return False

    @abc.abstractmethod
    def look(self, run: RunRecord, listing: QueueListing | None) -> Liveness:
        """Find out whether the run is alive, and update its view. Raises Unreachable."""

    @abc.abstractmethod
    def exec_on(
        self, run: RunRecord, nodes: Sequence[str], options: ExecOptions
    ) -> list[NodeCommand]:
        """Return how to run a program once on each of these nodes of a live run. Raises Refused."""

    def final_output(self, _run: RunRecord) -> list[str]:
        """Return the last lines of output that may explain a run with no Ended event."""
        return []

    def check_can_stop(self, _run: RunRecord) -> None:  # noqa: B027 - the default allows any host
        """Raise Refused if the run cannot be stopped from this host."""

    @abc.abstractmethod
    def ask_to_stop(self, run: RunRecord) -> bool:
        """Ask the run to stop cleanly. Return False if nothing was reached. Raises SlurmError."""

    def force_stop(self, _run: RunRecord) -> bool:
        """Cancel the run's job or step. Return False if there is none. Raises SlurmError."""
        return False

    def signal_launcher(self, run: RunRecord, *numbers: int) -> bool:
        """Signal the run's attached launcher if it is on this host, and tell whether it is.

        SIGCONT follows the signals, in case the launcher is suspended.
        """
        launcher = run.view.submitted.launcher if run.view.submitted else None
        if launcher is None or not self.is_attached or not launcher.runs_here():
            return False
        for number in (*numbers, signal.SIGCONT):
            procfs.send(launcher.id, number)
        return True
