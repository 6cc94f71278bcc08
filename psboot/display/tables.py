"""The tables of tasks and of trials, for the terminal and for the report."""

from collections.abc import Iterable, Mapping, Sequence

from psboot.base.text import listed, printable, size
from psboot.plan.frameworks import task_title
from psboot.runs.results import Result
from psboot.runs.view import RunView, TaskView
from psboot.spec.settings import Settings


def table(rows: Sequence[Sequence[object]]) -> list[str]:
    """Align rows in columns. None is an empty cell."""
    cells = [
        ["" if cell is None else printable(str(cell)).replace("\n", " ") for cell in row]
        for row in rows
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


_REQUIRED_COLUMNS = ("task", "node", "address", "gpu", "pid", "state", "exit_code")


def task_rows(settings: Settings, views: Iterable[TaskView]) -> list[list[str]]:
    """Return a heading and a row for each task, leaving out optional columns that are empty."""
    rows = [_cells(settings, view) for view in views]
    shown = [
        name for name in rows[0] if name in _REQUIRED_COLUMNS or any(row[name] for row in rows)
    ]
    return [shown, *([row[name] for name in shown] for row in rows)]


def _cells(settings: Settings, view: TaskView) -> dict[str, str]:
    task, vitals = view.task, view.vitals
    cells = {
        "task": task_title(settings, task),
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


def rate_words(task: TaskView) -> str:
    rate = task.vitals.steps_per_second if task.vitals else None
    return "" if rate is None else f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"


def trial_rows(
    settings: Settings,
    trials: Sequence[TaskView],
    results: Mapping[int, Result],
    measures: Sequence[str] = (),
    *,
    shows_code: bool,
) -> list[list[str]]:
    """Return a heading and a row for each trial, with `measures` or else all numbers of its result."""
    names, measures = settings.swept_names, measures or measures_of(results)
    rows = [["trial", "state", *names, *measures, "code"]]
    for trial in trials:
        values = [trial.task.parameters.get(name, "") for name in names]
        numbers = [number(results[trial.task.index].numbers.get(name)) for name in measures]
        rows.append([str(trial.task.index), trial.state, *values, *numbers, trial.code])
    return rows if shows_code else [row[:-1] for row in rows]


def earlier_code_line(view: RunView, trials: Sequence[TaskView]) -> str:
    """Return a line that names the trials that ran earlier code, or "" if none did."""
    numbers = [str(trial.task.index) for trial in view.ran_earlier_code(trials)]
    if not numbers:
        return ""
    which = f"trial {numbers[0]}" if len(numbers) == 1 else f"trials {listed(numbers, 6)}"
    return f"{which} ran earlier code, not {view.code_version}; to run all anew, use a new name"


def measures_of(results: Mapping[int, Result]) -> list[str]:
    return list(dict.fromkeys(name for result in results.values() for name in result.numbers))


def result_problems(results: Mapping[int, Result], most: int = 5) -> list[str]:
    problems = [f"trials/{n}/result.json {r.problem}" for n, r in results.items() if r.problem]
    if len(problems) > most:
        problems[most:] = [f"and so on: {len(problems):,} results have a problem"]
    return problems


def number(value: float | None) -> str:
    return "" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)
