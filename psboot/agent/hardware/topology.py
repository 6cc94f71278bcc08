"""What this node offers for tuning: its topology and jemalloc."""

import glob
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence

from psboot.agent.hardware.gpus import Card, read_cpu_list
from psboot.plan.binding import Topology


def read_topology(cards: Sequence[Card]) -> Topology:
    pattern = "/sys/devices/system/node/node[0-9]*"
    memory_nodes = {
        int(path.rpartition("node")[2]): read_cpu_list(f"{path}/cpulist")
        for path in glob.glob(pattern)
    }
    gpu_cpus = {card.entry: card.cpus() for card in cards}
    return Topology(frozenset(os.sched_getaffinity(0)), memory_nodes, gpu_cpus)


def find_jemalloc(environ: Mapping[str, str]) -> str | None:
    folders = [*environ.get("LD_LIBRARY_PATH", "").split(":"), os.path.join(sys.prefix, "lib")]
    if "CONDA_PREFIX" in environ:
        folders.append(os.path.join(environ["CONDA_PREFIX"], "lib"))
    for folder in filter(None, folders):
        for path in glob.glob(os.path.join(glob.escape(folder), "libjemalloc.so*")):
            return os.path.abspath(path)
    try:
        cache = subprocess.run(
            ["/sbin/ldconfig", "-p"], capture_output=True, text=True, check=False
        )
    except OSError:
        return None
    entries = (line.rpartition("=> ")[2] for line in cache.stdout.splitlines())
    return next((path for path in entries if "/libjemalloc.so" in path), None)
