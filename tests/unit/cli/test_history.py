"""The verbs of a run's history, on stored folders of the first release."""

import json
import os
from pathlib import Path

import pytest

from psboot.runs.ranking import ranking_of
from psboot.runs.results import Result
from tests.unit.cli.test_stored_runs import psboot  # noqa: F401

# ruff: noqa: F811


def test_the_new_keys_and_one_attempts_log(psboot):
    status = json.loads(psboot("status", "cluster", "--json")[1])
    assert (status["command"], status["commit"]) == (["python", "fit.py"], None)
    assert psboot("logs", "cluster", "--attempt=1") == (0, "worker 0 in attempt 1\n")
    assert psboot("logs", "cluster", "--attempt=0", "-n1") == (0, "ValueError: bad batch\n")


def test_diff_shows_what_a_release_did_not_store_as_unknown(psboot):
    path = Path("runs/sweep/meta/settings.json")
    path.write_text(json.dumps({**json.loads(path.read_text()), "qos": "hi", "asked": ["qos"]}))
    text = " ".join(psboot("diff", "cluster", "sweep")[1].split())

    assert "--qos unknown hi" in text
    assert "--max_restarts 1 0" in text
    assert "--partition" not in text


def test_rerun_reads_the_flags_of_an_old_folder(psboot):
    Path("trial.py").touch()
    code, text = psboot("rerun", "sweep", "--run_name=new", "--backend=local", "--dry_run")
    assert code == 0, text
    assert "trial.py --lr=0.5" in text


def test_rm_removes_old_and_damaged_runs_but_follows_no_link(psboot):
    Path("runs/link").symlink_to("sweep")
    Path("runs/cluster/meta/settings.json").write_text("{")
    assert "is a link" in psboot("rm", "cluster", "link", "--yes")[1]
    assert Path("runs/cluster/logs").exists()

    assert psboot("rm", "cluster", "sweep", "--yes")[0] == 0
    assert [path.name for path in Path("runs").iterdir() if not path.suffix] == ["link"]


@pytest.mark.skipif(
    os.geteuid() != 0 or Path("/proc/self/uid_map").read_text().split()[2:] == ["1"],
    reason="only root can give a file away, and not in a sandbox that has a single user",
)
@pytest.mark.parametrize(
    ("path", "arguments"),
    [("meta", ("rm", "--yes")), ("logs", ("rm", "--yes")), ("meta", ("rerun", "--run_name=new"))],
)
def test_another_users_files_are_neither_removed_nor_run(psboot, path, arguments):
    os.chown(f"runs/sweep/{path}", 65534, -1)
    code, text = psboot(arguments[0], "sweep", arguments[1])

    assert (code, "another user's" in text) == (2, True)
    assert (Path("runs/sweep/trials").exists(), Path("runs/new").exists()) == (True, False)


def test_the_base_folder_of_a_project_above_is_found(psboot, monkeypatch):
    Path("runs").rename("kept")
    Path("psboot.flags").write_text("--base_folder=kept")
    Path("src").mkdir()
    monkeypatch.chdir("src")

    assert len(json.loads(psboot("list", "--json")[1])) == 2
    assert json.loads(psboot("list", "--json", "--base_folder=runs")[1]) == []


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (("epoch", "loss", "val/acc"), "highest val/acc"),
        (("steps", "train_loss"), "lowest train_loss"),
        (("accumulated", "return_value"), "lowest accumulated"),
    ],
)
def test_the_default_ranking(names, expected):
    assert str(ranking_of({0: Result(dict.fromkeys(names, 1))})) == expected


@pytest.mark.parametrize(("sort", "expected"), [("x", [3, 2, 0, 1]), ("-x", [2, 3, 0, 1])])
def test_trials_without_a_number_come_last(sort, expected):
    numbers = [{"x": float("nan")}, {}, {"x": 10**400}, {"x": -0.5}]
    results = dict(enumerate(map(Result, numbers)))
    assert ranking_of(results, sort).order(results) == expected
