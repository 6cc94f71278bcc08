"""The network and its optimizer. Replace this file to train something else."""

from typing import Any

import tensorflow as tf

from flags import optimizer, training

Tensor = Any


def create_weights(features: int, classes: int) -> list[Tensor]:
    hidden = training.HIDDEN_UNITS.value
    weights = []
    for name, shape in (("hidden", [features, hidden]), ("output", [hidden, classes])):
        initial = tf.random.normal(shape, stddev=shape[0] ** -0.5, seed=0)
        weights.append(tf.Variable(initial, name=f"{name}/kernel"))
        weights.append(tf.Variable(tf.zeros(shape[1:]), name=f"{name}/bias"))
    return weights


def logits(weights: list[Tensor], x: Tensor) -> Tensor:
    hidden = tf.nn.relu(tf.nn.bias_add(tf.matmul(x, weights[0]), weights[1]))
    return tf.nn.bias_add(tf.matmul(hidden, weights[2]), weights[3])


def loss(weights: list[Tensor], x: Tensor, y: Tensor) -> Tensor:
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits(weights, x)))


def create_optimizer(workers: int) -> Any:
    # Keras 3's optimizers do not work under replica_device_setter.
    v1, rate = tf.compat.v1.train, optimizer.learning_rate(workers)
    if optimizer.OPTIMIZER.value == "momentum":
        return v1.MomentumOptimizer(rate, optimizer.MOMENTUM.value)
    kinds = {
        "sgd": v1.GradientDescentOptimizer,
        "adagrad": v1.AdagradOptimizer,
        "adam": v1.AdamOptimizer,
        "rmsprop": v1.RMSPropOptimizer,
    }
    return kinds[optimizer.OPTIMIZER.value](rate)
