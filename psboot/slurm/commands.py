"""Runs Slurm's short-lived client commands, such as squeue and scontrol, with a timeout."""

import os
import re
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from psboot.base.errors import OUTAGE_SECONDS, RETRY_SECONDS, SchedulerError

T = TypeVar("T")
TIMEOUT = 20
# This is set once the controller has missed a query, or answered so late that it may have restarted.
controller_was_away = threading.Event()
_SLOW_ANSWER_SECONDS = 3
_USER_PREFERENCE_PREFIXES = (
    "SQUEUE_",
    "SINFO_",
    "SCANCEL_",
    "SCONTROL_",
    "SLURM_CLUSTERS",
    "SLURM_DEBUG",
)


class SlurmError(SchedulerError):
    """A Slurm command failed; the message is Slurm's own."""

    def __init__(self, message: str) -> None:
        super().__init__(message, unanswered=tells_of_outage(message))


_NO_ANSWER = re.compile(
    r"timed out|Unable to contact|no answer|Connection refused|Zero Bytes|Communication connection"
    r"|standby mode|temporarily un|Unexpected missing socket",
    re.IGNORECASE,
)


def tells_of_outage(message: str) -> bool:
    return bool(_NO_ANSWER.search(message))


def call(
    argv: Sequence[str],
    env: Mapping[str, str] | None = None,
    stdin: str = "",
    timeout: float = TIMEOUT,
) -> str:
    """Return the command's output, or raise SlurmError."""
    return run(argv, env, stdin, timeout).stdout


def run(
    argv: Sequence[str], env: Mapping[str, str] | None, stdin: str, timeout: float = TIMEOUT
) -> "subprocess.CompletedProcess[str]":
    try:
        result = subprocess.run(
            argv,
            input=stdin,
            capture_output=True,
            encoding="utf-8",
            errors="surrogateescape",
            env=env,
            timeout=timeout,
            check=False,
            start_new_session=True,  # The terminal's Ctrl-C is for psboot alone to act on.
        )
    except subprocess.TimeoutExpired:
        raise SlurmError(f"no answer from {argv[0]} in {timeout:g} s") from None
    except OSError as error:
        raise SlurmError(f"cannot run {argv[0]}: {error.strerror}") from None
    # squeue can report a time-out and still exit 0.
    if result.returncode or (not result.stdout.strip() and _NO_ANSWER.search(result.stderr)):
        message = " ".join((result.stderr or result.stdout).split())
        raise SlurmError(message or f"{argv[0]} exited with code {result.returncode}")
    return result


def ask(argv: Sequence[str], timeout: float = TIMEOUT, cluster: str = "") -> str:
    """Run a query or control command, without the user's SQUEUE_* and similar variables."""
    env = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(_USER_PREFERENCE_PREFIXES)
    }
    argv = [argv[0], *(("-M", cluster) if cluster else ()), *argv[1:]]
    asked_at, is_unanswered = time.monotonic(), False
    try:
        return call(argv, {**env, "SLURM_TIME_FORMAT": "%s"}, timeout=timeout)
    except SlurmError as error:
        is_unanswered = error.unanswered
        raise
    finally:
        if is_unanswered or time.monotonic() > asked_at + _SLOW_ANSWER_SECONDS:
            controller_was_away.set()


def through_outage(query: Callable[[], T]) -> T:
    """Repeat a query while the controller is away. Raises SlurmError if it stays away."""
    deadline = time.monotonic() + OUTAGE_SECONDS
    while True:
        try:
            return query()
        except SlurmError as error:
            if not error.unanswered or time.monotonic() > deadline:
                raise
        time.sleep(RETRY_SECONDS)


def fields(line: str) -> dict[str, str]:
    """Parse a `scontrol --oneliner show` record.

    The first occurrence of a key wins, because free text later in the line can look like a key.
    """
    nameless = re.sub(r" JobName=.*? (?=UserId=)", " ", line, count=1)
    return dict(reversed(re.findall(r"(?:^| )([A-Za-z/:]+)=(\S*)", nameless)))
