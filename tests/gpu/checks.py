"""The checks of `make test-gpu`, and their report. Each returns what it has measured, or raises."""

import contextlib
import csv
import json
import os
import platform
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path

import psboot
from psboot.hardware.gpus import Card, read_cpu_list
from psboot.hardware.health import Health

TASKS = Path(__file__).with_name("tasks.py")
IS_REHEARSAL = bool(os.environ.get("TEST_GPU_REHEARSAL"))
DEADLINE = time.monotonic() + 540
SECONDS_EACH = 120
FIELDS = (
    "index",
    "uuid",
    "name",
    "driver_version",
    "pci.bus_id",
    "memory.total",
    "memory.used",
    "utilization.gpu",
    "temperature.gpu",
)


def cards_by_smi():
    """Return nvidia-smi's row for each card that this process may use."""
    query = ("nvidia-smi", f"--query-gpu={','.join(FIELDS)}", "--format=csv,noheader,nounits")
    lines = subprocess.run(query, capture_output=True, text=True, check=True, timeout=30).stdout
    rows = list(csv.DictReader(lines.splitlines(), FIELDS, skipinitialspace=True))
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return rows
    entries = [entry for entry in visible.split(",") if entry]
    return [
        row
        for entry in entries
        for row in rows
        if entry == row["index"] or row["uuid"].startswith(entry)
    ]


CARDS = cards_by_smi()


def seconds_left():
    return max(0, min(SECONDS_EACH, DEADLINE - time.monotonic()))


def wait_for(condition, what):
    deadline = time.monotonic() + seconds_left()
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{what} never came"
        time.sleep(0.2)
    return value


@contextlib.contextmanager
def only_on(cards):
    before = dict(os.environ)
    os.environ.update(
        {"CUDA_VISIBLE_DEVICES": ",".join(card["uuid"] for card in cards)} if cards else {}
    )
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


@contextlib.contextmanager
def running(task, cards=(), **flags):
    """Yield a run of one of tasks.py's trainers, on those cards or else on all."""
    flags = {"run_name": f"{task}-{len(psboot.list_runs())}", "framework": "plain", **flags}
    with only_on(cards):
        run = psboot.submit(
            backend="local",
            ssh="",
            gpu_log_interval=1,
            command=[sys.executable, TASKS, task],
            **flags,
        )
    try:
        yield run
    finally:
        run.cancel()


def succeeded(run):
    status = run.wait(seconds_left())
    failure = status.failure
    assert status.state == "succeeded", (
        " | ".join([failure.reason, *failure.last_lines[-2:]]) if failure else status.state
    )
    return status


def found(run, task=0):
    lines = run.logs(task).split("\n")[:-1]
    return [json.loads(line.removeprefix("found ")) for line in lines if line.startswith("found {")]


def samples(run):
    files = Path(run.path, "gpu").glob("*.jsonl")
    return [json.loads(line) for file in files for line in file.read_text().split("\n")[:-1]]


def discovery():
    with running("identify") as run:
        seen = [found(run, task.task)[0]["uuids"] for task in succeeded(run).tasks]
    assert seen == [[card["uuid"]] for card in CARDS], f"the workers saw {seen}"
    return f"{len(seen)} workers, each seeing its own card alone"


def pinning_by_uuid():
    with running("identify", CARDS[-1:]) as run:
        succeeded(run)
    used, sampled = found(run)[0]["uuids"], [*{sample["uuid"] for sample in samples(run)}]
    assert used == sampled == [CARDS[-1]["uuid"]], f"used {used}, and sampled {sampled}"
    return "the card that was named, used and sampled is one"


def binding():
    card, allowed = CARDS[0], os.sched_getaffinity(0)
    with running("identify", [card]) as run:
        succeeded(run)
    cpus, near = set(found(run)[0]["cpus"]), Card(card["uuid"]).cpus()
    by_kernel = read_cpu_list(
        f"/sys/bus/pci/devices/{card['pci.bus_id'].lower()[-12:]}/local_cpulist"
    )
    assert not by_kernel or near & by_kernel, "NVML and the kernel name other CPUs for the card"
    # psboot does not bind where that would leave half of the memory nodes idle.
    assert cpus <= near or cpus == allowed, f"the worker has CPUs {sorted(cpus - near)} too"
    return f"{len(cpus)} of {len(allowed)} CPUs; {len(near & allowed)} are near the card"


