"""The training loops of the chief and of the other workers."""

import contextlib
import json
import os
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from flags import optimizer, training
from psboot import client
from train import model
from train.checkpoints import Checkpoints
from train.data import Rows
from train.model import Tensor
from train.replica import STOP_TOKEN, Replica

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


# How long the chief waits for the other workers to check in, and for their last steps.
_CHECK_IN_MS, _LAST_STEPS_SECONDS = 60_000, 5


def _feeds(replica: Replica, rows: Rows) -> Iterator[dict[Tensor, Any]]:
    seed = [int(os.environ.get(f"PSBOOT_{name}", "0")) for name in ("SEED", "ATTEMPT", "RESTARTS")]
    for x, y in rows.batches([*seed, replica.task]):
        yield {replica.x: x, replica.y: y}


def _asynchronous_steps(
    session: Tensor, replica: Replica, rows: Rows
) -> Iterator[tuple[int, float]]:
    for feed in _feeds(replica, rows):
        try:
            claimed_step, loss, _ = session.run(
                [replica.claimed_step, replica.loss, replica.step], feed
            )
        except tf.errors.OutOfRangeError:
            return
        yield int(claimed_step) + 1, float(loss)


def follow(session: Tensor, replica: Replica, rows: Rows) -> None:
    """Train as a worker other than the chief, until no steps are left."""
    client.ready()
    if training.SYNCHRONOUS.value:
        for feed in _feeds(replica, rows):
            if session.run([replica.token, replica.step], feed)[0] == STOP_TOKEN:
                return
    session.run(replica.check_in)
    with contextlib.suppress(tf.errors.OutOfRangeError):
        session.run(replica.await_start)
    for step, _ in _asynchronous_steps(session, replica, rows):
        client.progress(step, training.MAX_STEPS.value)


class Chief:
    """Worker 0, which also restores, saves and reports."""

    def __init__(self, session: Tensor, replica: Replica, rows: Rows, folder: str) -> None:
        self._session, self._replica, self._rows = session, replica, rows
        self._folder = os.path.abspath(folder)
        os.makedirs(self._folder, exist_ok=True)
        self._checkpoints = Checkpoints(session, replica, self._folder)
        with tf.device(replica.device):
            self._logits = model.logits(replica.weights, replica.x)
        self._summaries = tf.compat.v1.summary.FileWriter(self._folder, flush_secs=2)
        # Held while the variables change or are saved, so that no checkpoint mixes two steps.
        self._lock = threading.Lock()

    def train(self) -> None:
        first = logged = saved = self._checkpoints.restore()
        print(f"resuming from step {first}" if first else "starting from step 0")
        self._save_on_stop_signal()
        client.ready()
        is_synchronous = training.SYNCHRONOUS.value
        steps = self._synchronous(first) if is_synchronous else self._asynchronous(first)
        for iteration, (step, loss) in enumerate(steps):
            client.progress(step, training.MAX_STEPS.value)
            if (
                iteration == 0
                or step // training.LOG_STEPS.value > logged // training.LOG_STEPS.value
            ):
                logged = step
                print(f"step {step}: loss {loss:.4f}")
                self._summarise("loss", loss, step)
            if step // training.SAVE_STEPS.value > saved // training.SAVE_STEPS.value:
                saved = step
                with self._lock:
                    self._checkpoints.save()
        with self._lock:
            self._checkpoints.save()
            self._write_result()

    def _synchronous(self, first: int) -> Iterator[tuple[int, float]]:
        session, replica, last = self._session, self._replica, training.MAX_STEPS.value
        session.run(replica.send_tokens, {replica.value: 0 if first < last else STOP_TOKEN})
        for step, feed in zip(
            range(first + 1, last + 1), _feeds(replica, self._rows), strict=False
        ):
            # Wait for the other workers outside the lock, since one of them may be dead.
            loss, contributors = session.run([replica.loss, replica.contributors], feed)
            token = step - first if step < last else STOP_TOKEN
            with self._lock:
                session.run(
                    replica.update, {replica.contributors: contributors, replica.value: token}
                )
            yield step, float(loss)

    def _asynchronous(self, first: int) -> Iterator[tuple[int, float]]:
        session, replica = self._session, self._replica
        step_counter = replica.step_counter.initializer
        session.run(step_counter, {step_counter.inputs[1]: first})
        # Wait for all workers, or a short run could end before some of them begin.
        with contextlib.suppress(tf.errors.DeadlineExceededError):
            session.run(
                replica.await_check_ins, options=tf.compat.v1.RunOptions(timeout_in_ms=_CHECK_IN_MS)
            )
        session.run(replica.signal_start)
        while True:
            yield from _asynchronous_steps(session, replica, self._rows)
            deadline = time.monotonic() + _LAST_STEPS_SECONDS
            while (step := self._checkpoints.totals()[0]) < training.MAX_STEPS.value:
                if time.monotonic() > deadline:
                    break
                time.sleep(0.01)
            else:
                return
            # A worker died after claiming a step and before applying it, so offer that step again.
            session.run(step_counter, {step_counter.inputs[1]: step})

    def _save_on_stop_signal(self) -> None:
        """Save from a second thread, since the main one may be blocked on a stopped worker."""
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer)
        for number in _STOP_SIGNALS:
            signal.signal(number, lambda _number, _frame: None)

        def save_and_exit() -> None:
            number = os.read(reader, 1)[0]
            with self._lock:
                try:
                    print(f"stopped; saved step {self._checkpoints.save()}")
                    self._summaries.flush()
                except tf.errors.OpError as error:
                    print(f"stopped, but could not save: {type(error).__name__}")
                finally:
                    os._exit(128 + number)

        threading.Thread(target=save_and_exit, daemon=True).start()

    def _summarise(self, tag: str, value: float, step: int) -> None:
        summary = tf.compat.v1.Summary()
        summary.value.add(tag=tag, simple_value=value)
        self._summaries.add_summary(summary, step)

    def _write_result(self) -> None:
        step, gradients = self._checkpoints.totals()
        logits = self._session.run(self._logits, {self._replica.x: self._rows.x_test})
        accuracy = float(np.mean(logits.argmax(axis=1) == self._rows.y_test))
        self._summarise("test_accuracy", accuracy, step)
        self._summaries.close()
        result = {
            "global_step": step,
            "test_accuracy": accuracy,
            "gradients_per_worker": gradients,
            "scaled_learning_rate": optimizer.learning_rate(self._replica.workers),
        }
        path = os.path.join(self._folder, "result.json")
        with open(f"{path}.partial", "w", encoding="utf-8") as file:
            json.dump(result, file)
        os.replace(f"{path}.partial", path)
        print(f"done at step {step}: test accuracy {accuracy:.4f}, gradients {gradients}")
