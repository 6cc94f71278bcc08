"""A run releases its nodes, whatever state the launcher, the disk, Slurm or psboot is in."""

import shlex
import signal

import pytest

from tests.lab.hosts import pids_named, wait_for

PLAIN = "--framework=plain"
SHORT_RPC_TIMEOUT = ("--conf", "MessageTimeout=2")
FLOOD = """
mark("up")
await_file("go")
for _ in range(40):
    print("x" * 100_000)
    time.sleep(0.1)
"""


def test_a_stopped_launcher_keeps_no_nodes_and_catches_up(slurm):
    run = slurm.launch(PLAIN, *slurm.probe(FLOOD))
    slurm.wait_for_state("running")
    run.process.suspend()
    (slurm.folder / "go").touch()

    wait_for(lambda: not slurm.queue(), 60, every=0.2)
    assert slurm.status()["state"] == "succeeded"
    run.resume()
    assert run.wait().code == 0
    assert "x succeeded" in run.text
    assert [task["state"] for task in slurm.status()["tasks"]] == ["succeeded"] * 2


def test_a_stopped_launcher_keeps_no_nodes_when_one_is_cut_off(own_slurm):
    slurm = own_slurm("0,0")
    run = slurm.launch(PLAIN, "--num_nodes=2", "--node_timeout=3", "--", "sleep", "300")
    slurm.wait_for_state("running")
    run.process.suspend()
    slurm.set_link("gpu02", "down")

    wait_for(lambda: "RUNNING" not in slurm.queue(), 60, every=0.2)
    run.resume()
    assert run.wait().code == 1
    assert "root cause: node gpu02 was lost" in run.text


def test_cancel_with_a_stopped_launcher(host):
    run = host.launch(PLAIN, "--", "sleep", "300")
    host.wait_for_state("running")
    assert len(host.agents()) == 1
    run.process.suspend()
    assert host.psboot("cancel", "x") == (0, "psboot: x is cancelled\n")
    wait_for(lambda: not host.agents())


def test_cancel_with_a_launcher_that_nobody_reads(slurm):
    launch = ["psboot", "--run_name=x", PLAIN, *slurm.probe(FLOOD + "mark('full'); forever()")]
    (slurm.folder / "go").touch()
    slurm.start("sh", "-c", f"{shlex.join(launch)} | sleep 300")
    slurm.wait_for_marks("full", 2)
    assert slurm.psboot("cancel", "x") == (0, "psboot: x is cancelled\n")
    wait_for(lambda: not slurm.queue(), 30)
    assert slurm.launch(PLAIN, "--", "true").wait().code == 0


@pytest.mark.parametrize(
    "damage",
    [
        "echo garbage > events.jsonl",
        "rm events.jsonl; mkdir events.jsonl",
        "echo { > settings.json",
        "mount --bind -o ro events.jsonl events.jsonl",
    ],
)
@pytest.mark.parametrize("how", ["--detach", "--backend=local"])
def test_cancel_works_with_a_damaged_meta_folder(own_slurm, how, damage):
    slurm = own_slurm("0")
    slurm.launch(PLAIN, how, "--", "sleep", "300")
    slurm.wait_for_state("running")
    assert len(slurm.agents()) == 1
    assert slurm.run("sh", "-c", f"cd runs/x/meta; {damage}").code == 0
    result = slurm.psboot("cancel", "x")
    assert (result.code, result.text.count("\n")) == (0, 1), result.text
    wait_for(lambda: not slurm.agents() and not slurm.queue(), 30)


def test_cancel_reports_an_unreachable_slurm_and_the_run_still_stops(own_slurm):
    slurm = own_slurm("0", *SHORT_RPC_TIMEOUT)
    slurm.launch(PLAIN, "--detach", "--", "sleep", "300").wait()
    slurm.wait_for_state("running")
    slurm.stop_controller()
    result = slurm.psboot("cancel", "x")
    assert (result.code, "Slurm cannot be reached" in result.text) == (1, True)
    assert slurm.wait_for_end().state == "cancelled"


def test_a_requeue_waits_for_the_controller(own_slurm):
    slurm = own_slurm("0,0,0", *SHORT_RPC_TIMEOUT)
    flags = (PLAIN, "--detach", "--num_nodes=2", "--max_requeues=1")
    slurm.launch(*flags, *slurm.probe("ATTEMPT or forever()")).wait()
    slurm.wait_for_state("running")
    slurm.stop_controller()
    slurm.agents()["gpu02"].kill()
    scontrol_pids = set()

    def has_tried_three_times():
        scontrol_pids.update(pids_named(slurm.processes(), "scontrol"))
        return len(scontrol_pids) >= 3

    wait_for(has_tried_three_times, every=0.2)
    slurm.start_controller()
    assert (slurm.wait_for_end().state, slurm.view().attempt) == ("succeeded", 1)


