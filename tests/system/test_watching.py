"""A run watches the training of an unchanged trainer, names the true cause, and recovers by it."""

import json
import os

import pytest

from tests.lab.hosts import REPOSITORY, wait_for

TRAINER = ("--", "python", REPOSITORY / "tests/trainers/printing.py")
RESUMING = ("--framework=plain", "--checkpoint=ck/step-*", "--resume_arg={psboot.checkpoint}")


def starts(host):
    return (host.folder / "starts").read_text().split()[1:]


def alerts(host):
    return [alert["kind"] for alert in host.status()["alerts"]]


def test_status_list_and_the_report_show_what_the_trainer_prints(local):
    run = local.launch("--framework=plain", *TRAINER, STEPS="100000")
    local.wait_for_state("running")
    progress = wait_for(lambda: (p := local.status()["progress"]) and p["eta"] and p, every=0.3)
    lines = local.psboot("status").text + local.psboot("list").text
    local.psboot("cancel", "x")
    run.wait()
    local.psboot("report")

    assert (progress["total"], 0 < progress["metrics"]["loss"] < 10) == (100_000, True)
    assert lines.count("of 100,000, loss") == lines.count("should finish") == 2
    assert json.loads(local.psboot("list", "--json").text)[0]["progress"]["eta"] is None
    last = json.loads(local.path("metrics.jsonl").read_text().splitlines()[-1])
    assert (
        f"step {last['step']}/" in local.path("logs", "worker-0.log").read_text().splitlines()[-1]
    )
    assert "<h2>loss</h2>" in local.path("report.html").read_text()
    assert (local.psboot("rm", "x", "--yes").code, local.path().exists()) == (0, False)


def test_each_trial_has_its_own_progress_and_names_stay_text(local):
    task = local.probe("""
        from psboot import client
        print("step 9 loss 7")
        client.progress(TASK + 1, 2, loss=TASK / 2, **{"<b>$x": float("inf")})
    """)
    assert local.launch("--sweep=n=1,2", *task).wait().code == 0
    local.psboot("report")

    progress = [trial["progress"] for trial in local.status()["trials"]]
    assert [(p["step"], p["metrics"]) for p in progress] == [
        (number + 1, {"loss": number / 2, "<b>$x": "inf"}) for number in range(2)
    ]
    assert local.path("trials", "1", "metrics.jsonl").exists()
    assert "<h2>&lt;b&gt;$x</h2>" in local.path("report.html").read_text()


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--progress=(", "not a regular expression"),
        (r"--progress=\d+", "needs named groups"),
        ("--hang_timeout=auto:soon", "auto:SECONDS"),
        ("--unattended", "--checkpoint"),
        ("--on_alert=if", "not a whole command"),
    ],
)
def test_bad_input_is_refused(local, flag, words):
    result = local.launch(flag, *TRAINER).wait()
    assert (result.code, words in result.text, local.path().exists()) == (2, True, False)


def test_a_nan_loss_is_told_once_and_its_checkpoints_are_skipped_but_kept(local):
    tell = '--on_alert=echo "$PSBOOT_ALERT" >> told; cat > status'
    result = local.launch(*RESUMING, tell, *TRAINER, FAULT="nan", STEPS="150").wait()
    assert (result.code, "alert (nan): the loss has been nan" in result.text) == (0, True)
    assert ((local.folder / "told").read_text(), alerts(local)) == ("nan\n", ["nan"])
    assert json.loads((local.folder / "status").read_text())["progress"]["metrics"]["loss"] == "nan"

    assert [local.psboot("resume", "x", STEPS="40").code for _ in range(2)] == [0, 0]
    assert (starts(local), alerts(local)) == (["step-20", "step-40"], [])
    assert (local.folder / "ck" / "step-150").exists()


def test_resume_goes_back_and_keeps_the_later_checkpoints(local):
    assert local.launch(*RESUMING, *TRAINER, STEPS="40").wait().code == 0
    refused = local.psboot("resume", "x", "--from", "ck/step-15")
    assert (refused.code, "is no checkpoint" in refused.text) == (2, True)
    assert local.psboot("resume", "x", "--from", "ck/step-10", STEPS="20").code == 0
    program = (
        "import psboot; assert psboot.open_run('x').resume(grace=3).wait().state == 'succeeded'"
    )
    assert local.run("python", "-c", program, STEPS="21").code == 0

    assert (starts(local), (local.folder / "ck" / "step-40").exists()) == (
        ["step-10", "step-20"],
        True,
    )


def test_an_unattended_run_gets_past_a_hang_that_keeps_talking(slurm):
    flags = ("--gres=gpu:1", "--unattended", "--hang_timeout=auto:4")
    assert slurm.launch(*RESUMING, *flags, *TRAINER, FAULT="hang").wait().code == 0
    assert slurm.psboot("wait", "x").code == 0

    assert (starts(slurm), alerts(slurm)) == (["step-20"], ["stalled"])
    assert " psboot: hung: no step for" in slurm.path("logs", "batch.out").read_text()
    wait_for(lambda: not slurm.queue(), every=0.2)


