"""Writes down what a trainer can see of its process, to compare a forked start with a plain one."""

import atexit
import contextlib
import gc
import json
import logging
import multiprocessing
import os
import random
import signal
import sys
import threading
import warnings
from pathlib import Path

import numpy as np

UNSEEDED = [random.random(), np.random.random()]  # noqa: NPY002


def process():
    loggers = {"": logging.root, **logging.root.manager.loggerDict}
    return {
        "argv": [sys.argv, sys.orig_argv, Path("/proc/self/cmdline").read_text()],
        "path": sys.path,
        "env": dict(os.environ),
        "cpus": sorted(os.sched_getaffinity(0)),
        "threads": sorted(thread.name for thread in threading.enumerate()),
        "is main": threading.main_thread().native_id == os.getpid(),
        "signals": [type(signal.getsignal(n)).__name__ for n in sorted(signal.valid_signals())],
        "blocked": sorted(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
        "files": sorted(_open_files()),
        "warnings": sorted(map(str, warnings.filters)),
        "loggers": {
            name: [log.level, log.propagate, [type(h).__name__ for h in log.handlers]]
            for name, log in loggers.items()
            if isinstance(log, logging.Logger) and (log.level or log.handlers)
        },
        "exit handlers": atexit._ncallbacks(),  # noqa: SLF001
        "collects garbage": [gc.isenabled(), gc.get_threshold()],
        "start method": multiprocessing.get_start_method(allow_none=True),
    }


def _open_files():
    gc.collect()  # A process group's sockets would close at any time.
    for path in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            yield os.readlink(path).split(":")[0]


def in_child(method):
    with multiprocessing.get_context(method).Pool(1) as pool:
        return pool.apply(_child)


def _child():
    return [dict(os.environ), sys.argv, sys.modules["__main__"].__name__]


def finish(*, was_preloaded, **seen):
    """Write the record, and leave a warning, a log line and an exit handler for the log."""
    record = {"preloaded": was_preloaded, "unseeded": UNSEEDED, "seen": seen | process()}
    Path(os.environ["PSBOOT_TRAIN_DIR"], f"{os.environ['PSBOOT_RANK']}.json").write_text(
        json.dumps(record)
    )
    atexit.register(print, "exit handler")
    warnings.warn("a warning", stacklevel=1)
    logging.getLogger("trainer").warning("a log line")
