"""psboot names the true root cause when the order of exits would point to another."""

import json

import pytest

from tests.lab.hosts import wait_for

PLAIN = "--framework=plain"


@pytest.mark.parametrize(
    "victims_error",
    ["ConnectionResetError('Connection reset by peer')", "ValueError('short read')"],
)
def test_the_first_task_to_raise_is_blamed_even_if_it_exits_last(local, victims_error):
    probe = local.probe(f"""
        import atexit
        if TASK == 1:
            signal.signal(signal.SIGTERM, lambda *_: os._exit(1))
            atexit.register(lambda: mark("closed") or forever())
            raise KeyError("the true cause")
        await_marks("closed")
        time.sleep(0.1)  # An error is timed when its agent reads it, which may lag.
        raise {victims_error}
    """)
    result = local.launch(PLAIN, "--num_nodes=2", *probe).wait()
    assert "root cause: worker-1 on local1 raised an error, and was slow to exit" in result.text
    status = local.status()
    assert status["failure"]["last_lines"][-1] == "KeyError: 'the true cause'"
    assert (status["failure"]["followers"], status["tasks"][1]["state"]) == (1, "failed")


def test_an_error_that_a_task_survived_takes_no_blame(local):
    probe = local.probe("""
        import traceback
        if TASK == 1:
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
            try:
                1 / 0
            except ZeroDivisionError:
                traceback.print_exc()
            print("skipped a batch")
            mark("going on")
            forever()
        await_marks("going on")
        raise KeyError("the true cause")
    """)
    assert "root cause: worker-0" in local.launch(PLAIN, "--num_nodes=2", *probe).wait().text


@pytest.mark.parametrize(
    ("effect", "message"),
    [
        ("raise ConnectionResetError", "root cause: worker-1 on local1 left early, with code 0"),
        ("forever()", "after worker-1 on local1 had left with code 0"),
    ],
)
def test_a_worker_that_left_early_is_named(local, effect, message):
    probe = local.probe(f"if TASK == 0:\n    await_file('go')\n    {effect}")
    run = local.launch(PLAIN, "--num_nodes=2", "--hang_timeout=6", *probe)
    wait_for(lambda: "only worker-0 is still running" in run.text)
    (local.folder / "go").touch()
    assert (run.wait().code, message in run.text) == (1, True), run.text


def test_a_ps_that_ends_early_is_mentioned_at_once(local):
    run = local.launch(*local.probe("ROLE == 'ps' or forever()"))
    wait_for(lambda: "ps-0 on local0 exited with code 0" in run.text, 30)
    assert local.status()["state"] == "running"


@pytest.mark.parametrize("node", ["gpu01", "gpu02"])
def test_a_node_that_is_set_down_is_named(own_slurm, node):
    slurm = own_slurm("0,0")
    run = slurm.launch(PLAIN, "--num_nodes=2", "--", "sleep", "300")
    slurm.wait_for_state("running")
    slurm.set_down(node)
    assert run.wait(60).code == 1
    assert f"root cause: node {node} was lost: Slurm set it DOWN" in run.text
    assert slurm.status()["failure"]["node"] == node


def test_a_gpu_that_falls_off_the_bus_is_named(local, driver):
    env = {**driver, "CUDA_VISIBLE_DEVICES": "0,1", "FAKE_NVML_LOST": str(local.folder / "lost")}
    probe = local.probe("await_file('go'); sys.exit(1) if TASK else forever()")
    run = local.launch(PLAIN, "--gpu_log_interval=0.05", *probe, **env)
    local.wait_for_state("running")
    (local.folder / "lost").touch()
    wait_for(lambda: "GPU 1 of local0 is lost" in run.text)
    (local.folder / "go").touch()

    assert "worker-1 on local0 exited with code 1, and its GPU 1 is lost" in run.wait().text
    assert "1 GPU fell off the bus: local0:1" in run.text
    samples = local.path("gpu", "local0.jsonl").read_text().splitlines()
    assert [json.loads(line)["lost"] for line in samples[-2:]] == [False, True]


def test_a_carriage_return_ends_the_ready_line(local):
    probe = local.probe(r"TASK and (os.write(1, b'\r10%\rready\r'), await_marks('c')); mark('c')")
    flags = ("--num_nodes=2", "--synchronous", "--ready=log:^ready$", "--ready_timeout=20")
    assert local.launch(PLAIN, *flags, *probe).wait().code == 0


def test_a_bad_gpu_is_set_aside_and_its_trials_run_elsewhere(slurm):
    script = "[ $PSBOOT_NODE$PSBOOT_GPU != gpu021 ] && sleep 0.3 && [ $PSBOOT_TASK != 9 ]"
    grid = f"--sweep=n={','.join(map(str, range(20)))}"
    result = slurm.launch("--num_nodes=2", grid, "--", "sh", "-c", script).wait()
    assert "GPU 1 of gpu02 is set aside, and its trials run elsewhere" in result.text
    status = slurm.status()
    assert [task["task"] for task in status["tasks"] if task["state"] != "succeeded"] == [9]
    assert (result.code, status["failure"]["task"]) == (1, 9)
