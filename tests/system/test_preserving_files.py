"""psboot never loses a trainer's files or the run's events, and reports what it leaves out."""

import json
import os

import pytest

from tests.lab.hosts import wait_for

PLAIN = "--framework=plain"


def snapshot(host, script):
    (host.folder / ".gitignore").write_text("tmp\n")
    result = host.launch(PLAIN, "--snapshot", "--", "sh", "-c", script).wait()
    assert result.code == 0, result.text
    return result.text


def test_a_second_snapshot_changes_only_what_psboot_wrote(local):
    for name in ("model.py", "old/gone.py", "old/notes", "history", "both"):
        (local.folder / name).parent.mkdir(exist_ok=True)
        (local.folder / name).write_text("1\n")
    script = "mkdir -p out; for f in out/ckpt history both old/notes; do echo step >> $f; done"
    snapshot(local, script)
    for name in ("model.py", "both"):
        (local.folder / name).write_text("2\n")
    for name in ("old/gone.py", "old/notes"):
        (local.folder / name).unlink()

    text = snapshot(local, script)

    code = local.path("code")
    files = {
        str(p.relative_to(code)): p.read_text().split() for p in code.rglob("*") if p.is_file()
    }
    assert files == {
        ".gitignore": ["tmp"],
        "model.py": ["2"],
        "out/ckpt": ["step", "step"],
        **{name: ["1", "step", "step"] for name in ("history", "both", "old/notes")},
    }
    assert "--snapshot keeps the run's own both in" in text


def test_a_snapshot_never_writes_through_a_trainers_link(local):
    (local.folder / "out").mkdir()
    (local.folder / "out" / "config").write_text("1")
    elsewhere = local.folder / "tmp"
    script = f"[ -L out ] || {{ cp out/config {elsewhere}; rm -r out; ln -s {elsewhere} out; }}"
    snapshot(local, script)
    (local.folder / "out" / "config").write_text("2")
    snapshot(local, script)
    assert (elsewhere / "config").read_text() == "1"


def test_a_snapshot_that_has_no_list_of_its_files_is_updated_and_loses_nothing(local):
    (local.folder / "model.py").write_text("1")
    snapshot(local, "echo step >> ckpt")
    local.path("meta", "snapshot.json").unlink()
    (local.folder / "model.py").write_text("2")
    (local.folder / "ckpt").write_text("the working tree's")
    snapshot(local, "echo step >> ckpt")
    assert local.path("code", "model.py").read_text() == "2"
    assert local.path("code", "ckpt").read_text() == "step\nstep\n"


@pytest.mark.parametrize("ending", ["exit", "agent killed"])
def test_what_a_trainer_writes_in_the_staged_copy_is_kept(local, ending):
    (local.folder / "data").mkdir()
    for name in ("rows", "index"):
        (local.folder / "data" / name).write_text("given")
    (local.folder / "data" / "broken").symlink_to("nowhere")
    probe = local.probe("""
        for name in ("ckpt", "index"):
            with open(f"{sys.argv[1]}/{name}", "w") as file:
                file.write("written")
        mark("up")
        await_file("go")
    """)
    run = local.launch(PLAIN, "--stage=data", *probe, "data")
    local.wait_for_marks("up", 1)
    (local.folder / "go").touch() if ending == "exit" else local.agents()["local0"].kill()

    text = run.wait().text
    kept = {path.name: path.read_text() for path in local.path("staged").glob("local0-*/data/*")}
    assert kept == {"ckpt": "written", "index": "written"}
    assert ending != "exit" or "in the staged copy on local0 is now in" in text
    assert f"--stage left out 1 path: {local.folder}/data/broken (a broken link)" in text
    assert local.leftovers(5) == []


def test_a_trials_own_params_and_a_trainers_own_report_are_left_alone(local):
    script = """cd $PSBOOT_TRAIN_DIR; [ $PSBOOT_ATTEMPT = 1 ] && exit
        echo mine | tee params.json > $PSBOOT_RUN_DIR/report.html; exit 1"""
    assert (
        local.launch("--sweep=a=1", "--max_restarts=1", "--", "sh", "-c", script).wait().code == 0
    )
    result = local.psboot("report", "x")
    assert (result.code, "psboot did not write" in result.text) == (2, True)
    assert local.path("trials", "0", "params.json").read_text() == "mine\n"
    assert local.path("report.html").read_text() == "mine\n"


def test_the_reference_trainer_removes_only_its_own_checkpoints(local):
    users_files = ["model.ckpt-7.index", "model.ckpt-best.index", "model.ckpt-1.index.bak"]
    local.path("train").mkdir(parents=True)
    for name in users_files:
        local.path("train", name).touch()
    flags = ("--resume", "--synchronous", "--max_steps=50", "--save_steps=10")
    assert local.launch(*flags).wait().code == 0
    left = {path.name for path in local.path("train").glob("model.*index*")}
    assert left == {*users_files, *(f"model.ckpt-{step}.index" for step in (30, 40, 50))}


