"""Builds report.html, a self-contained page about a run. `_escape` must wrap all outside text."""

import base64
import html
import shlex
import time
from collections.abc import Iterator, Sequence

from psboot.base.text import duration, listed, printable
from psboot.display.summary import alert_lines, explain, how_to_go_on
from psboot.display.tables import earlier_code_line, result_problems, task_rows, trial_rows
from psboot.protocol.events import IDLE_BELOW_PERCENT
from psboot.runs.costs import seconds_of, suggestions
from psboot.runs.gpu_usage import Usage, training_share
from psboot.runs.hints import error_line
from psboot.runs.metrics import curves_of, read_metrics, repeated_seconds
from psboot.runs.record import RunRecord
from psboot.runs.results import trial_results
from psboot.runs.snapshots.snapshot import has_snapshot
from psboot.runs.training import words_for
from psboot.runs.view import RunView

NO_PLOTS = "The plots need matplotlib: install psboot with the [report] extra."
TITLE_END = ": psboot report</title>"
_MAX_ROWS, _MAX_CURVES, _MAX_PICTURES = 5000, 64, 12
_CONTENT_SECURITY_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1d2329; max-width: 62rem; margin: 2rem auto;
  padding: 0 1rem; overflow-wrap: anywhere }
h1 { margin-bottom: .6rem } h2 { font-size: 1.1rem; margin: 1.6rem 0 .4rem }
h1 span { font-size: 1rem; color: white; background: #5b6670; border-radius: 1rem;
  padding: .2rem .8rem; vertical-align: middle }
