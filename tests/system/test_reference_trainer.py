"""The reference trainer, with real TensorFlow."""

import shutil
import sys

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.lab.hosts import wait_for


@pytest.mark.parametrize("mode", ["--synchronous", "--nosynchronous"])
def test_the_main_job(slurm, mode):
    result = slurm.psboot("--run_name", "x", "--num_nodes", "4", mode)

    assert result.code == 0, result.text
    trained = slurm.result()
    assert trained["global_step"] == 300
    assert trained["test_accuracy"] >= 0.95
    gradients = trained["gradients_per_worker"]
    if mode == "--synchronous":
        assert gradients == [300] * 8
    else:
        assert (len(gradients), sum(gradients)) == (8, 300)
        assert min(gradients) > 0
    assert "--preload is off" not in result.text
    assert slurm.leftovers(2) == []


def test_without_slurm_beside_the_users_own_train_and_flags(local):
    for name in ("train.py", "flags.py"):
        (local.folder / name).write_text("raise SystemExit('the wrong module')")
    flags = ("--num_nodes=2", "--num_ps=2", "--synchronous", "--scale_lr=linear")
    result = local.psboot("--run_name=x", *flags, PATH=f"{sys.prefix}/bin")

    assert result.code == 0, result.text
    assert "using the local backend (no Slurm cluster is configured here)" in result.text
    trained = local.result()
    assert trained["test_accuracy"] >= 0.95
    assert (trained["gradients_per_worker"], trained["scaled_learning_rate"]) == ([300, 300], 0.01)
    summaries = EventAccumulator(str(local.path("train"))).Reload()
    assert summaries.Scalars("loss")[-1].value < summaries.Scalars("loss")[0].value / 4


def test_every_optimizer_learns_as_a_trial(local):
    result = local.launch("--sweep=optimizer=sgd,momentum,adagrad,adam,rmsprop").wait()

    assert result.code == 0, result.text
    assert all(local.result(f"trials/{n}")["test_accuracy"] >= 0.95 for n in range(5))
    assert "test_accuracy" in result.text


def test_the_users_own_data(local):
    x = np.random.default_rng(0).normal(size=(500, 2, 3))
    np.savez(local.folder / "mine.npz", x=x, y=np.where(x[:, 0, 0] > 0, 7, -1))
    np.savez(local.folder / "wrong.npz", features=x)
    result = local.launch("--sweep=data=mine.npz,wrong.npz").wait()

    assert local.result("trials/0")["test_accuracy"] >= 0.9
    assert result.code == 1
    assert "--data takes an .npz with the arrays x and y" in result.text


def test_a_killed_worker_a_killed_ps_and_a_requeue(slurm):
    flags = ("--num_nodes=2", "--gres=gpu:1", "--synchronous", "--max_restarts=2", "--detach")
    slurm.launch(*flags, "--max_steps=1500", "--save_steps=70", "--log_steps=10").wait()
    log = slurm.path("logs", "worker-0.log")

    def reach(step):
        wait_for(lambda: log.exists() and f"step {step}:" in log.read_text(), 200)
        return slurm.view()

    slurm.process(reach(100).tasks["worker-1"].pid).kill()
    slurm.process(reach(400).tasks["ps-0"].pid).kill()
    slurm.run("scontrol", "requeue", reach(700).job.job_id)
    view = slurm.wait_for_state("succeeded", "failed", "preempted", "cancelled")

    assert (view.state, view.attempt) == ("succeeded", 3)
    assert [(f.role, f.task) for f in view.earlier_failures] == [("worker", 1), ("ps", 0)]
    lines = log.read_text().splitlines()
    saved = [line.split()[-1] for line in lines if line.startswith("stopped; saved")]
    resumed = [line.split()[-1] for line in lines if line.startswith("resuming")]
    assert (len(resumed), saved) == (3, [resumed[0], resumed[2]])
    trained = slurm.result()
    assert (trained["global_step"], trained["gradients_per_worker"]) == (1500, [1500, 1500])
    assert trained["test_accuracy"] >= 0.95


def test_a_kill_in_the_middle_of_saving(local):
    flags = ("--synchronous", "--max_restarts=1", "--hidden_units=30000", "--batch_size=8")
    run = local.launch(*flags, "--max_steps=40", "--save_steps=2")
    train = local.path("train")
    wait_for((train / "checkpoint").exists)
    chief = local.process(local.view().tasks["worker-0"].pid)

    def caught_saving():
        if not any(train.glob("model.*tempstate*")):
            return False
        chief.suspend()
        wait_for(lambda: chief.status() == "stopped", every=0.001)
        return any(train.glob("model.*tempstate*")) or chief.resume()

    wait_for(caught_saving, every=0.001)
    whole = (train / "checkpoint").read_text().split('"')[1].removeprefix("model.ckpt-")
    chief.kill()

    assert run.wait().code == 0, run.text
    assert f"resuming from step {whole}\n" in run.text
    assert local.result()["global_step"] == 40
    assert not any(train.glob("*tempstate*"))
    shutil.rmtree(train)
