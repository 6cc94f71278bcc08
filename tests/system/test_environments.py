"""A task's environment: `--setup`, `--env`, `--container` and `--resume_arg`."""

import resource
import shutil
import sys
from pathlib import Path

import pytest

from tests.lab.hosts import require, wait_for

PLAIN = "--framework=plain"


def test_setup_lines_make_the_environment_once_on_each_node(slurm):
    (slurm.folder / "sub" / "bin").mkdir(parents=True)
    (slurm.folder / "sub" / "bin" / "trainer").symlink_to(sys.executable)
    slurm.probe(
        "describe(); mark('files', __import__('resource').getrlimit(7)); sys.exit(not ATTEMPT)",
        "sub/task.py",
    )
    lines = [
        "hostname >>ran; umask 027",
        "cd sub; PATH=$PWD/bin:$PATH",
        "export SITE=$(hostname) TEXT=$'a\\nb'; unset GONE",
    ]
    flags = ["--num_nodes=2", PLAIN, "--max_restarts=1", *(f"--setup={line}" for line in lines)]
    flags += ["--env=NOTE=a b;$c", "--env=ME={psboot.rank}", "--env=OMP_NUM_THREADS=7"]
    low_file_limit = ("sh", "-c", 'ulimit -Sn 1024; exec "$@"', "-", "psboot", "--run_name=x")
    result = slurm.run(*low_file_limit, *flags, "--", "trainer", "task.py", GONE="1")

    assert result.code == 0, result.text
    assert sorted((slurm.folder / "ran").read_text().split()) == ["gpu01", "gpu02"]
    assert slurm.path("marks", "seen", "worker-3.json").stat().st_mode & 0o777 == 0o640
    env = slurm.marks("seen")["worker-3"]["env"]
    names = ("SITE", "TEXT", "GONE", "NOTE", "ME", "OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES")
    assert [env.get(name) for name in names] == ["gpu02", "a\nb", None, "a b;$c", "3", "7", "1"]
    assert slurm.marks("files")["worker-3"] == [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2
    assert slurm.leftovers(5) == []


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("echo no such module; false", "exited with code 1\n  | no such module\n  log: "),
        ("exit", "ended the shell"),
        ("sleep 99", "did not end within 2 s"),
    ],
)
def test_a_failing_setup_line_is_the_root_cause(local, line, words):
    timeout = f"--ready_timeout={4 if 'sleep' in line else 60}"
    result = local.launch(
        PLAIN, timeout, "--setup=true", f"--setup={line}", "--", "touch", "ran"
    ).wait()

    assert result.code == 1
    assert f"root cause: node local0: --setup '{line}' {words}" in result.text
    assert not (local.folder / "ran").exists()
    assert local.leftovers(5) == []


def test_modules_and_a_conda_environment(slurm):
    require("conda")
    (slurm.folder / "modules" / "tools").mkdir(parents=True)
    (slurm.folder / "modules" / "tools" / "1.lua").write_text('setenv("TOOLS", "one")')
    prefix = Path(shutil.which("conda")).resolve().parent.parent
    lines = ("module use modules", "module load tools/1", f"conda activate {prefix}")
    probe = slurm.probe("mark('seen', [os.environ['TOOLS'], sys.prefix])")
    result = slurm.launch(
        PLAIN, "--gres=gpu:1", *(f"--setup={line}" for line in lines), *probe
    ).wait()

    assert result.code == 0, result.text
    assert slurm.marks("seen") == {"worker-0": ["one", str(prefix)]}


@pytest.fixture
def in_container(slurm):
    """The flags for a bare image, with this machine's programs bound in."""
    require("apptainer")
    image = slurm.folder / "bare"
    for name in (
        "etc",
        "tmp",
        "proc",
        "sys",
        "dev",
        "root",
        "home",
        "var/tmp",
        "usr",
    ):
        (image / name).mkdir(parents=True)
    for name in ("bin", "lib", "lib64"):
        (image / name).symlink_to(f"usr/{name}")
    for name in ("passwd", "group", "hosts", "resolv.conf", "in-image"):
        (image / "etc" / name).touch()
    assert slurm.run("apptainer", "build", "--sandbox", "an image", "bare").code == 0
    # An image converted from Docker sets default variables like this.
    (slurm.folder / "an image/.singularity.d/env/10-docker2singularity.sh").write_text(
        'export CUDA_VISIBLE_DEVICES="${CUDA_VISIBLE_DEVICES:-7}"'
    )
    return (PLAIN, "--container=an image", "--container_mount=/usr")


