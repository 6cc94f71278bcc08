"""Forms of later Slurm releases that the recordings in test_recorded_releases.py do not have.

The lines are the lab's own, changed where those versions' sources and manuals write them otherwise.
"""

import pytest

from psboot.slurm.environment import client_environment
from psboot.slurm.job_resources import parse_job_resources
from psboot.slurm.jobs import Job
from psboot.slurm.site import parse_site
from psboot.slurm.step import StepSpec, plan_step

JOB = (
    "JobId=7 JobName=a b UserId=u(1000) JobState=RUNNING NodeList=n[1-3] BatchHost=n1 {whole} "
    "JOB_GRES=gpu:h100:8   Nodes=n[1-2] CPU_IDs=0-63 Mem=500000 GRES=gpu:h100:{first}(IDX:0-3),nvme(CNT:5)"
    "   Nodes=n3 CPU_IDs=0-7,16-23 Mem=1000 GRES=gpu:h100:2(IDX:0,2) MinCPUsNode=1 {request}"
)


@pytest.mark.parametrize(
    ("asked", "first", "options", "gpus"),
    [
        ("TresPerNode=gres:gpu:h100:2", 2, [], [2, 2, 2]),
        ("TresPerNode=gres/gpu:h100:2,gres/nvme:5", 4, [], [2, 2, 2]),
        ("TresPerTask=cpu=8,gres/gpu=1", 2, ["--gres=gpu:2"], [2, 2, 2]),
        ("TresPerTask=cpu:8,gres/gpu:h100=2", 4, ["--gpus=10"], [4, 4, 2]),
        (
            "TresPerJob=gres/gpu:10 TresPerNode=gres/nvme:5",
            4,
            ["--gpus=10", "--gres=nvme:5"],
            [4, 4, 2],
        ),
    ],
)
def test_what_a_job_holds(asked, first, options, gpus):
    held = parse_job_resources(JOB.format(whole="OverSubscribe=OK", first=first, request=asked))
    step = plan_step(StepSpec(3), held, ["srun"])
    assert (held.uid, held.has_whole_nodes) == (1000, False)
    assert (step.options, list(step.gpus.values())) == (options, gpus)


def test_variables_that_later_versions_read_back():
    later = ["SLURM_TRES_PER_TASK", "SLURM_TRES_BIND", "SLURM_CPUS_PER_TASK", "SRUN_ERROR"]
    later += ["SLURM_TRES_PER_TASK_HET_GROUP_1", "SRUN_OUTPUT", "SBATCH_TRES_PER_TASK"]
    assert client_environment(dict.fromkeys(later, "1"), new_job=False).keys().isdisjoint(later)


def test_node_states():
    states = [
        "mixed-",
        "planned",
        "idle~",
        "allocated+",
        "drained*",
        "down~",
        "maint",
        "idle*",
        "inval",
    ]
    rows = "".join(f"p*|gpu:8(S:0-1)|96|1000|1|{state}|n{at}\n" for at, state in enumerate(states))
    assert [kind.state for kind in parse_site("", "", rows).kinds if kind.is_available] == states[
        :4
    ]


@pytest.mark.parametrize(
    ("said", "job"),
    [
        ("Budget: 120\n120\nSubmitted batch job 7\n3\n", Job("7")),
        ("Submitted batch job 7 on cluster east\n", Job("7", "east")),
        ("sbatch: lua: routed to gpu\n7;east\n", Job("7", "east")),
    ],
)
def test_what_sbatch_and_its_wrappers_print(said, job):
    assert Job.from_sbatch(said) == job
