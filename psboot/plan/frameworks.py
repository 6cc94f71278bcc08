"""Defines each `--framework`: its roles, and the environment that its tasks get."""

import enum
import functools
import json
from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from psboot.base.procfs import NO_JOB
from psboot.plan.ray_cluster import RAY_WORKER, ray_arguments, ray_variables
from psboot.plan.roles import (
    CALL_WORKER,
    CHIEF,
    DRIVER,
    EVALUATOR,
    PS,
    SERVICE,
    SERVING_WORKER,
    SIDECAR,
    TRIAL,
    WORKER,
    Role,
    role_named,
    within_trials,
)
from psboot.plan.slurm_variables import slurm_world
from psboot.plan.tasks import Context, Task
from psboot.spec.settings import Settings


def _tf_config(_: Settings, context: Context) -> dict[str, str]:
    task = {"type": context.task.role, "index": context.task.index}
    hosts = context.cluster.hosts.items()
    cluster = {role: addresses for role, addresses in hosts if role_named(role).is_in_framework}
    config = {"cluster": cluster, "task": task}
    return {"TF_CONFIG": json.dumps(config, separators=(",", ":"))}


def _torchrun_variables(settings: Settings, context: Context) -> dict[str, str]:
    task, workers = context.task, context.cluster.of(WORKER)
    values = {
        "RANK": task.rank,
        "LOCAL_RANK": task.local_rank,
        "WORLD_SIZE": len(workers),
        "LOCAL_WORLD_SIZE": len(context.node_workers),
        "GROUP_RANK": task.node_rank,
        "NODE_RANK": task.node_rank,
        "GROUP_WORLD_SIZE": len(context.cluster.nodes),
        "ROLE_NAME": "default",
        "ROLE_RANK": task.rank,
        "ROLE_WORLD_SIZE": len(workers),
        "TORCHELASTIC_RUN_ID": settings.run_name,
        "TORCHELASTIC_RESTART_COUNT": context.attempt,
        "TORCHELASTIC_MAX_RESTARTS": settings.max_restarts,
        "TORCHELASTIC_USE_AGENT_STORE": False,
        "TORCHELASTIC_ERROR_FILE": f"{context.scratch_dir}/{task.name}-{context.attempt}.json",
    }
    return {name: str(value) for name, value in values.items()} | _rendezvous_variables(context)


def master_of(context: Context) -> tuple[str, str]:
    """Return the host and the port of the first worker."""
    host, _, port = (*context.cluster.of(WORKER), context.task.address)[0].rpartition(":")
    return host.strip("[]"), port


def _node_gpus(context: Context) -> list[str]:
    # Each worker's first GPU is at the index of its local rank, for set_device(LOCAL_RANK).
    return [gpu for position in zip(*context.node_workers, strict=True) for gpu in position]


def _rendezvous_variables(context: Context) -> dict[str, str]:
    host, port = master_of(context)
    visible = ",".join(_node_gpus(context))
    return {"MASTER_ADDR": host, "MASTER_PORT": port, "CUDA_VISIBLE_DEVICES": visible}


def _srun_variables(settings: Settings, context: Context) -> dict[str, str]:
    # Lightning ignores Slurm in a job called `interactive` or `bash`, as salloc's are.
    job_name = {"SLURM_JOB_NAME": settings.run_name}
    return slurm_world(settings, context) | _rendezvous_variables(context) | job_name


def _jax_variables(settings: Settings, context: Context) -> dict[str, str]:
    visible = _node_gpus(context)
    device_ids = ",".join(str(visible.index(gpu)) for gpu in context.task.gpus)
    variables = {
        "JAX_COORDINATOR_ADDRESS": context.cluster.of(WORKER)[0],
        "JAX_LOCAL_DEVICE_IDS": device_ids or "0",
    }
    if settings.stays_on_loopback:
        names = ("JAX_COORDINATOR_ADDRESS", "JAX_COORDINATOR_BIND_ADDRESS")
        variables |= dict.fromkeys(names, f"127.0.0.1:{master_of(context)[1]}")
    return _srun_variables(settings, context) | variables


def _no_variables(_settings: Settings, _context: Context) -> dict[str, str]:
    return {}


class Schedule(enum.Enum):
    """How a framework's tasks are run. The coordinator has a policy for each."""

    TOGETHER = enum.auto()
    QUEUED = enum.auto()
    ON_CALL = enum.auto()


