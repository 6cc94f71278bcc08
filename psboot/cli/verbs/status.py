"""`psboot status`."""

import json
import time
from dataclasses import asdict
from typing import Any

from psboot.base.errors import UsageError
from psboot.base.text import printable
from psboot.cli.definitions import FlagSet
from psboot.cli.verbs.verb import Verb, open_run
from psboot.display.console import is_terminal, open_console
from psboot.display.summary import summary
from psboot.display.table import table
from psboot.launcher.run import Run
from psboot.runs.phase import phase
from psboot.runs.samples import latest_use
from psboot.runs.view import TaskView
from psboot.spec.arguments import Given

_WATCH_SECONDS = 0.5
_SAMPLE_SECONDS = 2


def _add_flags(own: FlagSet) -> None:
    own.switch("json", "Print one JSON object.")
    own.switch("watch", "Follow the run until it ends.")


def _status(given: Given) -> int:
    if given["json"] and given["watch"]:
        raise UsageError("--json prints one object, so it cannot go with --watch. Choose one.")
    run = open_run(given)
    if given["watch"]:
        _watch(run)
    print(json.dumps(as_json(run), indent=1) if given["json"] else "\n".join(_lines(run)))
    return 0


def as_json(run: Run) -> dict[str, Any]:
    view, settings = run.view, run.settings
    return {
        "run_name": settings.run_name,
        "run_dir": run.folder.path,
        "backend": settings.backend,
        "state": view.state,
        "phase": phase(settings, view),
        "doubt": run.doubt or None,
        "job_id": view.job.job_id if view.job else None,
        "attempt": max(view.attempt, 0),
        "tasks": [_task(task) for task in view.all_tasks(settings)],
        "failure": asdict(view.failure) if view.failure else None,
    }


def _task(view: TaskView) -> dict[str, Any]:
    task = view.task
    found = {
        "role": task.role,
        "task": task.index,
        "node": task.node or None,
        "address": task.address or None,
        "gpu": ",".join(task.gpus) or None,
        "pid": view.pid,
        "exit_code": view.exit_code,
        "state": view.state,
    }
    return {**found, "parameters": task.parameters} if task.role == "trial" else found


def _lines(run: Run) -> list[str]:
    view, settings = run.view, run.settings
    job = f", job {view.job.job_id}" if view.job else ""
    lines = [f"{settings.run_name}: {view.state}{job}, attempt {max(view.attempt, 0)}"]
    if view.live:
        lines.append(phase(settings, view))
    if view.tasks and (view.live or not settings.sweep):
        columns = ("node", "address", "gpu", "pid", "state", "exit_code")
        tasks = {name: _task(task) for name, task in view.tasks.items()}
        rows = [(name, *(task[column] for column in columns)) for name, task in tasks.items()]
        lines += table([("task", *columns), *rows])
    lines += [f"note: {note}" for note in (*view.notes, run.doubt) if note]
    return [*map(printable, lines), *([] if view.live else summary(settings, view))]


def _watch(run: Run) -> None:
    """Poll the event log: file notifications do not cross a network file system."""
    view, shown, next_samples = run.view, "", 0.0
    with open_console(run.settings) as console:
        while view.live:
            if not is_terminal() and shown != (shown := phase(run.settings, view)):
                console.say(shown)
            if view.launch and is_terminal() and time.monotonic() > next_samples:
                next_samples = time.monotonic() + _SAMPLE_SECONDS
                for node, count in view.launch.gpu_counts.items():
                    for use in latest_use(run.folder, node, count):
                        view.launch.gpus[node, use.gpu] = use
            console.refresh(view)
            time.sleep(_WATCH_SECONDS)
            run.refresh()


VERB = Verb("status", "Show a run's state, its tasks and what went wrong.", _status, _add_flags)
