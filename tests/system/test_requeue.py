"""Which detached runs are requeued, and which must not be."""

import pytest

from tests.lab.hosts import PREEMPTION, wait_for

DETACHED = ("--detach", "--framework=plain")
RESUMES = """
def save(*_):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    print("saved in", ATTEMPT)
    sys.exit(0)

signal.signal(signal.SIGTERM, save)
mark(f"up{ATTEMPT}", os.environ["PSBOOT_NODE"])
if ATTEMPT == 0 or os.path.exists("stay"):
    forever()
print("finished in", ATTEMPT)
"""


def chief_lines(slurm):
    lines = slurm.path("logs", "worker-0.log").read_text().splitlines()
    return [line for line in lines if " in " in line]


def test_the_time_limit_requeues_until_no_requeue_is_left(slurm):
    (slurm.folder / "stay").touch()
    flags = ("--time=1", "--warn_before=54", "--max_requeues=1")
    slurm.launch(*DETACHED, *flags, *slurm.probe(RESUMES)).wait()

    assert slurm.wait_for_state("timed_out", "failed", "succeeded").state == "timed_out"
    assert chief_lines(slurm) == ["saved in 0", "saved in 1"]
    assert "No requeue is left (--max_requeues=1). To go on" in slurm.psboot("status", "x").text


def test_a_trainer_that_hangs_in_its_own_requeue_handler_is_requeued(slurm):
    task = slurm.probe("""
        signal.signal(signal.SIGUSR1, lambda *_: mark("warned"))
        if ATTEMPT == 0:
            forever()
    """)
    flags = ("--time=1", "--warn_before=54", "--grace=1", "--max_requeues=1")
    slurm.launch("--detach", "--framework=slurm", *flags, *task).wait()

    view = slurm.wait_for_state("timed_out", "failed", "succeeded")
    assert (view.state, view.attempt) == ("succeeded", 1)
    assert "worker-0" in slurm.marks("warned")


@pytest.mark.parametrize("grace_time", [0, 30])
def test_preemption_is_always_requeued(own_slurm, grace_time):
    slurm = own_slurm("1,1", *PREEMPTION)
    slurm.run("scontrol", "update", "PartitionName=gpu", f"GraceTime={grace_time}")
    slurm.launch(*DETACHED, "--num_nodes=2", *slurm.probe(RESUMES)).wait()
    slurm.wait_for_marks("up0", 2)
    slurm.add_priority_partition()
    slurm.start(
        "srun",
        "--partition=hi",
        "-N2",
        "--exclusive",
        "sh",
        "-c",
        "until [ -e go ]; do sleep .1; done",
    )
    slurm.wait_for_state("pending", attempt=0)

    assert slurm.status()["state"] == "pending"
    (slurm.folder / "go").touch()
    assert slurm.wait_for_state("succeeded", "failed", "preempted").state == "succeeded"
    assert chief_lines(slurm) == ["saved in 0", "finished in 1"]


@pytest.mark.parametrize("node", ["gpu01", "gpu02"])
def test_a_lost_node_is_avoided(slurm, node):
    slurm.launch(*DETACHED, "--num_nodes=2", "--max_requeues=1", *slurm.probe(RESUMES)).wait()
    slurm.wait_for_marks("up0", 4)
    slurm.agents()[node].kill()

    assert slurm.wait_for_state("succeeded", "failed").state == "succeeded"
    assert len(slurm.marks("up1")) == 4
    assert node not in slurm.marks("up1").values()


def test_the_users_own_bug_is_not_requeued(slurm):
    slurm.launch(*DETACHED, "--max_requeues=3", "--", "false").wait()

    slurm.wait_for_state("failed")
    wait_for(lambda: not slurm.queue())
    assert (slurm.status()["state"], slurm.status()["attempt"]) == ("failed", 0)


def test_a_run_cancelled_between_requeues_does_not_start_again(slurm):
    slurm.launch(*DETACHED, *slurm.probe(RESUMES)).wait()
    slurm.wait_for_marks("up0", 2)
    slurm.run("scontrol", "requeuehold", slurm.view().job.job_id)
    slurm.wait_for_state("pending", attempt=0)

    assert slurm.psboot("cancel", "x").code == 0
    wait_for(lambda: not slurm.queue())
    assert (slurm.status()["state"], slurm.status()["attempt"]) == ("cancelled", 0)


def test_a_job_killed_without_a_last_event_shows_as_failed(slurm):
    slurm.launch(*DETACHED, *slurm.probe(RESUMES)).wait()
    slurm.wait_for_marks("up0", 2)
    doomed = slurm.processes()
    for process in doomed:
        process.suspend()
    for process in doomed:
        process.kill()
    wait_for(lambda: not slurm.queue())

    status = slurm.status()
    assert status["state"] == "failed"
    assert "could record why the run ended; Slurm says FAILED" in status["failure"]["reason"]
