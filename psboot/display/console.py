"""Prints a run's progress and the chief's output as plain lines."""

import contextlib
import os
import sys
import time

from psboot.base.background_writer import BackgroundWriter
from psboot.base.text import printable
from psboot.display.narration import narrate, notice
from psboot.protocol import events
from psboot.runs.view import RunView
from psboot.spec.settings import Settings

_MAX_BACKLOG_BYTES = 4 * 1024 * 1024


def write(text: str) -> None:
    _write_out(_encoded(text))


def _encoded(text: str) -> bytes:
    return text.encode(sys.stdout.encoding, errors="replace")


def _write_out(data: bytes, descriptor: int = 1) -> None:
    """Write all bytes and ignore errors: the run must end cleanly even if the terminal is gone."""
    with contextlib.suppress(OSError):
        while data:
            data = data[os.write(descriptor, data) :]


def say(text: str, descriptor: int = 1) -> None:
    """Print one line with the prefix "psboot: "."""
    _write_out(_encoded(f"psboot: {printable(text)}\n"), descriptor)


class PlainConsole:
    """Prints progress lines between the chief's output. Only `close` blocks on a slow reader."""

    def __init__(
        self, settings: Settings, *, shows_output: bool = True, is_log: bool = False
    ) -> None:
        self._settings = settings
        self._shows_output, self._is_log = shows_output, is_log
        self._is_mid_line = self._is_skipping = False
        self._stdout = BackgroundWriter(_write_out)

    def observe(self, view: RunView, record: events.Record) -> None:
        event = record.event
        if isinstance(event, events.Output):
            was_skipping, self._is_skipping = self._is_skipping, self.is_behind
            if self._is_skipping and not was_skipping:
                self.say("nobody reads this output, so some is left out; the log has all of it")
            elif event.text and self._shows_output and not self._is_skipping:
                self.show_output(event.text)
        elif line := notice(self._settings, view, event) or self._narrate(view, event):
            self.say(line)

    def refresh(self, view: RunView) -> None:
        """Plain lines have nothing to redraw."""

    def say(self, text: str) -> None:
        stamp = time.strftime("%F %T ") if self._is_log else ""
        self.write(f"{stamp}psboot: {printable(text)}\n")

    def write(self, text: str) -> None:
        self._put("\n" + text if self._is_mid_line else text)
        self._is_mid_line = False

    def end_view(self) -> None:
        """Remove the live view, if there is one, before the summary is printed."""

    def close(self) -> None:
        self.end_view()
        self._stdout.close()

    @property
    def is_behind(self) -> bool:
        return self._stdout.backlog > _MAX_BACKLOG_BYTES

    def _put(self, text: str) -> None:
        self._stdout.put(_encoded(text))

    def _narrate(self, view: RunView, event: events.Event) -> str | None:
        return narrate(self._settings, view, event)

    def show_output(self, text: str) -> None:
        self._put(text)
        self._is_mid_line = not text.endswith("\n")
