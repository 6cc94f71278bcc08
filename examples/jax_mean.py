"""JAX on several hosts: each process has its own rows, and all average their gradients.

psboot --run_name jax -N 2 --framework jax -- python examples/jax_mean.py
"""

import json
import os

import jax
import jax.numpy as jnp
from jax.experimental import multihost_utils

jax.distributed.initialize()
x = jax.random.normal(jax.random.key(jax.process_index()), (64, 8))


@jax.jit
@jax.value_and_grad
def loss_and_gradient(weights: jax.Array) -> jax.Array:
    return jnp.mean((x @ weights - x.sum(1)) ** 2)


weights = jnp.zeros(8)
for _ in range(50):
    loss, gradient = loss_and_gradient(weights)
    weights -= 0.2 * multihost_utils.process_allgather(gradient).mean(0)

if jax.process_index() == 0:
    path = os.path.join(os.environ["PSBOOT_TRAIN_DIR"], "result.json")
    with open(path, "w", encoding="utf-8") as file:
        json.dump({"loss": float(loss), "workers": jax.process_count()}, file)
