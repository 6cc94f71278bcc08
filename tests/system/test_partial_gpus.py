"""GPUs that Slurm hands out in parts: MIG instances and shards."""

from pathlib import Path

from tests.lab.hosts import wait_for


def test_each_worker_gets_its_own_mig_instance(own_slurm):
    slurm = own_slurm("4")
    slurm.run_on("gpu01", "sh", "-c", 'echo 2 > "$FAKE_NVML_COUNT_FILE"')
    for card in range(2):
        slurm.set_card("gpu01", f"mig_{card}")
    result = slurm.launch("--framework=torch", *slurm.probe("describe()")).wait()
    assert result.code == 0, result.text

    envs = [task["env"] for task in slurm.marks("seen").values()]
    visible = {env["CUDA_VISIBLE_DEVICES"] for env in envs}
    assert [(entry[:4], "," in entry) for entry in visible] == [("MIG-", False)] * 4
    assert {(env["LOCAL_RANK"], env["WORLD_SIZE"]) for env in envs} == {("0", "4")}


def test_exec_works_beside_a_shard(own_slurm):
    slurm = own_slurm("2", "--conf", "GresTypes=gpu,shard", "--shards", "8")
    # Real shards come with CUDA's variable, which the lab's dummy devices do not give.
    prolog = Path(slurm.env["CLUSTER_DIR"], "prolog")
    prolog.write_text("#!/bin/sh\necho export CUDA_VISIBLE_DEVICES=0\n")
    prolog.chmod(0o755)
    slurm.reconfigure(f"TaskProlog={prolog}")
    flags = ("--framework=plain", "--detach", "--noexclusive", "--gres=shard:1")
    slurm.launch(*flags, "--", "sleep", "999").wait()
    wait_for(lambda: slurm.view().state == "running")
    assert slurm.psboot("exec", "x", "--", "printenv", "CUDA_VISIBLE_DEVICES") == (0, "0\n")
