"""Builds the exact command and environment of one task."""

import json
import os
from collections.abc import Iterable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from psboot.base.errors import Refused
from psboot.base.text import counted
from psboot.plan import placeholders
from psboot.plan.cluster_flags import MASTER, SPELLINGS, flag_words, flags_for, with_server
from psboot.plan.container import contained
from psboot.plan.frameworks import framework_of, master_of
from psboot.plan.roles import PS, SERVICE, WORKER, Role
from psboot.plan.slurm_variables import OTHER_RANK_VARIABLES, slurm_world
from psboot.plan.tasks import Context, is_mig
from psboot.spec.grid import as_given
from psboot.spec.paths import RunPaths
from psboot.spec.settings import Settings

# Linux refuses one argument or variable of this many bytes (MAX_ARG_STRLEN).
ARGUMENT_LIMIT = 128 * 1024
CLUSTER_FLAGS = SPELLINGS["task"]
# NVML and Slurm number cards in this order, so the card sampled is the card pinned.
CARD_ORDER = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


class Command(Struct, frozen=True):
    """What to execute. `variables` go on top of the inherited environment."""

    argv: tuple[str, ...]
    variables: dict[str, str]
    # Files to write first, by path.
    files: dict[str, str]
    # Inherited variables whose names have these prefixes are removed.
    dropped: tuple[str, ...] = ()


def task_command(settings: Settings, context: Context, inherited: Mapping[str, str]) -> Command:
    """Build a task's command. Raises Refused if Linux could not start it."""
    framework, task = framework_of(settings), context.task
    role, task_values = framework.role_of(task), _task_values(settings, context)
    values = placeholder_values(settings, context)
    argv = [
        _staged(word, settings, context.stage_dir)
        for word in _command_words(settings, context, values)
    ]
    argv += framework.arguments(settings, context)
    starts_server = settings.cluster_flags == MASTER and not (role.command or role.is_observer)
    if starts_server:
        argv = with_server(argv, role)
    # A trial gets Slurm variables of its own, or it would take the agent's rank for its rank.
    is_in_slot = role.is_queued or task.trial is not None
    needs_slurm_variables = is_in_slot and "SLURM_PROCID" in inherited
    variables = {
        **default_variables(settings, inherited),
        **{f"PSBOOT_{name.upper()}": value for name, value in task_values.items()},
        "CUDA_VISIBLE_DEVICES": task_values["gpu"],
        **CARD_ORDER,
        **_proxy_exceptions(context, inherited),
        **(slurm_world(settings, context) if needs_slurm_variables else {}),
        **(
            framework.environment(settings, _as_cuda_sees_it(context))
            if role.is_in_framework
            else {}
        ),
        **{
            name: _staged(placeholders.fill(value, values), settings, context.stage_dir)
            for name, value in settings.env
        },
    }
    files = {}
    if "hostfile" in placed_names(settings, role) | placeholders.names_in(settings.resume_arg):
        slots = (
            f"{node} slots={n * int(task_values['num_gpus'])}\n"
            for node, n in context.cluster.nodes.items()
        )
        files[values["hostfile"]] = "".join(slots)
    if task.trial_number is not None:
        files[os.path.join(task_values["train_dir"], "params.json")] = (
            json.dumps(as_given(settings.sweep, task.parameters)) + "\n"
        )
    if framework.takes_cluster_flags and settings.append_flags and role.is_in_framework:
        flags = [placeholders.fill(word, values) for word in flag_words(flags_for(settings, role))]
        if any(map(_too_long, flags)):
            path = os.path.join(context.scratch_dir, f"{task.name}.flags")
            files[path] = "\n".join(flags) + "\n"
            flags = [f"--flagfile={path}"]
        argv += flags
        if _too_long("TF_CONFIG=" + variables["TF_CONFIG"]) and not starts_server:
            del variables["TF_CONFIG"]
    _check_sizes(argv, variables, context)
    dropped = OTHER_RANK_VARIABLES if needs_slurm_variables or framework.speaks_slurm else ()
    argv = contained(settings, context, argv) if settings.container else argv
    return Command(tuple(argv), variables, files, dropped)


def _as_cuda_sees_it(context: Context) -> Context:
    """Show a task on a MIG instance as alone on its node, since a process can use only one."""
    if not any(map(is_mig, context.task.gpus)):
        return context
    task = replace(context.task, local_rank=min(context.task.local_rank, 0))
    return replace(context, task=task, node_workers=(task.gpus,))


def placed_names(settings: Settings, role: Role = WORKER) -> set[str]:
    """Return the names of the placeholders in a role's command, and in --env."""
    words = [*(role.command or settings.command), *(value for _, value in settings.env)]
    return placeholders.names_in(words)


def placeholder_values(settings: Settings, context: Context) -> dict[str, str]:
    parameters = context.task.parameters
    services = zip(settings.service, context.cluster.of(SERVICE), strict=False)
    return {
        **_task_values(settings, context),
        "ps_hosts": ",".join(context.cluster.of(PS)),
        "worker_hosts": ",".join(context.cluster.of(WORKER)),
        "hostfile": os.path.join(context.scratch_dir, f"{context.task.name}.hosts"),
        **{f"service.{service.name}": address for service, address in services},
        **{
            f"sweep.{name}": settings.passed_to_trial(parameters.get(name, ""))
            for name in settings.swept_names
        },
    }


