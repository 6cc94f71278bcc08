"""Sites on which later Slurm releases differ. `make test-later-slurm` runs these on such releases."""

from pathlib import Path

from tests.lab.hosts import wait_for

PLAIN = "--framework=plain"
QUICK_SCHEDULER = ("--conf", "SchedulerParameters=batch_sched_delay=0,bf_interval=1")


def put_first_node_on_last_switch(slurm, others, *lines):
    switches = (f"a Nodes={others}", "b Nodes=gpu01", "top Switches=a,b")
    Path(slurm.env["CLUSTER_DIR"], "topology.conf").write_text(
        "".join(f"SwitchName={switch}\n" for switch in switches)
    )
    slurm.reconfigure("TopologyPlugin=topology/tree", *lines)


def pins(slurm):
    workers = [task for task in slurm.status()["tasks"] if task["role"] == "worker"]
    return {(task["node"], task["gpu"]) for task in workers if task["gpu"]}


def test_task_0_need_not_be_on_the_first_node(own_slurm):
    slurm = own_slurm("2,2")
    put_first_node_on_last_switch(slurm, "gpu02")
    result = slurm.launch(PLAIN, "-N2", "--", "true").wait()
    assert (result.code, len(pins(slurm))) == (0, 4), result.text


def test_ps_nodes_where_nodes_are_ranked_by_switch(own_slurm):
    slurm = own_slurm("2,2,0", *QUICK_SCHEDULER)
    ranked = ["TopologyParam=SwitchAsNodeRank"] if slurm.slurm_release() >= (23, 2) else []
    put_first_node_on_last_switch(slurm, "gpu02,gpu03", *ranked)
    task = slurm.probe("ROLE == 'ps' and forever()")
    result = slurm.launch("--noappend_flags", "-N2", "--ps_nodes=1", *task).wait()
    assert (result.code, len(pins(slurm))) == (0, 4), result.text


def test_a_run_inside_a_job_is_seen_under_a_step_manager(own_slurm):
    options = ("--conf", "PrologFlags=Contain", "--conf", "SlurmctldParameters=enable_stepmgr")
    slurm = own_slurm("2", *options)
    slurm.run(
        "sbatch", "--gres=gpu:2", f"--wrap=psboot --run_name=x {PLAIN} -- sleep 999; sleep 999"
    )
    slurm.wait_for_state("running")
    assert slurm.status()["state"] == "running"
    assert slurm.psboot("cancel", "x").text == "psboot: x is cancelled\n"
    assert slurm.queue() == ["RUNNING"]


def test_a_shared_job_takes_no_unlisted_cards(own_slurm):
    slurm = own_slurm("2", "--cards", "unlisted")
    slurm.run("sbatch", "-c1", f"--wrap=psboot --run_name=x {PLAIN} -- true")
    wait_for(lambda: not slurm.queue(), every=0.1)
    assert (slurm.status()["state"], pins(slurm)) == ("succeeded", set())
