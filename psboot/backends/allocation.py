"""The backend that runs as one step inside the user's own salloc or sbatch job."""

import logging
import os
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from psboot.backends.agent_processes import AgentProcesses
from psboot.backends.backend import Target
from psboot.backends.slurm_backend import SlurmBackend
from psboot.backends.srun_agents import SrunAgents
from psboot.base.errors import Refused
from psboot.base.text import counted
from psboot.plan.layout import expected_gpus
from psboot.plan.request import Request
from psboot.slurm import hostlist, site
from psboot.slurm.commands import SlurmError, through_outage
from psboot.slurm.environment import client_environment, host_file_order, job_in
from psboot.slurm.job_plan import JobPlan
from psboot.slurm.job_request import JobRequest
from psboot.slurm.job_resources import JobResources, read_job_resources
from psboot.slurm.jobs import Job
from psboot.slurm.request import options_for, srun_step
from psboot.slurm.step import StepSpec, plan_step, ps_step_options, with_ps_nodes
from psboot.slurm.user_options import value_of
from psboot.spec.arguments import Given
from psboot.spec.options import options_of
from psboot.spec.run_options import Resources
from psboot.spec.settings import Settings
from psboot.spec.value_types import ALL_NODES

_log = logging.getLogger("psboot")


class AllocationBackend(SlurmBackend):
    """Runs in an existing job. The job is the user's, so psboot only ever cancels the step."""

    def negotiate(self, asked: Settings, own: Given) -> Target | None:
        if not job_in(os.environ) or asked.detach or not site.has_client():
            return None
        # Site defaults describe new jobs; here the allocation decides.
        unset = {
            name: option.default
            for name, option in options_of(Resources).items()
            if name not in ("num_nodes", "srun_arg") and not own.on_command_line(name)
        }
        settings = replace(JobPlan.of(asked), **unset)
        try:
            _wait_for_controller(Job(job_in(os.environ) or ""))
            settings, ps_resources = _with_ps_component(settings, os.environ)
            settings, job = _choose_component(settings, os.environ)
            held = read_job_resources(job)
            this_site = site.read_site()
        except SlurmError as error:
            raise Refused(
                f"Slurm does not answer about job {job_in(os.environ)}: {error}. Try again later."
            ) from None
        if not _is_current_job(held, this_site.name, os.environ):
            return None
        settings = _fit_to_job(settings, job, held, lists_no_gpus=this_site.lists_no_gpus)
        settings = replace(settings, has_oom_kill_step=this_site.has_oom_kill_step)
        step = plan_step(StepSpec.of(settings), held, _srun_request(settings, ()).options, job)
        one_node = replace(settings, num_nodes=1, spare_nodes=0, ps_nodes=0)
        gpus = [expected_gpus(one_node, count)[0] for count in step.gpus.values()]
        facts = step.facts
        if ps_resources:
            facts = with_ps_nodes(step, ps_resources, settings.ps_nodes)
            gpus += [[]] * settings.ps_nodes
        facts = replace(facts, job_id=job.id)
        notes = _notes(settings, job, held)
        may_have_more = settings.has_unlisted_gpus or settings.gres is None
        return Target(
            settings,
            gpus,
            notes,
            this_site,
            (),
            facts,
            step.options,
            may_have_more_gpus=may_have_more,
        )

    def has_run(self, settings: Settings) -> bool:
        return settings.backend == self.name and not settings.has_own_job

    def request(self, target: Target, program: Sequence[str]) -> Request:
        plan = JobPlan.of(target.settings)
        srun = _srun_request(plan, program).with_defaults(*target.step_options)
        variables = target.facts.variables() if target.facts else {}
        return Request(srun.with_component(plan.ps_options).words(), variables=variables)

    def environment(self, environ: Mapping[str, str]) -> Mapping[str, str]:
        return client_environment(environ, new_job=False)

    def start(
        self, _settings: Settings, argv: Sequence[str], env: Mapping[str, str]
    ) -> AgentProcesses:
        return SrunAgents(argv, env, owns_job=False)

    def release_nodes(self, job: str, step: str) -> None:
        Job(job).cancel(step)


