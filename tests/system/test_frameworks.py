"""Unchanged TensorFlow, PyTorch, Lightning and JAX trainers run across nodes."""

import re
import shlex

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


def test_a_textbook_trainer_runs_unchanged(slurm, lean):
    command = ("--", "python", TRAINERS / "textbook.py")
    result = slurm.launch(*TWO_WORKERS, "--synchronous", *command, **lean).wait(380)

    assert result.code == 0, result.text
    assert "slope 3.00" in result.text
    assert slurm.leftovers(2) == []


def table_rows():
    page = (REPOSITORY / "docs" / "own-trainer.md").read_text().partition("\n## ")[0]
    return re.findall(r"^\| .*? \| `(psboot .*)` \|$", page, re.MULTILINE)


@pytest.mark.parametrize("command", table_rows(), ids=lambda command: command.split()[2])
def test_each_row_of_the_manuals_table(slurm, lean, command):
    (slurm.folder / "examples").symlink_to(EXAMPLES)
    gpus_per_node = 2 if "--gpus_per_worker all" in command else 1
    (slurm.folder / "psboot.flags").write_text(f"--gres=gpu:{gpus_per_node}\n")
    words = shlex.split(command)
    result = slurm.run(*words[:2], "x", *words[3:], **(lean if "examples/tf_" in command else {}))

    assert result.code == 0, result.text
    trained = slurm.result()
    assert trained["workers"] == (2 * gpus_per_node if "-N 2" in command else 1)
    assert "torch_spawn.py" in command or trained["loss"] < 0.01  # That example trains nothing.
    assert slurm.leftovers(2) == []


@pytest.mark.parametrize(
    ("framework", "script", "log_line"),
    [
        ("tf_ps", ("tf_between_graph.py", "--steps=1000000"), ("worker-1", "loss")),
        ("tf_coordinator", ("tf_coordinator.py", "1000"), ("chief-0", "first loss")),
    ],
)
def test_a_restarted_worker_rejoins_a_tensorflow_cluster(slurm, lean, framework, script, log_line):
    flags = (f"--framework={framework}", "--preload=auto", "--max_worker_restarts=1")
    command = ("--", "python", EXAMPLES / script[0], script[1])
    run = slurm.launch(*TWO_WORKERS, *flags, *command, **lean)
    log = slurm.path("logs", f"{log_line[0]}.log")
    wait_for(lambda: log.exists() and log_line[1] in log.read_text())
    before = slurm.view().tasks

    slurm.process(before["worker-1"].pid).kill()

    if framework == "tf_ps":
        wait_for(lambda: "loss" in log.read_text().partition("--- psboot")[2])
        steps = list(map(int, re.findall(r"^step (\d+)", log.read_text(), re.MULTILINE)))
        assert len(steps) >= 2
        assert steps == sorted(steps)
    else:
        assert_trained(slurm, run.wait(), workers=2)
    after = slurm.view()
    assert [name for name in before if after.tasks[name].pid != before[name].pid] == ["worker-1"]
    assert (after.attempt, after.tasks["worker-1"].task.restarts) == (0, 1)


def test_lightning_saves_at_the_time_limit_and_requeues_itself(own_slurm):
    slurm = own_slurm("1,1")
    flags = ("--num_nodes=2", "--framework=slurm", "--detach", "--time=10", "--warn_before=119")
    script = (
        TRAINERS / "lightning_between_steps.py",
        EXAMPLES / "lightning_fit.py",
        "--steps=999999",
    )
    job = slurm.launch(*flags, "--grace=7", "--preload=auto", "--", "python", *script).wait()
    log = slurm.path("logs", "worker-0.log")

    def first_steps():
        return re.findall(r"training from step (\d+)", log.read_text()) if log.exists() else []

    wait_for(first_steps)
    wait_for(lambda: "between steps" in log.read_text())
    job_id = job.text.split()[-1]
    # Send the warning that Slurm would send near the time limit.
    slurm.run("scontrol", "update", f"JobId={job_id}", "TimeLimit=2")
    slurm.run("scancel", "--batch", "--signal=USR1", job_id)
    wait_for(lambda: slurm.view().requeues)
    slurm.run("scontrol", "update", f"JobId={job_id}", "TimeLimit=10")
    wait_for(lambda: len(first_steps()) == 2)

    (saved,) = slurm.path("train").glob("hpc_ckpt_*.ckpt")
    assert "Restarts=1" in slurm.run("scontrol", "show", "job", job_id).text  # --max_requeues is 0.
    step = slurm.run("python", "-c", f"import torch; print(torch.load('{saved}')['global_step'])")
    assert int(first_steps()[1]) == int(step.text) > 0
    assert slurm.psboot("cancel", "x").text == "psboot: x is cancelled\n"
    wait_for(lambda: not slurm.queue(), 30)


def test_the_command_that_a_refusal_suggests_forms_one_process_group(slurm):
    script = ("--no-python", "sh", "-c", "echo $RANK/$WORLD_SIZE >>world")
    refusal = slurm.launch(
        "-N2", "--framework=torch", "--", "torchrun", "--standalone", *script
    ).wait()
    assert refusal.code == 2

    result = slurm.run("sh", "-c", refusal.text.splitlines()[-1])

    assert result.code == 0, result.text
    assert sorted((slurm.folder / "world").read_text().split()) == ["0/4", "1/4", "2/4", "3/4"]


def test_a_trainer_that_rejects_the_cluster_flags_gets_a_framework_hint(local):
    (local.folder / "model.py").write_text("def build():\n    import jax")
    (local.folder / "t.py").write_text(
        "import argparse, model\nargparse.ArgumentParser().parse_args()"
    )

    assert "its imports suggest --framework jax" in local.launch("--", "python", "t.py").wait().text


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
