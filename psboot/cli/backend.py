"""Choosing the backend, and settling what to ask of it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

from psboot.agent.hardware.gpus import machine_gpus
from psboot.base.errors import UsageError
from psboot.base.text import counted
from psboot.plan.layout import node_slots
from psboot.slurm import site
from psboot.slurm.commands import SlurmError
from psboot.slurm.durations import parse_duration
from psboot.slurm.resources import Resources, candidates, complete
from psboot.spec.arguments import Given
from psboot.spec.settings import Settings

_RESOURCE_FLAGS = tuple(field.name for field in fields(Resources))
_MAX_LOCAL_NODES = 256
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


@dataclass(frozen=True)
class Target:
    """Where a run goes. `gpus` is what each node is expected to have."""

    settings: Settings
    resources: Resources
    gpus: Sequence[Sequence[str]]
    notes: list[str]
    # The nodes whose CPU count we took for `resources.cpus_per_node`.
    whole_nodes: Sequence[site.NodeKind] = ()


def choose_target(settings: Settings, own: Given) -> Target:
    resources = _resources(own)
    slurm_flags = [
        f"--{name}"
        for name in (*_RESOURCE_FLAGS, "detach")
        if name in own.assignments and own[name] not in ("none", "", None)
    ]
    if not settings.detach and "--detach" in slurm_flags:
        slurm_flags.remove("--detach")
    if own["backend"] == "local":
        return _local(settings, resources, "as asked", slurm_flags)
    if os.environ.get("SLURM_JOB_ID") and not settings.detach and site.has_client():
        return _in_allocation(
            replace(settings, backend="slurm", in_allocation=True), own, resources
        )
    kinds = _ask_site(resources)
    if kinds is not None:
        return _new_job(replace(settings, backend="slurm"), resources, kinds)
    if own["backend"] == "slurm" or slurm_flags:
        asked = "--backend=slurm" if own["backend"] == "slurm" else slurm_flags[0]
        raise UsageError(
            f"{asked} needs Slurm, and no cluster is configured here. "
            "Run this on a login node, or use --backend=local."
        )
    return _local(settings, resources, "no Slurm cluster is configured here", [])


def _resources(own: Given) -> Resources:
    given = {name: own[name] for name in _RESOURCE_FLAGS if own[name] != ""}
    resources = Resources(**{**given, "slurm_arg": tuple(own["slurm_arg"])})
    for options, instead in _RESERVED.items():
        if resources.passed_on(*options) is not None:
            raise own.error("slurm_arg", f"--slurm_arg cannot set {options[0]}. {instead}")
    if resources.slurm_arg and not resources.slurm_arg[0].startswith("-"):
        raise own.error("slurm_arg", "--slurm_arg takes an option, as in --slurm_arg=--exclude=n7.")
    if resources.gpus_passed_on and not own.on_command_line("gres"):
        resources = replace(resources, gres=None)
    try:
        limit = parse_duration(resources.time) if resources.time else None
    except ValueError as error:
        raise own.error("time", f"--time: {error}. Write minutes, H:MM:SS or DAYS-H:MM.") from None
    if limit and "warn_before" in own.values and (own["warn_before"] or 0) >= limit:
        raise UsageError("--warn_before is as long as --time, so nothing would run. Lower it.")
    return resources


def _ask_site(resources: Resources) -> list[site.NodeKind] | None:
    """Return None only where there is no cluster. A login node must never train by accident."""
    configured = site.configuration(os.environ)
    if not site.has_client():
        if configured:
            raise UsageError(
                f"Slurm is configured here ({configured}), but srun is not on PATH. Load your "
                "site's Slurm module, or use --backend=local to really run on this machine."
            )
        return None
    cluster = resources.passed_on("--clusters", "--cluster", "-M")
    try:
        return site.node_kinds(("-M", cluster) if cluster else ())
    except SlurmError as error:
        if not configured and "configuration source" in str(error):
            return None
        raise UsageError(
            f"Slurm does not answer: {error}. Try again later, or use --backend=local to "
            "really run on this machine."
        ) from None


def _local(settings: Settings, resources: Resources, why: str, unused: list[str]) -> Target:
    if settings.detach:
        raise UsageError("--detach needs Slurm. With --backend=local, use nohup or tmux instead.")
    count = settings.num_nodes
    if count > _MAX_LOCAL_NODES:
        raise UsageError(f"--num_nodes is at most {_MAX_LOCAL_NODES} on one machine. Lower it.")
    gpus = machine_gpus(os.environ) if resources.gres != "none" else ()
    bounds = [-(-len(gpus) * rank // count) for rank in range(count + 1)]
    shares = tuple(gpus[bounds[rank] : bounds[rank + 1]] for rank in range(count))
    notes = [
        f"using the local backend ({why}): {counted(count, 'node')} on this machine, "
        f"with {counted(len(gpus), 'GPU')} in all"
    ]
    if unused:
        notes.append(f"the local backend ignores {', '.join(unused)}")
    return Target(replace(settings, local_gpus=shares), resources, shares, notes)


def _in_allocation(settings: Settings, own: Given, resources: Resources) -> Target:
    job, held = os.environ["SLURM_JOB_ID"], os.environ.get("SLURM_JOB_NUM_NODES", "")
    if held.isdecimal() and settings.num_nodes > int(held):
        raise UsageError(
            f"--num_nodes is {settings.num_nodes}, but job {job}, which this shell is in, has "
            f"{counted(int(held), 'node')}. Lower it, or submit a new job with --detach."
        )
    # Site defaults describe new jobs; here the allocation decides.
    typed = {
        name: getattr(resources, name) for name in _RESOURCE_FLAGS if own.on_command_line(name)
    }
    resources = Resources(**typed)
    if int(os.environ.get("SLURM_STEP_ID", "-1")) in range(0xFFFFFFF0):
        # We are inside a step, such as `srun --pty bash`, and would wait for it for ever.
        resources = replace(resources, slurm_arg=("--overlap", *resources.slurm_arg))
    gpus = _expected_gpus(settings, resources.gpus_per_node)
    return Target(settings, resources, gpus, [f"using Slurm, inside job {job}"])


def _new_job(settings: Settings, asked: Resources, kinds: list[site.NodeKind]) -> Target:
    resources, notes = complete(asked, kinds)
    eligible = candidates(resources, kinds)
    gpus = _expected_gpus(settings, resources.gpus_per_node)
    whole_nodes: list[site.NodeKind] = []
    cpu_options = ("--cpus-per-task", "-c", "--cpus-per-gpu")
    if resources.cpus_per_node is None and resources.passed_on(*cpu_options) is None:
        if not resources.exclusive:
            most = max((kind.gpus for kind in eligible), default=0)
            on_first = ["?"] * most if resources.gpus_per_node is None else gpus[0]
            resources = replace(resources, cpus_per_node=len(node_slots(settings, 0, on_first)))
        elif eligible and not settings.detach:
            # `srun --exclusive` alone confines the step to one CPU, and refuses --whole.
            whole_nodes = eligible
            resources = replace(resources, cpus_per_node=min(kind.cpus for kind in eligible))
    return Target(settings, resources, gpus, ["; ".join(["using Slurm", *notes])], whole_nodes)


def _expected_gpus(settings: Settings, count: int | None) -> list[list[str]]:
    if count is None:  # Only the nodes will know, so assume enough for each worker.
        count = (settings.gpus_per_worker or 1) * (settings.workers_per_node or 1)
    return [[str(gpu) for gpu in range(count)]] * settings.num_nodes
