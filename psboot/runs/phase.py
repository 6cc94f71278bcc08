"""One line on where a run stands and what it waits for."""

from collections import Counter

from psboot.base.text import counted, listed, size
from psboot.plan.sweep import grid_size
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
    return _before_tasks(settings, launch) or _with_tasks(settings, view)


def _before_tasks(settings: Settings, launch: Launch) -> str | None:
    if missing := [node for node in launch.event.nodes if node not in launch.gpu_counts]:
        return f"waiting for {listed(missing, 4)} to join"
    if staging := staging_progress(settings, launch):
        return f"staging: {size(staging[0])} of {size(staging[1])}"
    return None


def _with_tasks(settings: Settings, view: RunView) -> str:
    if settings.sweep:
        states = trial_states(view)
        done = ", ".join(
            f"{states[state]:,} {state}" for state in ("running", "succeeded", "failed")
        )
        return f"{counted(grid_size(settings.sweep), 'trial')}: {done}"
    tasks = view.tasks
    if failed := [name for name, task in tasks.items() if task.state == "failed"]:
        return f"stopping: {listed(failed, 2)} failed"
    if view.state == "running":
        return f"running {counted(sum(task.active for task in tasks.values()), 'task')}"
    unready = [name for name, task in tasks.items() if task.state != "ready" and name != view.held]
    if view.held and unready:
        return f"holding {view.held}; waiting for {listed(unready, 2)} to be ready"
    return "starting the tasks"


def staging_progress(settings: Settings, launch: Launch) -> tuple[int, int] | None:
    """Return the bytes done and to do over all nodes, while staging is under way."""
    nodes = launch.staging.values()
    if not settings.stage or sum(node.finished for node in nodes) == settings.num_nodes:
        return None
    each = max((node.total for node in nodes), default=0)
    return sum(node.done for node in nodes), each * settings.num_nodes


def trial_states(view: RunView) -> Counter[str]:
    states = Counter(task.state for task in view.tasks.values())
    states["running"] += states.pop("waiting", 0)  # Assigned, and about to start.
    if view.launch:
        states["succeeded"] += view.launch.skipped
    return states
