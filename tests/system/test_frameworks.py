"""Other people's trainers, and the examples, across nodes."""

import pytest

from tests.lab.hosts import REPOSITORY, wait_for

EXAMPLES, TRAINERS = REPOSITORY / "examples", REPOSITORY / "tests" / "trainers"
TWO_WORKERS = ("--num_nodes=2", "--gres=gpu:1")


def assert_trained(slurm, result, workers):
    assert result.code == 0, result.text
    trained = slurm.result()
    assert trained["workers"] == workers
    assert trained["loss"] < 0.01
    assert slurm.leftovers(2) == []


def test_a_textbook_trainer_runs_unchanged(slurm):
    command = ("--", "python", TRAINERS / "textbook.py")
    result = slurm.launch(*TWO_WORKERS, "--synchronous", *command).wait(380)

    assert result.code == 0, result.text
    assert "slope 3.00" in result.text
    assert slurm.leftovers(2) == []


@pytest.mark.parametrize("framework", ["tf_coordinator", "tf_mirrored"])
def test_tensorflow_strategies(slurm, framework):
    flags = (f"--framework={framework}", "--preload=tensorflow")
    run = slurm.launch(*TWO_WORKERS, *flags, "--", "python", EXAMPLES / f"{framework}.py")

    assert_trained(slurm, run.wait(), workers=2)


def test_torch_resumes_on_uneven_nodes_with_a_new_rendezvous(own_slurm):
    slurm = own_slurm("2,1")
    flags = ("--num_nodes=2", "--slurm_arg=--gpus=3", "--framework=torch", "--max_restarts=1")
    tuning = ("--network_interface=eth0", "--preload=torch")
    run = slurm.launch(*flags, *tuning, "--", "python", EXAMPLES / "torch_ddp.py", "--steps=600")
    wait_for(lambda: "saved step" in run.text or run.popen.poll() is not None)
    tasks = slurm.view().tasks
    slurm.process(tasks["worker-2"].pid).kill()

    assert_trained(slurm, run.wait(), workers=3)
    assert "worker-2 on gpu02 was killed by SIGKILL; restarting" in run.text
    assert "resuming from step" in run.text
    assert "--preload is off" not in run.text
    assert slurm.view().tasks["worker-0"].task.address != tasks["worker-0"].task.address


def test_a_script_that_spawns_its_own_processes(slurm):
    flags = ("--num_nodes=2", "--framework=torch", "--gpus_per_worker=all")
    result = slurm.launch(*flags, "--", "python", TRAINERS / "spawner.py").wait()

    assert result.code == 0, result.text
    assert slurm.path("logs", "worker-1.log").read_text().count("sum 10\n") == 2
