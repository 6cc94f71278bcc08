"""Cancels, kills, preemptions and lost nodes stop a run in order, and leave no process behind."""

import contextlib
import shutil
import signal

import psutil
import pytest

from tests.lab.hosts import PREEMPTION, wait_for

TWO_BY_TWO = ("--num_nodes=2", "--workers_per_node=2")
# A worker's "save" needs an answer from the ps, which has a handler of its own that would exit.
SAVES = """
import socket
signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
host, port = json.loads(os.environ["TF_CONFIG"])["cluster"]["ps"][0].split(":")
if ROLE == "ps":
    server = socket.create_server(("", int(port)))
    mark("up")
    while True:
        server.accept()[0].sendall(b"!")

def save(number, _frame):
    signal.signal(number, signal.SIG_IGN)
    time.sleep(0.5)
    assert socket.create_connection((host, int(port))).recv(1) == b"!"
    mark("saved", number)
    sys.exit(0)

signal.signal(signal.SIGTERM, save)
signal.signal(signal.SIGUSR1, save)
mark("up")
forever()
"""
IGNORES_TERM = """
import subprocess
signal.signal(signal.SIGTERM, signal.SIG_IGN)
subprocess.run("setsid sleep 300 & sleep 300 &", shell=True)
mark("up")
forever()
"""


def start(host, body, *flags, tasks=5):
    run = host.launch(*flags, *host.probe(body))
    host.wait_for_marks("up", tasks)
    host.wait_for_state("running")
    return run


def assert_ended(host, state):
    host.wait_for_state("succeeded", "failed", "cancelled", "preempted", "timed_out")
    assert host.status()["state"] == state
    assert host.leftovers(10) == []
    if host.cluster:
        wait_for(lambda: not host.queue(), 30)


@pytest.mark.quick
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP, signal.SIGTERM])
def test_a_signal_to_the_launcher_cancels_the_run_and_lets_the_workers_save(host, number):
    run = start(host, SAVES, *TWO_BY_TWO)
    run.process.send_signal(number)

    assert run.wait().code == 130
    assert list(host.marks("saved").values()) == [signal.SIGTERM] * 4
    assert_ended(host, "cancelled")


@pytest.mark.parametrize("how", [(), ("--detach", "--max_requeues=3")])
def test_cancel_sends_the_stop_signal(slurm, how):
    run = start(slurm, SAVES, *TWO_BY_TWO, "--stop_signal=USR1", *how)

    assert slurm.psboot("cancel", "x") == (0, "psboot: x is cancelled\n")
    assert run.wait().code == (0 if how else 130)
    assert list(slurm.marks("saved").values()) == [signal.SIGUSR1] * 4
    assert_ended(slurm, "cancelled")
    assert slurm.psboot("cancel", "x") == (0, "psboot: x has already ended (cancelled)\n")


@pytest.mark.parametrize("how", [(), ("--detach", "--max_requeues=3")])
def test_the_ps_outlives_the_workers_when_slurm_signals_every_process(slurm, how):
    run = start(slurm, SAVES, *TWO_BY_TWO, *how)
    slurm.run("scancel", slurm.view().job.job_id)

    assert run.wait().code == (0 if how else 130)
    assert_ended(slurm, "cancelled")
    assert len(slurm.marks("saved")) == 4


def test_a_trainer_under_a_shell_gets_time_to_save(local):
    local.probe(SAVES)
    run = local.launch("--", "sh", "-c", "python task.py; true")
    local.wait_for_marks("up", 2)

    assert local.psboot("cancel", "x").code == 0
    assert run.wait().code == 130
    assert list(local.marks("saved")) == ["worker-0"]


def test_cancel_inside_an_allocation_keeps_the_allocation(slurm):
    slurm.probe(SAVES)
    script = "python -m psboot --run_name=x -- python task.py; echo $? > code; sleep 300"
    slurm.run("sbatch", "--gres=gpu:1", f"--wrap={script}")
    slurm.wait_for_marks("up", 2)

    assert slurm.psboot("cancel", "x").text == "psboot: x is cancelled\n"
    wait_for(lambda: (file := slurm.folder / "code").exists() and file.read_text() == "130\n")
    assert slurm.queue() == ["RUNNING"]


def test_a_launcher_killed_before_slurm_named_the_job(slurm):
    stalls = slurm.folder / "bin" / "srun"
    stalls.parent.mkdir()
    stalls.write_text(
        f'#!/bin/sh\ncase "$*" in *--test-only*) exec {shutil.which("srun")} "$@";; esac\n'
        "touch submitting; exec sleep 300\n"
    )
    stalls.chmod(0o755)
    run = slurm.launch("--", "true", PATH=f"{stalls.parent}:{slurm.env['PATH']}")
    wait_for((slurm.folder / "submitting").exists)
    run.process.kill()
    run.wait()

    assert slurm.leftovers(5) == []
    assert (slurm.status()["state"], slurm.status()["job_id"]) == ("cancelled", None)


