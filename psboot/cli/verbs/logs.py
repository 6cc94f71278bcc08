"""`psboot logs`: prints or follows the logs of a run's tasks."""

import codecs
import contextlib
import os
import re
import sys
import time
from typing import Annotated

from msgspec import Struct

from psboot.base.errors import Refused
from psboot.cli.verbs.verb import Verb, open_run
from psboot.launcher.control.tracking import TrackedRun
from psboot.plan.frameworks import framework_of
from psboot.runs.tail import start_of_last_lines
from psboot.runs.task_names import failed_tasks, task_called, task_names
from psboot.spec.arguments import Given
from psboot.spec.options import Option, options_of
from psboot.spec.value_types import SWITCH, TEXT, whole

_CHUNK = 1024 * 1024
_FOLLOW_SECONDS = 0.2


_CURSOR_MOVES = re.compile(rb"\x1b\[[0-9]*[A-GK]")


def _last_drawn(line: bytes) -> bytes:
    """Return what a terminal would show of a line that is redrawn with carriage returns."""
    drawn = line.rstrip(b"\r")
    # Keep a trailing carriage return, since the next chunk may redraw the line.
    return drawn.rpartition(b"\r")[2] + b"\r" * (drawn != line)


class _Log:
    """Prints what is new in one log, as valid UTF-8."""

    def __init__(self, path: str, prefix: str, tail: int | None) -> None:
        self._path = path
        self._prefix = prefix.encode()
        self._offset = 0
        self._unfinished = b""
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        if tail is not None:
            with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
                self._offset = start_of_last_lines(file, tail)

    def print_new_text(self, *, is_last: bool) -> None:
        with contextlib.suppress(FileNotFoundError), open(self._path, "rb") as file:
            # Stop at the present end, or a task that keeps writing would keep this loop going.
            end = file.seek(0, os.SEEK_END)
            file.seek(self._offset)
            while self._offset < end and (chunk := file.read(_CHUNK)):
                self._offset += len(chunk)
                self._print(self._decoder.decode(chunk))
        if is_last:
            rest = self._decoder.decode(b"", final=True)
            self._print(rest + "\n" if self._prefix and (rest or self._unfinished) else rest)
        sys.stdout.buffer.flush()

    def _print(self, text: str) -> None:
        data = text.encode()
        if not self._prefix:
            sys.stdout.buffer.write(data)
            return
        data = self._unfinished + data
        # A progress bar would draw over the prefix, so keep only its last state.
        if b"\r" in data or b"\x1b" in data:
            data = b"\n".join(map(_last_drawn, _CURSOR_MOVES.sub(b"", data).split(b"\n")))
        lines, newline, self._unfinished = data.rpartition(b"\n")
        if len(self._unfinished) > _CHUNK:
            lines, newline = lines + newline + self._unfinished, b"\n"
            self._unfinished = b""
        if newline:
            prefixed = lines.replace(b"\r", b"").replace(newline, newline + self._prefix)
            sys.stdout.buffer.writelines((self._prefix, prefixed, newline))


class _Flags(Struct):
    task: Annotated[
        str | None, Option(TEXT, "The task to show, as worker-3. Unset: the chief.")
    ] = None
    all: Annotated[bool, Option(SWITCH, "Show every task, each line prefixed with its name.")] = (
        False
    )
    failed: Annotated[bool, Option(SWITCH, "Show the task to blame, or each failed trial.")] = False
    tail: Annotated[
        int | None, Option(whole(0), "Show only the last N lines of each log.", short="n")
    ] = None
    follow: Annotated[bool, Option(SWITCH, "Keep printing until the run ends.", short="f")] = False


def _logs(given: Given) -> int:
    if sum(bool(given[name]) for name in ("task", "all", "failed")) > 1:
        raise Refused("--task, --all and --failed each choose the logs. Give one of them.")
    run, tail = open_run(given), given["tail"]
    logs: dict[str, _Log] = {}
    while True:
        is_last = not (given["follow"] and run.view.live)
        names = _chosen_tasks(run, given)
        has_prefix = given["all"] or (
            given["failed"] and framework_of(run.settings).driver.is_queued
        )
        for name in names:
            if name not in logs:
                logs[name] = _Log(
                    run.folder.task_log(name), f"[{name}] " if has_prefix else "", tail
                )
            logs[name].print_new_text(is_last=is_last)
        if is_last:
            break
        tail = None  # Print a log that appears later from its start.
        time.sleep(_FOLLOW_SECONDS)
        run.refresh()
    if not any(os.path.exists(run.folder.task_log(name)) for name in logs):
        nothing = "no task has failed" if given["failed"] else "there is no log yet"
        print(f"psboot: {nothing}; see `psboot status` ({run.view.state})", file=sys.stderr)
    return 0


def _chosen_tasks(run: TrackedRun, given: Given) -> list[str]:
    if given["failed"]:
        return failed_tasks(run)
    return task_names(run) if given["all"] else [task_called(run, given["task"])]


VERB = Verb("logs", "Print a run's logs.", _logs, options_of(_Flags))
