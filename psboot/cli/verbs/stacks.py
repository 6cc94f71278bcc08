"""`psboot stacks`: prints the Python stacks of a run's tasks, which keep running."""

from typing import Annotated

from msgspec import Struct

from psboot.base.errors import Refused, Unreachable
from psboot.base.text import printable
from psboot.cli.verbs.verb import Verb, open_run
from psboot.display.console import say
from psboot.display.stack_groups import stack_lines
from psboot.launcher.control import node_commands
from psboot.protocol.control_requests import ControlRequest
from psboot.runs.task_names import task_called
from psboot.spec.arguments import Given
from psboot.spec.options import Option, options_of
from psboot.spec.value_types import TEXT


class _Flags(Struct):
    task: Annotated[str | None, Option(TEXT, "One task, as worker-3. Unset: all.")] = None


def _stacks(given: Given) -> int:
    run = open_run(given)
    launch = node_commands.live_launch(run)
    task = task_called(run, given["task"]) if given["task"] else ""
    views = [*run.view.tasks.values(), *run.view.sidecars.values()]
    nodes = {view.task.node for view in views if view.active and task in ("", view.task.name)}
    if run.settings.has_cluster_trials:  # A trial may span several nodes.
        nodes = launch.nodes.keys() - launch.left
    if not nodes:
        raise Refused(
            f"{task or 'no task'} is {'not ' if task else ''}running. See `psboot status`."
        )
    printed, problem = node_commands.ask(run, sorted(nodes), ControlRequest("stacks", task))
    if not printed:
        raise Unreachable(f"no stacks came: {problem or 'no such task is running now.'}")
    print("\n".join(map(printable, stack_lines(printed))), end="")
    if problem:
        say(f"some are missing: {problem}", descriptor=2)
    return 0


VERB = Verb(
    "stacks", "Show where the tasks stand in Python. The run goes on.", _stacks, options_of(_Flags)
)
