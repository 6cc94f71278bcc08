"""The Python API, and chaining runs with `psboot wait` and `--after`."""

import json
import re
import textwrap

import pytest

from tests.lab.hosts import REPOSITORY, wait_for

DETACHED = ("--framework=plain", "--detach")


def program(host, body):
    backend = "slurm" if host.cluster else "local"
    start = f"import os, sys, psboot\nPLAIN = dict(backend={backend!r}, framework='plain')\n"
    (host.folder / "drive.py").write_text(start + textwrap.dedent(body))
    return host.start("python", "drive.py")


def run_program(host, body):
    result = program(host, body).wait()
    assert result.code == 0, result.text
    return result.text


@pytest.mark.quick
def test_submit_wait_and_read(host):
    output = run_program(
        host,
        """
        import json
        runs = [
            psboot.submit(run_name=f"r{code}", command=["sh", "-c", "echo a; echo b; exit $0", code], **PLAIN)
            for code in (0, 3)
        ]
        good, bad = (run.wait(timeout=60) for run in runs)
        assert (good.state, good.failure, good.tasks[0].exit_code) == ("succeeded", None, 0)
        assert (bad.state, bad.failure.exit_code) == ("failed", 3)
        assert (runs[0].logs(), runs[0].logs(task="worker-0", tail=1)) == ("a\\nb\\n", "b\\n")
        assert [run.name for run in psboot.list_runs()] == ["r0", "r3"]
        assert psboot.submit(run_name="r0", command=["true"], **PLAIN).wait().attempt == 1
        print(json.dumps(psboot.open_run("r3", base_folder="runs").status().as_dict()))
        """,
    )
    assert json.loads(output) == host.status("r3")


def test_submit_works_in_a_thread_and_leaves_the_callers_flags_signals_and_path_alone(local):
    run_program(
        local,
        """
        import signal
        from concurrent.futures import ThreadPoolExecutor
        from absl import flags
        flags.DEFINE_integer("max_steps", 1, "The caller's own.")
        def state():
            handlers = [signal.getsignal(number) for number in signal.valid_signals()]
            return list(flags.FLAGS), flags.FLAGS.is_parsed(), handlers, sys.path[:], dict(os.environ)
        before = state()
        def train():
            run = psboot.submit(run_name="x", backend="local", max_steps=20, synchronous=True)
            return run.wait().state
        assert ThreadPoolExecutor().submit(train).result() == "succeeded"
        assert state() == before
        assert "tensorflow" not in sys.modules
        """,
    )
    assert local.result()["global_step"] == 20


def test_an_attached_run_ends_with_its_caller(host):
    probe = host.probe(
        "signal.signal(15, lambda *_: mark('saved') or sys.exit()); mark('up'); forever()"
    )
    caller = program(host, f"psboot.submit(run_name='x', command={probe[1:]}, **PLAIN).wait()")
    host.wait_for_marks("up", 1)
    caller.process.kill()
    assert host.wait_for_end().state == "cancelled"
    assert "worker-0" in host.marks("saved")
    assert host.leftovers(10) == []


def test_cancel_and_a_timeout_leave_the_caller_alive(host):
    run_program(
        host,
        """
        run = psboot.submit(run_name="x", command=["sleep", 300], **PLAIN)
        try:
            run.wait(timeout=0.2)
        except TimeoutError:
            assert run.cancel().state == "cancelled"
        else:
            sys.exit("it did not time out")
        """,
    )
    assert host.leftovers(10) == []


def test_keywords_get_the_flags_checks_and_site_defaults(slurm):
    (slurm.folder / "psboot.flags").write_text("--time=20\n--base_folder=site\n")
    output = run_program(
        slurm,
        """
        import pathlib, signal
        for bad in (dict(num_nodes=0), dict(num_node=1), dict(batch_size=0), dict(command="a b"), dict(num_nodes=9)):
            try:
                psboot.submit(run_name="x", **bad)
            except psboot.Refused as refusal:
                print(refusal)
        plan = psboot.dry_run(
            run_name="x", detach=True, slurm_arg=["--nice=5", "--hold"], stop_signal=signal.SIGINT,
            sweep={"shape": ["64,64", 8]}, stage=pathlib.Path("drive.py"), command=["echo"],
        )
        assert {"--time=20", "--nice=5", "--hold"} <= set(plan.argv)
        assert plan.tasks == {"trial-0": ("echo", "--shape=64,64"), "trial-1": ("echo", "--shape=8")}
        assert not os.path.exists("site") and psboot.list_runs() == []
        assert psboot.submit(run_name="x", command=["true"], **PLAIN).wait().run_dir.endswith("site/x")
        assert psboot.open_run("x").status().state == "succeeded"
        """,
    )
    expected = [
        "--num_nodes cannot",
        "mean --num_nodes?",
        "--batch_size cannot",
        "a list",
        "not grant",
    ]
    assert all(words in line for words, line in zip(expected, output.splitlines(), strict=True))


def test_the_client_needs_only_the_standard_library(local):
    code = f"import sys; sys.path.append({str(REPOSITORY)!r}); from psboot import client; client.ready()"
    assert local.run("python", "-I", "-S", "-c", code) == (0, "")


