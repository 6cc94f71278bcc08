"""Controlling a live run with `restart`, `--hold`, `stacks`, `exec` and `attach`."""

import os
import stat
import sys
from pathlib import Path

import pytest

from tests.lab.hosts import wait_for
from tests.lab.terminal import Terminal

PLAIN = "--framework=plain"
NOBODY = 65534
# The path is relative, since pytest's own folders above it are closed to other users anyway.
CONNECT = """
import os, socket, sys
uid, folder, path = sys.argv[1:]
os.chdir(folder)
os.setuid(int(uid))
os.stat(os.path.dirname(path))
try:
    socket.socket(socket.AF_UNIX).connect(path)
    print("connected")
except PermissionError:
    print("PermissionError")
"""


def test_restart_picks_up_edited_code_in_the_same_job_under_snapshot_and_preload(host):
    (host.folder / ".gitignore").write_text("tmp\n")
    (host.folder / "model.py").write_text("def step(): raise ValueError('typo')")
    probe = host.probe("""
        import model
        signal.signal(signal.SIGTERM, lambda *_: (mark("saved"), sys.exit()))
        mark(f"step{ATTEMPT}", model.step())
        forever() if ATTEMPT == 1 else None
    """)
    run = host.launch(
        "--num_nodes=2",
        PLAIN,
        "--workers_per_node=1",
        "--hold=99",
        "--snapshot",
        "--preload=model",
        *probe,
    )
    wait_for(lambda: "keeping the nodes for 99 s" in run.text)
    held = host.status()
    assert "ValueError: typo" in held["failure"]["last_lines"]
    assert host.psboot("exec", "x", "--", "cat", "model.py").text.endswith("('typo')")

    for attempt in (1, 2):
        (host.folder / "model.py").write_text(f"def step(): return {attempt}")
        assert (
            host.psboot("restart", "x").text == f"psboot: x has restarted, as attempt {attempt}\n"
        )
        assert list(host.wait_for_marks(f"step{attempt}", 2).values()) == [attempt] * 2

    assert run.wait().code == 0, run.text
    status = host.status()
    assert (status["job_id"], status["failure"]) == (held["job_id"], None)
    assert status["seconds"]["recovering"] > 0
    assert len(host.marks("saved")) == 2
    assert "has already ended" in host.psboot("restart", "x").text


def test_a_hold_that_runs_out_ends_with_the_failure(local):
    result = local.launch(PLAIN, "--hold=0.5", "--", "sh", "-c", "exit 3").wait()

    assert (result.code, local.status()["failure"]["exit_code"]) == (1, 3)
    assert "keeping the nodes" in result.text
    assert "root cause: worker-0 on local0 exited with code 3" in result.text


def test_a_restart_runs_a_sweeps_failed_trials_again(local):
    probe = local.probe("mark(f'ran{ATTEMPT}'); sys.exit(TASK and not os.path.exists('mended'))")
    run = local.launch("--sweep=n=0,1", "--hold=99", *probe)
    wait_for(lambda: "keeping the nodes" in run.text)
    (local.folder / "mended").touch()

    assert local.psboot("restart", "x").code == 0
    assert run.wait().code == 0, run.text
    assert list(local.marks("ran1")) == ["trial-1"]


@pytest.mark.quick
@pytest.mark.parametrize("preload", ["", "json"])
def test_stacks_triggers_no_signal_handler_and_lists_the_rarest_stack_first(host, preload):
    probe = host.probe("""
        import ctypes
        def slow_loader():
            await_file("go")
        def all_reduce():
            mark("up")
            os.read(os.open("pipe", os.O_RDWR), 1)
        if TASK == 1:  # This task never releases the GIL.
            mark("up")
            ctypes.PyDLL(None).read(os.open("pipe", os.O_RDWR), ctypes.create_string_buffer(1), 1)
            sys.exit()
        for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
            signal.signal(number, lambda *_: mark("signalled"))
        (mark("up"), slow_loader()) if TASK == 3 else all_reduce()
    """)
    os.mkfifo(host.folder / "pipe")
    run = host.launch(
        "--num_nodes=2", PLAIN, "--workers_per_node=2", f"--preload={preload}", *probe
    )
    host.wait_for_marks("up", 4)
    host.wait_for_state("running")

    groups = host.psboot("stacks", "x").text.split("\n\n")
    one = host.psboot("stacks", "x", "--task=3").text
    (host.folder / "go").touch()
    (host.folder / "pipe").write_text("abc")

    assert [group.split("\n")[0] for group in groups] == [
        "worker-1:",
        "worker-3:",
        "worker-0, worker-2:",
    ]
    assert [
        "task.py" in groups[0],
        "in slow_loader" in groups[1],
        "in all_reduce" in groups[2],
    ] == [True] * 3
    assert ("slow_loader" in one, "all_reduce" in one) == (True, False)
    assert run.wait().code == 0
    assert host.marks("signalled") == {}


