"""A sweep's table, for the terminal and for the report."""

from collections.abc import Sequence

from psboot.runs.folder import RunFolder
from psboot.runs.results import Result, trial_result
from psboot.runs.view import TaskView
from psboot.spec.settings import Settings

_MOST_PROBLEMS = 5


def trial_rows(settings: Settings, trials: Sequence[TaskView]) -> tuple[list[list[str]], list[str]]:
    """Return a heading and a row for each trial, and what was wrong with their results."""
    folder, names = RunFolder(settings.run_dir), settings.swept_names
    results = [
        trial_result(folder, trial.task.index) if trial.state == "succeeded" else Result({})
        for trial in trials
    ]
    measures = list(dict.fromkeys(name for result in results for name in result.numbers))
    rows = [["trial", "state", *names, *measures]]
    for trial, result in zip(trials, results, strict=True):
        values = [trial.task.parameters.get(name, "") for name in names]
        numbers = [_number(result.numbers.get(name)) for name in measures]
        rows.append([str(trial.task.index), trial.state, *values, *numbers])
    problems = [
        f"trials/{trial.task.index}/result.json {result.problem}"
        for trial, result in zip(trials, results, strict=True)
        if result.problem
    ]
    if len(problems) > _MOST_PROBLEMS:
        problems[_MOST_PROBLEMS:] = [f"and so on: {len(problems):,} results have a problem"]
    return rows, problems


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)
