"""`psboot logs`: prints or follows the logs of a run's tasks."""

import codecs
import contextlib
import os
import sys
import time
from typing import Annotated, BinaryIO

from msgspec import Struct

from psboot.base.errors import Refused
from psboot.base.text import listed
from psboot.cli.verbs.verb import Verb, open_run
from psboot.launcher.control.tracking import TrackedRun
from psboot.plan.frameworks import framework_of
from psboot.runs.log_parts import AttemptPart, attempts_of
from psboot.runs.tail import as_last_drawn, start_of_last_lines
from psboot.runs.task_names import failed_tasks, task_called, task_names
from psboot.spec.arguments import Given
from psboot.spec.options import Option, options_of
from psboot.spec.value_types import SWITCH, TEXT, whole

_CHUNK = 1024 * 1024
_FOLLOW_SECONDS = 0.2


class _Log:
    """Prints what is new in one log, as valid UTF-8."""

    def __init__(self, path: str, prefix: str, tail: int | None, part: AttemptPart | None) -> None:
        self._path, self._part = path, part
        self._prefix = prefix.encode()
        self._offset = 0
        self._unfinished = b""
        # A progress bar would draw over a prefix, and would fill a tail with its earlier states.
        self._is_by_line = bool(prefix) or tail is not None
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        if tail is not None:
            with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
                self._offset = start_of_last_lines(file, tail, end=self._span(file)[1])

    def _span(self, file: BinaryIO) -> tuple[int, int]:
        return self._part.span(file) if self._part else (0, file.seek(0, os.SEEK_END))

    def print_new_text(self, *, is_last: bool) -> None:
        with contextlib.suppress(FileNotFoundError), open(self._path, "rb") as file:
            # Stop at the present end, or a task that keeps writing would keep this loop going.
            start, end = self._span(file)
            self._offset = file.seek(max(start, self._offset))
            while self._offset < end and (chunk := file.read(min(_CHUNK, end - self._offset))):
                self._offset += len(chunk)
                self._print(self._decoder.decode(chunk))
        if is_last:
            rest = self._decoder.decode(b"", final=True)
            self._print(rest + "\n" if self._prefix and (rest or self._unfinished) else rest)
        if not self._prefix:  # What a task prints from now on is passed on as it comes.
            sys.stdout.buffer.write(self._unfinished)
            self._unfinished, self._is_by_line = b"", False
        sys.stdout.buffer.flush()

    def _print(self, text: str) -> None:
        data = text.encode()
        if not self._is_by_line:
            sys.stdout.buffer.write(data)
            return
        data = as_last_drawn(self._unfinished + data)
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
    attempt: Annotated[int | None, Option(whole(0), "Show only what this attempt wrote.")] = None


def _logs(given: Given) -> int:
    if sum(bool(given[name]) for name in ("task", "all", "failed")) > 1:
        raise Refused("--task, --all and --failed each choose the logs. Give one of them.")
    run, tail, attempt = open_run(given), given["tail"], given["attempt"]
    if attempt is not None and not (given["follow"] and run.view.live):
        _check_attempt(run, _chosen_tasks(run, given), attempt)
    logs: dict[str, _Log] = {}
    while True:
        is_last = not (given["follow"] and run.view.live)
        names = _chosen_tasks(run, given)
        has_prefix = given["all"] or (
            given["failed"] and framework_of(run.settings).driver.is_queued
        )
        for name in names:
            if name not in logs:
                part = None if attempt is None else AttemptPart(run.view, name, attempt)
                logs[name] = _Log(
                    run.folder.task_log(name), f"[{name}] " if has_prefix else "", tail, part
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


def _check_attempt(run: TrackedRun, tasks: list[str], attempt: int) -> None:
    attempts = sorted({number for task in tasks for number in attempts_of(run.view, task)})
    if attempts and attempt not in attempts:
        raise Refused(
            f"{listed(tasks, 2)} had no attempt {attempt}. Choose from: {listed(map(str, attempts))}."
        )


def _chosen_tasks(run: TrackedRun, given: Given) -> list[str]:
    if given["failed"]:
        return failed_tasks(run)
    return task_names(run) if given["all"] else [task_called(run, given["task"])]


VERB = Verb("logs", "Print a run's logs.", _logs, options_of(_Flags))
