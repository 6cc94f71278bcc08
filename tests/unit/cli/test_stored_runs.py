"""Run folders of each released format must open, whole, in every later release.

../format1/ holds real runs from the Slurm lab, and their `status --json`. Never edit it.
"""

import json
import shutil
from pathlib import Path

import pytest

from psboot.cli import main
from psboot.protocol.events import Record

STORED = Path(__file__).parent.parent / "format1"
RUNS = ("cluster", "sweep")


@pytest.fixture
def psboot(tmp_path, monkeypatch, capfd):
    shutil.copytree(STORED, tmp_path / "runs")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))

    def run(*arguments):
        return main.run(arguments), "".join(capfd.readouterr())

    return run


def is_superset(new, old):
    """Tell whether `new` has all of `old`'s keys and values. Later releases may add keys."""
    if isinstance(old, dict):
        return all(key in new and is_superset(new[key], old[key]) for key in old)
    if isinstance(old, list):
        return len(new) == len(old) and all(map(is_superset, new, old))
    return new == old


@pytest.mark.parametrize("name", RUNS)
def test_no_event_or_field_is_lost(name):
    for line in (STORED / name / "meta" / "events.jsonl").read_bytes().splitlines():
        assert is_superset(json.loads(Record.parse(line).line()), json.loads(line))


@pytest.mark.parametrize("name", RUNS)
def test_status_json_keeps_every_stored_key_and_value(psboot, name):
    stored = json.loads((STORED / f"{name}.status.json").read_text())
    del stored["run_dir"]  # The folder has moved.

    assert is_superset(json.loads(psboot("status", name, "--json")[1]), stored)


def test_the_other_verbs(psboot):
    assert [run["state"] for run in json.loads(psboot("list", "--json")[1])] == [
        "succeeded",
        "failed",
    ]
    assert "worker 0 in attempt 2" in psboot("logs", "cluster")[1]
    assert "ZeroDivisionError" in psboot("logs", "sweep", "--failed")[1]
    assert "0 succeeded 0.5 2" in " ".join(psboot("status", "sweep")[1].split())
    assert psboot("report", "cluster")[0] == 0
    page = Path("runs/cluster/report.html").read_text()
    assert all(words in page for words in ("bad batch", "node gpu02 was lost", "GPU memory"))


def test_a_later_format_is_refused_with_the_fix(psboot):
    settings = Path("runs/sweep/meta/settings.json")
    settings.write_text(json.dumps({**json.loads(settings.read_text()), "format": 99}))
    code, text = psboot("status", "sweep")

    assert (code, "Upgrade psboot" in text) == (2, True)
