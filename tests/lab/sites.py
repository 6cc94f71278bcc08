"""Kinds of Slurm site, and what `--num_nodes 4` must get on each. docs/sites.md lists them."""

from typing import NamedTuple

from tests.lab.hosts import Host

NODES = 4
_MEMORY = ("--conf", "SelectTypeParameters=CR_Core_Memory")


def _forbidding(condition: str) -> tuple[str, str]:
    return "--job-submit", f'if {condition} then slurm.log_user("Not here.") return slurm.ERROR end'


def _routing(partition: str) -> tuple[str, str]:
    route = f'if job.tres_per_node then job.partition = "{partition}" end'
    return "--job-submit", f"if job.partition then return slurm.ERROR end {route}"


class Site(NamedTuple):
    """A lab's configuration, and the resources that each of the job's nodes must get there."""

    options: tuple[str, ...] = ()
    gpus: str = "2,2,2,2"
    cpus: tuple[int, ...] = (8, 8, 8, 8)
    # The memory for each node, if the site's Slurm accounts for memory.
    megabytes: int | None = None
    # The variable that pins a worker.
    pin: str = "CUDA_VISIBLE_DEVICES"
    # The sbatch options with which a user would ask for the same resources.
    header: str = "--exclusive --gres=gpu:2"
    env: tuple[tuple[str, str], ...] = ()
    # Shell code that takes the place of Slurm's commands. $real is the command itself.
    wrappers: tuple[tuple[str, str], ...] = ()

    @property
    def gpu_counts(self) -> list[int]:
        return [count for count in map(int, self.gpus.split(",")) if count][:NODES]

    def shell_of(self, host: Host) -> dict[str, str]:
        """Install the wrappers, and return the variables of a user's shell."""
        host.stand_in(**dict(self.wrappers))
        return dict(self.env)


_CPU_DEFAULT = ("--conf", "PartitionName=cpu Nodes=gpu05 Default=YES")
SITES = {
    "Nodes that are all alike": Site(_MEMORY, megabytes=16000),
    "Uneven nodes": Site(("--cpus", "4,16,8"), "1,3,2,2", (4, 16, 8, 8), header="--exclusive"),
    "CPU nodes in the GPU partition": Site(gpus="2,0,2,2,2"),
    "A default partition without GPUs": Site(
        _CPU_DEFAULT, "2,2,2,2,0", header="-pgpu --exclusive --gres=gpu:2"
    ),
    "GPUs without GRES": Site(("--cards", "unlisted"), header="--exclusive"),
    "AMD cards": Site(("--cards", "amd"), pin="ROCR_VISIBLE_DEVICES"),
    "AMD cards, with every vendor's variable set": Site(
        ("--cards", "amd-default"), pin="ROCR_VISIBLE_DEVICES"
    ),
    "Intel cards": Site(("--cards", "intel"), pin="ZE_AFFINITY_MASK"),
    "A filter that wants the GPU's type": Site(
        ("--cards", "typed", *_forbidding('not string.find(job.tres_per_node or "", "a100")')),
        header="--exclusive --gres=gpu:a100:2",
    ),
    "A filter that forbids `--mem`": Site(
        (*_MEMORY, "--partition", "DefMemPerCPU=1500", *_forbidding("job.min_mem_per_node")),
        megabytes=12000,
    ),
    "A filter that forbids `--exclusive`": Site(
        _forbidding("job.shared == 0"), header="-c8 --gres=gpu:2"
    ),
    "A filter that picks the partition": Site(
        (*_CPU_DEFAULT, "--conf", "PartitionName=other Nodes=ALL", *_routing("gpu")), "2,2,2,2,0"
    ),
    "A hidden partition": Site(
        ("--partition", "Hidden=YES", *_CPU_DEFAULT, *_routing("gpu")),
        "2,2,2,2,0",
    ),
    "`PrivateData=nodes,partitions`": Site(
        ("--conf", "PrivateData=nodes,partitions"),
    ),
    "`MaxMemPerCPU`": Site(
        (*_MEMORY, "--partition", "DefMemPerCPU=500 MaxMemPerCPU=1000"),
        megabytes=8000,
        header="--exclusive --gres=gpu:2 --mem-per-cpu=1000",
    ),
    "`MaxMemPerNode`": Site(
        (*_MEMORY, "--partition", "DefMemPerCPU=500 MaxMemPerNode=9000"),
        megabytes=9000,
        header="--exclusive --gres=gpu:2 --mem=9000",
    ),
    "`MaxCPUsPerNode`": Site(
        ("--partition", "MaxCPUsPerNode=6"), cpus=(6,) * 4, header="-c6 --gres=gpu:2"
    ),
    "Cores kept for the system": Site(
        ("--node", "CoreSpecCount=2", "--conf", "TaskPlugin=task/none"), cpus=(6,) * 4
    ),
    "Partition and account in the environment": Site(
        (
            *_CPU_DEFAULT,
            "--conf",
            "PartitionName=other Nodes=ALL",
            *_forbidding('job.account ~= "lab"'),
        ),
        "2,2,2,2,0",
        env=(("SBATCH_PARTITION", "other"), ("SBATCH_ACCOUNT", "lab")),
    ),
    "A wrapper round sbatch": Site(
        wrappers=(
            (
                "sbatch",
                'echo 120; job=$($real "$@") || exit; [ -z "$job" ] || echo "Submitted batch job $job"; echo 7',
            ),
        )
    ),
    "Node names that do not resolve": Site(("--by-address",)),
}
