"""Where services and Ray's tasks go, and what the other tasks are told of them."""

import json

import pytest

from psboot.base.errors import Refused
from psboot.plan.layout import expected_reports, place_tasks
from psboot.plan.service_gpus import gpus_to_fit_services
from psboot.spec.settings import Settings
from psboot.spec.sidecars import Sidecar
from tests.unit.plan.test_plan import planned


def services(**gpus):
    commands = tuple(Sidecar(name, ("serve", "{psboot.port}")) for name in gpus)
    return {"service": commands, "service_gpus": tuple(gpus.items())}


def places(counts, **flags):
    flags.setdefault("framework", "torch")
    settings = Settings("x", "/runs/x", backend="slurm", num_nodes=len(counts), **flags)
    gpus = [[str(gpu) for gpu in range(count)] for count in counts]
    tasks = place_tasks(settings, expected_reports(settings, gpus))
    assert len({task.address for task in tasks}) == len(tasks)
    return " ".join(f"{t.role[0]}{t.index}@{t.node[-1]}:{''.join(t.gpus)}" for t in tasks)


@pytest.mark.parametrize(
    ("counts", "flags", "expected"),
    [
        ([1, 1], services(a=0), "s0@0: w0@0:0 w1@1:0"),
        ([2, 2], services(a=1), "s0@1:1 w0@0:0 w1@0:1 w2@1:0"),
        ([2, 2], services(a=1, b=2), "s0@0:1 s1@1:01 w0@0:0"),
        ([4, 1], services(a=4, b=0), "s0@0:0123 s1@1: w0@1:0"),
        ([4], services(a=1) | {"gpus_per_worker": None}, "s0@0:3 w0@0:012"),
        ([2, 2], services(a=1) | {"gpus_per_worker": 2}, "s0@1:1 w0@0:01"),
        (
            [2],
            services(a=1) | {"framework": "plain", "workers_per_node": 2},
            "s0@0:1 w0@0:0 w1@0:0",
        ),
        (
            [3, 2],
            services(a=3) | {"framework": "ray", "gpus_per_worker": None},
            "d0@1: s0@0:012 w0@1:01",
        ),
    ],
)
def test_a_service_has_its_gpus_to_itself(counts, flags, expected):
    assert places(counts, **flags) == expected


@pytest.mark.parametrize(
    ("counts", "flags", "words"),
    [
        ([2, 2], services(a=3), "a=3 fits on no node: the largest has 2 GPUs"),
        ([0], services(a=1), "a=1 fits on no node"),
        ([3], services(a=2, b=2), "b=2 fits on no node: the largest has 1 GPU beside"),
        ([2, 2], services(a=2, b=2), "leaves no GPU for a worker"),
        ([2], services(a=1) | {"gpus_per_worker": 2}, "leaves no GPU for a worker"),
        ([2], services(a=1) | {"workers_per_node": 2}, "would share 1 GPU beside a service"),
    ],
)
def test_what_does_not_fit_is_refused(counts, flags, words):
    with pytest.raises(Refused, match=words):
        places(counts, **flags)


@pytest.mark.parametrize(("nodes", "gpus", "needed"), [(1, 0, 0), (1, 2, 3), (2, 2, 2)])
def test_the_gpus_to_ask_for_leave_room_for_a_worker(nodes, gpus, needed):
    settings = Settings("x", "/runs/x", num_nodes=nodes, **services(a=gpus))

    assert gpus_to_fit_services(settings) == needed


@pytest.mark.parametrize(
    ("framework", "expected"),
    [
        ("torch", {"WORLD_SIZE": "3", "LOCAL_WORLD_SIZE": "1", "GROUP_RANK": "1", "RANK": "2"}),
        ("slurm", {"SLURM_NTASKS": "3", "SLURM_TASKS_PER_NODE": "2,1", "SLURM_GTIDS": "2"}),
        ("jax", {"SLURM_NTASKS": "3", "SLURM_NODEID": "1", "JAX_LOCAL_DEVICE_IDS": "0"}),
    ],
)
def test_the_world_leaves_out_the_services_gpus_and_their_node(framework, expected):
    gpus, flags = [["a", "b"], ["c", "d", "e"], ["f", "g"]], services(big=3, small=1)

    worker = planned(gpus, "worker-2", framework=framework, **flags).variables
    service = planned(gpus, "service-1", framework=framework, **flags).variables

    assert expected.items() <= worker.items()
    assert (worker["CUDA_VISIBLE_DEVICES"], service["CUDA_VISIBLE_DEVICES"]) == ("f", "g")
    assert not expected.keys() & service.keys()


def test_a_service_is_found_by_name_without_the_proxy_and_is_no_tensorflow_job():
    proxy = {"http_proxy": "http://proxy", "NO_PROXY": "intranet"}
    flags = services(a=0, b=0) | {"command": ("t", "{psboot.service.b}")}

    worker, service = (planned([[]], name, proxy, **flags) for name in ("worker-0", "service-1"))

    assert service.argv == ("serve", "7101")
    assert worker.argv[1] == "node0:7101"
    assert set(json.loads(worker.variables["TF_CONFIG"])["cluster"]) == {"ps", "worker"}
    assert worker.variables["no_proxy"] == "intranet,localhost,127.0.0.1,node0"
