"""metrics.jsonl stays small, and is never written over a trainer's own."""

import os

import pytest

from psboot.protocol.events import Progress
from psboot.runs.folder import RunFolder
from psboot.runs.metrics import MetricsLog, read_metrics, repeated_seconds


def sample(time, attempt=0, **more):
    return Progress("worker-0", attempt, int(10 * time), 0, {"loss": 1 / 3}, time, **more)


def test_a_month_stays_under_20_megabytes_and_keeps_its_last_sample(tmp_path):
    path, month = str(tmp_path / "metrics.jsonl"), 30 * 24 * 3600
    log, many = MetricsLog(path), {f"metric number {n}": 1 / 3 for n in range(24)}
    for time in range(0, month, 20):
        log.add(Progress("worker-0", 0, 10 * time, 0, many, time))
    log.add(sample(month, is_last=True))

    assert 5e6 < os.path.getsize(path) < 20e6
    assert read_metrics(path)[-1] == {
        "time": month,
        "attempt": 0,
        "step": 10 * month,
        "loss": 1 / 3,
    }


def test_a_trainers_own_file_is_neither_written_to_nor_removed(tmp_path):
    (path := tmp_path / "metrics.jsonl").write_text('{"loss": 1}\n')
    MetricsLog(str(path)).add(sample(1))

    assert path.read_text() == '{"loss": 1}\n'
    assert RunFolder(str(tmp_path)).other_paths() == [str(path)]


def test_steps_that_are_made_again_are_counted_as_repeated():
    points = [(0, 0, 0), (100, 0, 1000), (130, 1, 800), (200, 1, 1500), (230, 2, 1501)]
    samples = [dict(zip(("time", "attempt", "step"), point, strict=True)) for point in points]

    assert repeated_seconds(samples) == {0: 20, 1: 0}


@pytest.mark.parametrize(("loss", "repeated"), [(9, {0: 100}), (2, {})])
def test_a_counter_that_begins_again_repeats_steps_only_if_the_loss_does(loss, repeated):
    points = [(0, 0, 1, 9), (100, 0, 1000, 2), (130, 1, 1, loss)]
    samples = [dict(zip(("time", "attempt", "step", "loss"), p, strict=True)) for p in points]

    assert repeated_seconds(samples) == repeated
