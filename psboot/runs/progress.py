"""Describing how far a run has got and what it waits for, in steps or in trials."""

import time
from collections import Counter
from typing import NamedTuple, Protocol

from psboot.base.text import counted, duration, listed, size
from psboot.plan.frameworks import Schedule, framework_of
from psboot.protocol import events
from psboot.runs.training import words_for
from psboot.runs.view import Launch, RunView
from psboot.spec.settings import Settings


class Bar(NamedTuple):
    """A progress bar. A total of 0 is unknown."""

    label: str
    done: int
    total: int


class Progress(Protocol):
    """Describes a run's progress. Clusters and sweeps each have an implementation."""

    def phase(self, view: RunView) -> str:
        """Describe what the run is doing, once it has tasks."""

    def bar(self, view: RunView) -> Bar | None: ...

    def news(self, view: RunView, event: events.Event) -> str | None:
        """Return the line to print for an event about tasks, if there is one."""


class _ClusterProgress:
    def __init__(self, *, restarts_alone: bool) -> None:
        self._restarts_alone = restarts_alone

    def phase(self, view: RunView) -> str:
        tasks = view.tasks
        if failed := [
            n for n, t in tasks.items() if t.state == "failed" and not t.role.is_observer
        ]:
            return f"{'' if self._restarts_alone else 'stopping: '}{listed(failed, 2)} failed"
        if view.state == "running":
            return f"running {counted(sum(task.active for task in tasks.values()), 'task')}"
        gated = (name for name in tasks if name != view.held and not tasks[name].role.is_observer)
        unready = [name for name in gated if tasks[name].state != "ready"]
        if view.held and unready:
            return f"holding {view.held}; waiting for {listed(unready, 2)} to be ready"
        return "starting the tasks"

    def bar(self, view: RunView) -> Bar | None:
        if progress := view.progress:
            return Bar(words_for(view, progress), progress.step or 0, progress.total)
        return None

    def news(self, view: RunView, event: events.Event) -> str | None:
        if isinstance(event, events.AttemptStarted):
            roles = Counter(task.role for task in event.tasks)
            tasks = (
                f"{n:,} ps" if r == "ps" else counted(n, r) for r, n in reversed(roles.items())
            )
            held = f"; {event.held} is held until the others are ready" if event.held else ""
            attempt = f" (attempt {event.attempt})" if event.attempt else ""
            return f"starting {listed(tasks)}{attempt}{held}"
        if isinstance(event, events.TaskStarted) and view.state == "running":
            if event.task not in view.tasks or view.tasks[event.task].task.restarts:
                return None
            released = f"the others are ready; {view.held} started, and " if view.held else ""
            return f"{released}all tasks are running"
        return None


class _SweepProgress:
    def __init__(self, total: int) -> None:
        self._total = total

    def phase(self, view: RunView) -> str:
        states = _trial_states(view)
        counts = ", ".join(
            f"{states[state]:,} {state}" for state in ("running", "succeeded", "failed")
        )
        return f"{counted(self._total, 'trial')}: {counts}"

    def bar(self, view: RunView) -> Bar:
        states = _trial_states(view)
        done = states["succeeded"] + states["failed"]
        return Bar(f"{done:,} of {counted(self._total, 'trial')}", done, self._total)

    def news(self, view: RunView, event: events.Event) -> str | None:
        if isinstance(event, events.AttemptStarted):
            skipped = event.skipped_trials
            before = f"; {skipped:,} succeeded before" if skipped else ""
            return f"running {counted(self._total - skipped, 'trial')}{before}"
        if isinstance(event, events.TaskEnded) and (trial := view.tasks.get(event.task)):
            return f"{event.task} {event.state}: {trial.task.parameter_words}"
        return None


def _trial_states(view: RunView) -> Counter[str]:
    states = Counter(task.state for task in view.tasks.values())
    states["running"] += states.pop("waiting", 0)  # Assigned, and about to start.
    if view.launch:
        states["succeeded"] += view.launch.skipped
    return states