def _wait_for_controller(job: Job) -> None:
    """Wait while slurmctld is away, since a launcher that gave up would cost its job the nodes."""
    try:
        job.describe()
    except SlurmError as error:
        if not error.unanswered:
            return
        _log.warning("psboot: Slurm's controller does not answer; waiting for it in job %s", job.id)
        if (info := through_outage(job.info)) and not info.over:
            job.wait_until_it_takes_steps()


def _srun_request(settings: JobPlan, program: Sequence[str]) -> JobRequest:
    options = [*options_for(settings, "gres", "mem", "time"), *settings.slurm_arg]
    return srun_step(settings, program, options)


def _with_ps_component(
    settings: JobPlan, environ: Mapping[str, str]
) -> tuple[JobPlan, JobResources | None]:
    """Choose the ps nodes' component in a heterogeneous job, and return its resources too.

    Unless the user names components, the workers get the one with the most GPUs, and the ps get the
    one with the fewest.
    """
    groups = range(int(environ.get("SLURM_HET_SIZE", "0")))
    if not settings.ps_nodes or len(groups) < 2:
        return settings, None
    components = [read_job_resources(Job(environ[f"SLURM_JOB_ID_HET_GROUP_{n}"])) for n in groups]
    if not all(part.is_running for part in components):
        return settings, None
    named_group = value_of([*settings.slurm_arg, *settings.srun_arg], "--het-group")
    by_gpus = sorted(groups, key=lambda n: (sum(components[n].gpus.values()), -n))
    worker_group = named_group or str(by_gpus[-1])
    candidates = [
        n
        for n in by_gpus
        if str(n) != worker_group and len(components[n].gpus) >= settings.ps_nodes
    ]
    if not candidates:
        raise Refused(
            f"--ps_nodes is {settings.ps_nodes}, but no other component of this job has so many. Lower it."
        )
    group = min(candidates, key=lambda n: components[n].partition != settings.ps_partition)
    worker_options = () if named_group else (f"--het-group={worker_group}",)
    # With `--num_nodes all`, the workers are not counted yet, but --min_nodes may apply.
    no_kill = bool(settings.spare_nodes or settings.min_nodes)
    options = ps_step_options(components[group], settings.ps_nodes, group, no_kill=no_kill)
    settings = replace(settings, srun_arg=(*worker_options, *settings.srun_arg), ps_options=options)
    return settings, components[group]


def _choose_component(settings: JobPlan, environ: Mapping[str, str]) -> tuple[JobPlan, Job]:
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


def _is_current_job(held: JobResources, cluster: str, environ: Mapping[str, str]) -> bool:
    """Tell whether the SLURM_* variables describe a running job of this user.

    They may be stale, because a shell can keep them for weeks after its job has ended.
    """
    is_same_cluster = not cluster or environ.get("SLURM_CLUSTER_NAME", cluster) == cluster
    nodes = environ.get("SLURM_JOB_NODELIST")
    has_same_nodes = (
        not nodes or "SLURM_HET_SIZE" in environ or held.gpus.keys() & hostlist.expand(nodes)
    )
    return held.is_running and held.uid == os.geteuid() and is_same_cluster and bool(has_same_nodes)


def _fit_to_job(settings: JobPlan, job: Job, held: JobResources, *, lists_no_gpus: bool) -> JobPlan:
    """Return the settings with a node count that fits the job. Raises Refused."""
    order = host_file_order(os.environ)
    extra_nodes = settings.spare_nodes + (0 if settings.ps_options else settings.ps_nodes)
    is_all, available = settings.num_nodes == ALL_NODES, len(order or held.gpus) - extra_nodes
    count = (
        max(1, available)
        if is_all
        else max(settings.num_nodes, min(settings.max_nodes or 0, available))
    )
    if count + extra_nodes > len(held.gpus):
        extra_text = f", with {extra_nodes:,} more for the ps or as spares" if extra_nodes else ""
        raise Refused(
            f"--num_nodes is {count}{extra_text}, but job {job.id}, which this shell is in, has "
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


def _notes(settings: JobPlan, job: Job, held: JobResources) -> list[str]:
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
    if settings.survives_node_loss:
        notes.append(
            "unless this job was submitted with --no-kill, Slurm ends it when a node goes DOWN"
        )
    return notes
