"""The event log under contention and failed writes."""

import resource
import signal
import subprocess
import sys
import threading

import pytest

from psboot.protocol.events import Ended, Note, Process, Submitted
from psboot.runs.event_log import EventLog
from psboot.runs.folder import RunFolder
from psboot.runs.view import RunView


@pytest.fixture
def folder(tmp_path):
    folder = RunFolder(str(tmp_path))
    folder.create()
    EventLog(folder).add(Note("first"))
    return folder


def texts(folder):
    return [record.event.text for record in EventLog(folder).read()]


def test_a_writer_waits_for_the_lock(folder):
    hold = (
        "import fcntl, sys; fcntl.lockf(f := open(sys.argv[1], 'a'), fcntl.LOCK_EX, 1); input('.')"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", hold, folder.events], **pipes) as holder:
        holder.stdout.read(1)
        writer = threading.Thread(target=EventLog(folder).add, args=[Note("second")])
        writer.start()
        writer.join(0.3)
        assert texts(folder) == ["first"]
        holder.communicate(b"\n")
    writer.join()
    assert texts(folder) == ["first", "second"]


def test_a_write_that_fails_at_any_byte_loses_and_repeats_nothing(folder):
    log, expected = EventLog(folder), ["first"]
    earlier, limits = (
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN),
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    for room in range(130):
        expected += [f"a{room}", f"b{room}", f"c{room}"]
        lines = b"".join(log.record(Note(text)).line() for text in expected[-3:])
        with open(folder.events, "rb") as file:
            resource.setrlimit(resource.RLIMIT_FSIZE, (file.seek(0, 2) + room, limits[1]))
        try:
            with pytest.raises(OSError, match="too large"):
                log.append(lines)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        log.append()
    signal.signal(signal.SIGXFSZ, earlier)
    assert texts(folder) == expected


def test_an_earlier_submission_cannot_end_a_later_one(folder):
    for name in ("old", "new"):
        EventLog(folder, name).add(Submitted(name, Process("host", 1, 1)))
    EventLog(folder, "old").add(Ended("succeeded"))
    assert RunView(EventLog(folder).read()).state == "pending"
    EventLog(folder, "new").add(Ended("succeeded"))
    assert RunView(EventLog(folder).read()).state == "succeeded"


def test_zeros_that_pass_cost_no_line(tmp_path, monkeypatch):
    log = EventLog(RunFolder(str(tmp_path)))
    (tmp_path / "meta").mkdir()
    file = tmp_path / "meta" / "events.jsonl"
    first, second = (log.record(Note(text)).line() for text in ("first", "second"))
    file.write_bytes(bytes(len(first)) + second)
    monkeypatch.setattr("time.sleep", lambda _: file.write_bytes(first + second))

    assert [record.event.text for record in log.read()] == ["first", "second"]
