"""Compares what the user has asked for with the limits, and finds the room for psboot's additions."""

import contextlib
from collections.abc import Sequence

from psboot.slurm.candidates import fitting, gpus_needed, leaves_gpus_open
from psboot.slurm.durations import parse_duration
from psboot.slurm.gres import gpu_types
from psboot.slurm.job_plan import JobPlan
from psboot.slurm.limits import (
    CPU,
    GPU,
    MEMORY,
    NODE,
    TIME,
    Cap,
    Limits,
    amount_words,
    parse_megabytes,
)
from psboot.slurm.site import NodeKind
from psboot.slurm.user_options import gpus_per_node, passed_on

_FLAGS = {
    CPU: "--cpus_per_node",
    GPU: "--gres",
    MEMORY: "--mem",
    NODE: "--num_nodes",
    TIME: "--time",
}
# With less than this left on each node, a job waits for the user's other jobs instead.
_LEAST_MEGABYTES = 1024


def least_seconds(asked: JobPlan) -> int:
    """Return the shortest time limit that the user accepts, or 0 if they have named none."""
    text = passed_on(asked, "--time-min") or asked.min_time
    text = text or passed_on(asked, "--time", "-t") or asked.time
    with contextlib.suppress(ValueError):
        return parse_duration(text or "0") or 0
    return 0


def why_over_limit(
    asked: JobPlan, kinds: Sequence[NodeKind], limits: Limits, *, must_be_whole: bool
) -> str | None:
    """Say which limit the user's own request is over, if it is certain to be over one."""
    each = _demand_per_node(asked)
    whole = fitting(asked, kinds) if must_be_whole and asked.exclusive else []
    if whole:
        each[CPU], each[GPU] = min(k.cpus for k in whole), min(k.gpus for k in whole)
    nodes = asked.worker_nodes
    demand = {resource: amount * nodes for resource, amount in each.items()}
    demand |= {NODE: nodes, TIME: least_seconds(asked)}
    if not (limit := limits.exceeded_by(demand, nodes)):
        return None
    resource = limit.resource.partition(":")[0]
    amount = (each if limit.name == "MaxTRESPerNode" else demand).get(limit.resource, 1)
    fix = f"Lower {_FLAGS[resource]}"
    if whole and resource in (CPU, GPU):
        fix = "Leave --exclusive out"
    elif nodes > 1 and resource in (CPU, GPU, MEMORY) and limit.name != "MaxTRESPerNode":
        fix += " or --num_nodes"
    return (
        f"the job could never start: it asks for {amount_words(limit.resource, amount)}, and "
        f"{limit}. {fix}, or choose another --qos or --account; `psboot doctor` lists yours."
    )


def caps_for(
    asked: JobPlan, kinds: Sequence[NodeKind], limits: Limits, nodes_in_job: int
) -> dict[str, Cap]:
    """Return the most CPUs, GPUs and memory that the job may have on each node."""
    models = set().union(*(gpu_types(kind.gres) for kind in kinds))
    models = gpu_types(asked.gres or "") or (models if len(models) == 1 else set())
    gpus = [GPU, *(f"{GPU}:{model}" for model in models)]
    nodes = {CPU: nodes_in_job, MEMORY: nodes_in_job} | dict.fromkeys(gpus, asked.worker_nodes)
    least = {MEMORY: _LEAST_MEGABYTES} | {r: n for r, n in _demand_per_node(asked).items() if n}
    if leaves_gpus_open(asked):
        least |= dict.fromkeys(gpus, gpus_needed(asked))
    # A job that starts later need not leave room for the jobs that run now.
    starts_later = passed_on(asked, "--dependency", "-d", "--begin", "-b") is not None
    return limits.caps(nodes, {} if starts_later else least)


def _demand_per_node(asked: JobPlan) -> dict[str, int]:
    gpus = gpus_per_node(asked) or 0
    models = gpu_types(asked.gres or "")
    return {
        CPU: asked.cpus_per_node or 1,
        MEMORY: parse_megabytes(asked.mem or ""),
        GPU: gpus,
        **{f"{GPU}:{model}": gpus for model in models if len(models) == 1},
    }
