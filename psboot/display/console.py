"""Showing a run as it goes: plain lines, or a live view on a terminal."""

import contextlib
import os
import sys
from collections.abc import Iterator

from psboot.display.narration import narrate, notice
from psboot.plan.settings import Settings
from psboot.runs import events
from psboot.runs.view import RunView
from psboot.text import printable


def write(text: str) -> None:
    """Write to stdout, which may be gone after a hang-up; the run must end in order even then."""
    with contextlib.suppress(OSError):
        data = text.encode(sys.stdout.encoding, errors="replace")
        while data:
            data = data[os.write(1, data) :]


def say(text: str) -> None:
    write(f"psboot: {printable(text)}\n")


class PlainConsole:
    """A line for each step, between the chief's own lines."""

    def __init__(self, settings: Settings, *, shows_output: bool = True) -> None:
        self._settings = settings
        self._shows_output = shows_output
        self._is_mid_line = False

    def observe(self, view: RunView, record: events.Record) -> None:
        event = record.event
        if isinstance(event, events.Output):
            if event.text and self._shows_output:
                self._show_output(event.text)
        elif line := notice(self._settings, view, event) or self._narrate(view, event):
            self.say(line)

    def refresh(self, view: RunView) -> None:
        """Plain lines have nothing to redraw."""

    def say(self, text: str) -> None:
        self.write(f"psboot: {printable(text)}\n")

    def write(self, text: str) -> None:
        write("\n" + text if self._is_mid_line else text)
        self._is_mid_line = False

    def _narrate(self, view: RunView, event: events.Event) -> str | None:
        return narrate(self._settings, view, event)

    def _show_output(self, text: str) -> None:
        write(text)
        self._is_mid_line = not text.endswith("\n")


def is_terminal() -> bool:
    is_capable = os.environ.get("TERM", "dumb") != "dumb" and not os.environ.get("NO_COLOR")
    return is_capable and sys.stdout.isatty()


@contextlib.contextmanager
def open_console(settings: Settings) -> Iterator[PlainConsole]:
    if not is_terminal():
        yield PlainConsole(settings)
        return
    from psboot.display.live import LiveConsole  # rich is slow to import.

    console = LiveConsole(settings)
    try:
        yield console
    finally:
        console.close()
