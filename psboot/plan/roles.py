"""The kinds of task: how many there are, where they run, and what their exit means."""

from collections.abc import Callable, Sequence

from msgspec import Struct

from psboot.spec.settings import Settings

Gpus = tuple[str, ...]
# Given a node's rank and its GPUs divided into workers' shares: the GPUs of each task there.
Placement = Callable[[Settings, int, Sequence[Gpus]], Sequence[Gpus]]


class PortRange(Struct, frozen=True):
    """Where a role's ports begin, and the option that can fix them."""

    first: int
    option: str


WORKER_PORTS, PS_PORTS = PortRange(2221, "worker_port_min"), PortRange(2220, "ps_port")


class Role(Struct, frozen=True):
    """One kind of task. Its name is stored, and is what the trainer is told."""

    name: str
    plural: str
    place: Placement
    # The run is done when all tasks of the driving role have exited with 0. The others serve them.
    drives: bool = False
    # It has a place among the workers: a rank, a local rank and a seed of its own.
    is_ranked: bool = False
    # Its tasks are numbered round the nodes, rather than node by node.
    is_round_robin: bool = False
    # It only answers others: it is ready once it runs, and its silence means nothing.
    is_passive: bool = False
    # Its places are slots that take one independent task after another, each with its own folder.
    is_queued: bool = False
    ports: PortRange = WORKER_PORTS
    command: Callable[[Settings], Sequence[str]] = lambda settings: settings.command

    def task_name(self, index: int | str) -> str:
        return f"{self.name}-{index}"


def _on_each_share(_settings: Settings, _node_rank: int, shares: Sequence[Gpus]) -> Sequence[Gpus]:
    return shares


def _round_the_nodes(settings: Settings, node_rank: int, _shares: Sequence[Gpus]) -> list[Gpus]:
    return [() for _ in range(node_rank, settings.num_ps, settings.num_nodes)]


def _on_the_first_node(_settings: Settings, node_rank: int, _shares: Sequence[Gpus]) -> list[Gpus]:
    return [] if node_rank else [()]


def _several_a_share(settings: Settings, _node_rank: int, shares: Sequence[Gpus]) -> list[Gpus]:
    return [*shares] * settings.jobs_per_gpu


WORKER = Role("worker", "workers", _on_each_share, drives=True, is_ranked=True)
SERVING_WORKER = Role("worker", "workers", _on_each_share, is_ranked=True)
PS = Role("ps", "ps", _round_the_nodes, is_round_robin=True, is_passive=True, ports=PS_PORTS)
CHIEF = Role("chief", "chiefs", _on_the_first_node, drives=True)
TRIAL = Role("trial", "trials", _several_a_share, drives=True, is_queued=True)
_BY_NAME = {role.name: role for role in (WORKER, PS, CHIEF, TRIAL)}


def role_named(name: str) -> Role:
    """Return the role of a stored task. Whether it drives depends on the framework: ask that."""
    return _BY_NAME[name]
