"""psboot acts only on the jobs, folders and processes that belong to the run."""

import json
import shutil
import textwrap
from pathlib import Path

import pytest

from tests.lab.hosts import HERE, wait_for

PLAIN = "--framework=plain"
LATER = "--slurm_arg=--begin=now+1hour"


def wrap_sbatch(slurm, body):
    """Return a PATH on which sbatch runs `body` when it is really asked to submit."""
    wrapper, real = slurm.folder / "bin" / "sbatch", shutil.which("sbatch")
    wrapper.parent.mkdir()
    test = f'case "$*" in *--test-only*) exec {real} "$@";; esac'
    wrapper.write_text(f"#!/bin/sh\n{test}\n{body.replace('SBATCH', real)}\n")
    wrapper.chmod(0o755)
    return f"{wrapper.parent}:{slurm.env['PATH']}"


@pytest.mark.parametrize("flags", [("--detach",), ("--detach", "--slurm_arg=--comment=mine"), ()])
def test_another_job_with_the_same_id_and_name_is_not_cancelled(own_slurm, flags):
    slurm = own_slurm("0")
    run = slurm.launch(PLAIN, LATER, *flags, "--", "true")
    job = wait_for(lambda: slurm.view().job).job_id
    assert slurm.status()["state"] == "pending"
    for process in slurm.processes():
        process.kill()
    run.wait()
    slurm.stop_controller()
    with Path(slurm.env["SLURM_CONF"]).open("a") as conf:
        conf.write(f"FirstJobId={job}\n")
    slurm.run("sh", "-c", "rm -r $CLUSTER_DIR/state/*")
    slurm.start_controller("-c")
    other = slurm.run("sbatch", "--parsable", "-Jx", "--begin=now+1hour", "--wrap=true")
    assert other.text.strip() == job

    assert "has already ended" in slurm.psboot("cancel", "x").text
    assert slurm.queue() == ["PENDING"]


def test_a_run_of_another_cluster_is_neither_ended_nor_cancelled(slurm):
    slurm.launch(PLAIN, LATER, "--detach", "--", "true").wait()
    log = slurm.path("meta", "events.jsonl")
    log.write_text(log.read_text().replace('"site":"lab"', '"site":"east"'))
    status = slurm.status()
    assert (status["state"], "on the cluster east" in status["doubt"]) == ("pending", True)
    result = slurm.psboot("cancel", "x")
    assert (result.code, "on the cluster east" in result.text) == (1, True), result.text
    assert slurm.queue() == ["PENDING"]


def test_a_copy_of_a_live_runs_folder_does_not_cancel_it(slurm):
    slurm.launch(PLAIN, LATER, "--detach", "--", "true").wait()
    shutil.copytree(slurm.path(), slurm.path(name="copy"))
    result = slurm.psboot("cancel", "copy")
    assert (result.code, "is a copy" in result.text, slurm.queue()) == (2, True, ["PENDING"])


@pytest.mark.parametrize("flags", [(), ("--slurm_arg=--comment=mine",)])
def test_the_job_of_an_sbatch_that_timed_out_is_found(slurm, flags):
    path = wrap_sbatch(slurm, 'SBATCH "$@" >/dev/null; echo "Socket timed out" >&2; exit 1')
    result = slurm.launch(PLAIN, LATER, "--detach", *flags, "--", "true", PATH=path).wait()
    assert result.code == 0, result.text
    assert slurm.status()["job_id"] == slurm.run("squeue", "-h", "--format=%i").text.strip()


def test_the_job_of_a_launcher_that_died_in_sbatch_is_found(slurm):
    path = wrap_sbatch(slurm, 'SBATCH "$@" >/dev/null; kill -KILL $PPID')
    slurm.launch(PLAIN, LATER, "--detach", "--", "true", PATH=path).wait()
    assert slurm.status()["state"] == "pending"
    assert slurm.psboot("cancel", "x") == (0, "psboot: x is cancelled\n")
    wait_for(lambda: not slurm.queue())


@pytest.mark.parametrize("how", [(), ("--detach",)])
def test_a_run_whose_folder_was_replaced_stops_and_writes_nothing_there(slurm, how):
    old = ("--gpu_log_interval=0.05", "--", "sh", "-c", "while :; do echo old; sleep 0.1; done")
    slurm.launch(PLAIN, *how, *old)
    first = slurm.wait_for_state("running")
    wait_for(lambda: shutil.rmtree(slurm.path(), ignore_errors=True) or not slurm.path().exists())
    slurm.launch(PLAIN, "--detach", "--", "sleep", "300").wait()
    (node,) = slurm.wait_for_state("running").launch.event.nodes

    wait_for(lambda: slurm.queue() == ["RUNNING"] and len(slurm.agents()) == 1)
    assert slurm.status()["state"] == "running"
    assert first.submitted.submission not in slurm.path("meta", "events.jsonl").read_text()
    assert slurm.path("logs", "worker-0.log").read_text() == ""
    assert [path.name for path in slurm.path("gpu").iterdir()] == [f"{node}.jsonl"]


