"""A sweep's table, for the terminal and for the report."""

import re
import signal
from collections.abc import Sequence

from psboot.plan.settings import Settings
from psboot.runs.events import Failure
from psboot.runs.folder import RunFolder
from psboot.runs.results import trial_numbers
from psboot.runs.view import TaskView


def parameter_words(trial: TaskView) -> str:
    return " ".join(f"{name}={value}" for name, value in trial.task.parameters.items())


def trial_rows(settings: Settings, trials: Sequence[TaskView]) -> list[list[str]]:
    """Return a heading, then a row for each trial with its parameters and results."""
    folder, names = RunFolder(settings.run_dir), [axis.name for axis in settings.sweep]
    results = [
        trial_numbers(folder, trial.task.index) if trial.state == "succeeded" else {}
        for trial in trials
    ]
    measures = list(dict.fromkeys(name for result in results for name in result))
    rows = [["trial", "state", *names, *measures]]
    for trial, result in zip(trials, results, strict=True):
        values = [trial.task.parameters[name] for name in names]
        numbers = [_number(result.get(name)) for name in measures]
        rows.append([str(trial.task.index), trial.state, *values, *numbers])
    return rows


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)


def error_line(failure: Failure) -> str:
    """Return the one line that says most about a failure."""
    raised = [line for line in failure.last_lines if re.match(r"[\w.]*(Error|Exception)\b", line)]
    said = raised or failure.last_lines
    # What a task happened to print before it was killed from outside explains nothing.
    explains = failure.kind == "task" and failure.exit_code != -signal.SIGKILL
    return failure.reason + (f": {said[-1]}" if said and explains else "")
