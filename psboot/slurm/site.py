"""What this site's Slurm has: whether it is there, its partitions and their nodes."""

import os
import re
import shutil
from collections.abc import Mapping, Sequence

from msgspec import Struct

from psboot.slurm.commands import TIMEOUT, SlurmError, ask, fields

_CONFIGURATIONS = (
    "/etc/slurm/slurm.conf",
    "/etc/slurm-llnl/slurm.conf",
    "/usr/local/etc/slurm.conf",
    "/run/slurm/conf/slurm.conf",
)


class NodeKind(Struct, frozen=True):
    """Nodes of one partition that look alike."""

    partition: str
    is_default: bool
    gpus: int
    cpus: int
    nodes: str


def configuration(environ: Mapping[str, str]) -> str | None:
    """Return what shows that a cluster is configured here, if anything does."""
    for name in ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JOB_ID"):
        if environ.get(name):
            return f"${name}"
    return next(filter(os.path.exists, _CONFIGURATIONS), None)


def has_client() -> bool:
    return shutil.which("srun") is not None


def cluster_name() -> str:
    """Return the name of the cluster that this host belongs to."""
    match = re.search(r"^ClusterName *= *(\S+)", ask(["scontrol", "show", "config"]), re.MULTILINE)
    return match[1] if match else ""


def cluster_name_if_known() -> str:
    try:
        return cluster_name()
    except SlurmError:
        return ""


def node_kinds(cluster_options: Sequence[str] = ()) -> list[NodeKind]:
    query = ["sinfo", *cluster_options, "--all", "--noheader", "--exact", "--format=%P|%G|%c|%N"]
    return parse_node_kinds(ask(query))


def parse_node_kinds(output: str) -> list[NodeKind]:
    kinds = []
    for line in output.splitlines():
        match line.strip().split("|"):
            case [partition, gres, cpus, nodes] if nodes:
                name, count = partition.removesuffix("*"), int(cpus.rstrip("+"))
                kinds.append(NodeKind(name, name != partition, gpu_count(gres), count, nodes))
    return kinds


def gpu_count(gres: str) -> int:
    """Count the GPUs in text such as `gpu:a100:4(S:0-1),shard:8` or `gpu`."""
    count = 0
    for item in re.sub(r"\([^)]*\)", "", gres).split(","):
        name, *rest = item.removeprefix("gres/").removeprefix("gres:").split(":")
        if name == "gpu":
            count += int(rest[-1]) if rest and rest[-1].isdecimal() else 1
    return count


def node_records(nodes: str, timeout: float = TIMEOUT) -> dict[str, dict[str, str]]:
    output = ask(["scontrol", "--oneliner", "show", "node", nodes], timeout=timeout)
    records = map(fields, output.splitlines())
    return {record["NodeName"]: record for record in records if "NodeName" in record}


def usable_cpus(kinds: Sequence[NodeKind]) -> int:
    """Return the CPUs that a job can have on every such node, less those the site keeps back."""
    records = node_records(",".join(kind.nodes for kind in kinds)).values()
    return min((int(record.get("CPUEfctv") or record["CPUTot"]) for record in records), default=1)
