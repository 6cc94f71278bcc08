"""Times commands from a laptop over 50 ms of round trip, beside bare ssh and the login node."""

import contextlib
import os
import statistics
import time
from collections import defaultdict

from benchmarks.common import lab, show, spread, target
from tests.lab.hosts import Host
from tests.lab.laptop import Laptop

_ROUNDS, _FILES, _FILE_BYTES = 9, 2000, 25_000
_LAUNCH = ("--framework=plain", "--gres=gpu:1", "--detach", "--snapshot", "--", "true")


def _seconds(host: Host, *argv: str) -> float:
    began = time.monotonic()
    if (result := host.run(*argv)).code:
        raise RuntimeError(result.text)
    return time.monotonic() - began


def _round(laptop: Laptop) -> dict[str, float]:
    """Time each command once, on a cluster that has none of the project's files."""
    login, copy = laptop.login, f"{laptop.home}/copy"
    in_copy = ("env", "-C", copy, "psboot")
    times = {
        "ssh true": _seconds(laptop, "ssh", "hpc", "true"),
        "tar | ssh": _seconds(
            laptop, "sh", "-c", f"tar c . | ssh hpc 'mkdir {copy} && tar x -C {copy}'"
        ),
        "launch there": _seconds(login, *in_copy, "--ssh=", "--run_name=x", *_LAUNCH),
        "launch from the laptop": _seconds(laptop, "psboot", "--run_name=x", *_LAUNCH),
    }
    login.wait_for_end()
    login.run(*in_copy, "wait", "x", "--ssh=")
    times["status there"] = _seconds(login, "psboot", "status", "x")
    times["status from the laptop"] = _seconds(laptop, "psboot", "status", "x")
    laptop.write({"package-0/0.py": str(time.time())})
    times["second launch"] = _seconds(laptop, "psboot", "--run_name=y", *_LAUNCH)
    login.wait_for_end("y")
    return times


def main() -> None:
    times: dict[str, list[float]] = defaultdict(list)
    with lab("1") as cluster, contextlib.closing(Laptop(cluster)) as laptop:
        laptop.delay(0.05)
        texts = (os.urandom(_FILE_BYTES // 2).hex() for _ in range(_FILES))
        laptop.write({f"package-{n % 40}/{n}.py": text for n, text in enumerate(texts)})
        for _ in range(_ROUNDS):
            laptop.login.run("rm", "-rf", "runs", f"{laptop.home}/copy")
            for name, seconds in _round(laptop).items():
                times[name].append(seconds)
        laptop.write({"package-0/0.py": "edited"})
        laptop.set_ssh(f'tee {laptop.own}/sent | "${{real[@]}}" "$@"')
        _seconds(laptop, "psboot", "--run_name=z", *_LAUNCH)
        sent = (laptop.own / "sent").stat().st_size
    show(["command", "seconds"], *([name, spread(values)] for name, values in times.items()))
    median = {name: statistics.median(values) for name, values in times.items()}
    extra = median["status from the laptop"] - median["ssh true"] - median["status there"]
    sending = (median["launch from the laptop"] - median["launch there"]) / median["tar | ssh"]
    show(
        target("a verb's seconds beyond ssh and the verb there", extra, 0.3),
        target("a launch beyond the launch there, to tar | ssh", sending, 1.5),
        target("MB sent after one edit", sent / 1e6, 1),
    )


if __name__ == "__main__":
    main()
