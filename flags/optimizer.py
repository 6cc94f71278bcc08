"""The reference trainer's flags for the optimizer and the learning rate."""

import math

from absl import flags

DEFAULT_RATES = {"sgd": 0.3, "momentum": 0.03, "adagrad": 0.2, "adam": 0.005, "rmsprop": 0.003}

OPTIMIZER = flags.DEFINE_enum("optimizer", "adam", list(DEFAULT_RATES), "The update rule.")
LEARNING_RATE = flags.DEFINE_float(
    "learning_rate", None, "Unset: one that suits the optimizer.", lower_bound=0
)
MOMENTUM = flags.DEFINE_float("momentum", 0.9, "For --optimizer=momentum.", 0, 1)
SCALE_LR = flags.DEFINE_enum(
    "scale_lr", "none", ["none", "linear", "sqrt"], "Scale the rate by the number of workers."
)
flags.register_validator(LEARNING_RATE, lambda rate: math.isfinite(rate or 0), "must be finite")


def learning_rate(workers: int) -> float:
    rate = DEFAULT_RATES[OPTIMIZER.value] if LEARNING_RATE.value is None else LEARNING_RATE.value
    return rate * {"none": 1, "linear": workers, "sqrt": math.sqrt(workers)}[SCALE_LR.value]
