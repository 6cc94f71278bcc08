"""Looks up and checks the Slurm options that the user passes with --slurm_arg and --srun_arg."""

import re
from collections.abc import Sequence

from msgspec.structs import replace

from psboot.base.errors import Refused
from psboot.slurm.durations import parse_duration
from psboot.slurm.gres import gpu_count, speaks_of_gpus
from psboot.spec.arguments import Given
from psboot.spec.run_options import Resources
from psboot.spec.settings import Settings

GPU_OPTIONS = ("--gpus", "-G", "--gpus-per-node", "--gpus-per-task", "--gpus-per-socket")
MEMORY_OPTIONS = ("--mem", "--mem-per-cpu", "--mem-per-gpu")
CPU_OPTIONS = ("--cpus-per-task", "-c", "--cpus-per-gpu")
# Options that psboot must control, each with advice on what to use instead.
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
_OPTION = re.compile(r"(--[^=]+|-[^-])=?(.*)", re.DOTALL)


def grouped(words: Sequence[str]) -> list[tuple[str, list[str]]]:
    """Group the words by option, as (name, words). An option's value may be a separate word."""
    groups: list[tuple[str, list[str]]] = []
    for word in words:
        if (match := _OPTION.match(word)) or not groups:
            groups.append((match[1] if match else "", []))
        groups[-1][1].append(word)
    return groups


def value_of(words: Sequence[str], *options: str) -> str | None:
    """Return the value of the last of `options` among the words."""
    value = None
    for name, (first, *rest) in grouped(words):
        if name in options:
            value = first.removeprefix(name).removeprefix("=") or "".join(rest[:1])
    return value


def passed_on(resources: Resources, *options: str) -> str | None:
    """Return the value of the last `--slurm_arg` that is one of `options`."""
    return value_of(resources.slurm_arg, *options)


def job_name(settings: Settings) -> str:
    """Return the name of the run's job or, inside an allocation, of its step."""
    words = (*settings.slurm_arg, *(() if settings.detach else settings.srun_arg))
    return value_of(words, "--job-name", "-J") or settings.run_name


def has_cpus(resources: Resources) -> bool:
    """Tell whether a flag or a `--slurm_arg` specifies the CPUs."""
    return bool(resources.cpus_per_node) or passed_on(resources, *CPU_OPTIONS) is not None


def gpus_passed_on(resources: Resources) -> bool:
    """Tell whether a `--slurm_arg` specifies the GPUs."""
    typed = (passed_on(resources, option) or "" for option in ("--gres", "--tres-per-task"))
    return passed_on(resources, *GPU_OPTIONS) is not None or any(map(speaks_of_gpus, typed))


def gpus_per_node(resources: Resources) -> int | None:
    """Return the GPU count that `--gres` asks for, or None where only the nodes will know."""
    return (
        None if resources.gres is None or gpus_passed_on(resources) else gpu_count(resources.gres)
    )


def cluster_asked_for(resources: Resources) -> str:
    """Return the cluster that `--clusters` names, or "" unless it names exactly one."""
    clusters = passed_on(resources, "--clusters", "--cluster", "-M") or ""
    return "" if "," in clusters or clusters == "all" else clusters


def checked(settings: Settings, given: Given) -> Settings:
    """Check the Slurm options without asking Slurm. Raises Refused.

    In the returned settings, GPUs given with --slurm_arg override a default --gres.
    """
    for flag, words, example in (
        ("slurm_arg", settings.slurm_arg, "--exclude=n7"),
        ("srun_arg", settings.srun_arg, "--mpi=none"),
    ):
        for options, advice in _RESERVED.items():
            if value_of(words, *options) is not None:
                raise given.error(flag, f"--{flag} cannot set {options[0]}. {advice}")
        if words and not words[0].startswith("-"):
            raise given.error(flag, f"--{flag} takes an option, as in --{flag}={example}.")
    limit, least = (_seconds(settings, given, flag) for flag in ("time", "min_time"))
    if limit and least and least > limit:
        raise Refused("--min_time is longer than --time. Lower it.")
    for flag, seconds in (("min_time", least), ("time", limit)):
        if seconds and (settings.warn_before or 0) >= seconds:
            raise Refused(f"--warn_before is as long as --{flag}, so nothing would run. Lower it.")
    is_overruled = gpus_passed_on(settings) and not given.on_command_line("gres")
    return replace(settings, gres=None, use_gpus=True) if is_overruled else settings


def _seconds(settings: Settings, given: Given, flag: str) -> int | None:
    try:
        return parse_duration(getattr(settings, flag) or "0")
    except ValueError as error:
        raise given.error(
            flag, f"--{flag}: {error}. Write minutes, H:MM:SS or DAYS-H:MM."
        ) from None
