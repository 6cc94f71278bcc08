"""Progress is read from what trainers print. `recordings/` holds the output of real ones."""

import math
import random
import re
from pathlib import Path

import pytest

from psboot.agent.progress import log_reader
from psboot.agent.progress.log_reader import LogReader
from psboot.agent.progress.training_counter import Trust


@pytest.fixture(autouse=True)
def _no_skipping(monkeypatch):
    monkeypatch.setattr(log_reader, "_BURST_SECONDS", 60)


def readings(output, pattern=""):
    found = []
    reader = LogReader(pattern, found.append)
    for piece in re.split(rb"(?=\r)|(?<=\n)", output):
        reader.listen(piece)
    reader.close()
    return found


def last(*lines, pattern=""):
    found = readings("".join(f"{line}\n" for line in lines).encode(), pattern)
    losses = [reading.metrics["loss"] for reading in found if "loss" in reading.metrics]
    return (found[-1].step, found[-1].total, losses[-1] if losses else None) if found else None


@pytest.mark.parametrize(
    ("name", "first", "step", "total", "loss"),
    [
        ("hugging_face", 2, 24, 24, 0.04724),
        ("hugging_face_resumed", 14, 24, 24, 0.01986),
        ("hugging_face_without_bar", None, None, 0, 0.1222),
        ("lightning", 1, 10, 0, 0.0475),
        ("keras", 1, 10, 10, 2.1632),
    ],
)
def test_real_trainers(name, first, step, total, loss):
    found = readings((Path(__file__).parent / "recordings" / f"{name}.txt").read_bytes())
    losses = [reading.metrics["loss"] for reading in found if "loss" in reading.metrics]

    assert (found[0].step, found[-1].step, found[-1].total, losses[-1]) == (
        first,
        step,
        total,
        loss,
    )
    assert {reading.total for reading in found} == {total}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("step 12/500 loss 0.3", (12, 500, 0.3)),
        ("\x1b[32mstep: 10  \x1b[0mloss:  7.12  grad_norm:  1.2  tps: 12,345", (10, 0, 7.12)),
        (" iteration  182/  2500 | lm loss: 2.38E+00 | loss scale: 1.0 |", (182, 2500, 2.38)),
        ("epoch 0, iteration 17/99 | global_step: 17 | reduced_train_loss: 11.0", (17, 99, 11.0)),
        ("Train: 3 [  50/1000 (  5%)]  Loss: 6.91 (6.93)  LR: 1.0e-05", (3050, 0, 6.91)),
        ("INFO:tensorflow:loss = 0.693, step = 100 (0.3 sec)", (100, 0, 0.693)),
        ("iter 250: loss 2.1, time 20.1ms, mfu 3.2%", (250, 0, 2.1)),
        ("step 250: train loss 2.0, val loss 2.1", (250, 0, 2.0)),
        ('{"val_loss": 1, "loss": 0.3, "step": 12}', (12, 0, 0.3)),
        ('{"step": 12, "loss": 0.3, "val_loss": 1}', (12, 0, 0.3)),
        ("step 1,200 of 10,000, loss=tensor(0.31, grad_fn=<Mse>)", (1200, 10000, 0.31)),
        ("120it [00:12, 10.0it/s, loss=0.3]", (120, 0, 0.3)),
        ("Epoch 3/10, Step [100/600], Loss: 0.21", (100, 0, 0.21)),
        ("epoch 3 loss 0.2", (None, 0, 0.2)),
    ],
)
def test_one_line(line, expected):
    assert last(line) == expected


@pytest.mark.parametrize(
    "form", ["step={}", "iter {}:", "[INFO] [Rank 0] step={}, skipped=6, lr=[9e-06]"]
)
def test_a_counter_without_a_loss_counts_once_it_keeps_rising(form):
    assert last(form.format(1)) is None
    assert last(*map(form.format, range(1, 5))) == (4, 0, None)


