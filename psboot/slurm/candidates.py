"""Lists the candidate requests for a new job, best first, for `negotiation` to test.

A candidate is the user's request plus the GPUs, CPUs and memory that the user left unspecified.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from psboot.plan.frameworks import framework_of
from psboot.plan.service_gpus import gpus_to_fit_services
from psboot.slurm import hostlist
from psboot.slurm.gres import gpu_types
from psboot.slurm.job_plan import JobPlan
from psboot.slurm.limits import CPU, GPU, MEMORY, Cap
from psboot.slurm.site import NodeKind, Site
from psboot.slurm.user_options import (
    MEMORY_OPTIONS,
    gpus_passed_on,
    gpus_per_node,
    has_cpus,
    passed_on,
)


def leaves_gpus_open(settings: JobPlan) -> bool:
    """Tell whether the user left the GPU request for psboot to choose."""
    return settings.gres is None and not gpus_passed_on(settings)


def fitting(settings: JobPlan, kinds: Sequence[NodeKind]) -> list[NodeKind]:
    """Return the kinds of node that have the GPUs which a request asks for."""
    needed = 1 if gpus_passed_on(settings) else gpus_per_node(settings) or 0
    types = gpu_types(settings.gres or "")
    return [kind for kind in kinds if kind.gpus >= needed and types <= gpu_types(kind.gres)]


def gpus_needed(settings: JobPlan) -> int:
    """Return the fewest GPUs with which a node can run its workers and services."""
    per_worker = settings.gpus_per_worker or 1
    can_share = framework_of(settings).can_share_gpus
    workers = per_worker if can_share else per_worker * (settings.workers_per_node or 1)
    return max(workers, gpus_to_fit_services(settings))


def binding_caps(caps: Mapping[str, Cap], nodes: Sequence[NodeKind]) -> dict[str, Cap]:
    """Return the caps that a whole node would be over."""
    sizes = [{CPU: kind.cpus, GPU: kind.gpus, MEMORY: kind.megabytes} for kind in nodes]
    return {
        resource: cap
        for resource, cap in caps.items()
        if cap.limit is None or any(size[resource] > cap.amount for size in sizes)
    }


def candidates(
    asked: JobPlan,
    site: Site,
    partitions: Sequence[str],
    caps: Mapping[str, Cap],
    *,
    must_be_whole: bool,
) -> Iterator[JobPlan]:
    """Yield the requests to try for a job that is expected to land in `partitions`."""
    kinds = _allowed_kinds(asked, site.kinds_in(partitions))
    with_gpus = list(_with_gpus(asked, site, kinds, caps.get(GPU)))
    cpu_cap = site.tightest(partitions, "MaxCPUsPerNode")
    if not asked.exclusive:
        yield from with_gpus
        return
    for candidate in with_gpus:
        nodes = [kind for kind in fitting(candidate, kinds) if kind.cpus <= (cpu_cap or kind.cpus)]
        binding = binding_caps(caps, nodes)
        if must_be_whole or ((nodes or not cpu_cap) and not binding.keys() & {CPU, GPU}):
            most = binding[MEMORY].amount if MEMORY in binding else None
            yield from _with_memory(candidate, site, partitions, nodes, most)
    # Whole nodes are refused, or over a limit. Then ask for as much of them as is allowed.
    for candidate in () if must_be_whole else with_gpus:
        shared, nodes = replace(candidate, exclusive=False), fitting(candidate, kinds)
        cpus, megabytes = _part_of_a_node(shared, nodes, caps)
        cpus = min(cpus, cpu_cap or cpus) if nodes or CPU in caps else cpu_cap or 0
        if cpus and not has_cpus(shared):
            with_cpus = replace(shared, cpus_per_node=cpus)
            yield from _with_memory(with_cpus, site, partitions, nodes, megabytes)
        elif megabytes:
            yield from _with_memory(shared, site, partitions, nodes, megabytes)
        yield shared


def _part_of_a_node(
    shared: JobPlan, nodes: Sequence[NodeKind], caps: Mapping[str, Cap]
) -> tuple[int, int | None]:
    """Return the CPUs to ask for, and under limits the megabytes too.

    A job that may have only some of a node's GPUs leaves the others their part of the node.
    """
    is_limited, gpus = bool(binding_caps(caps, nodes)), gpus_per_node(shared)
    parts = [gpus / kind.gpus if is_limited and gpus else 1 for kind in nodes]
    cpus = [math.ceil(part * kind.cpus) for part, kind in zip(parts, nodes, strict=True)]
    megabytes = [int(part * kind.megabytes) for part, kind in zip(parts, nodes, strict=True)]
    cpus += [caps[CPU].amount] if CPU in caps else []
    megabytes += [caps[MEMORY].amount] if MEMORY in caps else []
    return min(cpus, default=0), min(megabytes, default=None) if is_limited else None


def _allowed_kinds(asked: JobPlan, kinds: Sequence[NodeKind]) -> Sequence[NodeKind]:
    """Return the kinds of node that the user's --nodelist and --exclude allow."""
    try:
        named, excluded = (
            set(hostlist.expand(text)) if (text := passed_on(asked, *options)) else set()
            for options in (("--nodelist", "-w"), ("--exclude", "-x"))
        )
    except ValueError:  # Slurm will report the bad host list.
        return kinds
    if not (named or excluded):
        return kinds
    required = named if len(named) >= asked.worker_nodes else None
    nodes = ((kind, set(hostlist.expand(kind.nodes)) - excluded) for kind in kinds)
    return [kind for kind, names in nodes if names & (required or names)] or kinds


