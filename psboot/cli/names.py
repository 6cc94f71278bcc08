"""The verb names, help flags and absl flag loader that the CLI's modules share. Quick to import."""

import contextlib
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from psboot.spec.trainer_flags import TrainerFlags

VERBS = (
    *("status", "logs", "wait", "cancel", "report", "list", "rerun", "diff", "rm", "doctor"),
    *("resume", "restart", "stacks", "exec", "attach", "fetch", "install", "completion"),
)
HELP_FLAGS = ("--help", "-h", "-help", "--helpshort", "-?", "--helpfull")


def load_absl_flags(modules: tuple[str, ...], folders: tuple[str, ...]) -> "TrainerFlags":
    from psboot.trainer_flags.in_process import AbslFlags  # Most commands need no absl.

    with contextlib.redirect_stdout(sys.stderr):  # With --detach, stdout is only for the job id.
        return AbslFlags(modules, folders)
