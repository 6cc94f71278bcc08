"""Services, evaluators and sidecars go with every kind of run."""

import pytest

from tests.lab.hosts import REPOSITORY, wait_for
from tests.system.test_api import run_program

MODEL = f"--service=model=python {REPOSITORY}/tests/trainers/slow_model.py {{psboot.port}}"
URL = "--env=URL=http://{psboot.service.model}"
ASKS = """
    import urllib.request
    urllib.request.urlopen(os.environ["URL"])
    mark("asked", f"{os.environ['PSBOOT_NODE']} {os.environ['CUDA_VISIBLE_DEVICES']}")
"""


@pytest.mark.parametrize("how", ["http:/health", "log:model loaded", "notify"])
def test_the_workers_wait_until_a_service_that_listens_is_ready(local, how):
    flags = ("--framework=plain", MODEL, URL, f"--service_ready=model={how}")
    run = local.launch(*flags, *local.probe(ASKS))
    wait_for((local.folder / "servers").exists)
    assert local.status()["tasks"][-1]["state"] == "waiting"
    (local.folder / "loaded").touch()
    assert run.wait().code == 0, run.text


@pytest.mark.parametrize("flags", [(), ("--jobs_per_gpu=2",), ("--framework=tf_coordinator",)])
def test_one_service_serves_a_whole_sweep_from_a_gpu_of_its_own(slurm, flags):
    (slurm.folder / "loaded").touch()
    task = slurm.probe(f"{ASKS}    NAME.endswith('ps-0') or ROLE == 'worker' and forever()")
    sweep = ("-N2", "--sweep=n=1,2,3,4,5,6", "--service_gpus=model=1", *flags)
    result = slurm.launch(MODEL, URL, *sweep, *task).wait()

    assert (result.code, "no task uses" in result.text) == (0, False), result.text
    assert (slurm.folder / "servers").read_text() == "gpu02 1\n"
    assert "gpu02 1" not in slurm.marks("asked").values()
    assert [trial["state"] for trial in slurm.status()["trials"]] == ["succeeded"] * 6


@pytest.mark.parametrize(("restarts", "code", "starts"), [(0, 1, 1), (1, 0, 2)])
def test_a_sweeps_service_is_blamed_for_its_crash_and_no_trial(local, restarts, code, starts):
    (local.folder / "loaded").touch()
    task = local.probe("""
        import contextlib, urllib.request
        if TASK == 1 and ATTEMPT == 0:
            with contextlib.suppress(OSError):
                urllib.request.urlopen(os.environ["URL"] + "/crash")
            forever()
    """)
    result = local.launch(MODEL, URL, "--sweep=n=1,2,3", f"--max_restarts={restarts}", *task).wait()

    assert (result.code, "service-0 (model) on local0 exited with code 3" in result.text) == (
        code,
        True,
    )
    assert len((local.folder / "servers").read_text().splitlines()) == starts
    assert "failed" not in [trial["state"] for trial in local.status()["trials"]]


def test_an_executors_calls_share_a_service(local):
    (local.folder / "loaded").touch()
    run_program(
        local,
        f"""
        import os, urllib.request
        flags = dict(service={MODEL.partition("=")[2]!r}, env={URL.partition("=")[2]!r})
        with psboot.Executor(run_name="x", backend="local", num_nodes=2, **flags) as pool:
            ask = lambda _: urllib.request.urlopen(os.environ["URL"]).status
            assert list(pool.map(ask, range(4))) == [200] * 4
        """,
    )
    assert len((local.folder / "servers").read_text().splitlines()) == 1


@pytest.mark.parametrize(
    ("framework", "variable"),
    [("torch", "WORLD_SIZE"), ("slurm", "SLURM_NTASKS"), ("jax", "SLURM_NTASKS")],
)
def test_an_evaluator_is_a_world_of_its_own_without_a_gpu(slurm, framework, variable):
    task = slurm.probe(
        f"mark('seen', [os.environ[n] for n in ('{variable}', 'CUDA_VISIBLE_DEVICES')])"
    )
    assert slurm.launch(f"--framework={framework}", "--evaluator", *task).wait().code == 0
    seen = slurm.marks("seen")
    assert (seen["evaluator-0"], seen["worker-0"]) == (["1", ""], ["2", "0,1"])