class Framework(Struct, frozen=True):
    """One entry of `--framework`."""

    # Ordered as their slots are on a node. Task 0 of the first driver role is the chief.
    roles: tuple[Role, ...]
    environment: Callable[[Settings, Context], dict[str, str]] = _no_variables
    # Returns the words to append to a task's command.
    arguments: Callable[[Settings, Context], list[str]] = lambda _settings, _context: []
    # The tasks run servers whose readiness can be probed, so the chief can start after them.
    can_hold_chief: bool = False
    # The chief always starts after the others are ready, and not only under --synchronous.
    holds_chief: bool = False
    # Each node has one worker, which divides the node's GPUs and CPUs by itself.
    divides_nodes: bool = False
    takes_cluster_flags: bool = False
    can_share_gpus: bool = True
    fresh_ports_on_restart: bool = False
    # The workers wait for each other in collectives, so none can join or leave alone.
    is_lockstep: bool = False
    # The tasks read their ranks from Slurm's variables.
    speaks_slurm: bool = False
    # The signal that such trainers expect before the time limit, as from `sbatch --signal`.
    deadline_signal: str = ""
    # Variables to set unless the user has set them.
    defaults: tuple[tuple[str, str], ...] = ()

    @property
    def driver(self) -> Role:
        return next(role for role in self.roles if role.drives)

    @property
    def chief(self) -> str:
        return self.driver.task_name(0)

    @property
    def schedule(self) -> Schedule:
        if self.driver is CALL_WORKER:
            return Schedule.ON_CALL
        return Schedule.QUEUED if self.driver.is_queued else Schedule.TOGETHER

    @property
    def has_ps(self) -> bool:
        return any(role.name == PS.name for role in self.roles)

    @property
    def uses_tf_config(self) -> bool:
        return self.environment is _tf_config

    def role_of(self, task: Task) -> Role:
        return next(role for role in self.roles if role.name == task.role)


FRAMEWORKS = {
    "tf_ps": Framework((PS, WORKER), _tf_config, can_hold_chief=True, takes_cluster_flags=True),
    "tf_coordinator": Framework((PS, SERVING_WORKER, CHIEF), _tf_config, can_hold_chief=True),
    "tf_mirrored": Framework((WORKER,), _tf_config, is_lockstep=True),
    "torch": Framework(
        (WORKER,),
        _torchrun_variables,
        can_share_gpus=False,
        fresh_ports_on_restart=True,
        is_lockstep=True,
        defaults=(("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1"),),
    ),
    "slurm": Framework(
        (WORKER,),
        _srun_variables,
        can_share_gpus=False,
        fresh_ports_on_restart=True,
        is_lockstep=True,
        speaks_slurm=True,
        deadline_signal="SIGUSR1",
        defaults=(("SLURM_JOB_ID", NO_JOB),),
    ),
    "jax": Framework(
        (WORKER,),
        _jax_variables,
        can_share_gpus=False,
        fresh_ports_on_restart=True,
        is_lockstep=True,
        speaks_slurm=True,
        defaults=(("SLURM_JOB_ID", NO_JOB),),
    ),
    "ray": Framework(
        (RAY_WORKER, DRIVER),
        ray_variables,
        ray_arguments,
        holds_chief=True,
        divides_nodes=True,
        fresh_ports_on_restart=True,
        is_lockstep=True,
        defaults=(("RAY_USAGE_STATS_ENABLED", "0"),),
    ),
    "plain": Framework((WORKER,)),
}
SWEEP = Framework((TRIAL,))
EXECUTOR = Framework((CALL_WORKER,))


def framework_of(settings: Settings) -> Framework:
    """Return the run's framework, with the roles that its flags add."""
    added = (EVALUATOR,) * settings.evaluator + (SIDECAR,) * bool(settings.sidecar)
    added += (SERVICE,) * bool(settings.service)
    if settings.is_executor:
        return _with_roles(EXECUTOR, added)
    if (settings.sweep or settings.sweep_file) and not settings.has_cluster_trials:
        return _with_roles(SWEEP, added)
    return _with_roles(FRAMEWORKS[settings.framework], added, is_swept=settings.has_cluster_trials)


@functools.cache
def _with_roles(
    framework: Framework, added: tuple[Role, ...], *, is_swept: bool = False
) -> Framework:
    if is_swept:
        roles = (TRIAL, *map(within_trials, framework.roles))
        framework = replace(framework, roles=roles, can_hold_chief=False, deadline_signal="")
    return replace(framework, roles=(*framework.roles, *added))


def closes_ports(settings: Settings) -> bool:
    """Tell whether the tasks may serve TensorFlow, to which only the job's nodes may connect."""
    framework = framework_of(settings)
    is_plain = settings.framework == "plain" and not framework.driver.is_queued
    may_serve = framework.uses_tf_config or (is_plain and "tensorflow" in settings.libraries)
    return may_serve and not settings.open_ports


def is_tf_ps_by_default(settings: Settings) -> bool:
    """Tell whether the run is a tf_ps cluster only because nobody has named a framework."""
    return "framework" not in settings.asked and framework_of(settings).takes_cluster_flags


def task_title(settings: Settings, task: Task) -> str:
    """Return a task's name for messages, such as `worker-1` or `service-0 (model)`."""
    alias = framework_of(settings).role_of(task).alias(settings, task.index)
    return f"{task.name} ({alias})" if alias else task.name


def is_asynchronous(settings: Settings) -> bool:
    """Tell whether the other workers keep training while one worker is down."""
    framework = framework_of(settings)
    if framework.is_lockstep or framework.driver.is_queued:
        return False
    # Under tf_coordinator, --synchronous only delays the chief, which is not a worker.
    return not (settings.synchronous and framework.driver.is_ranked)
