"""Saves, restores and prunes the reference trainer's checkpoints. Only the chief writes them."""

import itertools
import json
import os
import re
import sys

import tensorflow as tf

from train.model import Tensor
from train.replica import Replica

v1 = tf.compat.v1
_KEPT = 3
_CHECKPOINT_FILE = re.compile(
    r"(?P<name>model\.ckpt-\d+)\.(index|data-\d+-of-\d+)(?P<unfinished>\.tempstate\d+)?"
)


# The evaluator's scores. If the run has an evaluator, checkpoints are kept until it scores them.
SCORED = os.path.join("eval", "scores.jsonl")
_MAX_UNSCORED = 1000


def checkpoints_in(folder: str) -> dict[int, str]:
    """Return the path of each complete checkpoint by its step, oldest first."""
    state = tf.train.get_checkpoint_state(folder)
    return {_step_of(path): path for path in (state.all_model_checkpoint_paths if state else ())}


def _step_of(path: str) -> int:
    return int(path.rpartition("-")[2])


class Checkpoints:
    """Saves and restores. The `checkpoint` file lists only complete ones, so a kill loses none."""

    def __init__(self, session: Tensor, replica: Replica, folder: str) -> None:
        self._session, self._replica, self._folder = session, replica, folder
        self._variables = {
            variable.op.name: variable
            for variable in v1.global_variables()
            if not variable.op.name.startswith("session/")
        }
        self._first_step = self._saved_step = 0
        self._earlier_gradients: list[int] = []
        self._kept = list(checkpoints_in(folder).values())
        # Built now, because a graph must not grow while another thread runs it.
        with tf.device(f"{replica.device}/device:CPU:0"):
            self._inputs = [v1.placeholder(kind) for kind in (tf.string, tf.int64, tf.int64)]
            names = ["global_step", "gradients_per_worker", *self._variables]
            self._save = tf.raw_ops.SaveV2(
                prefix=self._inputs[0],
                tensor_names=names,
                shape_and_slices=[""] * len(names),
                tensors=[*self._inputs[1:], *(v.value() for v in self._variables.values())],
            )

    def restore(self) -> int:
        """Initialise all variables, from the last checkpoint if possible. Return its step."""
        values = {}
        if self._kept:
            reader = tf.train.load_checkpoint(self._kept[-1])
            self._first_step = self._saved_step = int(reader.get_tensor("global_step"))
            self._earlier_gradients = reader.get_tensor("gradients_per_worker").tolist()
            for name, variable in self._variables.items():
                if reader.has_tensor(name):
                    value = values[variable.initializer.inputs[1]] = reader.get_tensor(name)
                    if variable.shape != value.shape:
                        sys.exit(f"{self._kept[-1]} is of another model. Use another --run_name.")
        self._session.run([variable.initializer for variable in v1.global_variables()], values)
        return self._first_step

    def totals(self) -> tuple[int, list[int]]:
        """Return the global step and each worker's count of gradients, over all attempts."""
        updates, *gradients = self._session.run(self._replica.tally).tolist()
        pairs = itertools.zip_longest(self._earlier_gradients, gradients, fillvalue=0)
        return self._first_step + updates, [earlier + new for earlier, new in pairs]

    def _count_unscored(self, paths: list[str]) -> int:
        if os.environ.get("PSBOOT_NUM_EVALUATORS", "0") == "0":
            return 0
        try:
            with open(os.path.join(self._folder, SCORED), encoding="utf-8") as scores:
                scored = json.loads(scores.readlines()[-1])["step"]
        except (OSError, ValueError, IndexError):
            scored = 0
        return sum(_step_of(path) > scored for path in paths)

    def save(self) -> int:
        step, gradients = self.totals()
        if step == self._saved_step:
            return step
        prefix = os.path.join(self._folder, f"model.ckpt-{step}")
        feed = (os.fsencode(prefix), step, gradients)
        self._session.run(self._save, dict(zip(self._inputs, feed, strict=True)))
        kept = [*self._kept, prefix]
        count = max(_KEPT, min(_MAX_UNSCORED, self._count_unscored(kept)))
        self._saved_step, self._kept, dropped = step, kept[-count:], kept[:-count]
        names = [os.path.basename(path) for path in self._kept]
        v1.train.update_checkpoint_state(self._folder, names[-1], names)
        # Remove only this trainer's files: older checkpoints, and those left half written.
        old = {os.path.basename(path) for path in dropped} - set(names)
        for file in os.listdir(self._folder):
            match = _CHECKPOINT_FILE.fullmatch(file)
            if match and (match["name"] in old or match["unfinished"]):
                os.remove(os.path.join(self._folder, file))
        return step
