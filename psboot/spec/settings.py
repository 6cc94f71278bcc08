"""Every option, declared once, and the checked settings that the nodes read.

A field with an `Option` is a flag, an API keyword and a Hydra field. It is also stored in
meta/settings.json, so a new one needs a default, and an old one keeps its name and type.
"""

from collections.abc import Sequence
from typing import Annotated

from msgspec import Struct
from msgspec.structs import replace

from psboot.spec.grid import Axis, grid_size, parse_axes
from psboot.spec.options import Option
from psboot.spec.sidecars import SERVICE_GPUS, SERVICES, SIDECARS, Sidecar
from psboot.spec.trial_file import TRIAL_FILE, TrialTable
from psboot.spec.value_types import (
    COMMAND,
    COUNT_OR_ALL,
    FOLDER,
    MODULES,
    NAME_IN_FOLDER,
    NAMES,
    NODE_COUNT,
    OPTIONS,
    PORT_RANGE,
    READINESS,
    SIGNAL,
    SWITCH,
    TEXT,
    TEXT_OR_UNSET,
    TEXTS,
    VARIABLES,
    Kind,
    seconds,
    whole,
)

FORMAT = 1
# However short --hang_timeout is, a person gets this long to attach, and a preload to finish.
MIN_PATIENCE_SECONDS = 20
_PORT = whole(1024, 65535)
_AXES = Kind(str, list, collect=parse_axes)


class Resources(Struct, frozen=True, kw_only=True):
    """The options that say what to ask Slurm for."""

    num_nodes: Annotated[
        int, Option(NODE_COUNT, "Nodes to run on, or LOW-HIGH; in a job also all.", short="N")
    ] = 1
    gres: Annotated[
        str | None,
        Option(TEXT_OR_UNSET, "Per node, as gpu:2 or none. Unset: all GPUs of the nodes."),
    ] = None
    partition: Annotated[
        str | None,
        Option(TEXT_OR_UNSET, "Slurm partition. Unset: Slurm's choice, if it has GPUs.", short="p"),
    ] = None
    account: Annotated[str | None, Option(TEXT_OR_UNSET, "Slurm account.", short="A")] = None
    qos: Annotated[str | None, Option(TEXT_OR_UNSET, "Slurm quality of service.")] = None
    time: Annotated[
        str | None, Option(TEXT_OR_UNSET, "Time limit, in Slurm's syntax.", short="t")
    ] = None
    min_time: Annotated[
        str | None, Option(TEXT_OR_UNSET, "Accept a limit down to this, to start sooner.")
    ] = None
    constraint: Annotated[str | None, Option(TEXT_OR_UNSET, "Slurm node features.")] = None
    mem: Annotated[str | None, Option(TEXT_OR_UNSET, "Memory per node, in Slurm's syntax.")] = None
    cpus_per_node: Annotated[int | None, Option(whole(), "CPUs per node.")] = None
    exclusive: Annotated[
        bool, Option(SWITCH, "Take whole nodes, with all their CPUs and memory.")
    ] = True
    slurm_arg: Annotated[
        tuple[str, ...], Option(OPTIONS, "Any other option for the job, as is.")
    ] = ()
    srun_arg: Annotated[
        tuple[str, ...], Option(OPTIONS, "An option for the step, in every mode.")
    ] = ()


class Predecessor(Struct, frozen=True):
    """The submission that `--after` waits for."""

    run_dir: str
    submission: str
    # It was not detached, so its job exits with its agents' status, not with the run's outcome.
    is_attached: bool = False
    # It may go on in further jobs, so the end of a job is not the end of the run.
    is_chain: bool = False


