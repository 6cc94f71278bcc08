"""The Hydra launcher obeys or refuses each flag, and can submit and return."""

import json

import pytest

_APP = """
import hydra
@hydra.main(version_base="1.3")
def main(config):
    return config.a * 2
main()
"""


def multirun(host, *overrides):
    (host.folder / "app.py").write_text(_APP)
    return host.run("python", "app.py", "-m", "hydra/launcher=psboot", *overrides, "+a=1,2")


@pytest.mark.parametrize(
    "overrides",
    [
        ("hydra.launcher.detach=true", "hydra.launcher.slurm_arg=[--hold]"),
        ("hydra.launcher.flags=[--detach,--snapshot,'--slurm_arg=--hold']",),
    ],
)
def test_detach_returns_before_the_jobs_run(slurm, overrides):
    (slurm.folder / ".gitignore").write_text("tmp\nmultirun")
    result = multirun(slurm, *overrides)
    (run,) = json.loads(slurm.psboot("list", "--json").text)
    assert (result.code, run["state"]) == (0, "pending"), result.text
    assert f"submitted job {run['job_id']}" in result.text

    slurm.run("scontrol", "release", run["job_id"])
    assert slurm.psboot("wait").code == 0
    results = [trial["result"] for trial in slurm.status(run["run_name"])["trials"]]
    assert results == [{"return_value": 2}, {"return_value": 4}]
    assert len(list(slurm.folder.glob("multirun/*/*/[01]/.hydra"))) == 2
    assert "Hydra launched" in slurm.psboot("rerun", run["run_name"], "--run_name=again").text


@pytest.mark.parametrize(
    ("flag", "code", "expected"),
    [
        ("--dry_run", 0, "Would run 2 trials"),
        ("--run_name=mine", 2, "--run_name cannot go with"),
        ("--sweep=b=1", 2, "--sweep cannot go with"),
        ("--ssh=nowhere.invalid:project", 2, "cannot work on nowhere.invalid over ssh"),
    ],
)
def test_no_flag_is_dropped(local, flag, code, expected):
    result = multirun(local, "hydra.launcher.backend=local", f"hydra.launcher.flags=['{flag}']")

    assert (result.code, expected in result.text) == (code, True), result.text
    assert not (local.folder / "runs").exists()


def test_a_default_detach_is_not_dropped_in_silence(local):
    (local.folder / "psboot.flags").write_text("--detach")
    result = multirun(local, "hydra.launcher.backend=local")

    assert result.code == 0, result.text
    assert "set hydra.launcher.detach=true" in result.text


def test_every_batch_gets_the_first_snapshot_and_finds_data_outside_it(local):
    project = local.folder / "project"
    project.mkdir()
    (local.folder / "data").write_text("read")
    (project / ".gitignore").write_text("multirun")
    (project / "app.py").write_text(f"""
import hydra, pathlib
@hydra.main(version_base="1.3")
def main(config):
    pathlib.Path({str(project / "app.py")!r}).write_text("raise SystemExit('edited')")
    return pathlib.Path(config.data).read_text()
main()
""")
    result = local.run(
        *("env", "-C", project, "python", "app.py", "-m", "hydra/launcher=psboot"),
        *("hydra.launcher.backend=local", "hydra.launcher.snapshot=true"),
        *("hydra.sweeper.max_batch_size=1", "+a=1,2", "+data=../data"),
    )

    assert result.code == 0, result.text
    jobs = [json.loads(path.read_text()) for path in project.glob("runs/**/hydra_job.json")]
    assert [job["value"] for job in jobs] == ["read", "read"]
