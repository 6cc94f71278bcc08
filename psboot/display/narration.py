"""Turns a run's events into one-line messages for the console."""

import shlex

from psboot.base.text import counted, listed, size
from psboot.protocol import events
from psboot.runs.hints import error_line
from psboot.runs.progress import STOP_WORDS, phase, progress_of
from psboot.runs.view import AlertStatus, RunView
from psboot.spec.settings import Settings


def alert_line(alert: events.Alert | AlertStatus) -> str:
    return f"alert ({alert.kind}): {alert.message}"


def notice(settings: Settings, view: RunView, event: events.Event) -> str | None:  # noqa: C901, PLR0911
    """Return the line for an event that must stay on the screen, even with a live view."""
    match event:
        case events.Note():
            return event.text
        case events.Alert():
            return alert_line(event)
        case events.Restarting() if not event.failure.role and event.failure.kind != "hang":
            return "restarting all tasks on the nodes that remain"
        case events.Restarting():
            wait = f" in {event.wait:g} s, since they keep failing" if event.wait else ""
            return f"{event.failure.reason}; restarting all tasks{wait}"
        case events.RestartingAlone():
            count = f"{event.task.restarts} of {settings.max_worker_restarts}"
            return f"{error_line(event.failure)}; restarting it alone ({count})"
        case events.NodeLeft():
            consequence = (
                f"the spare {event.spare} takes over"
                if event.spare
                else f"going on with {counted(event.remaining, 'node')}"
            )
            return f"{event.failure.reason}; {'it was a spare' if event.was_spare else consequence}"
        case events.Holding():
            advice = f"mend it and run `psboot restart {shlex.quote(settings.run_name)}`"
            return (
                f"{error_line(event.failure)}; keeping the nodes for {event.seconds:g} s: {advice}"
            )
        case events.TaskPaused() if event.is_paused:
            command = shlex.join(["psboot", "attach", settings.run_name, "--task", event.task])
            return f"{event.task} waits in breakpoint(); to get its prompt, run: {command}"
        case events.CheckpointChosen():
            who = f"{event.trial} is " if event.trial else ""
            return who + (
                f"resuming from {event.path}" if event.path else "starting with no checkpoint"
            )
        case events.RestartAsked():
            return "restarting all tasks, as asked"
        case events.Requeued():
            where = f"going on in job {event.job_id}" if event.job_id else "back in the queue"
            return f"{where}: {event.reason}"
        case events.Interrupted():
            waits = f"; tasks have up to {settings.grace:g} s" if view.tasks else ""
            again = " (Ctrl-C again kills them)" if waits and event.by == "user" else ""
            return f"stopping: {STOP_WORDS[event.state]}{waits}{again}"
    return None


def narrate(settings: Settings, view: RunView, event: events.Event) -> str | None:
    """Return the progress line for an event. Only a console without a live view prints it."""
    match event:
        case events.Queued() if event.reason:
            return phase(settings, view)
        case events.Launched():
            job = f"job {event.job_id} is on" if event.job_id else "waiting for"
            return f"{job} {listed(event.nodes)}"
        case events.NodeJoined() if view.launch and len(view.launch.gpu_counts) == len(
            view.launch.event.nodes
        ):
            gpus = counted(sum(view.launch.gpu_counts.values()), "GPU")
            return f"{counted(len(view.launch.gpu_counts), 'node')} joined, with {gpus}"
        case events.Staging() if view.launch and event.node == view.launch.event.nodes[0]:
            if event.finished or event.done < event.total:
                return f"staging: {size(event.done)} of {size(event.total)} on {event.node}"
        case events.AttemptStarted() | events.TaskStarted() | events.TaskEnded():
            return progress_of(settings).news(view, event)
    return None
