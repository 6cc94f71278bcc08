"""How long to wait before trying again what keeps failing."""

# A failure after this long is no part of a crash loop.
QUICK_SECONDS = 60


def backoff_seconds(failures_in_a_row: int, most: float = 30) -> float:
    """Return 0 after the first failure, and then 1, 2, 4 and so on."""
    return 0 if failures_in_a_row < 2 else min(most, 2.0 ** min(failures_in_a_row - 2, 16))
