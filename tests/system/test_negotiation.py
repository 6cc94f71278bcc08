"""psboot adapts its Slurm request to drained nodes, memory limits and the user's options."""

import re

import pytest

from tests.lab.hosts import wait_for
from tests.lab.sites import SITES, Site

PLAIN = "--framework=plain"
MEMORY = ("--conf", "SelectTypeParameters=CR_Core_Memory")
RESERVED_MEMORY = (*MEMORY, "--node", "MemSpecLimit=3000", "--partition")
RECORD_JOB = """
import subprocess
job = subprocess.getoutput("/usr/bin/scontrol -d show job $SLURM_JOB_ID")
mark("seen", [os.environ["PSBOOT_GPU"], os.environ["SLURM_CPUS_ON_NODE"], job])
"""


def run_and_inspect(slurm, *flags):
    """Return each worker's GPU and its node's CPUs, and the job's record."""
    result = slurm.launch(PLAIN, *flags, *slurm.probe(RECORD_JOB)).wait()
    assert (result.code, slurm.wait_for_end().state) == (0, "succeeded"), result.text
    marks = list(slurm.marks("seen").values())
    return sorted((gpu, int(cpus)) for gpu, cpus, _ in marks), marks[0][2]


@pytest.mark.parametrize(
    "site",
    [
        SITES["`PrivateData=nodes,partitions`"]._replace(gpus="2,2,2,2,0"),
        SITES["A filter that picks the partition"],
        Site((*RESERVED_MEMORY, "DefMemPerCPU=500 MaxMemPerCPU=4000")),
    ],
    ids=["private", "routed", "memory kept back"],
)
def test_a_drained_gpu_node_is_waited_for(user_slurm, site):
    slurm = user_slurm(site.gpus, *site.options)
    slurm.drain("gpu02")
    flags = (PLAIN, "--num_nodes=4", "--detach", *slurm.probe(RECORD_JOB))
    result = slurm.launch(*flags, **site.shell_of(slurm)).wait()
    assert (result.code, slurm.queue()) == (0, ["PENDING"]), result.text
    slurm.as_user().run("scontrol", "update", "NodeName=gpu02", "State=RESUME")
    assert slurm.wait_for_end().state == "succeeded"
    assert sorted(gpu for gpu, *_ in slurm.marks("seen").values()) == [*"00001111"]


def test_a_request_that_slurm_rejects_on_submission_is_not_reported_as_cancelled(user_slurm):
    slurm = user_slurm("2,2", *MEMORY, "--partition", "MaxTime=60")
    result = slurm.launch(PLAIN, "--slurm_arg=--time=120", "--", "true").wait(60)
    assert (result.code, "allows a job 1 h" in result.text) == (2, True), result.text
    slurm.drain("gpu02")
    result = slurm.launch(PLAIN, "--num_nodes=2", "--mem=99G", "--", "true").wait(60)
    assert (result.code, "Memory specification" in result.text) == (1, True), result.text
    wait_for(lambda: not slurm.queue())


@pytest.mark.parametrize(
    "flags",
    [("--gres=nvme:10",), ("--gres=nvme:10", "--detach"), ("--slurm_arg=--gres=nvme:10",)],
    ids=" ".join,
)
def test_asking_for_another_gres_keeps_the_gpus(user_slurm, flags):
    slurm = user_slurm("2", "--disk", "100")
    workers, job = run_and_inspect(slurm, *flags)
    assert (workers, "nvme:10" in job) == ([("0", 8), ("1", 8)], True)


@pytest.mark.parametrize(
    ("options", "megabytes"),
    [
        (("--cpus", "4,16", "--partition", "DefMemPerCPU=2000 MaxMemPerCPU=4000"), 8000),
        (("--conf", "MaxMemPerCPU=500", "--partition", "MaxMemPerNode=12000"), 12000),
        (
            (
                *("--partition", "DefMemPerCPU=500", "--job-submit"),
                "if job.min_mem_per_node == 0 then return slurm.ERROR end",
            ),
            16000,
        ),
        ((*RESERVED_MEMORY[2:], "DefMemPerCPU=500 MaxMemPerCPU=4000"), 12800),
    ],
    ids=["uneven nodes", "two caps", "no --mem=0", "kept back"],
)
def test_memory_is_no_less_than_the_default(user_slurm, options, megabytes):
    _, job = run_and_inspect(user_slurm("1,1", *MEMORY, *options))
    assert re.findall(r" Mem=(\d+)", job) == [str(megabytes)]


def test_a_shared_node_that_is_named_gives_all_that_it_has(user_slurm):
    options = SITES["A filter that forbids `--exclusive`"].options
    slurm = user_slurm("1,4", "--cpus", "4,16", *options)
    assert run_and_inspect(slurm, "--slurm_arg=--nodelist=gpu02")[0] == [
        (gpu, 16) for gpu in "0123"
    ]


@pytest.mark.parametrize(
    ("options", "flags"),
    [(("--job-submit", "job.shared = 65534"), ()), ((), ("--slurm_arg=--exclusive=user",))],
    ids=["by a filter", "by the user"],
)
def test_all_cpus_are_granted_when_exclusive_is_overridden(user_slurm, options, flags):
    assert run_and_inspect(user_slurm("2", *options), *flags)[0] == [("0", 8), ("1", 8)]


@pytest.mark.parametrize("option", ["--cpu_bind=none", "--exact"])
def test_an_option_of_srun_alone_on_uneven_nodes(user_slurm, option):
    workers, _ = run_and_inspect(user_slurm("1,2"), "--num_nodes=2", f"--slurm_arg={option}")
    assert [gpu for gpu, _ in workers] == [*"001"]
