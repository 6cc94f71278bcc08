"""Lists a run's tasks by name, and resolves a task name that the user typed."""

import os
import re

from psboot.base.errors import Refused, suggestion
from psboot.base.text import listed
from psboot.plan.frameworks import framework_of
from psboot.runs.record import RunRecord

_TASK = r"[a-z]+-\d+(\.[a-z]+-\d+)?"


def task_names(run: RunRecord) -> list[str]:
    """Return the tasks that have a log, or are about to."""
    files = os.listdir(run.folder.logs) if os.path.isdir(run.folder.logs) else []
    written = (name.removesuffix(".log") for name in files if re.fullmatch(rf"{_TASK}\.log", name))
    return sorted(
        {*written, *run.view.tasks, *run.view.sidecars}, key=lambda name: (name[0], len(name), name)
    )


def failed_tasks(run: RunRecord) -> list[str]:
    """Return the names of the failed trials, or of the task that was the root cause."""
    view = run.view
    failures = [trial.failure for trial in view.all_trials(run.settings)]
    failures = failures or [view.failure or next(reversed(view.earlier_failures), None)]
    return [
        os.path.basename(failure.log).removesuffix(".log")
        for failure in failures
        if failure and failure.role and failure.log
    ]


def task_called(run: RunRecord, name: str | None) -> str:
    """Resolve a task name, a sidecar's or a service's name, or a bare number. No name means the chief."""
    framework = framework_of(run.settings)
    if not name:
        return framework.chief
    for role in framework.roles:
        if role.index is not None and name == role.title:
            return role.task_name(role.index)
    if name.isdecimal():
        name = next(r for r in framework.roles if r.is_queued or r.is_ranked).task_name(name)
    names = task_names(run)
    may_start_later = run.view.live and (framework.driver.is_queued or not run.view.tasks)
    if name not in names and not (may_start_later and re.fullmatch(_TASK, name)):
        advice = suggestion(name, names)
        raise Refused(
            f"there is no task {name!r}.{advice} The tasks are: {listed(names) or 'none'}."
        )
    return name
