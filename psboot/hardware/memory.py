"""Reads the job's memory limit and its count of OOM kills on this node, from cgroups."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping

# cgroup v1 writes "no limit" as a number near 2**63.
_UNLIMITED = 2**60


class JobMemory:
    """Reads this process's cgroups, v1 or v2, as the file `listing` names them."""

    def __init__(self, root: str = "/sys/fs/cgroup", listing: str = "/proc/self/cgroup") -> None:
        entries = (line.split(":", 2) for line in _read(listing).splitlines())
        paths = {name: path for _, names, path in entries for name in names.split(",")}
        self._root = os.path.join(root, "memory") if "memory" in paths else root
        self._path = paths.get("memory") or paths.get("", "")

    def limit(self, environ: Mapping[str, str], asked: str = "") -> int | None:
        """Return the lowest limit in bytes among the cgroups, Slurm's grant and --mem (`asked`)."""
        texts = [
            _read(path).strip()
            for path in self._files_up_to_root("memory.max", "memory.limit_in_bytes")
        ]
        limits = [int(text) for text in texts if text.isdecimal()]
        per_node, per_cpu, cpus = (
            int(text) if (text := environ.get(f"SLURM_{name}", "")).isdecimal() else 0
            for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")
        )
        limits.append((per_node or per_cpu * cpus) * 2**20)
        # Where Slurm does not account for memory, no Slurm variable holds the value of --mem.
        if size := re.fullmatch(r"([0-9]+)([KMGT]?)B?", asked.upper()):
            limits.append(int(size[1]) * 1024 ** " KMGT".index(size[2] or "M"))
        return min((limit for limit in limits if 0 < limit < _UNLIMITED), default=None)

    def kills(self) -> int:
        """Return how many processes of this cgroup the OOM killer has killed."""
        for path in self._files_up_to_root("memory.events", "memory.oom_control"):
            if "oom_kill" in (words := _read(path).split()):
                return int(words[words.index("oom_kill") + 1])
        return 0

    def _files_up_to_root(self, *names: str) -> Iterator[str]:
        """Yield the paths of these files in this cgroup, and then in each of its ancestors."""
        parts = [part for part in self._path.split("/") if part]
        for depth in range(len(parts), -1, -1) if self._path else ():
            yield from (os.path.join(self._root, *parts[:depth], name) for name in names)


def _read(path: str) -> str:
    with contextlib.suppress(OSError), open(path, encoding="utf-8", errors="replace") as file:
        return file.read()
    return ""
