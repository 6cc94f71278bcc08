"""What Slurm prints and reads. Recorded output stands for versions and faults the lab lacks."""

import os

import pytest

from psboot.slurm import hostlist, srun_messages
from psboot.slurm.commands import SlurmError, call
from psboot.slurm.durations import parse_duration, warning_seconds
from psboot.slurm.gres import gpu_count, gpu_types
from psboot.slurm.jobs import Job
from psboot.slurm.pending import explanation


@pytest.mark.parametrize(
    ("text", "hosts"),
    [
        ("gpu-a-b-[1-2,7]", "gpu-a-b-1 gpu-a-b-2 gpu-a-b-7"),
        ("n[099-101]", "n099 n100 n101"),
        ("n[8-11]", "n8 n9 n10 n11"),
        ("n[3,1,2]", "n3 n1 n2"),
        ("a,nB[001,003],c", "a nB001 nB003 c"),
        ("r[0-1]_b[0-1]", "r0_b0 r0_b1 r1_b0 r1_b1"),
        ("n[1-2]-ib", "n1-ib n2-ib"),
        ("x[10-11]c[0-1]s0", "x10c0s0 x10c1s0 x11c0s0 x11c1s0"),
    ],
)
def test_host_lists(text, hosts):
    assert hostlist.expand(text) == hosts.split()


@pytest.mark.parametrize("text", ["n[5-3]", "n[1-", "n]", "", "n[]", "a,,b", "n[0-99999999999]"])
def test_bad_host_lists(text):
    with pytest.raises(ValueError, match="host"):
        hostlist.expand(text)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("5", 300),
        ("5:30", 330),
        ("1:05:30", 3930),
        ("2-1", 176_400),
        ("2-1:30", 178_200),
        ("1-0:0:7", 86_407),
        ("0", None),
        ("UNLIMITED", None),
    ],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


def test_the_warning_is_shorter_for_short_limits():
    assert [warning_seconds(None, limit) for limit in (60, 3600, None)] == [15, 120, 120]
    assert warning_seconds(45, 60) == 45


@pytest.mark.parametrize(
    ("gres", "count"),
    [
        ("(null)", 0),
        ("gpu", 1),
        ("gpu:a100:4(S:0,1),shard:8", 4),
        ("gpu:a100:2(S:0),gpu:v100:1(S:1)", 3),
        ("gres/gpu:2", 2),
        ("gpumem:40G", 0),
    ],
)
def test_gpu_counts(gres, count):
    assert gpu_count(gres) == count


@pytest.mark.parametrize(
    ("line", "state"),
    [
        ("slurmstepd: error: *** STEP 7.0 ON n1 CANCELLED AT 2024-01-01T10:00:00 ***", "cancelled"),
        ("slurmstepd-n1: error: *** JOB 7 ON n1 CANCELLED AT T DUE TO TIME LIMIT ***", "timed_out"),
        ("[2025-06-01T10:00:00.1] error: *** STEP 7.0 ON n1 CANCELLED AT T DUE TO PREEMPTION ***", "preempted"),
        ("error: *** STEP 7.0 ON n1 CANCELLED AT T DUE to SIGNAL Terminated ***", "cancelled"),
        ("error: *** JOB 7 ON n1 CANCELLED AT T DUE TO NODE FAILURE, SEE SLURMCTLD LOG FOR DETAILS ***", "failed"),
        ("srun: error: n1: task 0: Killed", None),
    ],
)  # fmt: skip
def test_why_slurm_stopped_a_job(line, state):
    assert srun_messages.stop_cause(line) == state


@pytest.fixture
def recorded(tmp_path, monkeypatch):
    """Put a Slurm command on PATH that plays back a recording and notes its arguments."""
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    def install(program, script):
        (tmp_path / program).write_text(f'#!/bin/sh\necho "$@" > {tmp_path}/arguments\n{script}\n')
        (tmp_path / program).chmod(0o755)
        return tmp_path / "arguments"

    return install


def test_a_job_on_another_cluster_is_asked_for_there(recorded):
    job = Job.from_sbatch("sbatch: warning: 2 nodes asked\n4242;east\n")
    arguments = recorded("scancel", "")
    job.cancel()

    assert arguments.read_text() == "-M east 4242\n"


def test_a_time_out_with_exit_code_0_is_no_answer(recorded):
    recorded(
        "scontrol", "echo 'slurm_load_jobs error: Socket timed out on send/recv operation' >&2"
    )

    with pytest.raises(SlurmError, match="timed out"):
        Job("7").has_step("0")


def test_a_job_name_cannot_pose_as_a_state(recorded):
    recorded("scontrol", "echo 'JobId=7 JobName=a JobState=FAILED UserId=u(1) MCS_label=N/A'\\\n"
             "  'Priority=1 QOS=n JobState=RUNNING Reason=None Dependency=(null) Restarts=2'\\\n"
             "  'Comment=x Restarts=9'")  # fmt: skip

    info = Job("7").info()
    assert (info.state, info.restarts) == ("RUNNING", 2)


def test_a_command_that_hangs_is_given_up(recorded):
    recorded("sinfo", "exec sleep 60")

    with pytest.raises(SlurmError, match="no answer from sinfo"):
        call(["sinfo"], timeout=0.1)


def test_nodes_that_are_down_are_not_explained_as_reserved():
    reason = "Nodes_required_for_job_are_DOWN,_DRAINED_or_reserved_for_jobs_in_higher_priority"
    assert explanation(reason, "7") == "too few of its nodes are up"


def test_a_gpus_type_needs_no_count():
    assert gpu_types("gpu:a100,gpu:3090:2,gpu:4,gpu,nvme:fast") == {"a100", "3090"}
