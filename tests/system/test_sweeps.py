"""Sweeps place, retry and report their trials, also when Hydra launches them."""

import json
import re
import textwrap

import pytest

from tests.lab.hosts import REPOSITORY


def test_trials_fill_every_slot_and_never_wait_for_a_batch(slurm):
    probe = slurm.probe("""
        describe()
        await_marks("seen", 8 if TASK else 12)
        with open(os.path.join(os.environ["PSBOOT_TRAIN_DIR"], "result.json"), "w") as file:
            json.dump({"score": TASK / 4, "note": "text"}, file)
        print("I am", NAME)
    """)
    grid = ("--sweep", "lr=1,2,3,4,5,6", "--sweep", 'net="64,64",é', "--jobs_per_gpu=2")
    result = slurm.launch("--num_nodes=2", *grid, *probe, "-n{psboot.sweep.net}").wait()

    assert result.code == 0, result.text
    seen = slurm.marks("seen")
    first = [seen[f"trial-{n}"]["env"] for n in range(8)]
    pins = sorted(env["PSBOOT_NODE"][-1] + env["CUDA_VISIBLE_DEVICES"] for env in first)
    assert pins == ["10", "10", "11", "11", "20", "20", "21", "21"]
    assert seen["trial-10"]["argv"] == ["-n64,64", "--lr=6"]
    assert json.loads(slurm.path("trials", "11", "params.json").read_text()) == {
        "lr": "6",
        "net": "é",
    }
    assert slurm.path("logs", "trial-7.log").read_text() == "I am trial-7\n"
    assert re.search(r"trial +state +lr +net +score\n", result.text)
    assert re.search(r"\n10 +succeeded +6 +64,64 +2.5\n", result.text)


@pytest.mark.quick
def test_a_failed_trial_stops_no_other_and_only_it_runs_again(local):
    probe = local.probe("""
        mark(f"ran{ATTEMPT}")
        if sys.argv[1] == "--kind=flaky" and ATTEMPT == 0:
            sys.exit(3)
        if sys.argv[1] == "--kind=broken" and not os.path.exists("fixed"):
            raise ValueError("bad kind")
    """)
    arguments = ("--sweep=kind=broken,flaky,fine", "--max_restarts=1", *probe)
    result = local.launch(*arguments).wait()

    assert result.code == 1
    line = "failed with kind=broken: trial-0 on local0 exited with code 1: ValueError: bad kind"
    assert line in result.text
    assert [task["state"] for task in local.status()["tasks"]] == ["failed", *["succeeded"] * 2]
    assert "[trial-0] ValueError: bad kind" in local.psboot("logs", "x", "--failed").text
    (local.folder / "fixed").touch()
    assert local.launch(*arguments).wait().code == 0
    ran = [list(local.marks(f"ran{attempt}")) for attempt in range(3)]
    assert ran == [["trial-0", "trial-1", "trial-2"], ["trial-0", "trial-1"], ["trial-0"]]


def test_a_requeued_sweep_runs_only_what_has_not_succeeded(slurm):
    probe = slurm.probe("""
        mark(f"ran{ATTEMPT}")
        if TASK == 1 and ATTEMPT == 0:
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
            mark("waiting")
            forever()
    """)
    slurm.launch("--detach", "--gres=gpu:1", "--sweep=a=1,2,3", *probe).wait()
    slurm.wait_for_marks("waiting", 1)
    slurm.run("scontrol", "requeue", slurm.view().job.job_id)

    assert slurm.wait_for_state("succeeded", "failed", "preempted").state == "succeeded"
    assert (len(slurm.marks("ran0")), list(slurm.marks("ran1"))) == (3, ["trial-1"])


def test_a_hung_trial_fails_alone(local):
    probe = local.probe("TASK or forever()")
    result = local.launch("--sweep=a=1,2", "--hang_timeout=3", *probe).wait()

    assert "failed with a=1: hung" in result.text
    assert [task["state"] for task in local.status()["tasks"]] == ["failed", "succeeded"]


HYDRA_APP = """
    import json, os, hydra
    from hydra.core.config_store import ConfigStore
    from hydra.core.plugins import Plugins
    Plugins.instance()  # This reloads the plugins, so it must precede the patch below.
    from hydra_plugins.psboot_launcher.launcher import PsbootLauncher

    def launch(*arguments, launch=PsbootLauncher.launch, **named):
        jobs = launch(*arguments, **named)
        seen = [(job.status.name, repr(job._return_value), job.cfg.lr) for job in jobs]
        print("jobs:", json.dumps(seen))
        return jobs

    PsbootLauncher.launch = launch
    ConfigStore.instance().store("config", {"lr": 1})

    @hydra.main(config_name="config", version_base="1.3")
    def main(config):
        if config.lr == 9:
            os.kill(os.getpid(), 9)
        return {"inverse": 1 / config.lr, "role": os.environ["PSBOOT_ROLE"]}

    main()
"""


def backend_of(host):
    return f"hydra.launcher.backend={'slurm' if host.cluster else 'local'}"


def test_hydra_gets_each_jobs_value_or_error(host):
    (host.folder / "app.py").write_text(textwrap.dedent(HYDRA_APP))
    result = host.run(
        "python", "app.py", "-m", "hydra/launcher=psboot", backend_of(host), "lr=4,0,9"
    )

    done, raised, killed = json.loads(re.search(r"^jobs: (.*)", result.text, re.MULTILINE)[1])
    assert done == ["COMPLETED", "{'inverse': 0.25, 'role': 'trial'}", 4]
    assert raised == ["FAILED", "ZeroDivisionError('division by zero')", 0]
    assert (killed[0], "killed by SIGKILL" in killed[1]) == ("FAILED", True)
    assert (result.code, "ZeroDivisionError: division by zero" in result.text) == (1, True)
    assert len(list(host.folder.glob("multirun/*/*/[012]/.hydra/config.yaml"))) == 3


def test_the_hydra_example(slurm):
    app = REPOSITORY / "examples" / "hydra_app.py"
    result = slurm.run("python", app, "-m", "hydra/launcher=psboot", "lr=0.1,0.5")

    assert result.code == 0, result.text
    assert re.search(r"\n0 +succeeded +0 +0.000132923\n1 +succeeded +1 +0\n", result.text)
