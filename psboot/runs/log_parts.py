"""Finds the part of a task's log that one attempt wrote."""

import os
import re
from typing import BinaryIO

from psboot.runs.view import RunView

# An agent writes this line before each start of a task, unless the log is still empty.
_HEADER = re.compile(rb"\n--- psboot: attempt (\d{1,9}) on [^\n]{1,255} ---\n")
_CHUNK, _LONGEST_HEADER = 1024 * 1024, 512


def attempts_of(view: RunView, task: str) -> list[int]:
    """Return the attempt of each start of a task, in order. A trial's tasks share its starts."""
    name = task.partition(".")[0]
    return [t.attempt for t in view.history if t.task.name == name and (t.started or t.ended)]


class AttemptPart:
    """One attempt's part of one log, which may still be growing."""

    def __init__(self, view: RunView, task: str, attempt: int) -> None:
        self._view, self._task, self._attempt = view, task, attempt
        # The attempt, start and end of each header in the first `_scanned` bytes.
        self._headers: list[tuple[int, int, int]] = []
        self._scanned = 0

    def span(self, file: BinaryIO) -> tuple[int, int]:
        """Return the offsets at which the part starts and, so far, ends."""
        self._scan(file)
        headers = [(self._first_attempt(), 0, 0), *self._headers]
        ends = [*(start for _, start, _ in self._headers), self._scanned]
        own = [
            (text_start, end)
            for (attempt, _, text_start), end in zip(headers, ends, strict=True)
            if attempt == self._attempt
        ]
        # A worker that restarts alone has several headers in a row, all of one attempt.
        return (own[0][0], own[-1][1]) if own else (0, 0)

    def _scan(self, file: BinaryIO) -> None:
        size = file.seek(0, os.SEEK_END)
        while self._scanned < size:
            known = self._headers[-1][2] if self._headers else 0
            start = file.seek(max(known, self._scanned - _LONGEST_HEADER))
            block = file.read(min(_CHUNK, size - start))
            for match in _HEADER.finditer(block):
                self._headers.append((int(match[1]), start + match.start(), start + match.end()))
            if start + len(block) <= self._scanned:  # The log has been cut short.
                return
            self._scanned = start + len(block)

    def _first_attempt(self) -> int | None:
        """Return the attempt that wrote the text before the first header."""
        attempts = attempts_of(self._view, self._task)
        if not self._headers:
            return attempts[-1] if attempts else None
        following = self._headers[0][0]
        if attempts.count(following) > sum(header[0] == following for header in self._headers):
            return following
        return max((attempt for attempt in attempts if attempt < following), default=None)
