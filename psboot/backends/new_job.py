"""Decides what a new Slurm job requests, for both foreground and detached runs."""

import os
import time
from collections.abc import Mapping

from msgspec.structs import replace

from psboot.backends.backend import Target
from psboot.backends.node_avoidance import avoiding_bad_nodes
from psboot.base.errors import Refused
from psboot.base.text import counted, duration
from psboot.plan.layout import expected_gpus, node_slots
from psboot.slurm import site as slurm_site
from psboot.slurm.accounting import read_accounting
from psboot.slurm.candidates import binding_caps, fitting, gpus_needed
from psboot.slurm.commands import SlurmError, run
from psboot.slurm.environment import (
    client_environment,
    host_file_order,
    job_in,
    with_choices,
    without_job,
)
from psboot.slurm.gres import speaks_of_gpus
from psboot.slurm.job_plan import JobPlan
from psboot.slurm.limits import CPU, GPU, MEMORY, Cap, amount_words, parse_megabytes
from psboot.slurm.negotiation import Grant, Negotiation
from psboot.slurm.ps_component import with_ps_component
from psboot.slurm.request import sbatch_job, sbatch_request, srun_job
from psboot.slurm.site import Site
from psboot.slurm.user_options import cluster_asked_for, gpus_per_node, has_cpus
from psboot.spec.arguments import Given
from psboot.spec.settings import Settings
from psboot.spec.value_types import ALL_NODES


def negotiate_job(asked: Settings, own: Given) -> tuple[Negotiation, Grant, Target] | None:
    """Find a request that Slurm accepts, or return None if there is no cluster."""
    settings, variables = with_choices(
        replace(JobPlan.of(asked), backend="slurm", has_own_job=True), os.environ
    )
    if (site := _read_site(settings)) is None:
        return None
    settings = _with_non_gpu_gres_passed_on(_with_node_order(settings))
    settings = replace(settings, has_oom_kill_step=site.has_oom_kill_step)
    accounting = read_accounting(site, cluster_asked_for(settings))
    negotiation = Negotiation(
        site, _test_request, accounting, must_be_whole="exclusive" in own.assignments
    )
    max_nodes, settings = settings.max_nodes, replace(settings, max_nodes=None)
    grant = negotiation.settle(settings)
    caps = negotiation.caps(settings, grant.partitions)
    grant = _with_cpu_for_each_task(negotiation, grant, site, caps.get(CPU))
    has_added = grant.settings.exclusive or grant.settings != settings
    grant, avoidance_notes = avoiding_bad_nodes(negotiation, grant, site)
    if site.enforces_limits:
        knows_limits = negotiation.limits(settings, grant.partitions).qos_flags is not None
        grant = replace(
            grant,
            settings=replace(
                grant.settings,
                has_limits=True,
                may_shrink=has_added and settings.limiting_qos is None,
                knows_limits=knows_limits and not site.has_submit_filter,
            ),
        )
    granted = grant.settings
    if granted.ps_nodes:
        granted = with_ps_component(grant, settings, site, accounting, _test_request)
    if (
        max_nodes
        and (most := negotiation.most_nodes(settings, grant.partitions, max_nodes))
        > granted.num_nodes
    ):
        granted = replace(granted, max_nodes=most)
    grant = replace(grant, settings=granted)
    remarks = _remarks(settings, grant, site, caps)
    notes = ["; ".join([f"using Slurm, and {_describe_nodes(granted)}", *remarks])]
    notes += avoidance_notes + _maintenance_notes(granted, grant)
    if variables:
        notes.append(f"following {', '.join(f'${name}' for name in variables)}")
    if (job := job_in(os.environ)) and not settings.detach:
        notes.append(
            f"$SLURM_JOB_ID is {job}, which is no running job of yours, so this is a new job"
        )
    count = None if granted.has_unlisted_gpus else gpus_per_node(granted)
    if count and granted.takes_all_gpus and granted.exclusive and any(granted.gpus_of_services):
        # Whole nodes may have more GPUs than were requested, and only a node that runs a service
        # needs the extra ones.
        most = max((kind.gpus for kind in site.kinds_in(grant.partitions)), default=0)
        count = max(count, min(most, gpus_needed(granted)))
    target = Target(granted, expected_gpus(granted, count), notes, site, grant.partitions)
    return (
        negotiation,
        grant,
        replace(
            target,
            accounting=accounting,
            may_shrink=granted.may_shrink,
            may_have_more_gpus=granted.takes_all_gpus
            or granted.has_unlisted_gpus
            or not granted.gres,
            is_gpu_count_unknown=gpus_per_node(granted) is None,
        ),
    )


def _read_site(settings: JobPlan) -> Site | None:
    """Read the site's configuration, or return None if there is no cluster.

    Any other problem raises Refused, because falling back to the local backend would start training
    on a login node.
    """
    configured = slurm_site.configuration(os.environ)
    if not slurm_site.has_client():
        if configured:
            raise Refused(
                f"Slurm is configured here ({configured}), but srun is not on PATH. Load your "
                "site's Slurm module, or use --backend=local to really run on this machine."
            )
        return None
    try:
        return slurm_site.read_site(cluster_asked_for(settings))
    except SlurmError as error:
        if not configured and "configuration source" in str(error):
            return None
        raise Refused(
            f"Slurm does not answer: {error}. Try again later, or use --backend=local to "
            "really run on this machine."
        ) from None


