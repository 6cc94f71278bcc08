"""The settings under `hydra.launcher`. Hydra imports this in every app, so it stays light."""

from dataclasses import dataclass, field

from hydra.core.config_store import ConfigStore


@dataclass
class PsbootLauncherConf:
    """Each field is the psboot flag of that name. `flags` takes any others, as typed."""

    _target_: str = "hydra_plugins.psboot_launcher.launcher.PsbootLauncher"
    backend: str | None = None
    num_nodes: int | None = None
    jobs_per_gpu: int | None = None
    gpus_per_worker: str | None = None
    workers_per_node: int | None = None
    max_restarts: int | None = None
    gres: str | None = None
    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    time: str | None = None
    constraint: str | None = None
    mem: str | None = None
    cpus_per_node: int | None = None
    exclusive: bool | None = None
    flags: list[str] = field(default_factory=list)


ConfigStore.instance().store(
    group="hydra/launcher", name="psboot", node=PsbootLauncherConf, provider="psboot"
)
