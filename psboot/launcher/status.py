"""A run's status, as `status --json` prints it and the Python API returns it."""

from typing import Any

import msgspec

from psboot.launcher.tracking import TrackedRun
from psboot.protocol.events import Failure
from psboot.runs.phase import phase
from psboot.runs.view import TaskView


class TaskStatus(msgspec.Struct, frozen=True, omit_defaults=True):
    """One task of the current attempt, or one trial of the grid."""

    role: str
    """`worker`, `ps`, `chief` or `trial`."""
    task: int
    """Its index within that role."""
    node: str | None
    """Where it runs."""
    address: str | None
    """Its `host:port`."""
    gpu: str | None
    """Its GPUs, as in CUDA_VISIBLE_DEVICES."""
    pid: int | None
    """Its process id on its node."""
    exit_code: int | None
    """Negative for a signal."""
    state: str
    """`waiting`, `running`, `ready`, `succeeded`, `failed` or `stopped`."""
    parameters: dict[str, str] | None = None
    """A trial's point of the grid."""


class Status(msgspec.Struct, frozen=True):
    """Where a run stands."""

    run_name: str
    """As submitted."""
    run_dir: str
    """Where its folder is now."""
    backend: str
    """`slurm` or `local`."""
    state: str
    """`pending`, `starting`, `running`, `succeeded`, `failed`, `cancelled`, `preempted`, `timed_out`."""
    phase: str
    """For people: what it is doing or waiting for."""
    doubt: str | None
    """Why `state` may be stale, if it may."""
    job_id: str | None
    """Slurm's."""
    attempt: int
    """0 at first."""
    tasks: list[TaskStatus]
    """The current attempt's tasks, or every trial of the grid."""
    failure: Failure | None
    """The root cause."""

    def as_dict(self) -> dict[str, Any]:
        """Return what `status --json` prints."""
        return dict(msgspec.to_builtins(self))


def status_of(run: TrackedRun) -> Status:
    view, settings = run.view, run.settings
    return Status(
        settings.run_name,
        run.folder.path,
        settings.backend,
        view.state,
        phase(settings, view),
        run.doubt or None,
        view.job.job_id if view.job else None,
        max(view.attempt, 0),
        [task_status(task) for task in view.all_tasks(settings)],
        view.failure,
    )


def task_status(view: TaskView) -> TaskStatus:
    task = view.task
    return TaskStatus(
        task.role,
        task.index,
        task.node or None,
        task.address or None,
        ",".join(task.gpus) or None,
        view.pid,
        view.exit_code,
        view.state,
        task.parameters if view.role.is_queued else None,
    )
