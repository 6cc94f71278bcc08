"""The start of every probe (a tiny test trainer): its identity, and helpers for marks.

A mark is a JSON file in the run folder, which tests and other tasks can wait for and read.
"""

import json
import os
import signal
import sys
import time

ROLE, TASK = os.environ["PSBOOT_ROLE"], int(os.environ["PSBOOT_TASK"])
NAME, ATTEMPT = f"{ROLE}-{TASK}", int(os.environ["PSBOOT_ATTEMPT"])
MARKS = os.path.join(os.environ["PSBOOT_RUN_DIR"], "marks")


def mark(label, value=None):
    path = os.path.join(MARKS, label, NAME)
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "w") as file:
        json.dump(time.time() if value is None else value, file)
    os.rename(path, f"{path}.json")


def await_marks(label, count=1):
    folder = os.path.join(MARKS, label)
    while not os.path.isdir(folder) or sum("." in name for name in os.listdir(folder)) < count:
        time.sleep(0.01)


def await_file(path):
    while not os.path.exists(path):
        time.sleep(0.01)


def describe():
    cpus = sorted(os.sched_getaffinity(0))
    mark("seen", {"argv": sys.argv[1:], "env": dict(os.environ), "cpus": cpus})


def forever():
    while True:
        signal.pause()
