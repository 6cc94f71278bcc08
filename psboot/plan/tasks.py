"""The values that a plan is made of."""

from msgspec import Struct

from psboot.base.codec import Tagged
from psboot.plan.roles import Role


class NodeReport(Struct, frozen=True):
    """What an agent found on its node."""

    name: str
    host: str
    gpus: tuple[str, ...]
    ports: tuple[int, ...]  # One for each slot, in slot order.
    # Cards that Slurm granted, and that the driver does not have.
    missing_gpus: int = 0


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

    @property
    def name(self) -> str:
        return f"{self.role}-{self.index}"

    @property
    def parameter_words(self) -> str:
        return " ".join(f"{name}={value}" for name, value in self.parameters.items())


class Cluster(Tagged):
    """The addresses of all tasks, the same on every node."""

    hosts: dict[str, tuple[str, ...]]
    num_nodes: int

    def of(self, role: Role) -> tuple[str, ...]:
        return self.hosts.get(role.name, ())


class Context(Struct, frozen=True):
    """One task's start, as its agent sees it."""

    task: Task
    cluster: Cluster
    attempt: int
    # The GPUs of each worker on this node, by local rank.
    node_workers: tuple[tuple[str, ...], ...] = ()
    stage_dir: str = ""
    scratch_dir: str = ""