def test_a_result_that_cannot_be_read_is_named(local):
    results = ['{"loss": "0.25"}', "{'loss': 1}", "[" * 100_000, '{"loss": "0,5"}', "[1]"]
    for number, text in enumerate(results):
        (local.folder / str(number)).write_text(text)
    copy = ("sh", "-c", "cp $PSBOOT_TASK $PSBOOT_TRAIN_DIR/result.json")
    output = local.launch("--sweep=n=0,1,2,3,4", "--", *copy).wait().text

    assert local.psboot("report", "x").code == 0
    for text in (output, local.psboot("status", "x").text, local.path("report.html").read_text()):
        assert "0.25" in text
        assert "trials/1/result.json is not valid JSON" in text
        assert "trials/2/result.json is nested too deeply" in text
        assert "trials/3/result.json has text where a number seems meant" in text
        assert "trials/4/result.json is not an object" in text


def test_events_wait_for_a_log_that_cannot_be_written(local):
    run = local.launch("--sweep=a=1,2,3", *local.probe("mark('up'); await_file(f'go{TASK}')"))
    wait_for(lambda: (task := local.view().tasks.get("trial-0")) and task.pid)
    log, away = local.path("meta", "events.jsonl"), local.folder / "away"
    log.rename(away)
    log.mkdir()
    for trial in (0, 1):
        (local.folder / f"go{trial}").touch()
    wait_for(lambda: "the event log cannot be written" in run.text and len(local.marks("up")) == 3)
    os.rmdir(log)
    away.rename(log)
    (local.folder / "go2").touch()

    assert run.wait().code == 0
    assert [task["state"] for task in local.status()["tasks"]] == ["succeeded"] * 3
    kinds = [json.loads(line)["type"] for line in log.read_text().splitlines()]
    assert kinds.count("TaskStarted") == kinds.count("TaskEnded") == 3


def test_the_launcher_writes_the_events_that_the_first_node_cannot(own_slurm):
    slurm = own_slurm("0")
    run = slurm.launch(PLAIN, *slurm.probe("mark('up'); await_file('go')"))
    slurm.wait_for_state("running")
    log = slurm.path("meta", "events.jsonl")
    assert slurm.run_on("gpu01", "mount", "--bind", "-o", "ro", log, log).code == 0
    (slurm.folder / "go").touch()

    assert run.wait().code == 0
    assert "the event log cannot be written (Read-only file system)" in run.text
    assert [task["state"] for task in slurm.status()["tasks"]] == ["succeeded"]


def test_a_snapshot_keeps_a_checkpoint_that_was_also_copied_to_the_working_tree(local):
    script = "[ -e ../once ] || echo weights > best.ckpt; touch ../once"
    snapshot(local, script)
    (local.folder / "best.ckpt").write_text("weights\n")
    snapshot(local, script)
    (local.folder / "best.ckpt").write_text("other\n")
    snapshot(local, script)
    (local.folder / "best.ckpt").unlink()
    snapshot(local, script)
    assert local.path("code", "best.ckpt").read_text() == "weights\n"


def test_links_in_the_staged_copy_and_files_beside_it_are_kept(local):
    (local.folder / "data").mkdir()
    script = "cd $0; mkdir ck1; touch ck1/w ../../side; ln -s ck1 latest"
    assert local.launch(PLAIN, "--stage=data", "--", "sh", "-c", script, "data").wait().code == 0
    (kept,) = local.path("staged").iterdir()
    assert (kept / "data" / "latest" / "w").exists()
    assert (kept / "beside the copy" / "side").exists()


@pytest.mark.parametrize(
    ("file", "flags", "code"),
    [
        ("exp1/weights/best.pt", (), 2),
        ("exp1/weights/best.pt", ("--resume",), 2),
        ("logs/events", ("--resume",), 2),
        ("train/start.pt", (), 2),
        ("train/start.pt", ("--resume",), 0),
    ],
)
def test_another_tools_folder_is_not_taken_over(local, file, flags, code):
    local.path(file).parent.mkdir(parents=True)
    local.path(file).write_text("theirs")
    result = local.launch(PLAIN, *flags, "--", "true").wait()
    assert (result.code, local.path("meta").exists()) == (code, not code), result.text
    assert ("is not a run of psboot's" in result.text) == bool(code)


def test_rm_spares_what_another_tool_wrote_beside_the_run(local):
    assert local.launch(PLAIN, "--", "true").wait().code == 0
    local.path("exp1").mkdir()
    local.path("exp1/best.pt").write_text("theirs")
    result = local.psboot("rm", "x", "--yes")
    assert (result.code, "will keep exp1" in result.text) == (0, True), result.text
    assert list(local.path().rglob("*")) == [local.path("exp1"), local.path("exp1/best.pt")]
