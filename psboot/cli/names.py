"""What the command line's parts all need, and that is quick to import."""

import contextlib
import sys

from psboot.spec.trainer_flags import TrainerFlags

VERBS = (
    *("status", "logs", "wait", "cancel", "report", "list", "doctor"),
    *("restart", "stacks", "exec", "attach", "completion"),
)
HELP_FLAGS = ("--help", "-h", "-help", "--helpshort", "-?", "--helpfull")


def load_absl_flags(modules: tuple[str, ...], folders: tuple[str, ...]) -> TrainerFlags:
    from psboot.trainer_flags.in_process import AbslFlags  # Most commands need no absl.

    with contextlib.redirect_stdout(sys.stderr):  # stdout may be for the job id alone.
        return AbslFlags(modules, folders)