def _with_node_order(settings: JobPlan) -> JobPlan:
    """Check --num_nodes, and take the order of the nodes from $SLURM_HOSTFILE."""
    if settings.num_nodes == ALL_NODES:
        raise Refused(
            "--num_nodes all is for use inside salloc or sbatch. A new job needs a number."
        )
    order = host_file_order(without_job(os.environ))
    if order and len(order) < settings.worker_nodes:
        raise Refused(
            f"--num_nodes is {settings.num_nodes}, but $SLURM_HOSTFILE names "
            f"{counted(len(order), 'node')}. Lower it, or unset that."
        )
    if order and settings.max_nodes:
        raise Refused(
            "$SLURM_HOSTFILE names the nodes, so --num_nodes cannot be a range. Give a number."
        )
    return replace(settings, node_order=order[: settings.worker_nodes])


def _with_non_gpu_gres_passed_on(settings: JobPlan) -> JobPlan:
    """Pass a --gres without GPUs, such as `nvme:10`, to Slurm as a plain option.

    psboot then still requests the GPUs that whole nodes come with.
    """
    if not settings.gres or not settings.exclusive or speaks_of_gpus(settings.gres):
        return settings
    return replace(settings, gres=None, slurm_arg=(f"--gres={settings.gres}", *settings.slurm_arg))


def _test_request(settings: JobPlan) -> str:
    """Try the request with --test-only, and return Slurm's answer. Raises SlurmError."""
    # A heterogeneous job is tested with sbatch, which can test both components at once. A
    # foreground run later gets that job through salloc.
    is_batch = settings.detach or settings.ps_options
    job = sbatch_job(settings) if is_batch else srun_job(settings, ["true"])
    script = sbatch_request(settings, ["true"]).script if is_batch else ""
    env = client_environment(os.environ, new_job=True) | {"SLURM_TIME_FORMAT": "%s"}
    done = run(job.with_defaults("--test-only").words(), env, script)
    return done.stderr + done.stdout


def _with_cpu_for_each_task(
    negotiation: Negotiation, grant: Grant, site: Site, cap: Cap | None
) -> Grant:
    """On shared nodes, request one CPU for each task if the site's default gives fewer."""
    settings = grant.settings
    if settings.exclusive or has_cpus(settings):
        return grant
    most_gpus = max((kind.gpus for kind in site.kinds_in(grant.partitions)), default=0)
    count = gpus_per_node(settings)
    tasks = len(node_slots(settings, 0, ["?"] * (most_gpus if count is None else count)))
    tasks = min(tasks, max(1, cap.amount)) if cap and cap.limit else tasks
    defaults = [site.config, *(site.partitions.get(name, {}) for name in grant.partitions)]
    has_default = count != 0 and any(
        "DefCpuPerGPU" in config.get("JobDefaults", "") for config in defaults
    )
    if (grant.cpus >= tasks * settings.worker_nodes if grant.cpus else has_default) or tasks == 1:
        return grant
    with_cpus = replace(settings, cpus_per_node=tasks)
    answer = (
        negotiation.tried(with_cpus, grant.partitions)
        if grant.cpus
        else replace(grant, settings=with_cpus)
    )
    return grant if isinstance(answer, str) else answer


def _describe_nodes(settings: JobPlan) -> str:
    most = settings.all_nodes - settings.num_nodes + (settings.max_nodes or settings.num_nodes)
    least = f"{settings.all_nodes:,} to " if settings.max_nodes else ""
    if not settings.exclusive:
        return f"sharing {least}{counted(most, 'node')} with other jobs"
    return f"taking whole nodes ({least}{most:,}; --noexclusive shares them)"


def _remarks(asked: JobPlan, grant: Grant, site: Site, caps: Mapping[str, Cap]) -> list[str]:
    """Return the remarks that explain to the user what psboot chose to request."""
    granted, remarks = grant.settings, []
    kinds = fitting(granted, site.kinds_in(grant.partitions))
    binding = binding_caps(caps, kinds) if asked.exclusive else {}
    if granted.partition != asked.partition:
        remarks.append(f"the default partition has no GPUs; using partition {granted.partition}")
    if granted.has_unlisted_gpus:
        consequence = (
            "whole nodes come with theirs" if granted.exclusive else "shared nodes give none"
        )
        remarks.append(f"Slurm lists no GPUs here, so {consequence}")
    elif granted.takes_all_gpus:
        count = gpus_per_node(granted) or 0
        most = max((kind.gpus for kind in kinds), default=0)
        more = ", and using all that the nodes have" if most != count and granted.exclusive else ""
        remarks.append(f"asking for {counted(count, 'GPU')} per node{more}")
    elif granted.gres != asked.gres:
        why = "none are allowed" if GPU in binding else "none were found there"
        remarks.append(f"asking for no GPUs, since {why}")
    if asked.mem:
        binding.pop(MEMORY, None)
    if binding:
        remarks.append(_describe_limits(granted, binding))
    elif asked.exclusive and not granted.exclusive:
        remarks.append("the site does not give whole nodes, so these are shared")
    if grant.cpus is None:
        remarks.append("Slurm cannot say when it will start")
    return remarks


def _describe_limits(granted: JobPlan, binding: Mapping[str, Cap]) -> str:
    amounts = {CPU: granted.cpus_per_node, MEMORY: parse_megabytes(granted.mem or "")}
    taken = " and ".join(amount_words(name, amount) for name, amount in amounts.items() if amount)
    why = ", and ".join(dict.fromkeys(map(str, binding.values())))
    return f"taking {f'{taken} per node' if taken else 'no more'}, since {why}"


def _maintenance_notes(granted: JobPlan, grant: Grant) -> list[str]:
    """Return a note if the job must wait for a maintenance, which a shorter job might avoid."""
    if not grant.start or grant.start < time.time() + 60:
        return []
    begins = slurm_site.next_maintenance(grant.start, cluster_asked_for(granted))
    if begins is None:
        return []
    return [
        f"a maintenance begins in {duration(begins - time.time())}, and Slurm expects this job to "
        "start only after it; a --time that ends before then may let it start sooner"
    ]
