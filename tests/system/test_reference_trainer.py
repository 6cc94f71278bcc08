"""The bundled reference trainer learns and recovers, with real TensorFlow."""

import json
import shutil
import sys

import numpy as np
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.lab.hosts import CPU_PARTITION, wait_for
from tests.system.test_manual import README, commands


def check_main_job(slurm, result, name):
    """Assert that the job trained well, and return each worker's number of gradients."""
    assert result.code == 0, result.text
    trained = slurm.result(name=name)
    assert trained["global_step"] == 300
    assert trained["test_accuracy"] >= 0.95
    assert "--preload is off" not in result.text
    assert "root cause" not in result.text
    assert slurm.leftovers(2) == []
    return trained["gradients_per_worker"]


def test_the_main_job_as_the_readme_types_it(slurm):
    result = slurm.run("bash", "-exc", commands(README))

    assert check_main_job(slurm, result, "first") == [300] * 8


def test_the_main_job_asynchronously(slurm, lean):
    result = slurm.psboot("--run_name", "x", "--num_nodes", "4", "--nosynchronous", **lean)

    gradients = check_main_job(slurm, result, "x")
    assert (len(gradients), sum(gradients)) == (8, 300)
    assert min(gradients) > 0


def test_without_slurm_beside_the_users_own_train_and_flags(local, lean):
    for name in ("train.py", "flags.py"):
        (local.folder / name).write_text("raise SystemExit('the wrong module')")
    flags = ("--num_nodes=2", "--num_ps=2", "--synchronous", "--scale_lr=linear")
    result = local.psboot("--run_name=x", *flags, PATH=f"{sys.prefix}/bin", **lean)

    assert result.code == 0, result.text
    assert "using the local backend (no Slurm cluster is configured here)" in result.text
    trained = local.result()
    assert trained["test_accuracy"] >= 0.95
    assert (trained["gradients_per_worker"], trained["scaled_learning_rate"]) == ([300, 300], 0.01)
    summaries = EventAccumulator(str(local.path("train"))).Reload()
    assert summaries.Scalars("loss")[-1].value < summaries.Scalars("loss")[0].value / 4


def test_every_optimizer_learns_as_a_trial(local, lean):
    result = local.launch("--sweep=optimizer=sgd,momentum,adagrad,adam,rmsprop", **lean).wait()

    assert result.code == 0, result.text
    assert all(local.result(f"trials/{n}")["test_accuracy"] >= 0.95 for n in range(5))
    assert "test_accuracy" in result.text


def test_the_users_own_data(local, lean):
    x = np.random.default_rng(0).normal(size=(500, 2, 3))
    np.savez(local.folder / "mine.npz", x=x, y=np.where(x[:, 0, 0] > 0, 7, -1))
    np.savez(local.folder / "wrong.npz", features=x)
    result = local.launch("--sweep=data=mine.npz,wrong.npz", **lean).wait()

    assert local.result("trials/0")["test_accuracy"] >= 0.9
    assert result.code == 1
    assert "--data takes an .npz with the arrays x and y" in result.text


def test_a_killed_worker_a_killed_ps_and_a_requeue(slurm, lean):
    flags = ("--num_nodes=2", "--gres=gpu:1", "--synchronous", "--max_restarts=2", "--detach")
    slurm.launch(*flags, "--max_steps=700", "--save_steps=70", "--log_steps=10", **lean).wait()
    log = slurm.path("logs", "worker-0.log")

    def reach(step):
        wait_for(lambda: log.exists() and f"step {step}:" in log.read_text(), 200)
        return slurm.view()

    slurm.process(reach(80).tasks["worker-1"].pid).kill()
    slurm.process(reach(160).tasks["ps-0"].pid).kill()
    slurm.run("scontrol", "requeue", reach(240).job.job_id)
    view = slurm.wait_for_state("succeeded", "failed", "preempted", "cancelled")

    assert (view.state, view.attempt) == ("succeeded", 3)
    assert [(f.role, f.task) for f in view.earlier_failures] == [("worker", 1), ("ps", 0)]
    lines = log.read_text().splitlines()
    saved = [line.split()[-1] for line in lines if line.startswith("stopped; saved")]
    resumed = [line.split()[-1] for line in lines if line.startswith("resuming")]
    assert (len(resumed), saved) == (3, [resumed[0], resumed[2]])
    trained = slurm.result()
    assert (trained["global_step"], trained["gradients_per_worker"]) == (700, [700, 700])
    assert trained["test_accuracy"] >= 0.95


def test_a_kill_in_the_middle_of_saving(local, lean):
    flags = ("--synchronous", "--max_restarts=1", "--hidden_units=30000", "--batch_size=8")
    run = local.launch(*flags, "--max_steps=40", "--save_steps=2", **lean)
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


def test_one_job_outlives_two_workers_and_a_node(own_slurm, lean):
    slurm = own_slurm("1,1,1,0", *CPU_PARTITION)
    board = "board=tensorboard --logdir {psboot.train_dir} --host localhost --port {psboot.port}"
    roles = (
        "--ps_nodes=1",
        "--ps_partition=cpu",
        "--evaluator",
        f"--sidecar={board} --reload_interval 1",
    )
    recovery = ("--num_nodes=2", "--spare_nodes=1", "--max_worker_restarts=2", "--grace=60")
    run = slurm.launch(*roles, *recovery, "--max_steps=4000", "--save_steps=500", **lean)

    def stepping(restarts):
        def worker():
            tasks = [t for t in slurm.status()["tasks"] if (t["role"], t["task"]) == ("worker", 1)]
            return next((t for t in tasks if t["restarts"] == restarts and t["step"]), None)

        return wait_for(worker, 200, every=0.2)

    def scalars():
        port = slurm.view().sidecars["sidecar-0"].task.address.rpartition(":")[2]
        url = f"http://localhost:{port}/data/plugin/scalars/scalars?run=.&tag=loss"
        fetch = f"import urllib.request; print(urllib.request.urlopen({url!r}).read().decode())"
        result = slurm.run("ip", "netns", "exec", "gpu01", "python", "-c", fetch)
        return result.code == 0 and json.loads(result.text)

    slurm.wait_for_state("running")
    for restarts in range(2):
        slurm.process(stepping(restarts)["pid"]).kill()
    stepping(2)
    slurm.set_down("gpu02")
    chief = slurm.process(slurm.wait_for_state("running", attempt=1).tasks["worker-0"].pid)
    chief.suspend()  # Otherwise the run could end before TensorBoard is up.
    served = wait_for(scalars, 120, every=0.5)
    chief.resume()

    assert run.wait().code == 0, run.text
    view, trained = slurm.view(), slurm.result()
    assert [failure.node for failure in view.earlier_failures] == ["gpu02"] * 3
    assert (len(view.launches), view.tasks["ps-0"].task.node) == (1, "gpu04")
    assert (trained["global_step"], sum(trained["gradients_per_worker"])) == (4000, 4000)
    assert trained["test_accuracy"] >= 0.95
    scores = list(
        map(json.loads, slurm.path("train", "eval", "scores.jsonl").read_text().splitlines())
    )
    assert {score["step"] // 500 for score in scores} >= set(range(1, 9))
    assert scores[-1] == {"step": 4000, "test_accuracy": trained["test_accuracy"]}
    assert served[0][2] > 0
