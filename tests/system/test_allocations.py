"""Inside a job that the user started, psboot uses the nodes and GPUs that the job holds."""

import contextlib
import shlex
from collections import Counter

import pytest

from tests.lab import hosts
from tests.lab.hosts import wait_for


@pytest.fixture(scope="module")
def uneven_cluster(shared_cluster):  # noqa: ARG001 - it skips where there is no lab
    options = (
        "--cards",
        "typed",
        "--conf",
        "SchedulerParameters=bf_interval=1,batch_sched_delay=0",
    )
    with hosts.cluster("4,2,4,0", *options) as cluster:
        yield cluster


@pytest.fixture
def uneven(tmp_path, uneven_cluster):
    with contextlib.closing(hosts.Host(tmp_path, uneven_cluster)) as host:
        yield host


def in_job(host, header, *flags, before=""):
    """Run psboot in a batch job. Return its output, and the GPU workers on each node."""
    words = ["psboot", "--framework=plain", *flags, *host.probe("describe()")]
    line = (
        f"{before} {shlex.join(words[:1])} --run_name=x$SLURM_ARRAY_TASK_ID {shlex.join(words[1:])}"
    )
    (host.folder / "job.sh").write_text(f"#!/bin/bash\n{line}\n")
    assert host.run("sbatch", "-oout", "--open-mode=append", *header.split(), "job.sh").code == 0
    wait_for(lambda: not host.queue(), 60, every=0.2)
    return (host.folder / "out").read_text(), workers(host)


def workers(host, name="x"):
    envs = [task["env"] for task in host.marks("seen", name).values()]
    pins = {(env["PSBOOT_NODE"], env["PSBOOT_GPU"]) for env in envs if env["PSBOOT_GPU"]}
    return dict(Counter(node for node, _ in pins))


@pytest.mark.parametrize(
    ("header", "counts"),
    [
        ("-N2 --ntasks-per-node=2 --gpus-per-task=1", (2, 2)),
        ("-N2 --ntasks-per-node=1 --gpus-per-task=a100:2 -c3", (2, 2)),
        ("-N2 -n6 --gpus-per-task=1", (4, 2)),
        ("-N2 --gpus=6 --ntasks-per-gpu=1", (4, 2)),
        ("-N2 --gpus=6 --cpus-per-gpu=2", (4, 2)),
        ("-N2 --gpus-per-node=a100:2 --gpu-bind=single:1", (2, 2)),
        ("-N2 --gres=gpu:2 --mem-per-gpu=100 --export=NONE,PATH,SLURM_CONF", (2, 2)),
        ("-N2 --exclusive", (4, 2)),
    ],
)
def test_all_gpus_are_used_under_any_sbatch_header(uneven, header, counts):
    if "--ntasks-per-gpu" in header and uneven.slurm_release() >= (24, 11):
        pytest.skip("this release's sbatch refuses that header on uneven nodes")
    output, per_node = in_job(uneven, f"{header} --nodelist=gpu0[1-2]", "--num_nodes=all")
    assert per_node == dict(zip(("gpu01", "gpu02"), counts, strict=True)), output
    assert ("succeeded" in output, "warning" in output, "unused" in output) == (True, False, False)
    env = uneven.marks("seen")["worker-0"]["env"]
    is_per_task = "SLURM_GPUS_PER_TASK" in env or "gpu" in env.get("SLURM_TRES_PER_TASK", "")
    assert is_per_task == ("--gpus-per-task" in header)


@pytest.mark.parametrize("header", ["-N3 --gpus=10", "-N4 --exclusive"])
@pytest.mark.parametrize(("nodes", "counts"), [(1, {"gpu01": 4}), (2, {"gpu01": 4, "gpu02": 2})])
def test_using_only_some_nodes_of_a_job_gets_a_note(uneven, header, nodes, counts):
    output, per_node = in_job(uneven, header, f"--num_nodes={nodes}")
    assert per_node == counts, output
    assert "nodes unused; --num_nodes all takes them too" in output


