"""Loads the training and test data: the bundled digits, or the user's .npz."""

import os
import sys
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flags import training

Array = NDArray[Any]
_DIGITS = os.path.join(os.path.dirname(__file__), "digits", "digits.csv.gz")
_HELD_OUT = 0.2


@dataclass(frozen=True)
class Rows:
    """Scaled features, and labels numbered from 0."""

    x_train: Array
    y_train: Array
    x_test: Array
    y_test: Array
    classes: int

    def batches(self, seed: list[int]) -> Iterator[tuple[Array, Array]]:
        random = np.random.default_rng(seed)
        while True:
            chosen = random.integers(len(self.x_train), size=training.BATCH_SIZE.value)
            yield self.x_train[chosen], self.y_train[chosen]


def load() -> Rows:
    path = training.DATA.value
    if not path:
        table = np.loadtxt(_DIGITS, delimiter=",", dtype=np.int32)
        return _prepare(*_hold_out(table[:, :-1], table[:, -1]))
    try:
        with np.load(path) as file:
            if "x" in file:
                return _prepare(*_hold_out(file["x"], file["y"]))
            return _prepare(file["x_train"], file["y_train"], file["x_test"], file["y_test"])
    except (OSError, KeyError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        sys.exit(
            f"Cannot train on {path}: {error}. --data takes an .npz with the arrays x and y, "
            "or x_train, y_train, x_test and y_test."
        )


def _hold_out(x: Array, y: Array) -> tuple[Array, Array, Array, Array]:
    if len(x) != len(y):
        raise ValueError(f"x has {len(x)} rows and y has {len(y)}")
    # The same split in every task and every attempt.
    test, train = np.split(np.random.default_rng(0).permutation(len(x)), [int(len(x) * _HELD_OUT)])
    return x[train], y[train], x[test], y[test]


def _prepare(x_train: Array, y_train: Array, x_test: Array, y_test: Array) -> Rows:
    for x, y in ((x_train, y_train), (x_test, y_test)):
        if len(x) == 0 or y.size != len(x) or not np.isfinite(x).all():
            raise ValueError("each part needs rows of finite numbers, and one label for each")
    x_train, x_test = (x.reshape(len(x), -1).astype(np.float32) for x in (x_train, x_test))
    mean, spread = x_train.mean(axis=0), x_train.std(axis=0).max() or 1
    names, labels = np.unique(np.append(y_train, y_test), return_inverse=True)
    y_train, y_test = np.split(labels, [len(x_train)])
    return Rows((x_train - mean) / spread, y_train, (x_test - mean) / spread, y_test, len(names))
