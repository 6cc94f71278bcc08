"""`psboot list`: prints the runs in a base folder, as a table or as JSON."""

import contextlib
import functools
import itertools
import json
import os
import shlex
import time
from textwrap import shorten
from typing import Annotated

from msgspec import Struct, to_builtins

from psboot.backends.backend import Listing
from psboot.base.errors import Refused
from psboot.base.linked_paths import absolute
from psboot.base.text import duration
from psboot.cli.verbs.verb import Verb
from psboot.display.tables import number, table
from psboot.launcher.control.tracking import TrackedRun
from psboot.runs.folder import RunFolder, runs_in
from psboot.runs.list_row import ListRow, store_row, stored_row
from psboot.runs.ranking import metrics_first
from psboot.runs.results import Result, run_result
from psboot.runs.training import progress_words
from psboot.runs.view import LIVE_STATES
from psboot.spec.arguments import Given
from psboot.spec.options import Option, options_of
from psboot.spec.value_types import SWITCH, Kind

_MAX_NUMBERS, _MAX_PARAMETER_CHARACTERS, _MAX_COMMAND_CHARACTERS = 3, 40, 60
STATES = (*LIVE_STATES, "succeeded", "failed", "cancelled", "preempted", "timed_out", "unreadable")


def _state(text: str) -> str:
    if text not in STATES:
        raise ValueError(f"it takes one of <{'|'.join(STATES)}>")
    return text


class _Flags(Struct):
    json: Annotated[bool, Option(SWITCH, "Print a JSON list.")] = False
    state: Annotated[
        tuple[str, ...], Option(Kind(_state, list, tuple), "Show only the runs in this state.")
    ] = ()


def _list(given: Given) -> int:
    base, states = absolute(given["base_folder"]), given["state"]
    rows = [row for row in _rows(runs_in(base)) if not states or row[1].state in states]
    rows.sort(key=lambda row: row[1].submitted or 0)
    runs = [(folder.name, row, run_result(folder, row.earlier_result_time)) for folder, row in rows]
    if given["json"]:
        # An indent would make `json` use its slow encoder, so each run gets one line.
        print("[" + ",\n ".join(itertools.starmap(_json_line, runs)) + "]")
    elif not runs:
        kind = f"{' or '.join(states)} runs" if states else "runs"
        print(f"There are no {kind} in {base}.")
    else:
        heading = ("run", "state", "job", "nodes", "submitted", "took", "result", "command")
        print("\n".join(table([heading, *itertools.starmap(_cells, runs)])))
    return 0


def _rows(folders: list[RunFolder]) -> list[tuple[RunFolder, ListRow]]:
    stored = [(folder, stored_row(folder)) for folder in folders]
    is_all_mine = False
    with contextlib.suppress(OSError):
        is_all_mine = all(folder.is_mine for folder, row in stored if not row)
    listing = Listing(os.geteuid() if is_all_mine else None)
    return [(folder, row or _read_row(folder, listing)) for folder, row in stored]


def _read_row(folder: RunFolder, listing: Listing) -> ListRow:
    try:
        run = TrackedRun(folder, listing=listing)
        run.read()  # An ending that has just been worked out may be in the log by now.
    except (OSError, Refused):  # One damaged run must not hide the others.
        return ListRow("unreadable")
    if run.is_end_logged:
        store_row(folder, run.settings, run.view, run.log_size)
    return ListRow.of(run.settings, run.view)


def _json_line(name: str, row: ListRow, result: Result) -> str:
    fields = {"run_name": name, **to_builtins(row), "result": result.whole}
    del fields["best"], fields["earlier_result_time"]
    return json.dumps(fields)


def _cells(name: str, row: ListRow, result: Result) -> tuple[object, ...]:
    times = ("", "")
    if row.submitted:
        times = time.strftime("%F %R", time.localtime(row.submitted)), duration(row.seconds or 0)
    names = metrics_first(result.numbers)
    shown = " ".join(f"{key}={number(result.numbers[key])}" for key in names[:_MAX_NUMBERS])
    if len(names) > _MAX_NUMBERS:
        shown += " ..."
    if best := row.best:
        parameters = shorten(best.parameters, _MAX_PARAMETER_CHARACTERS)
        shown = f"best {best.metric}={number(best.value)} with {parameters}"
        shown += f" ({best.code})" if best.code else ""
    if row.progress and (row.state in LIVE_STATES or not shown):
        shown = progress_words(row.progress, is_live=row.state in LIVE_STATES)
    return name, row.state, row.job_id, row.num_nodes, *times, shown, _short(row.command or ())


@functools.cache
def _short(command: tuple[str, ...]) -> str:
    """Cut a long command in the middle, since runs differ most often in their last words."""
    text = shlex.join([os.path.basename(command[0]), *command[1:]] if command else ())
    if len(text) <= _MAX_COMMAND_CHARACTERS:
        return text
    return (
        f"{text[: _MAX_COMMAND_CHARACTERS // 3]}...{text[3 - 2 * _MAX_COMMAND_CHARACTERS // 3 :]}"
    )


VERB = Verb("list", "Show the runs in a base folder.", _list, options_of(_Flags), takes_run=False)
