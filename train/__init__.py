"""The reference trainer: between-graph parameter-server training, meant to be copied."""

import os

# Below errors, TensorFlow reports every finished step of a distributed session as "aborted".
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