class _CallProgress:
    def phase(self, view: RunView) -> str:
        workers = counted(sum(task.active for task in view.tasks.values()), "worker")
        return f"{call_counts_line(view.calls)}; {workers}"

    def bar(self, view: RunView) -> Bar:
        done, total = view.calls.succeeded + view.calls.failed, view.calls.submitted
        total -= view.calls.cancelled
        return Bar(f"{done:,} of {counted(total, 'call')}", done, total)

    def news(self, _view: RunView, event: events.Event) -> str | None:
        failure = event.failure if isinstance(event, events.TaskEnded) else None
        return failure.reason if failure else None


def call_counts_line(calls: events.CallCounts) -> str:
    counts = {"succeeded": calls.succeeded, "failed": calls.failed, "cancelled": calls.cancelled}
    counts["unfinished"] = calls.submitted - sum(counts.values())
    parts = ", ".join(f"{count:,} {state}" for state, count in counts.items() if count)
    return counted(calls.submitted, "call") + (f": {parts}" if parts else "")


def progress_of(settings: Settings) -> Progress:
    kinds: dict[Schedule, Progress] = {
        Schedule.TOGETHER: _ClusterProgress(restarts_alone=settings.max_worker_restarts > 0),
        Schedule.QUEUED: _SweepProgress(settings.trial_count),
        Schedule.ON_CALL: _CallProgress(),
    }
    return kinds[framework_of(settings).schedule]


STOP_WORDS = {
    "cancelled": "cancelled",
    "preempted": "preempted",
    "timed_out": "at the time limit",
    "failed": "a node failed",
}


def phase(settings: Settings, view: RunView) -> str:
    """Describe in one line what the run is doing or waiting for."""
    launch = view.launch
    if not view.live:
        return view.state.replace("_", " ")
    if view.state == "pending" or launch is None:
        if view.job is None or not settings.has_own_job:
            return "starting the nodes"
        return _pending_words(view.job)
    if view.interrupted or launch.outcome:
        failure = launch.outcome and launch.outcome.failure
        why = failure.reason if failure else "no task is left"
        return f"stopping: {STOP_WORDS[view.interrupted.state] if view.interrupted else why}"
    if view.holds_until:
        left = duration(max(0, view.holds_until - time.time()))
        return f"failed; keeping the nodes for {left} more, in case of `psboot restart`"
    if view.paused:
        return f"{listed(view.paused, 2)} waits in breakpoint(): see `psboot attach`"
    if view.is_restarting:
        return "restarting all tasks"
    return _phase_before_tasks(settings, launch) or progress_of(settings).phase(view)


def _pending_words(job: events.Queued) -> str:
    words = f"job {job.job_id} is pending" + (f" ({job.reason})" if job.reason else "")
    words += f" since the prolog failed on {job.failed_on}" if job.failed_on else ""
    words += f": {job.explanation}" if job.explanation else ""
    if job.expected_start and job.expected_start > time.time():
        words += time.strftime(
            "; Slurm expects it to start at %F %R", time.localtime(job.expected_start)
        )
    return words


def _phase_before_tasks(settings: Settings, launch: Launch) -> str | None:
    if missing := [
        n for n in launch.event.nodes if n not in launch.gpu_counts and n not in launch.left
    ]:
        return f"waiting for {listed(missing, 4)} to join"
    if staging := staging_progress(settings, launch):
        return f"staging: {size(staging[0])} of {size(staging[1])}"
    return None


def staging_progress(settings: Settings, launch: Launch) -> tuple[int, int] | None:
    """Return the bytes copied and the total, over all nodes, while staging is under way."""
    nodes = [staging for node, staging in launch.staging.items() if node not in launch.left]
    count = len(launch.event.nodes) - len(launch.left)
    if not settings.stage or sum(node.finished for node in nodes) == count:
        return None
    bytes_per_node = max((node.total for node in nodes), default=0)
    return sum(node.done for node in nodes), bytes_per_node * count
