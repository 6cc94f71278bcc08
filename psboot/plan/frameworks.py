"""Defines each `--framework`, as a function from a run's options to its roles and environment."""

import enum
import json
from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from psboot.base.procfs import NO_JOB
from psboot.plan.ray_cluster import ray_arguments, ray_nodes, ray_variables
from psboot.plan.roles import (
    CALL_WORKER,
    CHIEF,
    DRIVER,
    EVALUATOR,
    PS,
    SERVICE,
    SERVING_WORKER,
    SHARED_SERVICE,
    TRIAL,
    WORKER,
    Role,
    named_roles,
    parameter_servers,
    role_of_kind,
    within_trials,
)
from psboot.plan.slurm_variables import slurm_world
from psboot.plan.tasks import Cluster, Context, Task
from psboot.spec.settings import Settings


def _tf_config(_: Settings, context: Context) -> dict[str, str]:
    task = {"type": context.task.role, "index": context.task.index}
    hosts = context.cluster.hosts.items()
    cluster = {role: addresses for role, addresses in hosts if role_of_kind(role).is_in_framework}
    config = {"cluster": cluster, "task": task}
    return {"TF_CONFIG": json.dumps(config, separators=(",", ":"))}


def _as_a_rank(context: Context) -> Context:
    """Show an evaluator a world of its own, in which it is the only rank."""
    if not context.task.own_role.is_observer:
        return context
    task = replace(context.task, rank=0, local_rank=0, node_rank=0)
    cluster = Cluster({WORKER.name: (task.address,)}, {task.node: 1})
    return replace(context, task=task, cluster=cluster, node_workers=((),))


def _torchrun_variables(settings: Settings, context: Context) -> dict[str, str]:
    context = _as_a_rank(context)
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
    context, job_name = _as_a_rank(context), {"SLURM_JOB_NAME": settings.run_name}
    return slurm_world(settings, context) | _rendezvous_variables(context) | job_name


def _jax_variables(settings: Settings, context: Context) -> dict[str, str]:
    context = _as_a_rank(context)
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
    """The roles of one run, and how its tasks learn their places."""

    # Ordered as their slots are on a node. Task 0 of the first driver role is the chief.
    roles: tuple[Role, ...]
    environment: Callable[[Settings, Context], dict[str, str]] = _no_variables
    # Returns the words to append to a task's command.
    arguments: Callable[[Settings, Context], list[str]] = lambda _settings, _context: []
    # The tasks run servers whose readiness can be probed, so the chief can start after them.
    can_hold_chief: bool = False
    # Each node has one worker, which divides the node's GPUs and CPUs by itself.
    divides_nodes: bool = False
    takes_cluster_flags: bool = False
    can_share_gpus: bool = True
    fresh_ports_on_restart: bool = False
    # The workers wait for each other in collectives, so none can join or leave alone.
    is_lockstep: bool = False
    # A worker that is cut off holds the others up for ever, although one that dies does not.
    waits_for_cut_off_nodes: bool = False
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
        if self.driver.kind == CALL_WORKER.kind:
            return Schedule.ON_CALL
        return Schedule.QUEUED if self.driver.is_queued else Schedule.TOGETHER

    @property
    def has_ps(self) -> bool:
        return any(role.name == PS.name for role in self.roles)

    @property
    def uses_tf_config(self) -> bool:
        return self.environment is _tf_config

    def role_of(self, task: Task) -> Role:
        return next(r for r in self.roles if r.name == task.role and r.index in (None, task.index))


def _tf_ps(settings: Settings) -> Framework:
    roles = (parameter_servers(settings), WORKER)
    return Framework(roles, _tf_config, can_hold_chief=True, takes_cluster_flags=True)


def _tf_coordinator(settings: Settings) -> Framework:
    roles = (parameter_servers(settings), SERVING_WORKER, CHIEF)
    return Framework(roles, _tf_config, can_hold_chief=True, waits_for_cut_off_nodes=True)


def _ray(settings: Settings) -> Framework:
    return Framework(
        (ray_nodes(settings), DRIVER),
        ray_variables,
        ray_arguments,
        divides_nodes=True,
        fresh_ports_on_restart=True,
        is_lockstep=True,
        defaults=(("RAY_USAGE_STATS_ENABLED", "0"),),
    )


_COLLECTIVE = Framework(
    (WORKER,), can_share_gpus=False, fresh_ports_on_restart=True, is_lockstep=True
)
_AS_UNDER_SRUN = replace(_COLLECTIVE, speaks_slurm=True, defaults=(("SLURM_JOB_ID", NO_JOB),))
FRAMEWORKS: dict[str, Callable[[Settings], Framework]] = {
    "tf_ps": _tf_ps,
    "tf_coordinator": _tf_coordinator,
    "tf_mirrored": lambda _: Framework((WORKER,), _tf_config, is_lockstep=True),
    "torch": lambda _: replace(
        _COLLECTIVE,
        environment=_torchrun_variables,
        defaults=(("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1"),),
    ),
    "slurm": lambda _: replace(
        _AS_UNDER_SRUN, environment=_srun_variables, deadline_signal="SIGUSR1"
    ),
    "jax": lambda _: replace(_AS_UNDER_SRUN, environment=_jax_variables),
    "ray": _ray,
    "plain": lambda _: Framework((WORKER,)),
}
# The last answer of `framework_of`. Hashing a sweep's settings would cost more than it saves.
_latest: list[tuple[Settings, Framework]] = []


def framework_of(settings: Settings) -> Framework:
    """Return the run's framework, with the roles that its flags add."""
    for known, framework in _latest[:]:
        if known is settings:
            return framework
    _latest[:] = [(settings, framework := _framework_for(settings))]
    return framework


def _framework_for(settings: Settings) -> Framework:
    queued = replace(CALL_WORKER if settings.is_executor else TRIAL, count=settings.jobs_per_gpu)
    is_queued = settings.is_executor or settings.sweep or settings.sweep_file
    others = named_roles(settings, SHARED_SERVICE if is_queued else SERVICE)
    if is_queued and not settings.has_cluster_trials:
        return Framework((queued, *others))
    framework = FRAMEWORKS[settings.framework](settings)
    roles = framework.roles
    if settings.evaluator:
        roles += (replace(EVALUATOR, stage=framework.driver.stage),)
    if is_queued:
        return replace(
            framework, roles=(queued, *map(within_trials, roles), *others), deadline_signal=""
        )
    return replace(framework, roles=(*roles, *others))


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
    role = framework_of(settings).role_of(task)
    return (
        f"{task.name} ({role.title})"
        if role.title and task.index == (role.index or 0)
        else task.name
    )


def is_asynchronous(settings: Settings) -> bool:
    """Tell whether the other workers keep training while one worker is down."""
    framework = framework_of(settings)
    if framework.is_lockstep or framework.driver.is_queued:
        return False
    # Under tf_coordinator, --synchronous only delays the chief, which is not a worker.
    return not (settings.synchronous and framework.driver.is_ranked)


def may_restart_alone(settings: Settings) -> bool:
    """Tell whether the run has a task that --max_worker_restarts can apply to."""
    return settings.evaluator or is_asynchronous(settings)
