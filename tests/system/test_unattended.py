"""Real trainers finish by themselves, through time limits and faults of every kind."""

import json
import re
import signal

import pytest

from tests.lab.hosts import ON_CUE, REPOSITORY, wait_for

CHAIN = ("--unattended", "-N2", *ON_CUE, "--node_timeout=10", "--grace=10")
# This runs at the start of each task, so that the trainer's script stays as it is.
FAULTS = """
import os, signal, time

def hang(*_):
    while True:
        print("no answer from the data server; trying again")
        time.sleep(0.5)

def meet_bad_gpu(*_):
    if os.path.exists("broken-" + os.environ.get("PSBOOT_NODE", "")):
        print("RuntimeError: CUDA error: uncorrectable ECC error encountered")
        os._exit(1)

signal.signal(signal.SIGRTMIN, hang)
signal.signal(signal.SIGRTMIN + 1, meet_bad_gpu)
meet_bad_gpu()
"""


def reach_time_limit(slurm, view):
    slurm.reach_time_limit(view.attempt)


def lose_first_node(slurm, view):
    slurm.lose_node(view.launch.event.nodes[0])


def hang_and_keep_talking(slurm, view):
    slurm.process(view.tasks["worker-1"].pid).send_signal(signal.SIGRTMIN)


def break_a_gpu(slurm, view):
    (slurm.folder / f"broken-{view.tasks['worker-1'].task.node}").touch()
    slurm.process(view.tasks["worker-1"].pid).send_signal(signal.SIGRTMIN + 1)
    wait_for(lambda: slurm.view().requeues > view.requeues)


def kill_while(is_saving):
    def kill(slurm, view):
        writer = slurm.process(view.tasks["worker-0"].pid)

        def is_caught():
            if not is_saving():
                return False
            writer.suspend()
            wait_for(lambda: writer.status() == "stopped", every=0.001)
            return is_saving() or writer.resume()

        wait_for(is_caught, every=0.001)
        writer.kill()

    return kill


def go_through(slurm, saved_step, *faults):
    """Cause each fault once the run has saved again after the one before, and return its status."""
    attempt = 0
    for fault in faults:
        slurm.wait_for_state("running", attempt=attempt)
        wait_for(lambda before=saved_step(): saved_step() > before, 200)  # noqa: B008
        view = slurm.view()
        fault(slurm, view)
        attempt = view.attempt + 1
    slurm.wait_for_end()
    status = slurm.status()

    assert status["state"] == "succeeded", status["failure"]
    assert len({job["job_id"] for job in status["jobs"]}) == 4
    wait_for(lambda: not {"PENDING", "RUNNING"} & set(slurm.queue()), every=0.2)
    return status


def test_the_reference_trainer(own_slurm, lean):
    slurm = own_slurm("1,1,1", "--job-submit", "job.requeue = 0")
    training = ("--synchronous", "--hidden_units=4000", "--max_steps=400", "--save_steps=20")
    assert slurm.launch(*CHAIN, *training, **lean).wait().code == 0
    train = slurm.path("train")

    def saved_step():
        listed = (train / "checkpoint").read_text() if (train / "checkpoint").exists() else ""
        return max(map(int, re.findall(r"ckpt-(\d+)", listed)), default=0)

    kill = kill_while(lambda: any(train.glob("model.*tempstate*")))
    status = go_through(
        slurm, saved_step, reach_time_limit, kill, lose_first_node, reach_time_limit
    )
    assert (status["jobs"][1]["nodes"][0] in status["jobs"][2]["nodes"], status["alerts"]) == (
        False,
        [],
    )
    trained = slurm.result()
    assert (trained["global_step"], trained["test_accuracy"] >= 0.95) == (400, True)
    assert slurm.path("logs", "worker-0.log").read_text().count("resuming from step") == 4


@pytest.mark.timeout(700)
def test_a_hugging_face_trainer(own_slurm):
    slurm = own_slurm("1,1,1", "--job-submit", "job.requeue = 0")
    resuming = (
        "--checkpoint=out/checkpoint-*",
        "--resume_arg=--resume_from_checkpoint={psboot.checkpoint}",
    )
    script = ("python", REPOSITORY / "examples" / "hf_trainer.py", "--output_dir=out", "--use_cpu")
    training = ("--max_steps=500", "--save_steps=20", "--learning_rate=0.01", "--logging_steps=5")
    flags = (
        *CHAIN,
        "--framework=torch",
        "--hang_timeout=auto:25",
        "--env=PYTHONPATH=faults",
        *resuming,
    )
    (slurm.folder / "faults").mkdir()
    (slurm.folder / "faults" / "sitecustomize.py").write_text(FAULTS)
    assert slurm.launch(*flags, "--", *script, *training).wait().code == 0
    out = slurm.folder / "out"

    def highest_step(pattern):
        return max((int(re.findall(r"-(\d+)/", str(p))[-1]) for p in out.glob(pattern)), default=0)

    def saved_step():
        return highest_step("checkpoint-*/trainer_state.json")

    kill = kill_while(lambda: highest_step("*/*") > saved_step())
    faults = (reach_time_limit, kill, hang_and_keep_talking, break_a_gpu, reach_time_limit)
    status = go_through(slurm, saved_step, *faults)
    assert ([alert["kind"] for alert in status["alerts"]], status["progress"]["step"]) == (
        ["stalled"],
        500,
    )
    assert status["checkpoint"].startswith(f"{out}/checkpoint-")
    result = json.loads((out / "eval_results.json").read_text())
    assert (result["steps"], result["eval_loss"] < 0.1) == (500, True)