def test_each_trial_can_have_an_evaluator(local):
    task = local.probe("open(f'{ROLE}{sys.argv[1]}', 'x')")
    assert local.launch("--sweep=n=1,2", "--evaluator", *task).wait().code == 0
    names = sorted(path.name for path in local.folder.glob("*--n=*"))
    assert names == [f"{role}--n={n}" for role in ("evaluator", "worker") for n in (1, 2)]


def test_a_broken_evaluator_fails_the_run_only_after_the_training(local):
    task = local.probe("""
        mark(f"start{os.environ['PSBOOT_RESTARTS']}")
        assert ROLE != "evaluator"
        await_file("go")
        mark("trained")
    """)
    flags = ("--framework=torch", "--evaluator", "--max_worker_restarts=1", "--max_restarts=2")
    run = local.launch(*flags, *task)
    wait_for(lambda: "goes on without its evaluator" in run.text)
    (local.folder / "go").touch()

    assert (run.wait().code, "root cause: evaluator-0" in run.text) == (1, True)
    assert (list(local.marks("trained")), local.view().attempt) == (["worker-0"], 0)
    assert list(local.marks("start1")) == ["evaluator-0"]


def test_a_sidecar_gets_the_hostfile(local):
    flags = ("--framework=plain", "-N2", "--sidecar=copy=cp {psboot.hostfile} hosts")
    assert local.launch(*flags, *local.probe("await_file('hosts')")).wait().code == 0
    assert (local.folder / "hosts").read_text() == "local0 slots=1\nlocal1 slots=1\n"


def test_servers_that_psboot_kills_cast_no_doubt_on_the_chiefs_last_save(local):
    task = local.probe("""
        ROLE == "chief" or forever()
        mark(f"resumed{ATTEMPT}", os.path.basename(os.environ["PSBOOT_CHECKPOINT"]))
        for step in (1, 2) if ATTEMPT == 0 else ():
            with open(f"step-{step}", "w") as file:
                file.write("saved")
        sys.exit(ATTEMPT == 1)
    """)
    flags = ("--framework=tf_coordinator", "--checkpoint=step-*", "--max_restarts=1")
    assert [local.launch(*flags, *task).wait().code for _ in range(2)] == [0, 0]
    assert local.marks("resumed2") == {"chief-0": "step-2"}


def test_the_whole_parameter_server_example(own_slurm, lean):
    slurm = own_slurm("1,1,1")
    flags = ("-N3", "--framework=tf_coordinator", "--evaluator", "--preload=auto", "--min_nodes=2")
    flags += ("--checkpoint={psboot.train_dir}/ckpt-*", "--node_timeout=8", "--grace=5")
    command = ("--", "python", REPOSITORY / "examples/tf_parameter_server.py", "--steps=3000")
    log = slurm.path("logs", "chief-0.log")

    def saved_steps():
        lines = log.read_text().splitlines() if log.exists() else []
        return [int(line.split()[-1]) for line in lines if line.startswith("saved step")]

    run = slurm.launch(*flags, *command, **lean)
    wait_for(saved_steps)
    assert (slurm.psboot("cancel", "x").code, run.wait().code) == (0, 130)
    assert slurm.view().tasks["chief-0"].exit_code == 0
    stopped_at = saved_steps()[-1]

    run = slurm.launch(*flags, *command, **lean)
    wait_for(lambda: saved_steps()[-1] > stopped_at)
    slurm.set_link("gpu03", "down")  # The strategy would wait for its worker for ever.
    assert run.wait().code == 0, run.text
    assert f"resuming from step {stopped_at}\n" in log.read_text()
    assert (slurm.view().attempt, slurm.result()["step"]) == (2, 3000)
    assert slurm.result()["loss"] < 0.01
