"""What is asked of Slurm."""

import shlex

import pytest
from msgspec.structs import asdict

from psboot.base.errors import Refused
from psboot.slurm.request import client_environment, role_command, sbatch_request, srun_request
from psboot.slurm.resources import complete
from psboot.slurm.site import parse_node_kinds
from psboot.spec.settings import Resources, Settings

CPU = "cpu*|(null)|64|c[1-9]\n"
MIXED = "gpu|gpu:a100:4(S:0-1)|32|a[1-2]\ngpu|gpu:8|96+|b1\n"


def test_the_one_gpu_partition_is_chosen_with_what_all_its_nodes_have():
    resources, notes = complete(Resources(), parse_node_kinds(CPU + MIXED))

    assert (resources.partition, resources.gres) == ("gpu", "gpu:4")
    assert "some have 8" in notes[-1]


@pytest.mark.parametrize(
    ("asked", "words"),
    [
        (Resources(), "several others do: big, gpu"),
        (Resources(partition="gpus"), "Did you mean gpu"),
        (Resources(partition="gpu", exclusive=False), "--gres=gpu:1"),
    ],
)
def test_what_the_user_must_decide(asked, words):
    with pytest.raises(Refused, match=words):
        complete(asked, parse_node_kinds(CPU + MIXED + "big|gpu:8|96|h1\n"))


def test_without_gpus_the_default_partition_stays():
    assert complete(Resources(gres="none"), parse_node_kinds(CPU + MIXED))[0].partition is None


@pytest.mark.parametrize("option", [("--gpus=5",), ("-G", "5"), ("--gpus-per-node=1",)])
def test_a_gpu_option_replaces_the_default_gres(option):
    assert complete(Resources(slurm_arg=option), parse_node_kinds(CPU + MIXED))[0].gres is None


@pytest.mark.parametrize(
    ("resources", "memory"),
    [
        (Resources(), ["--mem=0"]),
        (Resources(mem="8G"), ["--mem=8G"]),
        (Resources(slurm_arg=("--mem-per-gpu=4G",)), ["--mem-per-gpu=4G"]),
        (Resources(exclusive=False), []),
    ],
)
def test_whole_nodes_come_with_all_their_memory(resources, memory):
    argv = srun_request(Settings("x", "/runs/x", **asdict(resources)), ["agent"]).argv

    assert [word for word in argv if word.startswith("--mem")] == memory


def test_a_name_stays_text_in_the_batch_script_and_the_log_path():
    name = "50% $(id) 'it'"
    settings = Settings(name, f"/runs/{name}", time="60")
    request = sbatch_request(settings, role_command(settings, "node"))

    assert "--output=/runs/50%% $(id) 'it'/logs/batch.out" in request.argv
    assert "--signal=B:USR1@120" in request.argv
    assert shlex.split(request.script.partition("\nexec ")[2]).count(f"/runs/{name}") == 2


def test_a_new_job_sheds_the_old_jobs_variables():
    old = dict.fromkeys(["SLURM_JOB_ID", "SLURM_CPU_BIND", "SLURM_MEM_PER_CPU", "SLURM_GRES"], "1")
    kept = {"SLURM_CONF": "/c", "HOME": "/h", "SLURM_EXPORT_ENV": "ALL"}
    environ = {**old, **kept, "CUDA_VISIBLE_DEVICES": "0"}

    assert client_environment(environ, new_job=True) == kept
    assert client_environment(environ, new_job=False) == {**old, **kept}