def test_gpus_that_are_held_and_not_asked_for_get_a_warning_twice(uneven):
    output, per_node = in_job(uneven, "-N1 --exclusive --gres=gpu:1 --nodelist=gpu01")
    assert per_node == {"gpu01": 1}
    assert output.count("warning: the job holds 3 GPUs that no task uses (3 on gpu01)") == 2


def test_a_node_without_gpus_among_the_others_is_refused(uneven):
    output, per_node = in_job(uneven, "-N4 --exclusive", "--num_nodes=all")
    assert ("gpu04 in this job has no GPU" in output, per_node) == (True, {})


def test_a_launch_from_inside_a_step_uses_the_whole_job(uneven):
    header = "-N2 --ntasks-per-node=2 --gpus-per-task=1 --nodelist=gpu0[1-2]"
    output, per_node = in_job(uneven, header, "--num_nodes=all", before="srun -N1 -n1")
    assert per_node == {"gpu01": 2, "gpu02": 2}, output


def test_each_element_of_an_array_uses_its_gpus(uneven):
    output, _ = in_job(uneven, "--array=0-1 --gpus-per-task=2 -n1")
    assert [sum(workers(uneven, name).values()) for name in ("x0", "x1")] == [2, 2], output


@pytest.mark.parametrize(
    ("flags", "before", "counts"),
    [
        ((), "", {"gpu02": 1}),
        (("--srun_arg=--het-group=1",), "", {"gpu03": 3}),
        ((), "srun --het-group=1 -n1", {"gpu03": 3}),
    ],
)
def test_a_component_of_a_heterogeneous_job(uneven, flags, before, counts):
    header = "-wgpu02 --gres=gpu:1 : -wgpu03 -n3 --gpus-per-task=1"
    output, per_node = in_job(uneven, header, *flags, before=before)
    assert per_node == counts, output
    assert "only this component of the job is used" in output


def test_a_host_file_sets_the_order(uneven):
    (uneven.folder / "hosts").write_bytes(b"# ranks\r\ngpu03*2\r\ngpu01\r\ngpu03\r\n")
    before = "SLURM_HOSTFILE=hosts"
    output, per_node = in_job(uneven, "-N3 --gres=gpu:2", "--num_nodes=all", before=before)
    assert per_node == {"gpu03": 2, "gpu01": 2}, output
    assert [task["node"] for task in uneven.status()["tasks"]] == ["gpu03"] * 2 + ["gpu01"] * 2


@pytest.mark.parametrize("stale", ["unknown", "over", "another user's"])
def test_a_job_id_counts_only_if_the_job_is_alive_and_ours(slurm, stale):
    job = "4711"
    if stale != "unknown":
        user = ("--uid=daemon", "--chdir=/") if stale != "over" else ()
        job = slurm.run(
            "sbatch", "--parsable", "-o/dev/null", *user, "--wrap=sleep 300"
        ).text.strip()
        wait_for(lambda: slurm.queue() == ["RUNNING"])
    if stale == "over":
        slurm.run("scancel", job)
    old = {"SLURM_JOB_ID": job, "SLURM_JOBID": job, "SLURM_GPUS_PER_TASK": "1", "SLURM_NNODES": "1"}
    result = slurm.launch(
        "--framework=plain", "--num_nodes=2", *slurm.probe("describe()"), **old
    ).wait()
    assert "no running job of yours" in result.text
    assert (result.code, sum(workers(slurm).values())) == (0, 4), result.text


def test_two_runs_share_a_jobs_nodes(slurm):
    slurm.probe("open(os.environ['PSBOOT_NODE'], 'w'); await_file('gpu01'); await_file('gpu02')")
    run = "psboot --framework=plain --run_name=$name -- python task.py"
    script = f"for name in a b; do {run} & done; wait"
    header = ("-N2", "--nodelist=gpu0[1-2]", "--exclusive", "--gres=gpu:2")
    slurm.run("sbatch", "-oout", *header, f"--wrap={script}", SLURM_CONSTRAINT="absent")
    wait_for(lambda: not slurm.queue(), 60, every=0.2)
    assert [slurm.status(name)["state"] for name in "ab"] == ["succeeded"] * 2
