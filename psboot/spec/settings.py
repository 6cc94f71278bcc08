"""The plan of one submission, as the launcher stores it and the nodes read it."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from psboot.base import laptop
from psboot.spec.grid import grid_size
from psboot.spec.run_options import Options

FORMAT = 2
# However short --hang_timeout is, a person gets this long to attach, and a preload to finish.
MIN_PATIENCE_SECONDS = 20
# The coordinator has one core for the messages of all nodes.
_MOST_HEARTBEATS_PER_SECOND, _REPORTS_PER_SECOND = 800, 200


class Predecessor(Struct, frozen=True):
    """A submission that `--after` waits for."""

    run_dir: str
    submission: str
    # It was not detached, so its job exits with its agents' status, not with the run's outcome.
    is_attached: bool = False
    # It may go on in further jobs, so the end of a job is not the end of the run.
    is_chain: bool = False


class Settings(Options, frozen=True):
    """The checked options, and what the launcher has worked out from them."""

    run_dir: str
    submission: str = ""
    format: int = FORMAT
    # The stored fields that only the run's backend knows.
    backend_fields: tuple[tuple[str, Any], ...] = ()
    # The run waits in a queue for a job that is its alone.
    has_own_job: bool = False
    # The high end of `--num_nodes LOW-HIGH`. `num_nodes` is the low end until the nodes are known.
    max_nodes: int | None = None
    # Under `--hang_timeout auto`, `hang_timeout` is only the floor of a limit that is learnt.
    learns_hang_timeout: bool = False
    # Under --unattended without --max_restarts: an attempt that has saved earns a restart.
    restarts_by_cause: bool = False
    # The id of the run's first submission. Use `run_id`, since this is empty in that one.
    first_id: str = ""
    # The CUDA_VISIBLE_DEVICES entries of each node, if all nodes are on one host.
    local_gpus: tuple[tuple[str, ...], ...] = ()
    use_gpus: bool = True
    # The launcher's folder, if it goes through a symlink that Slurm would resolve.
    linked_folder: str = ""
    # Each trial is a cluster of `framework`, rather than one process without framework variables.
    has_cluster_trials: bool = False
    # The run is a `psboot.Executor`: each slot holds a worker that waits for calls.
    is_executor: bool = False
    # For an Executor: the kind and the target of the calling program, as in `PythonCommand`.
    callers_script: tuple[str, ...] = ()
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
    # If the code came from a laptop: its names for the cluster and for the submission, and whether
    # it follows the run.
    ssh_host: str = ""
    laptop_token: str = ""
    is_followed: bool = False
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
    predecessors: tuple[Predecessor, ...] = ()

    @property
    def on_one_host(self) -> bool:
        """Tell whether the nodes are only processes, which share one host's ports and CPUs."""
        return bool(self.local_gpus)

    @property
    def stays_on_loopback(self) -> bool:
        """Tell whether all tasks are on one host, so that their servers need no other interface."""
        return (self.on_one_host or self.all_nodes == 1) and not self.open_ports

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

    def verb_command(self, verb: str) -> str:
        """Return what to type, in the run's working folder, to use a verb on it."""
        import shlex  # Agents have no use for it.

        base = ["--base_folder", self.base_folder] if "base_folder" in self.asked else []
        ssh = laptop.served.typed_flags if laptop.served else ()
        return shlex.join(["psboot", verb, self.run_name, *base, *ssh])

    def role_command(self, role: str) -> list[str]:
        """Return the command that runs psboot in one of its internal roles for this submission."""
        run = ["--run_dir", self.run_dir, "--submission", self.submission]
        return [self.python, "-m", "psboot", "--role", role, *run]

    @property
    def breakpoint_timeout(self) -> float:
        """Return how long a task may wait in `breakpoint()` with nobody attached."""
        if self.hang_timeout:
            return max(self.hang_timeout, MIN_PATIENCE_SECONDS)
        return self.ready_timeout if self.detach else float("inf")

    @property
    def report_interval(self) -> float:
        """Return the least time between a node's reports of use, which grows with the run."""
        return self.all_nodes / _REPORTS_PER_SECOND

    @property
    def usual_node_timeout(self) -> float:
        """Return the default, which in a large run allows for three of its rarer heartbeats."""
        nodes = max(self.all_nodes, self.max_nodes or 0)
        return max(self.node_timeout, round(3 * nodes / _MOST_HEARTBEATS_PER_SECOND))

    @property
    def heartbeat_interval(self) -> float:
        usual = min(self.node_timeout / 7, (self.hang_timeout or 8) / 4)
        # A heartbeat costs the coordinator 0.4 ms, so thousands of nodes send them less often.
        return max(usual, min(self.all_nodes / _MOST_HEARTBEATS_PER_SECOND, self.node_timeout / 3))
