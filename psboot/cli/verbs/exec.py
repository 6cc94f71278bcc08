"""`psboot exec`: runs a command or a shell on a task's node, with its environment and GPUs."""

import os
import signal
import sys
from typing import Annotated, NoReturn

from msgspec import Struct

from psboot.backends.backend import ExecOptions
from psboot.base.errors import Refused
from psboot.cli.verbs.verb import Verb, open_run
from psboot.launcher.control import node_commands
from psboot.launcher.control.tracking import TrackedRun
from psboot.protocol.control_requests import ControlRequest
from psboot.runs.task_names import task_called
from psboot.spec.arguments import Given
from psboot.spec.options import Option, options_of
from psboot.spec.value_types import TEXT


class _Flags(Struct):
    task: Annotated[str | None, Option(TEXT, "The task to be beside. Unset: the chief.")] = None


def exec_control_client(
    run: TrackedRun, node: str, request: ControlRequest, options: ExecOptions
) -> NoReturn:
    """Replace this process with the command that sends `request` to the agent on `node`."""
    (argv,) = node_commands.commands(run, [node], request, options)
    sys.stdout.flush()
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execvpe(argv[0], argv, node_commands.environment(run))  # noqa: S606


def _exec(given: Given) -> int:
    run = open_run(given)
    launch, tasks = node_commands.live_launch(run), run.view.tasks | run.view.sidecars
    name = task_called(run, given["task"])
    if run.settings.trial_count and not given["task"]:
        name = next((task_name for task_name, view in run.view.tasks.items() if view.active), name)
    view = tasks.get(name.partition(".")[0])
    if view is None or view.task.node in launch.left:
        raise Refused(f"{name} is on no node now. See `psboot status`.")
    options = ExecOptions(has_input=True, has_terminal=os.isatty(0) and os.isatty(1), has_gpus=True)
    exec_control_client(
        run, view.task.node, ControlRequest("exec", name, given["command"]), options
    )


VERB = Verb(
    "exec",
    "Run a command, or a shell, on a task's node, in its environment and on its GPUs.",
    _exec,
    options_of(_Flags),
    only_reads=False,
    takes_command=True,
)