h1 .succeeded { background: #2e8b57 } h1 .failed { background: #d1342f }
dl { display: flex; flex-wrap: wrap; gap: .5rem 2.2rem } dt { color: #5b6670; font-size: .85rem }
dd { margin: 0; font-size: 1.15rem } img { max-width: 100% }
pre { background: #f3f5f7; padding: .7rem; white-space: pre-wrap; font-size: .85rem }
table { border-collapse: collapse } th, td { text-align: left; padding: .15rem 1.2rem .15rem 0;
  border-bottom: 1px solid #e1e5e9 }
"""


def report_page(run: RunRecord, *, can_plot: bool) -> str:
    view, name = run.view, _escape(run.settings.run_name)
    if view.live and view.launch and not view.launch.over:
        view.launch.last_seen = time.time()
    usage = Usage(run.folder, view, run.settings.gpu_log_interval)
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{_CONTENT_SECURITY_POLICY}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{name}{TITLE_END}<style>{_STYLE}</style>",
        f'<h1>{name} <span class="{_escape(view.state)}">{_escape(view.state)}</span></h1>',
        _figures(run, usage),
        *_failures(run),
        *(_plots(run, usage) if can_plot else [f"<p>{NO_PLOTS}</p>"]),
        *_jobs(run),
        *_tasks(run),
        *_sweep(run),
        *_provenance(run),
        "</html>\n",
    ]
    return "\n".join(parts)


def _escape(value: object) -> str:
    return html.escape(printable(str(value)))


def _block(heading: str, lines: Sequence[str]) -> str:
    return f"<h2>{heading}</h2><pre>" + "\n".join(map(_escape, lines)) + "</pre>"


def _table(rows: Sequence[Sequence[str]]) -> str:
    def row(cells: Sequence[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{_escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    return (
        "<table>"
        + row(rows[0], "th")
        + "".join(row(cells, "td") for cells in rows[1:])
        + "</table>"
    )


def _figures(run: RunRecord, usage: Usage) -> str:
    view = run.view
    figures = {
        "Submitted": time.strftime("%F %R %Z", time.localtime(view.submitted_at)),
        "Job": view.job.job_id if view.job else "none",
        "Nodes": len(view.launch.event.nodes) if view.launch else run.settings.all_nodes,
        "Attempts": view.attempt + 1,
        "On the nodes": duration(
            sum(launch.last_seen - launch.started for launch in view.launches)
        ),
        **{name.title(): duration(spent) for name, spent in seconds_of(run.settings, view).items()},
        "GPU-hours held": _hours(usage.held_hours),
        f"GPU-hours idle (under {IDLE_BELOW_PERCENT}%)": _hours(usage.idle_hours),
    }
    if words := words_for(view, view.progress):
        figures["Progress"] = words
    if (
        share := training_share(view, repeated_seconds(read_metrics(run.folder.metrics())))
    ) is not None:
        figures["Held GPU time spent training"] = f"{share:.0%}"
    items = (
        f"<div><dt>{name}</dt><dd>{_escape(value)}</dd></div>" for name, value in figures.items()
    )
    return f"<dl>{''.join(items)}</dl>"


def _hours(hours: float) -> str:
    return f"{hours:,.1f}" if hours >= 10 else f"{hours:.2g}" if hours >= 0.001 else f"{hours:.4f}"


def _failures(run: RunRecord) -> Iterator[str]:
    view = run.view
    if view.failure:
        yield _block("Root cause", [view.failure.reason, *explain(view.failure)[1:]])
    if view.alerts:
        yield _block("Alerts", [line.removeprefix("psboot: ") for line in alert_lines(view, 100)])
    if advice := how_to_go_on(run.settings, view):
        yield f"<p>{_escape(advice)}</p>"
    if advice_lines := suggestions(run.settings, view):
        yield _block("Suggestions", advice_lines)
    if view.earlier_failures:
        yield _block(
            "Recovered from", [error_line(failure) for failure in view.earlier_failures[-100:]]
        )
    if view.notes:
        yield _block("Notes", view.notes[-100:])


def _plots(run: RunRecord, usage: Usage) -> Iterator[str]:
    from psboot.display import plots

    def picture(heading: str, png: bytes) -> str:
        heading, data = _escape(heading), base64.b64encode(png).decode()
        return f'<h2>{heading}</h2><img alt="{heading}" src="data:image/png;base64,{data}">'

    for metric, png in plots.curves(_curves(run), _marks(run.view), usage):
        yield picture(metric, png)
    if started := [task for task in run.view.history if task.started]:
        yield picture("Timeline of tasks", plots.timeline(started, run.view.launches, usage))
    if any(card.utilization_counts for card in usage.cards):
        yield picture("GPU use", plots.utilization(usage))
    if any(card.peak_memory for card in usage.cards):
        yield picture("GPU memory", plots.memory(usage))


def _curves(run: RunRecord) -> dict[str, dict[str, list[tuple[float, float]]]]:
    """Return the points of each metric, for the run or for each of the first trials."""
    files = {
        t.task.name: run.folder.metrics(t.task.index) for t in run.view.all_trials(run.settings)
    }
    curves: dict[str, dict[str, list[tuple[float, float]]]] = {}
    for owner, path in list(files.items())[:_MAX_CURVES] or [("", run.folder.metrics())]:
        for metric, points in curves_of(read_metrics(path)).items():
            curves.setdefault(metric, {})[owner] = points
    return dict(list(curves.items())[:_MAX_PICTURES])


def _marks(view: RunView) -> dict[str, list[float]]:
    starts = {t.attempt: t.started for t in reversed(view.history) if t.started and not view.trials}
    return {
        "restart": sorted(starts.values())[1:],
        "job": [launch.started for launch in view.launches[1:]],
        "alert": [alert.time for alert in view.alerts],
    }


def _jobs(run: RunRecord) -> Iterator[str]:
    if len(launches := [launch for launch in run.view.launches if launch.event.job_id]) < 2:
        return
    rows = [
        (
            launch.event.job_id,
            listed(launch.event.nodes, 4),
            time.strftime("%F %T", time.localtime(launch.started)),
            duration(launch.last_seen - launch.started),
            launch.ending or "",
        )
        for launch in launches[-_MAX_ROWS:]
    ]
    yield "<h2>Jobs</h2>" + _table([("job", "nodes", "started", "took", "ended since"), *rows])


def _tasks(run: RunRecord) -> Iterator[str]:
    view = run.view
    if view.tasks and not view.trials:
        yield "<h2>Tasks</h2>"
        yield _table(task_rows(run.settings, list(view.tasks.values())[:_MAX_ROWS]))


def _sweep(run: RunRecord) -> Iterator[str]:
    trials = run.view.all_trials(run.settings)
    if not trials:
        return
    results = trial_results(run.folder, trials[:_MAX_ROWS])
    earlier_code = earlier_code_line(run.view, trials)
    rows = trial_rows(run.settings, trials[:_MAX_ROWS], results, shows_code=bool(earlier_code))
    problems = filter(None, (*result_problems(results), earlier_code))
    yield "<h2>Trials</h2>" + _table(rows)
    yield from (f"<p>{_escape(problem)}</p>" for problem in problems)
    if len(trials) > _MAX_ROWS:
        yield f"<p>These are the first {_MAX_ROWS:,}; <code>psboot status</code> lists all.</p>"
    if failed := [
        f"{t.task.parameter_words}: {error_line(t.failure)}" for t in trials if t.failure
    ]:
        yield _block("Failed trials", failed[:1000])


def _provenance(run: RunRecord) -> Iterator[str]:
    submitted = run.view.submitted
    if submitted is None:
        return
    yield _block("Command", [f"cd {shlex.quote(submitted.work_dir)}", shlex.join(submitted.argv)])
    code = f"git commit {submitted.commit}" if submitted.commit else "not in a git repository"
    if submitted.uncommitted_changes:
        code += ", with uncommitted changes"
    if has_snapshot(run):
        code += f"; run from the snapshot in {run.folder.code}"
    yield f"<h2>Code version</h2><p>{_escape(code)}</p>"
    packages = _table([("package", "version"), *submitted.packages.items()])
    yield f"<details><summary>Package versions</summary>{packages}</details>"
