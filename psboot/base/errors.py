"""The errors that users see without a traceback."""

from collections.abc import Iterable


class Refused(Exception):
    """The request cannot be carried out. The message names the cause and the fix."""


class Unreachable(Exception):
    """Slurm could not be reached, so it is not known whether the request took effect."""


def suggestion(word: str, known: Iterable[str], prefix: str = "") -> str:
    """Return " Did you mean ...?" with the closest known word, or "" if none is close."""
    import difflib

    matches = difflib.get_close_matches(word, list(known), n=1, cutoff=0.7)
    return f" Did you mean {prefix}{matches[0]}?" if matches else ""
