"""What differs between frameworks: roles, environment and the done rule."""

import json
from collections.abc import Callable
from dataclasses import dataclass

from psboot.plan.tasks import Context
from psboot.spec.settings import Settings


def _tf_config(_: Settings, context: Context) -> dict[str, str]:
    task = {"type": context.task.role, "index": context.task.index}
    config = {"cluster": context.cluster.hosts, "task": task}
    return {"TF_CONFIG": json.dumps(config, separators=(",", ":"))}


def _torchrun(settings: Settings, context: Context) -> dict[str, str]:
    task, workers = context.task, context.cluster.of("worker")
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


@dataclass(frozen=True)
class Framework:
    """One entry of `--framework`."""

    environment: Callable[[Settings, Context], dict[str, str]] = _nothing
    # The run is done when all tasks of this role exit 0. The other roles serve them.
    driver: str = "worker"
    has_ps: bool = False
    can_hold_chief: bool = False
    takes_cluster_flags: bool = False
    can_share_gpus: bool = True
    fresh_ports_on_restart: bool = False
    defaults: tuple[tuple[str, str], ...] = ()

    @property
    def chief(self) -> str:
        return f"{self.driver}-0"

    @property
    def uses_tf_config(self) -> bool:
        return self.environment is _tf_config


FRAMEWORKS = {
    "tf_ps": Framework(_tf_config, has_ps=True, can_hold_chief=True, takes_cluster_flags=True),
    "tf_coordinator": Framework(_tf_config, driver="chief", has_ps=True, can_hold_chief=True),
    "tf_mirrored": Framework(_tf_config),
    "torch": Framework(
        _torchrun,
        can_share_gpus=False,
        fresh_ports_on_restart=True,
        defaults=(("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1"),),
    ),
    "plain": Framework(),
}
_SWEEP = Framework(driver="trial")


def framework_of(settings: Settings) -> Framework:
    return _SWEEP if settings.sweep else FRAMEWORKS[settings.framework]
