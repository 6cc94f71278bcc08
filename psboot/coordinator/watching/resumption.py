"""Tells whether an attempt has gone on from an earlier one, or has begun again from nothing."""

import math

from psboot.protocol.events import Baseline
from psboot.protocol.messages import Sample

_SMOOTHING = 0.1


def has_begun_again(baseline: Baseline, sample: Sample) -> bool:
    """Tell whether the step, and the loss if there is one, are back where the training began."""
    if baseline.first_step is None or sample.first_step is None:
        return False
    # A bar is drawn by the clock, so its first step varies a little.
    is_at_start = sample.first_step <= max(baseline.first_step + 1, baseline.step / 100)
    if not is_at_start or baseline.step < 5 * max(baseline.first_step, 2):
        return False
    if baseline.first_loss is None or baseline.loss is None or sample.first_loss is None:
        return not baseline.has_epochs
    gain = baseline.first_loss - baseline.loss
    if abs(gain) <= max(4 * baseline.loss_noise, abs(baseline.first_loss) / 20):
        return False  # So flat a loss cannot tell.
    undone = (sample.first_loss - baseline.loss) / gain
    # Another submission may train for something else, with a loss of another size.
    return 0.75 < undone < (1.25 if baseline.is_from_earlier_submission else math.inf)


def take_position(baseline: Baseline, sample: Sample, new_losses: int) -> None:
    """Note how far the training has got."""
    baseline.step, baseline.total = sample.step or 0, sample.total
    loss = float(sample.metrics.get("loss", math.nan))
    if new_losses > 0 and math.isfinite(loss):
        change = 0 if baseline.loss is None else loss - baseline.loss
        before = loss if baseline.loss is None else baseline.loss
        # The first losses weigh more, or the mean would stay near the start for long.
        # So does a sample that stands for several reports.
        weight = max(min(0.5, _SMOOTHING * new_losses), 2 / (sample.losses + 1))
        baseline.loss = before + weight * change
        baseline.loss_noise += _SMOOTHING * (abs(change) - baseline.loss_noise)
