"""Builds the text of `psboot diff`: what differs between two runs."""

import json
import os
import shlex
from collections import deque
from collections.abc import Iterator, Mapping

from psboot.base.text import listed, printable
from psboot.display.tables import table
from psboot.runs.provenance import commit_words, typed_command
from psboot.runs.record import RunRecord
from psboot.runs.results import Result, run_result, trial_results
from psboot.runs.snapshots.copy import CodeFolder
from psboot.runs.snapshots.snapshot import has_snapshot
from psboot.spec.grid import Axis
from psboot.spec.options import options_of
from psboot.spec.run_options import Options
from psboot.spec.sidecars import Sidecar
from psboot.spec.trial_file import TrialTable

_UNKNOWN, _ABSENT = "unknown", "none"
_MAX_ROWS, _MAX_CELL, _MAX_LONG_CELL = 30, 40, 2000
# These say where a run is kept, not what it is.
_NOT_COMPARED = ("run_name", "base_folder")


def difference_lines(first: RunRecord, second: RunRecord) -> list[str]:
    runs = (first, second)
    sections = {
        "flags": _flag_rows(first, second),
        "run": _rows(*map(_facts, runs)),
        "packages": _package_rows(first, second),
        "results": _rows(*map(_results, runs)),
    }
    names, lines = [run.folder.name for run in runs], []
    for title, rows in sections.items():
        lines += _section(title, names, rows) if rows else []
    lines += _code_lines(first, second)
    return [*map(printable, lines or [f"{names[0]} and {names[1]} differ in nothing on record."])]


def _rows(first: Mapping[str, str], second: Mapping[str, str]) -> list[tuple[str, str, str]]:
    rows = (
        (name, first.get(name, _ABSENT), second.get(name, _ABSENT)) for name in {**first, **second}
    )
    return [row for row in rows if row[1] != row[2]]


def _section(title: str, names: list[str], rows: list[tuple[str, str, str]]) -> list[str]:
    """Return a table of the short values, and then the long ones, one above the other."""
    shown = rows[:_MAX_ROWS]
    long = [row for row in shown if max(map(len, row[1:])) > _MAX_CELL]
    short = [(f"  {name}", *values) for name, *values in shown if (name, *values) not in long]
    lines = table([(title, *names), *short]) if short else [title]
    for name, *values in long:
        lines += [
            f"  {name}",
            *table([(f"    {n}:", v[:_MAX_LONG_CELL]) for n, v in zip(names, values, strict=True)]),
        ]
    return lines + ([f"  and {len(rows) - _MAX_ROWS:,} more"] if len(rows) > _MAX_ROWS else [])


def _flag_rows(first: RunRecord, second: RunRecord) -> list[tuple[str, str, str]]:
    """Compare the flags. One that a release did not store is shown only if the other run set it."""
    asked = {*first.settings.asked, *second.settings.asked}
    return [
        row
        for row in _rows(dict(_flags(first)), dict(_flags(second)))
        if _UNKNOWN not in row or row[0].split()[0].removeprefix("--") in asked
    ]


def _flags(run: RunRecord) -> Iterator[tuple[str, str]]:
    with open(run.folder.settings, "rb") as file:
        stored = json.load(file)
    # A snapshot has put its own path in the place of the working tree's.
    copy = os.path.join(run.moved_from or stored["run_dir"], "code")
    root = run.settings.snapshot_root or copy
    for name in options_of(Options):
        value = getattr(run.settings, name)
        if name == "env":
            yield from ((f"--env {key}", text.replace(copy, root)) for key, text in value)
        elif name == "sweep_file" and value:
            yield from ((f"--sweep_file has {row}", "yes") for row in _trial_words(value))
        elif name not in _NOT_COMPARED and name != "sweep_file":
            yield f"--{name}", _text(value).replace(copy, root) if name in stored else _UNKNOWN


def _trial_words(trials: TrialTable) -> Iterator[str]:
    for row in trials.rows:
        yield " ".join(f"{n}={v}" for n, v in zip(trials.names, row, strict=True) if v is not None)


def _text(value: object) -> str:
    match value:
        case bool():
            return str(value).lower()
        case float():
            return f"{value:.15g}"
        case Axis():
            return f"{value.name}={','.join(map(str, value.values))}"
        case Sidecar():
            return f"{value.name}={shlex.join(value.command)}"
        case tuple() if value:
            return shlex.join(map(_text, value))
    return _ABSENT if value in (None, "", ()) else str(value)


def _facts(run: RunRecord) -> dict[str, str]:
    submitted = run.view.submitted
    return {
        "command": shlex.join(typed_command(run.settings, run.view)),
        "folder": submitted.work_dir if submitted else _UNKNOWN,
        "commit": commit_words(submitted) if submitted else _UNKNOWN,
        "state": run.view.state,
    }


def _package_rows(first: RunRecord, second: RunRecord) -> list[tuple[str, str, str]]:
    ours, theirs = (r.view.submitted.packages if r.view.submitted else {} for r in (first, second))
    if ours and theirs:
        return _rows(ours, theirs)
    return [("versions", "recorded" if ours else _UNKNOWN, "recorded" if theirs else _UNKNOWN)]


def _results(run: RunRecord) -> dict[str, str]:
    """Return the result's values. A trial's are named by its parameters, since its number may differ."""
    values = dict(_values_of(run_result(run.folder, run.settings.earlier_result_time)))
    trials = run.view.all_trials(run.settings)
    results = trial_results(run.folder, trials)
    for trial in trials:
        code = f" (earlier code: {trial.code})" if run.view.ran_earlier_code([trial]) else ""
        for name, value in _values_of(results[trial.task.index]):
            values[f"{name} with {trial.task.parameter_words}"] = value + code
    return values


def _values_of(result: Result) -> Iterator[tuple[str, str]]:
    """Yield each value with all its digits, and that of a nested object under a dotted name."""
    waiting = deque(((result.whole or {}) | result.numbers).items())
    while waiting:
        name, value = waiting.popleft()
        if isinstance(value, dict):
            waiting += ((f"{name}.{key}", item) for key, item in value.items())
        else:
            yield name, json.dumps(value, ensure_ascii=False)


def _code_lines(first: RunRecord, second: RunRecord) -> list[str]:
    runs = (first, second)
    if missing := [run.folder.name for run in runs if not has_snapshot(run)]:
        records = [run.view.submitted for run in runs]
        are_committed = all(s and s.commit and not s.uncommitted_changes for s in records)
        reason = f"there is no --snapshot of {' or '.join(dict.fromkeys(missing))}"
        return [] if len(missing) == 2 and are_committed else [f"code: {_UNKNOWN}, since {reason}"]
    ours, theirs = (CodeFolder(run.folder, run.view.submitted_at).digests() for run in runs)
    groups = {
        "changed": [name for name in ours.keys() & theirs.keys() if ours[name] != theirs[name]],
        f"only in {first.folder.name}": ours.keys() - theirs.keys(),
        f"only in {second.folder.name}": theirs.keys() - ours.keys(),
    }
    lines = [
        f"  {what}: {listed(sorted(names), _MAX_ROWS)}" for what, names in groups.items() if names
    ]
    return [f"code, in {first.folder.code} and {second.folder.code}", *lines] if lines else []
