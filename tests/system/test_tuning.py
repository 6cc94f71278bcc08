"""CPU binding, jemalloc, staging and snapshots, checked from inside real tasks."""

import os

import pytest

from tests.lab.hosts import wait_for

PLAIN = "--framework=plain"


@pytest.mark.skipif(not {0, 1} <= os.sched_getaffinity(0), reason="needs CPUs 0 and 1")
@pytest.mark.parametrize("how", ["--bind", "--preload=json", "--nobind"])
def test_workers_are_bound_to_the_cpus_nearest_their_gpus(slurm, how):
    probe = slurm.probe("""
        describe()
        await_marks("seen", 3)
    """)
    assert slurm.launch(how, *probe, MKL_NUM_THREADS="5").wait().code == 0

    seen, everywhere = slurm.marks("seen"), sorted(os.sched_getaffinity(0))
    expected = [everywhere] * 3 if how == "--nobind" else [everywhere, [0], [1]]
    assert [task["cpus"] for task in seen.values()] == expected
    env = seen["worker-1"]["env"]
    threads = max(1, len(everywhere) // 3) if how == "--nobind" else 1
    assert (env["OMP_NUM_THREADS"], env["MKL_NUM_THREADS"]) == (str(threads), "5")


@pytest.mark.skipif(not os.path.exists("/proc/self/numa_maps"), reason="needs a NUMA kernel")
@pytest.mark.parametrize(
    ("how", "policy"),
    [("--bind", "prefer:0"), ("--preload=json", "prefer:0"), ("--nobind", "default")],
)
def test_workers_prefer_their_gpus_memory(slurm, how, policy):
    probe = slurm.probe("mark('memory', open('/proc/self/numa_maps').read().split()[1])")
    assert slurm.launch(PLAIN, how, *probe).wait().code == 0
    assert slurm.marks("memory")["worker-0"] == policy


def test_jemalloc_is_loaded(slurm):
    probe = slurm.probe("mark('loaded', 'libjemalloc' in open('/proc/self/maps').read())")

    assert slurm.launch(PLAIN, "--jemalloc", *probe, LD_PRELOAD="libm.so.6").wait().code == 0
    assert slurm.marks("loaded") == {"worker-0": True, "worker-1": True}


def test_missing_jemalloc_is_a_warning(own_slurm):
    slurm = own_slurm("0")
    slurm.run("mount", "--bind", "/dev/null", "/etc/ld.so.cache")
    result = slurm.launch(PLAIN, "--backend=local", "--jemalloc", "--", "true").wait()

    assert result.code == 0
    assert "jemalloc was not found on local0; going on without it" in result.text


def test_staging_copies_once_per_node_and_cleans_up(slurm):
    (slurm.folder / "data" / "deep").mkdir(parents=True)
    (slurm.folder / "data" / "deep" / "rows").write_bytes(b"x" * 5_000_000)
    probe = slurm.probe("""
        path = sys.argv[1].removeprefix("--data=") + "/deep/rows"
        found = os.stat(path)
        mark(f"copy{ATTEMPT}", [path, found.st_size, found.st_dev, found.st_ctime_ns])
        await_marks(f"copy{ATTEMPT}", 4)
        sys.exit(ATTEMPT == 0)
    """)
    disk = f"{slurm.env['CLUSTER_DIR']}/node"
    flags = ("--num_nodes=2", "--max_restarts=1", "--stage=data", f"--stage_dir={disk}")
    result = slurm.launch(PLAIN, *flags, *probe, "--data=data").wait()

    assert result.code == 0, result.text
    assert "staging: " in result.text
    assert "sat idle" not in result.text
    copies = slurm.marks("copy0")
    assert copies == slurm.marks("copy1")
    assert copies["worker-0"] == copies["worker-1"] != copies["worker-2"] == copies["worker-3"]
    assert all(copy[0].startswith(disk) and copy[1] == 5_000_000 for copy in copies.values())
    assert slurm.run("srun", "-N2", "ls", disk).text.split() == ["gpus", "gpus"]


def test_staging_checks_the_free_space_first(slurm):
    with (slurm.folder / "big").open("wb") as file:
        file.truncate(2**30)
    flags = ("--stage=big", f"--stage_dir={slurm.env['CLUSTER_DIR']}/node")
    result = slurm.launch(PLAIN, *flags, *slurm.probe("mark('started')")).wait()

    assert result.code == 1
    assert "node gpu01: --stage needs 1.0 GiB, but" in result.text
    assert not slurm.marks("started")


@pytest.mark.parametrize("in_git", [True, False])
def test_a_snapshot_is_safe_from_later_edits(slurm, in_git):
    (slurm.folder / ".gitignore").write_text("data\ntmp\n")
    (slurm.folder / "data").write_text("ignored, but readable")
    (slurm.folder / "model.py").write_text("VERSION = 1")
    probe = slurm.probe("import model; mark('saw', [model.VERSION, open(sys.argv[1]).read()])")
    if in_git:
        who = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
        slurm.run("git", "init")
        slurm.run("git", "add", "model.py")
        slurm.run("git", *who, "commit", "--message=first")
    slurm.launch(PLAIN, "--snapshot", "--detach", "--slurm_arg=--hold", *probe, "data").wait()
    (slurm.folder / "model.py").write_text("VERSION = 2")
    slurm.run("scontrol", "release", wait_for(lambda: slurm.view().job).job_id)

    view = slurm.wait_for_state("succeeded", "failed")
    assert slurm.marks("saw")["worker-0"] == [1, "ignored, but readable"]
    copied = {
        path.name
        for path in slurm.path("code").iterdir()
        if path.is_file() and not path.is_symlink()
    }
    assert copied == {".gitignore", "model.py", "task.py"}
    commit = slurm.run("git", "rev-parse", "HEAD").text.strip() if in_git else None
    assert view.submitted.commit == commit
    assert {"python", "psboot", "grpcio"} <= view.submitted.packages.keys()
