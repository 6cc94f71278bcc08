"""Commands that are launchers themselves. One on each GPU would make a world of its own."""

import os
import re
import shlex
from collections.abc import Sequence

from msgspec import Struct

from psboot.base.errors import Refused
from psboot.launcher.invocation import split_command
from psboot.spec.flag_files import flag_name
from psboot.spec.settings import Settings

_MASTER = "--master_addr={psboot.master_addr} --master_port={psboot.master_port}"


class _Launcher(Struct, frozen=True):
    # Matches the words that call it, joined by spaces.
    call: str
    # The options that join its nodes into one world.
    joining: str
    # Its further options that those replace, with the number of values that each takes.
    replaced: dict[str, int]
    # An option or variable that shows that the user has joined the nodes already.
    sign: str


_LAUNCHERS = {
    "torchrun": _Launcher(
        r"torchrun|-m torch\.distributed\.(run|launch)",
        "--nnodes={psboot.num_nodes} --node_rank={psboot.node_rank} "
        f"--nproc_per_node={{psboot.num_gpus}} {_MASTER}",
        {"standalone": 0, "rdzv_backend": 1, "rdzv_endpoint": 1, "rdzv_id": 1},
        r"--nnodes(?![= ]1\b(?!:))|PET_NNODES",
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
_OWN_FLAGS = ("framework", "gpus_per_worker", "workers_per_node")


def check_nested_launcher(
    settings: Settings, arguments: Sequence[str], workers: Sequence[int]
) -> None:
    """Refuse a launcher whose copies would not meet. `workers` is their number on each node."""
    own, command = split_command(arguments)
    in_shell = len(command) > 2 and re.fullmatch(r"(.*/)?(ba|z|da)?sh", command[0])
    line = command[2] if in_shell and re.fullmatch(r"-\w*c", command[1]) else ""
    for name, launcher in _LAUNCHERS.items():
        found = re.search(rf"(?:^|[;&|\n]|\bexec |\bpython\S* )\s*({launcher.call})(?=\s)", line)
        end = None if line else _end_of_call(command, launcher)
        if not found and end is None:
            continue
        text = " ".join([*command, *(variable for variable, _ in settings.env), *os.environ])
        is_joined = re.search(launcher.sign, text) and "--standalone" not in text
        is_one_a_gpu = max(workers) > 1 and not re.search(
            r"psboot\.(rank|task)|PSBOOT_(RANK|TASK)", text
        )
        is_apart = sum(workers) > 1 and not is_joined
        is_unflagged = (
            settings.framework == "tf_ps" and settings.append_flags and not settings.trial_count
        )
        if not (is_one_a_gpu or is_apart or (is_unflagged and not line)):
            return
        if found:
            rest = _without_replaced(line[found.end() :].split(" "), launcher)
            script = f"{line[: found.end()]} {launcher.joining}{' '.join(rest)}"
            mended = [*command[:2], script, *command[3:]]
        else:
            mended = [
                *command[:end],
                *launcher.joining.split(),
                *_without_replaced(command[end:], launcher),
            ]
        flags = [
            *_without(own, dict.fromkeys(_OWN_FLAGS, 1)),
            "--framework=plain",
            "--gpus_per_worker=all",
        ]
        problem = (
            f"one {name} on each {'GPU' if max(workers) > 1 else 'node'} would each train alone"
        )
        raise Refused(
            f"{problem if sum(workers) > 1 else f'{name} would get the flags of --framework tf_ps'}. "
            f"Run its script with --framework torch in place of {name}, or run this:\n"
            f"  {shlex.join(['psboot', *flags, '--', *mended])}"
        )


def _end_of_call(command: Sequence[str], launcher: _Launcher) -> int | None:
    """Return the position of the launcher's first argument."""
    names = [os.path.basename(word) for word in command]
    for at, word in enumerate(names):
        for length in (1, 2):
            if re.fullmatch(launcher.call, " ".join(names[at : at + length])):
                # As in `conda run -n deepspeed`, or `uv run --with deepspeed`.
                is_value = at > 0 and names[at - 1] in ("-n", "--name", "--with", "--extra", "-e")
                if not is_value:
                    return at + length
        is_script = word.endswith(".py") or word in ("-m", "-c")
        if is_script or not re.fullmatch(_WRAPPERS, names[0]):
            return None
    return None


def _without_replaced(words: Sequence[str], launcher: _Launcher) -> list[str]:
    """Drop the launcher's own options that psboot gives, and none of its script's."""
    ends = (
        at
        for at, word in enumerate(words)
        if word.endswith(".py") or flag_name(word) in ("m", "module")
    )
    end = next(ends, len(words))
    options = dict.fromkeys(map(flag_name, launcher.joining.split()), 1) | launcher.replaced
    return [*_without(words[:end], options), *words[end:]]


def _without(words: Sequence[str], options: dict[str, int]) -> list[str]:
    kept, remaining = [], iter(words)
    for word in remaining:
        if flag_name(word) not in options:
            kept.append(word)
        elif options[flag_name(word)] and "=" not in word:
            next(remaining, None)
    return kept
