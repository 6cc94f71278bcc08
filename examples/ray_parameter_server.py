"""Ray actors, one on each GPU, that send their gradients to a parameter-server actor.

psboot --run_name ray -N 2 --framework ray -- python examples/ray_parameter_server.py
"""

import json
import os
from typing import Any

import numpy as np
import ray

FEATURES, STEPS = 8, 100


class ParameterServer:
    """Holds the weights, and applies each gradient as it arrives."""

    def __init__(self) -> None:
        self.weights = np.zeros(FEATURES)

    def update(self, gradient: Any) -> Any:
        self.weights -= 0.05 * gradient
        return self.weights


class Learner:
    """Fits a linear model on batches of its own."""

    def __init__(self, seed: int) -> None:
        self.random = np.random.default_rng(seed)

    def train(self, server: Any) -> float:
        gradient = np.zeros(FEATURES)
        for _ in range(STEPS):
            weights = ray.get(server.update.remote(gradient))
            x = self.random.normal(size=(32, FEATURES))
            error = x @ weights - x.sum(axis=1)
            gradient = 2 * x.T @ error / len(x)
        return float(np.mean(error**2))


ray.init()  # Reads RAY_ADDRESS.
gpus = int(ray.cluster_resources().get("GPU", 0))
server = ray.remote(ParameterServer).remote()
learner_class: Any = ray.remote(Learner).options(num_gpus=min(gpus, 1))
learners = [
    learner_class.remote(seed) for seed in range(gpus or int(os.environ["PSBOOT_NUM_NODES"]))
]
loss = max(ray.get([learner.train.remote(server) for learner in learners]))
print(f"loss {loss:.6f}")

path = os.path.join(os.environ["PSBOOT_TRAIN_DIR"], "result.json")
with open(path, "w", encoding="utf-8") as file:
    json.dump({"loss": loss, "workers": len(learners)}, file)
