"""Appends to and reads a run's event log, meta/events.jsonl."""

import contextlib
import ctypes
import os
import time
from collections.abc import Iterator

from psboot.base import locks
from psboot.protocol.events import Event, Record
from psboot.runs.folder import META_MODE, RunFolder

_RESERVED_BYTES = 512 * 1024
_FALLOC_FL_KEEP_SIZE = 1
# The longest wait for the lock, so that a suspended writer cannot block the others forever.
_LOCK_SECONDS = 5
_TRIES_ON_ZEROS = 5
_ZEROS_SECONDS = 0.1


def _open_in_meta(path: str, flags: int) -> int:
    return os.open(path, flags, META_MODE)


class EventLog:
    """The event log of one run. Each `read` continues where the last one stopped.

    New records are tagged with `submission`, and apply to no other. Lines that cannot be written
    are kept in `unwritten`, and the next append writes them first.
    """

    def __init__(self, folder: RunFolder, submission: str = "") -> None:
        self.folder = folder
        self.unwritten = b""
        self.damaged_lines = 0
        self._submission = submission
        # How far the log has been read.
        self.offset = 0

    def record(self, event: Event, turn: int | None = None) -> Record:
        return Record.now(event, submission=self._submission)._replace(turn=turn)

    def add(self, event: Event) -> None:
        self.append(self.record(event).line())

    def append(self, lines: bytes = b"") -> None:
        """Write any lines left in `unwritten`, and then `lines`. Raises OSError."""
        self.unwritten += lines
        if not self.unwritten:
            return
        batch, path = self.unwritten, self.folder.events
        with (
            open(path, "ab", opener=_open_in_meta) as holder,
            locks.exclusive(path, holder.fileno(), _LOCK_SECONDS),
            # NFS learns a file's length when it is opened, and sends what is written on close.
            open(path, "ab+", buffering=0) as file,
        ):
            end = file.seek(0, os.SEEK_END)
            if end and os.pread(file.fileno(), 1, end - 1) != b"\n":
                file.write(b"\n")  # End a line that was only partly written.
            written = 0
            while written < len(batch):
                written += file.write(batch[written:])
                # A line that lacks only its newline counts as written: the next append adds it.
                last_newline = batch.rfind(b"\n", 0, written + 1)
                self.unwritten = batch[min(last_newline + 1, written) if last_newline >= 0 else 0 :]
            self.unwritten = batch  # NFS reports a failed write only on close.
        self.unwritten = b""

    def reserve_space(self) -> None:
        """Reserve blocks past the end, so that the outcome can be written to a full disk."""
        with open(self.folder.events, "ab") as file:
            start, length = ctypes.c_int64(file.tell()), ctypes.c_int64(_RESERVED_BYTES)
            ctypes.CDLL(None).fallocate(file.fileno(), _FALLOC_FL_KEEP_SIZE, start, length)

    def read(self, containing: bytes = b"") -> Iterator[Record]:
        """Yield the new records whose line includes `containing`. Raises OSError."""
        with contextlib.suppress(FileNotFoundError):
            for line in self._new_lines():
                if containing not in line:
                    continue
                if record := Record.parse(line):
                    yield record
                elif line.strip():
                    self.damaged_lines += 1

    def _new_lines(self) -> Iterator[bytes]:
        """Yield whole lines. NFS may briefly show zeros for what another host has just appended."""
        for tries_left in reversed(range(_TRIES_ON_ZEROS)):
            with open(self.folder.events, "rb") as file:
                file.seek(self.offset)
                for line in file:
                    if not line.endswith(b"\n"):
                        return
                    if tries_left and b"\0" in line:
                        break
                    self.offset += len(line)
                    yield line
                else:
                    return
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            time.sleep(_ZEROS_SECONDS)
