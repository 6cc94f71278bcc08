"""The kinds of task: how many there are, where they run, and what their exit means."""

import enum
from collections.abc import Callable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from psboot.spec.settings import Settings

Gpus = tuple[str, ...]
# Takes a node's rank and the GPUs of each worker there. Returns the GPUs of each of the role's
# tasks on that node.
Placement = Callable[[Settings, int, Sequence[Gpus]], Sequence[Gpus]]


class PortRange(Struct, frozen=True):
    """Where a role's ports begin, and the option that can fix them."""

    first: int
    option: str = ""


WORKER_PORTS, PS_PORTS = PortRange(2221, "worker_port_min"), PortRange(2220, "ps_port")


class Home(enum.Enum):
    """The nodes that a role's tasks run on."""

    EACH_WORKER_NODE = enum.auto()
    # Round-robin over the ps nodes, or over the worker nodes if there are no ps nodes.
    ROUND_THE_SERVERS = enum.auto()
    FIRST_NODE = enum.auto()
    # The first worker's node. A service with GPUs goes to a node that has enough instead.
    BESIDE_FIRST_WORKER = enum.auto()


def _nowhere(_settings: Settings, _node_rank: int, _shares: Sequence[Gpus]) -> list[Gpus]:
    return []


class Role(Struct, frozen=True):
    """One kind of task. Its name is stored in the run folder and passed to the trainer."""

    name: str
    plural: str
    place: Placement = _nowhere
    home: Home = Home.EACH_WORKER_NODE
    # The most tasks that a node may ever hold, if that can be more than `place` gives.
    reserve: Placement = _nowhere
    # The run succeeds when all tasks of this role have exited with 0. Other roles serve them.
    drives: bool = False
    # Its tasks are workers: each has a rank, a local rank and a seed.
    is_ranked: bool = False
    # Its tasks only serve others: they are ready once started, and their silence is not a hang.
    is_passive: bool = False
    # Its slots run one independent task after another, each task in a separate folder.
    is_queued: bool = False
    # Its tasks are left out of the cluster spec, and no other task waits for them.
    is_observer: bool = False
    # Its tasks belong to no attempt, and survive restarts.
    lasts: bool = False
    # Its tasks are part of the framework's cluster, and get the framework's variables and flags.
    is_in_framework: bool = True
    # Its tasks start first, and all others wait until they are ready.
    starts_first: bool = False
    # The attempt fails if one of its tasks ends, even with code 0.
    must_stay_up: bool = False
    # Its tasks start the user's code as child processes, which must not inherit a blocked SIGTERM.
    runs_trainer_code: bool = False
    # What ready means for its tasks, in place of --ready. It may also be "port".
    ready: str = ""
    ports: PortRange = WORKER_PORTS
    # How many more ports a node reserves for its task of this role.
    extra_ports: int = 0
    # Takes a task's index. Returns its command, or () if it runs the trainer's command.
    own_command: Callable[[Settings, int], Sequence[str]] = lambda _settings, _index: ()
    # Takes a task's index. Returns the name by which the user knows it, if it has one.
    alias: Callable[[Settings, int], str] = lambda _settings, _index: ""

    def task_name(self, index: int | str) -> str:
        return f"{self.name}-{index}"


def _on_each_share(_settings: Settings, _node_rank: int, shares: Sequence[Gpus]) -> Sequence[Gpus]:
    return shares


def _ps_round_robin(settings: Settings, node_rank: int, _shares: Sequence[Gpus]) -> list[Gpus]:
    server_index = node_rank - settings.worker_nodes if settings.ps_nodes else node_rank
    servers = settings.ps_nodes or settings.num_nodes
    return (
        [() for _ in range(server_index, settings.num_ps, servers)]
        if 0 <= server_index < servers
        else []
    )


