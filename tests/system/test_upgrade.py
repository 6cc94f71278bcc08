"""Runs that a release has started must go on after an upgrade to this code."""

import json
import os
import subprocess

import pytest

from tests.lab.hosts import ON_CUE, REPOSITORY, wait_for
from tests.unit.cli.test_stored_runs import is_superset

RELEASES = FIRST_RELEASE, _, LATEST_RELEASE = "5cad4d1", "3711fb6", "f90c595"
EACH_RELEASE = pytest.mark.parametrize("installed", RELEASES, indirect=True)


@pytest.fixture
def installed(request, tmp_path_factory):
    """A link to a release's code, which `upgrade` points at this repository."""
    place = tmp_path_factory.mktemp("installed")
    release = getattr(request, "param", FIRST_RELEASE)
    archive = subprocess.run(
        ["git", "-C", REPOSITORY, "archive", "--prefix=old/", release, "psboot"],
        capture_output=True,
        check=False,
    )
    if archive.returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs the git history")
    subprocess.run(["tar", "-x", "-C", place], input=archive.stdout, check=True)
    (place / "link").symlink_to("old")
    return place / "link"


def upgrade(installed):
    installed.unlink()
    installed.symlink_to(REPOSITORY)


def queue_with_old_code(slurm, installed, *words):
    flags = ("--detach", "--slurm_arg=--hold", "--num_nodes=2")
    assert slurm.launch(*flags, *words, PYTHONPATH=str(installed)).wait().code == 0
    assert '"format": 1' in slurm.path("meta", "settings.json").read_text()
    upgrade(installed)
    return slurm.status()["job_id"]


@EACH_RELEASE
@pytest.mark.parametrize("flags", [("--max_restarts=1",), ("--max_restarts=1", "--sweep=a=1,2")])
def test_a_queued_job_runs_after_the_upgrade(slurm, installed, flags):
    probe = slurm.probe("""
        import psboot
        mark("new code", os.path.exists(os.path.join(psboot.__path__[0], "lifecycle")))
        ROLE == "ps" and forever()
        sys.exit(ATTEMPT == 0)
    """)
    job = queue_with_old_code(slurm, installed, *flags, *probe)
    assert slurm.status()["state"] == "pending"
    slurm.run("scontrol", "release", job)
    assert slurm.psboot("wait", "x").code == 0
    assert set(slurm.marks("new code").values()) == {True}


@EACH_RELEASE
def test_a_queued_job_can_be_cancelled_after_the_upgrade(slurm, installed):
    queue_with_old_code(slurm, installed, "--", "true")
    assert slurm.psboot("cancel", "x") == (0, "psboot: x is cancelled\n")
    wait_for(lambda: not slurm.queue())


def test_a_snapshot_of_the_first_release_keeps_its_checkpoints(local, installed):
    words = ("--framework=plain", "--snapshot", "--", "sh", "train.sh")
    for version, env in (("old", {"PYTHONPATH": str(installed)}), ("new", {})):
        (local.folder / "train.sh").write_text(f"echo {version} >> ckpt")
        assert local.launch(*words, **env).wait().code == 0
        # Only the new code stores this setting.
        assert ("partition" in local.path("meta", "settings.json").read_text()) == (not env)
    assert local.path("code", "ckpt").read_text() == "old\nnew\n"


def test_a_released_snapshot_goes_on_in_each_folder_that_it_saved_in(local, installed):
    (local.folder / ".gitignore").write_text("tmp\nignored\nboth\n")
    for name in ("ignored", "both", "empty"):
        (local.folder / name).mkdir()
    script = "mkdir -p both; for f; do mkdir -p $f; echo step >> $f/ckpt; wc -l < $f/ckpt; done"
    folders = ("ignored", "both", "empty", "new", "../beside")
    for env in ({"PYTHONPATH": str(installed)}, {}, {}):
        words = ("--framework=plain", "--snapshot", "--", "sh", "-c", script, "-", *folders)
        assert local.launch(*words, **env).wait().code == 0
    assert local.psboot("logs", "x", "--attempt=2").text.split() == ["3"] * len(folders)


@pytest.mark.parametrize("installed", [LATEST_RELEASE], indirect=True)
def test_no_finished_trial_with_settings_from_a_flag_file_runs_again(local, installed):
    (local.folder / "psboot.flags").write_text("--env=NOISE=1")
    for env in ({"PYTHONPATH": str(installed)}, {}, {}):
        words = ("--sweep=a=1", "--", "sh", "-c", "echo ran >>trials")
        assert local.launch(*words, **env).wait().code == 0
    assert (local.folder / "trials").read_text() == "ran\n"


@EACH_RELEASE
@pytest.mark.parametrize("flags", [("--detach", "--framework=plain"), ("--sweep=a=1,2",)])
def test_a_folder_opens_as_its_own_release_showed_it(slurm, installed, flags):
    old, task = {"PYTHONPATH": str(installed)}, slurm.probe("sys.exit(TASK == 1 or ATTEMPT == 0)")
    slurm.launch(*flags, "--max_restarts=1", *task, **old).wait()
    slurm.wait_for_end()
    shown = json.loads(slurm.psboot("status", "x", "--json", **old).text)

    assert (shown["state"], is_superset(slurm.status(), shown)) == ("failed", True)
    assert [slurm.psboot(verb, "x").code for verb in ("logs", "report")] == [0, 0]


@pytest.mark.parametrize("installed", [LATEST_RELEASE], indirect=True)
def test_a_chain_and_the_run_after_it_go_on_over_the_upgrade(slurm, installed):
    old, flags = {"PYTHONPATH": str(installed)}, ("--detach", "--framework=plain")
    slurm.launch(
        *flags, *ON_CUE, "--max_jobs=3", *slurm.probe("ATTEMPT or forever()"), **old
    ).wait()
    slurm.wait_for_state("running")
    slurm.launch(*flags, "--after=x", "--", "true", name="next", **old).wait()
    upgrade(installed)
    slurm.reach_time_limit(0)

    assert slurm.psboot("wait", "next").code == 0
    assert [job["reason"] for job in slurm.status()["jobs"]] == [
        "it reached its time limit",
        "succeeded",
    ]
