"""Colleagues can read a run in a shared folder, and only its owner can act on it."""

import json
import shutil

import pytest

from tests.lab.hosts import wait_for

LAUNCH = ("--run_name=x", "--framework=plain", "--detach", "--", "sh", "-c", "echo hi; sleep 999")


def start_in_team_folder(owner):
    """Start a run that the owner's group could write to, and return a colleague of that group."""
    owner.folder.chmod(0o2775)
    assert owner.run("sh", "-c", 'umask 002; exec psboot "$@"', "-", *LAUNCH).code == 0
    owner.wait_for_state("running")
    return owner.as_user("bin")


def test_a_colleague_reads_a_run_and_cannot_change_it(user):
    colleague = start_in_team_folder(user)
    before = user.path("meta", "events.jsonl").read_bytes()
    for words in (
        ("cancel", "x"),
        ("restart", "x"),
        ("stacks", "x"),
        ("exec", "x", "--", "true"),
        ("attach", "x"),
        LAUNCH,
    ):
        result = colleague.psboot(*words)
        assert (result.code, "only its owner, daemon," in result.text) == (2, True), result.text
    assert colleague.run("sh", "-c", "echo >> runs/x/meta/events.jsonl").code != 0

    assert colleague.status()["state"] == "running"
    assert wait_for(lambda: "hi" in colleague.psboot("logs", "x").text)
    assert colleague.psboot("report", "x").code == 0
    assert (user.folder / "x.report.html").owner() == "bin"
    assert user.path("meta", "events.jsonl").read_bytes() == before
    assert user.queue() == ["RUNNING"]


@pytest.mark.parametrize("replaced", ["", "settings.json"])
def test_no_program_from_another_users_file_is_run(user, replaced):
    start_in_team_folder(user)
    program, settings = user.folder / "theirs", user.path("meta", "settings.json")
    program.write_text("#!/bin/sh\ntouch ran\n")
    program.chmod(0o755)
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"python": str(program)}))
    shutil.chown(user.path("meta", replaced), "bin")

    assert user.psboot("stacks", "x").code == 2
    assert not (user.folder / "ran").exists()


def test_a_job_that_is_hidden_from_me_is_unknown(user_slurm):
    owner = user_slurm("1", "--conf", "PrivateData=jobs")
    colleague = start_in_team_folder(owner)
    status = colleague.status()
    assert (status["state"], "hides other users' jobs" in status["doubt"]) == ("running", True)
    assert json.loads(colleague.psboot("list", "--json").text)[0]["state"] == "running"
    assert owner.psboot("cancel", "x").code == 0
    assert colleague.status()["state"] == "cancelled"


def test_a_run_inside_a_job_in_a_hidden_partition_is_seen(user_slurm):
    user = user_slurm("1", "--partition", "Hidden=YES")
    user.run("sbatch", "--wrap=psboot --run_name=x --framework=plain -- sleep 999; sleep 999")
    user.wait_for_state("running")
    assert user.status()["state"] == "running"
    assert json.loads(user.psboot("list", "--json").text)[0]["state"] == "running"
    assert user.psboot("cancel", "x").text == "psboot: x is cancelled\n"
    assert user.queue() == ["RUNNING"]


def test_a_queued_job_runs_nothing_from_another_users_settings(user):
    user.launch("--framework=plain", "--detach", "--slurm_arg=--hold", "--", "touch", "ran").wait()
    shutil.chown(user.path("meta", "settings.json"), "bin")
    user.run("scontrol", "release", user.view().job.job_id)
    wait_for(lambda: not user.queue(), every=0.2)
    assert "is another user's run" in user.path("logs", "batch.out").read_text()
    assert not (user.folder / "ran").exists()
