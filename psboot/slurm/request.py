"""The srun and sbatch command lines, as printable values."""

import math
import re
import shlex
from collections.abc import Mapping, Sequence

from msgspec import Struct

from psboot.slurm.durations import parse_duration, warning_seconds
from psboot.slurm.jobs import tag
from psboot.slurm.resources import passed_on
from psboot.spec.paths import RunPaths
from psboot.spec.settings import Settings

# These would redirect or garble the stream that carries live events.
_STREAM_VARIABLES = re.compile(
    r"SLURM_(LABELIO|STD(IN|OUT|ERR)MODE|EXCLUSIVE|EXACT)|SRUN_(IN|OUT)PUT"
)
# Settings of the user or the site, which are no part of the job we were started in.
_KEPT_FOR_NEW_JOB = re.compile(r"SLURM_(CONF|CONF_SERVER|CLUSTERS|JWT|TIME_FORMAT)")


class Request(Struct, frozen=True):
    """What to run. With `script`, `argv` is sbatch and reads it from stdin."""

    argv: tuple[str, ...]
    script: str = ""
    # What running it does, for `--dry_run`.
    effect: str = "submit"

    def test_only(self) -> list[str]:
        return [self.argv[0], "--test-only", *self.argv[1:]]


def role_command(settings: Settings, role: str) -> list[str]:
    place = ["--run_dir", settings.run_dir, "--submission", settings.submission]
    return [settings.python, "-m", "psboot", "--role", role, *place]


def srun_request(settings: Settings, program: Sequence[str], *, stdin: str = "0") -> Request:
    """Run `program` once on each node, in a new job or in the allocation that we are in."""
    if not settings.in_allocation:
        options = _job_options(settings)
    else:
        cpus = settings.cpus_per_node
        options = [*_shape(settings), f"--cpus-per-task={cpus}" if cpus else "--whole"]
        options += _named(settings, "gres", "mem", "time") + list(settings.slurm_arg)
    return Request(("srun", *_step_options(stdin), *options, *program))


def sbatch_request(settings: Settings, program: Sequence[str]) -> Request:
    step = ["srun", *_step_options("0"), *_shape(settings), "--whole"]
    script = (
        "#!/bin/bash\n"
        "trap '' USR1  # The time-limit signal may come before psboot listens for it.\n"
        f"exec {shlex.join(role_command(settings, 'batch'))} -- \\\n"
        f"  {shlex.join([*step, *program])}\n"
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
    return Request(("sbatch", *options, *_job_options(settings)), script)


def _literal_path(path: str) -> str:
    # A backslash anywhere turns Slurm's % patterns off, and is itself dropped unless doubled.
    return path.replace("\\", "\\\\") if "\\" in path else path.replace("%", "%%")


def _shape(settings: Settings) -> list[str]:
    nodes = settings.num_nodes
    name = f"--job-name={settings.run_name}"
    return [name, f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1"]


def _step_options(stdin: str) -> list[str]:
    # One agent's death must leave the others time for an orderly stop.
    return [f"--input={stdin}", "--kill-on-bad-exit=0", "--wait=0", "--cpu-bind=none"]


def _job_options(settings: Settings) -> list[str]:
    options = [*_shape(settings), f"--comment={tag(settings.submission)}"]
    if settings.gres != "none":
        options += _named(settings, "gres")
    options += _named(settings, "partition", "account", "qos", "time", "constraint", "mem")
    if settings.cpus_per_node:
        options.append(f"--cpus-per-task={settings.cpus_per_node}")
    if settings.exclusive:
        options.append("--exclusive")
        if (
            not settings.mem
            and passed_on(settings, "--mem", "--mem-per-cpu", "--mem-per-gpu") is None
        ):
            options.append("--mem=0")
    return [*options, *settings.slurm_arg]


def _named(settings: Settings, *names: str) -> list[str]:
    return [f"--{name}={value}" for name in names if (value := getattr(settings, name))]


def client_environment(environ: Mapping[str, str], *, new_job: bool) -> dict[str, str]:
    """Return the environment for srun or sbatch."""
    leaves_a_job = new_job and "SLURM_JOB_ID" in environ

    def dropped(name: str) -> bool:
        # Slurm sets CUDA_VISIBLE_DEVICES only where it grants GPUs; ours would claim others'.
        if name == "CUDA_VISIBLE_DEVICES" or _STREAM_VARIABLES.fullmatch(name):
            return True
        of_old_job = name.startswith(("SLURM_", "SLURMD_", "SRUN_"))
        return leaves_a_job and of_old_job and not _KEPT_FOR_NEW_JOB.fullmatch(name)

    # Left alone, a job started with --export=NONE would hand its agents an empty environment.
    return {**{k: v for k, v in environ.items() if not dropped(k)}, "SLURM_EXPORT_ENV": "ALL"}
