"""Building the srun, sbatch and salloc calls that start a run's agents."""

import math
import re
import shlex
from collections.abc import Sequence

from psboot.base import codec
from psboot.plan.request import Request
from psboot.slurm.durations import parse_duration, warning_seconds
from psboot.slurm.gres import speaks_of_gpus
from psboot.slurm.job_plan import JobPlan
from psboot.slurm.job_request import JobRequest
from psboot.slurm.jobs import tag
from psboot.slurm.step import StepSpec
from psboot.slurm.user_options import grouped, passed_on
from psboot.spec.paths import RunPaths

# In the foreground, --slurm_arg may hold these options, which srun has and salloc has not.
_STEP_ONLY = re.compile(
    r"--(cpu[-_]bind|mpi|export|task-.*|prolog|epilog|propagate|(no-)?container-.*|accel-bind"
    r"|unbuffered|kill-on-bad-exit|resv-ports|bcast.*|msg-timeout|preserve-env|slurmd-debug|whole"
    r"|exact|overlap|compress|disable-status|open-mode|quit-on-interrupt|relative|send-libs"
    r"|threads|wait)|-[EKTWXru]"
)
# Every agent gets srun's stdin, since Slurm need not put task 0 on the coordinator's node. One
# agent's death must leave the others time for an orderly stop.
STEP_OPTIONS = ("--input=all", "--kill-on-bad-exit=0", "--wait=0", "--cpu-bind=none")


def srun_job(settings: JobPlan, program: Sequence[str]) -> JobRequest:
    """Return the srun that gets a new job and runs `program` once on each of its nodes."""
    options = (*_step_options(settings), *job_options(settings), *settings.srun_arg)
    return JobRequest("srun", (options,), tuple(program))


def srun_step(settings: JobPlan, program: Sequence[str], more: Sequence[str] = ()) -> JobRequest:
    """Return the srun for a step in a job that exists, with all CPUs unless a number was given."""
    cpus = settings.cpus_per_node if settings.in_allocation else None
    given = [*more, *settings.srun_arg]
    share = [f"--cpus-per-task={cpus}"] if cpus else [] if "--exact" in given else ["--whole"]
    return JobRequest(
        "srun",
        ((*_step_options(settings), *_shape(settings, is_job=False), *share, *given),),
        tuple(program),
    )


def salloc_request(settings: JobPlan, program: Sequence[str]) -> Request:
    """Return the command that gets a job first, and then fits the step to the nodes that came."""
    groups = grouped(job_options(settings))
    for_job = tuple(w for name, words in groups if not _STEP_ONLY.fullmatch(name) for w in words)
    for_step = [word for name, words in groups if _STEP_ONLY.fullmatch(name) for word in words]
    salloc = JobRequest("salloc", (for_job,)).with_component(settings.ps_options)
    srun = srun_step(settings, program, for_step)
    role = (settings.python, "-m", "psboot", "--role", "allocate")
    spec = codec.encode(StepSpec.of(settings)).decode()
    return Request((*role, spec, *salloc.words(), "--", *srun.words()))


def sbatch_job(settings: JobPlan) -> JobRequest:
    limit = parse_duration(settings.time) if settings.time else None
    warning = min(math.ceil(warning_seconds(settings.warn_before, limit)), 65535)
    options = [
        "--parsable",
        "--requeue",
        "--open-mode=append",
        f"--output={_literal_path(RunPaths(settings.run_dir).batch_log)}",
        f"--signal=B:USR1@{warning}",
    ]
    if any(option.startswith("--exclude=") for option in settings.ps_options):
        options.append("--exclude=")  # Or sbatch would give the workers the ps nodes' exclusions.
    job = JobRequest("sbatch", ((*options, *job_options(settings)),))
    return job.with_component(settings.ps_options)


def sbatch_request(settings: JobPlan, program: Sequence[str]) -> Request:
    script = (
        "#!/bin/bash\n"
        "trap '' USR1  # The time-limit signal may come before psboot listens for it.\n"
        f"exec {shlex.join(settings.role_command('batch'))} -- \\\n"
        f"  {shlex.join(srun_step(settings, program).words())}\n"
    )
    return Request(sbatch_job(settings).words(), script)


def job_options(settings: JobPlan) -> list[str]:
    """Return the options that describe a new job, for srun, sbatch and salloc alike."""
    options = [*_shape(settings, is_job=True), f"--comment={tag(settings.submission)}"]
    if settings.gres != "none":
        options += options_for(settings, "gres")
    options += options_for(settings, "partition", "account", "qos", "time", "constraint")
    if settings.min_time:
        options.append(f"--time-min={settings.min_time}")
    if settings.cpus_per_node:
        options.append(f"--cpus-per-task={settings.cpus_per_node}")
    if settings.exclusive:
        options.append("--exclusive")
    if settings.node_order:
        options.append(f"--nodelist={','.join(settings.node_order)}")
    options += [*options_for(settings, "mem"), *settings.slurm_arg]
    others = passed_on(settings, "--gres")
    if others and not speaks_of_gpus(others) and settings.gres not in (None, "none"):
        # Only the last --gres counts.
        options.append(f"--gres={settings.gres},{others}")
    return options


def options_for(settings: JobPlan, *names: str) -> list[str]:
    """Return Slurm's option of the same name for each of these settings that is set."""
    return [f"--{name}={value}" for name in names if (value := getattr(settings, name))]


def _step_options(settings: JobPlan) -> list[str]:
    # The agents must outlive a task that is killed for memory, to report it and to restart it.
    return [*STEP_OPTIONS, *(["--oom-kill-step=0"] if settings.has_oom_kill_step else [])]


def _literal_path(path: str) -> str:
    # A backslash anywhere turns Slurm's % patterns off, and is itself dropped unless doubled.
    return path.replace("\\", "\\\\") if "\\" in path else path.replace("%", "%%")


def _shape(settings: JobPlan, *, is_job: bool) -> list[str]:
    # In a job of one component, the ps nodes are simply the last nodes of the step.
    is_one_part = settings.in_allocation and not settings.ps_options
    nodes = settings.all_nodes if is_one_part else settings.worker_nodes
    size = [f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1"]
    if settings.max_nodes and is_job:  # With any number of tasks, Slurm would give the low end.
        size = [f"--nodes={nodes}-{settings.max_nodes + settings.spare_nodes}"]
    elif settings.max_nodes:  # The step gets its size once the job's is known.
        size = ["--ntasks-per-node=1"]
    return [
        f"--job-name={settings.run_name}",
        *([f"--chdir={settings.linked_folder}"] if settings.linked_folder else []),
        *(["--no-kill"] if settings.survives_node_loss else []),
        *size,
    ]
