"""Every option of a run, declared once.

A field with an `Option` is a flag, an API keyword and a Hydra field. It is also stored in
meta/settings.json, so a new one needs a default, and a change to an old one needs a migration.
"""

from typing import Annotated

from msgspec import Struct

from psboot.spec.grid import Axis, parse_axes
from psboot.spec.options import Option
from psboot.spec.sidecars import SERVICE_GPUS, SERVICE_READINESS, SERVICES, SIDECARS, Sidecar
from psboot.spec.trial_file import TRIAL_FILE, TrialTable
from psboot.spec.value_types import (
    COMMAND,
    COUNT_OR_ALL,
    FOLDER,
    HANG_TIMEOUT,
    MODULES,
    NAME_IN_FOLDER,
    NAMES,
    NODE_COUNT,
    OPTIONS,
    PORT_RANGE,
    PROGRESS_PATTERN,
    READINESS,
    RUN_NAMES,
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

MAX_JOBS = 10_000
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


class _Named(Resources, frozen=True):
    """The one option that has no default."""

    run_name: Annotated[
        str, Option(TEXT, "Job and folder name. Used again, it continues that run.")
    ]


class Options(_Named, frozen=True, kw_only=True):
    """What the user can type for a run."""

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
        tuple[str, ...], Option(RUN_NAMES, "With --detach: start when that run has succeeded.")
    ] = ()
    dry_run: Annotated[bool, Option(SWITCH, "Print what would be submitted and started.")] = False
    snapshot: Annotated[
        bool, Option(SWITCH, "Run from a copy of the code taken at submission.")
    ] = False
    ssh: Annotated[str, Option(TEXT, "HOST:FOLDER: do it on that cluster, in that folder.")] = ""
    ssh_python: Annotated[
        str, Option(TEXT, "The Python there that has psboot. Unset: that of FOLDER/.venv.")
    ] = ""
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
    service_ready: Annotated[
        tuple[tuple[str, str], ...],
        Option(SERVICE_READINESS, "NAME=HOW: ready by its port, http:/PATH, log:REGEX or notify."),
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
    unattended: Annotated[
        bool, Option(SWITCH, "All that a long run needs: detach, chain jobs, recover by cause.")
    ] = False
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
        int, Option(whole(1, MAX_JOBS), "With --detach: go on in up to this many jobs, one by one.")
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
        Option(HANG_TIMEOUT, "Seconds of silence that mean a hang, or auto to go by the steps."),
    ] = None
    on_end: Annotated[str, Option(TEXT, "A line of bash to run once, when the run has ended.")] = ""

    # Watching the training.
    progress: Annotated[
        str, Option(PROGRESS_PATTERN, "A regex with the groups step, total and any metrics.")
    ] = ""
    on_alert: Annotated[str, Option(TEXT, "A line of bash to run for each alert.")] = ""

    # Tuning.
    preload: Annotated[
        tuple[str, ...],
        Option(
            MODULES,
            "Modules that each node imports once, before forking its tasks. Unset: auto.",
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