def _command_words(settings: Settings, context: Context, values: Mapping[str, str]) -> list[str]:
    task = context.task
    role_command = framework_of(settings).role_of(task).command
    words = [placeholders.fill(word, values) for word in role_command or settings.command]
    if role_command:
        return words
    placed = placed_names(settings)
    swept = [
        f"--{k}={settings.passed_to_trial(v)}"
        for k, v in task.parameters.items()
        if f"sweep.{k}" not in placed
    ]
    resuming = [placeholders.fill(word, values) for word in settings.resume_arg]
    return [*words, *settings.trainer_flags, *swept, *(resuming if context.checkpoint else ())]


def _task_values(settings: Settings, context: Context) -> dict[str, str]:
    """Return the values that a task gets both as PSBOOT_* variables and as placeholders."""
    task, folder = context.task, RunPaths(settings.run_dir)
    trial, master = task.trial_number, master_of(context)
    values = {
        "role": task.role,
        "task": task.index,
        "rank": task.rank,
        "local_rank": task.local_rank,
        "num_workers": len(context.cluster.of(WORKER)) or 1,
        "num_ps": len(context.cluster.of(PS)),
        "num_evaluators": int(settings.evaluator),
        "node": task.node,
        "address": task.address,
        "port": task.address.rpartition(":")[2],
        "gpu": ",".join(task.gpus),
        "run_name": settings.run_name,
        "run_id": settings.run_id + ("" if trial is None else f"-{trial}"),
        "run_dir": folder.path,
        "train_dir": folder.train if trial is None else folder.trial(trial),
        "attempt": context.attempt,
        "restarts": task.restarts,
        "seed": (settings.base_seed + max(task.rank, 0)) * settings.seed_stride,
        "stage_dir": context.stage_dir,
        "checkpoint": context.checkpoint,
        "checkpoint_dir": os.path.dirname(context.checkpoint),
        "checkpoint_name": os.path.basename(context.checkpoint),
        "master_addr": master[0],
        "master_port": master[1],
        "node_rank": task.node_rank,
        "num_nodes": len(context.cluster.nodes) or 1,
        "num_gpus": len(task.gpus) or 1,
        "total_gpus": context.cluster.num_gpus or 1,
    }
    return {name: str(value) for name, value in values.items()}


def default_variables(settings: Settings, inherited: Mapping[str, str]) -> dict[str, str]:
    # The fault handler prints Python stacks on a crash, and when psboot aborts a hung task.
    defaults = {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}
    defaults.update(framework_of(settings).defaults)
    if interface := settings.network_interface or ("lo" if settings.stays_on_loopback else ""):
        defaults.update(dict.fromkeys(("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"), interface))
    return {name: value for name, value in defaults.items() if name not in inherited}


def _proxy_exceptions(context: Context, inherited: Mapping[str, str]) -> dict[str, str]:
    """Keep gRPC between tasks, and HTTP to a service, off the user's proxy, where they hang."""

    def extended(earlier: str, addresses: Iterable[str]) -> str:
        hosts = [address.rpartition(":")[0].strip("[]") for address in addresses]
        entries = dict.fromkeys([*earlier.split(","), "localhost", "127.0.0.1", *hosts])
        return ",".join(filter(None, entries))

    variables, services = {}, context.cluster.of(SERVICE)
    no_proxy = inherited.get("no_proxy", "")
    if any(inherited.get(name) for name in ("grpc_proxy", "https_proxy", "http_proxy")):
        addresses = (address for role in context.cluster.hosts.values() for address in role)
        # gRPC reads no_proxy only while no_grpc_proxy is unset.
        variables["no_grpc_proxy"] = extended(inherited.get("no_grpc_proxy") or no_proxy, addresses)
    no_proxy = no_proxy or inherited.get("NO_PROXY", "")
    has_proxy = any(name.lower() in ("http_proxy", "all_proxy") for name in inherited)
    if services and has_proxy and no_proxy != "*":
        variables |= dict.fromkeys(("no_proxy", "NO_PROXY"), extended(no_proxy, services))
    return variables


def staged_name(source: str) -> str:
    return os.path.basename(os.path.normpath(source))


def _staged(word: str, settings: Settings, stage_dir: str) -> str:
    """Redirect an argument such as PATH or NAME=PATH to the local copy, if PATH is staged."""
    if not settings.stage:
        return word
    for start in (0, *(index + 1 for index, letter in enumerate(word) if letter == "=")):
        path = os.path.normpath(os.path.join(settings.work_dir, word[start:]))
        if word[start:] and path in settings.stage:
            slash = "/" if word.endswith("/") else ""
            return word[:start] + os.path.join(stage_dir, staged_name(path)) + slash
    return word


def _too_long(word: str) -> bool:
    return len(os.fsencode(word)) >= ARGUMENT_LIMIT


def _check_sizes(argv: list[str], variables: Mapping[str, str], context: Context) -> None:
    long = [name for name, value in variables.items() if _too_long(f"{name}={value}")]
    long += [f"the argument {word[:30]}..." for word in argv if _too_long(word)]
    if long:
        raise Refused(
            f"with {counted(len(context.cluster.of(WORKER)), 'worker')}, {long[0]} passes "
            "Linux's limit of 128 KiB for one argument or variable. Use fewer workers "
            "(--gpus_per_worker), or tf_ps with --append_flags, which switches to a flag file."
        )
