"""What agents, the coordinator and the launcher say to each other, beside plain events."""

from typing import Literal

from psboot.base.codec import Tagged
from psboot.plan.tasks import Cluster, NodeReport, Task
from psboot.protocol.events import GpuReport, Note, Progress, Staging, TaskReady, TaskStarted


class Hello(Tagged):
    """Opens every stream."""

    launch: str
    node: str


class Heartbeat(Tagged):
    """A sign of life. It names the tasks that had output or progress since the last one."""

    time: float
    active: tuple[str, ...] = ()
    # After WatchWorkload: the tasks that computed.
    busy: tuple[str, ...] = ()


class Joined(Tagged):
    """An agent's first message."""

    report: NodeReport
    time: float


class TaskExited(Tagged):
    """A task is gone. `asked` means that it had been told to stop by then."""

    task: str
    attempt: int
    exit_code: int | None
    time: float
    asked: bool = False
    last_lines: tuple[str, ...] = ()
    # After a Dump: where its main threads stood, and whether it was stopped by a signal.
    stood_at: tuple[str, ...] = ()
    was_frozen: bool = False
    # When it last began a traceback; if it was asked, before that.
    raised_at: float | None = None
    lost_gpus: tuple[str, ...] = ()
    # Some of a trial's processes outlast SIGKILL.
    left_processes: bool = False


class NodeFailed(Tagged):
    """The agent cannot do its part."""

    reason: str


class Interrupt(Tagged):
    """Stop the run: in good order, or for "kill" at once."""

    cause: Literal["cancel", "signal", "kill"]
    # In place of --grace.
    grace: float | None = None


class Frozen(Tagged):
    """The node's tasks stand still."""

    attempt: int


class Cleared(Tagged):
    """No process of the attempt is left on the node. The next attempt uses `ports`."""

    attempt: int
    ports: tuple[int, ...]


class Start(Tagged):
    """Start these tasks; the one that is `held` only on Release."""

    attempt: int
    tasks: tuple[Task, ...]
    held: str = ""


class Release(Tagged):
    """Start the held chief."""


class Stop(Tagged):
    """Ask one driving task, or all, to stop, and kill them after the grace."""

    task: str = ""
    grace: float | None = None


class PassOn(Tagged):
    """Give the trainers a signal that the launcher got."""

    signal: int


class WatchWorkload(Tagged):
    """From now on, say in each heartbeat which tasks compute."""


class Freeze(Tagged):
    """Make all tasks stand still for a Dump, and answer with Frozen."""

    attempt: int


class Dump(Tagged):
    """Save the stacks of one hung task, or of all, and end them."""

    task: str = ""


class Clear(Tagged):
    """Kill whatever is left, and answer with Cleared."""

    attempt: int


class Finish(Tagged):
    """Clean up and exit."""


class AgentGone(Tagged):
    """From the launcher: an agent's process has ended."""

    rank: int
    fate: str


class Credit(Tagged):
    """From the launcher: it has room for the live stream up to this byte."""

    limit: int


Message = (
    Hello
    | Heartbeat
    | Joined
    | Staging
    | TaskStarted
    | TaskReady
    | Progress
    | TaskExited
    | GpuReport
    | Note
    | NodeFailed
    | Interrupt
    | Frozen
    | Cleared
)
Order = Cluster | Start | Release | Stop | Freeze | Dump | Clear | PassOn | WatchWorkload | Finish
Instruction = Interrupt | AgentGone | PassOn | Credit
