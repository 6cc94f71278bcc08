"""Runs the reference trainer, and records the time and global step of each worker step."""

import os
import runpy
import time

from psboot import client
from psboot.reference import put_on_path

name = "steps-{PSBOOT_TASK}-{PSBOOT_ATTEMPT}-{PSBOOT_RESTARTS}".format_map(os.environ)


def progress(step: object, *_: object, **_metrics: object) -> None:
    with open(name, "a", encoding="ascii") as file:
        file.write(f"{time.time()} {step}\n")
    time.sleep(float(os.environ["STEP_SECONDS"]))


client.progress = progress
put_on_path()
runpy.run_module("train", run_name="__main__", alter_sys=True)
