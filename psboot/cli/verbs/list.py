"""`psboot list`."""

import json
import time
from typing import Any

from psboot.base.errors import UsageError
from psboot.base.text import duration
from psboot.cli.definitions import FlagSet
from psboot.cli.verbs.verb import Verb
from psboot.display.table import table
from psboot.launcher.checks import absolute
from psboot.launcher.run import Run
from psboot.runs.folder import RunFolder, runs_in
from psboot.spec.arguments import Given


def _add_flags(own: FlagSet) -> None:
    own.switch("json", "Print a JSON list.")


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
        run = Run(folder)
    except (OSError, UsageError):  # One damaged run must not hide the others.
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


VERB = Verb("list", "Show the runs in a base folder.", _list, _add_flags, takes_run=False)
