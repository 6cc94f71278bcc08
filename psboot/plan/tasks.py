"""The values that a plan is made of."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class NodeReport:
    """What an agent found on its node."""

    name: str
    host: str
    gpus: tuple[str, ...]
    ports: tuple[int, ...]  # One for each slot, in slot order.


@dataclass(frozen=True)
class Task:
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
    parameters: dict[str, str] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return f"{self.role}-{self.index}"


@dataclass(frozen=True)
class Cluster:
    """The addresses of all tasks, the same on every node."""

    hosts: dict[str, tuple[str, ...]]
    num_nodes: int

    def of(self, role: str) -> tuple[str, ...]:
        return self.hosts.get(role, ())


@dataclass(frozen=True)
class Context:
    """One task's start, as its agent sees it."""

    task: Task
    cluster: Cluster
    attempt: int
    # The GPUs of each worker on this node, by local rank.
    node_workers: tuple[tuple[str, ...], ...] = ()
    stage_dir: str = ""
    scratch_dir: str = ""
