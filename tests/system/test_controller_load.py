"""psboot asks Slurm little, and keeps what it has learnt."""

import json
import shutil

from tests.lab.hosts import wait_for

PLAIN = "--framework=plain"
HELD = (PLAIN, "--detach", "--slurm_arg=--hold")


def count_calls(host):
    """Return a function that lists the runs' states, with the Slurm calls that this took."""
    log = host.folder / "calls"
    host.stand_in(
        **dict.fromkeys(("scontrol", "squeue", "sinfo"), f'echo >> {log}; exec $real "$@"')
    )

    def list_runs(*flags):
        log.unlink(missing_ok=True)
        runs = json.loads(host.psboot("list", "--json", *flags).text)
        return {r["run_name"]: r["state"] for r in runs}, log.exists() and log.stat().st_size

    return list_runs


def test_list_does_not_end_a_run_whose_job_is_newer_than_its_look_at_the_queue(slurm):
    for name in "ax":
        slurm.launch(*HELD, "--", "true", name=name).wait()
    # This listing shows the queue as it was before the last job came.
    slurm.stand_in(squeue=f'"$real" "$@" | grep -v "^{slurm.view().job.job_id}[^0-9]"')
    states = [run["state"] for run in json.loads(slurm.psboot("list", "--json").text)]

    assert (states, slurm.view().state) == (["pending", "pending"], "pending")


def test_list_asks_at_most_three_times_and_not_at_all_about_ended_runs(user):
    user.launch(PLAIN, "--detach", "--", "false", name="failed").wait()
    for name in ("held", "gone"):
        user.launch(*HELD, "--", "true", name=name).wait()
    user.launch(*HELD, "--slurm_arg=--comment=mine", "--", "true", name="commented").wait()
    user.run("sbatch", "--wrap=psboot --run_name=inside --framework=plain -- sleep 999")
    user.wait_for_end("failed")
    user.wait_for_state("running", name="inside")
    user.run("scancel", user.view("gone").job.job_id)
    for number in range(20):
        shutil.copytree(user.path(name="failed"), user.path(name=f"old{number}"))
    list_runs = count_calls(user)

    states, calls = list_runs()
    assert [states[name] for name in ("old7", "held", "commented", "gone", "inside")] == [
        *("failed", "pending", "pending", "cancelled", "running")
    ]
    assert calls <= 3
    assert list_runs("--state=cancelled")[0] == {"gone": "cancelled"}
    for name in ("held", "commented", "inside", "gone"):
        user.psboot("cancel", name)
    states, calls = list_runs()
    assert (set(states.values()), calls) == ({"failed", "cancelled"}, 0)

    user.launch(*HELD, "--", "false", name="failed").wait()
    assert list_runs()[0]["failed"] == "pending"


def test_an_ending_stays_when_slurm_forgets_the_job(user):
    user.launch(*HELD, "--", "true").wait()
    user.run("scancel", user.view().job.job_id)
    wait_for(lambda: not user.queue())
    assert user.status()["state"] == "cancelled"
    user.stand_in(
        scontrol='[[ $* != *"show job"* ]] && exec $real "$@"; echo Invalid job id >&2; exit 1'
    )
    assert user.status()["state"] == "cancelled"


def test_a_long_wait_for_a_pending_job_asks_seldom(user):
    user.launch(*HELD, "--", "true").wait()
    count_calls(user)
    # Time passes a hundred times as fast for this program.
    program = """
import os, time
real = time.monotonic
time.monotonic = lambda: 100 * real()
from psboot.launcher.control.tracking import TrackedRun
from psboot.runs.folder import RunFolder
run = TrackedRun(RunFolder(os.path.abspath("runs/x")))
run.wait(60)
before = os.path.getsize("calls")
run.wait(300)
print(os.path.getsize("calls") - before)
"""
    assert 0 < int(user.run("python", "-c", program).text) <= 5 * 6
