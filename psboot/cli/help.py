"""Builds the text of `--help` and `--helpfull`."""

import textwrap
from collections.abc import Iterable, Sequence

from psboot.cli.names import VERBS, load_absl_flags
from psboot.launcher.checking.build_settings import CHOICES
from psboot.launcher.checking.invocation import load_trainer_flags
from psboot.plan.command import CLUSTER_FLAGS
from psboot.spec.flag_files import split_command, with_defaults
from psboot.spec.options import Option, options_of
from psboot.spec.run_options import Options
from psboot.spec.trainer_flags import own_names

_INTRODUCTION = """\
psboot starts a supervised training cluster on Slurm, or on this machine.

Examples:
  psboot --run_name tf -N 4 --synchronous -- python train.py
  psboot --run_name ddp -N 2 --framework torch --detach -- python train.py
  psboot --run_name grid --sweep lr=0.1,0.01 -- python train.py
  psboot --run_name month -N 8 --framework torch --unattended \\
    --checkpoint 'out/checkpoint-*' \\
    --resume_arg='--resume={{psboot.checkpoint}}' -- python train.py

Verbs: {verbs}
"""
_COMMON = (
    *("run_name", "num_nodes", "framework", "partition", "time", "gres", "setup"),
    *("max_restarts", "unattended", "sweep", "detach", "dry_run"),
)


def launcher_help(arguments: Sequence[str]) -> str:
    psboot_arguments, command = split_command(arguments)
    flags = load_trainer_flags(with_defaults(psboot_arguments), command, load_absl_flags)
    options, is_full = options_of(Options), "--helpfull" in psboot_arguments
    title = "Flags:" if is_full else "Common flags (--helpfull lists all, VERB --help a verb's):"
    lines = [
        _INTRODUCTION.format(verbs=textwrap.fill(" ".join(VERBS), 72, subsequent_indent=" " * 7)),
        title,
        *option_lines(map(options.__getitem__, options if is_full else _COMMON)),
    ]
    trainer_names = [name for name in own_names(flags) if name not in CLUSTER_FLAGS]
    if trainer_names and (command or is_full):
        lines += ["", "The trainer's flags:" if command else "The reference trainer's flags:"]
        lines += [line for name in trainer_names for line in _entry(name, flags.by_name[name].help)]
    return "\n".join(lines)


def option_lines(options: Iterable[Option]) -> list[str]:
    lines = []
    for option in options:
        choices = f"<{'|'.join(CHOICES[option.name])}>: " if option.name in CHOICES else ""
        default = f" [{option.default}]" if option.default else ""
        name = f"{option.name}, -{option.short}" if option.short else option.name
        lines += _entry(name, choices + option.help + default)
    return lines


def _entry(name: str, meaning: str) -> list[str]:
    first = f"  --{name} ".ljust(22)
    return textwrap.wrap(meaning, 80, initial_indent=first, subsequent_indent=" " * 22)
