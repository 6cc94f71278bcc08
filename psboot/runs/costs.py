"""Reports where a run's time went, and suggests flags that would use its resources better."""

import math
import time
from collections.abc import Iterator

from psboot.base.text import counted, duration, size
from psboot.runs.view import RunView, TaskView
from psboot.spec.settings import Settings

_SIGKILL_EXIT_CODES = (-9, 137)
# A shorter run is mostly start-up, so its CPU use means little.
_MIN_RUNNING_SECONDS = 5
# A run that has not succeeded may not have reached its peak memory before this time.
_SETTLED_SECONDS = 600


def seconds_of(settings: Settings, view: RunView) -> dict[str, float]:
    """Return the seconds that the submission has spent queued, starting, running and recovering."""
    seconds = view.time_account.seconds(time.time() if view.live else view.updated_at)
    if not settings.has_own_job:  # There is no queue.
        seconds["starting"], seconds["queued"] = seconds["starting"] + seconds["queued"], 0
    return {period: round(spent, 3) for period, spent in seconds.items()}


def time_line(settings: Settings, view: RunView) -> str:
    return ", ".join(
        f"{period} {duration(spent)}" for period, spent in seconds_of(settings, view).items()
    )


def suggestions(settings: Settings, view: RunView) -> list[str]:
    """Return at most two suggestions, each with its evidence and the flag to use."""
    tasks = [t for t in view.history if t.vitals and (t.started or 0) >= view.submitted_at]
    if not tasks or not view.launch:
        return []
    advisers = (_suggest_less_memory, _suggest_more_cpus)
    return [line for advise in advisers for line in advise(settings, view, tasks)]


def _suggest_less_memory(settings: Settings, view: RunView, tasks: list[TaskView]) -> Iterator[str]:
    # A whole node comes with its memory, so asking for less would gain nothing.
    is_adjustable = "mem" in settings.asked or not settings.exclusive
    is_settled = (
        view.state == "succeeded" or seconds_of(settings, view)["running"] > _SETTLED_SECONDS
    )
    limits = (
        [node.memory for node in view.launch.nodes.values() if node.memory] if view.launch else []
    )
    was_killed = any(
        task.state == "failed" and task.exit_code in _SIGKILL_EXIT_CODES for task in tasks
    )
    if settings.on_one_host or was_killed or not (is_adjustable and is_settled and limits):
        return
    peaks_by_node: dict[str, dict[int, int]] = {}
    for task in tasks:
        slot_peaks, peak = (
            peaks_by_node.setdefault(task.task.node, {}),
            task.vitals and task.vitals.peak_memory,
        )
        slot_peaks[task.task.slot] = max(slot_peaks.get(task.task.slot, 0), peak or 0)
    used = max(sum(slot_peaks.values()) for slot_peaks in peaks_by_node.values())
    gib = math.ceil(1.5 * used / 2**30 + 0.25)
    if used and 2 * gib * 2**30 <= min(limits):
        yield f"--mem={gib}G would do: the fullest node used {size(used)} of {size(min(limits))}"


def _suggest_more_cpus(settings: Settings, view: RunView, tasks: list[TaskView]) -> Iterator[str]:
    is_adjustable = "cpus_per_node" in settings.asked or not settings.exclusive
    running = seconds_of(settings, view)["running"]
    if (
        settings.on_one_host
        or not is_adjustable
        or not view.launch
        or running < _MIN_RUNNING_SECONDS
    ):
        return
    for name, node in view.launch.nodes.items():
        node_tasks = [task for task in tasks if task.task.node == name]
        gpus = view.launch.gpus.values()
        uses = [u.mean_utilization for u in gpus if u.node == name and u.task and u.samples > 1]
        known = [use for use in uses if use is not None]
        if not (node_tasks and known and node.cpus):
            continue
        cpu_share = (
            sum(t.vitals.cpu_seconds or 0 for t in node_tasks if t.vitals) / running / node.cpus
        )
        use = sum(known) / len(known)
        if cpu_share >= 0.8 and use < 60:
            yield (
                f"--cpus_per_node={2 * node.cpus} may feed the GPUs better: {name} kept its "
                f"{counted(node.cpus, 'CPU')} {min(cpu_share, 1):.0%} busy, and its GPUs "
                f"{use:.0f}%"
            )
            return
