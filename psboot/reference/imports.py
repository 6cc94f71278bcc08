"""Importing this imports the reference trainer, and with it TensorFlow."""

import importlib

from psboot.reference import put_on_path

put_on_path()
importlib.import_module("train.loop")
