"""The reference trainer's flags for the data, the model and the length of training."""

import os

from absl import flags

SYNCHRONOUS = flags.DEFINE_boolean(
    "synchronous", default=False, help="Average one gradient from every worker in each step."
)
MAX_STEPS = flags.DEFINE_integer("max_steps", 300, "Stop at this global step.", lower_bound=1)
BATCH_SIZE = flags.DEFINE_integer("batch_size", 64, "Rows for each gradient.", lower_bound=1)
HIDDEN_UNITS = flags.DEFINE_integer("hidden_units", 128, "Width of the network.", lower_bound=1)
SAVE_STEPS = flags.DEFINE_integer("save_steps", 100, "Steps between checkpoints.", lower_bound=1)
LOG_STEPS = flags.DEFINE_integer("log_steps", 50, "Steps between loss reports.", lower_bound=1)
DATA = flags.DEFINE_string(
    "data", None, "An .npz with x and y, or x_train, y_train, x_test and y_test. Unset: digits."
)
flags.register_validator(DATA, lambda path: not path or os.path.isfile(path), "no such file")
