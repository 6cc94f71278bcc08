"""Ray clusters. They run only in the lab, which has no route to the outside."""

import glob

import psutil

from psboot.spec.submission import short_link_prefix
from tests.lab.hosts import pids_named

DRIVER = """
    import subprocess
    import ray
    ray.init()
    @ray.remote(num_gpus=1, num_cpus=0)
    def look():
        child = subprocess.Popen(["sleep", "99"])
        child.terminate()
        assert child.wait(30) == -signal.SIGTERM
        return os.environ["PSBOOT_RUN_DIR"], os.environ["OMP_NUM_THREADS"]
    mark(f"up{ATTEMPT}", {
        "resources": ray.cluster_resources(),
        "ports": [node["NodeManagerPort"] for node in ray.nodes()],
        "task": ray.get(look.remote()),
        "address": os.environ["RAY_ADDRESS"],
        "token": open(os.environ["RAY_AUTH_TOKEN_PATH"]).read(),
    })
    while not os.path.exists("finish"):
        ray.get(look.remote())
        time.sleep(0.5)
"""
SHARING = ("--framework=ray", "--noexclusive", "--gres=gpu:1", "--cpus_per_node=1")
STRANGER = "import ray, sys; ray._raylet.GcsClient(address=sys.argv[1]).internal_kv_get(b'a')"


def test_two_runs_share_nodes_without_meeting_and_leave_nothing(own_slurm):
    slurm = own_slurm("2,2")
    command = slurm.probe(DRIVER)
    runs = {name: slurm.launch("-N2", *SHARING, *command, name=name) for name in "ab"}
    a, b = (slurm.wait_for_marks("up0", 1, name)["driver-0"] for name in runs)
    links = [short_link_prefix(slurm.view(name).submitted.submission) for name in runs]
    assert [len(glob.glob(f"{prefix}*")) for prefix in links] == [2, 2]
    stranger = slurm.run(
        "python", "-c", STRANGER, a["address"], RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=b["token"]
    )
    (slurm.folder / "finish").touch()

    for name, seen in {"a": a, "b": b}.items():
        result = runs[name].wait()
        assert result.code == 0, result.text
        assert (seen["resources"]["GPU"], seen["resources"]["CPU"]) == (2, 2)
        assert seen["task"] == [str(slurm.path(name=name)), "1"]
        assert all(7300 <= port < 7400 for port in seen["ports"])
    assert stranger.code
    assert "Authentication" in stranger.text
    assert slurm.leftovers(2) == []
    assert not pids_named(psutil.Process(slurm.cluster.pid).children(recursive=True), "raylet")
    assert [glob.glob(f"{prefix}*") for prefix in links] == [[], []]


def test_a_lost_head_is_the_root_cause_and_a_restart_makes_a_new_cluster(slurm):
    run = slurm.launch(*SHARING, "--max_restarts=1", *slurm.probe(DRIVER))

    for attempt, program in enumerate(("raylet", "gcs_server")):
        slurm.wait_for_marks(f"up{attempt}", 1)
        head = slurm.process(slurm.view().tasks["worker-0"].pid)
        (pid,) = pids_named(head.children(), program)
        psutil.Process(pid).kill()

    assert run.wait().code == 1
    view = slurm.view()
    for failure in (*view.earlier_failures, view.failure):
        assert failure.reason.startswith("worker-0 (Ray's head)")
    assert "gcs_server was killed" in view.failure.last_lines[-1]
    assert slurm.leftovers(2) == []


def test_a_ray_without_authentication_gets_a_warning(slurm):
    # This is the real Ray under an earlier version number.
    (slurm.folder / "sitecustomize.py").write_text(
        "import sys\nif sys.argv[0].endswith('ray_node.py'):\n"
        "    import ray\n    ray.__version__ = '2.51.1'\n"
    )

    result = slurm.launch(*SHARING, "--", "true", PYTHONPATH=str(slurm.folder)).wait()

    assert result.code == 0, result.text
    assert "warning: Ray 2.51.1 has no token authentication" in result.text


def test_ray_plans_with_the_jobs_memory_and_not_the_nodes(slurm):
    (slurm.folder / "finish").touch()
    result = slurm.launch(*SHARING, "--mem=3G", *slurm.probe(DRIVER)).wait()
    assert result.code == 0, result.text
    resources = slurm.marks("up0")["driver-0"]["resources"]
    assert resources["memory"] + resources["object_store_memory"] == 2 * 2**30
