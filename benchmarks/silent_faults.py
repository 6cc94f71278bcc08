"""Gives real local runs a fault that makes no task fail, or none, and checks what psboot names."""

import argparse
import contextlib
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.common import PROGRAMS, show
from tests.lab.hosts import Host, pid_namespace, wait_for

# For each fault, the alerts and the kinds of failure that must be named, and no others.
EXPECTED = {
    "NaN": ["nan", "training"],
    "talking hang": ["stalled", "hang"],
    "ignored checkpoint": ["not_resumed", "task", "training"],
    "filling disk": ["disk"],
    "slowdown": ["slow"],
    "bad node": ["task", "node"],
}
_FLAGS = (
    *("--backend=local", "--run_name=x", "--framework=plain", "--unattended", "--nodetach"),
    *("--hang_timeout=auto:6", "--checkpoint=ck/step-*", "--resume_arg={psboot.checkpoint}"),
)
# Each run gets a small disk, in a mount namespace of its own.
_MOUNTED = ("unshare", "-m", "sh", "-c", 'mount -t tmpfs -o size=8m none ck && exec "$@"', "sh")


def _is_named_rightly(seed: int, fault: str) -> bool:
    with (
        tempfile.TemporaryDirectory() as folder,
        pid_namespace() as namespace,
        contextlib.closing(Host(Path(folder), namespace=namespace)) as host,
    ):
        (host.folder / "ck").mkdir()
        nodes = ("--num_nodes=2", "--spare_nodes=1") if fault == "bad node" else ()
        disk = _MOUNTED if fault == "filling disk" else ()
        command = ("psboot", *_FLAGS, *nodes, "--", "python", PROGRAMS / "faulty.py")
        run = host.start(*disk, *command, SEED=str(seed), FAULT=fault)
        never_ends = fault in ("slowdown", "filling disk")
        with contextlib.suppress(TimeoutError):
            wait_for(
                lambda: run.popen.poll() is not None or (never_ends and "alert (" in run.text),
                200,
                0.3,
            )
        view = host.view()
        failures = filter(None, (*view.earlier_failures, view.failure))
        named = [*(alert.kind for alert in view.alerts), *(failure.kind for failure in failures)]
        # A healthy run may have one ordinary crash, after which its counter begins again.
        is_right = (
            named == EXPECTED[fault]
            if fault
            else named in ([], ["task"]) and view.state == "succeeded"
        )
        if not is_right:
            print(f"seed {seed}: {fault or 'healthy'}: {named}\n{run.text[-600:]}", flush=True)
        return is_right


def main(faulty: int, healthy: int, at_once: int) -> int:
    faults = [list(EXPECTED)[number % len(EXPECTED)] for number in range(faulty)] + [""] * healthy
    with ThreadPoolExecutor(at_once) as pool:
        tally = Counter(
            zip(faults, pool.map(_is_named_rightly, range(len(faults)), faults), strict=True)
        )
    rows = ([fault or "none", tally[fault, True], tally[fault, False]] for fault in (*EXPECTED, ""))
    show(["fault", "right", "wrong"], *rows)
    return any(not is_right for _, is_right in tally)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faulty", type=int, default=200)
    parser.add_argument("--healthy", type=int, default=100)
    parser.add_argument("--at_once", type=int, default=20)
    arguments = parser.parse_args()
    sys.exit(main(arguments.faulty, arguments.healthy, arguments.at_once))