@pytest.mark.quick
def test_the_users_own_sitecustomize_still_runs(local):
    (local.folder / "own").mkdir()
    (local.folder / "own" / "sitecustomize.py").write_text("MINE = 1")
    probe = local.probe(
        "import sitecustomize; mark('seen', [sitecustomize.MINE, 'hook' in str(sys.path)])"
    )

    assert local.launch(PLAIN, "--env=PYTHONPATH=own", *probe).wait().code == 0
    assert local.marks("seen") == {"worker-0": [1, False]}


@pytest.mark.quick
def test_exec_and_attach_in_a_terminal(host):
    probe = host.probe("""
        answer = 41
        if TASK == 1:
            breakpoint()
            mark("answer", answer)
        await_marks("answer")
    """)
    run = host.launch(
        "--num_nodes=2",
        PLAIN,
        "--workers_per_node=1",
        "--hang_timeout=1",
        "--env=NOTE=n{psboot.rank}",
        *probe,
    )
    wait_for(lambda: "worker-1 waits in breakpoint()" in run.text)
    assert [task["state"] for task in host.status()["tasks"]] == ["running", "paused"]
    assert host.psboot("exec", "x", "--", "sh", "-c", "exit 7").code == 7

    shell = Terminal(host, "psboot", "exec", "x", "--task=worker-1")
    shell.type("test -t 0 && echo $NOTE-$PSBOOT_NODE; sleep 2; exit\n")
    shell.expect("n1-gpu02" if host.cluster else "n1-local1")
    assert shell.process.wait(60) == 0

    for keys in ("\x04", "c\n"):  # Ctrl-D detaches and leaves the task paused.
        prompt = Terminal(host, "psboot", "attach", "x")
        prompt.expect("(Pdb) ")
        prompt.type("answer += 1; print('now', answer)\n")
        prompt.expect("now 4")
        prompt.expect("(Pdb) ")
        prompt.type(keys)
        assert prompt.process.wait(60) == 0

    assert run.wait().code == 0, run.text
    assert host.marks("answer") == {"worker-1": 43}


def test_live_control_works_when_the_login_host_reaches_only_slurmd(own_slurm):
    slurm = own_slurm("1,1")
    # From the login host, only Slurm's ports can be reached.
    for rule in ("ipproto tcp dport 2000-6800", "ipproto tcp dport 6900-32000"):
        assert slurm.run("ip", "rule", "add", "iif", "lo", *rule.split(), "prohibit").code == 0
    slurm.launch(
        "--num_nodes=2", PLAIN, "--detach", *slurm.probe("print('up', ATTEMPT); forever()")
    ).wait()
    slurm.wait_for_state("running")
    watch = slurm.start("psboot", "status", "x", "--watch")

    assert slurm.psboot("restart", "x").code == 0
    wait_for(lambda: "in forever" in slurm.psboot("stacks", "x").text)
    wait_for(lambda: "up 1" in watch.text)


def test_only_the_owner_can_read_the_key_or_use_the_control_socket(slurm):
    # With umask 0, the socket itself is open to all, so only psboot's own modes protect it.
    launch = ("psboot", "--run_name=x", PLAIN, "--detach", "--", "sleep", "300")
    assert slurm.run("sh", "-c", 'umask 0; exec "$@"', "-", *launch).code == 0
    scratch = Path(slurm.wait_for_state("running").launch.nodes["gpu01"].scratch)
    scratch.parent.chmod(0o755)

    def connect_as(uid):
        return slurm.run(sys.executable, "-c", CONNECT, uid, scratch.parent, f"{scratch.name}/door")

    assert stat.S_IMODE(slurm.path("meta", "credentials.pem").stat().st_mode) == 0o600
    assert stat.S_IMODE(scratch.stat().st_mode) == 0o700
    assert connect_as(os.geteuid()) == (0, "connected\n")
    assert connect_as(NOBODY) == (0, "PermissionError\n")
