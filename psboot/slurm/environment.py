"""Handles Slurm's input variables, such as SBATCH_PARTITION, that the user's shell may have set.

There are three kinds. A *choice* becomes an option of the new job, whichever of srun, sbatch and
salloc it was meant for. A *hidden* variable would break psboot's call, so Slurm does not see it,
though the tasks do. All others are left for Slurm to honour. `commands.ask` handles the variables
of the query commands.
"""

import json
import re
from collections.abc import Mapping

from msgspec.structs import replace

from psboot.base.errors import Refused
from psboot.base.hidden_variables import HIDDEN_VARIABLE
from psboot.slurm import hostlist
from psboot.slurm.durations import parse_duration
from psboot.slurm.job_plan import JobPlan
from psboot.slurm.user_options import (
    MEMORY_OPTIONS,
    gpus_passed_on,
    has_cpus,
    passed_on,
)

# Slurm sets these when it grants GPUs. Inherited values would point at another job's GPUs.
GPU_VARIABLES = (
    *("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK"),
    *("HIP_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"),
)
# The choices, without their prefix. Each fills a `JobPlan` field or becomes a Slurm option.
_FIELDS = {
    "PARTITION": "partition",
    "ACCOUNT": "account",
    "QOS": "qos",
    "TIMELIMIT": "time",
    "CONSTRAINT": "constraint",
    "GRES": "gres",
    "MEM_PER_NODE": "mem",
}
_OPTIONS = (
    *("RESERVATION", "CLUSTERS", "WCKEY", "HINT", "THREADS_PER_CORE", "CPUS_PER_GPU"),
    *("GPUS", "GPUS_PER_NODE", "GPUS_PER_TASK", "MEM_PER_CPU", "MEM_PER_GPU"),
)
_PREFIX = "(?:SLURM|SRUN|SBATCH|SALLOC)_"
_HIDDEN = re.compile(
    rf"{_PREFIX}(?:"
    # These change the streams that carry live events, or the messages that psboot parses.
    r"LABELIO|STD(?:IN|OUT|ERR)MODE|INPUT|OUTPUT|ERROR|OPEN_MODE|UNBUFFEREDIO|DEBUG|DEBUG_FLAGS"
    r"|DISABLE_STATUS|STEP_KILLED_MSG_NODE_ID|SRUN_REDUCE_TASK_EXIT_MSG|EXIT_ERROR|EXIT_IMMEDIATE"
    # These could prevent one agent per node that has all of the job's resources there.
    r"|NTASKS\w*|NPROCS|CPUS_PER_\w+|TRES_\w+|GPUS(?:_PER_\w+)?|GRES|STEP_GRES|MEM_PER_\w+"
    r"|(?:CPU|GPU|MEM)_BIND\w*|HINT|DISTRIBUTION|DIST_PLANESIZE|HOSTFILE|ARBITRARY_NODELIST"
    r"|EXCLUSIVE|EXACT|OVERLAP|OVERCOMMIT|CLUSTERS|CONSTRAINT"
    # These change what runs, where, and with which environment.
    r"|ARRAY_INX|SRUN_MULTI|BCAST\w*|COMPRESS|SEND_LIBS|TEST_EXEC|REMOTE_CWD|WORKING_DIR"
    r"|EXPORT|EXPORT_ENV|GET_USER_ENV"
    # These change when the command returns, and what ends the job.
    r"|WAIT|IMMEDIATE|KILL_BAD_EXIT|KILL_CMD|(?:NO_)?BELL|NO_KILL|SIGNAL|(?:NO_)?REQUEUE"
    r")(?:_(?:HET|PACK)_GROUP_\d+)?|SLURMD_DEBUG|SBATCH_JOB_NAME"
)
# These are set by the user or the site, and not by an enclosing job.
_USER_OR_SITE_VARIABLE = re.compile(
    r"SLURM_(CONF|CONF_SERVER|CLUSTERS|JWT|TIME_FORMAT|PARTITION|ACCOUNT|QOS|RESERVATION|TIMELIMIT)"
)


