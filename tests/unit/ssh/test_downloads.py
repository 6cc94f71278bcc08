"""What the laptop does with the files that a cluster offers."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from psboot.base.errors import Refused
from psboot.ssh.downloads import receive_run, send_run
from psboot.ssh.link import Channel


@pytest.fixture
def fetch(tmp_path, monkeypatch):
    """A function that fetches the run x, while the cluster offers one file under any name."""
    (tmp_path / "laptop").mkdir()
    monkeypatch.chdir(tmp_path / "laptop")

    def fetch(name, text="theirs", run="x", modified=1000):
        (source := tmp_path / "source").write_text(text)
        os.utime(source, (modified, modified))
        ours, theirs = map(Channel, socket.socketpair())
        with ThreadPoolExecutor() as pool:
            pool.submit(send_run, theirs, run, {name: str(source)})
            try:
                receive_run(ours, ["fetch", "x"], *ours.receive()[1:])
            finally:
                ours.close()
        theirs.close()

    return fetch


@pytest.mark.parametrize(
    ("run", "name"),
    [
        ("x", "../y"),
        ("x", "/y"),
        ("x", "link/y"),
        ("x", "meta/credentials.pem"),
        ("..", "y"),
        ("z", "y"),
    ],
)
def test_nothing_is_written_outside_the_runs_folder(fetch, tmp_path, run, name):
    os.makedirs("runs/x")
    os.symlink(tmp_path, "runs/x/link")

    with pytest.raises((Refused, ValueError)):
        fetch(name, run=run)

    assert [file for _, _, files in os.walk(tmp_path) for file in files] == ["source"]


@pytest.mark.parametrize(("later", "sent"), [("theirs, and more", "10 B"), ("rewritten", "9 B")])
def test_only_the_new_end_of_a_log_is_sent(fetch, capsys, later, sent):
    fetch("log")
    fetch("log", later, modified=2000)

    assert Path("runs/x/log").read_text() == later
    assert f"({sent})" in capsys.readouterr().out.splitlines()[-1]


def test_a_file_that_was_changed_here_is_kept(fetch, capsys):
    fetch("log")
    Path("runs/x/log").write_text("my notes")
    fetch("log", "more of theirs", modified=2000)

    assert Path("runs/x/log").read_text() == "my notes"
    assert "kept runs/x/log" in capsys.readouterr().err


def test_a_local_run_of_that_name_is_left_alone(fetch):
    os.makedirs("runs/x/meta")
    Path("runs/x/meta/credentials.pem").touch()

    with pytest.raises(Refused, match="a run of this machine's own"):
        fetch("log")
