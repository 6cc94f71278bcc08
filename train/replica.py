"""Builds one worker's graph. Workers communicate only through variables and queues on the ps.

Synchronous: a worker needs a token from its queue for each gradient, and the chief sends each
worker one token per step. So every worker contributes exactly once, and none has to poll.
Asynchronous: after the chief's start signal, each worker applies its gradients itself. The signal
stays set and nobody counts the workers at the end, so a worker may leave or return at any time.
"""

import tensorflow as tf

from flags import training
from train import model
from train.data import Rows
from train.model import Tensor

v1 = tf.compat.v1
STOP_TOKEN = -1  # Older than any step, so the gradient that goes with it is dropped.


class Replica:
    """The ops of worker `task`. `step` computes one gradient; `update` is the chief's."""

    def __init__(self, task: int, workers: int, ps_tasks: int, rows: Rows) -> None:
        self.task, self.workers = task, workers
        self.device = f"/job:worker/task:{task}" if ps_tasks else ""
        self._first_ps = "/job:ps/task:0" if ps_tasks else ""
        with tf.device(self.device):
            self.x = v1.placeholder(tf.float32, [None, rows.x_train.shape[1]])
            self.y = v1.placeholder(tf.int64, [None])
            self.value = v1.placeholder(tf.int64, [])
        with v1.get_default_graph().device(
            v1.train.replica_device_setter(ps_tasks, worker_device=self.device)
        ):
            self.weights = model.create_weights(rows.x_train.shape[1], rows.classes)
            self._build_shared_state()
            if training.SYNCHRONOUS.value:
                self._build_synchronous()
            else:
                self._build_asynchronous()

    def _build_shared_state(self) -> None:
        with tf.device(self._first_ps):
            # The updates applied in this attempt, followed by each worker's count of gradients.
            self.tally = tf.Variable(tf.zeros([1 + self.workers], tf.int64), name="session/tally")
            self.token = _queue(f"tokens{self.task}", 1).dequeue()
            if self.task == 0:
                self._all_tokens = [_queue(f"tokens{n}", 1) for n in range(self.workers)]
                self.send_tokens = self._tokens_for_all()

    def _tokens_for_all(self) -> Tensor:
        return tf.group([queue.enqueue(self.value) for queue in self._all_tokens])

    def _gradients(self, after: Tensor) -> list[Tensor]:
        with tf.control_dependencies([after]):
            current = [weight.read_value() for weight in self.weights]
        self.loss = model.loss(current, self.x, self.y)
        return list(tf.gradients(self.loss, current))

    def _build_synchronous(self) -> None:
        accumulators, sent = [], []
        for weight, gradient in zip(self.weights, self._gradients(self.token), strict=True):
            with tf.device(weight.device):
                accumulators.append(_accumulator(weight.op.name, weight.shape, "MEAN"))
                sent.append(accumulators[-1].apply_grad(gradient, self.token))
        with tf.device(self._first_ps):
            # A one-hot vector follows each gradient, so the tally counts what was really applied.
            contributions = _accumulator("ballots", [self.workers], "SUM")
            with tf.control_dependencies(sent):
                self.step = contributions.apply_grad(
                    tf.one_hot(self.task, self.workers), self.token
                )
            if self.task != 0:
                return
            with tf.control_dependencies([self.step]):
                self.contributors = tf.cast(contributions.take_grad(self.workers), tf.int64)
        means = []
        for weight, accumulator in zip(self.weights, accumulators, strict=True):
            with tf.device(weight.device):
                means.append(accumulator.take_grad(self.workers))
        applied = self._apply(means, self.contributors)
        with tf.device(self._first_ps), tf.control_dependencies([applied]):
            self.update = self._tokens_for_all()

    def _build_asynchronous(self) -> None:
        with tf.device(self._first_ps):
            # The start signal closes a queue, which wakes all present and future waiters.
            start, check_ins = _queue("gate", 1), _queue("roll", -1)
            self.await_start, self.signal_start = start.dequeue(), start.close()
            self.check_in, self.await_check_ins = (
                check_ins.enqueue(0),
                check_ins.dequeue_many(self.workers - 1),
            )
            self.step_counter = tf.Variable(0, dtype=tf.int64, name="session/tickets")
        gradients = self._gradients(tf.no_op())
        # Claim a step only once the gradients have arrived, so a dying worker seldom loses one.
        with tf.device(self._first_ps), tf.control_dependencies(gradients):
            # Raises OutOfRangeError once all steps are taken, so that none is taken twice.
            self.claimed_step = tf.raw_ops.ResourceCountUpTo(
                resource=self.step_counter.handle, limit=training.MAX_STEPS.value, T=tf.int64
            )
        allowed = []
        for weight, gradient in zip(self.weights, gradients, strict=True):
            with tf.device(weight.device), tf.control_dependencies([self.claimed_step]):
                allowed.append(tf.identity(gradient))
        this_worker = tf.constant([int(n == self.task) for n in range(self.workers)], tf.int64)
        self.step = self._apply(allowed, this_worker)

    def _apply(self, gradients: list[Tensor], contributors: Tensor) -> Tensor:
        optimizer = model.create_optimizer(self.workers)
        applied = optimizer.apply_gradients(list(zip(gradients, self.weights, strict=True)))
        with tf.device(self._first_ps), tf.control_dependencies([applied]):
            return self.tally.assign_add(tf.concat([[1], contributors], 0), read_value=False)


def _queue(name: str, capacity: int) -> Tensor:
    return tf.queue.FIFOQueue(capacity, tf.int64, shapes=(), shared_name=name)


def _accumulator(name: str, shape: Tensor, reduction: str) -> Tensor:
    return v1.ConditionalAccumulator(
        tf.float32, shape, shared_name=f"{name}/accumulator", reduction_type=reduction
    )
