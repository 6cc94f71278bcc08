"""Builds the second component of the heterogeneous job that `--ps_nodes` requests."""

import re
from collections.abc import Sequence

from msgspec.structs import replace

from psboot.base.errors import Refused
from psboot.base.text import counted
from psboot.slurm import hostlist
from psboot.slurm.accounting import Accounting
from psboot.slurm.commands import SlurmError
from psboot.slurm.job_plan import JobPlan
from psboot.slurm.negotiation import Grant, Negotiation, Test
from psboot.slurm.request import job_options
from psboot.slurm.site import Site
from psboot.slurm.user_options import grouped, passed_on

# The user's options that are about the whole job, rather than about the workers' nodes.
_JOB_WIDE_OPTION = re.compile(
    r"--(account|qos|time|time-min|reservation|clusters?|comment|wckey)|-[AqtM]"
)


def with_ps_component(
    grant: Grant, asked: JobPlan, site: Site, accounting: Accounting, test: Test
) -> JobPlan:
    """Return the granted settings, with the options of the ps nodes. Raises Refused."""
    granted, partitions = grant.settings, grant.partitions
    ps_partitions = (
        granted.ps_partition.split(",")
        if granted.ps_partition
        else _default_ps_partitions(granted, partitions, site)
    )
    kinds = site.kinds_in(ps_partitions)
    options = [
        w
        for name, words in grouped(asked.slurm_arg)
        if _JOB_WIDE_OPTION.fullmatch(name)
        for w in words
    ]
    excluded = [text] if (text := passed_on(asked, "--exclude", "-x")) else []
    has_cpu_nodes = sum(kind.count for kind in kinds if not kind.gpus) >= granted.ps_nodes
    if has_cpu_nodes:
        excluded += [kind.nodes for kind in kinds if kind.gpus]
    candidate = replace(
        asked,
        num_nodes=granted.ps_nodes,
        spare_nodes=0,
        min_nodes=None,
        partition=",".join(ps_partitions) or None,
        gres="none",
        constraint=None,
        mem=None,
        cpus_per_node=None,
        node_order=(),
        # Take whole nodes unless the ps and workers are on different kinds of node, because the two
        # components could otherwise share one.
        exclusive=asked.exclusive or not (has_cpu_nodes and granted.use_gpus),
        slurm_arg=(*options, *([f"--exclude={','.join(excluded)}"] if excluded else [])),
        srun_arg=(),
    )
    try:
        settled = Negotiation(site, test, accounting, whole_job=asked).settle(candidate).settings
    except Refused as error:
        raise Refused(f"--ps_nodes: {error}") from None
    if granted.mem and not settled.mem:  # Slurm would reuse the first component's --mem.
        settled = replace(settled, mem="0" if granted.mem == "0" else None)
    if granted.detach and not granted.mem:  # sbatch would apply it to the workers too.
        settled = replace(settled, mem=None)
    no_kill = ["--no-kill"] if granted.survives_node_loss else []
    whole_job = replace(granted, ps_options=(*job_options(settled), *no_kill))
    _check_whole_job(whole_job, [*partitions, *ps_partitions], site, test)
    return whole_job


def _default_ps_partitions(granted: JobPlan, workers: Sequence[str], site: Site) -> list[str]:
    """Choose the workers' partition or the default one, whichever has nodes without GPUs."""
    for names in (workers, [site.default_partition or ""]):
        if sum(kind.count for kind in site.kinds_in(names) if not kind.gpus) >= granted.ps_nodes:
            return list(names)
    return list(workers)


def _check_whole_job(whole: JobPlan, partitions: Sequence[str], site: Site, test: Test) -> None:
    """Raise Refused if Slurm cannot grant both components in one job."""
    nodes = {name for kind in site.kinds_in(partitions) for name in hostlist.expand(kind.nodes)}
    is_all_shown = all(site.kinds_in([name]) for name in partitions)
    if is_all_shown and 0 < len(nodes) < whole.all_nodes:  # Slurm would queue it for ever.
        raise Refused(
            f"with --ps_nodes the job needs {counted(whole.all_nodes, 'node')}, and there are only "
            f"{len(nodes):,}. Lower --num_nodes, or name another --ps_partition."
        )
    try:
        test(whole)
    except SlurmError as error:
        if not re.search("not available|busy", str(error)):  # A valid job may wait for nodes.
            raise Refused(
                f"Slurm will not grant the heterogeneous job that --ps_nodes needs: {error}. "
                "Leave --ps_nodes out, and the ps share the workers' nodes."
            ) from None
