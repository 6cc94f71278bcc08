"""Reads the end of a large log, and shows its progress bars in their last state."""

import os
import re
from typing import BinaryIO

_BLOCK = 64 * 1024
_CURSOR_MOVES = re.compile(rb"\x1b\[[0-9]*[A-GK]")
# A bar below another ends each state with "cursor up", and begins the next with a newline.
_REDRAW_BELOW = b"\x1b[A\n"


def as_last_drawn(text: bytes) -> bytes:
    """Return what a terminal would show of lines that are redrawn.

    A carriage return at the very end stays, since more text may redraw that line.
    """
    if b"\r" not in text and b"\x1b" not in text:
        return text
    lines = _CURSOR_MOVES.sub(b"", text.replace(_REDRAW_BELOW, b"\r")).split(b"\n")
    drawn = b"\n".join(line.rstrip(b"\r").rpartition(b"\r")[2] for line in lines)
    return drawn + b"\r" if lines[-1].endswith(b"\r") else drawn


def start_of_last_lines(
    file: BinaryIO, count: int, most_bytes: int | None = None, end: int | None = None
) -> int:
    """Return the offset of the last `count` lines before `end`, at most `most_bytes` back."""
    end = file.seek(0, os.SEEK_END) if end is None else end
    if count == 0:
        return end
    floor = max(0, end - most_bytes) if most_bytes else 0
    position = end - 1  # A final newline ends the last line; it does not start another.
    while position > floor:
        start = max(floor, position - _BLOCK)
        file.seek(start)
        block = file.read(position - start).replace(_REDRAW_BELOW, b"\r" * len(_REDRAW_BELOW))
        newlines = block.count(b"\n")
        if newlines >= count:
            return start + len(block.rsplit(b"\n", count)[0]) + 1
        count, position = count - newlines, start
    return floor


class LatestLines:
    """Follows a log like `tail -f`, but skips ahead when it falls more than a block behind."""

    def __init__(self, path: str, count: int) -> None:
        self._path, self._count = path, count
        self._offset: int | None = None

    def news(self) -> str:
        """Return the text that was added since the last call."""
        try:
            with open(self._path, "rb") as file:
                is_behind = (
                    self._offset is None or file.seek(0, os.SEEK_END) > self._offset + _BLOCK
                )
                file.seek(
                    start_of_last_lines(file, self._count, _BLOCK)
                    if is_behind
                    else self._offset or 0
                )
                text = file.read(_BLOCK)
                self._offset = file.tell()
        except OSError:
            return ""
        return text.decode(errors="replace")


def last_lines(path: str, count: int) -> list[str]:
    """Return a file's last lines, or nothing if it cannot be read."""
    try:
        with open(path, "rb") as file:
            file.seek(start_of_last_lines(file, count, most_bytes=4 * _BLOCK))
            return file.read(4 * _BLOCK).decode(errors="replace").splitlines()
    except OSError:
        return []
