"""Maps a sleep over the seconds in seconds.json, and prints the time from its first line to its last result.

python mapping.py psboot | submitit CHUNKS
"""

import itertools
import json
import sys
import time

began = time.monotonic()


def work(seconds: float) -> float:
    time.sleep(seconds)
    return seconds


def work_through(chunk: list[float]) -> list[float]:
    return [work(seconds) for seconds in chunk]


def with_psboot(inputs: list[float]) -> tuple[list[float], float]:
    import psboot

    with psboot.Executor(run_name="x", num_nodes=4) as pool:
        return list(pool.map(work, inputs)), time.monotonic()


def with_submitit(inputs: list[float], count: int) -> tuple[list[float], float]:
    import submitit

    executor = submitit.AutoExecutor("submitit", cluster="slurm")
    executor.update_parameters(slurm_gres="gpu:1", slurm_array_parallelism=8)
    bounds = [len(inputs) * index // count for index in range(count + 1)]
    jobs = executor.map_array(work_through, [inputs[a:b] for a, b in itertools.pairwise(bounds)])
    # Job.result looks for the same files, but only once a second.
    while not all(job.paths.result_pickle.exists() for job in jobs):
        time.sleep(0.02)
    return [value for job in jobs for value in job.result()], time.monotonic()


with open("seconds.json", encoding="utf-8") as file:
    given = json.load(file)
is_psboot = sys.argv[1] == "psboot"
results, ended = with_psboot(given) if is_psboot else with_submitit(given, int(sys.argv[2]))
if results != given:
    sys.exit("the results are wrong")
print(ended - began)
