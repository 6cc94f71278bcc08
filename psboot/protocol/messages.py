"""What agents, the coordinator and the launcher say to each other, beside plain events."""

from dataclasses import dataclass
from typing import Literal

from psboot.base import codec
from psboot.plan.tasks import Cluster, NodeReport, Task
from psboot.protocol.events import GpuReport, Note, Progress, Staging, TaskReady, TaskStarted


@dataclass
class Hello:
    """Opens every stream."""

    launch: str
    node: str


@dataclass
class Heartbeat:
    """A sign of life. It names the tasks that had output or progress since the last one."""

    time: float
    active: tuple[str, ...] = ()
    # After WatchWorkload: the tasks that computed.
    busy: tuple[str, ...] = ()


@dataclass
class Joined:
    """An agent's first message."""

    report: NodeReport
    time: float


@dataclass
class TaskExited:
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


@dataclass
class NodeFailed:
    """The agent cannot do its part."""

    reason: str


@dataclass
class Interrupt:
    """Stop the run: in good order, or for "kill" at once."""

    cause: Literal["cancel", "signal", "kill"]


@dataclass
class Frozen:
    """The node's tasks stand still."""

    attempt: int


@dataclass
class Cleared:
    """No process of the attempt is left on the node. The next attempt uses `ports`."""

    attempt: int
    ports: tuple[int, ...]


@dataclass
class Start:
    """Start these tasks; the one that is `held` only on Release."""

    attempt: int
    tasks: tuple[Task, ...]
    held: str = ""


@dataclass
class Release:
    """Start the held chief."""


@dataclass
class Stop:
    """Ask one driving task, or all, to stop, and kill them after the grace."""

    task: str = ""


@dataclass
class PassOn:
    """Give the trainers a signal that the launcher got."""

    signal: int


@dataclass
class WatchWorkload:
    """From now on, say in each heartbeat which tasks compute."""


@dataclass
class Freeze:
    """Make all tasks stand still for a Dump, and answer with Frozen."""

    attempt: int


@dataclass
class Dump:
    """Save the stacks of one hung task, or of all, and end them."""

    task: str = ""


@dataclass
class Clear:
    """Kill whatever is left, and answer with Cleared."""

    attempt: int


@dataclass
class Finish:
    """Clean up and exit."""


@dataclass
class AgentGone:
    """From the launcher: an agent's process has ended."""

    rank: int
    fate: str


@dataclass
class Credit:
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

MESSAGES: dict[str, type[Message]] = codec.by_name(Message)
ORDERS: dict[str, type[Order]] = codec.by_name(Order)
INSTRUCTIONS: dict[str, type[Instruction]] = codec.by_name(Instruction)
