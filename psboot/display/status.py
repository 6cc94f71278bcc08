"""Builds the text of `psboot status`, which fits a screen however large the run is."""

import shlex
from collections import Counter

from psboot.base.text import counted, listed, printable, size
from psboot.display import sweeps
from psboot.display.summary import alert_lines, explain, recovery_lines, summary
from psboot.display.tables import number, table, task_rows
from psboot.launcher.control.tracking import TrackedRun
from psboot.protocol.events import GpuUse
from psboot.runs.gpu_usage import latest_use
from psboot.runs.progress import phase
from psboot.runs.provenance import commit_words, typed_command
from psboot.runs.ranking import metrics_first
from psboot.runs.results import run_result
from psboot.runs.training import words_for

_MAX_TASKS, _MAX_SWEEP_TASKS, _MAX_GPU_ROWS, _MAX_NOTES, _MAX_COMMAND_LETTERS = 20, 4, 8, 6, 400


def status_lines(run: TrackedRun, sort: str | None = None) -> list[str]:
    view, settings = run.view, run.settings
    job = f", job {view.job.job_id}" if view.job else ""
    lines = [f"{settings.run_name}: {view.state}{job}, attempt {max(view.attempt, 0)}"]
    lines += [phase(settings, view)] if view.live else []
    lines += [f"progress: {words}"] if (words := words_for(view, view.progress)) else []
    lines += _what_ran(run)
    # Once trials have ended, the summary has their table.
    if view.tasks and (view.live or not view.trials):
        lines += _tasks(run)
    if view.live:
        lines += _gpu_use(run)
        trials = view.all_trials(settings)
        running = [trial for trial in trials if trial.active and trial.progress]
        lines += [f"{t.task.name}: {words_for(view, t.progress)}" for t in running[:_MAX_GPU_ROWS]]
        if any(trial.state == "succeeded" for trial in trials):
            lines += sweeps.trial_lines(settings, view, trials, sort)
        lines += sweeps.failure_lines(trials)
    notes = list(dict.fromkeys(view.notes))
    if len(notes) > _MAX_NOTES:
        notes[:-_MAX_NOTES] = [f"{counted(len(notes) - _MAX_NOTES, 'earlier note')} left out"]
    lines += [f"note: {note}" for note in (*notes, run.doubt) if note]
    if view.live:
        lines += alert_lines(view) + recovery_lines(settings, view)
        lines += explain(view.failure) if view.failure else []
    return [*map(printable, lines), *([] if view.live else summary(settings, view, sort))]


def _what_ran(run: TrackedRun) -> list[str]:
    command = shlex.join(typed_command(run.settings, run.view)).replace("\n", "\\n")
    if len(command) > _MAX_COMMAND_LETTERS:
        command = f"{command[:_MAX_COMMAND_LETTERS]}... (--json has all of it)"
    lines = [f"command: {command}"]
    if run.view.submitted and run.view.submitted.commit:
        lines.append(f"commit: {commit_words(run.view.submitted)}")
    if run.view.checkpoint:
        lines.append(f"resumed from: {run.view.checkpoint}")
    if len(jobs := [launch for launch in run.view.launches if launch.event.job_id]) > 1:
        lines.append(f"jobs: {len(jobs):,} so far, the first being {jobs[0].event.job_id}")
    numbers, problem, whole = run_result(run.folder, run.settings.earlier_result_time)
    if problem and whole is None:
        lines.append(f"result: train/result.json {problem}")
    elif numbers:
        shown = (f"{name}={number(numbers[name])}" for name in metrics_first(numbers))
        lines.append(f"result: {listed(shown)}")
    return lines


def _tasks(run: TrackedRun) -> list[str]:
    """Return the table of tasks. Of many, it shows the running trials, or the rarest states first."""
    tasks, most = [*run.view.tasks.values(), *run.view.sidecars.values()], _MAX_TASKS
    if run.settings.trial_count > sweeps.MAX_LISTED:
        tasks, most = [task for task in tasks if task.ended is None], _MAX_SWEEP_TASKS
    if len(tasks) <= most:
        return table(task_rows(run.settings, tasks)) if tasks else []
    states = Counter(task.state for task in tasks)
    tasks.sort(key=lambda task: (task.state != "failed", states[task.state]))
    rest = Counter(task.state for task in tasks[most:])
    counts = ", ".join(f"{count:,} {state}" for state, count in rest.items())
    return [*table(task_rows(run.settings, tasks[:most])), f"and {counts}; --json lists them all"]


def _gpu_use(run: TrackedRun) -> list[str]:
    """Return the latest samples: a row for each GPU or, if they are many, for each node."""
    launch = run.view.launch
    if launch is None or launch.over:
        return []
    counts = {node: n for node, n in launch.gpu_counts.items() if n and node not in launch.left}
    uses = {node: found for node, n in counts.items() if (found := latest_use(run.folder, node, n))}
    if not uses:
        return []
    if (
        sum(map(len, uses.values())) <= _MAX_GPU_ROWS
        and run.settings.trial_count <= sweeps.MAX_LISTED
    ):
        rows = (
            (f"{node}:{use.gpu}", use.task or "none", _percent(use), _memory(use))
            for node in sorted(uses)
            for use in uses[node]
        )
        return table([("GPU", "task", "use", "memory"), *rows])
    nodes = sorted(uses, key=lambda node: (min(use.utilization or 0 for use in uses[node]), node))
    by_node = ((node, " ".join(map(_percent, uses[node]))) for node in nodes[:_MAX_GPU_ROWS])
    rest = len(nodes) - _MAX_GPU_ROWS
    more = [f"and {counted(rest, 'node')} whose GPUs are at least as busy"] if rest > 0 else []
    return [*table([("node", "use of each GPU"), *by_node]), *more]


def _percent(use: GpuUse) -> str:
    return "lost" if use.lost else "unknown" if use.utilization is None else f"{use.utilization}%"


def _memory(use: GpuUse) -> str:
    if use.memory_used is None:
        return "unknown"
    return size(use.memory_used) + (f" of {size(use.memory_total)}" if use.memory_total else "")