def _with_gpus(
    asked: JobPlan, site: Site, kinds: Sequence[NodeKind], cap: Cap | None
) -> Iterator[JobPlan]:
    """Yield GPU requests, the smallest that selects large enough nodes first.

    A whole node comes with all of its GPUs, however few were requested.
    """
    if not leaves_gpus_open(asked):
        yield asked
        return
    if site.lists_no_gpus:
        yield replace(asked, has_unlisted_gpus=True)
        return
    if cap and cap.limit and not cap.limit.value:
        yield replace(asked, gres="none", use_gpus=False)
        return
    counts = sorted({kind.gpus for kind in kinds} - {0})
    count = next((n for n in counts if n >= gpus_needed(asked)), max(counts, default=1))
    if cap and cap.amount < max(counts, default=math.inf):  # Shared nodes give only what is asked.
        count = max(1, min(count if counts else cap.amount, cap.amount))
    types = set().union(*(gpu_types(kind.gres) for kind in kinds))
    # A submit filter may require the GPU type, or send the job to smaller nodes than we see.
    spellings = [
        f"gpu:{count}",
        *(f"gpu:{name}:{count}" for name in types if len(types) == 1),
        "gpu:1",
    ]
    for gres in dict.fromkeys(spellings):
        yield replace(asked, gres=gres, takes_all_gpus=True)


def _with_memory(
    candidate: JobPlan,
    site: Site,
    partitions: Sequence[str],
    nodes: Sequence[NodeKind],
    most: int | None,
) -> Iterator[JobPlan]:
    """Yield requests for the most memory allowed, and last one that takes the site's default.

    `most` is the number of megabytes that the user's limits allow on each node.
    """
    if candidate.mem is None and passed_on(candidate, *MEMORY_OPTIONS) is None:
        # Under these caps, --mem=0 passes --test-only, but the job never starts.
        per_cpu, per_node = site.memory(partitions, "Max")
        per_node = min(filter(None, [per_node, most]), default=None)
        default_per_cpu, default = site.memory(partitions, "Def")
        cpus = [candidate.cpus_per_node or kind.cpus for kind in nodes] or [1]
        if candidate.exclusive and not (per_cpu or per_node):
            yield replace(candidate, mem="0")
        # A site may reserve some memory, which sinfo does not show.
        for share in (1, 0.9, 0.8):
            sizes = [int(share * kind.megabytes) for kind in nodes]
            if per_cpu:
                megabytes = min(
                    [per_cpu, *(size // k.cpus for size, k in zip(sizes, nodes, strict=True))]
                )
                is_more = megabytes >= max(default_per_cpu or 0, (default or 0) / min(cpus))
                if most and megabytes * max(cpus) > most:
                    megabytes, is_more = most // max(cpus), True
                if is_more:
                    yield replace(
                        candidate, slurm_arg=(f"--mem-per-cpu={megabytes}M", *candidate.slurm_arg)
                    )
            elif per_node or (candidate.exclusive and sizes and (default or default_per_cpu)):
                megabytes = min(filter(None, [per_node, *sizes]))
                # No job can get a default that is above the cap.
                if megabytes >= min(
                    default or (default_per_cpu or 0) * max(cpus), per_node or math.inf
                ):
                    yield replace(candidate, mem=f"{megabytes}M")
    yield candidate
