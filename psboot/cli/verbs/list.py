"""`psboot list`: prints the runs in a base folder, as a table or as JSON."""

import json
import time
from typing import Annotated, Any

from msgspec import Struct

from psboot.base.errors import Refused
from psboot.base.linked_paths import absolute
from psboot.base.text import duration
from psboot.cli.verbs.verb import Verb
from psboot.display.tables import table
from psboot.launcher.control.tracking import TrackedRun
from psboot.runs.folder import RunFolder, runs_in
from psboot.spec.arguments import Given
from psboot.spec.options import Option, options_of
from psboot.spec.value_types import SWITCH


class _Flags(Struct):
    json: Annotated[bool, Option(SWITCH, "Print a JSON list.")] = False


def _list(given: Given) -> int:
    base = absolute(given["base_folder"])
    runs = sorted(map(_describe, runs_in(base)), key=lambda run: run["submitted"] or 0)
    if given["json"]:
        print(json.dumps(runs, indent=1))
    elif not runs:
        print(f"There are no runs in {base}.")
    else:
        print(
            "\n".join(
                table([("run", "state", "job", "nodes", "submitted", "took"), *map(_row, runs)])
            )
        )
    return 0


def _describe(folder: RunFolder) -> dict[str, Any]:
    try:
        run = TrackedRun(folder)
    except (OSError, Refused):  # One damaged run must not hide the others.
        unknown = dict.fromkeys(("job_id", "num_nodes", "submitted", "seconds"))
        return {"run_name": folder.name, "state": "unreadable", **unknown}
    view = run.view
    return {
        "run_name": folder.name,
        "state": view.state,
        "job_id": view.job.job_id if view.job else None,
        "num_nodes": run.settings.num_nodes,
        "submitted": view.submitted_at,
        "seconds": round((time.time() if view.live else view.updated_at) - view.submitted_at, 3),
    }


def _row(run: dict[str, Any]) -> tuple[object, ...]:
    times = ("", "")
    if run["submitted"]:
        times = time.strftime("%F %R", time.localtime(run["submitted"])), duration(run["seconds"])
    return run["run_name"], run["state"], run["job_id"], run["num_nodes"], *times


VERB = Verb("list", "Show the runs in a base folder.", _list, options_of(_Flags), takes_run=False)
