"""Fits the agents' job step to the nodes and GPUs that the job was given."""

from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from psboot.base.errors import Refused
from psboot.base.text import counted, listed
from psboot.protocol.node_facts import EVERY_NODE, NodeFacts
from psboot.slurm import hostlist, site
from psboot.slurm.commands import SlurmError, controller_was_away, through_outage
from psboot.slurm.gres import gpu_count
from psboot.slurm.job_plan import JobPlan
from psboot.slurm.job_request import Component, JobRequest
from psboot.slurm.job_resources import JobResources, read_job_resources
from psboot.slurm.jobs import Job
from psboot.slurm.user_options import GPU_OPTIONS, value_of


class StepSpec(Struct, frozen=True, omit_defaults=True):
    """The settings that are needed to plan a step."""

    num_nodes: int
    use_gpus: bool = True
    takes_all_gpus: bool = False
    has_unlisted_gpus: bool = False
    node_order: tuple[str, ...] = ()
    # The number of ps nodes in the second component of a heterogeneous job.
    ps_nodes: int = 0
    # Set if --num_nodes was a range. The step then uses all nodes that the job got.
    max_nodes: int | None = None

    @classmethod
    def of(cls, settings: JobPlan) -> "StepSpec":
        spec = cls(*(getattr(settings, name) for name in cls.__struct_fields__))
        if settings.ps_options:
            return replace(spec, num_nodes=settings.worker_nodes)
        return replace(spec, num_nodes=settings.all_nodes, ps_nodes=0)


class Step(Struct, frozen=True):
    """A planned step: its srun options, and the facts that the agents get about their nodes."""

    options: list[str]
    # The GPU count of each node, in rank order. It is None where it is unknown.
    gpus: dict[str, int | None]
    facts: NodeFacts


def plan_step(
    spec: StepSpec, held: JobResources, srun: Sequence[str], job: Job | None = None
) -> Step:
    """Choose the step's nodes and GPUs. The options already in `srun` override the planned ones."""
    spec = replace(spec, num_nodes=len(held.gpus)) if spec.max_nodes else spec
    nodes = _choose_nodes(spec, held, srun)
    counts = {node: held.gpus[node] for node in nodes}
    eligible = _eligible_nodes(spec, held, srun, nodes)
    others = [node for node in held.gpus if node not in eligible]
    is_pinned = spec.node_order or (others and eligible == nodes)
    options = [f"--nodelist={','.join(nodes)}"] if is_pinned else []
    # Slurm 22.05 refuses a step if any node that it could look at has too few GPUs.
    options += [f"--exclude={','.join(others)}"] if others else []
    options += [f"--nodes={len(nodes)}", f"--ntasks={len(nodes)}"] if spec.max_nodes else []
    gpu_options, per_node, in_all = _gpu_request(spec, held, counts, srun)
    facts = NodeFacts(
        site.addresses_of(eligible, job.cluster) if job else None,
        tuple(nodes) if spec.node_order else (),
        gpus_held=_group_by_count(counts),
        gpus_asked=_group_by_count(per_node),
        gpus_asked_in_all=in_all,
        owns_unlisted_gpus=spec.has_unlisted_gpus and held.has_whole_nodes,
    )
    is_known = not (facts.owns_unlisted_gpus or in_all or (per_node == {} and any(counts.values())))
    return Step(
        [*options, *gpu_options],
        {n: per_node.get(n, 0) if is_known else None for n in nodes},
        facts,
    )


def ps_step_options(held: JobResources, ps_nodes: int, group: int, *, no_kill: bool) -> Component:
    """Return the step's options for the component of the job that holds the ps nodes."""
    return (
        f"--het-group={group}",
        f"--nodelist={','.join(list(held.gpus)[:ps_nodes])}",
        *(f"--nodes={ps_nodes}", f"--ntasks={ps_nodes}", "--ntasks-per-node=1"),
        *("--whole", "--gres=none", "--input=none", "--cpu-bind=none"),
        *(["--no-kill"] if no_kill else []),
    )


def with_ps_nodes(step: Step, held: JobResources, ps_nodes: int, cluster: str = "") -> NodeFacts:
    """Return the step's node facts, with the ps component's nodes added at the end."""
    nodes = list(held.gpus)[:ps_nodes]
    worker_addresses, ps_addresses = step.facts.addresses, site.addresses_of(nodes, cluster)
    return replace(
        step.facts,
        addresses=None
        if worker_addresses is None or ps_addresses is None
        else worker_addresses | ps_addresses,
        order=(*step.gpus, *nodes),
        gpus_held=step.facts.gpus_held | {node: held.gpus[node] for node in nodes},
    )


def fit_to_own_job(
    spec: StepSpec, srun: JobRequest, job: Job, environ: Mapping[str, str]
) -> tuple[JobRequest, dict[str, str]]:
    """Fit srun to a job that psboot submitted. Return it and extra variables for the agents."""
    if spec.ps_nodes:
        return _fit_to_both_components(spec, srun, job, environ)
    try:
        held = _resources_of(job)
    except SlurmError:  # The step then inherits the job's request.
        return srun, {}
    step = _plan_or_inherit(spec, held, srun, job)
    return srun.with_defaults(*step.options), step.facts.variables()


def _plan_or_inherit(spec: StepSpec, held: JobResources, srun: JobRequest, job: Job) -> Step:
    """Plan the step, or else let it inherit the job's request. The coordinator names any lack."""
    try:
        return plan_step(spec, held, srun.options, job)
    except Refused:
        return Step([], dict.fromkeys(held.gpus), NodeFacts(gpus_held=_group_by_count(held.gpus)))


