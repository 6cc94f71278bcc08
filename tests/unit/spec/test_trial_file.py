"""Reading `--sweep_file` CSV and JSON Lines files, however they were saved."""

import pytest

from psboot.plan.trials import trials_of
from psboot.spec.grid import Axis
from psboot.spec.settings import Settings
from psboot.spec.trial_file import MAX_BYTES, TrialTable, read_trials

CLEAN = 'lr,name\n0.1,"é, b"\n1e-4,\n'
TABLE = TrialTable(("lr", "name"), (("0.1", "é, b"), ("1e-4", None)))


def read(tmp_path, content, name="t.csv"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_trials(str(tmp_path / name))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.rstrip(),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.encode("utf-16"),
        '\n,,\nlr,name,\n\n0.1,"é, b",\n,,\n1e-4,,\n',
        "lr;name\n0.1;é, b\n;\n1e-4;\n",
        "sep=;\nlr;name\n0.1;é, b\n1e-4;\n",
        "lr\tname\n0.1\té, b\n1e-4\t\n",
        '"lr", "name" \n "0.1", "é, b" \n1e-4 ,""\n',
    ],
)
def test_a_csv_gives_the_same_trials_however_it_was_saved(tmp_path, content):
    assert read(tmp_path, content) == TABLE


def test_json_lines(tmp_path):
    lines = '\ufeff{"lr": 0.1, "name": "é, b"}\r\n\r\n{"lr": 1e-4, "name": null}'

    assert read(tmp_path, lines, "t.jsonl") == TABLE
    assert read(tmp_path, '{"a": true, "b": [1, 2]}', "t.jsonl").rows == (("true", "[1, 2]"),)


@pytest.mark.parametrize(
    ("content", "name", "words"),
    [
        ("lr;n\n0,1;a\n", "t.csv", "decimal comma"),
        ("lr\n0,1\n", "t.csv", "line 2 has '1' under no heading"),
        ("lr,n\n1\n", "t.csv", "too few cells"),
        ("lr,lr\n1,2\n", "t.csv", "names lr twice"),
        ("0.1,32\n0.2,64\n", "t.csv", "first line must name the flags"),
        ("learning rate\n1\n", "t.csv", "cannot name a flag"),
        ("lr\n1\n\n1\n", "t.csv", "line 4 repeats line 2"),
        ('lr\n"1\n2\n', "t.csv", "check its quotes"),
        ("lr\n", "t.csv", "holds no trial"),
        (CLEAN.encode("cp1252"), "t.csv", "line 2 is not UTF-8"),
        ('{"a": 1}\n{"a": 2,}', "t.jsonl", "line 2 is not JSON"),
        ('[{"a": 1}]', "t.jsonl", "not an object"),
        ("", "t.xlsx", ".csv or a .jsonl"),
    ],
)
def test_a_bad_file_is_refused_with_the_reason(tmp_path, content, name, words):
    with pytest.raises(ValueError, match=words):
        read(tmp_path, content, name)


def test_limits(tmp_path):
    with pytest.raises(ValueError, match="larger than"):
        read(tmp_path, b"a" * (MAX_BYTES + 1))
    with pytest.raises(ValueError, match="more than 100,000"):
        read(tmp_path, "n\n" + "\n".join(map(str, range(100_001))))


def test_rows_are_crossed_with_the_grid():
    settings = Settings("x", "/x", sweep_file=TABLE, sweep=(Axis("seed", ("1", "2")),))
    trials = [trial.parameters for trial in trials_of(settings, {})]

    assert len(trials) == settings.trial_count == 4
    assert trials[1::2] == [{"lr": "0.1", "name": "é, b", "seed": "2"}, {"lr": "1e-4", "seed": "2"}]
