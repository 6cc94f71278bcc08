"""Detects a trainer command that is itself a launcher: torchrun, accelerate or deepspeed.

psboot starts the command once for each worker, so every copy would train alone. Such a command is
refused, with a corrected command line.
"""

import contextlib
import os
import re
import shlex
from collections.abc import Sequence

from msgspec import Struct

from psboot.base.errors import Refused
from psboot.launcher.checking.script_hints import script_warnings
from psboot.plan.frameworks import framework_of
from psboot.spec.flag_files import flag_name, split_command
from psboot.spec.settings import Settings

_MASTER = "--master_addr={psboot.master_addr} --master_port={psboot.master_port}"


class _Launcher(Struct, frozen=True):
    # A regex for the words that call the launcher, joined by spaces.
    call: str
    # The options that join the launcher's nodes into one distributed job.
    joining: str
    # Other options that `joining` replaces, with the number of values that each takes.
    replaced: dict[str, int]
    # A regex for an option or variable that shows that the user has already joined the nodes.
    sign: str


_LAUNCHERS = {
    "torchrun": _Launcher(
        r"torchrun|-m torch\.distributed\.(run|launch)",
        "--nnodes={psboot.num_nodes} --node_rank={psboot.node_rank} "
        f"--nproc_per_node={{psboot.num_gpus}} {_MASTER}",
        {"standalone": 0, "rdzv_backend": 1, "rdzv_endpoint": 1, "rdzv_id": 1},
        r"(?s)^(?=.*(--nnodes(?![= ]1\b(?!:))|PET_NNODES)).*(--node[-_]rank|--rdzv[-_]endpoint|PET_(NODE_RANK|RDZV))",
    ),
    "accelerate": _Launcher(
        r"accelerate launch|accelerate-launch|-m accelerate\.commands\.launch",
        "--multi_gpu --num_machines={psboot.num_nodes} --machine_rank={psboot.node_rank} "
        "--num_processes={psboot.total_gpus} --main_process_ip={psboot.master_addr} "
        "--main_process_port={psboot.master_port}",
        {"multi_gpu": 0},
        r"--machine[-_]rank|--rdzv[-_]backend",
    ),
    "deepspeed": _Launcher(
        r"deepspeed|-m deepspeed\.launcher\.runner",
        f"--no_ssh --hostfile={{psboot.hostfile}} --node_rank={{psboot.node_rank}} {_MASTER}",
        {"no_ssh": 0, "num_gpus": 1, "num_nodes": 1, "H": 1},
        r"--node[-_]rank",
    ),
}
# Programs that only run the command that follows them.
_WRAPPERS = (
    r"python[0-9.]*|env|uv|uvx|conda|mamba|micromamba|pixi|poetry|pdm|pipenv|time|timeout|nice"
)
_IN_A_SHELL = rf"(?:^|[;&|(])[ \t]*(?:(?:\w+=\S*|(?:\S*/)?(?:{_WRAPPERS}|exec|run|-u))[ \t]+)*(?:\S*/)?({{}})(?=\s)"
_REPLACED_PSBOOT_FLAGS = ("framework", "gpus_per_worker", "workers_per_node", "workers_per_trial")


