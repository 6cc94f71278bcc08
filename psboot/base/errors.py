"""The errors that users see without a traceback."""

from collections.abc import Iterable

# How long a job keeps its nodes while the scheduler is away, and the pause between tries.
OUTAGE_SECONDS, RETRY_SECONDS = 1800, 2


class Refused(Exception):
    """The request cannot be carried out. The message names the cause and the fix."""


class Unreachable(Exception):
    """Slurm could not be reached, so it is not known whether the request took effect."""


class SchedulerError(Exception):
    """A scheduler has refused a request or, if `unanswered`, may or may not have got it."""

    def __init__(self, message: str, *, unanswered: bool = False) -> None:
        super().__init__(message)
        self.unanswered = unanswered


class TooLargeError(Refused):
    """A request is over a limit, which it might pass without what psboot has added to it."""

    def __init__(self, message: str, job: str = "") -> None:
        super().__init__(message)
        self.job = job


def suggestion(word: str, known: Iterable[str], prefix: str = "") -> str:
    """Return " Did you mean ...?" with the closest known word, or "" if none is close."""
    import difflib

    matches = difflib.get_close_matches(word, list(known), n=1, cutoff=0.7)
    return f" Did you mean {prefix}{matches[0]}?" if matches else ""
