"""Runs a command as 2 tasks on each of 4 nodes, and waits for it."""

import sys
import time

import submitit

executor = submitit.AutoExecutor("submitit", cluster="slurm")
executor.update_parameters(
    nodes=4, tasks_per_node=2, slurm_gres="gpu:2", slurm_srun_args=["--kill-on-bad-exit"]
)
job = executor.submit(submitit.helpers.CommandFunction(sys.argv[1:]))
# Job.wait looks for the same files, but only once a second.
results = [job.task(task).paths.result_pickle for task in range(job.num_tasks)]
while not all(path.exists() for path in results):
    time.sleep(0.02)