@pytest.mark.parametrize(("fate", "said"), [("removed", "there is no run"), ("moved", "cancelled")])
def test_a_run_whose_folder_is_gone_stops(host, fate, said):
    run = host.launch(PLAIN, "--num_nodes=2", "--", "sleep", "300")
    host.wait_for_state("running")
    host.path().rename(host.path(name="y"))
    if fate == "removed":
        wait_for(lambda: not host.run("rm", "-rf", host.path(name="y")).code)

    assert run.wait(60).code == 130
    assert "was removed or moved" in run.text
    assert not host.path().exists()
    assert said in host.psboot("status", "y").text.splitlines()[0]


def test_a_removed_runs_folder_is_not_recreated_by_a_last_save(local):
    probe = local.probe("""
        signal.signal(15, lambda *_: os.makedirs(os.environ["PSBOOT_TRAIN_DIR"]) or sys.exit())
        mark("up")
        forever()
    """)
    run = local.launch(PLAIN, *probe)
    local.wait_for_marks("up", 1)
    wait_for(lambda: not local.run("rm", "-rf", local.path()).code)
    assert (run.wait(60).code, local.path().exists()) == (130, False)


def test_a_queued_job_whose_folder_was_taken_leaves_at_once(slurm):
    slurm.launch(PLAIN, "--detach", "--slurm_arg=--hold", "--", "touch", "old").wait()
    job = slurm.view().job.job_id
    shutil.rmtree(slurm.path())
    result = slurm.launch(PLAIN, "--", "false").wait()
    assert (result.code, "root cause: worker-" in result.text) == (1, True), result.text
    slurm.run("scontrol", "release", job)
    wait_for(lambda: not slurm.queue(), 30)
    assert (slurm.status()["state"], (slurm.folder / "old").exists()) == ("failed", False)
    assert {log.read_text() for log in slurm.path("logs").glob("batch*")} == {""}


def test_the_watchdog_ignores_a_pid_in_its_environment(local):
    if not local.is_isolated:
        pytest.skip("a watchdog that goes wrong must be kept in a PID namespace, which needs root")
    bystander = local.start("sleep", "300")
    wait_for(lambda: bystander.process)
    script = """
        from psboot.agent.processes.watchdog import Watchdog
        from psboot.agent.workspace import Workspace
        Watchdog(Workspace.choose("run", "submission", "node", ""), 2)
    """
    # `cat` ends when the watchdog, which shares the pipe, has done its work.
    command = 'python -c "$0" 2>&1 | cat'
    assert local.run("sh", "-c", command, textwrap.dedent(script), last="0") == (0, "")
    assert bystander.popen.poll() is None


def test_a_process_that_got_a_tasks_pid_is_left_alone(local):
    if not local.is_isolated:
        pytest.skip("choosing a pid needs root")
    result = local.run("python", HERE / "recycled_pids.py")
    assert json.loads(result.text) == {
        "same pid": True,
        "leader": "alive",
        "daemon": "alive",
        "task child": "gone",
    }


def test_the_lab_never_runs_outside_its_namespaces(own_slurm):
    slurm = own_slurm("0")  # The outer lab sets CLUSTER_DIR, and protects the machine.
    before = slurm.run("cat", "/proc/self/mountinfo").text
    assert " /proc " in before
    inner = slurm.run(
        HERE / "slurm-cluster", "--gpus", "0", "--prefix", "in", "--", "sinfo", "-ho%N"
    )
    assert inner == (0, "in01\n")
    assert slurm.run("cat", "/proc/self/mountinfo").text == before


def test_a_job_is_known_although_the_site_adds_to_its_comment(own_slurm):
    site = own_slurm("1", "--job-submit", 'job.comment = (job.comment or "") .. ",project=x"')
    site.launch("--framework=plain", "--detach", "--", "sleep", "999").wait()
    site.wait_for_state("running")

    assert site.status()["state"] == "running"
    assert "x is cancelled" in site.psboot("cancel", "x").text


def test_a_step_is_known_under_the_name_that_the_user_gives_it(slurm):
    command = "psboot --run_name=x --framework=plain --slurm_arg=--job-name=mine -- sleep 999"
    slurm.run("sbatch", f"--wrap={command}")
    slurm.wait_for_state("running")

    assert slurm.status()["state"] == "running"
    assert "x is cancelled" in slurm.psboot("cancel", "x").text
