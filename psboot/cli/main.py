"""Runs the launcher or a verb, and turns errors into a message and an exit status."""

import gc
import importlib
import os
import sys
from collections.abc import Callable, Sequence

from psboot.base.errors import Refused, Unreachable
from psboot.base.version import VERSION
from psboot.cli.names import HELP_FLAGS, VERBS
from psboot.spec.flag_files import split_command
from psboot.ssh.target import find_target
from psboot.transport import credentials


def run(arguments: Sequence[str]) -> int:
    return exit_status_of(lambda: _dispatch(arguments))


def exit_status_of(command: Callable[[], int]) -> int:
    try:
        return command()
    except Refused as error:
        print(f"psboot: {error}", file=sys.stderr)
        return 2
    except Unreachable as error:
        print(f"psboot: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader, such as `head`, has closed the pipe. Avoid a second error when Python exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 0
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        print(f"psboot: {where}{error.strerror or error}.", file=sys.stderr)
        return 2


def _dispatch(arguments: Sequence[str]) -> int:
    gc.set_threshold(50_000)  # Imports make many objects and no garbage.
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="replace")
    psboot_arguments, _ = split_command(arguments)
    verb = psboot_arguments[0] if psboot_arguments and psboot_arguments[0] in VERBS else ""
    is_about_psboot = verb == "completion" or {*HELP_FLAGS, "--version"} & {*psboot_arguments}
    if not is_about_psboot and (target := find_target(psboot_arguments)):
        from psboot.ssh.command_line import run_on_cluster

        return run_on_cluster(target, verb, arguments)
    if any(word.startswith(("--run_name", "--run-name")) for word in arguments):
        credentials.generate_ahead()
    if verb:
        from psboot.cli.verbs.verb import run_verb

        return run_verb(importlib.import_module(f"psboot.cli.verbs.{verb}").VERB, arguments[1:])
    if "--version" in psboot_arguments:
        print(f"psboot {VERSION}")
        return 0
    if any(word in HELP_FLAGS for word in psboot_arguments):
        from psboot.cli.help import launcher_help

        print(launcher_help(arguments))
        return 0
    from psboot.cli.launch import launch

    return launch(arguments)
