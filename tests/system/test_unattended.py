"""Real trainers finish by themselves through time limits, a kill in mid-save and a lost first node."""

import json
import re

from tests.lab.hosts import ON_CUE, REPOSITORY, wait_for

CHAIN = ("--detach", "--max_jobs=6", "-N2", *ON_CUE, "--max_restarts=1")
QUICK_TO_NOTICE = ("--node_timeout=10", "--grace=10")


def go_through_faults(slurm, saved_step, is_saving):
    """Cause each fault once the run has saved again after the one before, and return its status."""

    def after_a_new_save(attempt):
        slurm.wait_for_state("running", attempt=attempt)
        before = saved_step()
        wait_for(lambda: saved_step() > before, 200)
        return slurm.view()

    def reach_time_limit(view):
        slurm.reach_time_limit(view.attempt)

    def kill_in_mid_save(view):
        writer = slurm.process(view.tasks["worker-0"].pid)

        def is_caught():
            if not is_saving():
                return False
            writer.suspend()
            wait_for(lambda: writer.status() == "stopped", every=0.001)
            return is_saving() or writer.resume()

        wait_for(is_caught, every=0.001)
        writer.kill()

    def lose_first_node(view):
        slurm.lose_node(view.launch.event.nodes[0])

    faults = (reach_time_limit, kill_in_mid_save, lose_first_node, reach_time_limit)
    for attempt, fault in enumerate(faults):
        fault(after_a_new_save(attempt))
    slurm.wait_for_end()
    status = slurm.status()

    assert status["state"] == "succeeded", status["failure"]
    assert len({job["job_id"] for job in status["jobs"]}) == 4
    assert status["jobs"][1]["nodes"][0] not in status["jobs"][2]["nodes"]
    wait_for(lambda: not {"PENDING", "RUNNING"} & set(slurm.queue()), every=0.2)
    return status


def test_the_reference_trainer(own_slurm, lean):
    slurm = own_slurm("1,1,1", "--job-submit", "job.requeue = 0")
    training = ("--synchronous", "--hidden_units=4000", "--max_steps=400", "--save_steps=20")
    assert slurm.launch(*CHAIN, *QUICK_TO_NOTICE, *training, **lean).wait().code == 0
    train = slurm.path("train")

    def saved_step():
        listed = (train / "checkpoint").read_text() if (train / "checkpoint").exists() else ""
        return max(map(int, re.findall(r"ckpt-(\d+)", listed)), default=0)

    go_through_faults(slurm, saved_step, lambda: any(train.glob("model.*tempstate*")))
    trained = slurm.result()
    assert (trained["global_step"], trained["test_accuracy"] >= 0.95) == (400, True)
    assert slurm.path("logs", "worker-0.log").read_text().count("resuming from step") == 4


def test_a_hugging_face_trainer(own_slurm):
    slurm = own_slurm("1,1,1", "--job-submit", "job.requeue = 0")
    resuming = (
        *("--checkpoint=out/checkpoint-*", "--checkpoint_marker=trainer_state.json"),
        "--resume_arg=--resume_from_checkpoint={psboot.checkpoint}",
    )
    script = ("python", REPOSITORY / "examples" / "hf_trainer.py", "--output_dir=out", "--use_cpu")
    training = ("--max_steps=400", "--save_steps=20", "--learning_rate=0.01", "--disable_tqdm=True")
    flags = (*CHAIN, *QUICK_TO_NOTICE, "--framework=torch", *resuming)
    assert slurm.launch(*flags, "--", *script, *training).wait().code == 0
    out = slurm.folder / "out"

    def highest_step(pattern):
        return max((int(re.findall(r"-(\d+)/", str(p))[-1]) for p in out.glob(pattern)), default=0)

    def saved_step():
        return highest_step("checkpoint-*/trainer_state.json")

    status = go_through_faults(slurm, saved_step, lambda: highest_step("*/*") > saved_step())
    assert status["checkpoint"].startswith(f"{out}/checkpoint-")
    result = json.loads((out / "eval_results.json").read_text())
    assert (result["steps"], result["eval_loss"] < 0.1) == (400, True)
