"""`psboot report`: writes the run's HTML report to report.html in the run folder.

The report of another user's run goes to the current folder, since their folder is not ours to change.
"""

import os
import sys

from psboot.base import laptop
from psboot.base.errors import Refused
from psboot.base.linked_paths import absolute
from psboot.cli.verbs.verb import Verb, open_run
from psboot.display.html_report import NO_PLOTS, TITLE_END, report_page
from psboot.launcher.checking.checks import has_module
from psboot.launcher.control.tracking import TrackedRun
from psboot.runs.folder import write_atomically
from psboot.spec.arguments import Given


def _report(given: Given) -> int:
    run = open_run(given)
    path = write_report(run)
    if laptop.served:
        laptop.served.send_files(run.folder.name, {os.path.basename(run.folder.report): path})
    else:
        print(path)
    return 0


def write_report(run: TrackedRun) -> str:
    """Write the page, and return its path. Raises Refused."""
    can_plot = has_module("matplotlib")
    if not can_plot:
        print(f"psboot: {NO_PLOTS}", file=sys.stderr)
    page = report_page(run, can_plot=can_plot)
    path = run.folder.report if run.folder.is_mine else absolute(f"{run.folder.name}.report.html")
    if os.path.lexists(path) and not _is_psboot_report(path):
        raise Refused(f"psboot did not write {path}. Move it, and try again.")
    try:
        write_atomically(path, page.encode(errors="replace"))
    except OSError as error:
        raise Refused(f"cannot write {path}: {error.strerror}.") from None
    return path


def _is_psboot_report(path: str) -> bool:
    with open(path, "rb") as file:
        return TITLE_END.encode() in file.read(4096)


VERB = Verb("report", "Write report.html in the run folder.", _report)
