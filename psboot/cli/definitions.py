"""psboot's flags. They live apart from absl's global ones, which belong to the trainer."""

from absl import flags

from psboot.plan.frameworks import FRAMEWORKS


class FlagSet:
    """absl flag definitions, in the order that help lists them."""

    def __init__(self) -> None:
        self.values = flags.FlagValues()

    def text(self, name: str, default: str | None, meaning: str) -> None:
        flags.DEFINE_string(name, default, meaning, flag_values=self.values, module_name=__name__)

    def texts(self, name: str, meaning: str) -> None:
        flags.DEFINE_multi_string(name, [], meaning, flag_values=self.values, module_name=__name__)

    def names(self, name: str, meaning: str) -> None:
        flags.DEFINE_list(name, None, meaning, flag_values=self.values, module_name=__name__)

    def switch(self, name: str, meaning: str, *, default: bool = False) -> None:
        flags.DEFINE_boolean(name, default, meaning, flag_values=self.values, module_name=__name__)

    def choice(self, name: str, choices: list[str], meaning: str) -> None:
        flag = flags.EnumFlag(name, choices[0], meaning, choices)
        flags.DEFINE_flag(flag, self.values, __name__)

    def number(
        self, name: str, default: int | None, meaning: str, least: int = 1, most: int | None = None
    ) -> None:
        parser, serializer = flags.IntegerParser(least, most), flags.ArgumentSerializer[int]()
        flags.DEFINE(parser, name, default, meaning, self.values, serializer, __name__)

    def seconds(self, name: str, default: float | None, meaning: str, least: float = 0.01) -> None:
        parser, serializer = _Seconds(least), flags.ArgumentSerializer[float]()
        flags.DEFINE(parser, name, default, meaning, self.values, serializer, __name__)


class _Seconds(flags.FloatParser):
    def is_outside_bounds(self, val: float) -> bool:
        return not (self.lower_bound or 0) <= val < 1e9  # Also true for nan.


def add_base_folder(into: FlagSet) -> None:
    into.text("base_folder", "./runs", "Where run folders go; all nodes must share it.")


def add_resources(into: FlagSet) -> None:
    into.choice("backend", ["auto", "slurm", "local"], "Where the nodes run.")
    into.number("num_nodes", 1, "Nodes to run on.", most=100_000)
    into.text("gres", None, "Per node, as gpu:2 or none. Unset: the GPUs that every node has.")
    into.text("partition", None, "Slurm partition. Unset: the default one, if it has GPUs.")
    into.text("account", None, "Slurm account.")
    into.text("qos", None, "Slurm quality of service.")
    into.text("time", None, "Time limit, in Slurm's syntax.")
    into.text("constraint", None, "Slurm node features.")
    into.text("mem", None, "Memory per node, in Slurm's syntax.")
    into.number("cpus_per_node", None, "CPUs per node.")
    into.switch("exclusive", "Take whole nodes, with all their CPUs and memory.", default=True)
    into.texts("slurm_arg", "Any other Slurm option, as is.")
    into.text("host_suffix", None, "Added to host names in the cluster spec, as -ib.")


def launcher_flags() -> FlagSet:
    own = FlagSet()
    own.text("run_name", None, "Job and folder name. Used again, it continues that run.")
    own.switch("resume", "Continue a run although its command or trainer flags changed.")
    add_base_folder(own)
    own.choice("role", ["launcher", "node"], "The launcher starts itself on each node as `node`.")
    add_resources(own)
    own.switch("detach", "Submit with sbatch, print the job id and return.")
    own.switch("dry_run", "Print what would be submitted and started.")
    _add_tasks(own)
    _add_recovery(own)
    _add_tuning(own)
    return own


def _add_tasks(own: FlagSet) -> None:
    own.choice("framework", list(FRAMEWORKS), "Which tasks run, and what they are told.")
    own.number("num_ps", 1, "Parameter servers, round-robin from the first node.", most=10_000)
    own.number("workers_per_node", None, "Unset: one per GPU, or 1 without GPUs.", most=1024)
    own.text("gpus_per_worker", "1", "A number, or all for one process per node.")
    own.number("ps_port", None, "Exact first ps port. Unset: free from 2220.", 1024, 65535)
    own.number(
        "worker_port_min", None, "Exact first worker port. Unset: free from 2221.", 1024, 65535
    )
    own.text("network_interface", None, "The interface for NCCL and gloo.")
    own.names("flag_modules", "Python modules that define the trainer's absl flags.")
    own.switch("append_flags", "Under tf_ps, append the cluster flags.", default=True)
    own.switch("synchronous", "Hold the chief until every other task is ready.")
    own.text("ready", "server", "What ready means: server, log:REGEX or notify.")
    own.seconds("ready_timeout", 600, "Seconds for nodes to join, and for tasks to be ready.")
    own.seconds("gpu_log_interval", 10, "Seconds between GPU samples.")
    own.texts("sweep", "NAME=V1,V2: run the grid as trials over all GPUs.")
    own.number("jobs_per_gpu", 1, "Trials that share a GPU.", most=1024)


def _add_recovery(own: FlagSet) -> None:
    own.number("max_restarts", 0, "Restarts of all tasks inside the allocation.", least=0)
    own.number("max_requeues", None, "With --detach: requeues after a time limit or lost node.", 0)
    own.text("stop_signal", "TERM", "The signal that asks workers to stop.")
    own.seconds("grace", 20, "Seconds from the stop signal to SIGKILL.", least=0)
    own.seconds("warn_before", None, "With --detach: stop this long before the time limit.", 1)
    own.seconds("node_timeout", 15, "Seconds of silence after which a node is lost.", least=1)
    own.seconds("hang_timeout", None, "Seconds without output or progress that mean a hang.", 0)


def _add_tuning(own: FlagSet) -> None:
    own.switch("bind", "Bind each worker to its GPU's CPUs and memory node.", default=True)
    own.switch("jemalloc", "Preload jemalloc in the tasks.")
    own.texts("stage", "A file or folder to copy to each node's own disk.")
    own.text("stage_dir", None, "Where --stage copies go. Unset: the node's temp folder.")
    own.number("base_seed", 0, "A worker's seed is (base_seed + rank) * seed_stride.", least=0)
    own.number("seed_stride", 1, "See --base_seed.", least=0)
    own.switch("snapshot", "Run from a copy of the code taken at submission.")
    own.names("preload", "Modules that each node imports once, before forking its tasks.")