def _ps_after_node_loss(settings: Settings, node_rank: int, _shares: Sequence[Gpus]) -> list[Gpus]:
    """Reserve slots for the most ps tasks that a node may hold after other nodes are lost."""
    if not settings.survives_node_loss or (settings.ps_nodes and node_rank < settings.num_nodes):
        return []
    return [()] * -(-settings.num_ps // (settings.ps_nodes or settings.fewest_nodes))


def _on_the_first_node(_settings: Settings, node_rank: int, _shares: Sequence[Gpus]) -> list[Gpus]:
    return [] if node_rank else [()]


def _each_sidecar(settings: Settings, node_rank: int, _shares: Sequence[Gpus]) -> list[Gpus]:
    return [] if node_rank else [()] * len(settings.sidecar)


def _on_each_worker_node(settings: Settings, node_rank: int, _shares: Sequence[Gpus]) -> list[Gpus]:
    return [()] if node_rank < settings.worker_nodes else []


def _each_service(settings: Settings, node_rank: int, shares: Sequence[Gpus]) -> list[Gpus]:
    return _on_each_worker_node(settings, node_rank, shares) * len(settings.service)


def _trials_on_each_share(
    settings: Settings, _node_rank: int, shares: Sequence[Gpus]
) -> list[Gpus]:
    return [*shares] * settings.jobs_per_gpu


WORKER = Role("worker", "workers", _on_each_share, drives=True, is_ranked=True)
SERVING_WORKER = Role("worker", "workers", _on_each_share, is_ranked=True)
PS = Role(
    "ps",
    "ps",
    _ps_round_robin,
    Home.ROUND_THE_SERVERS,
    _ps_after_node_loss,
    is_passive=True,
    ports=PS_PORTS,
    own_command=lambda settings, _index: settings.ps_command,
)
CHIEF = Role("chief", "chiefs", _on_the_first_node, Home.FIRST_NODE, drives=True)
DRIVER = Role(
    "driver", "drivers", home=Home.BESIDE_FIRST_WORKER, reserve=_on_each_worker_node, drives=True
)
EVALUATOR = Role(
    "evaluator",
    "evaluators",
    _on_the_first_node,
    Home.FIRST_NODE,
    is_passive=True,
    is_observer=True,
)
SIDECAR = Role(
    "sidecar",
    "sidecars",
    _each_sidecar,
    Home.FIRST_NODE,
    is_passive=True,
    is_observer=True,
    lasts=True,
    is_in_framework=False,
    ports=PortRange(6006),
    own_command=lambda settings, index: settings.sidecar[index].command,
    alias=lambda settings, index: settings.sidecar[index].name,
)
SERVICE = Role(
    "service",
    "services",
    home=Home.BESIDE_FIRST_WORKER,
    reserve=_each_service,
    is_passive=True,
    is_in_framework=False,
    starts_first=True,
    must_stay_up=True,
    ready="port",
    ports=PortRange(7100),
    own_command=lambda settings, index: settings.service[index].command,
    alias=lambda settings, index: settings.service[index].name,
)
TRIAL = Role("trial", "trials", _trials_on_each_share, drives=True, is_queued=True)
CALL_WORKER = replace(TRIAL, name=WORKER.name, plural=WORKER.plural)

_BY_NAME = {
    role.name: role for role in (WORKER, PS, CHIEF, DRIVER, EVALUATOR, SIDECAR, SERVICE, TRIAL)
}


def within_trials(role: Role) -> Role:
    """Adapt a role to a sweep: workers use the trials' slots, and other roles get extra slots."""

    def beside_each_slot(settings: Settings, node_rank: int, shares: Sequence[Gpus]) -> list[Gpus]:
        per_slot = settings.num_ps if role is PS else 0 if role.is_ranked else 1
        return [() for _ in _trials_on_each_share(settings, node_rank, shares) * per_slot]

    return replace(role, place=_nowhere, home=Home.EACH_WORKER_NODE, reserve=beside_each_slot)


def role_named(name: str) -> Role:
    """Return the role of a stored task. For `drives`, which varies, use `Framework.role_of`."""
    return _BY_NAME[name]
