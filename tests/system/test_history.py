"""Runs can be looked up, compared, run again, cancelled together and removed."""

import json
import os
import re

import pytest

from psboot.runs.folder import RunFolder
from tests.lab.hosts import wait_for

PLAIN = "--framework=plain"
_SAVE = 'echo "$SIZE $PSBOOT_NUM_NODES $(cat model)"; echo "{\\"loss\\": $0}" > $PSBOOT_TRAIN_DIR/result.json'


def words(text):
    return " ".join(text.split())


def below(host, *arguments):
    (host.folder / "src" / "deep").mkdir(parents=True, exist_ok=True)
    return host.run("env", "-C", "src/deep", "psboot", *arguments)


@pytest.mark.quick
def test_a_rerun_keeps_all_but_what_is_given_and_diff_names_that(local):
    (local.folder / "model").write_text("old")
    (local.folder / "psboot.flags").write_text("--env=SIZE=small\n--base_folder=runs")
    assert local.launch(PLAIN, "--", "sh", "-c", _SAVE, "0.5").wait().code == 0
    (local.folder / "psboot.flags").write_text("--env=SIZE=edited\n--grace=1")

    assert local.psboot("rerun", "x", "--run_name", "y", "-N", "2").code == 0
    again = ("--base_folder=../../runs", "--run_name=z", "--", "sh", "-c", _SAVE, "0.25")
    assert below(local, "rerun", "y", *again).code == 0

    assert [local.psboot("logs", name).text for name in "yz"] == ["small 2 old\n"] * 2
    unknown = "code: unknown, since there is no --snapshot of"
    assert (
        words(local.psboot("diff", "x", "y").text) == f"flags x y --num_nodes 1 2 {unknown} x or y"
    )
    difference = words(below(local, "diff", "y", "z").text)
    assert re.fullmatch(
        r"run command y: .* 0.5 z: .* 0.25 results y z loss 0.5 0.25 code: .*", difference
    )
    status = json.loads(below(local, "status", "z", "--json").text)
    assert (status["command"][-1], status["result"]) == ("0.25", {"loss": 0.25})
    assert "result: loss=0.25" in below(local, "status").text
    for arguments, problem in {
        ("rerun", "x"): "name the new run",
        ("rerun", "x", "--run_name=x"): "makes a new run",
        ("rerun", "x", "--run_name=z"): "there is a run z already",
        ("rerun", "--run_name=x"): "name the old run first",
        ("rerun", "x", "--run_name=w", "--num_node=2"): "unknown flag",
        ("diff", "x"): "name two runs",
    }.items():
        result = local.psboot(*arguments)
        assert (result.code, problem in result.text) == (2, True), result.text
    assert local.result(name="z") == {"loss": 0.25}
    assert local.psboot("rerun", "x", "--run_name=y", "--resume").code == 0
    assert "there is no run" in below(local, "rm", "x", "--yes").text


@pytest.mark.quick
def test_results_are_shown_and_compared_as_they_were_written(local):
    common = {"epoch": 3, "step": 9, "seed": 1, "id": "00123", "commit": "1234e567"}
    results = {
        "x": {**common, "val_loss": 0.12345671, "eval": {"best": "a"}},
        "y": {**common, "val_loss": 0.12345679, "eval": {"best": "b"}},
    }
    for name, result in results.items():
        local.launch(PLAIN, "--", "true", name=name).wait()
        local.path("train", "result.json", name=name).write_text(json.dumps(result))

    assert local.status()["result"] == results["x"]
    difference = words(local.psboot("diff", "x", "y").text)
    assert 'results x y val_loss 0.12345671 0.12345679 eval.best "a" "b"' in difference
    assert "val_loss=0.123457 epoch=3 step=9 ..." in local.psboot("list").text
    local.path("train", "result.json").write_text("{loss: 1")
    assert "result.json is not valid JSON" in local.psboot("status", "x").text


def test_a_rerun_takes_the_old_snapshot_and_the_old_trials(local):
    (local.folder / ".gitignore").write_text("tmp")
    for name, text in {"model": "old", "trials.csv": "a\n1\n"}.items():
        (local.folder / name).write_text(text)
    flags = ("--snapshot", "--sweep_file=trials.csv", "--", "sh", "-c", "echo $(cat model) $0")
    assert local.launch(*flags).wait().code == 0
    for name, text in {"model": "new", "trials.csv": "a\n2\n", "added.py": ""}.items():
        (local.folder / name).write_text(text)

    assert local.psboot("rerun", "x", "--run_name=same").code == 0
    assert local.launch(*flags, name="fresh").wait().code == 0
    (local.folder / "trials.csv").unlink()
    assert local.psboot("rerun", "x", "--run_name=live", "--nosnapshot").code == 0

    logs = [local.psboot("logs", name).text for name in ("same", "live", "fresh")]
    assert logs == ["old --a=1\n", "new --a=1\n", "new --a=2\n"]
    assert not local.path("code", "added.py", name="same").exists()
    refused = local.psboot("rerun", "x", "--run_name=no", "--", "python", "added.py")
    assert (refused.code, "not in the old run's code" in refused.text) == (2, True)
    assert "differ in nothing" in local.psboot("diff", "x", "same").text
    difference = words(local.psboot("diff", "x", "fresh").text)
    assert difference.endswith("changed: model, trials.csv only in fresh: added.py")
    assert "--sweep_file has a=2 none yes" in difference


