"""The messages from agents, the orders to agents, and the supervisor's instructions."""

from typing import Literal

from msgspec import field

from psboot.base.codec import Tagged
from psboot.plan.tasks import Checkpoints, Cluster, NodeReport, Skips, Task
from psboot.protocol.calls import Calls, Close, Results, WorkerLeft, WorkerReady
from psboot.protocol.events import (
    CallCounts,
    GpuReport,
    Metrics,
    Note,
    Output,
    Staging,
    TaskEnded,
    TaskPaused,
    TaskReady,
    TaskStarted,
    TaskVitals,
    Vitals,
)
from psboot.protocol.packed_cluster import PackedCluster


class Hello(Tagged):
    """The first message on every stream from an agent."""

    launch: str
    node: str


class Heartbeat(Tagged):
    """An agent's heartbeat. `active` names the tasks with output or progress since the last one."""

    time: float
    active: tuple[str, ...] = ()
    # After WatchWorkload: the tasks that computed.
    busy: tuple[str, ...] = ()
    # The tasks that wait in `breakpoint()`, with the seconds for which nobody has been attached.
    paused: dict[str, float] = field(default_factory=dict)
    # The tasks that make no step, but do work such as a validation or a save.
    working: tuple[str, ...] = ()


class Sample(Tagged):
    """A task's latest progress. A total of 0 is unknown."""

    task: str
    attempt: int
    step: int | None = None
    total: int = 0
    metrics: Metrics = field(default_factory=dict)
    # When the step was reported, on the node's clock.
    time: float = 0
    # The steps from the report before to this one.
    stride: int = 0
    first_step: int | None = None
    first_loss: float | None = None
    # How many losses it has reported, and how many of the latest were not finite, since what time.
    losses: int = 0
    bad_losses: int = 0
    bad_since: float = 0
    # The counter is a bar that may as well count something else.
    is_guess: bool = False
    # It comes from --progress or from `client.progress`.
    is_told: bool = False


class DiskSpace(Tagged):
    """The disk of a task's checkpoints has begun or ceased to be short of space."""

    task: str
    attempt: int
    is_short: bool
    folder: str
    free: int
    # The size of a checkpoint, or 0 if there is none.
    save_size: int


class StillWaiting(Tagged):
    """A task has said that it still waits for the server of the task `awaited`, such as ps-0."""

    task: str
    attempt: int
    awaited: str


class Joined(Tagged):
    """An agent has set up its node, and reports the node's GPUs and ports."""

    report: NodeReport
    time: float
    scratch: str = ""
    # What `--checkpoint` matches; only the first node looks.
    checkpoints: Checkpoints = Checkpoints()


class TaskExited(Tagged):
    """A task has exited. `asked` means that it had been asked to stop by then."""

    task: str
    attempt: int
    exit_code: int | None
    time: float
    asked: bool = False
    last_lines: tuple[str, ...] = ()
    # After a Dump: where its main threads stood, and whether it was stopped by a signal.
    main_frames: tuple[str, ...] = ()
    was_frozen: bool = False
    # When the task last began a traceback. If it was asked to stop, only earlier ones count.
    raised_at: float | None = None
    # Some of a trial's processes outlast SIGKILL.
    left_processes: bool = False
    # The fault of each of the task's GPUs that must not be used again.
    gpu_faults: dict[str, str] = field(default_factory=dict)
    vitals: TaskVitals | None = None
    # The job's memory limit on the node, and the out-of-memory kills while the task ran.
    memory_limit: int | None = None
    memory_kills: int = 0
    # Whether the task ever listened on its port, or None if the agent did not watch for that.
    has_served: bool | None = None
    # Which disk had no room when it failed, in words.
    full_disk: str = ""
    # Its main thread died of an error, and it had to be killed.
    has_lingered: bool = False

    def event(self) -> TaskEnded:
        if self.asked:
            return TaskEnded(self.task, "stopped", self.exit_code, vitals=self.vitals)
        return TaskEnded(
            self.task,
            "failed" if self.exit_code else "succeeded",
            self.exit_code,
            None,
            self.vitals,
        )


class NodeFailed(Tagged):
    """The agent could not set up its node or stage the data."""

    reason: str
    last_lines: tuple[str, ...] = ()
    log: str | None = None