def samples_against_smi():
    with running("keep_busy", CARDS[:1]) as run:
        busy_since = wait_for(lambda: found(run), "a first step")[0]["time"]
        wait_for(
            lambda: any(sample["time"] > busy_since + 3 for sample in samples(run)), "a sample"
        )
        ours, theirs = samples(run)[-1], cards_by_smi()[0]
    pairs = {
        "memory.total": (ours["memory_total"] and ours["memory_total"] / 2**20, 2),
        "memory.used": (ours["memory_used"] and ours["memory_used"] / 2**20, 64),
        "utilization.gpu": (ours["utilization"], 30),
        "temperature.gpu": (ours["temperature"], 10),
    }
    words = [
        f"{name} {value and round(value)}/{theirs[name]}" for name, (value, _) in pairs.items()
    ]
    for name, (value, slack) in pairs.items():
        is_alike = (
            value is not None and abs(value - int(theirs[name])) <= slack
            if theirs[name].isdecimal()
            else value is None
        )
        assert is_alike, ", ".join(words)
    return ", ".join(words)


def health():
    cards, began = [Card(card["uuid"]) for card in CARDS], time.monotonic()
    faults, warnings = Health("this machine", cards).read()
    assert all(card.answers() for card in cards), "NVML does not know a card"
    assert not faults, f"faults: {[*faults.values()]}"
    return "; ".join(
        [
            f"no fault, read in {1000 * (time.monotonic() - began):.0f} ms",
            *(note.text for note in warnings),
        ]
    )


def forked_start_and_restart():
    with running("die_once", framework="torch", max_restarts=1) as run:
        succeeded(run)
    first, second = found(run)
    lines = (
        line
        for log in Path(run.path, "logs").glob("*.out")
        for line in log.read_text().splitlines()
    )
    why = " | ".join(line for line in lines if "preload" in line)
    assert (first["is_forked"], second["is_forked"]) == (True, True), f"not forked: {why}"
    return f"{first['ranks']} ranks, {second['time'] - first['time']:.2f} s from a kill to the next all-reduce"


def out_of_memory():
    with running("run_out_of_memory", CARDS[:1]) as run:
        failure = run.wait(seconds_left()).failure
    assert "The GPU ran out of memory" in ((failure and failure.hint) or ""), (
        f"the cause was: {failure}"
    )
    return "named as the cause"


def illegal_access():
    with running("fail_once", CARDS[:1], max_restarts=1) as run:
        attempt = succeeded(run).attempt
    assert "illegal memory access" in run.logs(), run.logs(tail=1)
    assert attempt == 1
    return "the restart got a working card, and no node was blamed"


def executor_replaces_a_dead_context():
    import tasks

    with only_on(CARDS[:1]):
        pool = psboot.Executor(run_name="executor", backend="local", ssh="")
    try:
        before = pool.submit(tasks.compute).result(seconds_left())
        error = pool.submit(tasks.access_illegally).exception(seconds_left())
        after = pool.submit(tasks.compute).result(seconds_left())
    finally:
        pool.run.cancel()
    assert "illegal memory access" in str(error), f"the call raised {error!r}"
    assert before != after, "the same worker went on"
    return "the call got its error, and the next one a new worker"


def idle_gpu_alert():
    with running("stay_idle", CARDS[-1:]) as run:
        alerts = wait_for(lambda: run.status().alerts, "the alert")
    assert [alert.kind for alert in alerts] == ["idle_gpu"], alerts
    return "raised"


def flight_recorder():
    with running("read_flight_recorder", framework="torch") as run:
        succeeded(run)
    counts = [
        int(group["last_enqueued_collective"]) for group in (found(run)[0]["groups"] or {}).values()
    ]
    assert max(counts, default=0) > 0, "it has counted no collective"
    return "a side thread of a task reads its count of collectives"


CHECKS = (
    *(discovery, pinning_by_uuid, binding, samples_against_smi, health, forked_start_and_restart),
    *(
        out_of_memory,
        illegal_access,
        executor_replaces_a_dead_context,
        flight_recorder,
        idle_gpu_alert,
    ),
)


def main():
    if not CARDS:
        sys.exit("test-gpu has NOT PASSED: CUDA_VISIBLE_DEVICES names no whole card.")
    print(
        f"psboot {psboot.__version__}, Python {platform.python_version()}, PyTorch {version('torch')}"
    )
    print(
        f"{len(CARDS)} x {CARDS[0]['name']}, driver {CARDS[0]['driver_version']}, {platform.platform()}"
    )
    failures = 0
    for check in CHECKS:
        began, verdict = time.monotonic(), "ok"
        try:
            assert seconds_left(), "no time was left for it"
            words = check()
        except Exception as error:  # noqa: BLE001 - it goes in the report
            verdict, words, failures = (
                "FAIL",
                f"{type(error).__name__}: {error}"[:600],
                failures + 1,
            )
        name, seconds = check.__name__.replace("_", " "), time.monotonic() - began
        print(f"{verdict:<4} {seconds:3.0f} s  {name}: {words}", flush=True)
    if failures or IS_REHEARSAL:
        why = (
            f"{failures} of {len(CHECKS)} checks failed"
            if failures
            else "this was a rehearsal on a stand-in"
        )
        sys.exit(f"test-gpu has NOT PASSED: {why}.")
    print("test-gpu has passed.")


if __name__ == "__main__":
    main()
