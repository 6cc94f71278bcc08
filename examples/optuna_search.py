"""Tunes the reference trainer's learning rate with Optuna, in one job.

python examples/optuna_search.py --num_nodes 2 --trials 16 --at_once 4
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import FIRST_COMPLETED, Future, wait

import optuna

import psboot


def accuracy(learning_rate: float) -> float:
    """Train on this worker's GPU. The trainer is a script, so it gets a process of its own."""
    with tempfile.TemporaryDirectory() as folder:
        flags = [f"--learning_rate={learning_rate}", f"--train_dir={folder}"]
        subprocess.run([sys.executable, "-m", "psboot.reference", *flags], check=True)
        with open(os.path.join(folder, "result.json"), encoding="utf-8") as file:
            return float(json.load(file)["test_accuracy"])


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--num_nodes", type=int, default=1)
parser.add_argument("--trials", type=int, default=8)
parser.add_argument("--at_once", type=int, default=2, help="Best set to the number of GPUs.")
options = parser.parse_args()

study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=0))
running: dict[Future[float], optuna.Trial] = {}
with psboot.Executor(run_name="search", num_nodes=options.num_nodes) as pool:
    while running or len(study.trials) < options.trials:
        while len(running) < options.at_once and len(study.trials) < options.trials:
            trial = study.ask()
            rate = trial.suggest_float("learning_rate", 1e-5, 1e-1, log=True)
            running[pool.submit(accuracy, rate)] = trial
        for future in wait(running, return_when=FIRST_COMPLETED).done:
            study.tell(running.pop(future), future.result())

print(f"learning rate {study.best_params['learning_rate']:.2g}: accuracy {study.best_value:.3f}")