@pytest.mark.parametrize(
    "form",
    [
        "Map:  {0}%|##   | {0}/500 [00:00<00:00, 900.1 examples/s]",
        "Loading checkpoint shards:  50%|##  | {}/9 [00:01<00:01,  1.2s/it]",
        "model.safetensors:  {}%|#  | 10.5M/200M [00:01<00:20, 9.5MB/s]",
        "Validation:  50%|##  | {}/9 [00:01<00:01,  1.2it/s, loss=0.1]",
        "eval step {}/20 loss 0.3",
        "Test: [  {}/48]  Loss:   6.9 ( 6.9)",
        "Step {}/9: unpacking",
        "saving at step {}",
        "no answer from the server; try {}",
    ],
)
def test_other_work_is_not_the_training(form):
    assert last(*map(form.format, range(1, 6))) is None


def test_a_loss_may_come_before_its_bar_has_moved():
    bar = " 0%|  | {}/24 [00:00<?, ?it/s]"
    assert last(bar.format(0), "{'loss': '4.4', 'learning_rate': '0.1'}", bar.format(4)) == (
        4,
        24,
        4.4,
    )


def test_a_counter_goes_on_over_epochs():
    lines = (f"Epoch {e}/10, Step [{s}/600], Loss: 0.2" for e in (1, 2, 3) for s in (100, 500))
    assert last(*lines) == (1700, 6000, 0.2)


def test_two_counters_and_two_processes_do_not_add_up():
    lines = ["step 2/90 loss 1", "step 1/90 loss 1", "step=1", "step=2", "step=3", "best loss 0.1"]
    assert last(*lines, "step 3/90 loss 0.5", "saved step 2 loss 9") == (3, 90, 0.5)


@pytest.mark.parametrize(
    "line",
    [
        "step 5 loss nan",
        "{'loss': 0.0, 'grad_norm': nan, 'learning_rate': 1e-5}",
        " iteration 5/ 9 | grad norm: nan | number of nan iterations:   1 |",
    ],
)
def test_a_nan_loss_in_its_disguises(line):
    assert math.isnan(last(line)[2])


def test_a_pattern_takes_the_place_of_the_usual_forms():
    pattern = r"\[(?P<total>\d+):(?P<step>\d+)\] L=(?P<loss>\S+)"
    assert last("[9:2] L=0.5", "step 7 loss 3", pattern=pattern) == (2, 9, 0.5)
    assert readings(b"[9:2] L=x\n", pattern)[0].trust is Trust.TOLD


def test_a_pattern_that_would_take_for_ever_is_given_up():
    assert last("a" * 1500 + "!", "7", pattern=r"^(a|aa)+$|^(?P<step>\d)") == (7, 0, None)


def test_a_flood_is_skipped_but_for_its_end(monkeypatch):
    monkeypatch.setattr(log_reader, "_BURST_SECONDS", 0.002)
    found = []
    reader = LogReader("", found.append)
    for step in range(20_000):
        reader.listen(f"noise\nstep {step} loss 1\n".encode())
    monkeypatch.setattr(log_reader, "_BURST_SECONDS", 60)
    reader.close()

    assert len(found) < 10_000
    assert (found[-1].step, reader.take_is_working()) == (19_999, True)


def test_no_output_raises_an_error():
    pieces = [
        *"|/[]%:=, \r\n0",
        "9" * 20,
        "step ",
        "loss",
        "epoch ",
        "\u0131nf",
        "nan",
        "it/s]",
        "1e999",
    ]
    pieces += ["5/5 ", "s/step", "Epoch 1/2", "learning_rate 1", "train_runtime 1", "val_loss 1"]
    text = "".join(random.Random(0).choices(pieces, k=60_000))

    assert readings(text.encode() + b"\xff\nstep 10000000000 loss 1\n")


@pytest.mark.timeout(20)
def test_a_long_run_of_spaces_does_not_stall_the_reading():
    assert last(*["step" + " " * 1900 + "x"] * 5, "step 1 loss 2") == (1, 0, 2)
