"""Brings files of a run to the laptop, for `fetch` and `report`.

The cluster offers files, the laptop says how much of each it has, and the cluster sends the rest.
"""

import contextlib
import os
import shutil
import stat
import sys
import time
from collections.abc import Mapping, Sequence

from psboot.base.digests import content_digest
from psboot.base.errors import Refused
from psboot.base.text import counted, listed, printable, size
from psboot.spec.submission import OWNER_FILE
from psboot.ssh.link import Channel
from psboot.ssh.project import FETCHED_RUNS
from psboot.ssh.transfer import path_below, receive_content, send_content

_REPORT = "report.html"
_PARTIAL = ".psboot-partial"


def send_run(channel: Channel, run: str, paths: Mapping[str, str]) -> None:
    """On the cluster: offer the files at `paths` under their names, and send what is wanted."""
    facts = {name: os.stat(path) for name, path in paths.items()}
    offer = {name: (found.st_size, int(found.st_mtime)) for name, found in facts.items()}
    channel.send(["offer", run, offer])
    for name, length, digest in channel.receive():
        with open(paths[name], "rb") as file:
            is_same_start = (
                length <= offer[name][0] and content_digest(paths[name], length) == digest
            )
            channel.send(offset := file.seek(length if is_same_start else 0))
            send_content(channel, file, offer[name][0] - offset)


def receive_run(
    channel: Channel, arguments: Sequence[str], run: str, offer: Mapping[str, Sequence[int]]
) -> None:
    """On the laptop: take the files that are new, into the run's folder under ./runs."""
    is_report = arguments[0] == "report"
    folder = _folder_for(run, arguments, is_report=is_report)
    if OWNER_FILE in offer or (is_report and list(offer) != [_REPORT]):
        raise ValueError("a file that was not asked for")
    paths = {name: path_below(folder, name) for name in dict(offer)}
    wanted, changed_here = [], []
    for name, (length, modified) in offer.items():
        here = os.lstat(paths[name]) if os.path.lexists(paths[name]) else None
        if here and (not stat.S_ISREG(here.st_mode) or int(here.st_mtime) > modified):
            changed_here.append(paths[name])
        elif is_report or not here or (here.st_size, int(here.st_mtime)) != (length, modified):
            wanted.append(name)
    starts = {name: _start_of(paths[name]) for name in wanted}
    channel.send([(name, *_length_and_digest(starts[name])) for name in wanted])
    progress = _Progress(sum(offer[name][0] for name in wanted))
    for name in wanted:
        _receive_file(channel, paths[name], starts[name], offer[name], progress)
    progress.end()
    if changed_here:
        note = (
            f"kept {listed(changed_here, 4)}, changed on this machine. Remove it to fetch it again"
        )
        print(f"psboot: {printable(note)}", file=sys.stderr)
    if is_report:
        print(os.path.abspath(paths[_REPORT]))
    else:
        known = len(offer) - len(wanted) - len(changed_here)
        news = f"{counted(len(wanted), 'file')} ({size(progress.received)})"
        print(
            f"psboot: fetched {news} to {folder}"
            + (f"; {known:,} had not changed" if known else "")
        )


def _folder_for(run: str, arguments: Sequence[str], *, is_report: bool) -> str:
    """Make the run's folder. Only a report may be of a run that was not named: the latest."""
    is_named = any(
        run == os.path.basename(word.rstrip("/")).removeprefix("--run_name=")
        for word in arguments[1:]
    )
    if "/" in run or not run.isprintable() or not (is_named or is_report):
        raise ValueError("another run than was asked for")
    folder = os.path.dirname(path_below(FETCHED_RUNS, f"{run}/{_REPORT}"))
    if os.path.exists(os.path.join(folder, OWNER_FILE)):
        raise Refused(
            f"{folder} is a run of this machine's own. Move it away, or use another folder."
        )
    return folder


def _start_of(path: str) -> str:
    """Return the file that may hold the start of this one: a broken-off download, or itself."""
    files = (found for found in (path + _PARTIAL, path) if not os.path.islink(found))
    return next(filter(os.path.isfile, files), "")


def _length_and_digest(path: str) -> tuple[int, str]:
    return (os.path.getsize(path), content_digest(path)) if path else (0, "")


def _receive_file(
    channel: Channel, path: str, start: str, offered: Sequence[int], progress: "_Progress"
) -> None:
    partial, offset = path + _PARTIAL, int(channel.receive())
    if start != partial:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(partial)
        if start and offset:
            shutil.copyfile(start, partial)
    with open(partial, "ab") as file:
        file.truncate(min(offset, file.tell()))
        progress.total -= offset
        receive_content(channel, lambda chunk: progress.add(file.write(chunk)))
    os.utime(partial, (offered[1], offered[1]))
    os.replace(partial, path)


class _Progress:
    """Shows how much has come: on a terminal in one line, and elsewhere in a line now and then."""

    def __init__(self, total: int) -> None:
        self.total, self.received = total, 0
        self._is_terminal = sys.stderr.isatty()
        self._pause = 0.2 if self._is_terminal else 5
        self._next_time = time.monotonic() + self._pause

    def add(self, count: int) -> None:
        self.received += count
        if time.monotonic() > self._next_time:
            self._next_time = time.monotonic() + self._pause
            line = f"psboot: fetching: {size(self.received)} of {size(self.total)}"
            print(line, end="\x1b[K\r" if self._is_terminal else "\n", file=sys.stderr, flush=True)

    def end(self) -> None:
        if self._is_terminal:
            print("\x1b[K", end="", file=sys.stderr, flush=True)