def job_in(environ: Mapping[str, str]) -> str | None:
    """Return the job id in the environment, if any. That job may have ended long ago."""
    return environ.get("SLURM_JOB_ID") or environ.get("SLURM_JOBID")


def without_job(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the environment without the variables that an enclosing or earlier job set."""
    if not job_in(environ):
        return dict(environ)
    return {
        name: value
        for name, value in environ.items()
        if not name.startswith(("SLURM_", "SLURMD_", "SRUN_"))
        or _USER_OR_SITE_VARIABLE.fullmatch(name)
    }


def is_hidden(name: str) -> bool:
    return bool(_HIDDEN.fullmatch(name))


def client_environment(environ: Mapping[str, str], *, new_job: bool) -> dict[str, str]:
    """Return the environment for srun, sbatch or salloc."""
    env = without_job(environ) if new_job else dict(environ)
    earlier = env.pop(HIDDEN_VARIABLE, "{}")
    hidden = {} if new_job else json.loads(earlier)
    hidden |= {name: env.pop(name) for name in list(filter(is_hidden, env))}
    hidden.pop("SLURM_EXPORT_ENV", None)
    env = {name: value for name, value in env.items() if name not in GPU_VARIABLES}
    # Otherwise a job started with --export=NONE would give its agents an empty environment.
    env["SLURM_EXPORT_ENV"] = "ALL"
    return env | ({HIDDEN_VARIABLE: json.dumps(hidden)} if hidden else {})


def with_choices(settings: JobPlan, environ: Mapping[str, str]) -> tuple[JobPlan, list[str]]:
    """Fill unset job options from Slurm's variables. Also returns the names of those used."""
    environ, used = without_job(environ), []
    prefixes = ("SBATCH", "SLURM", "SALLOC") if settings.detach else ("SLURM", "SALLOC", "SBATCH")
    for key in (*_FIELDS, *_OPTIONS):
        name = next((f"{p}_{key}" for p in prefixes if environ.get(f"{p}_{key}")), None)
        if name is None or _is_already_set(settings, key):
            continue
        used.append(name)
        if key == "TIMELIMIT":
            _check_time(name, environ[name])
        if key in _FIELDS:
            settings = replace(settings, **{_FIELDS[key]: environ[name]})
        else:
            settings = replace(
                settings, slurm_arg=(f"{_option(key)}={environ[name]}", *settings.slurm_arg)
            )
    return replace(settings, use_gpus=settings.gres != "none"), used


def _check_time(variable: str, text: str) -> None:
    try:
        parse_duration(text)
    except ValueError as error:
        raise Refused(f"${variable}: {error}. Mend or unset it, or give --time.") from None


def _option(key: str) -> str:
    return "--" + _FIELDS.get(key, key.lower().replace("_", "-"))


def _is_already_set(settings: JobPlan, key: str) -> bool:
    """Tell whether a flag or an earlier variable has already set the option for `key`."""
    if key.startswith(("GPUS", "GRES")):
        return settings.gres is not None or gpus_passed_on(settings)
    if key.startswith("MEM_"):
        return settings.mem is not None or passed_on(settings, *MEMORY_OPTIONS) is not None
    if key == "CPUS_PER_GPU":
        return has_cpus(settings)
    is_set = key in _FIELDS and getattr(settings, _FIELDS[key]) is not None
    return is_set or passed_on(settings, _option(key)) is not None


def host_file_order(environ: Mapping[str, str]) -> tuple[str, ...]:
    """Return the nodes of $SLURM_HOSTFILE, each once. Raises Refused."""
    if not (path := environ.get("SLURM_HOSTFILE")):
        return ()
    try:
        with open(path, encoding="utf-8-sig") as file:
            # A line may hold several hosts, a comment, or a count as in `node*4`.
            words = re.sub(r"#.*|\*[0-9]+", "", file.read()).split()
        return tuple(
            dict.fromkeys(name for word in words for name in hostlist.expand(word.strip(",")))
        )
    except (OSError, ValueError) as error:
        problem = getattr(error, "strerror", error)
        raise Refused(
            f"cannot read $SLURM_HOSTFILE, {path}: {problem}. Mend or unset it."
        ) from None