@pytest.mark.parametrize(
    "victim",
    [
        "psboot.coordinator.cluster_policy.ClusterPolicy.receive",
        "psboot.backends.identity.find_hosts",
        "psboot.agent.processes.output.Output._take",
        "psboot.hardware.gpu_sampler.GpuSampler._sample",
    ],
)
def test_an_internal_error_ends_the_run_with_its_traceback(slurm, victim):
    (slurm.folder / "sitecustomize.py").write_text(
        "import pkgutil, sys\n"
        "if 'node' in sys.orig_argv:\n"
        f"    owner, _, name = {victim!r}.rpartition('.')\n"
        "    setattr(pkgutil.resolve_name(owner), name, lambda *_: 1 / 0)\n"
    )
    command = ("--", "sh", "-c", "echo up; sleep 300")
    result = slurm.launch(PLAIN, *command, PYTHONPATH=str(slurm.folder)).wait(60)
    assert result.code == 1
    (log,) = slurm.path("logs").glob("x_gpu01_*.err")
    assert "ZeroDivisionError" in log.read_text()
    assert slurm.leftovers(10) == []


@pytest.mark.parametrize("preload", ["", "json"])
def test_a_slot_is_reused_only_when_the_last_trials_processes_are_gone(local, preload):
    probe = local.probe("""
        import fcntl
        lock = open("lock", "w")
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.fork() == 0:
            os.setsid()
            os.close(1), os.close(2)
            ballast = b"x" * 50_000_000  # Slow to die.
            mark("escaped")
            forever()
        await_marks("escaped", TASK + 1)
    """)
    result = local.launch("--sweep=a=1,2,3,4,5,6", f"--preload={preload}", *probe).wait()
    assert result.code == 0, result.text


def test_of_the_workers_that_outlast_the_chief_only_the_one_that_waits_is_stopped(local, driver):
    probe = local.probe("""
        import itertools
        while NAME == "worker-1":
            print(time.strftime("%F %T"), "Waiting for model to be ready")
            time.sleep(1)
        signal.signal(signal.SIGUSR1, lambda *_: sys.exit(0))
        while NAME == "worker-2":
            began = time.process_time()
            while time.process_time() < began + 0.02:
                pass
            time.sleep(0.2)
        for batch in itertools.count() if NAME == "worker-3" else ():
            print("scored batch", batch)
            time.sleep(1)
        NAME == "worker-0" or forever()
    """)
    # The stand-in driver's card 1 is idle. The waiting worker shares a busy one with the last.
    env = {**driver, "CUDA_VISIBLE_DEVICES": "0,2,1,1,2", "FAKE_NVML_IDLE": "1"}
    run = local.launch(*probe, **env)
    local.wait_for_state("running")
    wait_for(lambda: local.view().tasks["worker-1"].state == "stopped", every=0.5)
    for number in (2, 3, 4):
        local.process(local.view().tasks[f"worker-{number}"].pid).send_signal(signal.SIGUSR1)

    assert run.wait().code == 0
    assert "stopping worker-1: idle for a minute after the chief succeeded" in run.text
    assert [task["state"] for task in local.status()["tasks"][-3:]] == ["succeeded"] * 3


def test_no_process_changes_its_environment_once_it_has_a_thread(slurm):
    """setenv moves the array that a getenv in another thread is reading, which is a segfault."""
    (slurm.folder / "sitecustomize.py").write_text(
        "import sys, threading\n"
        "start, started = threading.Thread.start, []\n"
        "threading.Thread.start = lambda self: started.append(1) or start(self)\n"
        "def note(event, _):\n"
        "    if event in ('os.putenv', 'os.unsetenv'):\n"
        "        open('late' if started else 'early', 'w').close()\n"
        "sys.addaudithook(note)\n"
    )
    flags = ("--num_nodes=2", "--framework=plain", "--", "true")

    assert slurm.launch(*flags, PYTHONPATH=str(slurm.folder)).wait().code == 0
    assert [(slurm.folder / name).exists() for name in ("early", "late")] == [True, False]
