"""Finds workers whose step rate is far below that of the others."""

from collections.abc import Iterable

from psboot.base.text import listed
from psboot.runs.view import RunView, TaskView

_TIMES_SLOWER = 3


def _median(values: Iterable[float]) -> float:
    """Return the high median. Importing `statistics` would slow the launcher's start."""
    ordered = sorted(values)
    return ordered[len(ordered) // 2]


def stragglers(view: RunView) -> list[TaskView]:
    """Return the workers with under a third of the median rate, slowest first."""
    workers = [
        (task, vitals.steps_per_second, vitals.steps_taken)
        for task in view.tasks.values()
        if task.role.is_ranked and (vitals := task.vitals) and vitals.steps_per_second is not None
    ]
    if len(workers) < 2:
        return []
    median_rate = _median(rate for _, rate, _ in workers)
    # Compare step counts too: workers in lockstep pause together, but their agents report at
    # different times, so their rates can differ.
    median_steps = _median(steps for _, _, steps in workers)
    behind = [
        (rate, task)
        for task, rate, steps in workers
        if rate * _TIMES_SLOWER < median_rate
        and steps < median_steps
        and (task.active or not view.live)
    ]
    return [task for _, task in sorted(behind, key=lambda pair: pair[0])]


def rate_words(task: TaskView) -> str:
    rate = task.vitals.steps_per_second if task.vitals else None
    return "" if rate is None else f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"


def straggler_line(view: RunView) -> str | None:
    behind = stragglers(view)
    if not behind:
        return None
    rates = (
        t.vitals.steps_per_second or 0 for t in view.tasks.values() if t.vitals and t.role.is_ranked
    )
    names = listed((f"{t.task.name} on {t.task.node} ({rate_words(t)} steps/s)" for t in behind), 3)
    return f"far behind: {names}, where the usual rate is {_median(rates):,.3g}"
