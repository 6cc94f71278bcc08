"""Runs that wait for other runs, and what must stay for them."""

import pytest

from tests.lab.hosts import ON_CUE, wait_for

DETACHED = ("--detach", "--framework=plain")


@pytest.mark.parametrize(("last", "state"), [("true", "succeeded"), ("false", "cancelled")])
def test_a_run_waits_for_all_that_it_names(slurm, last, state):
    slurm.launch(*DETACHED, "--slurm_arg=--hold", "--", last, name="slow").wait()
    slurm.launch(*DETACHED, "--", "true", name="quick").wait()
    assert slurm.launch(*DETACHED, "--after=slow", "--after=quick", "--", "true").wait().code == 0
    slurm.psboot("wait", "quick")
    assert slurm.status()["state"] == "pending"

    slurm.run("scontrol", "release", slurm.view("slow").job.job_id)
    slurm.psboot("wait", "x")
    assert slurm.status()["state"] == state


def test_a_run_after_a_chain_takes_no_nodes_until_the_chain_has_ended(user):
    task = user.probe("ATTEMPT < 2 and forever()")
    user.launch(*DETACHED, *ON_CUE, "--max_jobs=3", "--slurm_arg=--hold", *task).wait()
    job = user.launch(*DETACHED, "--after=x", "--", "true", name="next").wait().text.split()[-1]
    user.run("scontrol", "release", user.view().job.job_id)
    for attempt in range(2):
        user.reach_time_limit(attempt)

    assert user.psboot("wait", "next").code == 0
    assert (user.view("next").job.job_id, user.view("next").turn) == (job, 2)


def test_rm_leaves_a_run_that_another_still_waits_for(slurm):
    slurm.launch(*DETACHED, "--max_jobs=2", *slurm.probe("await_file('go')")).wait()
    slurm.launch(*DETACHED, "--after=x", "--slurm_arg=--hold", "--", "true", name="next").wait()
    (slurm.folder / "go").touch()
    slurm.psboot("wait", "x")
    refused = slurm.psboot("rm", "x", "--yes")
    assert (refused.code, "next is to start --after x" in refused.text) == (2, True)

    slurm.run("scontrol", "release", slurm.view("next").job.job_id)
    assert (slurm.psboot("wait", "next").code, slurm.psboot("rm", "x", "--yes").code) == (0, 0)


def test_rm_waits_for_the_end_command(slurm):
    line = "--on_end=until [ -e go ]; do sleep 0.1; done; cp $PSBOOT_TRAIN_DIR/model kept"
    slurm.launch(*DETACHED, line, "--", "touch", "{psboot.train_dir}/model").wait()
    slurm.psboot("wait", "x")
    removal = slurm.start("psboot", "rm", "x", "--yes")
    wait_for(lambda: "--on_end" in removal.text)
    (slurm.folder / "go").touch()

    assert removal.wait().code == 0
    assert ((slurm.folder / "kept").exists(), slurm.path().exists()) == (True, False)


def test_a_verb_that_only_reads_changes_no_job(slurm):
    slurm.launch(*DETACHED, "--max_jobs=2", "--", "sleep", "999").wait()
    view = slurm.wait_for_state("running")
    slurm.run("scontrol", "hold", view.successor)
    (script := slurm.batch_script()).suspend()
    slurm.run("scancel", view.job.job_id)
    script.kill()
    wait_for(lambda: slurm.queue() == ["PENDING"], every=0.1)

    assert (slurm.status()["state"], slurm.queue()) == ("cancelled", ["PENDING"])
    assert (slurm.psboot("wait", "x").code, slurm.queue()) == (130, [])
