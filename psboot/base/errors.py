"""The errors that users see without a traceback."""

from collections.abc import Iterable


class Refused(Exception):
    """What was asked cannot be done. The message names the cause and the fix."""


class Unreachable(Exception):
    """Slurm could not be reached, so it is not known whether what was asked has happened."""


def suggestion(word: str, known: Iterable[str], prefix: str = "") -> str:
    """Return " Did you mean ...?" for the nearest known word, or nothing."""
    import difflib

    matches = difflib.get_close_matches(word, list(known), n=1, cutoff=0.7)
    return f" Did you mean {prefix}{matches[0]}?" if matches else ""
