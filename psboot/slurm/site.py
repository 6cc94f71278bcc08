"""Reads the cluster's configuration, partitions and nodes from scontrol and sinfo.

A site may hide any of these, and its submit filters can override them.
"""

import functools
import os
import re
import shutil
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from msgspec import Struct

from psboot.slurm.commands import SlurmError, ask, fields
from psboot.slurm.durations import parse_duration
from psboot.slurm.gres import gpu_count

_CONFIG_PATHS = (
    "/etc/slurm/slurm.conf",
    "/etc/slurm-llnl/slurm.conf",
    "/usr/local/etc/slurm.conf",
    "/run/slurm/conf/slurm.conf",
)


_NODE_KINDS_QUERY = ("sinfo", "--all", "--noheader", "--exact", "--format=%P|%G|%c|%m|%D|%T|%N")
_AVAILABLE = re.compile(r"(idle|alloc|mix|comp|plan|resv|reserved|block)\w*[+~#%!^@-]*")


class NodeKind(Struct, frozen=True):
    """A group of nodes in one partition with the same resources and state."""

    partition: str
    is_default: bool
    gres: str
    cpus: int
    megabytes: int
    count: int
    state: str
    nodes: str

    @property
    def gpus(self) -> int:
        return gpu_count(self.gres)

    @property
    def is_available(self) -> bool:
        """Tell whether jobs can start there with no help from the admins."""
        return bool(_AVAILABLE.fullmatch(self.state))


class Site(Struct, frozen=True):
    """A cluster's configuration, partitions and nodes, under Slurm's key names."""

    config: Mapping[str, str] = {}
    partitions: Mapping[str, Mapping[str, str]] = {}
    kinds: Sequence[NodeKind] = ()

    @property
    def name(self) -> str:
        return self.config.get("ClusterName", "")

    @property
    def default_partition(self) -> str | None:
        named = (name for name, record in self.partitions.items() if record.get("Default") == "YES")
        return next(named, next((kind.partition for kind in self.kinds if kind.is_default), None))

    @property
    def lists_no_gpus(self) -> bool:
        """Tell whether Slurm is known to have no GPU GRES anywhere."""
        if self.kinds and "nodes" not in self.config.get("PrivateData", ""):
            return not any(kind.gpus for kind in self.kinds)
        return "GresTypes" in self.config and "gpu" not in self.config["GresTypes"].split(",")

    @property
    def enforces_limits(self) -> bool:
        return bool(re.search("limits|safe|all", self.config.get("AccountingStorageEnforce", "")))

    @property
    def has_submit_filter(self) -> bool:
        return self.config.get("JobSubmitPlugins", "(null)") != "(null)"

    @property
    def has_oom_kill_step(self) -> bool:
        return "oomkillstep" in self.config.get("TaskPluginParam", "").lower()

    def kinds_in(self, partitions: Sequence[str]) -> list[NodeKind]:
        return [kind for kind in self.kinds if kind.partition in partitions]

    def partition_limits(self, partitions: Sequence[str], key: str) -> list[int | None]:
        """Return each partition's limit `key`, or else the cluster's. None means no limit."""
        limits: list[int | None] = []
        for name in partitions or [""]:
            texts = (self.partitions.get(name, {}).get(key, ""), self.config.get(key, ""))
            if key == "MaxTime":
                limits.append(parse_duration(texts[0] or "0"))
            else:
                limits.append(_positive(texts[0]) or _positive(texts[1]))
        return limits

    def memory(self, partitions: Sequence[str], kind: str) -> tuple[int | None, int | None]:
        """Return the lowest `Max` or `Def` (the `kind`) megabytes per CPU, and per node.

        Slurm stores the two in one value, so setting either on a partition replaces both of the
        cluster's.
        """
        per_partition = []
        for name in partitions or [""]:
            pairs = (
                [_positive(record.get(f"{kind}MemPer{unit}", "")) for unit in ("CPU", "Node")]
                for record in (self.partitions.get(name, {}), self.config)
            )
            per_partition.append(next(filter(any, pairs), [None, None]))
        per_cpu, per_node = (
            min(filter(None, values), default=None) for values in zip(*per_partition, strict=True)
        )
        return per_cpu, per_node

    def tightest(self, partitions: Sequence[str], key: str) -> int | None:
        return min(filter(None, self.partition_limits(partitions, key)), default=None)


