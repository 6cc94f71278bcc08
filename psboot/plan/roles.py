"""The kinds of task, as plain data: where they run, when they start, and what their exit means."""

import enum

from msgspec import Struct
from msgspec.structs import replace

from psboot.spec.settings import Settings

Gpus = tuple[str, ...]


class PortRange(Struct, frozen=True):
    """Where a role's ports begin, and the option that can fix them."""

    first: int
    option: str = ""


WORKER_PORTS, PS_PORTS = PortRange(2221, "worker_port_min"), PortRange(2220, "ps_port")


class Place(enum.Enum):
    """Where a role's tasks run. A share is the GPUs of one worker."""

    # `count` workers on each share. Each has a rank, a local rank and a seed.
    RANKED = enum.auto()
    # `count` slots on each share. Each runs one independent task after another.
    QUEUED = enum.auto()
    # `count` tasks without a GPU, beside each slot of a queued role.
    BESIDE_EACH_SLOT = enum.auto()
    # `count` tasks in all, round-robin over the ps nodes, or else over the worker nodes.
    SPREAD = enum.auto()
    FIRST_NODE = enum.auto()
    # A service with GPUs goes to a node that has enough instead.
    BESIDE_FIRST_WORKER = enum.auto()


class Exit(enum.Enum):
    """What the end of a role's task means."""

    DRIVES = enum.auto()  # The gang succeeds when all of these have exited with 0.
    SERVES = enum.auto()  # A failure fails the gang, and an exit with 0 does not.
    MUST_STAY_UP = enum.auto()
    EVALUATES = enum.auto()  # It is waited for after the training, and only then can fail the run.
    IGNORED = enum.auto()


class Stage(enum.IntEnum):
    """When a role's tasks start. Each stage waits until the one before is ready."""

    FIRST = enum.auto()
    MAIN = enum.auto()
    LAST = enum.auto()


class Role(Struct, frozen=True):
    """One kind of task. Its name is stored in the run folder and passed to the trainer."""

    name: str
    place: Place
    exit: Exit
    count: int = 1
    # Tells roles of the same name apart. A stored task refers to its role by this.
    kind: str = ""
    # The one index that it has, where each task of that name has a command of its own.
    index: int | None = None
    # The name by which the user knows its first task.
    title: str = ""
    # If this is empty, its tasks run the trainer's command.
    command: tuple[str, ...] = ()
    stage: Stage = Stage.MAIN
    # What ready means for its tasks, in place of --ready. It may also be "port" or "http:/PATH".
    ready: str = ""
    # Its tasks belong to the whole run, and not to one attempt or trial.
    lasts: bool = False
    # Its tasks get the framework's variables and flags.
    is_in_framework: bool = True
    # Its tasks start the user's code as child processes, which must not inherit a blocked SIGTERM.
    runs_trainer_code: bool = False
    ports: PortRange = WORKER_PORTS
    # How many more ports a node reserves for its task of this role.
    extra_ports: int = 0

    @property
    def drives(self) -> bool:
        return self.exit is Exit.DRIVES

    @property
    def is_ranked(self) -> bool:
        return self.place is Place.RANKED

    @property
    def is_queued(self) -> bool:
        return self.place is Place.QUEUED

    @property
    def is_observer(self) -> bool:
        """Tell whether its tasks are left out of the cluster spec, so that none waits for them."""
        return self.exit in (Exit.EVALUATES, Exit.IGNORED)

    @property
    def is_passive(self) -> bool:
        """Tell whether its tasks do no training, so that their silence is not a hang."""
        return not (self.drives or (self.is_ranked and self.exit is Exit.SERVES))

    def task_name(self, index: int | str) -> str:
        return f"{self.name}-{index}"

    def ready_mode(self, settings: Settings) -> str:
        """Return what shows that a task is ready, which is "started" if nothing else does."""
        is_unheard = self.is_passive and settings.ready != "server"
        return self.ready or ("started" if is_unheard else settings.ready)


WORKER = Role("worker", Place.RANKED, Exit.DRIVES)
SERVING_WORKER = replace(WORKER, kind="serving_worker", exit=Exit.SERVES)
NODE_WORKER = replace(WORKER, kind="node_worker", exit=Exit.MUST_STAY_UP)
CALL_WORKER = replace(WORKER, kind="call_worker", place=Place.QUEUED)
TRIAL = Role("trial", Place.QUEUED, Exit.DRIVES)
PS = Role("ps", Place.SPREAD, Exit.SERVES, ports=PS_PORTS)
CHIEF = Role("chief", Place.FIRST_NODE, Exit.DRIVES)
DRIVER = Role("driver", Place.BESIDE_FIRST_WORKER, Exit.DRIVES, stage=Stage.LAST)
EVALUATOR = Role("evaluator", Place.FIRST_NODE, Exit.EVALUATES)
SIDECAR = Role(
    "sidecar",
    Place.FIRST_NODE,
    Exit.IGNORED,
    lasts=True,
    is_in_framework=False,
    ports=PortRange(6006),
)
SERVICE = Role(
    "service",
    Place.BESIDE_FIRST_WORKER,
    Exit.MUST_STAY_UP,
    stage=Stage.FIRST,
    is_in_framework=False,
    ports=PortRange(7100),
)
SHARED_SERVICE = replace(SERVICE, kind="shared_service", lasts=True)

_BY_KIND = {
    role.kind or role.name: role
    for role in (
        *(WORKER, SERVING_WORKER, NODE_WORKER, CALL_WORKER, TRIAL, PS, CHIEF, DRIVER),
        *(EVALUATOR, SIDECAR, SERVICE, SHARED_SERVICE),
    )
}


def role_of_kind(kind: str) -> Role:
    """Return a role without what one run's options have added to it, such as its command."""
    return _BY_KIND[kind]


def parameter_servers(settings: Settings) -> Role:
    return replace(PS, count=settings.num_ps, command=settings.ps_command)


def named_roles(settings: Settings, service: Role) -> list[Role]:
    """Return a role for each --sidecar, and one like `service` for each --service."""
    ready = dict(settings.service_ready)
    return [
        replace(
            role,
            index=index,
            title=each.name,
            command=each.command,
            ready=ready.get(each.name, "port") if role is service else "",
        )
        for role, commands in ((SIDECAR, settings.sidecar), (service, settings.service))
        for index, each in enumerate(commands)
    ]


def within_trials(role: Role) -> Role:
    """Adapt a role to a sweep: workers use the trials' slots, and other roles get extra slots."""
    return replace(role, count=0) if role.is_ranked else replace(role, place=Place.BESIDE_EACH_SLOT)