class Settings(Resources, frozen=True):
    """One submission: its options, and what the launcher has worked out from them."""

    run_name: Annotated[
        str, Option(TEXT, "Job and folder name. Used again, it continues that run.")
    ]
    run_dir: str

    # The run.
    resume: Annotated[
        bool, Option(SWITCH, "Continue a run although its command or trainer flags changed.")
    ] = False
    base_folder: Annotated[str, Option(TEXT, "Where run folders go; all nodes must share it.")] = (
        "./runs"
    )
    backend: Annotated[str, Option(TEXT, "Where the nodes run.")] = "auto"
    detach: Annotated[bool, Option(SWITCH, "Submit with sbatch, print the job id and return.")] = (
        False
    )
    after: Annotated[
        str | None, Option(TEXT_OR_UNSET, "With --detach: start when that run has succeeded.")
    ] = None
    dry_run: Annotated[bool, Option(SWITCH, "Print what would be submitted and started.")] = False
    snapshot: Annotated[
        bool, Option(SWITCH, "Run from a copy of the code taken at submission.")
    ] = False
    role: Annotated[str, Option(TEXT, "The launcher starts itself on each node as `node`.")] = (
        "launcher"
    )

    # Tasks.
    framework: Annotated[str, Option(TEXT, "Which tasks run, and what they are told.")] = "tf_ps"
    num_ps: Annotated[
        int, Option(whole(1, 10_000), "Parameter servers, round-robin from the first node.")
    ] = 1
    ps_nodes: Annotated[
        int, Option(whole(0, 10_000), "Further nodes, without GPUs, for the parameter servers.")
    ] = 0
    ps_partition: Annotated[str | None, Option(TEXT_OR_UNSET, "The partition of --ps_nodes.")] = (
        None
    )
    ps_command: Annotated[
        tuple[str, ...], Option(COMMAND, "Another command for the ps.", is_derived=True)
    ] = ()
    evaluator: Annotated[bool, Option(SWITCH, "Add one CPU task of the role evaluator.")] = False
    sidecar: Annotated[
        tuple[Sidecar, ...], Option(SIDECARS, "NAME=COMMAND: a CPU task beside the whole run.")
    ] = ()
    service: Annotated[
        tuple[Sidecar, ...],
        Option(SERVICES, "NAME=COMMAND: a server on {psboot.port} that the workers need."),
    ] = ()
    service_gpus: Annotated[
        tuple[tuple[str, int], ...],
        Option(SERVICE_GPUS, "NAME=N: GPUs on one node for that service alone."),
    ] = ()
    workers_per_node: Annotated[
        int | None, Option(whole(1, 1024), "Unset: one per GPU, or 1 without GPUs.")
    ] = None
    gpus_per_worker: Annotated[
        int | None, Option(COUNT_OR_ALL, "A number, or all for one process per node.")
    ] = 1
    ps_port: Annotated[int | None, Option(_PORT, "Exact first ps port. Unset: free from 2220.")] = (
        None
    )
    worker_port_min: Annotated[
        int | None, Option(_PORT, "Exact first worker port. Unset: free from 2221.")
    ] = None
    host_suffix: Annotated[
        str, Option(TEXT, "Added to host names in the cluster spec, as -ib.")
    ] = ""
    control_ports: Annotated[
        tuple[int, int] | None, Option(PORT_RANGE, "LOW-HIGH: where the coordinator may listen.")
    ] = None
    network_interface: Annotated[str, Option(TEXT, "The interface for NCCL and gloo.")] = ""
    open_ports: Annotated[
        bool, Option(SWITCH, "Let any host reach TensorFlow's servers, not only the job's nodes.")
    ] = False
    flag_modules: Annotated[
        tuple[str, ...],
        Option(NAMES, "Python modules that define the trainer's absl flags.", is_derived=True),
    ] = ()
    append_flags: Annotated[bool, Option(SWITCH, "Under tf_ps, append the cluster flags.")] = True
    cluster_flags: Annotated[str, Option(TEXT, "Under tf_ps, how the trainer spells them.")] = (
        "task"
    )
    synchronous: Annotated[
        bool, Option(SWITCH, "Hold the chief until every other task is ready.")
    ] = False
    ready: Annotated[str, Option(READINESS, "What ready means: server, log:REGEX or notify.")] = (
        "server"
    )
    ready_timeout: Annotated[
        float, Option(seconds(), "Seconds for nodes to join, and for tasks to be ready.")
    ] = 600
    gpu_log_interval: Annotated[float, Option(seconds(), "Seconds between GPU samples.")] = 10
    sweep: Annotated[
        tuple[Axis, ...], Option(_AXES, "NAME=V1,V2: run the grid as trials over all GPUs.")
    ] = ()
    jobs_per_gpu: Annotated[int, Option(whole(1, 1024), "Trials that share a GPU.")] = 1

    sweep_file: Annotated[
        TrialTable | None,
        Option(TRIAL_FILE, "A trial for each row of a .csv, or line of a .jsonl."),
    ] = None
    workers_per_trial: Annotated[
        int, Option(whole(1, 10_000), "Make each trial a small cluster of --framework.")
    ] = 1

    # The tasks' environment.
    setup: Annotated[
        tuple[str, ...], Option(TEXTS, "A line of bash to run on each node, before its tasks.")
    ] = ()
    env: Annotated[tuple[tuple[str, str], ...], Option(VARIABLES, "NAME=VALUE for the tasks.")] = ()
    container: Annotated[str, Option(TEXT, "An Apptainer or Singularity image for the tasks.")] = ""
    container_mount: Annotated[
        tuple[str, ...], Option(TEXTS, "SOURCE[:TARGET[:ro]]: a further folder for the container.")
    ] = ()

    # Recovery.
    checkpoint: Annotated[
        str, Option(TEXT, "A glob that matches the checkpoints. Unset: anything in train/.")
    ] = ""
    checkpoint_marker: Annotated[
        str, Option(NAME_IN_FOLDER, "A checkpoint folder counts only if it holds this file.")
    ] = ""
    resume_arg: Annotated[
        tuple[str, ...], Option(OPTIONS, "A word to append only when there is a checkpoint.")
    ] = ()
    max_restarts: Annotated[
        int, Option(whole(0), "Restarts of all tasks inside the allocation.")
    ] = 0
    max_worker_restarts: Annotated[
        int, Option(whole(0), "Times that each worker may restart alone, while the rest train on.")
    ] = 0
    spare_nodes: Annotated[
        int, Option(whole(0, 10_000), "Further nodes that take over from a lost or unhealthy one.")
    ] = 0
    min_nodes: Annotated[
        int | None, Option(whole(), "With no spare left, go on while this many nodes remain.")
    ] = None
    hold: Annotated[
        float, Option(seconds(0), "After the last failure, seconds to wait for `psboot restart`.")
    ] = 0
    max_requeues: Annotated[
        int,
        Option(
            whole(0), "With --detach: requeues after a time limit or lost node.", is_derived=True
        ),
    ] = 0
    max_jobs: Annotated[
        int, Option(whole(1, 10_000), "With --detach: go on in up to this many jobs, one by one.")
    ] = 1
    stop_signal: Annotated[str, Option(SIGNAL, "The signal that asks workers to stop.")] = "SIGTERM"
    grace: Annotated[float, Option(seconds(0), "Seconds from the stop signal to SIGKILL.")] = 20
    warn_before: Annotated[
        float | None, Option(seconds(1), "With --detach: stop this long before the time limit.")
    ] = None
    node_timeout: Annotated[
        float, Option(seconds(1), "Seconds of silence after which a node is lost.")
    ] = 15
    hang_timeout: Annotated[
        float | None,
        Option(
            seconds(0, zero_is_off=True), "Seconds without output or progress that mean a hang."
        ),
    ] = None
    on_end: Annotated[str, Option(TEXT, "A line of bash to run once, when the run has ended.")] = ""

    # Tuning.
    preload: Annotated[
        tuple[str, ...],
        Option(
            MODULES,
            "Modules that each node imports once, before forking its tasks; or auto.",
            is_derived=True,
        ),
    ] = ()
    bind: Annotated[bool, Option(SWITCH, "Bind each worker to its GPU's CPUs and memory node.")] = (
        True
    )
    jemalloc: Annotated[bool, Option(SWITCH, "Preload jemalloc in the tasks.")] = False
    stage: Annotated[
        tuple[str, ...], Option(TEXTS, "A file or folder to copy to each node's own disk.")
    ] = ()
    stage_dir: Annotated[
        str, Option(FOLDER, "Where --stage copies go. Unset: the node's temp folder.")
    ] = ""
    base_seed: Annotated[
        int, Option(whole(0), "A worker's seed is (base_seed + rank) * seed_stride.")
    ] = 0
    seed_stride: Annotated[int, Option(whole(0), "See --base_seed.")] = 1

    # Worked out by the launcher.
    submission: str = ""
    format: int = FORMAT
    in_allocation: bool = False
    # The high end of `--num_nodes LOW-HIGH`. `num_nodes` is the low end until the nodes are known.
    max_nodes: int | None = None
    # The id of the run's first submission. Use `run_id`, since this is empty in that one.
    first_id: str = ""
    # The CUDA_VISIBLE_DEVICES entries of each node of the local backend.
    local_gpus: tuple[tuple[str, ...], ...] = ()
    use_gpus: bool = True
    # psboot set `gres` only to get nodes with GPUs, so the run uses all GPUs that the job holds.
    takes_all_gpus: bool = False
    # The site enforces limits on jobs.
    has_limits: bool = False
    # psboot could read the job's limits, and no submit filter can change them.
    knows_limits: bool = False
    # psboot has added to the request, and will take that back if the job is over a limit.
    may_shrink: bool = False
    # After a larger request has met a limit: that job's QOS, or "" if its limits are of no help.
    limiting_qos: str | None = None
    # The site's Slurm lists no GPUs, so a job with a whole node may use all cards on that node.
    has_unlisted_gpus: bool = False
    # The site ends a whole step when one of its processes is out of memory, unless told not to.
    has_oom_kill_step: bool = False
    # The order of the nodes, from $SLURM_HOSTFILE.
    node_order: tuple[str, ...] = ()
    # The Slurm options of the job's second component, if --ps_nodes needs one.
    ps_options: tuple[str, ...] = ()
    # The launcher's folder, if it goes through a symlink that Slurm would resolve.
    linked_folder: str = ""
    # Each trial is a cluster of `framework`, rather than one process without framework variables.
    has_cluster_trials: bool = False
    # The run is a `psboot.Executor`: each slot holds a worker that waits for calls.
    is_executor: bool = False
    # At the time limit, trainers that handle this signal get it in place of the stop signal.
    deadline_signal: str = ""
    # The well-known libraries that the command's script imports, and the framework they point to.
    libraries: tuple[str, ...] = ()
    likely_framework: str = ""
    # The cluster flags, of any spelling, that the script seems to define.
    defined_flags: tuple[str, ...] = ()
    # The options that the user or the site has set, as opposed to those that psboot filled in.
    asked: tuple[str, ...] = ()
    # The host that the launcher ran on.
    login: str = ""
    python: str = "python"
    work_dir: str = "."
    # Under --snapshot: the tree that was copied, and the swept values that trials get in another form.
    snapshot_root: str = ""
    # How many folders above that tree get links to their real entries.
    snapshot_levels: int = 0
    swept_paths: tuple[tuple[str, str], ...] = ()
    # The command and trainer flags as typed, to compare when a run is continued.
    given: tuple[str, ...] = ()
    # The file time of a train/result.json that another command has written.
    earlier_result_time: int = 0
    command: tuple[str, ...] = ()
    trainer_flags: tuple[str, ...] = ()
    predecessor: Predecessor | None = None

    @property
    def is_local(self) -> bool:
        return self.backend == "local"

    @property
    def stays_on_loopback(self) -> bool:
        """Tell whether all tasks are on one host, so that their servers need no other interface."""
        return (self.is_local or self.all_nodes == 1) and not self.open_ports

    @property
    def swept_names(self) -> list[str]:
        return [*(self.sweep_file.names if self.sweep_file else ()), *(a.name for a in self.sweep)]

    def passed_to_trial(self, value: str) -> str:
        return next((path for swept, path in self.swept_paths if swept == value), value)

    @property
    def gpus_of_services(self) -> list[int]:
        """Return how many GPUs each service gets."""
        return [dict(self.service_gpus).get(service.name, 0) for service in self.service]

    @property
    def trial_count(self) -> int:
        grid = grid_size(self.sweep)
        return len(self.sweep_file.rows) * (grid or 1) if self.sweep_file else grid

    @property
    def worker_nodes(self) -> int:
        """Count the nodes that can hold workers. They come first in the run's order."""
        return self.num_nodes + self.spare_nodes

    @property
    def all_nodes(self) -> int:
        return self.worker_nodes + self.ps_nodes

    @property
    def fewest_nodes(self) -> int:
        return self.min_nodes or self.num_nodes

    @property
    def survives_node_loss(self) -> bool:
        may_have_more = bool(self.min_nodes and self.max_nodes)
        return may_have_more or self.fewest_nodes < self.worker_nodes

    @property
    def run_id(self) -> str:
        """Return an id that lasts over all submissions of the run."""
        return self.first_id or self.submission[-12:]

    def on_nodes(self, names: Sequence[str]) -> "Settings":
        """Return the settings for a job that has got these nodes, from a range of counts."""
        if not self.max_nodes:
            return self
        return replace(self, num_nodes=len(names) - self.spare_nodes - self.ps_nodes)

    @property
    def further_jobs(self) -> int:
        """Return how often the run may go on after a time limit or a lost node."""
        return self.max_jobs - 1 if self.max_jobs > 1 else self.max_requeues

    def launch_name(self, job_id: str, restarts: int) -> str:
        """Name one stay on the nodes. `restarts` is how often Slurm has requeued that job."""
        return f"{self.submission}.{f'{job_id}.' * (self.max_jobs > 1)}{restarts}"

    @property
    def breakpoint_timeout(self) -> float:
        """Return how long a task may wait in `breakpoint()` with nobody attached."""
        if self.hang_timeout:
            return max(self.hang_timeout, MIN_PATIENCE_SECONDS)
        return self.ready_timeout if self.detach else float("inf")

    @property
    def heartbeat_interval(self) -> float:
        usual = min(self.node_timeout / 7, (self.hang_timeout or 8) / 4)
        # A heartbeat costs the coordinator 0.4 ms, so thousands of nodes send them less often.
        return max(usual, min(self.all_nodes / 800, self.node_timeout / 3))
