"""What is asked of Slurm."""

import shlex

import pytest

from psboot.base.errors import Refused
from psboot.base.hidden_variables import with_hidden
from psboot.slurm.accounting import Accounting
from psboot.slurm.commands import SlurmError
from psboot.slurm.environment import client_environment, with_choices
from psboot.slurm.job_plan import JobPlan
from psboot.slurm.negotiation import Negotiation
from psboot.slurm.request import job_options, sbatch_request
from psboot.slurm.site import parse_site
from psboot.slurm.user_options import value_of

CPU = "cpu*|(null)|64|256000|9|idle|c[1-9]\n"
MIXED = "gpu|gpu:a100:4(S:0-1)|32|512000|2|mixed|a[1-2]\ngpu|gpu:8|96+|1000000+|1|allocated|b1\n"


def settled(kinds, **asked):
    """Settle a request with a Slurm that has GPUs wherever sinfo shows them."""
    site = parse_site("", "", kinds)

    def test(wish):
        partition = wish.partition or "cpu"
        if not site.kinds_in([partition]):
            raise SlurmError("invalid partition specified")
        if partition == "cpu" and any("gpu" in word or word == "-G" for word in job_options(wish)):
            raise SlurmError("Requested node configuration is not available")
        return f"Job 1 to start at T using 8 processors on nodes n1 in partition {partition}"

    return Negotiation(site, test, Accounting()).settle(JobPlan("x", "/runs/x", **asked)).settings


def test_the_one_gpu_partition_is_chosen_with_what_all_its_nodes_have():
    settings = settled(CPU + MIXED)
    assert (settings.partition, settings.gres, settings.takes_all_gpus) == ("gpu", "gpu:4", True)
    assert settled(CPU + MIXED, gpus_per_worker=8).gres == "gpu:8"


@pytest.mark.parametrize(
    ("asked", "words"),
    [
        ({}, "several others do: big, gpu"),
        ({"partition": "gpus"}, "Did you mean gpu"),
        ({"partition": "gpu", "exclusive": False}, "--gres=gpu:1"),
    ],
)
def test_what_the_user_must_decide(asked, words):
    with pytest.raises(Refused, match=words):
        settled(CPU + MIXED + "big|gpu:8|96|1000|1|idle|h1\n", **asked)


def test_without_gpus_the_default_partition_stays():
    assert settled(CPU + MIXED, gres="none").partition is None
    assert settled(CPU + MIXED, partition="cpu").gres == "none"


@pytest.mark.parametrize("option", [("--gpus=5",), ("-G", "5"), ("--gpus-per-node=1",)])
def test_a_gpu_option_replaces_the_default_gres(option):
    assert settled(CPU + MIXED, slurm_arg=option).gres is None


@pytest.mark.parametrize(
    ("asked", "memory"),
    [
        ({}, ["--mem=0"]),
        ({"mem": "8G"}, ["--mem=8G"]),
        ({"slurm_arg": ("--mem-per-gpu=4G",)}, ["--mem-per-gpu=4G"]),
        ({"exclusive": False, "gres": "gpu:1"}, []),
    ],
)
def test_whole_nodes_come_with_all_their_memory(asked, memory):
    argv = job_options(settled(CPU + MIXED, **asked))
    assert [word for word in argv if word.startswith("--mem")] == memory


def test_a_name_stays_text_in_the_batch_script_and_the_log_path():
    name = "50% $(id) 'it'"
    settings = JobPlan(name, f"/runs/{name}", time="60")
    request = sbatch_request(settings, settings.role_command("node"))
    assert "--output=/runs/50%% $(id) 'it'/logs/batch.out" in request.argv
    assert "--signal=B:USR1@120" in request.argv
    assert shlex.split(request.script.partition("\nexec ")[2]).count(f"/runs/{name}") == 2


def test_a_new_job_sheds_the_old_jobs_variables():
    old = dict.fromkeys(["SLURM_JOB_ID", "SLURM_CPU_BIND", "SLURM_MEM_PER_CPU", "SLURM_GRES"], "1")
    kept = {"SLURM_CONF": "/c", "HOME": "/h", "SLURM_EXPORT_ENV": "ALL"}
    environ = {**old, **kept, "CUDA_VISIBLE_DEVICES": "0"}
    assert client_environment(environ, new_job=True) == kept
    # Inside the job, srun does not see what would shape the step, and the tasks still do.
    for_step = client_environment(environ, new_job=False)
    assert [name for name in old if name in for_step] == ["SLURM_JOB_ID"]
    assert with_hidden(for_step) == {**old, **kept}


def test_choices_in_the_environment_count_in_every_mode_and_yield_to_flags():
    shell = {"SBATCH_PARTITION": "a", "SLURM_PARTITION": "b", "SALLOC_ACCOUNT": "c"}
    shell |= {"SBATCH_GPUS_PER_NODE": "2", "SBATCH_MEM_PER_CPU": "1G"}
    foreground = with_choices(JobPlan("x", "/x"), shell)[0]
    assert (foreground.partition, foreground.account) == ("b", "c")
    assert set(foreground.slurm_arg) == {"--gpus-per-node=2", "--mem-per-cpu=1G"}
    detached = with_choices(JobPlan("x", "/x", detach=True, gres="gpu:1", mem="2G"), shell)[0]
    assert (detached.partition, detached.slurm_arg) == ("a", ())


def test_another_gres_does_not_replace_the_gpus_that_were_asked_for():
    settings = JobPlan("x", "/x", gres="gpu:2", slurm_arg=("--gres=nvme:10",), exclusive=False)
    assert value_of(job_options(settings), "--gres") == "gpu:2,nvme:10"
