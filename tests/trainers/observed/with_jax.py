"""JAX on two processes."""

import sys

WAS_PRELOADED = "jax" in sys.modules

import jax
import observe

jax.distributed.initialize()
weights, losses = jax.random.normal(jax.random.key(jax.process_index()), (4,)), []
for _ in range(3):
    loss, gradient = jax.value_and_grad(lambda w: (w**2).mean())(weights)
    weights -= 0.1 * gradient
    losses.append(float(loss).hex())
devices = [jax.process_index(), jax.process_count(), str(jax.devices())]
jax.distributed.shutdown()
observe.finish(was_preloaded=WAS_PRELOADED, losses=losses, devices=devices)
