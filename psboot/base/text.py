"""Formats counts, lists, durations, sizes and exit codes for messages."""

import pwd
import re
import signal
from collections.abc import Iterable

_CONTROL = r"\x1b\[[0-9;?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\x7f-\x9f]"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def listed(names: Iterable[str], most: int = 8) -> str:
    """Join names, cutting a long list short."""
    items = list(names)
    rest = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(items[:most]) + rest


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours} h {minutes:02} min" if hours else f"{minutes} min {rest:02} s"


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def exit_words(code: int) -> str:
    """Describe an exit code; a negative one is a signal."""
    return f"was killed by {signal_name(-code)}" if code < 0 else f"exited with code {code}"


def printable(text: str) -> str:
    """Drop colour codes and control characters, so that log text cannot control a terminal."""
    return re.sub(_CONTROL, "", text)


def decoded(content: bytes) -> str:
    """Return a file's text. It is UTF-8, unless a byte order mark says otherwise."""
    import webencodings  # Agents read no such file.

    return str(webencodings.decode(content, "utf-8")[0])
