"""The backend that runs as one step inside the user's own salloc or sbatch job."""

import os
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from psboot.backends.agent_processes import AgentProcesses
from psboot.backends.backend import Liveness, Target
from psboot.backends.slurm_backend import SlurmBackend, SrunAgents, job_of
from psboot.base.errors import Refused
from psboot.base.text import counted
from psboot.plan.layout import expected_gpus
from psboot.runs.record import RunRecord
from psboot.slurm import hostlist, site
from psboot.slurm.commands import SlurmError
from psboot.slurm.environment import client_environment, host_file_order, job_in
from psboot.slurm.job_request import JobRequest
from psboot.slurm.job_resources import JobResources, parse_job_resources
from psboot.slurm.jobs import Job
from psboot.slurm.queue_listing import QueueListing
from psboot.slurm.request import Request, options_for, srun_step
from psboot.slurm.step import StepSpec, plan_step, ps_step_options, with_ps_nodes
from psboot.slurm.user_options import value_of
from psboot.spec.arguments import Given
from psboot.spec.options import options_of
from psboot.spec.settings import Resources, Settings
from psboot.spec.value_types import ALL_NODES


class AllocationBackend(SlurmBackend):
    """Runs in an existing job. The job is the user's, so psboot only ever cancels the step."""

    def target(self, settings: Settings, own: Given) -> Target | None:
        if not job_in(os.environ) or settings.detach or not site.has_client():
            return None
        # Site defaults describe new jobs; here the allocation decides.
        unset = {
            name: option.default
            for name, option in options_of(Resources).items()
            if name not in ("num_nodes", "srun_arg") and not own.on_command_line(name)
        }
        settings = replace(settings, **unset)
        try:
            settings, ps_resources = _with_ps_component(settings, os.environ)
            settings, job = _in_component(settings, os.environ)
            held = parse_job_resources(job.describe("--details") or "")
            here = site.read_site()
        except SlurmError as error:
            raise Refused(
                f"Slurm does not answer about job {job_in(os.environ)}: {error}. Try again later."
            ) from None
        if not _is_ours(held, here.name, os.environ):
            return None
        settings = _fitted(settings, job, held, lists_no_gpus=here.lists_no_gpus)
        settings = replace(settings, has_oom_kill_step=here.has_oom_kill_step)
        step = plan_step(StepSpec.of(settings), held, _step(settings, ()).options, job)
        one = replace(settings, num_nodes=1, spare_nodes=0, ps_nodes=0)
        gpus = [expected_gpus(one, count)[0] for count in step.gpus.values()]
        facts = step.facts
        if ps_resources:
            facts = with_ps_nodes(step, ps_resources, settings.ps_nodes)
            gpus += [[]] * settings.ps_nodes
        facts = replace(facts, job_id=job.id)
        return Target(settings, gpus, _notes(settings, job, held), here, (), facts, step.options)

    def has_run(self, settings: Settings) -> bool:
        return settings.in_allocation

    def request(self, target: Target, program: Sequence[str]) -> Request:
        srun = _step(target.settings, program).with_defaults(*target.step_options)
        variables = target.facts.variables() if target.facts else {}
        return Request(srun.with_component(target.settings.ps_options).words(), variables=variables)

    def environment(self, environ: Mapping[str, str]) -> Mapping[str, str]:
        return client_environment(environ, new_job=False)

    def start(
        self, _settings: Settings, argv: Sequence[str], env: Mapping[str, str]
    ) -> AgentProcesses:
        return SrunAgents(argv, env, owns_job=False)

    def _ask_slurm(self, run: RunRecord, listing: QueueListing | None) -> Liveness:
        job, launch = job_of(run, listing), run.view.launch
        info = job.info() if job else None
        if job is None or info is None or info.over:
            return Liveness(is_alive=False, job=info)
        return Liveness(launch is not None and job.has_step(launch.event.step))

    def force_stop(self, run: RunRecord) -> bool:
        job, launch = job_of(run), run.view.launch
        if job and launch:
            job.cancel(launch.event.step)
        return bool(job and launch)


def _step(settings: Settings, program: Sequence[str]) -> JobRequest:
    options = [*options_for(settings, "gres", "mem", "time"), *settings.slurm_arg]
    return srun_step(settings, program, options)


