"""The table of tasks, for `status` and for the report."""

from collections.abc import Iterable

from psboot.base.text import size
from psboot.runs.stragglers import rate_words
from psboot.runs.view import TaskView
from psboot.spec.settings import Settings

_ALWAYS = ("task", "node", "address", "gpu", "pid", "state", "exit_code")


def task_rows(settings: Settings, views: Iterable[TaskView]) -> list[list[str]]:
    """Return a heading and a row for each task, without the columns that none has a figure for."""
    rows = [_cells(settings, view) for view in views]
    shown = [name for name in rows[0] if name in _ALWAYS or any(row[name] for row in rows)]
    return [shown, *([row[name] for name in shown] for row in rows)]


def _cells(settings: Settings, view: TaskView) -> dict[str, str]:
    task, vitals = view.task, view.vitals
    cells = {
        "task": task.name + (f" ({settings.sidecar[task.index].name})" if view.role.lasts else ""),
        "node": task.node,
        "address": task.address,
        "gpu": ",".join(task.gpus),
        "pid": view.pid,
        "state": view.state,
        "exit_code": view.exit_code,
        "restarts": task.restarts or None,
        "step": vitals and vitals.step,
        "steps/s": rate_words(view),
        "peak memory": vitals and vitals.peak_memory and size(vitals.peak_memory),
        "CPU s": vitals and vitals.cpu_seconds,
    }
    return {name: "" if cell is None else str(cell) for name, cell in cells.items()}
