"""Sweeps read from files, and trials that are small clusters of several workers."""

import json
import re

from tests.lab.hosts import REPOSITORY

NAMED = 'NAME = os.path.basename(os.environ["PSBOOT_TRAIN_DIR"]) + "-" + NAME\n'


def test_a_trial_of_one_process_sees_a_single_task_slurm_environment(slurm):
    probe = slurm.probe("describe(); await_marks('seen', 4)")
    assert slurm.launch("--num_nodes=2", "--sweep=n=0,1,2,3", *probe, PMI_RANK="1").wait().code == 0

    env = next(s["env"] for s in slurm.marks("seen").values() if s["env"]["PSBOOT_NODE"] == "gpu02")
    names = (
        "SLURM_PROCID",
        "SLURM_NODEID",
        "SLURM_NTASKS",
        "SLURM_NODELIST",
        "LOCAL_RANK",
        "PMI_RANK",
    )
    assert [env.get(name) for name in names] == ["0", "0", "1", "gpu02", None, None]


def test_trials_from_a_file_train_with_two_workers_each(slurm):
    (slurm.folder / "t.csv").write_bytes(b'\xef\xbb\xbfsteps;note\r\n60;"a;b"\r\n;\r\n80;c\r\n')
    flags = ("--framework=torch", "--sweep_file=t.csv", "--workers_per_trial=2", "--preload=auto")
    script = ("python", REPOSITORY / "examples" / "torch_ddp.py")
    result = slurm.launch(*flags, "--env=NOTE={psboot.sweep.note}", "--", *script).wait()

    assert result.code == 0, result.text
    trials = slurm.status()["trials"]
    assert [t["parameters"] for t in trials] == [
        {"steps": "60", "note": "a;b"},
        {"steps": "80", "note": "c"},
    ]
    assert [(t["state"], t["result"]["workers"]) for t in trials] == [("succeeded", 2)] * 2
    assert trials[1]["folder"] == str(slurm.path("trials", "1"))
    assert "--preload auto has imported torch\n" in result.text


def test_a_trial_spans_nodes_with_a_ps_of_its_own_and_fails_as_one(slurm):
    probe = slurm.probe(
        NAMED
        + """
describe()
if ROLE == "ps":
    forever()
await_marks("seen", 5 * (1 + ("--n=bad" in sys.argv)))
if "--n=bad" in sys.argv:
    1 / 0 if TASK == 3 else forever()
"""
    )
    result = slurm.launch(
        "--num_nodes=2", "--sweep=n=good,bad", "--workers_per_trial=4", *probe
    ).wait()

    seen = slurm.marks("seen")
    cluster = json.loads(seen["0-worker-3"]["env"]["TF_CONFIG"])["cluster"]
    assert [address.split(":")[0] for address in cluster["worker"]] == ["gpu01"] * 2 + ["gpu02"] * 2
    assert cluster["ps"] == [seen["0-ps-0"]["env"]["PSBOOT_ADDRESS"]]
    assert [trial["state"] for trial in slurm.status()["trials"]] == ["succeeded", "failed"]
    assert "root cause: trial-1.worker-3 on gpu02 exited with code 1" in result.text
    assert "ZeroDivisionError" in slurm.psboot("logs", "x", "--failed").text
    assert slurm.leftovers(5) == []


def test_hydras_optuna_sweeper(slurm):
    search = ("hydra/sweeper=optuna", "hydra.sweeper.n_trials=4", "hydra.sweeper.n_jobs=2")
    app = REPOSITORY / "examples" / "hydra_app.py"
    result = slurm.run(
        "python", app, "-m", "hydra/launcher=psboot", *search, "lr=interval(0.05,0.45)"
    )

    assert result.code == 0, result.text
    values = [
        json.loads(p.read_text())["return_value"]
        for p in slurm.folder.glob("multirun/*/*/.psboot/*/trials/*/result.json")
    ]
    assert len(values) == 4
    assert float(re.search(r"Best value: (\S+)", result.text)[1]) == min(values)
