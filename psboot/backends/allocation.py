"""A run inside the user's own salloc or sbatch job: it is one step of that."""

import os
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from psboot.backends.agent_processes import AgentProcesses
from psboot.backends.backend import Sighting, Target
from psboot.backends.slurm import SlurmBackend, SrunAgents, job_of
from psboot.base.errors import Refused
from psboot.base.text import counted
from psboot.plan.layout import expected_gpus
from psboot.runs.record import RunRecord
from psboot.slurm import hostlist, site
from psboot.slurm.commands import SlurmError
from psboot.slurm.environment import client_environment, host_file_order, job_in
from psboot.slurm.holdings import Holdings, parse_holdings
from psboot.slurm.jobs import Job
from psboot.slurm.options import value_of
from psboot.slurm.request import Request, named, step_command
from psboot.slurm.step import StepWish, plan_step
from psboot.spec.arguments import Given
from psboot.spec.kinds import ALL_NODES
from psboot.spec.options import options_of
from psboot.spec.settings import Resources, Settings


class AllocationBackend(SlurmBackend):
    """The job is the user's, so only the step is ever cancelled."""

    def target(self, settings: Settings, own: Given) -> Target | None:
        if not job_in(os.environ) or settings.detach or not site.has_client():
            return None
        # Site defaults describe new jobs; here the allocation decides.
        unset = {
            name: option.default
            for name, option in options_of(Resources).items()
            if name not in ("num_nodes", "srun_arg") and not own.on_command_line(name)
        }
        settings, job = _in_component(replace(settings, **unset), os.environ)
        try:
            held = parse_holdings(job.describe("--details") or "")
            here = site.read_site()
        except SlurmError as error:
            raise Refused(
                f"Slurm does not answer about job {job.id}: {error}. Try again later."
            ) from None
        if not _is_ours(held, here.name, os.environ):
            return None
        settings = _fitted(settings, job, held, lists_no_gpus=here.lists_no_gpus)
        step = plan_step(StepWish.of(settings), held, _step(settings, "0"), job)
        gpus = [expected_gpus(replace(settings, num_nodes=1), n)[0] for n in step.gpus.values()]
        facts = replace(step.facts, job_id=job.id)
        return Target(settings, gpus, _notes(settings, job, held), here, (), facts, step.options)

    def has_run(self, settings: Settings) -> bool:
        return settings.in_allocation

    def request(self, target: Target, program: Sequence[str], *, stdin: str = "0") -> Request:
        srun, *options = _step(target.settings, stdin)
        variables = target.facts.variables() if target.facts else {}
        return Request((srun, *target.step_options, *options, *program), variables=variables)

    def environment(self, environ: Mapping[str, str]) -> Mapping[str, str]:
        return client_environment(environ, new_job=False)

    def start(
        self, _settings: Settings, argv: Sequence[str], env: Mapping[str, str]
    ) -> AgentProcesses:
        return SrunAgents(argv, env, owns_job=False)

    def _ask_slurm(self, run: RunRecord) -> Sighting:
        job, launch = job_of(run), run.view.launch
        info = job.info() if job else None
        if job is None or info is None or info.over:
            return Sighting(is_alive=False, job=info)
        return Sighting(launch is not None and job.has_step(launch.event.step))

    def force_stop(self, run: RunRecord) -> bool:
        job, launch = job_of(run), run.view.launch
        if job and launch:
            job.cancel(launch.event.step)
        return bool(job and launch)


def _step(settings: Settings, stdin: str) -> list[str]:
    return step_command(
        settings, stdin, [*named(settings, "gres", "mem", "time"), *settings.slurm_arg]
    )


def _in_component(settings: Settings, environ: Mapping[str, str]) -> tuple[Settings, Job]:
    """Choose the part of a heterogeneous job: the one asked for, or else the one that we are on."""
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


def _is_ours(held: Holdings, cluster: str, environ: Mapping[str, str]) -> bool:
    """Tell whether the variables are of this live job: a shell can keep them for weeks."""
    is_same_cluster = not cluster or environ.get("SLURM_CLUSTER_NAME", cluster) == cluster
    nodes = environ.get("SLURM_JOB_NODELIST")
    is_same_place = (
        not nodes or "SLURM_HET_SIZE" in environ or held.gpus.keys() & hostlist.expand(nodes)
    )
    return held.is_running and held.uid == os.geteuid() and is_same_cluster and bool(is_same_place)


def _fitted(settings: Settings, job: Job, held: Holdings, *, lists_no_gpus: bool) -> Settings:
    order = host_file_order(os.environ)
    count = len(order or held.gpus) if settings.num_nodes == ALL_NODES else settings.num_nodes
    if count > len(held.gpus):
        raise Refused(
            f"--num_nodes is {count}, but job {job.id}, which this shell is in, has "
            f"{counted(len(held.gpus), 'node')}. Lower it, or submit a new job with --detach."
        )
    # Inside a step, such as `srun --pty bash`, we would wait for that step for ever.
    is_in_step = int(os.environ.get("SLURM_STEP_ID", "-1")) in range(0xFFFFFFF0)
    return replace(
        settings,
        backend="slurm",
        in_allocation=True,
        num_nodes=count,
        node_order=order,
        use_gpus=settings.gres != "none",
        has_unlisted_gpus=lists_no_gpus,
        slurm_arg=("--overlap", *settings.slurm_arg) if is_in_step else settings.slurm_arg,
    )


def _notes(settings: Settings, job: Job, held: Holdings) -> list[str]:
    notes = [f"using Slurm, inside job {job.id}"]
    if unused := len(held.gpus) - settings.num_nodes:
        notes.append(
            f"this leaves {unused:,} of the job's {counted(len(held.gpus), 'node')} unused; "
            "--num_nodes all takes them too"
        )
    if int(os.environ.get("SLURM_HET_SIZE", "0")) > 1:
        notes.append(
            "only this component of the job is used; --srun_arg=--het-group=N picks another"
        )
    if settings.has_unlisted_gpus and settings.use_gpus and not held.has_whole_nodes:
        notes.append("Slurm lists no GPUs here, and only a job with --exclusive comes with them")
    return notes
