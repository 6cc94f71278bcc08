"""Appending to and reading meta/events.jsonl."""

import contextlib
import ctypes
import os
from collections.abc import Iterator

from psboot.runs.events import Event, Record
from psboot.runs.folder import RunFolder

_RESERVED_BYTES = 512 * 1024
_FALLOC_FL_KEEP_SIZE = 1


class EventLog:
    """The log of one run. Each `read` goes on where the last one stopped."""

    def __init__(self, folder: RunFolder) -> None:
        self._path = folder.events
        self._offset = 0

    def add(self, event: Event) -> Record:
        record = Record.now(event)
        self.append(record.line())
        return record

    def append(self, lines: bytes) -> None:
        with open(self._path, "ab+", buffering=0) as file:
            # NFS appends atomically only under a lock. Where locks are off, write anyway.
            with contextlib.suppress(OSError):
                os.lockf(file.fileno(), os.F_TLOCK, 0)
            end = file.seek(0, os.SEEK_END)
            is_torn = end > 0 and os.pread(file.fileno(), 1, end - 1) != b"\n"
            file.write(b"\n" + lines if is_torn else lines)

    def reserve_space(self) -> None:
        """Claim blocks past the end, so that the outcome can be written to a full disk."""
        with open(self._path, "ab") as file:
            start, length = ctypes.c_int64(file.tell()), ctypes.c_int64(_RESERVED_BYTES)
            ctypes.CDLL(None).fallocate(file.fileno(), _FALLOC_FL_KEEP_SIZE, start, length)

    def read(self) -> Iterator[Record]:
        with contextlib.suppress(FileNotFoundError), open(self._path, "rb") as file:
            file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n"):
                    return
                self._offset += len(line)
                if record := Record.parse(line):
                    yield record