@pytest.mark.parametrize(
    ("old", "new"), [("max_jobs", "max_requeues"), ("max_requeues", "max_jobs")]
)
def test_a_reruns_way_to_go_on_replaces_the_old_one(slurm, old, new):
    slurm.launch(PLAIN, "--detach", "--slurm_arg=--hold", f"--{old}=2", "--", "true").wait()
    result = slurm.psboot("rerun", "x", "--run_name=y", f"--{new}=3")

    assert result.code == 0, result.text
    settings = RunFolder(str(slurm.path(name="y"))).read_settings()
    assert (getattr(settings, new), settings.max_jobs > 1) == (3, new == "max_jobs")


def test_rm_spares_live_runs_and_cancel_takes_several(slurm):
    (slurm.folder / "data").mkdir()
    (slurm.folder / "data" / "keep").touch()
    script = "ln -s $PWD/data $PSBOOT_TRAIN_DIR/data; exec sleep 999"
    slurm.launch(PLAIN, "--detach", "--workers_per_node=1", "--", "sh", "-c", script).wait()
    slurm.launch(PLAIN, "--detach", "--slurm_arg=--hold", "--", "true", name="y").wait()
    wait_for(slurm.path("train", "data").exists)
    table = wait_for(
        lambda: re.findall(r"\ngpu\d+:\d +\S+ +\d+% ", slurm.psboot("status", "x").text)
    )
    assert len(table) == 2

    for name in "xy":
        assert "is still live" in slurm.psboot("rm", name, "--yes").text
    assert slurm.psboot("cancel", "x", "typo").code == 2
    assert slurm.status()["state"] == "running"
    lines = sorted(slurm.psboot("cancel", "x", "y").text.splitlines())
    assert lines == ["psboot: x is cancelled", "psboot: y is cancelled"]
    assert (slurm.psboot("rm", "x", "y").code, slurm.path("train").exists()) == (2, True)
    result = slurm.run("sh", "-c", "echo y | psboot rm x y")

    assert re.search(r"KiB +\S+/runs/x\n.*removed 2 runs", result.text, re.DOTALL), result.text
    assert (os.listdir(slurm.folder / "runs"), os.listdir(slurm.folder / "data")) == ([], ["keep"])


def test_rm_spares_a_mounted_folder(local):
    if not local.is_isolated:
        pytest.skip("mounting needs root")
    local.launch(PLAIN, "--", "true").wait()
    (local.folder / "data").mkdir()
    (local.folder / "data" / "keep").touch()
    assert local.run("mount", "--bind", "data", "runs/x/train").code == 0

    assert "is a mounted file system" in local.psboot("rm", "x", "--yes").text
    assert (local.folder / "data" / "keep").exists()


@pytest.mark.quick
def test_a_large_sweep_fits_a_screen(local):
    script = """n=${0#--n=}; case $n in
      *3) echo "ValueError: batch $n is bad"; exit 1;; 7) exit 7;;
      *) echo "{\\"epoch\\": 9, \\"val_acc\\": $n, \\"loss\\": $n}" > $PSBOOT_TRAIN_DIR/result.json;; esac"""
    grid = f"--sweep=n={','.join(map(str, range(40)))}"
    local.launch(grid, "--workers_per_node=4", "--", "sh", "-c", script).wait()

    def ranked(*flags):
        text = local.psboot("status", "x", *flags).text
        return [int(n) for n in re.findall(r"^(\d+) +succeeded", text, re.MULTILINE)]

    text = local.psboot("status", "x").text
    assert len(text.splitlines()) <= 24, text
    assert "40 trials: 35 succeeded, 5 failed" in text
    assert re.search(
        r"4 failed like this: .*batch 3 is bad\n  trials 3, 13, 23, 33\n1 failed: .* code 7", text
    )
    assert ranked() == ranked("--sort", "-loss") == [39, 38, 37, 36, 35, 34, 32, 31]
    assert ranked("--sort=loss") == [0, 1, 2, 4, 5, 6, 8, 9]
    trials = json.loads(local.psboot("status", "x", "--json", "--sort=-loss").text)["trials"]
    assert [trials[place]["trial"] for place in (0, 34, 35)] == [39, 0, 3]
    assert "best val_acc=39 with n=39" in local.psboot("list").text
    assert "Did you mean loss" in local.psboot("status", "x", "--sort=los").text


@pytest.mark.quick
def test_logs_of_one_attempt(local):
    script = "[ $PSBOOT_ATTEMPT = 0 ] || seq -f $PSBOOT_ATTEMPT.%g 2; [ $PSBOOT_ATTEMPT = 2 ]"
    assert local.launch(PLAIN, "--max_restarts=2", "--", "sh", "-c", script).wait().code == 0

    parts = [local.psboot("logs", "x", "--attempt", n).text for n in range(3)]
    assert parts == ["", "1.1\n1.2\n", "2.1\n2.2\n"]
    assert local.psboot("logs", "x", "--attempt=1", "--all", "-n1").text == "[worker-0] 1.2\n"
    assert "had no attempt 3" in local.psboot("logs", "x", "--attempt=3").text
