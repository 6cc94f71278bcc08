"""Reading gpu/<node>.jsonl."""

import json
import os
from collections.abc import Iterable, Iterator
from typing import Any

from psboot.protocol.events import GpuUse
from psboot.runs.folder import RunFolder
from psboot.runs.tail import last_lines


def sampled_nodes(folder: RunFolder) -> list[str]:
    names = os.listdir(folder.gpu) if os.path.isdir(folder.gpu) else []
    return sorted(name.removesuffix(".jsonl") for name in names if name.endswith(".jsonl"))


def parse_samples(lines: Iterable[str]) -> Iterator[dict[str, Any]]:
    """Yield the samples, passing over torn lines."""
    decode = json.JSONDecoder().raw_decode
    for line in lines:
        try:
            sample = decode(line)[0]
        except (ValueError, RecursionError):
            continue
        if isinstance(sample, dict) and "time" in sample:
            yield sample


def latest_use(folder: RunFolder, node: str, gpus: int) -> list[GpuUse]:
    return [
        GpuUse(
            node,
            str(sample.get("gpu", position)),
            sample.get("task"),
            sample.get("utilization"),
            sample.get("memory_used"),
            sample.get("memory_total"),
            lost=bool(sample.get("lost")),
        )
        for position, sample in enumerate(parse_samples(last_lines(folder.samples(node), gpus)))
    ]
