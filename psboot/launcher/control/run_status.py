"""A run's status, as `status --json` prints it and the Python API returns it."""

from typing import Any

import msgspec

from psboot.protocol.events import Failure, TaskVitals
from psboot.runs.costs import seconds_of
from psboot.runs.progress import phase
from psboot.runs.provenance import typed_command
from psboot.runs.record import KnownRun
from psboot.runs.results import run_result, trial_result
from psboot.runs.training import TrainingProgress, training_progress
from psboot.runs.view import AlertStatus, Launch, TaskView
from psboot.spec.grid import as_given
from psboot.spec.settings import Settings


class TaskStatus(msgspec.Struct, frozen=True, omit_defaults=True):
    """One task of the current attempt, or one trial of the grid."""

    role: str
    """`worker`, `ps`, `chief`, `evaluator`, `driver`, `service`, `sidecar` or `trial`."""
    task: int
    """Its index within that role."""
    node: str | None
    """The node that it runs on."""
    address: str | None
    """Its `host:port`."""
    gpu: str | None
    """Its GPUs, as in CUDA_VISIBLE_DEVICES."""
    pid: int | None
    """Its process id on its node."""
    exit_code: int | None
    """Its exit code, which is negative if a signal killed it."""
    state: str
    """`waiting`, `running`, `ready`, `paused`, `succeeded`, `failed` or `stopped`."""
    step: int | None
    """The last step that it printed or reported."""
    steps_per_second: float | None
    """Its rate over the last 10 s; once it has ended, over all of its steps."""
    restarts: int
    """How often it has restarted alone."""
    peak_memory: int | None
    """Its peak resident memory in bytes, including its child processes."""
    cpu_seconds: float | None
    """Its CPU time, including its child processes."""
    parameters: dict[str, Any] | None = None
    """A trial's point of the grid."""


class TrialStatus(msgspec.Struct, frozen=True):
    """One trial of a sweep."""

    trial: int
    """Its number."""
    parameters: dict[str, Any]
    """Its point of the grid, or its row of the sweep file."""
    state: str
    """One of the values of `TaskStatus.state`."""
    folder: str
    """Its PSBOOT_TRAIN_DIR."""
    result: dict[str, Any] | None
    """The object in its result.json, once it has succeeded."""
    code: str | None = None
    """The code that it ran: the commit, and after a `+` a digest of what git did not have."""
    progress: TrainingProgress | None = None
    """How far its training has got."""


class JobStatus(msgspec.Struct, frozen=True):
    """One Slurm job in which the run has run. A requeued job has one of these for each start."""

    job_id: str
    """Its id."""
    nodes: list[str]
    """The nodes that the run had in it."""
    started: float
    """When psboot started there, as a Unix time."""
    ended: float | None
    """When it ended, or None while it runs."""
    reason: str | None
    """Why it ended, as text for people."""


class Status(msgspec.Struct, frozen=True):
    """The state of a run and of its tasks."""

    run_name: str
    """The name that the run was submitted under."""
    run_dir: str
    """The current path of its folder."""
    backend: str
    """`slurm` or `local`."""
    state: str
    """`pending`, `starting`, `running`, `succeeded`, `failed`, `cancelled`, `preempted`, `timed_out`."""
    phase: str
    """What the run is doing or waiting for, as text for people."""
    doubt: str | None
    """Why `state` may be out of date, or None if it is reliable."""
    job_id: str | None
    """The id of its Slurm job."""
    attempt: int
    """The number of the current attempt, from 0."""
    tasks: list[TaskStatus]
    """The current attempt's tasks, or every trial of the grid."""
    failure: Failure | None
    """The root cause."""
    seconds: dict[str, float]
    """The submission's time so far: `queued`, `starting`, `running` and `recovering`."""
    trials: list[TrialStatus] | None
    """Every trial, if the run is a sweep."""
    command: list[str] = []
    """The trainer's command, as it was given."""
    commit: str | None = None
    """The git commit that the code was at, if it is known."""
    result: dict[str, Any] | None = None
    """The object in train/result.json."""
    checkpoint: str | None = None
    """The checkpoint that the current attempt began from."""
    expected_start: int | None = None
    """When Slurm expects its pending job to start, as a Unix time."""
    jobs: list[JobStatus] = []
    """Each job that has run, over all submissions."""
    progress: TrainingProgress | None = None
    """How far the training has got, if the trainer says."""
    alerts: list[AlertStatus] = []
    """The alerts of the latest submission."""

    def as_dict(self) -> dict[str, Any]:
        """Return what `status --json` prints."""
        return dict(msgspec.to_builtins(self))


def status_of(run: KnownRun, doubt: str = "") -> Status:
    view, settings = run.view, run.settings
    return Status(
        settings.run_name,
        run.folder.path,
        settings.backend,
        view.state,
        phase(settings, view),
        doubt or None,
        view.job.job_id if view.job else None,
        max(view.attempt, 0),
        [task_status(settings, task) for task in view.all_tasks(settings)],
        view.failure,
        seconds_of(settings, view),
        [_trial_status(run, trial) for trial in view.all_trials(settings)] or None,
        command=typed_command(run.settings, run.view),
        commit=view.submitted.commit if view.submitted else None,
        result=run_result(run.folder, run.settings.earlier_result_time).whole,
        checkpoint=view.checkpoint or None,
        expected_start=view.job.expected_start if view.job and view.state == "pending" else None,
        jobs=[_job_status(launch) for launch in view.launches if launch.event.job_id],
        progress=training_progress(view, view.progress),
        alerts=view.alerts,
    )


def _job_status(launch: Launch) -> JobStatus:
    event, ended = launch.event, launch.last_seen if launch.over else None
    return JobStatus(event.job_id, list(event.nodes), launch.started, ended, launch.ending)


def _trial_status(run: KnownRun, view: TaskView) -> TrialStatus:
    number = view.task.index
    result = trial_result(run.folder, number).whole if view.state == "succeeded" else None
    folder = run.folder.trial(number)
    parameters = as_given(run.settings.sweep, view.task.parameters)
    progress = training_progress(run.view, view.progress)
    return TrialStatus(number, parameters, view.state, folder, result, view.code or None, progress)


def task_status(settings: Settings, view: TaskView) -> TaskStatus:
    task, vitals = view.task, view.vitals or TaskVitals("", 0)
    return TaskStatus(
        task.role,
        task.index,
        task.node or None,
        task.address or None,
        ",".join(task.gpus) or None,
        view.pid,
        view.exit_code,
        view.state,
        vitals.step,
        vitals.steps_per_second,
        view.attempt if view.role.is_queued else task.restarts,
        vitals.peak_memory,
        vitals.cpu_seconds,
        None if task.trial_number is None else as_given(settings.sweep, task.parameters),
    )
