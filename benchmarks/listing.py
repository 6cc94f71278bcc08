"""Compares the time of `psboot list` on 2,000 ended runs with its time on 20."""

import shutil
import time

from benchmarks.common import fresh_host, lab, ratio, show, spread, target

_COUNTS = (20, 2000)
_ROUNDS = 9
_TRAINER = """echo '{"loss": 0.25}' > $PSBOOT_TRAIN_DIR/result.json; exit 1"""


def main() -> None:
    seconds: dict[int, list[float]] = {count: [] for count in _COUNTS}
    with lab("1") as cluster, fresh_host(cluster) as host:
        host.launch("--framework=plain", "--detach", "--", "sh", "-c", _TRAINER).wait()
        host.wait_for_end()
        with fresh_host(cluster):  # This waits for the job to leave the queue.
            for count in _COUNTS:
                for number in range(count):
                    shutil.copytree(host.path(), host.folder / str(count) / f"run{number}")
        for count in _COUNTS * _ROUNDS:
            began = time.monotonic()
            result = host.psboot("list", f"--base_folder={count}")
            seconds[count].append(time.monotonic() - began)
            if result.text.count("loss=0.25") != count:
                raise RuntimeError(result.text[:1000])
    show(
        [f"median of {_ROUNDS}", "seconds"], *([f"{n:,} runs", spread(seconds[n])] for n in _COUNTS)
    )
    show(target("2,000 runs, to 20", ratio(seconds[2000], seconds[20]), 3))


if __name__ == "__main__":
    main()