def _with_ps_component(
    settings: Settings, environ: Mapping[str, str]
) -> tuple[Settings, JobResources | None]:
    """Choose the ps nodes' component in a heterogeneous job, and return its resources too.

    Unless the user names components, the workers get the one with the most GPUs, and the ps get the
    one with the fewest.
    """
    groups = range(int(environ.get("SLURM_HET_SIZE", "0")))
    if not settings.ps_nodes or len(groups) < 2:
        return settings, None
    lines = [
        Job(environ[f"SLURM_JOB_ID_HET_GROUP_{n}"]).describe("--details") or "" for n in groups
    ]
    parts = [parse_job_resources(line) for line in lines]
    if not all(part.is_running for part in parts):
        return settings, None
    named = value_of([*settings.slurm_arg, *settings.srun_arg], "--het-group")
    by_gpus = sorted(groups, key=lambda n: (sum(parts[n].gpus.values()), -n))
    workers = named or str(by_gpus[-1])
    offered = [n for n in by_gpus if str(n) != workers and len(parts[n].gpus) >= settings.ps_nodes]
    if not offered:
        raise Refused(
            f"--ps_nodes is {settings.ps_nodes}, but no other component of this job has so many. Lower it."
        )
    group = min(offered, key=lambda n: f" Partition={settings.ps_partition} " not in lines[n])
    chosen = () if named else (f"--het-group={workers}",)
    # With `--num_nodes all`, the workers are not counted yet, but --min_nodes may apply.
    no_kill = bool(settings.spare_nodes or settings.min_nodes)
    options = ps_step_options(parts[group], settings.ps_nodes, group, no_kill=no_kill)
    settings = replace(settings, srun_arg=(*chosen, *settings.srun_arg), ps_options=options)
    return settings, parts[group]


def _in_component(settings: Settings, environ: Mapping[str, str]) -> tuple[Settings, Job]:
    """Return the job to run in, and the settings that select it.

    In a heterogeneous job, that is the component named by --het-group, or else the one that this
    shell runs on.
    """
    group = value_of([*settings.slurm_arg, *settings.srun_arg], "--het-group")
    if group is None:
        for number in range(1, int(environ.get("SLURM_HET_SIZE", "0"))):
            nodes = environ.get(f"SLURM_JOB_NODELIST_HET_GROUP_{number}")
            if nodes and environ.get("SLURMD_NODENAME") in hostlist.expand(nodes):
                group = str(number)
                settings = replace(settings, srun_arg=(f"--het-group={group}", *settings.srun_arg))
                break
    if group is None:
        return settings, Job(job_in(environ) or "")
    if not (job := environ.get(f"SLURM_JOB_ID_HET_GROUP_{group}")):
        raise Refused(
            f"--het-group={group} must be one component of the job that this shell is in."
        )
    return settings, Job(job)


def _is_ours(held: JobResources, cluster: str, environ: Mapping[str, str]) -> bool:
    """Tell whether the SLURM_* variables describe a running job of this user.

    They may be stale, because a shell can keep them for weeks after its job has ended.
    """
    is_same_cluster = not cluster or environ.get("SLURM_CLUSTER_NAME", cluster) == cluster
    nodes = environ.get("SLURM_JOB_NODELIST")
    is_same_place = (
        not nodes or "SLURM_HET_SIZE" in environ or held.gpus.keys() & hostlist.expand(nodes)
    )
    return held.is_running and held.uid == os.geteuid() and is_same_cluster and bool(is_same_place)


def _fitted(settings: Settings, job: Job, held: JobResources, *, lists_no_gpus: bool) -> Settings:
    """Return the settings with a node count that fits the job. Raises Refused."""
    order = host_file_order(os.environ)
    others = settings.spare_nodes + (0 if settings.ps_options else settings.ps_nodes)
    is_all, room = settings.num_nodes == ALL_NODES, len(order or held.gpus) - others
    count = max(1, room) if is_all else max(settings.num_nodes, min(settings.max_nodes or 0, room))
    if count + others > len(held.gpus):
        beside = f", with {others:,} more for the ps or as spares" if others else ""
        raise Refused(
            f"--num_nodes is {count}{beside}, but job {job.id}, which this shell is in, has "
            f"{counted(len(held.gpus), 'node')}. Lower it, or submit a new job with --detach."
        )
    if (settings.min_nodes or 0) > count:
        raise Refused(f"--min_nodes is above the run's {counted(count, 'node')}. Lower it.")
    # Inside a step, such as `srun --pty bash`, our step needs --overlap or it waits for ever.
    is_in_step = int(os.environ.get("SLURM_STEP_ID", "-1")) in range(0xFFFFFFF0)
    return replace(
        settings,
        backend="slurm",
        in_allocation=True,
        num_nodes=count,
        max_nodes=None,
        node_order=order,
        use_gpus=settings.gres != "none",
        has_unlisted_gpus=lists_no_gpus,
        slurm_arg=("--overlap", *settings.slurm_arg) if is_in_step else settings.slurm_arg,
    )


def _notes(settings: Settings, job: Job, held: JobResources) -> list[str]:
    notes = [f"using Slurm, inside job {job.id}"]
    if unused := len(held.gpus) - StepSpec.of(settings).num_nodes:
        notes.append(
            f"this leaves {unused:,} of the job's {counted(len(held.gpus), 'node')} unused; "
            "--num_nodes all takes them too"
        )
    if int(os.environ.get("SLURM_HET_SIZE", "0")) > 1 and not settings.ps_options:
        notes.append(
            "only this component of the job is used; --srun_arg=--het-group=N picks another"
        )
    if settings.has_unlisted_gpus and settings.use_gpus and not held.has_whole_nodes:
        notes.append("Slurm lists no GPUs here, and only a job with --exclusive comes with them")
    return notes
