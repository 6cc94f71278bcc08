"""`psboot fetch`: chooses, on the cluster, the files of a run that the laptop gets."""

import contextlib
import glob
import os
from collections.abc import Iterator

from psboot.base import laptop
from psboot.base.errors import Refused
from psboot.cli.verbs.verb import Verb, open_run
from psboot.display.console import say
from psboot.launcher.control.tracking import TrackedRun
from psboot.spec.arguments import Given
from psboot.spec.submission import OWNER_FILE

_USUAL = (
    *("logs", "metrics.jsonl", "report.html", "train/result.json"),
    *("trials/*/result.json", "trials/*/params.json", "trials/*/metrics.jsonl"),
)


def _fetch(given: Given) -> int:
    if not laptop.served:
        raise Refused("fetch copies from a cluster to a laptop. Name it, with --ssh=HOST:FOLDER.")
    run = open_run(given)
    if not given["paths"]:
        _update_report(run)
    top, names = run.folder.path, list[str]()
    for pattern in given["paths"] or _USUAL:
        matches = _matches(top, pattern)
        if given["paths"] and not matches:
            raise Refused(
                f"{top} has no {pattern}. Give a path from the run's folder, as in train/."
            )
        names += (name for match in matches for name in _files_in(top, match))
    paths = {name: os.path.join(top, name) for name in names if name != OWNER_FILE}
    laptop.served.send_files(run.folder.name, paths)
    return 0


def _update_report(run: TrackedRun) -> None:
    with contextlib.suppress(OSError):
        if not run.view.live and os.path.getmtime(run.folder.report) > os.path.getmtime(
            run.folder.events
        ):
            return
    from psboot.cli.verbs.report import write_report

    try:
        if run.folder.is_mine:
            write_report(run)
    except Refused as error:
        say(f"the report is not up to date: {error}", descriptor=2)


def _matches(top: str, pattern: str) -> list[str]:
    name = os.path.relpath(os.path.join(top, pattern), top)
    if name.split("/")[0] == "..":
        raise Refused(f"{pattern} is outside {top}. Give a path from the run's folder.")
    return [name] if os.path.exists(os.path.join(top, name)) else glob.glob(name, root_dir=top)


def _files_in(top: str, name: str) -> Iterator[str]:
    """Yield a file, or those in a folder. A link to a folder counts only if it is named itself."""
    path = os.path.join(top, name)
    inside = (os.path.join(folder, file) for folder, _, files in os.walk(path) for file in files)
    return (os.path.relpath(file, top) for file in (path, *inside) if os.path.isfile(file))


VERB = Verb(
    "fetch",
    "With --ssh: copy a run's logs, results and report, or the paths given, to ./runs.",
    _fetch,
    only_reads=False,
    takes_paths=True,
)
