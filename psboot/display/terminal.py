"""Chooses the console: the live view on a capable terminal, and plain lines elsewhere."""

import contextlib
import os
import sys

from psboot.display.console import PlainConsole
from psboot.spec.settings import Settings


def is_terminal() -> bool:
    is_capable = os.environ.get("TERM", "dumb") != "dumb" and not os.environ.get("NO_COLOR")
    return is_capable and sys.stdout.isatty()


def open_console(settings: Settings, *, is_log: bool = False) -> "contextlib.closing[PlainConsole]":
    if not is_terminal():
        return contextlib.closing(PlainConsole(settings, is_log=is_log))
    from psboot.display.live import LiveConsole  # rich is slow to import.

    return contextlib.closing(LiveConsole(settings))
