"""Preloading with no flag: a trainer cannot tell, and where it could, the task starts plainly."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.lab.hosts import REPOSITORY, require, wait_for

PLAIN = ("--framework=plain", "--workers_per_node=2")
REPORT = "mark(f'seen{ATTEMPT}', [torch.PID != os.getpid(), torch.TEXT])"
STAND_IN = "import os\nPID, TEXT = os.getpid(), 'first'\n"


def without_what_differs_between_runs(text):
    """Blank out the names, ports, pids and times that each run has of its own."""
    text = re.sub(
        r"runs/(plain|forked)|psboot-[\w.-]+|/proc/\d+|0x[0-9a-f]+|shm/torch_\w+", "*", text
    )
    own = "PSBOOT_(RUN_ID|RUN_NAME|OWNER|PORT|MASTER_PORT)|MASTER_PORT|TORCHELASTIC_RUN_ID|SLURM_JOB_NAME"
    text = re.sub(rf'"({own})": "[^"]*"', r'"\1": "*"', text)
    return re.sub(r"(?<=[\w\]]):\d{4,5}\b|\d\d:\d\d:[\d.]+ +\d*", "*", text)


@pytest.mark.parametrize(
    ("library", "framework"),
    [
        ("torch", "torch"),
        ("lightning", "torch"),
        ("transformers", "torch"),
        ("tensorflow", "plain"),
        ("jax", "jax"),
    ],
)
def test_a_trainer_sees_and_computes_the_same_forked_and_plain(local, driver, library, framework):
    script = REPOSITORY / "tests" / "trainers" / "observed" / f"with_{library}.py"
    records, logs = {}, {}
    for name, flags in (("plain", ["--preload="]), ("forked", [])):
        command = (f"--framework={framework}", *flags, "--", "python", script)
        result = local.launch(*command, name=name, **driver, CUDA_VISIBLE_DEVICES="4,5").wait()
        assert result.code == 0, result.text
        assert "preload" not in result.text.replace(str(local.folder), "").replace(
            "was_preloaded", ""
        )
        files = [local.path("train", f"{rank}.json", name=name) for rank in range(2)]
        records[name] = [
            json.loads(without_what_differs_between_runs(f.read_text())) for f in files
        ]
        log = local.path("logs", "worker-1.log", name=name).read_text()
        logs[name] = without_what_differs_between_runs(log).replace(" \n", "\n")

    for plain, forked in zip(records["plain"], records["forked"], strict=True):
        assert (plain["preloaded"], forked["preloaded"]) == (False, True)
        assert forked["seen"]["losses"]
        assert forked["seen"] == plain["seen"]
    assert set(records["forked"][0]["unseeded"]).isdisjoint(records["forked"][1]["unseeded"])
    assert logs["forked"] == logs["plain"]
    assert "exit handler\n" in logs["forked"]


@pytest.fixture
def library(local):
    """The file of a stand-in for PyTorch, installed for the tasks of `local`."""
    (package := local.folder / "site-packages" / "torch").mkdir(parents=True)
    (package / "version.py").write_text("__version__ = '2.4.0'")
    (package / "__init__.py").write_text(STAND_IN)
    local.env |= {"PYTHONPATH": str(package.parent), "PYTHONDONTWRITEBYTECODE": "1"}
    return package / "__init__.py"


def trainer(local, body=REPORT, imports="import torch"):
    words = local.probe(body)
    (local.folder / "task.py").write_text(f"{imports}\n{(local.folder / 'task.py').read_text()}")
    return words


def seen(local, attempt=0):
    return list(map(tuple, local.marks(f"seen{attempt}").values()))


@pytest.mark.parametrize(
    ("at_import", "flags", "is_forked"),
    [
        ("os.environ.get('HOME'); dict(os.environ)", [], True),
        ("os.getenv('PSBOOT_RANK')", [], False),
        ("os.getenv('MINE')", ["--env=MINE={psboot.rank}"], False),
        ("", ["--env=MINE={psboot.rank}"], True),
        ("", ["--env=OMP_NUM_THREADS=1{psboot.rank}"], False),
        ("log = open('log', 'a')", [], False),
        ("import _thread, time; _thread.start_new_thread(time.sleep, (99,))", [], False),
        ("import ctypes; ctypes.CDLL('libcuda.so.1')", [], True),
        ("import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0)", [], False),
        ("import ctypes; ctypes.CDLL('libcuda.so.1')", ["--env=FAKE_CUDA_READS_AT_LOAD=1"], False),
        ("'PSBOOT_RANK' in dict(os.environ) or os._exit(1)", [], False),
    ],
)
@pytest.mark.usefixtures("libcuda")
def test_a_fork_that_could_be_noticed_is_not_made(
    local, driver, library, at_import, flags, is_forked
):
    library.write_text(STAND_IN + at_import)
    env = driver | {"LD_LIBRARY_PATH": f"{driver['LD_LIBRARY_PATH']}:{local.folder}"}

    result = local.launch(*PLAIN, *flags, *trainer(local), **env, CUDA_VISIBLE_DEVICES="0,1").wait()

    assert (result.code, seen(local)) == (0, [(is_forked, "first")] * 2)
    assert not re.search("warning|--preload", result.text)


def test_each_task_runs_the_users_sitecustomize(local, library):
    hook = "import os; open('hook-' + os.environ.get('PSBOOT_RANK', ''), 'w').close()"
    (library.parents[1] / "sitecustomize.py").write_text(hook)

    result = local.launch(*PLAIN, *trainer(local)).wait()

    assert (result.code, seen(local)) == (0, [(False, "first")] * 2)
    assert {"hook-0", "hook-1"} <= {path.name for path in local.folder.iterdir()}
    assert not re.search("warning|--preload", result.text)


@pytest.mark.parametrize(("cards", "is_forked"), [("0,1", False), ("", True)])
def test_a_release_that_keeps_the_count_of_cards_is_left_out(
    local, driver, library, cards, is_forked
):
    (library.parent / "version.py").write_text("__version__ = '2.3.1+cu121'")

    assert (
        local.launch(*PLAIN, *trainer(local), **driver, CUDA_VISIBLE_DEVICES=cards).wait().code == 0
    )
    assert seen(local) == [(is_forked, "first")] * 2


@pytest.mark.quick
def test_what_comes_before_an_unsafe_library_is_still_preloaded(local, library):
    library.write_text(f"{STAND_IN}print('importing torch')")
    (library.parent.parent / "transformers.py").write_text(
        "import os; RANK = os.environ['PSBOOT_RANK']"
    )
    words = trainer(
        local, f"assert transformers.RANK == str(TASK)\n{REPORT}", "import torch, transformers"
    )

    assert local.launch(*PLAIN, *words).wait().code == 0
    assert seen(local) == [(True, "first")] * 2
    assert local.path("logs", "worker-1.log").read_text() == "importing torch\n"


@pytest.mark.parametrize("changed", ["site-packages/torch/__init__.py", "task.py"])
@pytest.mark.usefixtures("library")
def test_a_file_that_changes_between_attempts_is_not_served_stale(local, changed):
    line = "TEXT = 'second'" if "torch" in changed else "import os; os.environ['A'] = '1'"
    edit = f"text = open({changed!r}).read(); open({changed!r}, 'w').write(text.replace('# Edit.', {line!r}, 1))"
    words = trainer(
        local, f"{REPORT}\nif not ATTEMPT:\n    {edit}\n    sys.exit(1)", "# Edit.\nimport torch"
    )
    with (local.folder / "site-packages/torch/__init__.py").open("a") as file:
        file.write("# Edit.")

    assert local.launch("--framework=plain", "--max_restarts=1", *words).wait().code == 0
    assert seen(local, 0) == [(True, "first")]
    assert seen(local, 1) == [(False, "second" if "torch" in changed else "first")]


def fork_servers(host):
    return [process for process in host.processes() if "forkserver" in " ".join(process.cmdline())]


@pytest.mark.usefixtures("library")
def test_the_server_leaves_when_no_task_can_need_it(local):
    run = local.launch(*PLAIN, *trainer(local, f"{REPORT}\nforever()"))
    local.wait_for_marks("seen0", 2)

    wait_for(lambda: not fork_servers(local))
    assert (run.popen.poll(), seen(local)) == (None, [(True, "first")] * 2)


def test_the_server_gives_its_memory_to_the_tasks(slurm):
    body = "mark('warm', WARM); await_marks('grow'); data = b'x' * 1700 * 2**20; forever()"
    words = trainer(slurm, body, "import sys; WARM = 'numpy' in sys.modules; import numpy")
    slurm.launch(
        "--framework=plain",
        "--gres=gpu:1",
        "--noexclusive",
        "--mem=2100M",
        "--max_restarts=1",
        *words,
    )
    assert slurm.wait_for_marks("warm", 1) == {"worker-0": True}
    assert fork_servers(slurm)

    slurm.path("marks", "grow").mkdir()
    slurm.path("marks", "grow", "now.json").write_text("1")

    wait_for(lambda: not fork_servers(slurm))


@pytest.mark.parametrize("wrapper", ["uv", "conda", "pixi"])
@pytest.mark.usefixtures("library")
def test_behind_a_wrapper_the_tasks_get_its_environment(local, wrapper):
    require(wrapper if wrapper != "uv" else str(Path(sys.executable).parent / "uv"))
    (local.folder / "pixi.toml").write_text(
        '[workspace]\nchannels = []\nplatforms = ["linux-64", "linux-aarch64"]'
    )
    conda = Path(shutil.which("conda") or "/").resolve().parent.parent
    words = {
        "uv": ["uv", "run", "--offline", "--no-project", "--python", sys.executable, "task.py"],
        "conda": ["conda", "run", "--prefix", conda, "python", "task.py"],
        "pixi": ["pixi", "run", "python", "task.py"],
    }[wrapper]
    names = "('PATH', 'CONDA_PREFIX', 'UV', 'VIRTUAL_ENV', 'PIXI_PROJECT_ROOT', 'PSBOOT_RANK')"
    trainer(local, f"{REPORT}\nmark('env', [sys.prefix, sys.argv, *map(os.getenv, {names})])")
    for name, flags in (("x", []), ("plain", ["--preload="])):
        result = local.launch(*PLAIN, *flags, "--", *words, "a b", name=name).wait()
        assert result.code == 0, result.text

    assert seen(local) == [(True, "first")] * 2
    assert local.marks("env") == local.marks("env", "plain")


@pytest.mark.parametrize(
    ("in_call", "is_forked"), [("torch.PID", True), ("__import__('torch').PID", False)]
)
@pytest.mark.usefixtures("library")
def test_an_executor_preloads_what_its_functions_use(local, in_call, is_forked):
    (local.folder / "caller.py").write_text(
        f"import os, psboot, torch\ndef call():\n    return {in_call} != os.getpid()\n"
        "with psboot.Executor(run_name='x', backend='local') as pool:\n"
        "    print(pool.submit(call).result())"
    )

    assert local.run("python", "caller.py") == (0, f"{is_forked}\n")