def _resources_of(job: Job) -> JobResources:
    """Return what the job holds. Wait if slurmctld is down, since no step can start without it."""
    held = through_outage(lambda: read_job_resources(job))
    if controller_was_away.is_set():
        job.wait_until_it_takes_steps()
    return held


def _fit_to_both_components(
    spec: StepSpec, srun: JobRequest, job: Job, environ: Mapping[str, str]
) -> tuple[JobRequest, dict[str, str]]:
    def resources_of(group: int) -> JobResources:
        try:
            component = Job(environ[f"SLURM_JOB_ID_HET_GROUP_{group}"], job.cluster)
            return _resources_of(component)
        except SlurmError:  # The step then inherits the job's request.
            nodes = hostlist.expand(environ[f"SLURM_JOB_NODELIST_HET_GROUP_{group}"])
            return JobResources(True, None, dict.fromkeys(nodes, 0), 0, 0, (), False)  # noqa: FBT003

    step, ps = _plan_or_inherit(spec, resources_of(0), srun, job), resources_of(1)
    ps_options = ps_step_options(ps, spec.ps_nodes, 1, no_kill="--no-kill" in srun.options)
    fitted = srun.with_defaults("--het-group=0", *step.options).with_component(ps_options)
    return fitted, with_ps_nodes(step, ps, spec.ps_nodes, job.cluster).variables()


def _choose_nodes(spec: StepSpec, held: JobResources, srun: Sequence[str]) -> list[str]:
    named, excluded = (
        hostlist.expand(text) if (text := value_of(srun, *options)) else []
        for options in (("--nodelist", "-w"), ("--exclude", "-x"))
    )
    if unknown := [node for node in (*spec.node_order, *named) if node not in held.gpus]:
        where = "$SLURM_HOSTFILE" if unknown[0] in spec.node_order else "--nodelist"
        raise Refused(f"{where} names {listed(unknown, 3)}, which the job does not have.")
    with_gpus_first = sorted(held.gpus, key=lambda node: spec.use_gpus and not held.gpus[node])
    candidates = spec.node_order or dict.fromkeys([*named, *with_gpus_first])
    nodes = [node for node in candidates if node not in excluded][: spec.num_nodes]
    if len(nodes) < spec.num_nodes:
        raise Refused(
            f"the run needs {counted(spec.num_nodes, 'node')} (--num_nodes), but only {listed(nodes) or 'none'} can be used."
        )
    return nodes if spec.node_order else [node for node in held.gpus if node in nodes]


def _eligible_nodes(
    spec: StepSpec, held: JobResources, srun: Sequence[str], nodes: list[str]
) -> list[str]:
    """Return all nodes that are as good as `nodes`, so that Slurm can place runs side by side."""
    counts = {held.gpus[node] for node in nodes}
    is_chosen = (
        spec.node_order or spec.ps_nodes or value_of(srun, "--nodelist", "-w", "--exclude", "-x")
    )
    if is_chosen or len(counts) > 1:
        return nodes
    return [node for node, count in held.gpus.items() if count in counts]


def _gpu_request(
    spec: StepSpec, held: JobResources, counts: Mapping[str, int], srun: Sequence[str]
) -> tuple[list[str], dict[str, int], int]:
    """Return the step's GPU options, and the GPU counts requested per node and in total."""
    least, total = min(counts.values()), sum(counts.values())
    if (user_gres := value_of(srun, "--gres")) is not None:
        return [], dict.fromkeys(counts, gpu_count(user_gres)), 0
    if not total or value_of(srun, *GPU_OPTIONS) is not None:
        return [], {}, 0
    if not spec.use_gpus:
        return ["--gres=none"], dict.fromkeys(counts, 0), 0
    # A step without GPU options inherits the job's request, including the GPU types.
    if held.asked_per_node and (
        not spec.takes_all_gpus or total == held.asked_per_node * len(counts)
    ):
        return [], dict.fromkeys(counts, held.asked_per_node), 0
    if len(counts) == len(held.gpus) and 0 < held.asked_in_all < total:
        return [], {}, held.asked_in_all
    if not least:
        without_gpus = [node for node, count in counts.items() if not count]
        raise Refused(
            f"{listed(without_gpus, 3)} in this job has no GPU, and Slurm would then give a step none. "
            f"Use the {counted(len(counts) - len(without_gpus), 'node')} with GPUs (--num_nodes), or --gres=none."
        )
    # Request GPUs per node in an overlapping step too, because there Slurm 22.05 leaves most of a
    # --gpus total unassigned.
    if total == least * len(counts) or "--overlap" in srun:
        gres = ",".join((f"gpu:{least}", *held.other_gres))
        return [f"--gres={gres}"], dict.fromkeys(counts, least), 0
    others = [f"--gres={','.join(held.other_gres)}"] if held.other_gres else []
    return [f"--gpus={total}", *others], dict(counts), 0


def _group_by_count(counts: Mapping[str, int]) -> dict[str, int]:
    """Group the nodes that have the same count under one key, to keep the facts small."""
    nodes: dict[int, list[str]] = {}
    for node, count in counts.items():
        nodes.setdefault(count, []).append(node)
    return {
        EVERY_NODE if len(nodes) == 1 else ",".join(names): count for count, names in nodes.items()
    }
