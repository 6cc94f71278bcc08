"""A Hydra app whose jobs run as a psboot sweep.

python examples/hydra_app.py -m hydra/launcher=psboot lr=0.1,0.01
"""

import hydra
from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig

ConfigStore.instance().store("config", {"lr": 0.1, "steps": 20})


@hydra.main(config_name="config", version_base="1.3")
def minimise(config: DictConfig) -> float:
    x = 1.0
    for _ in range(config.steps):
        x -= config.lr * 2 * x
    return x * x


if __name__ == "__main__":
    minimise()
