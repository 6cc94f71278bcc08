"""`--help` and `--helpfull`."""

import textwrap
from collections.abc import Iterable, Sequence

from absl import flags

from psboot.cli import trainer_flags
from psboot.cli.definitions import launcher_flags
from psboot.cli.invocation import load_flag_modules, split_command
from psboot.plan.command import CLUSTER_FLAGS
from psboot.spec.flag_files import with_defaults

_INTRODUCTION = """\
psboot starts a supervised training cluster on Slurm, or on this machine.

Examples:
  psboot --run_name demo --num_nodes 4 --synchronous
  psboot --run_name mine --num_nodes 4 -- python my_train.py --lr 0.1
  psboot --run_name ddp --num_nodes 2 --framework torch --detach -- python ddp.py
  psboot --run_name grid --sweep learning_rate=0.1,0.01 --sweep batch_size=32,64

  psboot status|logs|cancel|report RUN    psboot list    psboot doctor
"""
_COMMON = (
    *("run_name", "num_nodes", "framework", "synchronous", "gres", "time", "max_restarts"),
    *("detach", "dry_run", "base_folder"),
)


def launcher_help(arguments: Sequence[str]) -> str:
    before, command = split_command(arguments)
    load_flag_modules(with_defaults(before), command)
    values, is_full = launcher_flags().values, "--helpfull" in before
    title = "Flags:" if is_full else "Common flags (--helpfull lists all, VERB --help a verb's):"
    lines = [_INTRODUCTION, title, *flag_lines(values, values if is_full else _COMMON)]
    if theirs := [name for name in trainer_flags.defined() if name not in CLUSTER_FLAGS]:
        whose = "The trainer's" if command else "The reference trainer's"
        lines += ["", f"{whose} flags:", *flag_lines(flags.FLAGS, theirs)]
    return "\n".join(lines)


def flag_lines(values: flags.FlagValues, names: Iterable[str]) -> list[str]:
    lines = []
    for name in names:
        flag = values[name]
        default = f" [{flag.default}]" if flag.default not in (None, False, "", []) else ""
        meaning = " ".join(flag.help.split()) + default
        lines += textwrap.wrap(
            meaning, 80, initial_indent=f"  --{name} ".ljust(22), subsequent_indent=" " * 22
        )
    return lines
