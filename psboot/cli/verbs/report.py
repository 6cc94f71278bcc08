"""`psboot report`: writes the run's HTML report to report.html in the run folder."""

import os
import sys

from psboot.base.errors import Refused
from psboot.cli.verbs.verb import Verb, open_run
from psboot.display.html_report import NO_PLOTS, TITLE_END, report_page
from psboot.launcher.checking.checks import has_module
from psboot.runs.folder import write_atomically
from psboot.spec.arguments import Given


def _report(given: Given) -> int:
    run, can_plot = open_run(given), has_module("matplotlib")
    if not can_plot:
        print(f"psboot: {NO_PLOTS}", file=sys.stderr)
    page = report_page(run, can_plot=can_plot)
    if os.path.lexists(run.folder.report) and not _is_psboot_report(run.folder.report):
        raise Refused(f"psboot did not write {run.folder.report}. Move it, and try again.")
    try:
        write_atomically(run.folder.report, page.encode(errors="replace"))
    except OSError as error:
        raise Refused(f"cannot write {run.folder.report}: {error.strerror}.") from None
    print(run.folder.report)
    return 0


def _is_psboot_report(path: str) -> bool:
    with open(path, "rb") as file:
        return TITLE_END.encode() in file.read(4096)


VERB = Verb("report", "Write report.html in the run folder.", _report)
