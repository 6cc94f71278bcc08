"""`psboot status`: shows a run's state, tasks and failures, once or until the run ends."""

import json
import time
from typing import Annotated

from msgspec import Struct

from psboot.base.errors import Refused
from psboot.base.text import printable
from psboot.cli.verbs.verb import Verb, open_run
from psboot.display.summary import explain, recovery_lines, summary
from psboot.display.tables import table, task_rows
from psboot.display.terminal import is_terminal, open_console
from psboot.launcher.control.run_status import status_of
from psboot.launcher.control.tracking import TrackedRun
from psboot.plan.frameworks import framework_of
from psboot.protocol.events import Output, Record
from psboot.runs.gpu_usage import latest_use
from psboot.runs.progress import phase
from psboot.runs.stragglers import straggler_line
from psboot.runs.tail import LatestLines
from psboot.spec.arguments import Given
from psboot.spec.options import Option, options_of
from psboot.spec.value_types import SWITCH

_WATCH_SECONDS = 0.5
_SAMPLE_SECONDS = 2
_LATEST_LINES = 10


class _Flags(Struct):
    json: Annotated[bool, Option(SWITCH, "Print one JSON object.")] = False
    watch: Annotated[bool, Option(SWITCH, "Follow the run until it ends.")] = False


def _status(given: Given) -> int:
    if given["json"] and given["watch"]:
        raise Refused("--json prints one object, so it cannot go with --watch. Choose one.")
    run = open_run(given)
    if given["watch"]:
        _watch(run)
    print(
        json.dumps(status_of(run).as_dict(), indent=1) if given["json"] else "\n".join(_lines(run))
    )
    return 0


def _lines(run: TrackedRun) -> list[str]:
    view, settings = run.view, run.settings
    job = f", job {view.job.job_id}" if view.job else ""
    lines = [f"{settings.run_name}: {view.state}{job}, attempt {max(view.attempt, 0)}"]
    if view.live:
        lines.append(phase(settings, view))
    # Once trials have ended, the summary has their table.
    if view.tasks and (view.live or not view.trials):
        lines += table(task_rows(settings, [*view.tasks.values(), *view.sidecars.values()]))
    if view.live and (straggler := straggler_line(view)):
        lines.append(straggler)
    lines += [f"note: {note}" for note in (*view.notes, run.doubt) if note]
    if view.live:
        lines += recovery_lines(settings, view) + (explain(view.failure) if view.failure else [])
    return [*map(printable, lines), *([] if view.live else summary(settings, view))]


def _watch(run: TrackedRun) -> None:
    """Show the run until it ends. This polls the event log, since inotify fails over NFS."""
    view, shown, next_samples = run.view, "", 0.0
    chief = LatestLines(run.folder.task_log(framework_of(run.settings).chief), _LATEST_LINES)
    with open_console(run.settings) as console:

        def show_latest() -> None:
            if view.launch and not run.settings.trial_count:
                console.observe(view, Record.now(Output(chief.news())))

        show_latest()
        while view.live:
            if not is_terminal() and shown != (shown := phase(run.settings, view)):
                console.say(shown)
            if view.launch and is_terminal() and time.monotonic() > next_samples:
                next_samples = time.monotonic() + _SAMPLE_SECONDS
                for node, count in view.launch.gpu_counts.items():
                    for use in latest_use(run.folder, node, count):
                        view.launch.gpus[node, use.gpu] = use
            console.refresh(view)
            time.sleep(_WATCH_SECONDS)
            run.refresh()
            show_latest()


VERB = Verb(
    "status", "Show a run's state, its tasks and what went wrong.", _status, options_of(_Flags)
)
