"""The events of a run. Their class and field names are the format of meta/events.jsonl."""

import enum
import math
import os
import time
from typing import Literal, NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from psboot.base import codec, procfs
from psboot.base.codec import Tagged
from psboot.plan.tasks import Checkpoint, Task


class Failure(Struct):
    """A root cause. `role` and `task` are None where a node or the set-up is to blame."""

    kind: Literal["task", "hang", "node", "setup", "training"]
    """What sort of thing is to blame."""
    reason: str
    """One line, for people."""
    node: str | None = None
    """Where it happened."""
    role: str | None = None
    """The role of the task to blame."""
    task: int | None = None
    """That task's index within its role."""
    exit_code: int | None = None
    """Negative for a signal."""
    last_lines: tuple[str, ...] = ()
    """The end of its output."""
    log: str | None = None
    """The path of its log."""
    hint: str | None = None
    """What to try."""
    followers: int = 0
    """How many other tasks failed as a result."""


class Process(Struct):
    """A process. Its start time distinguishes it from a later one with the same pid."""

    host: str
    pid: int
    started: int

    @classmethod
    def current(cls) -> "Process":
        return cls.of(os.getpid())

    @classmethod
    def of(cls, pid: int) -> "Process":
        found = procfs.stat(pid)
        return cls(os.uname().nodename, pid, found.started if found else 0)

    def runs_here(self) -> bool:
        return self.state_here() is not None

    def state_here(self) -> str | None:
        """Return the process's state letter, or None if it is gone or on another host."""
        found = procfs.find(self.id) if self.host == os.uname().nodename else None
        return found.state if found else None

    @property
    def id(self) -> procfs.ProcessId:
        return procfs.ProcessId(self.pid, self.started)


class Submitted(Tagged):
    """A launcher accepted a command."""

    submission: str
    launcher: Process
    argv: tuple[str, ...] = ()
    work_dir: str = ""
    commit: str | None = None
    uncommitted_changes: bool | None = None
    packages: dict[str, str] = field(default_factory=dict)
    run_dir: str = ""
    # The Slurm cluster that the launcher's host belongs to.
    site: str = ""
    uid: int | None = None
    # The flags in effect, one word each: those from the command line and from default flag files.
    flags: tuple[str, ...] = ()
    default_flags: tuple[str, ...] = ()
    # A digest of the uncommitted changes and of the command's scripts that git does not track.
    edits: str = ""
    # The checkpoint that `resume --from` has named.
    goes_back_to: str = ""

    @property
    def code_version(self) -> str:
        """Return a short name that differs when the code does, or "" if nothing is known."""
        edits = self.edits or ("edits" if self.uncommitted_changes else "")
        return "+".join(filter(None, ((self.commit or "")[:7], edits)))


class Queued(Tagged):
    """Slurm gave the run a job, which may be waiting for `reason`."""

    job_id: str
    cluster: str = ""
    reason: str = ""
    # When Slurm expects the job to start, as a Unix time.
    expected_start: int | None = None
    # The node whose prolog failed, if that is why Slurm holds the job.
    failed_on: str = ""
    # What `reason` means, in plain words.
    explanation: str = ""
    # The scheduler has checked the job against its limits.
    is_examined: bool = False


class Launched(Tagged):
    """A coordinator started. Each requeue or further job is another launch."""

    nodes: tuple[str, ...]
    job_id: str
    step: str
    restarts: int
    coordinator: Process


class NodeJoined(Tagged):
    """An agent connected to the coordinator."""

    node: str
    gpus: int
    # The agent's private folder on its node.
    scratch: str = ""
    cpus: int = 0
    memory: int | None = None


class NodeLeft(Tagged):
    """A lost or unhealthy node was removed from the run.

    The run continues with the node `spare` in its place, or on the `remaining` nodes.
    """

    failure: Failure
    spare: str = ""
    remaining: int = 0
    was_spare: bool = False


class BadNode(Tagged):
    """A hardware error has followed this node, although its driver reports nothing."""

    node: str
    error: str


class Staging(Tagged):
    """A node has copied `done` of `total` bytes."""

    node: str
    done: int
    total: int
    finished: bool = False


class AttemptStarted(Tagged):
    """An attempt's tasks were ordered to start, except for the one named by `held`."""

    attempt: int
    tasks: tuple[Task, ...]
    held: str = ""
    skipped_trials: int = 0


class CheckpointChosen(Tagged):
    """An attempt resumes from the checkpoint at `path`, or starts afresh if that is "".

    In a sweep, `trial` names the trial.
    """

    trial: str
    path: str
    # The newest modification time of any checkpoint. A newer one was written by this attempt.
    latest_time: int = 0
    # Checkpoints that may be incomplete, because each was the last one of a killed attempt.
    doubtful: tuple[Checkpoint, ...] = ()
    # Checkpoints that are passed over until they are written again.
    skipped: tuple[Checkpoint, ...] = ()


