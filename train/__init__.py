"""The reference trainer: between-graph parameter-server training, meant to be copied."""

import os

# At lower log levels, TensorFlow logs every finished distributed step as "aborted".
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
