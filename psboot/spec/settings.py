"""Everything that the nodes need to know about one submission."""

from dataclasses import dataclass

FORMAT = 1


@dataclass(frozen=True)
class Axis:
    """One `--sweep NAME=V1,V2`."""

    name: str
    values: tuple[str, ...]


@dataclass(frozen=True)
class Settings:
    """Checked flags, stored as meta/settings.json. A field added later needs a default."""

    run_name: str
    run_dir: str
    submission: str = ""
    format: int = FORMAT
    backend: str = "local"
    detach: bool = False
    in_allocation: bool = False
    # The CUDA_VISIBLE_DEVICES entries of each node of the local backend.
    local_gpus: tuple[tuple[str, ...], ...] = ()
    use_gpus: bool = True

    python: str = "python"
    work_dir: str = "."
    # The command and trainer flags as typed, to compare when a run is continued.
    given: tuple[str, ...] = ()
    command: tuple[str, ...] = ()
    trainer_flags: tuple[str, ...] = ()
    append_flags: bool = True
    framework: str = "tf_ps"

    num_nodes: int = 1
    num_ps: int = 1
    workers_per_node: int | None = None
    gpus_per_worker: int | None = 1  # None is `all`.
    ps_port: int | None = None
    worker_port_min: int | None = None
    host_suffix: str = ""
    network_interface: str = ""

    synchronous: bool = False
    ready: str = "server"
    ready_timeout: float = 600
    gpu_log_interval: float = 10

    max_restarts: int = 0
    max_requeues: int = 0
    stop_signal: str = "SIGTERM"
    grace: float = 20
    warn_before: float | None = None
    node_timeout: float = 15
    hang_timeout: float | None = None

    bind: bool = True
    jemalloc: bool = False
    stage: tuple[str, ...] = ()
    stage_dir: str = ""
    base_seed: int = 0
    seed_stride: int = 1
    preload: tuple[str, ...] = ()
    sweep: tuple[Axis, ...] = ()
    jobs_per_gpu: int = 1

    @property
    def heartbeat_interval(self) -> float:
        return min(self.node_timeout / 7, (self.hang_timeout or 8) / 4)
