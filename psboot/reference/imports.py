"""The module to preload for the reference trainer. It imports the trainer and TensorFlow."""

import importlib

from psboot.reference import put_on_path

put_on_path()
importlib.import_module("train.loop")
