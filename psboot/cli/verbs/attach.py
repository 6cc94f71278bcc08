"""`psboot attach`: connects the terminal to the debugger of a task that waits in breakpoint()."""

import os
from typing import Annotated

from msgspec import Struct

from psboot.backends.backend import ExecOptions
from psboot.base.errors import Refused
from psboot.base.text import listed
from psboot.cli.verbs.exec import exec_control_client
from psboot.cli.verbs.verb import Verb, open_run
from psboot.display.console import say
from psboot.launcher.control import node_commands
from psboot.protocol.control_requests import ControlRequest
from psboot.runs.task_names import task_called
from psboot.spec.arguments import Given
from psboot.spec.options import Option, options_of
from psboot.spec.value_types import TEXT


class _Flags(Struct):
    task: Annotated[str | None, Option(TEXT, "The task. Unset: the first that waits.")] = None


def _attach(given: Given) -> int:
    run = open_run(given)
    node_commands.live_launch(run)
    paused = dict(sorted(run.view.paused.items(), key=lambda item: (len(item[0]), item[0])))
    if not paused:
        raise Refused("no task waits in breakpoint(). To see where they are, run `psboot stacks`.")
    name = task_called(run, given["task"]) if given["task"] else next(iter(paused))
    if name not in paused:
        raise Refused(f"{name} does not wait in breakpoint(). These do: {listed(paused)}.")
    say(f"{name} on {paused[name]}: `c` lets it go on, and Ctrl-D leaves it waiting", descriptor=2)
    options = ExecOptions(has_input=True, has_terminal=os.isatty(0) and os.isatty(1))
    exec_control_client(run, paused[name], ControlRequest("attach", name), options)


VERB = Verb(
    "attach",
    "Get the prompt of a task that waits in breakpoint().",
    _attach,
    options_of(_Flags),
    only_reads=False,
)