class LossWentBad(Tagged):
    """Checkpoints that are newer than `since` hold a NaN loss. 0 means that it has recovered."""

    trial: str
    since: int


class SidecarsStarted(Tagged):
    """Tasks that keep running across attempts or trials were ordered to start."""

    tasks: tuple[Task, ...]


class TrialAssigned(Tagged):
    """A trial got a slot."""

    key: str
    task: Task
    attempt: int


class TaskStarted(Tagged):
    """A task's process was started."""

    task: str
    attempt: int
    pid: int


class TaskReady(Tagged):
    """A task is ready, as `--ready` defines it."""

    task: str
    attempt: int


class TaskPaused(Tagged):
    """A task stopped at a `breakpoint()`, or continued from it."""

    task: str
    node: str
    is_paused: bool


# A value that is not finite is a string, since JSON has no such numbers.
Metrics = dict[str, float | str]


def as_stored(value: float) -> float | str:
    return value if math.isfinite(value) else str(value)


AlertKind = Literal["nan", "stalled", "slow", "idle_gpu", "disk", "not_resumed", "unfinished"]


class Alert(Tagged):
    """Something is wrong with the training. The message has the evidence, and what to do."""

    kind: AlertKind
    message: str


class Baseline(Struct, omit_defaults=True):
    """What earlier attempts have shown of a training, to judge later ones by."""

    # The first report of a start from nothing.
    first_step: int | None = None
    first_loss: float | None = None
    # How far it has got. The loss is a running mean, and its noise the mean change in a report.
    step: int = 0
    total: int = 0
    loss: float | None = None
    loss_noise: float = 0
    # The counter has begun again within an attempt, as at each epoch.
    has_epochs: bool = False
    # The longest times without a sign of work: before the first step, and after it.
    startup: float = 0
    longest_gap: float = 0
    # The usual seconds for a step, with that many tasks.
    pace: float = 0
    tasks: int = 0
    # The step of the last hang, and how often the training has hung there.
    hung_at: int | None = None
    hangs: int = 0
    # The alerts whose condition still holds.
    alerts: frozenset[AlertKind] = frozenset()
    is_from_earlier_submission: bool = False

    def for_new_submission(self) -> "Baseline":
        """Return what holds whatever has been changed: where the training began, and has got to."""
        return replace(
            self,
            startup=0,
            longest_gap=0,
            pace=0,
            hangs=0,
            alerts=frozenset(),
            is_from_earlier_submission=True,
        )


class Progress(Tagged):
    """How far the training has got, by one of its tasks. A total of 0 is unknown."""

    task: str
    attempt: int
    step: int | None
    total: int
    metrics: Metrics = field(default_factory=dict)
    # When that step was made.
    time: float = 0
    steps_per_second: float | None = None
    # The trial's name, in a sweep.
    trial: str = ""
    is_guess: bool = False
    # The attempt has ended.
    is_last: bool = False
    baseline: Baseline | None = None


class CallCounts(Tagged):
    """How many calls an Executor has been given, and how many of them have ended in each way."""

    submitted: int = 0
    succeeded: int = 0
    failed: int = 0
    cancelled: int = 0


class TaskVitals(Struct, omit_defaults=True):
    """A task's speed and resource use so far. Once it has ended, the rate covers all its steps."""

    task: str
    attempt: int
    step: int | None = None
    steps_per_second: float | None = None
    # The steps that this task took since its first report. `step` may be a global step, which
    # counts the other workers' steps too.
    steps_taken: int = 0
    peak_memory: int | None = None
    cpu_seconds: float | None = None
    # The time from the task's start to its first output or progress report.
    quiet_seconds: float | None = None


class Vitals(Tagged):
    """The latest figures of some tasks. Sent live and kept in meta/vitals.json, never logged."""

    tasks: tuple[TaskVitals, ...]
    progress: tuple[Progress, ...] = ()


class TaskEnded(Tagged):
    """A task's process ended. `failure` is set only for a trial."""

    task: str
    state: Literal["succeeded", "failed", "stopped"]
    exit_code: int | None
    failure: Failure | None = None
    vitals: TaskVitals | None = None


IDLE_BELOW_PERCENT = 5


class GpuUse(Struct):
    """One GPU's latest sample, and its totals since the agent started."""

    node: str
    gpu: str
    task: str | None = None
    utilization: int | None = None
    memory_used: int | None = None
    memory_total: int | None = None
    samples: int = 0
    mean_utilization: float | None = None
    peak_memory: int | None = None
    lost: bool = False


class GpuReport(Tagged):
    """The use of some GPUs. Sent live after each sample, and logged once at the end."""

    uses: tuple[GpuUse, ...]


