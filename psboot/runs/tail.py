"""Reading the end of a large file."""

import os
from typing import BinaryIO

_BLOCK = 64 * 1024


def start_of_last_lines(file: BinaryIO, count: int, most_bytes: int | None = None) -> int:
    """Return the offset at which the last `count` lines begin, looking back at most so far."""
    end = file.seek(0, os.SEEK_END)
    if count == 0:
        return end
    floor = max(0, end - most_bytes) if most_bytes else 0
    position = end - 1  # A final newline ends the last line; it does not start another.
    while position > floor:
        start = max(floor, position - _BLOCK)
        file.seek(start)
        block = file.read(position - start)
        found = block.count(b"\n")
        if found >= count:
            return start + len(block.rsplit(b"\n", count)[0]) + 1
        count, position = count - found, start
    return floor


def last_lines(path: str, count: int) -> list[str]:
    """Return a file's last lines, or nothing if it cannot be read."""
    try:
        with open(path, "rb") as file:
            file.seek(start_of_last_lines(file, count, most_bytes=4 * _BLOCK))
            return file.read(4 * _BLOCK).decode(errors="replace").splitlines()
    except OSError:
        return []