def test_a_node_that_a_gpu_error_follows_is_left_and_avoided(own_slurm):
    slurm = own_slurm("1,1,1")
    line = '[ $PSBOOT_NODE != gpu02 ] || { echo "CUDA error: uncorrectable ECC error"; exit 1; }'
    flags = ("-N2", "--framework=plain", "--detach", "--max_restarts=2", "--max_jobs=3")
    slurm.launch(*flags, "--", "sh", "-c", line).wait()
    assert slurm.psboot("wait", "x").code == 0

    later = slurm.launch("-N2", "--framework=plain", "--", "sh", "-c", line, name="later").wait()
    assert (later.code, "gpu02 had GPU errors" in later.text) == (0, True), later.text
    assert slurm.launch("-N3", "--framework=plain", "--", "true", name="all").wait().code == 0
    (remembered,) = slurm.folder.glob("state/psboot/bad_nodes/*/gpu02")
    os.utime(remembered, (0, 0))
    assert "GPU errors" not in slurm.launch("--dry_run", "--", "true", name="old").wait().text


def test_a_collective_that_times_out_has_the_missing_rank_named(local):
    task = local.probe("""
        import datetime, queue, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        group = dist.new_group(timeout=datetime.timedelta(seconds=5))
        def load_batch():
            queue.Queue().get()
        TASK == 1 and load_batch()
        dist.all_reduce(torch.ones(1), group=group)
    """)
    result = local.launch("--framework=torch", "--workers_per_node=3", *task).wait()

    failure = local.status()["failure"]
    assert (result.code, failure["kind"], failure["task"]) == (1, "hang", 1), result.text
    assert "in load_batch" in result.text


def test_a_task_whose_main_thread_has_died_fails(local):
    task = local.probe("""
        import threading
        threading.Thread(target=threading.Event().wait).start()
        if TASK == 1:
            raise MemoryError("CUDA out of memory")
        forever()
    """)
    result = local.launch("--framework=plain", "--workers_per_node=2", *task).wait()

    assert result.code == 1
    assert "root cause: worker-1 on local0 raised an error, and was killed" in result.text


def test_a_filling_disk_is_an_alert_and_then_the_cause(slurm):
    task = slurm.probe("""
        for step in range(9):
            try:
                with open(f"ck/step-{step}", "wb") as file:
                    file.write(bytes(2**20))
            except OSError:
                raise RuntimeError("unexpected pos") from None
            step == 2 and await_file("go")
    """)
    (slurm.folder / "ck").mkdir()
    # The disk exists only in this command's own mount namespace.
    mounted = ("unshare", "-m", "sh", "-c", 'mount -t tmpfs -o size=5m none ck && exec "$@"', "sh")
    flags = ("--backend=local", "--run_name=x", "--framework=plain", "--checkpoint=ck/step-*")
    run = slurm.start(*mounted, "psboot", *flags, *task)
    wait_for(lambda: "has room for 2 more saves" in run.text)
    (slurm.folder / "go").touch()

    assert run.wait().code == 1
    assert f"exited with code 1, and the disk of {slurm.folder}/ck is full" in run.text


def test_an_exit_shortly_before_the_time_limit_says_how_to_go_on(slurm):
    flags = ("--framework=plain", "--detach", "--time=1", "--max_jobs=3")
    slurm.launch(*flags, "--", "true").wait()
    result = slurm.psboot("wait", "x")

    assert (result.code, "`psboot resume x`" in result.text) == (0, True), result.text


@pytest.mark.parametrize("chosen", [{}, {"TRITON_HOME": "/mine"}])
def test_compiled_kernels_last_over_restarts_unless_the_user_has_chosen(local, chosen):
    task = local.probe("""
        mark(f"cache{ATTEMPT}", os.environ.get("TRITON_CACHE_DIR", ""))
        sys.exit(ATTEMPT == 0)
    """)
    assert local.launch("--framework=plain", "--max_restarts=1", *task, **chosen).wait().code == 0

    first, second = (local.marks(f"cache{attempt}")["worker-0"] for attempt in range(2))
    assert (first == second, first.startswith(str(local.folder / "tmp"))) == (True, not chosen)


@pytest.mark.parametrize(
    ("library", "steps"), [("hugging_face", 24), ("lightning", 10), ("keras", 10)]
)
def test_real_trainers_are_read_right_and_raise_no_alert(local, library, steps):
    script = REPOSITORY / "tests/trainers/fitting.py"
    run = local.launch("--framework=plain", "--", "python", script, library)
    assert run.wait().code == 0, run.text

    progress, last_loss = local.status()["progress"], float((local.folder / "loss").read_text())
    assert (progress["step"], progress["total"], alerts(local)) == (steps, steps, [])
    assert progress["metrics"]["loss"] == pytest.approx(last_loss, rel=0.01, abs=1e-4)
