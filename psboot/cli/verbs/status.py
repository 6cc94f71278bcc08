"""`psboot status`: shows a run's state, tasks and failures, once or until the run ends."""

import json
import time
from typing import Annotated

from msgspec import Struct

from psboot.base.errors import Refused
from psboot.cli.verbs.verb import Verb, open_run
from psboot.display.narration import alert_line
from psboot.display.status import status_lines
from psboot.display.terminal import is_terminal, open_console
from psboot.launcher.control.run_status import status_of
from psboot.launcher.control.tracking import TrackedRun
from psboot.plan.frameworks import framework_of
from psboot.protocol.events import Output, Record
from psboot.runs.gpu_usage import GpuUseReader
from psboot.runs.progress import phase
from psboot.runs.ranking import ranking_of
from psboot.runs.results import trial_results
from psboot.runs.tail import LatestLines
from psboot.runs.training import words_for
from psboot.spec.arguments import Given
from psboot.spec.options import Option, options_of
from psboot.spec.value_types import SWITCH, TEXT

_WATCH_SECONDS = 0.5
_PROGRESS_SECONDS = 60
_LATEST_LINES = 10


class _Flags(Struct):
    json: Annotated[bool, Option(SWITCH, "Print one JSON object.")] = False
    watch: Annotated[bool, Option(SWITCH, "Follow the run until it ends.")] = False
    sort: Annotated[
        str | None, Option(TEXT, "Order a sweep's trials by this number; -KEY for highest first.")
    ] = None


def _status(given: Given) -> int:
    if given["json"] and given["watch"]:
        raise Refused("--json prints one object, so it cannot go with --watch. Choose one.")
    run, sort = open_run(given), given["sort"]
    if sort and not run.settings.trial_count:
        raise Refused(f"--sort orders a sweep's trials, and {run.folder.name} is not a sweep.")
    if given["watch"]:
        _watch(run)
    print(_json(run, sort) if given["json"] else "\n".join(status_lines(run, sort)))
    return 0


def _json(run: TrackedRun, sort: str | None) -> str:
    status = status_of(run, run.doubt)
    results = trial_results(run.folder, run.view.all_trials(run.settings)) if sort else {}
    if status.trials and (ranking := ranking_of(results, sort)):
        places = {trial: place for place, trial in enumerate(ranking.order(results))}
        status.trials.sort(key=lambda trial: places[trial.trial])
    return json.dumps(status.as_dict(), indent=1)


def _watch(run: TrackedRun) -> None:
    """Show the run until it ends. This polls the event log, since inotify fails over NFS."""
    view, shown, next_progress, gpus = run.view, "", 0.0, GpuUseReader(run.folder)
    alerts_shown = max(0, len(view.alerts) - 1)
    chief = LatestLines(run.folder.task_log(framework_of(run.settings).chief), _LATEST_LINES)
    with open_console(run.settings) as console:

        def show_latest() -> None:
            if view.launch and not run.settings.trial_count:
                console.observe(view, Record.now(Output(chief.news())))

        show_latest()
        while view.live:
            if not is_terminal() and (current := phase(run.settings, view)) != shown:
                console.say(current)
                shown = current
            if not is_terminal() and view.progress and time.monotonic() > next_progress:
                next_progress = time.monotonic() + _PROGRESS_SECONDS
                console.say(words_for(view, view.progress))
            for alert in view.alerts[alerts_shown:]:
                console.say(alert_line(alert))
            alerts_shown = len(view.alerts)
            if is_terminal():
                gpus.update(view)
            console.refresh(view)
            time.sleep(_WATCH_SECONDS)
            run.refresh()
            show_latest()


VERB = Verb(
    "status", "Show a run's state, its tasks and what went wrong.", _status, options_of(_Flags)
)
