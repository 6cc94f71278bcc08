"""One line on where a run stands and what it waits for."""

from psboot.base.text import listed, size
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
    return _before_tasks(settings, launch) or progress_of(settings).phase(view)


def _before_tasks(settings: Settings, launch: Launch) -> str | None:
    if missing := [node for node in launch.event.nodes if node not in launch.gpu_counts]:
        return f"waiting for {listed(missing, 4)} to join"
    if staging := staging_progress(settings, launch):
        return f"staging: {size(staging[0])} of {size(staging[1])}"
    return None


def staging_progress(settings: Settings, launch: Launch) -> tuple[int, int] | None:
    """Return the bytes done and to do over all nodes, while staging is under way."""
    nodes = launch.staging.values()
    if not settings.stage or sum(node.finished for node in nodes) == settings.num_nodes:
        return None
    each = max((node.total for node in nodes), default=0)
    return sum(node.done for node in nodes), each * settings.num_nodes
