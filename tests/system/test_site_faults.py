"""When the site cannot start a job, the run says why, and nobody is told that it was cancelled."""

import os
from pathlib import Path

import pytest

from tests.lab.hosts import wait_for

PLAIN = "--framework=plain"


def install(host, key, body):
    """Make a shell script the site's `key`, such as its Prolog."""
    script = Path(host.env["CLUSTER_DIR"], key)
    script.write_text(f"#!/bin/sh\n{body}\n")
    script.chmod(0o755)
    host.reconfigure(f"{key}={script}")


@pytest.mark.parametrize(
    ("node", "flags"),
    [
        ("gpu02", ()),
        ("gpu01", ("--noexclusive", "--gres=gpu:1")),
        ("gpu02", ("--slurm_arg=--hint=nomultithread",)),
        ("gpu02", ("--detach", "--slurm_arg=--no-requeue")),
        ("gpu01", ("--detach", "--slurm_arg=--no-requeue")),
    ],
)
def test_a_failed_prolog_is_named_with_its_node(user_slurm, node, flags):
    user = user_slurm("1,1")
    install(user, "Prolog", f'[ "$SLURMD_NODENAME" != {node} ]')
    user.launch(PLAIN, "-N2", *flags, "--", "true").wait()
    user.psboot("wait", "x")
    status = user.status()
    assert status["state"] == "failed", status
    assert status["failure"]["reason"] == f"the site's prolog failed on {node}", status


def test_a_job_that_slurm_holds_says_how_to_free_it(user_slurm):
    user = user_slurm("1,1")
    install(user, "Prolog", '[ "$SLURMD_NODENAME" != gpu01 ]')
    job = user.launch(PLAIN, "--detach", "--", "true").wait().text.split()[-1]
    wait_for(lambda: "held" in user.run("squeue", "-ho%r").text, every=0.2)
    phase = user.status()["phase"]
    assert ("gpu01" in phase, f"`scontrol release {job}`" in phase) == (True, True), phase
    user.run("scontrol", "release", job)
    assert user.psboot("wait", "x").code == 0


def test_a_job_that_cannot_open_its_output(user_slurm):
    user = user_slurm("1")
    private = user.folder / "login-only"
    private.mkdir()
    user.as_user().run("mount", "-t", "tmpfs", "tmpfs", private)
    user.launch(PLAIN, "--detach", f"--base_folder={private}", "--", "true").wait()
    wait_for(lambda: not user.queue())
    said = user.psboot("status", "x", f"--base_folder={private}").text
    assert ("x: failed" in said, "could not open logs/batch.out" in said) == (True, True), said


def test_a_job_keeps_its_nodes_if_the_controller_is_away_as_it_starts(own_slurm):
    slurm = own_slurm("1,1", "--conf", "MessageTimeout=2")
    up, go = slurm.folder / "up", slurm.folder / "go"
    install(slurm, "TaskProlog", f"touch {up}; until [ -e {go} ]; do sleep 0.1; done")
    calls = slurm.folder / "calls"
    slurm.stand_in(scontrol=f'$real "$@" || {{ echo >> {calls}; exit 1; }}')
    slurm.launch(PLAIN, "--detach", "-N2", "--", "true").wait()
    wait_for(up.exists)
    slurm.stop_controller()
    calls.write_text("")
    go.touch()
    wait_for(lambda: os.path.getsize(calls) >= 2)
    slurm.start_controller()
    assert slurm.psboot("wait", "x").code == 0
    assert slurm.view().launch.event.restarts == 0


def test_a_job_tries_a_step_first_if_any_of_its_queries_was_slow(slurm):
    slow, steps = slurm.folder / "slow", slurm.folder / "steps"
    first_in_job = f'[ "$SLURM_JOB_ID" ] && mkdir {slow} 2>/dev/null && sleep 4'
    slurm.stand_in(
        scontrol=f'{first_in_job}; exec $real "$@"',
        srun=f'echo "$*" >>{steps}; exec $real "$@"',
    )
    slurm.launch(PLAIN, "--detach", "--", "true").wait()

    assert slurm.psboot("wait", "x").code == 0
    assert "--immediate" in steps.read_text().splitlines()[0]


def test_a_run_that_begins_inside_a_job_waits_for_the_controller(own_slurm):
    slurm = own_slurm("1,1", "--conf", "MessageTimeout=2")
    run = "psboot --run_name=x --framework=plain -N2 -- true"
    script = f"touch up; until [ -e go ]; do sleep 0.1; done; {run}"
    slurm.run("sbatch", "-N2", "--output=out", f"--wrap={script}")
    wait_for((slurm.folder / "up").exists)
    slurm.stop_controller()
    (slurm.folder / "go").touch()
    wait_for(lambda: "waiting for it" in (slurm.folder / "out").read_text())
    slurm.start_controller()
    assert slurm.wait_for_state("succeeded", "failed").state == "succeeded"
