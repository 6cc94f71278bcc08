"""Deciding what to ask Slurm for, from the flags and what the site has."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from psboot.base.errors import UsageError, suggestion
from psboot.base.text import counted
from psboot.slurm.site import NodeKind, gpu_count

_GPU_OPTIONS = ("--gres", "--gpus", "-G", "--gpus-per-node", "--gpus-per-task", "--gpus-per-socket")


@dataclass(frozen=True)
class Resources:
    """The flags that only Slurm needs."""

    partition: str | None = None
    gres: str | None = None
    account: str | None = None
    qos: str | None = None
    time: str | None = None
    constraint: str | None = None
    mem: str | None = None
    cpus_per_node: int | None = None
    exclusive: bool = True
    slurm_arg: tuple[str, ...] = ()

    def passed_on(self, *options: str) -> str | None:
        """Return the value of the last `--slurm_arg` that is one of `options`."""
        found = None
        for word, following in zip(self.slurm_arg, (*self.slurm_arg[1:], ""), strict=False):
            match = re.match(r"(--[^=]+|-[^-])=?(.*)", word, re.DOTALL)
            if match and match[1] in options:
                found = match[2] or following
        return found

    @property
    def gpus_passed_on(self) -> bool:
        asks = (self.passed_on(option) for option in _GPU_OPTIONS[1:])
        return any(ask is not None for ask in asks) or "gpu" in (self.passed_on("--gres") or "")

    @property
    def gpus_per_node(self) -> int | None:
        """Return the GPU count, or None where only the nodes will know."""
        return None if self.gres is None or self.gpus_passed_on else gpu_count(self.gres)


def complete(asked: Resources, site: Sequence[NodeKind]) -> tuple[Resources, list[str]]:
    """Fill in the partition and the GPUs for a new job. Also returns what to tell the user."""
    notes: list[str] = []
    partition = asked.passed_on("--partition", "-p") or asked.partition
    if partition is None and asked.gres != "none":
        partition = _gpu_partition(site)
        if partition:
            notes.append(f"the default partition has no GPUs; using partition {partition}")
    resources = replace(asked, partition=partition)
    kinds = candidates(resources, site)
    if asked.gres is not None or asked.gpus_passed_on:
        return resources, notes
    counts = sorted({kind.gpus for kind in kinds}) or [0]
    if counts[-1] and not asked.exclusive:
        raise UsageError(
            "--noexclusive shares nodes, so say how many GPUs to take on each: "
            "--gres=gpu:1, or --gres=none."
        )
    note = f"asking for {counted(counts[0], 'GPU')} per node"
    if len(counts) > 1:
        note += f", which every node of the partition has; some have {counts[-1]} (see --gres)"
    return replace(resources, gres=f"gpu:{counts[0]}" if counts[0] else "none"), [*notes, note]


def candidates(resources: Resources, site: Sequence[NodeKind]) -> list[NodeKind]:
    """Return the kinds of node that the job could land on."""
    if resources.partition is None:
        kinds = [kind for kind in site if kind.is_default]
    else:
        known, wanted = sorted({kind.partition for kind in site}), resources.partition.split(",")
        for name in wanted:
            if name not in known:
                raise UsageError(
                    f"there is no partition {name!r}.{suggestion(name, known)} "
                    f"--partition can be: {', '.join(known)}."
                )
        kinds = [kind for kind in site if kind.partition in wanted]
    needed = 1 if resources.gpus_passed_on else resources.gpus_per_node or 0
    return [kind for kind in kinds if kind.gpus >= needed] or kinds


def _gpu_partition(site: Sequence[NodeKind]) -> str | None:
    """Return the partition to use instead of the default one, if that has no GPUs."""
    if any(kind.gpus for kind in site if kind.is_default):
        return None
    with_gpus = sorted({kind.partition for kind in site if kind.gpus})
    if len(with_gpus) > 1:
        raise UsageError(
            f"the default partition has no GPUs, and several others do: {', '.join(with_gpus)}. "
            "Choose one with --partition, or run on CPUs with --gres=none."
        )
    return with_gpus[0] if with_gpus else None
