"""Reports a Lightning trainer's progress. Lightning finds this through an entry point.

Where rich is installed, as it is with psboot, Lightning's own bar prints nothing to a log.
"""

import math
import os
import sys
import time
from typing import Any

from psboot import client

# Reading the loss waits for the GPU, so it is not done at every step.
_REPORT_SECONDS = 1


def callbacks() -> list[object]:
    """Return the callbacks to add to a Trainer, which are none outside a run."""
    return [ProgressCallback()] if "PSBOOT_NOTIFY" in os.environ else []


# The library goes by two names, and a callback must derive from the one that the trainer uses.
_LIBRARIES = filter(None, map(sys.modules.get, ("lightning.pytorch", "pytorch_lightning")))
_BASES: list[Any] = [library.Callback for library in _LIBRARIES]


class ProgressCallback(*_BASES):  # type: ignore[misc]
    """Passes the step, the loss and the bar's metrics to psboot. It keeps nothing in checkpoints."""

    def __init__(self) -> None:
        self._next_report = 0.0
        self._loss: Any = None

    def on_train_batch_end(self, trainer: Any, _module: Any, outputs: Any, *_: object) -> None:
        self._loss = outputs.get("loss") if isinstance(outputs, dict) else None
        if time.monotonic() >= self._next_report:
            self._next_report = time.monotonic() + _REPORT_SECONDS
            self._report(trainer, with_metrics=True)

    def on_train_end(self, trainer: Any, _module: Any) -> None:
        self._report(trainer, with_metrics=False)  # Those of an epoch would need all ranks.

    def _report(self, trainer: Any, *, with_metrics: bool) -> None:
        if not trainer.is_global_zero:
            return
        shown = trainer.progress_bar_metrics if with_metrics else {}
        metrics = {name: value for name, value in shown.items() if name not in ("step", "total")}
        if self._loss is not None:  # Lightning has divided it by this.
            metrics["loss"] = self._loss * trainer.accumulate_grad_batches
        # With several optimizers, the step counts those of each.
        total = trainer.estimated_stepping_batches if len(trainer.optimizers) == 1 else 0
        client.progress(trainer.global_step, total if 0 < total < math.inf else None, **metrics)
