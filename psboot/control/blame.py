"""Choosing the root cause among everything that went wrong."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from psboot.control.hints import hint_for, lost_a_peer
from psboot.control.messages import TaskExited
from psboot.plan.settings import Settings
from psboot.plan.tasks import Task
from psboot.runs.events import Failure
from psboot.runs.folder import RunFolder
from psboot.text import exit_words, listed

_WAITS_FOR_OTHERS = (
    r"tensorflow/python/(client/session|eager/|distribute/|training/(session_manager|server_lib))"
    r"|torch/(distributed|autograd|nn/parallel)/"
)


@dataclass
class Suspect:
    """Something that went wrong at `time`. A follower looks like the effect of something else."""

    time: float
    failure: Failure
    is_follower: bool = False


def root_cause(suspects: Sequence[Suspect]) -> Failure:
    first = min(suspects, key=lambda suspect: (suspect.is_follower, suspect.time))
    others = [s for s in suspects if s is not first and s.failure.kind == "task"]
    return replace(first.failure, followers=len(others))


def task_failure(settings: Settings, task: Task, exited: TaskExited, what: str = "") -> Failure:
    what = what or exit_words(exited.exit_code or 0)
    return Failure(
        "task",
        f"{task.name} on {task.node} {what}",
        task.node,
        task.role,
        task.index,
        exited.exit_code,
        exited.last_lines,
        RunFolder(settings.run_dir).task_log(task.name),
        hint_for(exited.last_lines, exited.exit_code),
    )


def task_suspect(settings: Settings, task: Task, exited: TaskExited, time: float) -> Suspect:
    is_follower = lost_a_peer(exited.last_lines, exited.exit_code)
    return Suspect(time, task_failure(settings, task, exited), is_follower)


def node_failure(node: str, what: str) -> Failure:
    return Failure("node", f"node {node} {what}", node)


def agent_ended(fate: str, *, had_joined: bool) -> str:
    return f"{'was lost' if had_joined else 'could not start'}: its agent ended ({fate})"


def unready_failure(settings: Settings, late: Sequence[Task]) -> Failure:
    names, first = listed(f"{task.name} on {task.node}" for task in late), late[0]
    return Failure(
        "task",
        f"not ready within {settings.ready_timeout:g} s (--ready={settings.ready}): {names}",
        first.node,
        first.role,
        first.index,
        log=RunFolder(settings.run_dir).task_log(first.name),
        hint="Check that --ready suits this trainer, or raise --ready_timeout.",
    )


def hang_failure(settings: Settings, task: Task, exited: TaskExited) -> Failure:
    stacks = RunFolder(settings.run_dir).stacks(task.name, exited.attempt)
    return replace(
        task_failure(settings, task, exited),
        kind="hang",
        reason=f"hung: no output or progress for {settings.hang_timeout:g} s; "
        f"the likely straggler is {task.name} on {task.node}",
        exit_code=None,
        hint=f"Its Python stacks are in {stacks}. If this was only slow, raise --hang_timeout.",
    )


def straggler(
    dumps: Sequence[TaskExited], steps: Mapping[str, int], last_active: Mapping[str, float]
) -> TaskExited:
    """Pick the task that the others were most likely waiting for."""
    alike = Counter(dump.stood_at for dump in dumps)

    def innocence(dump: TaskExited) -> tuple[float, ...]:
        waits = any(re.search(_WAITS_FOR_OTHERS, frame) for frame in dump.stood_at)
        return (
            not dump.was_frozen,
            dump.task not in last_active,  # A ps stands alone and silent by nature.
            waits,
            steps.get(dump.task, -1),
            alike[dump.stood_at],
            last_active.get(dump.task, 0),
        )

    return min(dumps, key=innocence)
