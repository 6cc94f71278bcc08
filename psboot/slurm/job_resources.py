"""Reads from scontrol which GPUs and other resources a running job holds on each node."""

import bisect
import os
import re

from msgspec import Struct
from msgspec.structs import replace

from psboot.slurm import hostlist
from psboot.slurm.commands import SlurmError, fields
from psboot.slurm.gres import gpu_count, items
from psboot.slurm.jobs import Job

_NODES = re.compile(r" Nodes=(\S+) CPU_IDs=\S* Mem=\S* GRES(?:_IDX)?=(\S*)")
_MAX_GPUS_PER_NODE = 64


class JobResources(Struct, frozen=True):
    """The resources of one job, or of one component of a heterogeneous job."""

    is_running: bool
    uid: int | None
    # The GPU count of each node, in Slurm's node order.
    gpus: dict[str, int]
    # The GPUs that the job requested, or 0. On whole nodes it can hold more than that.
    asked_per_node: int
    asked_in_all: int
    # The other GRES that it requested on each node, such as `nvme:100`.
    other_gres: tuple[str, ...]
    has_whole_nodes: bool
    partition: str = ""


def read_job_resources(job: Job) -> JobResources:
    """Ask Slurm what a job holds. Raises SlurmError."""
    try:
        return parse_job_resources(job.describe("--details") or "")
    except SlurmError as error:
        if error.unanswered:
            raise
    # Without the details, find the GPU count by trying steps. Slurm 22.05's scontrol crashes on
    # them where PrivateData hides the nodes.
    held = parse_job_resources(job.describe() or "")
    if not (held.is_running and held.uid == os.geteuid()):
        return held
    gpus = held.asked_per_node
    if held.has_whole_nodes or not gpus:
        size = (f"--nodes={len(held.gpus)}", f"--ntasks={len(held.gpus)}")
        gpus += bisect.bisect_left(
            range(gpus + 1, _MAX_GPUS_PER_NODE + 1),
            True,  # noqa: FBT003
            key=lambda count: not job.takes_step(*size, f"--gres=gpu:{count}"),
        )
    return replace(held, gpus=dict.fromkeys(held.gpus, gpus))


def parse_job_resources(line: str) -> JobResources:
    """Read a line of `scontrol --oneliner --details show job`."""
    record = fields(line)
    counts = {
        n: gpu_count(gres) for nodes, gres in _NODES.findall(line) for n in hostlist.expand(nodes)
    }
    node_list = record.get("NodeList", "")
    nodes = hostlist.expand(node_list) if node_list not in ("", "(null)") else []
    per_node = record.get("TresPerNode", "")
    uid = re.search(r"\(([0-9]+)\)$", record.get("UserId", ""))
    return JobResources(
        record.get("JobState") in ("RUNNING", "CONFIGURING", "SUSPENDED", "RESIZING"),
        int(uid[1]) if uid else None,
        {node: counts.get(node, 0) for node in nodes},
        gpu_count(per_node),
        gpu_count(record.get("TresPerJob", "")),
        tuple(":".join(item) for item in items(per_node) if item[0] != "gpu"),
        # From Slurm 26.05, a shared job says OverSubscribe=NO too, and this new field tells.
        record["Exclusive"] in ("NODE", "TOPO")
        if "Exclusive" in record
        else record.get("OverSubscribe") == "NO",
        record.get("Partition", ""),
    )
