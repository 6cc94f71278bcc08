"""Computes the state of a run by applying its events in order."""

from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace

from psboot.plan.roles import TRIAL, Role
from psboot.plan.tasks import Skips, Task
from psboot.plan.trials import trials_of
from psboot.protocol import events
from psboot.protocol.events import Failure, Record
from psboot.runs.time_account import TimeAccount
from psboot.spec.settings import Settings

LIVE_STATES = ("pending", "starting", "running")
_TURNING_EVENTS = (events.Requeued, events.JobStarted, events.Ended)
_ACTIVE = ("running", "ready", "paused")


class TaskView(Struct):
    """One task in one attempt."""

    task: Task
    attempt: int = 0
    state: str = "waiting"
    pid: int | None = None
    exit_code: int | None = None
    started: float | None = None
    ended: float | None = None
    failure: Failure | None = None
    vitals: events.TaskVitals | None = None
    # For a trial: the version of the code that it ran, if that is known.
    code: str = ""
    progress: events.Progress | None = None

    @property
    def role(self) -> Role:
        return self.task.own_role

    @property
    def active(self) -> bool:
        return self.state in _ACTIVE


class AlertStatus(Struct, frozen=True):
    """Something that is, or was, wrong with the training."""

    kind: str
    """`nan`, `stalled`, `slow`, `idle_gpu`, `disk`, `not_resumed` or `unfinished`."""
    message: str
    """The evidence, and what to do."""
    time: float
    """When it was raised, as a Unix time."""


class Launch(Struct):
    """One stay on the nodes. A requeue or the next job of a chain starts another launch."""

    name: str
    event: events.Launched
    started: float
    last_seen: float
    over: bool = False
    # Why it is over, if that is known.
    ending: str | None = None
    # The number of trials that were skipped because they had already succeeded.
    skipped: int = 0
    gpu_counts: dict[str, int] = {}
    nodes: dict[str, events.NodeJoined] = {}
    # The nodes that were dropped from the run.
    left: list[str] = []
    staging: dict[str, events.Staging] = {}
    gpus: dict[tuple[str, str], events.GpuUse] = {}
    outcome: events.Outcome | None = None


