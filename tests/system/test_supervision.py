"""What holds for trials and clusters alike, and what becomes of a task's processes."""

import os
import uuid

import pytest

from tests.lab.hosts import wait_for

PLAIN = "--framework=plain"


def test_a_trial_that_exits_0_on_slurms_term_is_not_finished(own_slurm):
    slurm = own_slurm("4,4")
    script = '[ $1 = 0 ] && exit; trap "exit 0" TERM; touch up$1; sleep 99 & wait'
    grid = f"--sweep=n={','.join(map(str, range(17)))}"
    command = ("--", "sh", "-c", script, "-", "{psboot.sweep.n}")
    slurm.launch("-N2", "--jobs_per_gpu=2", "--detach", grid, *command).wait()
    wait_for(lambda: len(list(slurm.folder.glob("up*"))) == 16)

    slurm.run("scancel", slurm.status()["job_id"])

    assert slurm.wait_for_end().state == "cancelled"
    assert [trial["state"] for trial in slurm.status()["trials"]] == ["succeeded"] + [
        "stopped"
    ] * 16


def test_a_breakpoint_and_a_preload_hold_no_node_without_a_bound(slurm):
    (slurm.folder / "stuck.py").write_text("import time; time.sleep(999)")
    bounds = ("--detach", "--ready_timeout=8", "--gres=gpu:1", PLAIN)
    slurm.launch(*bounds, "--", "python", "-c", "breakpoint()").wait()
    slurm.launch(*bounds, "--preload=stuck", "--", "python", "-c", "pass", name="y").wait()

    failure = slurm.wait_for_end().failure
    assert (failure.kind, failure.role, failure.task) == ("hang", "worker", 0)
    assert "waited in breakpoint() for 8 s, and nobody attached" in failure.reason
    preloaded = slurm.wait_for_end("y")
    assert preloaded.state == "succeeded"
    assert any("the imports had not ended after 8 s" in note for note in preloaded.notes)


@pytest.mark.parametrize("first_line", ["", "from gevent import monkey; monkey.patch_all()"])
def test_the_hook_leaves_a_forked_child_as_plain_python_has_it(local, first_line):
    (local.folder / "train.py").write_text(f"""{first_line}
import os, time
if os.fork() == 0:
    time.sleep(0.01)
    os._exit(len(os.listdir("/proc/self/task")) - 1)
assert os.wait()[1] == 0
""")
    result = local.launch(PLAIN, "--", "python", "train.py").wait(60)

    assert result.code == 0, result.text
    assert local.path("logs", "worker-0.log").read_text() == ""


def test_stacks_reach_a_forked_child(local):
    probe = local.probe("""
        def loader():
            mark("up")
            await_file("go")
        os.wait() if os.fork() else loader()
    """)
    run = local.launch(PLAIN, *probe)
    local.wait_for_marks("up", 1)
    local.wait_for_state("running")

    stacks = local.psboot("stacks", "x").text
    (local.folder / "go").touch()

    assert "in loader" in stacks.partition("worker-0 (child 1):")[2]
    assert run.wait().code == 0


def test_daemons_of_setup_and_sidecars_outlive_a_restart_but_not_the_run(local):
    daemon = "setsid -f {} sh -c 'echo $$ >>daemons; exec sleep 99'"
    probe = local.probe("""
        await_file("daemons")
        while len(daemons := open("daemons").read().split()) < 3:
            time.sleep(0.01)
        mark(f"alive{ATTEMPT}", [os.path.exists(f"/proc/{pid}") for pid in daemons])
        sys.exit(ATTEMPT == 0)
    """)
    result = local.launch(
        PLAIN,
        "--max_restarts=1",
        f"--setup={daemon.format('')}; {daemon.format('env -i')}",
        f'--sidecar=agent=sh -c "{daemon.format("")}; sleep 99"',
        *probe,
    ).wait()

    assert result.code == 0, result.text
    assert local.marks("alive1") == {"worker-0": [True] * 3}
    assert local.leftovers(2) == []


def test_restarts_with_preload_leak_no_descriptor(local):
    run = local.launch(PLAIN, "--preload=json", *local.probe("mark(f'up{ATTEMPT}'); forever()"))
    counts = []
    for attempt in range(5):
        local.wait_for_marks(f"up{attempt}", 1)
        counts.append(local.agents()["local0"].num_fds())
        assert local.psboot("restart", "x").code == 0
    local.psboot("cancel", "x")

    assert run.wait().code == 130
    assert min(counts[-2:]) <= max(counts[:2]), counts


@pytest.mark.parametrize("ending", ["killed by psboot", "hung", "crashed"])
def test_a_restart_finds_no_shared_memory_of_the_last_attempt(local, ending):
    name = f"psboot-test-{uuid.uuid4().hex}"
    probe = local.probe(f"""
        from multiprocessing.shared_memory import SharedMemory
        if TASK == 1:
            await_marks("made")
            sys.exit(ATTEMPT == 0 and {ending == "killed by psboot"})
        signal.signal(signal.SIGTERM, lambda *_: None)
        block = SharedMemory({name!r}, create=True, size=8)
        mark("made")
        if ATTEMPT == 0:
            os.kill(os.getpid(), signal.SIGKILL) if {ending == "crashed"} else forever()
        block.unlink()
    """)
    flags = ("--workers_per_node=2", "--max_restarts=1", "--grace=0.2", "--hang_timeout=3")
    result = local.launch(PLAIN, *flags, *probe).wait()

    assert (result.code, local.status()["attempt"]) == (0, 1), result.text
    assert name not in os.listdir("/dev/shm")  # noqa: S108


def test_only_training_tasks_give_the_run_its_progress(local):
    report = "import sys; from psboot import client; client.progress(7, 10); open('told', 'w')"
    probe = local.probe("""
        from psboot import client
        await_file("told")
        client.progress(1000, 5000)
    """)

    assert local.launch(PLAIN, f'--sidecar=score=python -c "{report}"', *probe).wait().code == 0
    assert (local.view().progress.task, local.view().progress.step) == ("worker-0", 1000)


def test_a_slow_evaluator_gets_term_before_it_is_killed(local):
    probe = local.probe("""
        if ROLE == "evaluator":
            signal.signal(signal.SIGTERM, lambda *_: (mark("flushed"), sys.exit()))
            mark("up")
            forever()
        await_marks("up")
    """)

    assert local.launch(PLAIN, "--evaluator", "--grace=2", *probe).wait().code == 0
    assert list(local.marks("flushed")) == ["evaluator-0"]