def test_tasks_run_in_a_container(slurm, in_container):
    (slurm.folder / "data").write_text("rows")
    probe = slurm.probe("""
        import subprocess
        child = subprocess.Popen(["sleep", "999"])
        subprocess.Popen(["sh", "-c", "trap '' TERM; sleep 999"], start_new_session=True)
        signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.3), mark("saved", child.poll() is None), sys.exit()))
        describe()
        mark("inside", [os.path.exists("/etc/in-image"), open(sys.argv[1]).read()])
        await_file("fail") if TASK == 3 else forever()
        raise ValueError("bad batch")
    """)
    flags = ("--num_nodes=2", "--stage=data", "--env=NOTE=a,b $HOME `id`", "--preload=json")
    run = slurm.launch(*in_container, *flags, "--", "/usr/bin/python3", probe[2], "data")
    wait_for(lambda: len(slurm.marks("inside")) == 4 or run.popen.poll() is not None)
    assert list(slurm.marks("inside").values()) == [[True, "rows"]] * 4, run.text
    stacks = slurm.psboot("stacks", "x").text
    exec_result = slurm.psboot("exec", "x", "--", "ls", "/etc/in-image")
    (slurm.folder / "fail").touch()
    result = run.wait()

    seen = slurm.marks("seen")["worker-3"]
    assert (seen["env"]["CUDA_VISIBLE_DEVICES"], seen["env"]["NOTE"]) == ("1", "a,b $HOME `id`")
    assert seen["argv"][0].startswith(seen["env"]["PSBOOT_STAGE_DIR"])
    assert "in await_file" in stacks
    assert exec_result.code == 0, exec_result.text
    assert slurm.marks("saved") == {f"worker-{n}": True for n in range(3)}
    assert "root cause: worker-3 on gpu02 exited with code 1" in result.text
    assert "ValueError: bad batch" in result.text
    assert result.text.count("--preload cannot reach into a container") == 1
    assert slurm.leftovers(5) == []


def test_resume_args_are_added_only_with_a_checkpoint_and_are_the_same_for_all_tasks(slurm):
    probe = slurm.probe("""
        mark(f"argv{ATTEMPT}", sys.argv[1:])
        if TASK == 0 and ATTEMPT:
            open(f"step[{ATTEMPT}].pt", "w").write("x")
        await_marks(f"argv{ATTEMPT}", 4)
        sys.exit(TASK == 0 and ATTEMPT < 3)
    """)
    flags = ("--checkpoint=*.pt", "--resume_arg", "--from", "--resume_arg={psboot.checkpoint}")
    assert slurm.launch("--num_nodes=2", PLAIN, "--max_restarts=3", *flags, *probe).wait().code == 0

    newest = [[], [], *(["--from", f"{slurm.folder}/step[{n}].pt"] for n in (1, 2))]
    assert [list(slurm.marks(f"argv{n}").values()) for n in range(4)] == [
        [arguments] * 4 for arguments in newest
    ]


def test_each_trial_resumes_from_its_own_folder(local):
    probe = local.probe("""
        mark(f"argv{ATTEMPT}", sys.argv[2:])
        if TASK:
            open(os.environ["PSBOOT_TRAIN_DIR"] + "/model", "w").write("x")
        sys.exit(not ATTEMPT)
    """)
    assert (
        local.launch("--sweep=n=0,1", "--max_restarts=1", "--resume_arg=--resume", *probe)
        .wait()
        .code
        == 0
    )

    assert local.marks("argv0") == {"trial-0": [], "trial-1": []}
    assert local.marks("argv1") == {"trial-0": [], "trial-1": ["--resume"]}


def test_the_slurm_framework_gives_what_srun_would(slurm):
    names = "PROCID LOCALID NODEID NTASKS NPROCS NNODES NTASKS_PER_NODE TASKS_PER_NODE GTIDS STEP_NUM_TASKS"
    show = " ".join(f"$SLURM_{name}" for name in names.split())
    command = ("sh", "-c", f'echo {show} $CUDA_VISIBLE_DEVICES $(scontrol show hostnames) >>"$0"')
    slurm.run("srun", "-N2", "--ntasks-per-node=2", "--gres=gpu:2", *command, "srun")
    slurm.launch("--num_nodes=2", "--framework=slurm", "--", *command, "ours").wait()

    from_psboot, from_srun = (
        sorted((slurm.folder / name).read_text().splitlines()) for name in ("ours", "srun")
    )
    assert from_psboot == from_srun
    assert len(from_psboot) == 4


def test_under_snapshot_the_glob_follows_the_trainers_folder(local):
    (local.folder / "out").mkdir()
    (local.folder / ".gitignore").write_text("out\ntmp\n")
    probe = local.probe(
        "mark(f'argv{ATTEMPT}', sys.argv[2:]); open(sys.argv[1] + '/a', 'w').write('x'); sys.exit(not ATTEMPT)"
    )
    flags = (PLAIN, "--snapshot", "--max_restarts=1", "--checkpoint=out/**", "--resume_arg=resume")

    assert local.launch(*flags, *probe, "out").wait().code == 0
    assert [local.marks(f"argv{n}")["worker-0"] for n in (0, 1)] == [[], ["resume"]]


def test_a_port_of_a_task_in_a_container_is_closed_to_other_nodes(slurm, in_container):
    task = slurm.probe("""
        import socket
        assert os.environ["TF_GRPC_REUSE_PORT"] == "true"
        address = ("", int(os.environ["PSBOOT_PORT"]))  # TensorFlow listens in this way.
        with socket.create_server(address, family=socket.AF_INET6, dualstack_ipv6=True) as server:
            mark("port", server.getsockname()[1])
            while True:
                server.accept()[0].sendall(b"served")
    """)
    flags = ("--framework=tf_mirrored", "--workers_per_node=1", "--slurm_arg=--nodelist=gpu01")
    slurm.launch(*in_container, *flags, "--", "/usr/bin/python3", task[2])
    slurm.wait_for_marks("port", 1)
    asking = ("bash", "-c", f"head -c 6 </dev/tcp/gpu01/{slurm.marks('port')['worker-0']}")

    assert slurm.run("ip", "netns", "exec", "gpu01", *asking).text == "served"
    assert "served" not in slurm.run("ip", "netns", "exec", "gpu02", *asking).text
