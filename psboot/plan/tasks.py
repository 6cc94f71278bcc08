"""The data types of a plan: node reports, tasks, the cluster spec and a task's context."""

from collections.abc import Sequence

from msgspec import Struct, field

from psboot.base.codec import Tagged
from psboot.plan.roles import TRIAL, Role, role_of_kind


def is_mig(gpu: str) -> bool:
    """Tell whether an entry of CUDA_VISIBLE_DEVICES is a MIG instance, which is part of a card."""
    return gpu.startswith("MIG-")


class NodeReport(Struct, frozen=True):
    """What an agent found on its node."""

    name: str
    host: str
    gpus: tuple[str, ...]
    ports: tuple[int, ...]  # One for each slot, in slot order.
    # Cards that Slurm granted, and that the driver does not have.
    missing_gpus: int = 0
    # What is wrong with each card that must not be used.
    gpu_faults: dict[str, str] = {}
    # The CPUs and the bytes of memory that the job may use on the node.
    cpus: int = 0
    memory: int | None = None
    # The addresses on all its networks, if the run closes its ports to other hosts.
    addresses: tuple[str, ...] = ()


class Task(Struct, frozen=True):
    """One process to start."""

    role: str
    index: int
    node: str
    node_rank: int = 0
    slot: int = 0
    address: str = ""
    gpus: tuple[str, ...] = ()
    rank: int = -1
    local_rank: int = -1
    parameters: dict[str, str] = {}
    # How often this task has been restarted without the others.
    restarts: int = 0
    # In a trial of several tasks: the trial's number, and the task's name in the run.
    trial: int | None = None
    label: str = ""
    # The `kind` of its role, where that is not the role's name.
    kind: str = ""

    @property
    def own_role(self) -> Role:
        """Return its role, but for what depends on the options. `Framework.role_of` has that too."""
        return role_of_kind(self.kind or self.role)

    @property
    def name(self) -> str:
        return self.label or f"{self.role}-{self.index}"

    @property
    def trial_number(self) -> int | None:
        return self.index if self.role == TRIAL.name else self.trial

    @property
    def parameter_words(self) -> str:
        return " ".join(f"{name}={value}" for name, value in self.parameters.items())


class Cluster(Tagged):
    """The addresses of all tasks, the same on every node."""

    hosts: dict[str, tuple[str, ...]]
    # The number of workers on each node that has any, in node order.
    nodes: dict[str, int] = field(default_factory=dict)
    # The workers' GPUs in total. A worker without a GPU counts as one.
    num_gpus: int = 0

    def of(self, role: Role) -> tuple[str, ...]:
        return self.hosts.get(role.name, ())


class Checkpoint(Struct, frozen=True):
    """A match of --checkpoint. Its file time, in nanoseconds, tells it from a later save there."""

    path: str
    modified: int


class Checkpoints(Struct, frozen=True):
    """What a search for checkpoints has found."""

    # The newest come first.
    usable: tuple[Checkpoint, ...] = ()
    # What is wrong with each newer match that is no checkpoint, by its path.
    ignored: dict[str, str] = {}
    # The matches that the search was asked to pass over.
    skipped: tuple[Checkpoint, ...] = ()


class Skips(Struct, frozen=True):
    """Which checkpoints a search passes over."""

    known: tuple[Checkpoint, ...] = ()
    # All that are newer than this file time, unless it is 0.
    since: int = 0
    # All that would be taken in preference to the one at this path, and never that one.
    goes_back_to: str = ""

    def __bool__(self) -> bool:
        return bool(self.known or self.since or self.goes_back_to)

    def among(self, newest_first: Sequence[Checkpoint]) -> list[Checkpoint]:
        paths, known = [match.path for match in newest_first], set(self.known)
        later = paths.index(self.goes_back_to) if self.goes_back_to in paths else 0
        return [
            match
            for place, match in enumerate(newest_first)
            if match.path != self.goes_back_to
            and (place < later or match in known or 0 < self.since < match.modified)
        ]


class Context(Struct, frozen=True):
    """What an agent knows when it builds one task's command."""

    task: Task
    cluster: Cluster
    attempt: int
    # The GPUs of each worker on this node, by local rank.
    node_workers: tuple[tuple[str, ...], ...] = ()
    stage_dir: str = ""
    scratch_dir: str = ""
    # The path of the checkpoint to resume from.
    checkpoint: str = ""
    # The task's share of the CPUs, and all that the job may use on the node.
    cpus: int = 1
    node_cpus: int = 1
    # The bytes of memory that the job may use on the node, if it has a limit.
    node_memory: int | None = None
    extra_ports: tuple[int, ...] = ()
    # The container runtime, with its options for this node.
    runtime: tuple[str, ...] = ("apptainer", "exec")
