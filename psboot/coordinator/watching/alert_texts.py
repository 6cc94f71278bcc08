"""The words of each alert: its evidence, and what to do."""

from collections.abc import Mapping

from psboot.base.text import counted, duration, listed, size
from psboot.protocol.events import Baseline
from psboot.protocol.messages import DiskSpace, Sample
from psboot.spec.settings import Settings

Text = tuple[str, str]


def _at(sample: Sample) -> str:
    return "" if sample.step is None else f" at step {sample.step:,}"


def _verb(settings: Settings, verb: str) -> str:
    return f"`{settings.verb_command(verb)}`"


def nan(settings: Settings, sample: Sample) -> Text:
    return (
        f"the loss has been {sample.metrics['loss']} for {sample.bad_losses:,} reports{_at(sample)}",
        f"Lower the learning rate or check the data, and go on with {_verb(settings, 'resume')}. "
        "With --checkpoint, that skips what was saved since.",
    )


def stalled(settings: Settings, sample: Sample, seconds: float, baseline: Baseline) -> Text:
    return (
        f"no step for {duration(seconds)}{_at(sample)}, where the longest pause had been "
        f"{duration(baseline.longest_gap)}",
        f"See where it stands with {_verb(settings, 'stacks')}.",
    )


def slow(settings: Settings, pace: float, baseline: Baseline) -> Text:
    return (
        f"the rate has stayed at {1 / pace:.3g} steps a second, and is usually {1 / baseline.pace:.3g}",
        f"Look for a slow disk or a card that is little used, in {_verb(settings, 'status')}.",
    )


def idle_gpu(idle: Mapping[str, float]) -> Text:
    return (
        f"GPU {listed(idle, 4)} has been idle for {duration(max(idle.values()))}",
        "Check that the trainer uses its GPU, or ask for fewer with --gres.",
    )


def disk(space: DiskSpace) -> Text:
    room = "is full"
    if space.save_size and space.free >= space.save_size:
        room = f"has room for {counted(space.free // space.save_size, 'more save')}"
    elif space.save_size:
        room = "has no room for another save"
    each = f", and a save takes {size(space.save_size)}" if space.save_size else ""
    return (
        f"the disk of {space.folder} {room}: {size(space.free)} is free{each}",
        "Free some space, or have the trainer keep fewer checkpoints.",
    )


def not_resumed(sample: Sample, baseline: Baseline, checkpoint: str) -> Text:
    evidence = f"the training began again at step {sample.first_step:,}"
    evidence += "" if sample.first_loss is None else f" with a loss of {sample.first_loss:.4g}"
    evidence += f", after it had reached step {baseline.step:,}"
    evidence += "" if baseline.loss is None else f" and about {baseline.loss:.4g}"
    if checkpoint:
        fix = "Check that --resume_arg is the flag by which the trainer loads a checkpoint."
        return f"{evidence}, although it was given {checkpoint}", fix
    fix = (
        "Have the trainer save sooner, and name its checkpoints with --checkpoint and --resume_arg."
    )
    return f"{evidence}; it was given no checkpoint", fix


def unfinished(settings: Settings, sample: Sample, how: str) -> Text:
    return (
        f"{sample.task} {how}{_at(sample)} of {sample.total:,}",
        f"Unless it was meant to stop early, go on with {_verb(settings, 'resume')}.",
    )
