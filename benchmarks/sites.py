"""Trains the reference trainer on each kind of site, and counts its workers and their GPUs."""

import sys

from benchmarks.common import fresh_host, lab, show
from tests.lab.sites import NODES, SITES, Site


def _train(site: Site) -> list[object]:
    with lab(site.gpus, *site.options) as cluster, fresh_host(cluster) as host:
        result = host.psboot("--run_name=x", f"--num_nodes={NODES}", **site.shell_of(host))
        if result.code:
            print(result.text, flush=True)
            return [0, sum(site.gpu_counts), "", "WRONG"]
        workers = [task for task in host.status()["tasks"] if task["role"] == "worker"]
        pins = {(task["node"], task["gpu"]) for task in workers if task["gpu"]}
        accuracy = host.result()["test_accuracy"]
        is_right = len(workers) == len(pins) == sum(site.gpu_counts) and accuracy >= 0.95
        return [
            len(pins),
            sum(site.gpu_counts),
            f"{accuracy:.4f}",
            "right" if is_right else "WRONG",
        ]


def main() -> int:
    rows = [[kind, *_train(site)] for kind, site in SITES.items()]
    show(["site", "pinned workers", "GPUs", "accuracy", ""], *rows)
    return any(row[-1] != "right" for row in rows)


if __name__ == "__main__":
    sys.exit(main())
