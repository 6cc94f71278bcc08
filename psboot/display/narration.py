"""The line that each event is worth, if any."""

from collections import Counter

from psboot.base.text import counted, listed, size
from psboot.display.trials import parameter_words
from psboot.plan.sweep import grid_size
from psboot.protocol import events
from psboot.runs.phase import STOP_WORDS, phase
from psboot.runs.view import RunView
from psboot.spec.settings import Settings


def notice(settings: Settings, view: RunView, event: events.Event) -> str | None:
    """Return what must stay on the screen, even under a live view."""
    match event:
        case events.Note():
            return event.text
        case events.Restarting():
            wait = f" in {event.wait:g} s, since they keep failing" if event.wait else ""
            return f"{event.failure.reason}; restarting all tasks{wait}"
        case events.Requeued():
            return f"back in the queue: {event.reason}"
        case events.Interrupted():
            waits = f"; tasks have up to {settings.grace:g} s" if view.tasks else ""
            again = " (Ctrl-C again kills them)" if waits and event.by == "user" else ""
            return f"stopping: {STOP_WORDS[event.state]}{waits}{again}"
    return None


def narrate(settings: Settings, view: RunView, event: events.Event) -> str | None:
    """Return the progress that a live view would show in place."""
    match event:
        case events.Queued() if event.reason:
            return phase(settings, view)
        case events.Launched():
            job = f"job {event.job_id} is on" if event.job_id else "waiting for"
            return f"{job} {listed(event.nodes)}"
        case events.NodeJoined() if (
            view.launch and len(view.launch.gpu_counts) == settings.num_nodes
        ):
            gpus = counted(sum(view.launch.gpu_counts.values()), "GPU")
            return f"{counted(settings.num_nodes, 'node')} joined, with {gpus}"
        case events.Staging() if view.launch and event.node == view.launch.event.nodes[0]:
            if event.finished or event.done < event.total:
                return f"staging: {size(event.done)} of {size(event.total)} on {event.node}"
        case events.AttemptStarted():
            return _attempt(settings, event)
        case events.TaskStarted() if not settings.sweep and view.state == "running":
            released = f"the others are ready; {view.held} started, and " if view.held else ""
            return f"{released}all tasks are running"
        case events.TaskEnded() if settings.sweep and (task := view.tasks.get(event.task)):
            return f"{event.task} {event.state}: {parameter_words(task)}"
    return None


def _attempt(settings: Settings, event: events.AttemptStarted) -> str:
    if settings.sweep:
        todo = counted(grid_size(settings.sweep) - event.skipped_trials, "trial")
        before = f"; {event.skipped_trials:,} succeeded before" if event.skipped_trials else ""
        return f"running {todo}{before}"
    roles = Counter(task.role for task in event.tasks)
    tasks = [f"{n} ps" if role == "ps" else counted(n, role) for role, n in reversed(roles.items())]
    held = f"; {event.held} is held until the others are ready" if event.held else ""
    attempt = f" (attempt {event.attempt})" if event.attempt else ""
    return f"starting {listed(tasks)}{attempt}{held}"
