"""Evaluators, sidecars, and parameter servers on nodes of their own."""

import json

import pytest

from tests.lab.hosts import CPU_PARTITION, wait_for
from tests.system.test_partial_recovery import MODES, STEADY, finish, launch_in


@pytest.mark.parametrize(
    ("mode", "header"),
    [
        *((mode, "-N2 --gres=gpu:1 : -N1 -p cpu") for mode in MODES),
        ("allocation", "-N1 -p cpu : -N2 --gres=gpu:1"),
    ],
)
def test_the_ps_has_a_node_without_gpus(own_slurm, mode, header):
    slurm = own_slurm("1,1,1,0", *CPU_PARTITION)
    flags = ("--num_nodes=2", "--ps_nodes=1", "--ps_partition=cpu", "--num_ps=2")
    run = launch_in(slurm, mode, header, *flags, *slurm.probe(STEADY))
    marks = slurm.wait_for_marks("up0.0", 4)
    slurm.wait_for_state("running")

    places = [(mark["node"], mark["gpu"]) for mark in marks.values()]
    assert places == [("gpu04", ""), ("gpu04", ""), ("gpu01", "0"), ("gpu02", "0")]
    assert slurm.psboot("exec", "x", "--task=ps-1", "--", "hostname").text == "gpu04\n"
    assert "await_file" in slurm.psboot("stacks", "x").text
    is_agent = mode == "detached"
    (slurm.agents()["gpu04"] if is_agent else slurm.process(marks["ps-1"]["pid"])).kill()
    reason = slurm.wait_for_end().failure.reason
    assert reason.startswith("node gpu04 was lost" if is_agent else "ps-1 on gpu04 was killed")
    run.wait()
    wait_for(lambda: not slurm.queue(), 30)


def test_ps_nodes_work_in_a_plain_allocation_and_impossible_ones_are_refused(slurm):
    flags = ("--num_nodes=all", "--ps_nodes=1", "--ps_command=sh -c 'touch ps; sleep 99'")
    run = launch_in(
        slurm, "allocation", "-N3 --gres=gpu:1", *flags, *slurm.probe("await_file('ps')")
    )
    too_many = slurm.launch("--num_nodes=4", "--ps_nodes=1", "--", "true", name="y").wait()
    nowhere = slurm.launch("--ps_nodes=1", "--ps_partition=cpus", "--", "true", name="y").wait()

    assert run.wait().code == 0, run.text
    assert [task["node"] for task in slurm.status()["tasks"]] == ["gpu03", "gpu01", "gpu02"]
    assert (too_many.code, "needs 5 nodes, and there are only 4" in too_many.text) == (2, True)
    assert (nowhere.code, "there is no partition 'cpus'" in nowhere.text) == (2, True)


@pytest.mark.parametrize(
    ("ending", "code", "words"),
    [
        ("mark('scored')", 0, "succeeded"),
        ("forever()", 0, "the evaluator had not finished 2 s after the training"),
        ("1 / 0", 1, "root cause: evaluator-0 on local0"),
    ],
)
def test_the_evaluator_gets_the_grace_period_after_the_workers_finish(local, ending, code, words):
    probe = local.probe(f"""
        describe()
        if ROLE == "worker":
            await_marks("seen", 3)
            mark("trained")
        elif ROLE == "ps":
            forever()
        else:
            await_marks("trained")
            time.sleep(0.3)
            {ending}
    """)
    result = local.launch("--evaluator", "--grace=2", *probe).wait()

    assert (result.code, words in result.text) == (code, True), result.text
    assert bool(local.marks("scored")) == ("mark" in ending)
    configs = {
        name: json.loads(seen["env"]["TF_CONFIG"]) for name, seen in local.marks("seen").items()
    }
    assert configs["evaluator-0"]["task"] == {"type": "evaluator", "index": 0}
    assert {tuple(config["cluster"]) for config in configs.values()} == {("ps", "worker")}


def test_sidecars_survive_restarts_and_their_failure_does_not_end_the_run(slurm):
    lasting = (
        "sync=sh -c \"trap 'echo flushed; exit' TERM; echo $$ {psboot.port}; sleep 99 & wait\""
    )
    flags = ("--framework=plain", "--gres=gpu:1", "--max_restarts=1", f"--sidecar={lasting}")
    run = slurm.launch(*flags, "--sidecar=bad=sh -c 'echo oops; exit 3'", *slurm.probe(STEADY))
    wait_for(lambda: "the sidecar bad failed" in run.text)
    slurm.process(slurm.wait_for_marks("up0.0", 1)["worker-0"]["pid"]).kill()
    slurm.wait_for_marks("up1.0", 1)
    sidecar = slurm.status()["tasks"][1]
    finish(slurm)
    port = sidecar["address"].rpartition(":")[2]

    assert (sidecar["role"], sidecar["state"], sidecar["gpu"]) == ("sidecar", "running", None)
    assert f"ssh -N -L {port}:localhost:{port} -J login gpu01" in run.wait().text
    assert slurm.psboot("logs", "x", "--task=sync").text == f"{sidecar['pid']} {port}\nflushed\n"
    assert slurm.leftovers(5) == []


def test_a_spare_stands_in_for_a_ps_node_that_goes_down(own_slurm):
    slurm = own_slurm("1,1,1,0", *CPU_PARTITION)
    result = slurm.launch(
        "--ps_nodes=1", "--spare_nodes=1", "--detach", *slurm.probe(STEADY)
    ).wait()
    assert result.code == 0, result.text
    assert slurm.wait_for_marks("up0.0", 2)["ps-0"]["node"] == "gpu04"

    slurm.set_down("gpu04")

    assert slurm.wait_for_marks("up1.0", 2)["ps-0"]["node"] == "gpu02"
    assert len(finish(slurm).launches) == 1
