"""Reading a job's memory limit and OOM kills from mock cgroup folders, and reporting them."""

import pytest

from psboot.coordinator.shared.blame import task_failure
from psboot.hardware.memory import JobMemory
from psboot.plan.tasks import Task
from psboot.protocol.events import TaskVitals
from psboot.protocol.messages import TaskExited
from psboot.spec.settings import Settings

V2 = {
    "cgroup": "0::/slurmstepd.scope/job_7/step_0/user/task_0\n",
    "slurmstepd.scope/job_7/memory.max": "4294967296\n",
    "slurmstepd.scope/job_7/step_0/user/task_0/memory.max": "max\n",
    "slurmstepd.scope/job_7/step_0/user/task_0/memory.events": "low 0\noom 9\noom_kill 2\noom_group_kill 0\n",
}
V1 = {
    "cgroup": "5:cpu,cpuacct:/slurm\n4:memory:/slurm/uid_1/job_7/step_0\n0::/\n",
    "memory/slurm/uid_1/job_7/memory.limit_in_bytes": "4294967296\n",
    "memory/slurm/uid_1/job_7/step_0/memory.limit_in_bytes": "9223372036854771712\n",
    "memory/slurm/uid_1/job_7/step_0/memory.oom_control": "oom_kill_disable 0\nunder_oom 0\noom_kill 2\n",
}


@pytest.mark.parametrize(("files", "limit", "kills"), [(V2, 4, 2), (V1, 4, 2), ({}, 8, 0)])
def test_the_limit_and_the_oom_kills_are_read_from_the_cgroup(tmp_path, files, limit, kills):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    memory = JobMemory(str(tmp_path), str(tmp_path / "cgroup"))

    assert memory.limit({"SLURM_MEM_PER_CPU": "2048", "SLURM_CPUS_ON_NODE": "4"}) == limit << 30
    assert memory.kills() == kills


@pytest.mark.parametrize(
    ("code", "kills", "line", "is_for_memory"),
    [
        (-9, 1, "", True),
        (1, 1, "DataLoader worker is killed by signal: Killed.", True),
        (1, 1, "KeyError", False),
        (-9, 0, "", False),
    ],
)
def test_only_evidence_makes_it_a_kill_for_memory(code, kills, line, is_for_memory):
    vitals = TaskVitals("worker-0", 0, peak_memory=3 << 30)
    exited = TaskExited(
        "worker-0",
        0,
        code,
        0,
        last_lines=(line,),
        vitals=vitals,
        memory_limit=4 << 30,
        memory_kills=kills,
    )
    failure = task_failure(Settings("x", "/x"), Task("worker", 0, "n1"), exited)

    evidence = "1 out-of-memory kill; its peak was 3.0 GiB; the job's limit on the node is 4.0 GiB"
    assert (evidence in failure.reason) == is_for_memory