@pytest.mark.parametrize(
    ("how", "code"), [("ctrl-c", 130), ("cancel", 130), ("detached", 0), ("kill", -signal.SIGKILL)]
)
def test_a_pending_run_leaves_the_queue(slurm, how, code):
    detach = ["--detach"] if how == "detached" else []
    run = slurm.launch("--slurm_arg=--begin=now+600", *detach, "--", "true")
    wait_for(lambda: slurm.view().job)
    if how in ("ctrl-c", "kill"):
        run.process.send_signal(signal.SIGINT if how == "ctrl-c" else signal.SIGKILL)
    else:
        assert slurm.psboot("cancel", "x").code == 0

    assert run.wait().code == code
    wait_for(lambda: not slurm.queue(), 30)
    assert slurm.status()["state"] == "cancelled"


def test_what_ignores_term_is_killed_after_the_grace(host):
    run = start(host, IGNORES_TERM, *TWO_BY_TWO, "--grace=1")
    run.process.send_signal(signal.SIGINT)

    assert run.wait().code == 130
    assert {task["exit_code"] for task in host.status()["tasks"]} == {-signal.SIGKILL}
    assert_ended(host, "cancelled")


def test_a_second_ctrl_c_kills_at_once(host):
    run = start(host, IGNORES_TERM, *TWO_BY_TWO, "--grace=1000")
    run.process.send_signal(signal.SIGINT)
    wait_for(lambda: "Ctrl-C again" in run.text)
    run.process.send_signal(signal.SIGINT)

    assert run.wait(30).code == 130
    assert_ended(host, "cancelled")


@pytest.mark.parametrize(
    ("body", "saves"), [(IGNORES_TERM, 0), (SAVES, 4)], ids=["ignores TERM", "saves"]
)
def test_a_killed_launcher_leaves_nothing(host, body, saves):
    run = start(host, body, *TWO_BY_TWO, "--grace=3")
    running = host.leftovers()
    assert sum(name.startswith("psboot-") for name in running) == 2  # The scratch folders.
    assert any("task.py" in command for command in running)
    run.process.kill()

    assert host.leftovers(30) == []
    assert len(host.marks("saved")) == saves
    assert not host.cluster or wait_for(lambda: not host.queue(), 30)
    assert host.status()["state"] == "cancelled"


@pytest.mark.parametrize("rank", [0, 1])
def test_a_killed_agent_is_named_and_leaves_no_orphans(host, rank):
    run = start(
        host, IGNORES_TERM, *TWO_BY_TWO, "--grace=1", "--max_restarts=1", "--node_timeout=60"
    )
    node, agent = sorted(host.agents().items())[rank]
    agent.kill()

    assert run.wait(40).code == 1
    assert f"root cause: node {node} was lost" in run.text
    assert host.status()["failure"]["node"] == node
    assert_ended(host, "failed")


@pytest.mark.parametrize("node", ["gpu01", "gpu03"])
def test_a_node_that_is_cut_off_is_named_and_stops_its_own_tasks(own_slurm, node):
    slurm = own_slurm("1,1,1")
    run = start(slurm, IGNORES_TERM, "--num_nodes=3", "--node_timeout=4", "--grace=1", tasks=4)
    slurm.set_link(node, "down")

    assert run.wait(60).code == 1
    assert f"root cause: node {node} was lost" in run.text
    assert slurm.leftovers(20) == []
    assert slurm.status()["failure"]["node"] == node
    assert "RUNNING" not in slurm.queue()


def test_a_pause_or_an_outage_shorter_than_the_timeout_loses_nothing(own_slurm):
    slurm = own_slurm("1,1")
    body = """
        from psboot import client
        mark("up")
        if TASK:
            await_file("resumed")
            client.progress(1)
        await_file("go" if TASK else "end")
        mark("leaving")
    """
    run = start(slurm, body, "--framework=plain", "--num_nodes=2", "--node_timeout=10", tasks=2)
    for node in ("gpu01", "gpu02"):
        agent = slurm.agents()[node]
        agent.suspend()
        with contextlib.suppress(TimeoutError):
            run.wait(3)
        agent.resume()
    # With no contact in between, the pauses and the outage would add up to the timeout.
    (slurm.folder / "resumed").touch()
    wait_for(lambda: slurm.view().progress)
    slurm.set_link("gpu02", "down")
    worker = slurm.process(slurm.view().tasks["worker-1"].pid)
    (slurm.folder / "go").touch()
    # The agent reports the exit over the dead link, and then gives up on that connection.
    wait_for(lambda: not psutil.pid_exists(worker.pid))
    with contextlib.suppress(TimeoutError):
        run.wait(4)
    slurm.set_link("gpu02", "up")
    (slurm.folder / "end").touch()

    assert run.wait().code == 0, run.text
    assert [task["state"] for task in slurm.status()["tasks"]] == ["succeeded"] * 2


def test_a_foreground_run_that_is_preempted(own_slurm):
    slurm = own_slurm("2,2", *PREEMPTION)
    run = start(slurm, SAVES, "--num_nodes=2")
    slurm.add_priority_partition()
    slurm.run("srun", "--partition=hi", "-N2", "--exclusive", "true")

    assert run.wait().code == 1
    assert "To go on, run the same command again, or: psboot resume x" in run.text
    assert len(slurm.marks("saved")) == 4
    assert_ended(slurm, "preempted")