def check_nested_launcher(
    settings: Settings, arguments: Sequence[str], workers: Sequence[int]
) -> list[str]:
    """Refuse a nested launcher whose copies would not connect to each other.

    `workers` is the worker count of each node. A shell script may call the launcher only
    conditionally, so a script gets a warning, which is returned. A command without a launcher gets
    the warnings about a forgotten --framework instead.
    """
    psboot_args, command = split_command(arguments)
    is_shell = len(command) > 1 and re.fullmatch(r"(.*/)?(ba|z|da)?sh", command[0])
    line = command[2] if is_shell and command[2:] and re.fullmatch(r"-\w*c", command[1]) else ""
    script = "" if line else _script_text(command[: 2 if is_shell else 1])
    text = " ".join([*command, script, *(name for name, _ in settings.env), *os.environ])
    for name, launcher in _LAUNCHERS.items():
        # Compiling the patterns would slow every start.
        if not any(word in text for word in (name, "torch.distributed")):
            continue
        shell_call = re.search(_IN_A_SHELL.format(launcher.call), line or script, re.MULTILINE)
        end = None if line or script else _end_of_call(command, launcher)
        if not shell_call and end is None:
            continue
        problem = _problem(settings, name, text, workers, takes_flags=not shell_call)
        if not problem:
            return []
        if script:
            return [
                f"warning: {problem}, if the script calls it; use --gpus_per_worker=all, and give it {launcher.joining}, as $PSBOOT_ variables"
            ]
        if shell_call:
            rest = " ".join(_without_replaced(line[shell_call.end() :].split(" "), launcher))
            corrected = [
                *command[:2],
                f"{line[: shell_call.end()]} {launcher.joining}{rest}",
                *command[3:],
            ]
        else:
            corrected = [
                *command[:end],
                *launcher.joining.split(),
                *_without_replaced(command[end:], launcher),
            ]
        gpus_per_worker = (
            sum(workers) * (settings.gpus_per_worker or 1) if settings.trial_count else "all"
        )
        flags = [
            *_without_options(psboot_args, dict.fromkeys(_REPLACED_PSBOOT_FLAGS, 1)),
            "--framework=plain",
            f"--gpus_per_worker={gpus_per_worker}",
        ]
        raise Refused(
            f"{problem}. Run its script with --framework torch in place of {name}, or run this:\n"
            f"  {shlex.join(['psboot', *flags, '--', *corrected])}"
        )
    return script_warnings(settings)


def _problem(
    settings: Settings, name: str, text: str, workers: Sequence[int], *, takes_flags: bool
) -> str:
    """Return what would go wrong with the launcher `name`, or "" if nothing would."""
    is_joined = re.search(_LAUNCHERS[name].sign, text) and "--standalone" not in text
    # A command that uses its rank or task number is meant to run as several copies.
    uses_rank = re.search(r"psboot\.(rank|task)|\$\{?PSBOOT_(RANK|TASK)", text)
    if not uses_rank and (max(workers) > 1 or (len(workers) > 1 and not is_joined)):
        return f"one {name} on each {'GPU' if max(workers) > 1 else 'node'} would each train alone"
    appends = framework_of(settings).takes_cluster_flags and settings.append_flags
    return (
        f"{name} would get the flags of --framework tf_ps"
        if appends and takes_flags and not uses_rank
        else ""
    )


def _script_text(words: Sequence[str]) -> str:
    if words and words[-1].endswith(".sh") and os.path.isfile(words[-1]):
        with (
            contextlib.suppress(OSError),
            open(words[-1], encoding="utf-8", errors="replace") as file,
        ):
            return file.read(100_000)
    return ""


def _end_of_call(command: Sequence[str], launcher: _Launcher) -> int | None:
    """Return the index of the launcher's first argument, or None if it is not called."""
    names = [os.path.basename(word) for word in command]
    for index, word in enumerate(names):
        for length in (1, 2):
            if re.fullmatch(launcher.call, " ".join(names[index : index + length])):
                # As in `conda run -n deepspeed`, or `uv run --with deepspeed`.
                is_value = index > 0 and names[index - 1] in (
                    "-n",
                    "--name",
                    "--with",
                    "--extra",
                    "-e",
                )
                if not is_value:
                    return index + length
        is_script = word.endswith(".py") or word in ("-m", "-c")
        if is_script or not re.fullmatch(_WRAPPERS, names[0]):
            return None
    return None


def _without_replaced(words: Sequence[str], launcher: _Launcher) -> list[str]:
    """Drop the launcher options that psboot's suggestion sets, and keep the script's options."""
    ends = (
        index
        for index, word in enumerate(words)
        if word.endswith(".py") or flag_name(word) in ("m", "module")
    )
    end = next(ends, len(words))
    options = dict.fromkeys(map(flag_name, launcher.joining.split()), 1) | launcher.replaced
    return [*_without_options(words[:end], options), *words[end:]]


def _without_options(words: Sequence[str], options: dict[str, int]) -> list[str]:
    """Drop `options` from the words. The dict gives the number of values that each takes."""
    kept, remaining = [], iter(words)
    for word in remaining:
        if flag_name(word) not in options:
            kept.append(word)
        elif options[flag_name(word)] and "=" not in word:
            next(remaining, None)
    return kept
