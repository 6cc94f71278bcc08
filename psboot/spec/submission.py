"""Names submissions, and tells which submission a run folder belongs to.

The watchdog imports this module too.
"""

import enum
import os
import re
import time

# The first line of this file names the submission that the folder belongs to.
OWNER_FILE = os.path.join("meta", "credentials.pem")
_SUBMISSION = re.compile(r"(?:([0-9a-f]{11})-)?[0-9a-f]{12}")


class Ownership(enum.Enum):
    """Whether a run folder still belongs to a given submission."""

    OURS = enum.auto()
    GONE = enum.auto()  # Removed or moved.
    TAKEN = enum.auto()  # It belongs to another submission.


def new_submission() -> str:
    return f"{time.time_ns() // 10**6:011x}-{os.urandom(6).hex()}"


def made_at(submission: str) -> float:
    """Return the Unix time in a submission's name, or 0 for a name that has none."""
    match = _SUBMISSION.fullmatch(submission)
    return int(match[1], 16) / 1000 if match and match[1] else 0


def short_link_prefix(submission: str) -> str:
    """Return how the names begin under which a task may link to its agent's scratch folder."""
    return f"/tmp/psboot-{submission[-12:]}-"  # noqa: S108 - $TMPDIR may be too long for a socket


def owner_of(run_dir: str) -> str | None:
    """Return the submission that a folder belongs to, where that can be read."""
    try:
        with open(os.path.join(run_dir, OWNER_FILE), "rb") as file:
            name = os.fsdecode(file.readline(64)).strip()
    except OSError:
        return None
    return name if _SUBMISSION.fullmatch(name) else None


def ownership(run_dir: str, submission: str) -> Ownership:
    """Tell who owns a run folder. A damaged file or a passing disk error counts as OURS."""
    if owner := owner_of(run_dir):
        return Ownership.OURS if owner == submission else Ownership.TAKEN
    try:
        os.stat(os.path.join(run_dir, "meta"))
    except (FileNotFoundError, NotADirectoryError):
        return Ownership.GONE
    except OSError:
        pass
    return Ownership.OURS
