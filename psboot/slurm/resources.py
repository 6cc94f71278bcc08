"""Deciding what to ask Slurm for, from the flags and what the site has."""

import re
from collections.abc import Sequence
from typing import TypeVar

from msgspec.structs import replace

from psboot.base.errors import Refused, suggestion
from psboot.base.text import counted
from psboot.slurm.durations import parse_duration
from psboot.slurm.site import NodeKind, gpu_count
from psboot.spec.arguments import Given
from psboot.spec.settings import Resources, Settings

_GPU_OPTIONS = ("--gres", "--gpus", "-G", "--gpus-per-node", "--gpus-per-task", "--gpus-per-socket")


# psboot needs these for itself.
_RESERVED = {
    ("--nodes", "-N"): "Use --num_nodes.",
    ("--ntasks", "-n", "--ntasks-per-node", "--ntasks-per-gpu"): "Use --workers_per_node.",
    ("--output", "-o", "--error", "-e", "--input", "-i", "--label", "-l", "--pty"): (
        "Logs go to the run folder."
    ),
    ("--array", "-a"): "Use --sweep.",
    ("--wrap", "--multi-prog"): "Put the command after `--`.",
    ("--test-only",): "Use --dry_run.",
}
R = TypeVar("R", bound=Resources)


def passed_on(resources: Resources, *options: str) -> str | None:
    """Return the value of the last `--slurm_arg` that is one of `options`."""
    found, words = None, resources.slurm_arg
    for word, following in zip(words, (*words[1:], ""), strict=False):
        match = re.match(r"(--[^=]+|-[^-])=?(.*)", word, re.DOTALL)
        if match and match[1] in options:
            found = match[2] or following
    return found


def gpus_passed_on(resources: Resources) -> bool:
    asks = (passed_on(resources, option) for option in _GPU_OPTIONS[1:])
    return any(ask is not None for ask in asks) or "gpu" in (passed_on(resources, "--gres") or "")


def gpus_per_node(resources: Resources) -> int | None:
    """Return the GPU count, or None where only the nodes will know."""
    return (
        None if resources.gres is None or gpus_passed_on(resources) else gpu_count(resources.gres)
    )


def checked(settings: Settings, own: Given) -> Settings:
    """Check the Slurm options as far as that can be done without Slurm. Raises Refused."""
    for options, instead in _RESERVED.items():
        if passed_on(settings, *options) is not None:
            raise own.error("slurm_arg", f"--slurm_arg cannot set {options[0]}. {instead}")
    if settings.slurm_arg and not settings.slurm_arg[0].startswith("-"):
        raise own.error("slurm_arg", "--slurm_arg takes an option, as in --slurm_arg=--exclude=n7.")
    try:
        limit = parse_duration(settings.time) if settings.time else None
    except ValueError as error:
        raise own.error("time", f"--time: {error}. Write minutes, H:MM:SS or DAYS-H:MM.") from None
    if limit and (settings.warn_before or 0) >= limit:
        raise Refused("--warn_before is as long as --time, so nothing would run. Lower it.")
    is_overruled = gpus_passed_on(settings) and not own.on_command_line("gres")
    return replace(settings, gres=None) if is_overruled else settings


def complete(asked: R, site: Sequence[NodeKind]) -> tuple[R, list[str]]:
    """Fill in the partition and the GPUs for a new job. Also returns what to tell the user."""
    notes: list[str] = []
    partition = passed_on(asked, "--partition", "-p") or asked.partition
    if partition is None and asked.gres != "none":
        partition = _gpu_partition(site)
        if partition:
            notes.append(f"the default partition has no GPUs; using partition {partition}")
    resources = replace(asked, partition=partition)
    kinds = candidates(resources, site)
    if asked.gres is not None or gpus_passed_on(asked):
        return resources, notes
    counts = sorted({kind.gpus for kind in kinds}) or [0]
    if counts[-1] and not asked.exclusive:
        raise Refused(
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
                raise Refused(
                    f"there is no partition {name!r}.{suggestion(name, known)} "
                    f"--partition can be: {', '.join(known)}."
                )
        kinds = [kind for kind in site if kind.partition in wanted]
    needed = 1 if gpus_passed_on(resources) else gpus_per_node(resources) or 0
    return [kind for kind in kinds if kind.gpus >= needed] or kinds


def _gpu_partition(site: Sequence[NodeKind]) -> str | None:
    """Return the partition to use instead of the default one, if that has no GPUs."""
    if any(kind.gpus for kind in site if kind.is_default):
        return None
    with_gpus = sorted({kind.partition for kind in site if kind.gpus})
    if len(with_gpus) > 1:
        raise Refused(
            f"the default partition has no GPUs, and several others do: {', '.join(with_gpus)}. "
            "Choose one with --partition, or run on CPUs with --gres=none."
        )
    return with_gpus[0] if with_gpus else None
