"""Placing trials of several workers on nodes and GPUs."""

import pytest

from psboot.plan.layout import expected_reports, place_tasks
from psboot.plan.trials import grouped, worker_slots_of
from psboot.spec.grid import Axis
from psboot.spec.settings import Settings


@pytest.mark.parametrize(
    ("gpus", "workers", "jobs", "expected"),
    [
        (["012", "012"], 2, 1, ["00 01", "10 11"]),
        (["01", "0", "0"], 2, 1, ["00 01", "10 20"]),
        (["01", "01", "01"], 3, 1, ["00 01 10", "11 20 21"]),
        (["012"], 2, 2, ["00 01", "00 01"]),
    ],
)
def test_a_trial_spans_nodes_only_if_it_must_and_has_no_gpu_twice(gpus, workers, jobs, expected):
    shape = {"num_nodes": len(gpus), "workers_per_trial": workers, "jobs_per_gpu": jobs}
    settings = Settings("x", "/x", sweep=(Axis("a", ("1",)),), has_cluster_trials=True, **shape)
    slots, _ = grouped(
        settings, worker_slots_of(settings, place_tasks(settings, expected_reports(settings, gpus)))
    )

    assert [
        " ".join(s.task.node[-1] + s.task.gpus[0] for s in slot.seats) for slot in slots
    ] == expected
    assert len({slot.seats[0].helpers[0].address for slot in slots}) == len(slots)
