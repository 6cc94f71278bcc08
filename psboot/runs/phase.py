"""One line on where a run stands and what it waits for."""

import time

from psboot.base.text import duration, listed, size
from psboot.runs.progress import progress_of
from psboot.runs.view import Launch, RunView
from psboot.spec.settings import Settings

STOP_WORDS = {
    "cancelled": "cancelled",
    "preempted": "preempted",
    "timed_out": "at the time limit",
    "failed": "a node failed",
}


def phase(settings: Settings, view: RunView) -> str:
    launch = view.launch
    if not view.live:
        return view.state.replace("_", " ")
    if view.state == "pending" or launch is None:
        if view.job is None or settings.in_allocation:
            return "starting the nodes"
        return f"job {view.job.job_id} is pending" + (
            f" ({view.job.reason})" if view.job.reason else ""
        )
    if view.interrupted:
        return f"stopping: {STOP_WORDS[view.interrupted.state]}"
    if view.holds_until:
        left = duration(max(0, view.holds_until - time.time()))
        return f"failed; keeping the nodes for {left} more, in case of `psboot restart`"
    if view.paused:
        return f"{listed(view.paused, 2)} waits in breakpoint(): see `psboot attach`"
    if view.is_restarting:
        return "restarting all tasks"
    return _before_tasks(settings, launch) or progress_of(settings).phase(view)


def _before_tasks(settings: Settings, launch: Launch) -> str | None:
    if missing := [
        n for n in launch.event.nodes if n not in launch.gpu_counts and n not in launch.left
    ]:
        return f"waiting for {listed(missing, 4)} to join"
    if staging := staging_progress(settings, launch):
        return f"staging: {size(staging[0])} of {size(staging[1])}"
    return None


def staging_progress(settings: Settings, launch: Launch) -> tuple[int, int] | None:
    """Return the bytes done and to do over all nodes, while staging is under way."""
    nodes = [own for node, own in launch.staging.items() if node not in launch.left]
    count = settings.all_nodes - len(launch.left)
    if not settings.stage or sum(node.finished for node in nodes) == count:
        return None
    each = max((node.total for node in nodes), default=0)
    return sum(node.done for node in nodes), each * count
