"""A signal reaches each trainer exactly once, while its child processes are still alive."""

import os
import shutil
import signal

import pytest

from tests.lab.hosts import pids_named, wait_for

PLAIN = "--framework=plain"
WITH_LOADERS = """
import torch
stop = []
loader = torch.utils.data.DataLoader(range(10**9), num_workers=2, sampler=range(10**9))
batches = iter(loader)
next(batches)
signal.signal(signal.SIGTERM, lambda *_: stop.append(1))
mark("up")
while not stop:
    next(batches)
    time.sleep(0.01)
for _ in range(50):  # The epoch's end, for which the loaders must live.
    next(batches)
    time.sleep(0.01)
print("saving")
mark("saved", len(stop))
"""
WRAPPERS = {
    "bare": "exec python task.py",
    "sh": "python task.py; touch next",
    "pipe": "python task.py | tee copy",
    "timeout": "exec timeout 300 python task.py",
    "uv": "exec uv run --offline --no-project sh -c 'python task.py; touch next'",
    "conda": "exec conda run --prefix $CONDA_ROOT $VENV/bin/python task.py",
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_data_loader_lives_until_the_save(local, wrapper):
    env = {"VENV": os.path.dirname(os.path.dirname(shutil.which("python", path=local.env["PATH"])))}
    if wrapper == "conda":
        if not (conda := shutil.which("conda")):
            (pytest.fail if os.environ.get("CI") else pytest.skip)("needs conda on PATH")
        env["CONDA_ROOT"] = os.path.dirname(os.path.dirname(os.path.realpath(conda)))
    local.probe(WITH_LOADERS)
    run = local.launch(PLAIN, "--", "sh", "-c", WRAPPERS[wrapper], **env)
    wait_for(lambda: local.marks("up") or run.popen.poll() is not None)
    local.psboot("cancel", "x")

    assert run.wait().code == 130, run.text
    assert local.marks("saved") == {"worker-0": 1}
    assert "saving\n" in local.path("logs", "worker-0.log").read_text()
    assert not (local.folder / "next").exists()
    assert local.leftovers(2) == []


def test_the_ranks_of_a_parent_without_a_handler_save(local):
    probe = local.probe("""
        import multiprocessing
        def rank():
            signal.signal(signal.SIGTERM, lambda *_: mark("saved", os.getppid() == parent) or sys.exit())
            mark("up")
            forever()
        parent = os.getpid()
        multiprocessing.Process(target=rank).start()
    """)
    run = local.launch(PLAIN, *probe)
    local.wait_for_marks("up", 1)
    run.process.terminate()
    assert (run.wait().code, local.marks("saved")) == (130, {"worker-0": True})


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_ranks_save_when_their_parent_does_not_forward_the_signal(local, name):
    probe = local.probe(f"""
        import multiprocessing
        def rank():
            signal.signal(signal.{name}, lambda *_: mark("saved") or sys.exit())
            mark("up")
            forever()
        signal.signal(signal.SIGTERM, lambda *_: None)
        multiprocessing.Process(target=rank).start()
    """)
    run = local.launch(PLAIN, f"--stop_signal={name}", "--grace=6", *probe)
    local.wait_for_marks("up", 1)
    run.process.terminate()
    assert (run.wait().code, list(local.marks("saved"))) == (130, ["worker-0"])


@pytest.mark.parametrize(
    "script",
    [
        "trap 'cp ckpt kept' EXIT; python task.py; touch next",
        "python task.py | while read line; do echo $line > kept; done; touch next",
    ],
    ids=["an EXIT trap", "a reader"],
)
def test_a_wrapping_shell_cleans_up_after_the_trainer_has_saved(local, script):
    local.probe("""
        def save(*_):
            time.sleep(0.5)
            open("ckpt", "w").write("saved\\n")
            print("saved")
            sys.exit()
        signal.signal(signal.SIGTERM, save)
        mark("up")
        forever()
    """)
    run = local.launch(PLAIN, "--", "bash", "-c", script)
    local.wait_for_marks("up", 1)
    run.process.terminate()
    assert (run.wait().code, (local.folder / "kept").read_text()) == (130, "saved\n")
    assert not (local.folder / "next").exists()


@pytest.mark.parametrize(
    "script",
    [
        "trap 'echo bye' EXIT; python task.py; echo done",
        "python task.py & trap 'sleep 0.1; kill -USR1 $!' USR1; wait; wait",
    ],
    ids=["an EXIT trap", "a trap that forwards"],
)
def test_a_user_signal_reaches_a_trainer_under_a_shell_once(local, script):
    local.probe("""
        got = []
        signal.signal(signal.SIGUSR1, lambda *_: got.append(1))
        mark("up")
        while not got:
            time.sleep(0.01)
        time.sleep(0.5)  # Leaves time for a duplicate signal to arrive.
        mark("total", len(got))
    """)
    run = local.launch(PLAIN, "--", "bash", "-c", script)
    local.wait_for_marks("up", 1)
    run.process.send_signal(signal.SIGUSR1)
    assert (run.wait().code, local.marks("total")) == (0, {"worker-0": 1})


def test_what_a_shells_trap_starts_is_left_to_finish(local):
    script = "trap 'sleep 2 && touch saved; exit' TERM; touch up; sleep 300"
    run = local.launch(PLAIN, "--", "sh", "-c", script)
    wait_for((local.folder / "up").exists)
    run.process.terminate()
    assert (run.wait().code, (local.folder / "saved").exists()) == (130, True)


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGUSR2])
def test_a_user_signal_reaches_each_trainer_once_however_it_is_sent(slurm, number):
    probe = slurm.probe(f"""
        got = []
        if ROLE == "worker":
            signal.signal({number:d}, lambda *_: got.append(1) or mark(f"got{{len(got)}}"))
        mark("up")
        await_file("go")
        mark("total", len(got))
        ROLE == "ps" and forever()
    """)
    run = slurm.launch("--num_nodes=2", "--gres=gpu:1", "--preload=json", *probe)
    slurm.wait_for_marks("up", 3)
    job = slurm.wait_for_state("running").job.job_id

    run.process.send_signal(number)
    slurm.wait_for_marks("got1", 2)
    for agent in slurm.agents().values():  # As a site that tracks processes by cgroup does.
        agent.send_signal(number)
    slurm.wait_for_marks("got2", 2)
    (signal_probe,) = pids_named(slurm.agents()["gpu02"].children(), "cat")
    slurm.run("scancel", f"--signal={number:d}", job)  # In the lab, this reaches every process.
    slurm.wait_for_marks("got3", 2)
    wait_for(lambda: signal_probe not in [p.pid for p in slurm.agents()["gpu02"].children()])
    (slurm.folder / "go").touch()

    assert run.wait().code == 0, run.text
    assert [slurm.marks("total")[f"worker-{n}"] for n in (0, 1)] == [3, 3]


@pytest.mark.parametrize("how", [(), ("--detach",)])
def test_a_suspended_job_is_neither_lost_nor_hung(own_slurm, how):
    slurm = own_slurm("0,0")
    probe = slurm.probe("while not os.path.exists('go'): print(flush=True); time.sleep(0.2)")
    run = slurm.launch(PLAIN, "--num_nodes=2", "--node_timeout=3", "--hang_timeout=3", *how, *probe)
    job = slurm.wait_for_state("running").job.job_id
    slurm.run("scontrol", "suspend", job)
    wait_for(lambda: slurm.queue() == ["SUSPENDED"], 30, every=0.2)
    slurm.run("sleep", 10)  # The suspension must outlast both timeouts.
    slurm.run("scontrol", "resume", job)
    log = slurm.path("logs", "worker-1.log")
    resumed_at = log.stat().st_size
    wait_for(lambda: log.stat().st_size > resumed_at + 20 or not slurm.view().live)
    (slurm.folder / "go").touch()

    assert run.wait().code == 0, run.text
    assert slurm.wait_for_end().state == "succeeded"