class Interrupt(Tagged):
    """Stop the run: at once if the cause is "kill", and otherwise with the grace."""

    cause: Literal["cancel", "signal", "kill"]
    # In place of a shorter --grace.
    grace: float | None = None
    # The job has reached its time limit, and may be requeued.
    is_deadline: bool = False


class Restart(Tagged):
    """`psboot restart`: stop the tasks in good order, and start them again."""


class Checked(Tagged):
    """The answer to Check."""

    attempt: int
    gpu_faults: dict[str, str] = field(default_factory=dict)
    checkpoints: Checkpoints = Checkpoints()


class Located(Tagged):
    """The answer to Locate."""

    task: str
    attempt: int
    checkpoints: Checkpoints


class Frozen(Tagged):
    """The answer to Freeze."""

    tasks: tuple[str, ...]
    attempt: int


class Cleared(Tagged):
    """No process of the attempt is left on the node. The next attempt uses `ports`."""

    attempt: int
    ports: tuple[int, ...]


class Check(Tagged):
    """Get ready for another attempt, and answer with Checked."""

    attempt: int
    # Forget what was preloaded: the code may have changed.
    reloads: bool = False


class Locate(Tagged):
    """List the checkpoints that a task could resume from, and answer with Located."""

    task: Task
    attempt: int
    skips: Skips = Skips()


class Start(Tagged):
    """Start these tasks."""

    attempt: int
    tasks: tuple[Task, ...]
    # The GPUs of each of the gang's workers on this node, by local rank.
    node_workers: tuple[tuple[str, ...], ...] = ()
    checkpoint: str = ""
    # A trial's cluster spec, which replaces that of the run.
    cluster: Cluster | None = None


class Admit(Tagged):
    """Let these networks, which hold the job's nodes and no other host, reach the closed ports."""

    networks: tuple[str, ...]


class Stop(Tagged):
    """Ask tasks to stop, and kill them after the grace. A second Stop can lengthen the grace."""

    tasks: tuple[str, ...]
    grace: float | None = None
    is_deadline: bool = False


class PassOn(Tagged):
    """Give the trainers a signal that the launcher got."""

    signal: int


class WatchWorkload(Tagged):
    """Start reporting in each heartbeat which tasks compute."""


class Freeze(Tagged):
    """Pause tasks with SIGSTOP before a Dump, and answer with Frozen."""

    tasks: tuple[str, ...]
    attempt: int


class Dump(Tagged):
    """Save the stacks of hung tasks, and end them."""

    tasks: tuple[str, ...]


class Kill(Tagged):
    """Kill tasks at once."""

    tasks: tuple[str, ...]


class Clear(Tagged):
    """Kill whatever is left, and answer with Cleared."""

    attempt: int


class Finish(Tagged):
    """Clean up and exit."""


class AgentGone(Tagged):
    """From the supervisor: an agent's process has ended, or Slurm has taken its node away."""

    node: str
    how: str
    is_down: bool = False


class Credit(Tagged):
    """From the supervisor: it has room for the live stream up to this byte."""

    limit: int


Message = (
    Hello
    | Heartbeat
    | Joined
    | Staging
    | TaskStarted
    | TaskReady
    | TaskPaused
    | Sample
    | DiskSpace
    | StillWaiting
    | TaskExited
    | GpuReport
    | Note
    | NodeFailed
    | Interrupt
    | Restart
    | Checked
    | Located
    | Vitals
    | Output
    | Frozen
    | Cleared
    | WorkerReady
    | Results
    | WorkerLeft
    | Calls
    | CallCounts
    | Close
)
Order = (
    PackedCluster
    | Admit
    | Check
    | Locate
    | Start
    | Stop
    | Freeze
    | Dump
    | Kill
    | Clear
    | PassOn
    | WatchWorkload
    | Calls
    | Finish
)
Instruction = Interrupt | AgentGone | PassOn | Credit


def tasks_in(message: Message) -> tuple[str, ...]:
    """Return the names of the tasks that a message is about."""
    if isinstance(message, Heartbeat):
        return (*message.active, *message.busy, *message.paused, *message.working)
    if isinstance(message, GpuReport):
        return tuple(name for use in message.uses for name in (use.task or "").split(",") if name)
    if isinstance(message, Frozen):
        return message.tasks
    return (message.task,) if hasattr(message, "task") else ()
