"""Reads progress from a task's output, within a small share of one core."""

import contextlib
import re
import time
from collections.abc import Callable

from psboot.agent.progress.line_forms import limited, read_line
from psboot.agent.progress.training_counter import Reading, TrainingCounter, Trust
from psboot.base.text import printable

_SHARE_OF_A_CORE, _BURST_SECONDS = 0.01, 0.2
_MAX_LINE_BYTES, _MAX_LINES_AT_ONCE = 2000, 200
_MATCH_SECONDS = 0.02


class LogReader:
    """A listener for a task's output. A `pattern` takes the place of the usual forms."""

    def __init__(self, pattern: str, deliver: Callable[[Reading], object]) -> None:
        self._pattern, self._deliver = pattern, deliver
        self._counter = TrainingCounter()
        self._unfinished = self._skipped = b""
        self._allowance, self._last_time = _BURST_SECONDS, time.monotonic()
        self._last = Reading(Trust.TOLD, None, 0, {})

    def listen(self, chunk: bytes) -> None:
        now = time.monotonic()
        earned, self._last_time = (now - self._last_time) * _SHARE_OF_A_CORE, now
        self._allowance = min(_BURST_SECONDS, self._allowance + earned)
        if self._allowance <= 0:
            # There may be steps in what is skipped, so this must not look like a stall.
            self._skipped, self._counter.is_working = chunk, True
            return
        began = time.thread_time()
        self._read(chunk)
        self._allowance -= time.thread_time() - began

    def close(self) -> None:
        """Read the end of the output, which has the last step."""
        self._read(self._skipped + b"\n")

    def take_is_working(self) -> bool:
        """Tell whether any counter, such as a validation's, has moved since the last call."""
        is_working, self._counter.is_working = self._counter.is_working, False
        return is_working

    def _read(self, chunk: bytes) -> None:
        *lines, unfinished = (self._unfinished + chunk).replace(b"\r", b"\n").split(b"\n")
        if self._skipped:  # The first line has lost its beginning.
            lines, self._skipped = lines[1:], b""
        self._unfinished = unfinished[:_MAX_LINE_BYTES]
        # A bar is drawn with no end of line, and a hung trainer never draws the next.
        lines += [unfinished] if unfinished.rstrip().endswith(b"]") else []
        deadline = time.thread_time() + _BURST_SECONDS
        for line in filter(None, lines[-_MAX_LINES_AT_ONCE:]):
            text = printable(line[:_MAX_LINE_BYTES].decode(errors="replace"))
            if reading := self._by_pattern(text) if self._pattern else self._by_forms(text):
                self._deliver(reading)
            if time.thread_time() > deadline:
                break

    def _by_forms(self, text: str) -> Reading | None:
        line = read_line(text)
        return self._counter.take(line) if line else None

    def _by_pattern(self, text: str) -> Reading | None:
        import regex  # Unlike `re`, it can give up on a pattern that would take for ever.

        self._by_forms(text)  # The bar of a validation is still a sign of work.
        try:
            match = regex.search(self._pattern, text, timeout=_MATCH_SECONDS, concurrent=True)
        except (TimeoutError, regex.error):
            return None
        numbers = {}
        for name, found in match.groupdict("").items() if match else ():
            with contextlib.suppress(ValueError):
                numbers[name] = float(re.sub(r",(?=\d{3}\b)", "", found).strip(",;"))
        if not numbers:
            return None
        step, total = numbers.pop("step", self._last.step), numbers.pop("total", self._last.total)
        if abs(step or 0) < 1e18 and abs(total) < 1e18:
            whole = None if step is None else int(step)
            self._last = Reading(Trust.TOLD, whole, int(total), limited(numbers))
        return self._last