class Note(Tagged):
    """Something the user should know. A warning is repeated in the summary."""

    text: str
    is_warning: bool = False
    # It is about the update of the frozen code, which has failed if it is a warning.
    is_about_code: bool = False


class Restarting(Tagged):
    """An attempt failed, and another follows after `wait` seconds."""

    failure: Failure
    wait: float = 0


class RestartingAlone(Tagged):
    """A task failed, and is started again while the others go on."""

    task: Task
    failure: Failure


class Holding(Tagged):
    """The run has failed, and keeps its nodes for `seconds` in case of a `psboot restart`."""

    failure: Failure
    seconds: float


class RestartAsked(Tagged):
    """`psboot restart` has reached the coordinator."""


class Interrupted(Tagged):
    """Something outside the run began to stop it. `state` is the state that it will end in."""

    state: Literal["cancelled", "preempted", "timed_out", "failed"]
    by: Literal["user", "slurm", "psboot"]
    # The failed node, if a node failure caused the stop.
    node: str = ""


class Outcome(Tagged):
    """The coordinator's final result. Only Slurm knows why a run was "interrupted"."""

    state: Literal["succeeded", "failed", "interrupted"]
    failure: Failure | None = None


class Cause(enum.Enum):
    """What has ended a job, where another job can go on with the run."""

    TIME_LIMIT = "time_limit"
    PREEMPTION = "preemption"
    LOSS = "loss"  # A node, or the whole job, was lost.


class GivenUp(enum.Enum):
    """Why a job was taken out of the queue."""

    NEVER_STARTS = "never_starts"
    TOO_LARGE = "too_large"  # A smaller request may start.


class Requeued(Tagged):
    """The run is back in the queue. If `counted`, this counts towards its requeue or job limit."""

    reason: str
    counted: bool
    failure: Failure | None = None
    # The job in which the run continues, or "" if it is the same job.
    job_id: str = ""
    cause: Cause | None = None


class JobStarted(Tagged):
    """A batch job has claimed the run, for the launch of this name.

    `progress` is a marker that changes whenever the run saves or finishes something.
    """

    progress: str
    claim: str = ""


class SuccessorQueued(Tagged):
    """The next job of a chain is in the queue, and waits for the current one to end."""

    job_id: str
    # The scheduler can no longer lose the job, so if it has gone, somebody has cancelled it.
    is_settled: bool = False


class Ended(Tagged):
    """The last event of a submission."""

    state: str
    failure: Failure | None = None
    # True if no supervisor recorded the end, and a later command inferred it from Slurm's answer.
    is_inferred: bool = False
    given_up: GivenUp | None = None


class Output(Tagged):
    """Output of the chief task, sent live and never logged. Empty text is a heartbeat."""

    text: str


class Unlogged(Tagged):
    """Log lines that the coordinator could not write, sent live so that the launcher can try."""

    lines: str


Event = (
    Submitted
    | Queued
    | Launched
    | NodeJoined
    | NodeLeft
    | BadNode
    | CheckpointChosen
    | SidecarsStarted
    | Vitals
    | RestartingAlone
    | Holding
    | RestartAsked
    | Staging
    | AttemptStarted
    | TrialAssigned
    | TaskStarted
    | TaskReady
    | TaskPaused
    | Progress
    | Alert
    | LossWentBad
    | CallCounts
    | TaskEnded
    | GpuReport
    | Note
    | Restarting
    | Interrupted
    | Outcome
    | Requeued
    | JobStarted
    | SuccessorQueued
    | Ended
    | Output
    | Unlogged
)


class Record(NamedTuple):
    """An event with its time and its source.

    A coordinator's records set `launch`, and all others set `submission`. A decision about the
    run's life has the `turn` that it was made in, and of two in one turn only the first counts.
    """

    time: float
    launch: str
    event: Event
    submission: str = ""
    turn: int | None = None

    @classmethod
    def now(cls, event: Event, launch: str = "", submission: str = "") -> "Record":
        return cls(round(time.time(), 4), launch, event, submission)

    def line(self) -> bytes:
        source: dict[str, object] = {"submission": self.submission} if self.submission else {}
        source |= {} if self.turn is None else {"turn": self.turn}
        return codec.encode(self.event, time=self.time, launch=self.launch, **source) + b"\n"

    @classmethod
    def parse(cls, line: bytes) -> "Record | None":
        """Parse a log line. Return None if it is incomplete, or its event type is unknown."""
        try:
            data = codec.parse(line)
            event = codec.convert(data, Event)
            source, turn = (
                str(data.get("submission", "")),
                int(data["turn"]) if "turn" in data else None,
            )
            return cls(float(data["time"]), str(data["launch"]), event, source, turn)
        except (ValueError, KeyError, TypeError):
            return None
