"""Which tasks run where, and the command and variables that each task gets."""

import json

import pytest

from psboot.base.errors import Refused
from psboot.hardware.visibility import entries_of
from psboot.plan.command import task_command
from psboot.plan.layout import cluster_of, expected_reports, place_tasks
from psboot.plan.tasks import Context
from psboot.plan.trials import trials_of
from psboot.spec.grid import parse_axes
from psboot.spec.settings import Settings


def planned(gpus, name, inherited=None, **flags):
    flags.setdefault("num_ps", int(flags.get("framework", "tf_ps") in ("tf_ps", "tf_coordinator")))
    flags.setdefault("command", ("t",))
    settings = Settings("x", "/runs/x", backend="slurm", num_nodes=len(gpus), **flags)
    tasks = place_tasks(settings, expected_reports(settings, gpus))
    task = next(task for task in tasks if task.name == name)
    node_gpus = tuple(t.gpus for t in tasks if t.node == task.node and t.role == "worker")
    context = Context(task, cluster_of(tasks), 2, node_gpus, "/local", "/scratch")
    return task_command(settings, context, inherited or {})


@pytest.mark.parametrize(
    ("visible", "entries"),
    [
        ("4,5,6,7", ("4", "5", "6", "7")),
        ("GPU-8932f937,MIG-GPU-1/2/0", ("GPU-8932f937", "MIG-GPU-1/2/0")),
        ("", ()),
        ("-1", ()),
        ("NoDevFiles", ()),
        ("0,-1,2", ("0",)),
    ],
)
def test_visible_gpus_are_opaque_text(visible, entries):
    assert entries_of(visible) == entries


@pytest.mark.parametrize(
    ("flags", "pins"),
    [
        ({}, ["4", "5", "6", "7"]),
        ({"workers_per_node": 2}, ["4", "5"]),
        ({"workers_per_node": 6}, ["4", "5", "6", "7", "4", "5"]),
        ({"gpus_per_worker": 2}, ["4,5", "6,7"]),
        ({"gpus_per_worker": None}, ["4,5,6,7"]),
    ],
)
def test_gpu_pins(flags, pins):
    for rank, pin in enumerate(pins):
        variables = planned(["4567"], f"worker-{rank}", **flags).variables
        assert (variables["CUDA_VISIBLE_DEVICES"], variables["PSBOOT_NUM_WORKERS"]) == (
            pin,
            str(len(pins)),
        )


def test_torch_ranks_on_uneven_nodes():
    variables = planned(["0", "456", "01"], "worker-2", framework="torch").variables

    names = ("RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "WORLD_SIZE", "MASTER_ADDR")
    assert [variables[name] for name in names] == ["2", "1", "3", "1", "6", "node0"]
    assert variables["CUDA_VISIBLE_DEVICES"].split(",")[1] == variables["PSBOOT_GPU"] == "5"


def test_torch_workers_may_not_share_a_gpu():
    with pytest.raises(Refused, match="Use at most 2"):
        planned(["01"], "worker-0", framework="torch", workers_per_node=3)


def test_a_cpu_chief_has_no_gpu_and_no_rank():
    variables = planned(["01", "01"], "chief-0", framework="tf_coordinator").variables

    assert (variables["CUDA_VISIBLE_DEVICES"], variables["PSBOOT_RANK"]) == ("", "-1")
    cluster = json.loads(variables["TF_CONFIG"])["cluster"]
    assert {role: len(hosts) for role, hosts in cluster.items()} == {
        "chief": 1,
        "ps": 1,
        "worker": 4,
    }


def test_placeholders_and_seeds():
    words = ("{psboot.task}/{psboot.attempt}", "{psboot.share:1000}", "{psboot.seed}", '{"a": {b}}')
    flags = {"append_flags": False, "base_seed": 10, "seed_stride": 7}

    assert planned(["012"], "worker-2", command=words, **flags).argv == (
        "2/2",
        "333",
        "84",
        '{"a": {b}}',
    )
    with pytest.raises(Refused, match=r"Did you mean psboot\.rank"):
        planned(["0"], "worker-0", command=("{psboot.rnak}",))


def test_only_whole_staged_paths_are_rewritten():
    words = ("/w/data", "--in=data/", "--in=/w/data2", "see /w/data")
    flags = {"framework": "plain", "stage": ("/w/data",), "work_dir": "/w"}

    assert planned(["0"], "worker-0", command=words, **flags).argv == (
        "/local/data",
        "--in=/local/data/",
        *words[2:],
    )


def test_the_users_environment_wins_and_keeps_its_proxy():
    inherited = {"NCCL_SOCKET_IFNAME": "eth9", "https_proxy": "http://p", "no_proxy": ".lab"}
    variables = planned(["0", "0"], "worker-0", inherited, network_interface="ib0").variables

    assert variables["GLOO_SOCKET_IFNAME"] == "ib0"
    assert not variables.keys() & inherited.keys()
    assert {".lab", "node0", "node1"} <= set(variables["no_grpc_proxy"].split(","))


def test_a_host_list_too_long_for_linux():
    huge = {"gpus": ["01234567"] * 1024, "name": "worker-8191", "host_suffix": "-ib.cluster"}
    command = planned(**huge)

    assert command.argv == ("t", "--flagfile=/scratch/worker-8191.flags")
    assert command.files["/scratch/worker-8191.flags"].count("-ib.cluster:") == 8193
    assert "TF_CONFIG" not in command.variables
    with pytest.raises(Refused, match=r"8,192 workers, TF_CONFIG passes .* 128 KiB"):
        planned(**huge, framework="tf_mirrored")


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("a=0.1,0.01", ("0.1", "0.01")),
        ('a="64,64",32', ("64,64", "32")),
        ("a='1,2', x=y", ("1,2", "x=y")),
        ('a="",b', ("", "b")),
    ],
)
def test_sweep_values(text, values):
    assert parse_axes([text])[0].values == values


@pytest.mark.parametrize(
    ("texts", "words"),
    [
        (["lr"], "not NAME=V1,V2"),
        (['a="1,2'], "Quote whole values"),
        (["a=1,"], "stray comma"),
        (["a=1,1"], "repeats"),
        (["a=1", "a=2"], "twice"),
        ([f"a{n}=0,1,2,3,4,5,6,7,8,9" for n in range(20)], "limit of 100,000"),
    ],
)
def test_bad_sweeps(texts, words):
    with pytest.raises(Refused, match=words):
        parse_axes(texts)


def test_a_trial_keeps_its_number_when_the_grid_changes_but_not_the_command():
    def grid(known, *axes, given=("t",)):
        return list(trials_of(Settings("x", "/x", sweep=parse_axes(axes), given=given), known))

    known = {trial.key: trial.number for trial in grid({}, "a=1,2", "b=x")}

    assert [trial.number for trial in grid(known, "b=x", "a=3,2,1")] == [2, 1, 0]
    assert [trial.number for trial in grid(known, "a=1,2", "b=x", given=("u",))] == [2, 3]
