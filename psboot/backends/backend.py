"""What a backend is: it turns checked settings into running agents, and answers for them."""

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
    """Where a run goes."""

    # With all that the backend has filled in.
    settings: Settings
    # What each node is expected to have.
    gpus: Sequence[Sequence[str]]
    notes: list[str]
    site: Site = Site()
    # Where a new job is expected to land.
    partitions: Sequence[str] = ()
    # What is known of the nodes before they are asked for, and the step's options for them.
    facts: NodeFacts | None = None
    step_options: Sequence[str] = ()
    accounting: Accounting = Accounting()


class Liveness(Struct, frozen=True):
    """Whether anything of a run is left, and what Slurm says of its job."""

    is_alive: bool
    job: JobInfo | None = None
    # Why its pending job can never start, if that is so.
    obstacle: str | None = None


class ExecOptions(Struct, frozen=True):
    """What a program beside a run needs."""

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
    # The launcher stays with the run, rather than handing it to `submit`.
    is_attached = True

    @abc.abstractmethod
    def target(self, settings: Settings, own: Given) -> Target | None:
        """Settle what to ask for, or return None if this is not the way. Raises Refused."""

    @abc.abstractmethod
    def has_run(self, settings: Settings) -> bool:
        """Tell whether these stored settings are from this backend's `target`."""

    @abc.abstractmethod
    def request(self, target: Target, program: Sequence[str]) -> Request:
        """Return what would run `program` once on each node."""

    def environment(self, environ: Mapping[str, str]) -> Mapping[str, str]:
        """Return the environment to carry out a request in."""
        return environ

    @abc.abstractmethod
    def start(
        self, settings: Settings, argv: Sequence[str], env: Mapping[str, str]
    ) -> AgentProcesses:
        """Start the agents as children of this process."""

    def submit(self, settings: Settings, request: Request, env: Mapping[str, str]) -> Job:
        """Hand the run over, where the backend is not attached. Raises Refused or Unreachable."""
        raise NotImplementedError

    def is_watched(self, run: RunRecord, *, is_locked: bool) -> bool:
        """Tell whether a launcher is sure to record the run's end, so that nobody need look."""
        launcher = run.view.submitted.launcher.state_here() if run.view.submitted else None
        is_awake = launcher is not None and launcher not in "Tt"
        return is_awake or (is_locked and not run.view.job and not (launcher and run.view.launch))

    def may_return(self, _run: RunRecord) -> bool:
        """Tell whether a run that has ended could come back."""
        return False

    @abc.abstractmethod
    def look(self, run: RunRecord, listing: QueueListing | None) -> Liveness:
        """Look for the run, and put what is learnt in its view. Raises Unreachable."""

    @abc.abstractmethod
    def exec_on(
        self, run: RunRecord, nodes: Sequence[str], options: ExecOptions
    ) -> list[NodeCommand]:
        """Return how to run a program once on each of these nodes of a live run. Raises Refused."""

    def final_output(self, _run: RunRecord) -> list[str]:
        """Return what may explain a run that left no last event."""
        return []

    def check_can_stop(self, _run: RunRecord) -> None:  # noqa: B027 - most can from anywhere
        """Raise Refused if the run cannot be stopped from this host."""

    @abc.abstractmethod
    def ask_to_stop(self, run: RunRecord) -> bool:
        """Begin an orderly stop. Returns False if there is nobody to ask. Raises SlurmError."""

    def force_stop(self, _run: RunRecord) -> bool:
        """End the run from outside. Returns False if there is no way to. Raises SlurmError."""
        return False

    def signal_launcher(self, run: RunRecord, *numbers: int) -> bool:
        """Signal the launcher that stays with the run, if it is here, and wake it if stopped."""
        launcher = run.view.submitted.launcher if run.view.submitted else None
        if launcher is None or not self.is_attached or not launcher.runs_here():
            return False
        for number in (*numbers, signal.SIGCONT):
            procfs.send(launcher.id, number)
        return True
