"""Notes the time of each trivial step, as a plain program or, given a partition, under submitit."""

import os
import sys
import time


def step_for_ever() -> None:
    job = f"{os.environ['SLURM_JOB_ID']}.{os.environ.get('SLURM_RESTART_COUNT', '0')}"
    for step in range(10**9):
        with open("steps", "a", encoding="ascii") as file:
            print(job, step, time.time(), time.time(), file=file)
        time.sleep(0.1)


def submit(partition: str) -> None:
    import submitit

    class Steps(submitit.helpers.Checkpointable):
        def __call__(self) -> None:
            step_for_ever()

    executor = submitit.AutoExecutor("submitit", cluster="slurm", slurm_max_num_timeout=99)
    executor.update_parameters(timeout_min=1, slurm_partition=partition, slurm_signal_delay_s=20)
    executor.submit(Steps())  # type: ignore[no-untyped-call]


if __name__ == "__main__":
    submit(sys.argv[1]) if sys.argv[1:] else step_for_ever()
