"""What psboot needs from a scheduler, in types that belong to no scheduler."""

import enum
from collections.abc import Sequence
from typing import Literal, Protocol

from msgspec import Struct

from psboot.protocol.events import Failure, GivenUp, Queued

StopState = Literal["cancelled", "preempted", "timed_out", "failed"]

# What is kept back from a preempted job's grace time, to clean up.
CLEANUP_SECONDS = 5


class JobPhase(enum.Enum):
    """Where a job stands."""

    QUEUED = enum.auto()
    RUNNING = enum.auto()
    SUSPENDED = enum.auto()
    ENDING = enum.auto()  # The scheduler is killing its processes.
    OVER = enum.auto()
    FORGOTTEN = enum.auto()
    NO_ANSWER = enum.auto()


class JobEnd(enum.Enum):
    """Why the scheduler has ended a job, or is about to."""

    CANCELLED = enum.auto()
    PREEMPTED = enum.auto()
    TIME_LIMIT = enum.auto()
    NODE_FAILURE = enum.auto()
    BOOT_FAILURE = enum.auto()
    OUT_OF_MEMORY = enum.auto()
    FAILED_LAUNCH = enum.auto()


class Obstacle(Struct, frozen=True):
    """Why a queued job should not go on waiting."""

    reason: str
    kind: GivenUp
    # If False, the job may only be waiting for others, and just its launcher may give it up.
    is_certain: bool = True


class JobState(Struct, frozen=True):
    """What the scheduler says about a job."""

    phase: JobPhase
    cause: JobEnd | None = None
    # The scheduler's own words for the state, to show to people.
    words: str = ""
    # While the job is queued: what it waits for.
    waiting: Queued | None = None
    obstacle: Obstacle | None = None
    # The job that asks has been sent back to the queue, or started again, since it began.
    is_restarted: bool = False
    may_requeue: bool = True
    # The seconds until the job should stop, ahead of its time limit. None if it has no limit.
    seconds_left: float | None = None
    # The seconds that a preempted job has left to save.
    grace_left: float = 0
    # A mark that changes whenever the job is suspended or resumed.
    suspended_at: str = ""
    # The nodes of the job that asks.
    nodes: Sequence[str] = ()
    # The node of the batch script, and whether the job has lost that node.
    batch_host: str = ""
    has_lost_batch_host: bool = False
    # The node on which the site's prolog has failed.
    failed_prolog: str = ""

    @property
    def is_known(self) -> bool:
        return self.phase not in (JobPhase.FORGOTTEN, JobPhase.NO_ANSWER)

    @property
    def is_gone(self) -> bool:
        return self.phase in (JobPhase.OVER, JobPhase.FORGOTTEN)


FORGOTTEN, NO_ANSWER = JobState(JobPhase.FORGOTTEN), JobState(JobPhase.NO_ANSWER)


class Notice(Struct, frozen=True):
    """What a line means that the scheduler has printed while it ran the agents."""

    # The line itself if it may tell of a problem, and otherwise empty.
    problem: str = ""
    # Something to tell the user.
    note: str = ""
    job_id: str = ""
    down_nodes: Sequence[str] = ()
    # Each node whose agent has ended, and how it ended.
    exits: Sequence[tuple[str, str]] = ()
    # The scheduler is stopping the job, and the run will end in this state.
    stop: StopState | None = None
    # The job has been taken back, which is also said of refused and of some finished ones.
    is_revoked: bool = False
    is_outage: bool = False
    failed_prolog: str = ""
    # The bytes that a node's tasks have used, and their limit.
    over_memory: tuple[int, int] | None = None
    refusal: Failure | None = None
    # What to do about a refusal.
    advice: str | None = None
    # A limit is named that a smaller request might pass.
    is_too_large: bool = False


class JobChange(Struct, frozen=True):
    """A change to a job that the scheduler already has."""

    # Further jobs to wait for.
    after: tuple[str, ...] = ()
    # Nodes to keep off. If it cannot keep off all, the last one matters most.
    avoid: tuple[str, ...] = ()
    forbids_requeue: bool = False
    # It is not to start until what is left of its last start has gone.
    is_delayed: bool = False


class Scheduler(Protocol):
    """The jobs of one submission. A later job with a reused id counts as forgotten.

    Every method may raise SchedulerError.
    """

    def describe(self, job: str, /) -> JobState: ...

    def find(self) -> list[str]:
        """Return the submission's jobs that are queued or running, also unrecorded ones."""

    def submit(self, after: Sequence[str], /) -> str:
        """Queue the run again, to start when these jobs have ended. Returns the new job."""

    def cancel(self, job: str, /) -> None: ...

    def requeue(self, job: str, /) -> None: ...

    def change(self, job: str, change: JobChange, /) -> None: ...
