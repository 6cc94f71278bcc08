"""What goes into a decision about a run's life, and what comes out of it."""

import enum
from collections.abc import Mapping, Sequence

from msgspec import Struct

from psboot.base.errors import SchedulerError
from psboot.lifecycle.conclusion import Ending
from psboot.lifecycle.scheduler import FORGOTTEN, JobChange, JobState, Notice
from psboot.protocol.events import Event


class Purpose(enum.Enum):
    """Why a process looks at a run."""

    READ = enum.auto()  # It shows the run, and so never changes a job.
    WAIT = enum.auto()  # It waits for the end, and gives up a job that can never start.
    CANCEL = enum.auto()
    REPORT = enum.auto()  # It is the launcher, and has seen the end itself.
    START_JOB = enum.auto()
    RUN_JOB = enum.auto()
    END_JOB = enum.auto()


class Actor(Struct, frozen=True):
    """The process that asks what to do. A batch script gives its job, and its launch's name."""

    purpose: Purpose
    job: str = ""
    launch: str = ""
    # How the launch has ended, if the actor has supervised it.
    ending: Ending | None = None


class Record(Struct, frozen=True, eq=False):
    """Log an event. It is void if another process has decided something first."""

    event: Event


class Assume(Struct, frozen=True, eq=False):
    """Show an event as if it had happened, and leave logging it to the run's own jobs."""

    event: Event


class Say(Struct, frozen=True):
    """Add a note to the run."""

    text: str
    is_warning: bool = False


class Submit(Struct, frozen=True):
    """Queue a successor that starts once these jobs have ended, and log it."""

    after: tuple[str, ...]


class Cancel(Struct, frozen=True):
    """Cancel a job."""

    job: str


class Requeue(Struct, frozen=True):
    """Send a job back to the queue."""

    job: str


class Change(Struct, frozen=True):
    """Change a job."""

    job: str
    change: JobChange


class PassOnWaiters(Struct, frozen=True):
    """Have the runs that are `--after` this one wait for this job too."""

    job: str


class Fence(Struct, frozen=True):
    """Make sure that no task of the latest launch is left, on a node that is only cut off."""

    launch: str


class Pause(Struct, frozen=True):
    """Wait a moment for the scheduler."""


Action = Record | Assume | Say | Submit | Cancel | Requeue | Change | PassOnWaiters | Fence | Pause


class Awaited(Struct, frozen=True):
    """Where the `--after` runs stand."""

    # The jobs of those that still go on.
    jobs: tuple[str, ...] = ()
    # Why this run must not start, if one of them has ended without success.
    unmet: str = ""


class Facts(Struct, frozen=True):
    """What an actor has found out, beside the event log."""

    # The submission's jobs. One that is left out is forgotten.
    jobs: Mapping[str, JobState]
    now: float
    # The actions that this actor has taken, each with its error if it has failed.
    tried: Mapping[Action, SchedulerError | None]
    # The actor may go on waiting for a scheduler that is away.
    is_patient: bool = False
    # A mark that changes when the run saves or finishes something, or "" if that is unknown.
    progress: str = ""
    awaited: Awaited = Awaited()
    # The last output of a job that has gone.
    output: Sequence[Notice] = ()

    def state_of(self, job: str) -> JobState:
        return self.jobs.get(job, FORGOTTEN)

    def untried(self, *actions: Action) -> list[Action]:
        return [action for action in actions if action not in self.tried]
