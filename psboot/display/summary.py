"""Builds the summary that is printed when a run ends. Its last lines give the root cause."""

import time
from collections.abc import Sequence

from psboot.base.text import counted, duration, listed, printable, size
from psboot.display import sweeps
from psboot.display.tables import table
from psboot.protocol.events import IDLE_BELOW_PERCENT, Failure, GpuUse
from psboot.runs.costs import suggestions, time_line
from psboot.runs.folder import RunFolder
from psboot.runs.hints import error_line
from psboot.runs.progress import call_counts_line
from psboot.runs.snapshots.outputs import only_in_copy_line
from psboot.runs.view import RunView
from psboot.spec.settings import Settings

_MAX_GPU_ROWS = 16


def summary(settings: Settings, view: RunView, sort: str | None = None) -> list[str]:
    """Return the summary's lines. `sort` orders a sweep's trials, as `status --sort` does."""
    trials = view.all_trials(settings)
    is_large = len(trials) > sweeps.MAX_LISTED
    lines = _gpus(
        list(view.launch.gpus.values()) if view.launch else [], 1 if is_large else _MAX_GPU_ROWS
    )
    lines += [call_counts_line(view.calls)] if view.calls.submitted else []
    lines += [sweeps.count_line(trials)] if is_large else []
    lines += sweeps.trial_lines(settings, view, trials, sort) if trials else []
    lines += [f"psboot: {warning}" for warning in dict.fromkeys(view.warnings)]
    lines += alert_lines(view) + recovery_lines(settings, view)
    lines += [f"psboot: time: {time_line(settings, view)}"] if view.launch else []
    lines += [f"psboot: suggestion: {line}" for line in suggestions(settings, view)]
    if settings.snapshot_root and (outputs := only_in_copy_line(RunFolder(settings.run_dir))):
        lines.append(f"psboot: {outputs}")
    took = duration(view.updated_at - view.submitted_at)
    verb = {"cancelled": "was cancelled", "preempted": "was preempted", "timed_out": "timed out"}
    lines.append(
        f"psboot: {settings.run_name} {verb.get(view.state, view.state)} after {took}; "
        f"its folder is {settings.run_dir}"
    )
    if advice := how_to_go_on(settings, view):
        lines.append(advice)
    lines += sweeps.failure_lines(trials)
    is_one_of_many = sum(bool(t.failure) for t in trials) > 1 and view.failure and view.failure.role
    if view.failure and not is_one_of_many:
        lines += explain(view.failure)
    return [printable(line) for line in lines]


def alert_lines(view: RunView, most: int = 5) -> list[str]:
    lines = [
        f"psboot: alert ({alert.kind}, {time.strftime('%F %R', time.localtime(alert.time))}): {alert.message}"
        for alert in view.alerts[-most:]
    ]
    left_out = len(view.alerts) - most
    return (
        [f"psboot: {counted(left_out, 'earlier alert')} left out", *lines]
        if left_out > 0
        else lines
    )


def recovery_lines(settings: Settings, view: RunView) -> list[str]:
    """Return the failures that the run recovered from, and how to exclude its bad nodes."""
    lines = [f"earlier: {error_line(failure)}" for failure in view.earlier_failures[-5:]]
    failures = (*view.earlier_failures, view.failure)
    bad_nodes = dict.fromkeys(f.node for f in failures if f and f.node and f.kind == "node")
    if bad_nodes and not settings.on_one_host:
        option = f"--slurm_arg=--exclude={','.join(bad_nodes)}"
        lines.append(f"psboot: to keep the next run off {listed(bad_nodes)}, add {option}")
    return lines


def explain(failure: Failure) -> list[str]:
    lines = [f"psboot: root cause: {failure.reason}"]
    lines += [f"  | {line}" for line in failure.last_lines]
    if failure.followers:
        lines.append(f"  {counted(failure.followers, 'other task')} failed as a result")
    if failure.log:
        lines.append(f"  log: {failure.log}")
    if failure.hint:
        lines.append(f"  hint: {failure.hint}")
    return lines


def how_to_go_on(settings: Settings, view: RunView) -> str | None:
    """Return advice on resuming after a time limit, a preemption or a lost node."""
    lost_node = view.failure is not None and view.failure.kind == "node"
    if not view.submitted or (view.state not in ("timed_out", "preempted") and not lost_node):
        return None
    if settings.is_executor:  # Its program decides which calls to make again.
        return None
    advice = f"To go on, run the same command again, or: {settings.verb_command('resume')}"
    if settings.detach and view.requeues >= settings.further_jobs and view.state != "preempted":
        if settings.max_jobs > 1:
            return f"No job is left (--max_jobs={settings.max_jobs}). {advice}"
        return f"No requeue is left (--max_requeues={settings.max_requeues}). {advice}"
    return advice


def _gpus(uses: Sequence[GpuUse], most_rows: int) -> list[str]:
    if not uses:
        return []
    rows = [["GPU", "task", "mean use", "peak memory"]]
    if len(uses) <= most_rows:
        ordered = sorted(uses, key=lambda use: (use.node, use.gpu))
        rows += [[_name(use), use.task or "none", *_figures([use])] for use in ordered]
    else:
        rows.append([f"all {len(uses):,}", "", *_figures(uses)])
    lines = table(rows)
    if lost := [_name(use) for use in uses if use.lost]:
        lines.append(f"psboot: {counted(len(lost), 'GPU')} fell off the bus: {listed(lost)}")
    if idle := [_name(use) for use in uses if _sat_idle(use)]:
        lines.append(
            f"psboot: {counted(len(idle), 'GPU')} sat idle (no task, or under "
            f"{IDLE_BELOW_PERCENT}% busy): {listed(idle)}"
        )
    return lines


def _name(use: GpuUse) -> str:
    return f"{use.node}:{use.gpu}"


def _figures(uses: Sequence[GpuUse]) -> tuple[str, str]:
    means = [use.mean_utilization for use in uses if use.mean_utilization is not None]
    peaks = [use.peak_memory for use in uses if use.peak_memory is not None]
    mean = f"{sum(means) / len(means):.0f}%" if means else "unknown"
    if all(use.lost for use in uses):
        mean = "lost"
    return mean, size(max(peaks)) if peaks else "unknown"


def _sat_idle(use: GpuUse) -> bool:
    # The first sample comes before the task has had time to do anything.
    is_measured = use.samples > 1 and use.mean_utilization is not None
    return use.task is None or (is_measured and (use.mean_utilization or 0) < IDLE_BELOW_PERCENT)
