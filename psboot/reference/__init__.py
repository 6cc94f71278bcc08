"""Finds the reference trainer, which runs as `python -m psboot.reference`.

A checkout has `train/` and `flags/` at its top. The wheel carries them in `psboot/_bundled/`, so
that neither name can clash with a user's own train.py or flags.py.
"""

import os
import sys

FLAG_MODULES = ("flags.cluster", "flags.training", "flags.optimizer")
CHECKPOINTS = "{psboot.train_dir}/model.ckpt-*"
PRELOAD = ("psboot.reference.imports",)


def root() -> str:
    """Return the folder that holds the `train` and `flags` packages."""
    package = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    bundled = os.path.join(package, "_bundled")
    return bundled if os.path.isdir(os.path.join(bundled, "train")) else os.path.dirname(package)


def put_on_path() -> None:
    """Put the trainer's packages first on sys.path, and take the user's folder off it."""
    sys.path[:] = [root(), *(entry for entry in sys.path if entry not in (os.getcwd(), root()))]
