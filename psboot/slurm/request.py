"""The srun, sbatch and salloc command lines, as printable values."""

import math
import re
import shlex
from collections.abc import Sequence

from msgspec import Struct

from psboot.base import codec
from psboot.slurm.durations import parse_duration, warning_seconds
from psboot.slurm.jobs import tag
from psboot.slurm.step import StepSpec
from psboot.slurm.user_options import grouped, passed_on
from psboot.spec.paths import RunPaths
from psboot.spec.settings import Settings

# In the foreground --slurm_arg may hold options that srun has and salloc has not.
_STEP_ONLY = re.compile(
    r"--(cpu[-_]bind|mpi|export|task-.*|prolog|epilog|propagate|(no-)?container-.*|accel-bind"
    r"|unbuffered|kill-on-bad-exit|resv-ports|bcast.*|msg-timeout|preserve-env|slurmd-debug|whole"
    r"|exact|overlap|compress|disable-status|open-mode|quit-on-interrupt|relative|send-libs"
    r"|threads|wait)|-[EKTWXru]"
)


class Request(Struct, frozen=True):
    """What to run. With `script`, `argv` is sbatch and reads it from stdin."""

    argv: tuple[str, ...]
    script: str = ""
    # For the agents, on top of the environment.
    variables: dict[str, str] = {}
    # What running it does, for `--dry_run`.
    effect: str = "submit"


def role_command(settings: Settings, role: str) -> list[str]:
    place = ["--run_dir", settings.run_dir, "--submission", settings.submission]
    return [settings.python, "-m", "psboot", "--role", role, *place]


def srun_request(settings: Settings, program: Sequence[str], *, stdin: str = "0") -> Request:
    """Run `program` once on each node of a new job. The job and its step are one request."""
    return Request(
        ("srun", *_step_options(stdin), *job_options(settings), *settings.srun_arg, *program)
    )


def step_command(settings: Settings, stdin: str, more: Sequence[str] = ()) -> list[str]:
    """Return srun for a step in a job that exists, with all CPUs unless a number was given."""
    cpus = settings.cpus_per_node if settings.in_allocation else None
    theirs = [*more, *settings.srun_arg]
    share = [f"--cpus-per-task={cpus}"] if cpus else [] if "--exact" in theirs else ["--whole"]
    return ["srun", *_step_options(stdin), *_shape(settings), *share, *theirs]


def salloc_request(settings: Settings, program: Sequence[str], *, stdin: str = "0") -> Request:
    """Get a job first, and then shape the step to the nodes that came."""
    groups = grouped(job_options(settings))
    job = [word for name, words in groups if not _STEP_ONLY.fullmatch(name) for word in words]
    step = [word for name, words in groups if _STEP_ONLY.fullmatch(name) for word in words]
    role = (settings.python, "-m", "psboot", "--role", "allocate")
    spec = codec.encode(StepSpec.of(settings)).decode()
    return Request(
        (
            *role,
            spec,
            "salloc",
            *job,
            *_ps_component(settings),
            "--",
            *step_command(settings, stdin, step),
            *program,
        )
    )


def sbatch_request(settings: Settings, program: Sequence[str]) -> Request:
    script = (
        "#!/bin/bash\n"
        "trap '' USR1  # The time-limit signal may come before psboot listens for it.\n"
        f"exec {shlex.join(role_command(settings, 'batch'))} -- \\\n"
        f"  {shlex.join([*step_command(settings, '0'), *program])}\n"
    )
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
        options.append("--exclude=")  # sbatch gives a first component without one the last one's.
    return Request(("sbatch", *options, *job_options(settings), *_ps_component(settings)), script)


def job_options(settings: Settings) -> list[str]:
    options = [*_shape(settings), f"--comment={tag(settings.submission)}"]
    if settings.gres != "none":
        options += named(settings, "gres")
    options += named(settings, "partition", "account", "qos", "time", "constraint")
    if settings.cpus_per_node:
        options.append(f"--cpus-per-task={settings.cpus_per_node}")
    if settings.exclusive:
        options.append("--exclusive")
    if settings.node_order:
        options.append(f"--nodelist={','.join(settings.node_order)}")
    options += [*named(settings, "mem"), *settings.slurm_arg]
    others = passed_on(settings, "--gres")
    if others and others != "none" and settings.takes_all_gpus:  # Only the last --gres counts.
        options.append(f"--gres={settings.gres},{others}")
    return options


def _ps_component(settings: Settings) -> list[str]:
    return [":", *settings.ps_options] if settings.ps_options else []


def named(settings: Settings, *names: str) -> list[str]:
    return [f"--{name}={value}" for name in names if (value := getattr(settings, name))]


def _literal_path(path: str) -> str:
    # A backslash anywhere turns Slurm's % patterns off, and is itself dropped unless doubled.
    return path.replace("\\", "\\\\") if "\\" in path else path.replace("%", "%%")


def _shape(settings: Settings) -> list[str]:
    # In a job of one component, the ps nodes are simply its last.
    is_one_part = settings.in_allocation and not settings.ps_options
    nodes = settings.all_nodes if is_one_part else settings.worker_nodes
    name = f"--job-name={settings.run_name}"
    folder = [f"--chdir={settings.linked_folder}"] if settings.linked_folder else []
    outlives = ["--no-kill"] if settings.survives_node_loss else []
    return [
        name,
        *folder,
        *outlives,
        f"--nodes={nodes}",
        f"--ntasks={nodes}",
        "--ntasks-per-node=1",
    ]


def _step_options(stdin: str) -> list[str]:
    # One agent's death must leave the others time for an orderly stop.
    return [f"--input={stdin}", "--kill-on-bad-exit=0", "--wait=0", "--cpu-bind=none"]
