"""Runs the launcher or a verb, and turns errors into a message and an exit status."""

import gc
import importlib
import os
import sys
from collections.abc import Sequence

from psboot.base.errors import Refused, Unreachable
from psboot.base.version import VERSION
from psboot.transport import credentials


def run(arguments: Sequence[str]) -> int:
    try:
        return _dispatch(arguments)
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
    if any(word.startswith(("--run_name", "--run-name")) for word in arguments):
        credentials.generate_ahead()
    from psboot.cli.names import HELP_FLAGS, VERBS
    from psboot.launcher.checking.invocation import split_command

    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="replace")
    psboot_arguments, _ = split_command(arguments)
    if psboot_arguments and psboot_arguments[0] in VERBS:
        from psboot.cli.verbs.verb import run_verb

        return run_verb(
            importlib.import_module(f"psboot.cli.verbs.{psboot_arguments[0]}").VERB, arguments[1:]
        )
    if "--version" in psboot_arguments:
        print(f"psboot {VERSION}")
        return 0
    if any(word in HELP_FLAGS for word in psboot_arguments):
        from psboot.cli.help import launcher_help

        print(launcher_help(arguments))
        return 0
    from psboot.cli.launch import launch

    return launch(arguments)