class RunView:
    """The state of a run according to its events.

    Attempts, trials and launches accumulate over submissions; the rest describes the latest one.
    """

    def __init__(self, records: Iterable[Record] = ()) -> None:
        self.attempt = -1
        # The log has damaged lines, so events may be missing.
        self.has_gaps = False
        self.history: list[TaskView] = []
        self.launches: list[Launch] = []
        # How each earlier submission ended, as far as that was recorded.
        self.endings: dict[str, str] = {}
        self.trial_numbers: dict[str, int] = {}
        self.trials: dict[int, TaskView] = {}
        # The latest choice for each trial by its name, or under "" for a cluster.
        self.checkpoints: dict[str, events.CheckpointChosen] = {}
        # Under the same keys: the checkpoints to pass over, and what is known of the training.
        self.skips: dict[str, Skips] = {}
        self.baselines: dict[str, events.Baseline] = {}
        self._reset_for_submission(None, 0)
        self.update(records)

    def _reset_for_submission(self, submitted: events.Submitted | None, time: float) -> None:
        self.submitted = submitted
        self.submitted_at = self.updated_at = time
        self.state = "pending"
        self.job: events.Queued | None = None
        self.queued_at = time
        self.launch: Launch | None = None
        self.tasks: dict[str, TaskView] = {}
        # The tasks that last for the whole launch: sidecars, and the services of a sweep.
        self.sidecars: dict[str, TaskView] = {}
        # The task that starts only once the others are ready, if there is one.
        self.held = ""
        # The time at which a failed run releases its nodes.
        self.holds_until: float | None = None
        self.is_restarting = False
        # The checkpoint that the current attempt began from.
        self.checkpoint = ""
        # The node of each task that waits in `breakpoint()`.
        self.paused: dict[str, str] = {}
        self.time_account = TimeAccount(time)
        self._unstarted: set[str] = set()
        self.progress: events.Progress | None = None
        self.alerts: list[AlertStatus] = []
        self.baselines = {
            name: known.for_new_submission() for name, known in self.baselines.items()
        }
        if submitted:
            self.skips[""] = replace(
                self.skips.get("", Skips()), goes_back_to=submitted.goes_back_to
            )
        self.calls = events.CallCounts()
        self.failure: Failure | None = None
        self.earlier_failures: list[Failure] = []
        # How many of those came before the cluster's newest checkpoint was first found.
        self.failures_before_last_save = 0
        self.interrupted: events.Interrupted | None = None
        self.notes: list[str] = []
        self.warnings: list[str] = []
        self.requeues = 0
        # The id of the job that waits to take over, in a chain.
        self.successor = ""
        self.successor_queued_at, self.is_successor_settled = time, False
        self.earlier_jobs: list[str] = []
        # The number of decisions that have handed the run on, claimed it or ended it.
        self.turn = 0
        # The launch for which a batch job holds the run, and the latest that may have started.
        self.claim = self.last_claim = ""
        self.given_up: events.GivenUp | None = None
        # No supervisor was left at the run's end, so a later process has worked out the ending.
        self.is_end_inferred = False
        # The run's progress when the current job started, and when each that timed out did.
        self.progress_at_start = ""
        self.timed_out_from: list[str] = []

    @property
    def live(self) -> bool:
        return self.state in LIVE_STATES

    @property
    def has_begun(self) -> bool:
        """Tell whether the current job has taken the run up, and has not handed it on."""
        return bool(self.claim or (self.launch and not self.launch.over))

    def has_run_in(self, job: str) -> bool:
        return self.launch is not None and self.launch.event.job_id == job

    @property
    def standing(self) -> tuple[object, ...]:
        """Return a value that changes when what the scheduler said earlier may no longer apply."""
        return self.submitted_at, self.turn, self.live, self.job_ids, len(self.launches)

    @property
    def code_version(self) -> str:
        return self.submitted.code_version if self.submitted else ""

    def ran_earlier_code(self, trials: Iterable[TaskView]) -> list[TaskView]:
        """Return the trials that are known to have run other code than the latest submission."""
        return [t for t in trials if self.code_version and t.code not in ("", self.code_version)]

    @property
    def cancel_requested(self) -> bool:
        return self.interrupted is not None and self.interrupted.by == "user"

    @property
    def job_ids(self) -> list[str]:
        """Return the current job, and the one that waits to take over from it."""
        return [*([self.job.job_id] if self.job else ()), *filter(None, [self.successor])]

    def all_tasks(self, settings: Settings) -> list[TaskView]:
        """Return the current attempt's tasks or every trial of the grid, and the sidecars."""
        return [*(self.all_trials(settings) or self.tasks.values()), *self.sidecars.values()]

    def take_vitals(self, vitals: events.Vitals) -> None:
        """Store each active task's latest figures, and the latest progress."""
        for task_vitals in vitals.tasks:
            task = self._task(task_vitals.task)
            if task and task.active and (task.attempt == task_vitals.attempt or task.role.lasts):
                task.vitals = task_vitals
        for progress in vitals.progress:
            self._take_progress(progress)

    def _take_progress(self, progress: events.Progress) -> None:
        trial = self.tasks.get(progress.trial)
        known = trial.progress if trial else self.progress
        if known and (known.attempt, known.time) > (progress.attempt, progress.time):
            return
        if progress.baseline:
            self.baselines[progress.trial] = progress.baseline
        if trial:
            trial.progress = progress
        elif not progress.trial:
            self.progress = progress

    def _task(self, name: str) -> TaskView | None:
        return self.tasks.get(name) or self.sidecars.get(name)

    def all_trials(self, settings: Settings) -> list[TaskView]:
        return [
            self.trials.get(trial.number)
            or TaskView(Task(TRIAL.name, trial.number, "", parameters=trial.parameters))
            for trial in trials_of(settings, self.trial_numbers)
        ]

    def update(self, records: Iterable[Record]) -> None:
        for record in records:
            self.apply(record)

    def apply(self, record: Record) -> None:
        time, launch_name, event, submission, turn = record
        if not launch_name:
            # An earlier submission may still write events after the next one has begun.
            current = self.submitted.submission if self.submitted else submission
            if not (isinstance(event, events.Submitted) or submission in ("", current)):
                return
            if turn is not None:
                if turn < self.turn:
                    return
                self.turn = turn + isinstance(event, _TURNING_EVENTS)
            self._apply_submission_event(event, time)
        elif isinstance(event, events.Launched):
            if self._is_new_launch(launch_name, event):
                self._begin_launch(launch_name, event, time)
        # Ignore a cut-off coordinator that keeps writing after its launch has ended.
        elif self.launch and self.launch.name == launch_name and not self.launch.over:
            self.updated_at = self.launch.last_seen = time
            self._apply_launch_event(self.launch, event)
            self._apply_training_event(event, time)
            self._apply_recovery_event(self.launch, event, time)
            self._apply_task_event(event, time)
        is_between = self.is_restarting or self.holds_until is not None
        self.time_account.take(event, time, self.state, is_between=is_between)

    def _apply_submission_event(self, event: events.Event, time: float) -> None:
        """Apply an event that belongs to no launch, such as one from the launcher."""
        match event:
            case events.Submitted():
                if self.submitted:
                    self.endings[self.submitted.submission] = self.state
                self._end_launch(self.updated_at)
                self._reset_for_submission(event, time)
            # A slow launcher may log its job after the run has gone on in another.
            case events.Queued() if not self.job or event.job_id == self.job.job_id:
                self.queued_at = self.queued_at if self.job else time
                cluster = event.cluster or (self.job.cluster if self.job else "")
                self.job = replace(event, cluster=cluster)
            case events.Note():
                self.notes.append(event.text)
                self.warnings += [event.text] if event.is_warning else []
            case events.Interrupted() if not self.cancel_requested:
                self.interrupted = event
            case events.Requeued() if self.live:
                self._go_back_to_queue(event, time)
            case events.JobStarted():
                self.progress_at_start, self.claim = event.progress, event.claim
                self.last_claim = event.claim or self.last_claim
                self.interrupted = self.interrupted if self.cancel_requested else None
            # A scheduler that has forgotten the current job may give its id out again.
            case events.SuccessorQueued() if not self.job or event.job_id != self.job.job_id:
                self.successor, self.successor_queued_at = event.job_id, time
                self.is_successor_settled = event.is_settled
            # An end that was only inferred never overrides an earlier one.
            case events.Ended() if self.live or not event.is_inferred:
                self._end_launch(time, event.failure.reason if event.failure else event.state)
                self.state, self.failure = event.state, event.failure
                self.is_end_inferred, self.given_up = event.is_inferred, event.given_up
        self.updated_at = time

    def _go_back_to_queue(self, event: events.Requeued, time: float) -> None:
        self._end_launch(time, event.reason)
        self.state, self.failure, self.claim = "pending", None, ""
        if event.job_id and self.job:
            self.earlier_jobs.append(self.job.job_id)
            self.job, self.queued_at = events.Queued(event.job_id, self.job.cluster), time
            self.successor = ""
        self.requeues += event.counted
        if event.cause is events.Cause.TIME_LIMIT:
            self.timed_out_from.append(self.progress_at_start)
        self.earlier_failures += [event.failure] if event.failure else []
        self.interrupted = self.interrupted if self.cancel_requested else None

    def _is_new_launch(self, name: str, event: events.Launched) -> bool:
        """Tell a launch that counts from a late word of one that has been replaced."""
        if self.launch and self.launch.name == name:
            return False
        if self.turn:
            return self.live and name == self.claim
        is_this_submission = self.submitted and name.startswith(self.submitted.submission)
        is_other_job = self.launch and self.job and event.job_id != self.job.job_id
        # In format 1, no job claimed the run, and a requeue could follow the recorded end.
        return bool(is_this_submission and not is_other_job and (self.live or event.restarts))

    def _begin_launch(self, name: str, event: events.Launched, time: float) -> None:
        self._end_launch(self.updated_at)
        self.launch = Launch(name, event, time, time)
        self.launches.append(self.launch)
        self.last_claim = name
        if event.job_id:
            self.queued_at = self.queued_at if self.job else time
            self.job = events.Queued(event.job_id, self.job.cluster if self.job else "")
        self.state, self.failure, self.tasks, self.updated_at = "starting", None, {}, time
        if event.restarts and not (self.claim or self.cancel_requested):
            self.interrupted = None

    def _end_launch(self, time: float, ending: str | None = None) -> None:
        if self.launch and not self.launch.over:
            self.launch.over, self.launch.last_seen, self.launch.ending = True, time, ending
            self._stop_tasks(time, *self.sidecars.values())
            self.holds_until, self.is_restarting = None, False

    def _stop_tasks(self, time: float, *others: TaskView) -> None:
        self.paused.clear()
        for task in (*self.tasks.values(), *others):
            if task.active or task.state == "waiting":
                task.state, task.ended = "stopped", time

    def _apply_launch_event(self, launch: Launch, event: events.Event) -> None:
        match event:
            case events.NodeJoined():
                launch.gpu_counts[event.node], launch.nodes[event.node] = event.gpus, event
            case events.Vitals():
                self.take_vitals(event)
            case events.Staging():
                launch.staging[event.node] = event
            case events.GpuReport():
                launch.gpus.update({(use.node, use.gpu): use for use in event.uses})
            case events.AttemptStarted():
                launch.skipped, self.checkpoint = event.skipped_trials, ""
            case events.CallCounts():
                self.calls = event
            case events.Note():
                self.notes.append(event.text)
                self.warnings += [event.text] if event.is_warning else []
            case events.Outcome():
                launch.outcome = event

    def _apply_training_event(self, event: events.Event, time: float) -> None:
        match event:
            case events.CheckpointChosen():
                if event.latest_time > self.checkpoints.get(event.trial, event).latest_time:
                    self.failures_before_last_save = len(self.earlier_failures)
                self.checkpoints[event.trial], self.skips[event.trial] = event, Skips(event.skipped)
                self.checkpoint = "" if event.trial else event.path
            case events.LossWentBad():
                self.skips[event.trial] = replace(
                    self.skips.get(event.trial, Skips()), since=event.since
                )
            case events.Progress():
                self._take_progress(event)
            case events.Alert():
                self.alerts.append(AlertStatus(event.kind, event.message, time))

    def _apply_recovery_event(self, launch: Launch, event: events.Event, time: float) -> None:
        match event:
            case events.NodeLeft():
                launch.left.append(event.failure.node or "")
                self.earlier_failures.append(event.failure)
            case events.Restarting():
                self.is_restarting = True
                if event.failure.node not in launch.left or event.failure.role:
                    self.earlier_failures.append(event.failure)
            case events.RestartingAlone():
                self.earlier_failures.append(event.failure)
                self.tasks[event.task.name] = TaskView(event.task, self.attempt)
                self.history.append(self.tasks[event.task.name])
            case events.Holding():
                self.failure, self.holds_until = event.failure, time + event.seconds
            case events.RestartAsked():
                self.earlier_failures += [self.failure] if self.failure else []
                self.failure, self.holds_until, self.is_restarting = None, None, True
            case events.AttemptStarted():
                self.failure, self.holds_until, self.is_restarting = None, None, False

    def _apply_task_event(self, event: events.Event, time: float) -> None:
        match event:
            case events.AttemptStarted():
                self._stop_tasks(time)
                self.attempt, self.held = event.attempt, event.held
                self.tasks = {task.name: TaskView(task, event.attempt) for task in event.tasks}
                self.history += self.tasks.values()
                self._unstarted = set(self.tasks)
                self.state = "starting" if event.tasks else "running"
            case events.SidecarsStarted():
                started = {task.name: TaskView(task, self.attempt) for task in event.tasks}
                self.sidecars |= started
                self.history += started.values()
            case events.TrialAssigned():
                trial = TaskView(event.task, event.attempt, code=self.code_version)
                self.trial_numbers[event.key] = event.task.index
                self.tasks[event.task.name] = self.trials[event.task.index] = trial
                self.history.append(trial)
            case events.TaskStarted() if task := self._task(event.task):
                task.pid, task.started = event.pid, time
                # A quick task can be ready before its start is reported.
                task.state = "ready" if task.state == "ready" else "running"
                self._mark_started(event.task)
            case events.TaskReady() if (task := self._task(event.task)) and not task.ended:
                task.state = "ready"
            case events.TaskPaused():
                self._pause(event)
            case events.TaskEnded() if task := self._task(event.task):
                self.paused = {
                    n: node for n, node in self.paused.items() if n.partition(".")[0] != event.task
                }
                task.state, task.exit_code, task.ended = event.state, event.exit_code, time
                task.failure, task.vitals = event.failure, event.vitals or task.vitals
                if (
                    event.task in self._unstarted
                    and self.launch
                    and task.task.node in self.launch.left
                ):
                    self._mark_started(event.task)

    def _pause(self, event: events.TaskPaused) -> None:
        self.paused.pop(event.task, None)
        self.paused |= {event.task: event.node} if event.is_paused else {}
        if (task := self._task(event.task.partition(".")[0])) and task.active:
            task.state = "paused" if event.is_paused else "running"

    def _mark_started(self, task: str) -> None:
        """Mark a task as started. The run is running once the last task has started."""
        if self._unstarted == {task}:
            self.state = "running"
        self._unstarted.discard(task)