def _positive(text: str) -> int | None:
    return int(text) or None if text.isdecimal() else None


def configuration(environ: Mapping[str, str]) -> str | None:
    """Return the variable or file that shows that Slurm is configured here, if there is one."""
    for name in ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JOB_ID"):
        if environ.get(name):
            return f"${name}"
    return next(filter(os.path.exists, _CONFIG_PATHS), None)


def has_client() -> bool:
    return shutil.which("srun") is not None


def read_site(cluster: str = "") -> Site:
    """Query the site. Parts that Slurm hides stay empty. Raises SlurmError if it is unreachable."""
    queries = (
        ("scontrol", "show", "config"),
        ("scontrol", "-a", "-o", "show", "partition"),
        _NODE_KINDS_QUERY,
    )
    with ThreadPoolExecutor() as pool:
        return parse_site(*pool.map(lambda query: _ask_or_empty(query, cluster), queries))


def parse_site(config: str, partitions: str, kinds: str) -> Site:
    records = map(fields, partitions.splitlines())
    by_name = {record["PartitionName"]: record for record in records if "PartitionName" in record}
    return Site(_parse_config(config), by_name, parse_node_kinds(kinds))


@functools.cache
def local_config() -> dict[str, str]:
    """Return the configuration of the cluster that this host belongs to. Raises SlurmError."""
    return _parse_config(ask(["scontrol", "show", "config"]))


def has_step_manager(config: Mapping[str, str]) -> bool:
    """Tell whether each job's first node manages its steps, in place of the controller."""
    return "enable_stepmgr" in config.get("SlurmctldParameters", "")


def next_maintenance(before: float, cluster: str = "") -> int | None:
    """Return the Unix time of the first maintenance reservation that begins from now to `before`."""
    records = map(
        fields, _ask_or_empty(("scontrol", "-o", "show", "reservation"), cluster).splitlines()
    )
    starts = (
        record.get("StartTime", "") for record in records if "MAINT" in record.get("Flags", "")
    )
    times = [int(start) for start in starts if start.isdecimal()]
    return min((begins for begins in times if time.time() < begins <= before), default=None)


def failed_prologs(cluster: str = "") -> dict[str, int]:
    """Return the nodes that Slurm has drained for a failed prolog, each with that Unix time."""
    output = _ask_or_empty(("sinfo", "--all", "--noheader", "--Node", "--format=%N|%H|%E"), cluster)
    return {n: int(t) for n, t in re.findall(r"^(\S+)\|([0-9]+)\|Prolog err", output, re.MULTILINE)}


def node_kinds(cluster: str = "") -> list[NodeKind]:
    return parse_node_kinds(_ask_or_empty(_NODE_KINDS_QUERY, cluster))


def parse_node_kinds(output: str) -> list[NodeKind]:
    kinds = []
    for line in output.splitlines():
        match line.strip().split("|"):
            case [partition, gres, *numbers, state, nodes] if nodes and len(numbers) == 3:
                name = partition.removesuffix("*")
                cpus, megabytes, count = (int(number.rstrip("+")) for number in numbers)
                kinds.append(
                    NodeKind(name, name != partition, gres, cpus, megabytes, count, state, nodes)
                )
    return kinds


def addresses_of(nodes: Sequence[str], cluster: str = "") -> dict[str, tuple[str, str]] | None:
    return addresses(("--all", f"--nodes={','.join(nodes)}"), cluster)


def addresses(selection: Sequence[str], cluster: str = "") -> dict[str, tuple[str, str]] | None:
    """Return the address and host name of each selected node, if either differs from its name."""
    query = ("sinfo", "--noheader", "--Node", *selection, "--format=%N|%o|%n")
    try:
        rows = [line.strip().split("|") for line in _ask_or_empty(query, cluster).splitlines()]
    except SlurmError:
        return None
    return {row[0]: (row[1], row[2]) for row in rows if len(row) == 3 and len(set(row)) > 1}


def _parse_config(output: str) -> dict[str, str]:
    return dict(re.findall(r"^(\w+) *= *(\S*)", output, re.MULTILINE))


def _ask_or_empty(query: Sequence[str], cluster: str) -> str:
    """Return a query's output, or "" if Slurm denies it. Raises SlurmError if it is unreachable."""
    try:
        return ask(query, cluster=cluster)
    except SlurmError as error:
        if error.unanswered or "configuration source" in str(error):
            raise
        return ""