def test_the_manuals_example(slurm):
    page = (REPOSITORY / "docs" / "python.md").read_text()
    slurm.probe(
        """
        with open(os.path.join(os.environ["PSBOOT_TRAIN_DIR"], "result.json"), "w") as file:
            json.dump({"loss": float(sys.argv[-1])}, file)
        """,
        "my_train.py",
    )
    output = run_program(slurm, re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    assert output == "lr-0.01 is the best\n"


def test_with_detach_stdout_is_the_job_id_alone(slurm):
    (slurm.folder / "noisy.py").write_text("print('imported')")
    script = 'psboot --run_name=x --flag_modules=noisy "$@" 2>stderr'
    result = slurm.run("sh", "-c", script, "-", *DETACHED, "--", "true")
    assert result == (0, f"{slurm.status()['job_id']}\n")
    assert "submitted job" in (slurm.folder / "stderr").read_text()


@pytest.mark.parametrize(
    ("command", "code", "words"),
    [("true", 0, "succeeded"), ("false", 1, "root cause"), ("psboot cancel x", 130, "cancelled")],
)
def test_wait_exits_as_the_launcher_would(slurm, command, code, words):
    slurm.launch(*DETACHED, "--", *command.split()).wait()
    result = slurm.psboot("wait", "x")
    assert (result.code, words in result.text) == (code, True), result.text


def test_after_keeps_waiting_through_a_requeue(slurm):
    first = slurm.probe("mark('up'); ATTEMPT or forever(); open('done', 'w')")
    slurm.launch(*DETACHED, *first).wait()
    slurm.launch(*DETACHED, "--after=x", "--", "test", "-e", "done", name="next").wait()
    slurm.wait_for_marks("up", 2)
    assert "pending (Dependency)" in slurm.status("next")["phase"]
    slurm.run("scontrol", "requeue", slurm.view().job.job_id)
    assert slurm.psboot("wait", "next").code == 0
    assert slurm.launch(*DETACHED, "--after=x", "--", "true", name="late").wait().code == 0
    assert slurm.psboot("wait", "late").code == 0


@pytest.mark.parametrize("how", [DETACHED, DETACHED[:1]], ids=["detached", "foreground"])
def test_a_chain_after_a_failure_is_cancelled_and_says_why(slurm, how):
    slurm.launch(*how, *slurm.probe("await_file('go'); sys.exit(3)"))
    slurm.wait_for_state("running")
    for name, after in (("second", "x"), ("third", "second")):
        assert (
            slurm.launch(*DETACHED, f"--after={after}", "--", "touch", "ran", name=name).wait().code
            == 0
        )
    (slurm.folder / "go").touch()

    wait_for(lambda: not slurm.queue(), every=0.2)
    second, third = (slurm.psboot("wait", name) for name in ("second", "third"))
    assert (second.code, third.code, (slurm.folder / "ran").exists()) == (130, 130, False)
    assert re.search(
        "to start after x, which failed: worker-. on gpu01 exited with code 3", second.text
    )
    assert "to start after second, which was cancelled" in third.text
    refused = slurm.launch(*DETACHED, "--after=x", "--", "true", name="fourth").wait()
    assert (refused.code, "x has already ended (failed)" in refused.text) == (2, True)


@pytest.mark.parametrize("fate", ["moved", "its launcher stopped"])
def test_after_a_foreground_run_needs_proof_of_success(slurm, fate):
    first = slurm.launch(DETACHED[0], *slurm.probe("await_file('go'); sys.exit(3)"))
    slurm.wait_for_state("running")
    held = ("--after=x", "--slurm_arg=--hold")
    slurm.launch(*DETACHED, *held, "--", "touch", "ran", name="next").wait()
    if fate != "moved":
        first.process.suspend()
    (slurm.folder / "go").touch()
    wait_for(lambda: slurm.queue() in ([], ["PENDING"]), every=0.2)
    if fate == "moved":
        first.wait()
        slurm.path().rename(slurm.path(name="old"))
    slurm.run("scontrol", "release", slurm.view("next").job.job_id)
    assert (slurm.psboot("wait", "next").code, (slurm.folder / "ran").exists()) == (130, False)


def test_keywords_may_be_iterators(local):
    run_program(
        local,
        """
        grid = {"n": map(str, [1, 2])}
        run = psboot.submit(run_name="x", command=["touch", "{psboot.sweep.n}"], sweep=grid, **PLAIN)
        assert run.wait(timeout=60).state == "succeeded"
        """,
    )
    assert [(local.folder / name).exists() for name in "12"] == [True, True]


def test_swept_values_come_back_as_they_were_given_and_none_is_left_out(local):
    run_program(
        local,
        """
        grid = {"augment": [False], "lr": [0.1, None], "shape": [[64, 64]], "name": ["1"]}
        show = ["sh", "-c", 'echo "${KEY-unset}" "$@"', "-"]
        run = psboot.submit(run_name="x", command=show, sweep=grid, env={"KEY": None}, **PLAIN)
        expected = {"augment": False, "lr": 0.1, "shape": [64, 64], "name": "1"}
        assert [t.parameters for t in run.wait().trials] == [expected, {**expected, "lr": None}]
        assert run.logs(1) == "unset --augment=false --shape=64,64 --name=1\\n"
        """,
    )
    assert local.psboot("rerun", "x", "--run_name=y").code == 0
    assert local.status("y")["trials"][1]["parameters"]["lr"] is None
