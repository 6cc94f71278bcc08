"""Parses Slurm's GRES syntax for GPUs and other generic resources."""

import re


def items(gres: str) -> list[list[str]]:
    """Split `gpu:a100:4(S:0-1),shard:8` or `gres/gpu=2` into lists of name, type and count."""
    words = re.sub(r"\([^)]*\)", "", gres).split(",")
    return [re.split("[:=]", re.sub(r"^gres[/:]", "", word)) for word in words if word]


def gpu_count(gres: str) -> int:
    counts = (rest[-1] if rest else "" for name, *rest in items(gres) if name == "gpu")
    return sum(int(count) if count.isdecimal() else 1 for count in counts)


def speaks_of_gpus(gres: str) -> bool:
    """Tell whether a request asks for GPUs, for shares of them, or for none."""
    return any(name in ("gpu", "shard", "mps", "none") for name, *_ in items(gres))


def gpu_types(gres: str) -> set[str]:
    gpus = (rest for name, *rest in items(gres) if name == "gpu" and rest)
    return {rest[0] for rest in gpus if len(rest) > 1 or not rest[0].isdecimal()}
