"""Checks that a new job gets past the site's limits, and tries a smaller request if it does not.

Limits that psboot cannot read show only once the job is pending.
"""

import time
from collections.abc import Callable
from typing import TypeVar

from psboot.base.errors import Refused, TooLargeError
from psboot.launcher.checking.invocation import Invocation
from psboot.launcher.submitting.prepare import PreparedRun, prepare
from psboot.protocol.events import GivenUp
from psboot.runs.folder import RunFolder
from psboot.runs.record import RunRecord
from psboot.runs.view import RunView
from psboot.spec.settings import Settings

T = TypeVar("T")
# The scheduler first looks at a new job within half of this time.
_FIRST_LOOK_SECONDS = 6


def with_smaller_retry(
    invocation: Invocation,
    prepared: PreparedRun,
    start: Callable[[PreparedRun], T],
    say: Callable[[str], object],
) -> T:
    """Start a run. If what psboot added to its request is over a limit, start it again with less."""
    try:
        return start(prepared)
    except TooLargeError as error:
        backend_fields = prepared.backend.smaller_request(prepared.settings, error.job)
    code_from = prepared.snapshot.source if prepared.snapshot else None
    smaller = prepare(invocation, backend_fields, code_from)
    say(f"that request was over a limit of the site, so psboot asks again: {smaller.notes[0]}")
    return start(smaller)


def watch_background_supervisor(settings: Settings) -> None:
    """Give another process time to find that its job is over a limit. Raises Refused."""
    run, deadline = RunRecord(RunFolder(settings.run_dir)), time.monotonic() + _FIRST_LOOK_SECONDS
    view = run.view
    while view.live and not view.launch and time.monotonic() < deadline:
        if view.job and view.job.is_examined:
            deadline = min(deadline, time.monotonic() + 1)
        time.sleep(0.05)
        run.read()
    raise_if_given_up(view)


def raise_if_given_up(view: RunView) -> None:
    """Raise Refused if an attached run's job was taken out of the queue, or was too large."""
    if view.failure and view.given_up is GivenUp.TOO_LARGE:
        raise TooLargeError(view.failure.reason, view.job.job_id if view.job else "")
    if view.failure and view.given_up:
        raise Refused(view.failure.reason)
