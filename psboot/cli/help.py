"""`--help` and `--helpfull`."""

import textwrap
from collections.abc import Iterable, Sequence

from psboot.cli.names import load_absl_flags
from psboot.launcher.invocation import load_trainer_flags, split_command
from psboot.launcher.settings import CHOICES
from psboot.plan.command import CLUSTER_FLAGS
from psboot.spec.flag_files import with_defaults
from psboot.spec.options import Option, options_of
from psboot.spec.settings import Settings
from psboot.spec.trainer_flags import own_names

_INTRODUCTION = """\
psboot starts a supervised training cluster on Slurm, or on this machine.

Examples:
  psboot --run_name demo --num_nodes 4 --synchronous
  psboot --run_name mine --num_nodes 4 -- python my_train.py --lr 0.1
  psboot --run_name ddp --num_nodes 2 --framework torch --detach -- python ddp.py
  psboot --run_name grid --sweep learning_rate=0.1,0.01 --sweep batch_size=32,64

  psboot status|logs|wait|cancel|report RUN    psboot list    psboot doctor
"""
_COMMON = (
    *("run_name", "num_nodes", "framework", "synchronous", "gres", "time", "max_restarts"),
    *("detach", "dry_run", "base_folder"),
)


def launcher_help(arguments: Sequence[str]) -> str:
    before, command = split_command(arguments)
    flags = load_trainer_flags(with_defaults(before), command, load_absl_flags)
    options, is_full = options_of(Settings), "--helpfull" in before
    title = "Flags:" if is_full else "Common flags (--helpfull lists all, VERB --help a verb's):"
    lines = [
        _INTRODUCTION,
        title,
        *option_lines(map(options.__getitem__, options if is_full else _COMMON)),
    ]
    if theirs := [name for name in own_names(flags) if name not in CLUSTER_FLAGS]:
        lines += ["", "The trainer's flags:" if command else "The reference trainer's flags:"]
        lines += [line for name in theirs for line in _entry(name, flags.by_name[name].help)]
    return "\n".join(lines)


def option_lines(options: Iterable[Option]) -> list[str]:
    lines = []
    for option in options:
        choices = f"<{'|'.join(CHOICES[option.name])}>: " if option.name in CHOICES else ""
        default = f" [{option.default}]" if option.default else ""
        lines += _entry(option.name, choices + option.help + default)
    return lines


def _entry(name: str, meaning: str) -> list[str]:
    first = f"  --{name} ".ljust(22)
    return textwrap.wrap(meaning, 80, initial_indent=first, subsequent_indent=" " * 22)
