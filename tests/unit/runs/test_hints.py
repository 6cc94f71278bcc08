"""Hints for common errors, and telling a root cause from the errors that follow from it."""

import pytest

from psboot.protocol.events import Failure
from psboot.runs.hints import cluster_flags_hint, error_line, hint_for, lost_a_peer


@pytest.mark.parametrize(
    ("line", "code", "words"),
    [
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB", 1, "The GPU ran"),
        ("OOM when allocating tensor with shape[9,9] on device:GPU:0 by allocator", 1, "The GPU ran"),
        ("OOM when allocating tensor with shape[9,9] on device:CPU:0 by allocator", 1, "The host ran"),
        ("MemoryError", 1, "The host ran"),
        ("step 7", -9, "out of memory"),
        ("OSError: [Errno 98] Address already in use", 1, "port is in use"),
        ("ModuleNotFoundError: No module named 'x'", 1, "module is missing"),
        ("ResourceExhaustedError: model.ckpt; No space left on device", 1, "disk is full"),
        ("OSError: [Errno 122] Disk quota exceeded", 1, "disk is full"),
    ],
)  # fmt: skip
def test_common_causes(line, code, words):
    assert words in hint_for(["Traceback (most recent call last):", line], code)


@pytest.mark.parametrize(
    "line",
    [
        "t.py: error: unrecognized arguments: --job_name=ps --task=0",
        "FATAL Flags parsing error: Unknown command line flag 'task'",
        "Error: No such option: --job_name",
        "ValueError: Unknown config key: job_name",
        "ValueError: Some specified arguments are not used by the HfArgumentParser: ['--job_name=ps']",
    ],
)
def test_a_trainer_that_does_not_take_the_cluster_flags(line):
    assert "--noappend_flags" in cluster_flags_hint([line], "")
    assert "--framework torch" in cluster_flags_hint([line], "torch")


def test_an_unknown_cause_gets_no_guess():
    assert hint_for(["ZeroDivisionError: division by zero"], 1) is None


def test_only_the_final_exception_shows_that_a_task_lost_a_peer():
    lost = "tensorflow.python.framework.errors_impl.UnavailableError: Socket closed"

    assert lost_a_peer([lost], 1)
    assert not lost_a_peer([lost, "ValueError: my bug"], 1)
    assert not lost_a_peer([lost], -9)


@pytest.mark.parametrize(("code", "line"), [(1, "it ended: last words"), (-9, "it ended")])
def test_the_last_output_line_is_not_offered_as_the_cause_of_a_sigkill(code, line):
    failure = Failure("task", "it ended", exit_code=code, last_lines=("last words",))

    assert error_line(failure) == line
