"""Runs on a file system whose locks do not reach other hosts."""

import sys

APPENDING = """
import os, sys
from psboot.protocol.events import Note
from psboot.runs.event_log import EventLog
from psboot.runs.folder import RunFolder
from psboot.runs import event_log

def open_as_nfs(path, mode, **options):
    file = open(path, mode.replace("ab+", "rb+"), **options)
    file.seek(0, os.SEEK_END)  # An NFS client appends where it last saw the end.
    return file

event_log.open = open_as_nfs
for number in range(300):
    EventLog(RunFolder(sys.argv[1])).add(Note(f"{os.uname().nodename} {number}"))
"""


def test_doctor_tells_whether_locks_reach_the_nodes(slurm, local_locks):
    assert slurm.psboot("doctor", "-N2").text.count("its locks hold here") == 2
    text = slurm.run("psboot", "doctor", "-N2", **local_locks).text
    assert text.count("a lock on a file there does not reach this node") == 2, text


def test_hosts_that_append_at_once_lose_no_line(slurm, local_locks):
    slurm.path("meta").mkdir(parents=True)
    appending = ("srun", "-N2", sys.executable, "-c", APPENDING, slurm.path())
    result = slurm.run(*appending, **local_locks)

    assert result.code == 0, result.text
    assert len(set(slurm.path("meta", "events.jsonl").read_text().splitlines())) == 600


def test_a_restart_gives_every_node_the_whole_new_code(slurm, local_locks):
    names = [f"part{number}.txt" for number in range(300)]
    (slurm.folder / ".gitignore").write_text("tmp\n*.so")
    for name in names:
        (slurm.folder / name).write_text("old")
    probe = slurm.probe("""
        import glob
        mark(f"began{ATTEMPT}", [open(name).read() for name in glob.glob("part*")])
        ATTEMPT or forever()
    """)
    flags = ("--framework=plain", "--snapshot", "-N2", "--workers_per_node=1")
    run = slurm.launch(*flags, *probe, **local_locks)
    slurm.wait_for_marks("began0", 2)
    for name in names:
        (slurm.folder / name).write_text("new")

    assert slurm.psboot("restart", "x").code == 0
    assert run.wait().code == 0, run.text
    assert list(slurm.marks("began1").values()) == [["new"] * 300] * 2
