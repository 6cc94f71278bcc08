"""What differs between frameworks: their roles, and the environment that their tasks get."""

import enum
import json
from collections.abc import Callable

from msgspec import Struct

from psboot.plan.roles import CHIEF, PS, SERVING_WORKER, TRIAL, WORKER, Role
from psboot.plan.tasks import Context, Task
from psboot.spec.settings import Settings


def _tf_config(_: Settings, context: Context) -> dict[str, str]:
    task = {"type": context.task.role, "index": context.task.index}
    config = {"cluster": context.cluster.hosts, "task": task}
    return {"TF_CONFIG": json.dumps(config, separators=(",", ":"))}


def _torchrun(settings: Settings, context: Context) -> dict[str, str]:
    task, workers = context.task, context.cluster.of(WORKER)
    host, _, port = workers[0].rpartition(":")
    # Each worker's first GPU stands at its local rank, so that set_device(LOCAL_RANK) picks it.
    visible = [gpu for position in zip(*context.node_workers, strict=True) for gpu in position]
    values = {
        "RANK": task.rank,
        "LOCAL_RANK": task.local_rank,
        "WORLD_SIZE": len(workers),
        "LOCAL_WORLD_SIZE": len(context.node_workers),
        "GROUP_RANK": task.node_rank,
        "NODE_RANK": task.node_rank,
        "GROUP_WORLD_SIZE": context.cluster.num_nodes,
        "ROLE_NAME": "default",
        "ROLE_RANK": task.rank,
        "ROLE_WORLD_SIZE": len(workers),
        "MASTER_ADDR": host.strip("[]"),
        "MASTER_PORT": port,
        "TORCHELASTIC_RUN_ID": settings.run_name,
        "TORCHELASTIC_RESTART_COUNT": context.attempt,
        "TORCHELASTIC_MAX_RESTARTS": settings.max_restarts,
        "TORCHELASTIC_USE_AGENT_STORE": False,
        "TORCHELASTIC_ERROR_FILE": f"{context.scratch_dir}/{task.name}-{context.attempt}.json",
        "CUDA_VISIBLE_DEVICES": ",".join(visible),
    }
    return {name: str(value) for name, value in values.items()}


def _nothing(_settings: Settings, _context: Context) -> dict[str, str]:
    return {}


class Schedule(enum.Enum):
    """How a framework's tasks are run. The coordinator has a policy for each."""

    TOGETHER = enum.auto()
    QUEUED = enum.auto()


class Framework(Struct, frozen=True):
    """One entry of `--framework`."""

    # In the order of their slots on a node. Exactly one drives.
    roles: tuple[Role, ...]
    environment: Callable[[Settings, Context], dict[str, str]] = _nothing
    # Its tasks have servers that can be asked whether they are ready.
    can_hold_chief: bool = False
    takes_cluster_flags: bool = False
    can_share_gpus: bool = True
    fresh_ports_on_restart: bool = False
    # Variables that the user's own overrule.
    defaults: tuple[tuple[str, str], ...] = ()

    @property
    def driver(self) -> Role:
        return next(role for role in self.roles if role.drives)

    @property
    def chief(self) -> str:
        return self.driver.task_name(0)

    @property
    def schedule(self) -> Schedule:
        return Schedule.QUEUED if self.driver.is_queued else Schedule.TOGETHER

    @property
    def has_ps(self) -> bool:
        return PS in self.roles

    @property
    def uses_tf_config(self) -> bool:
        return self.environment is _tf_config

    def role_of(self, task: Task) -> Role:
        return next(role for role in self.roles if role.name == task.role)


FRAMEWORKS = {
    "tf_ps": Framework((PS, WORKER), _tf_config, can_hold_chief=True, takes_cluster_flags=True),
    "tf_coordinator": Framework((PS, SERVING_WORKER, CHIEF), _tf_config, can_hold_chief=True),
    "tf_mirrored": Framework((WORKER,), _tf_config),
    "torch": Framework(
        (WORKER,),
        _torchrun,
        can_share_gpus=False,
        fresh_ports_on_restart=True,
        defaults=(("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1"),),
    ),
    "plain": Framework((WORKER,)),
}
SWEEP = Framework((TRIAL,))


def framework_of(settings: Settings) -> Framework:
    return SWEEP if settings.sweep else FRAMEWORKS[settings.framework]
