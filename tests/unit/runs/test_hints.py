"""Hints for common errors, and telling a root cause from the errors that follow from it."""

import pytest

from psboot.protocol.events import Failure
from psboot.runs.hints import cluster_flags_hint, error_line, hint_for, lost_a_peer
from psboot.spec.settings import Settings


def flags_hint(lines, **settings):
    return cluster_flags_hint(lines, Settings("x", "/runs/x", **settings))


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
        "FATAL Flags parsing error: Unknown command line flag 'job_name'",
        "Error: No such option: --job_name",
        "ValueError: Unknown config key: job_name",
        "ValueError: Some specified arguments are not used by the HfArgumentParser: ['--job_name=ps']",
    ],
)
def test_a_trainer_that_does_not_take_the_cluster_flags(line):
    assert "--noappend_flags" in flags_hint([line])
    assert "--framework torch" in flags_hint([line], likely_framework="torch")


UNKNOWN = "FATAL Flags parsing error: Unknown command line flag '{}'"


@pytest.mark.parametrize(
    ("lines", "current", "defined", "fix"),
    [
        ([UNKNOWN.format("task")], "task", "", "--cluster_flags task_index"),
        (
            [UNKNOWN.format("task") + ". Did you mean: task_index?"],
            "task",
            "job_name task task_index ps_hosts worker_hosts",
            "--cluster_flags task_index",
        ),
        (
            [
                "usage: t.py [--job_name JOB_NAME] [--task_index TASK_INDEX] [--ps_hosts PS_HOSTS]",
                "            [--worker_hosts WORKER_HOSTS]",
                "t.py: error: unrecognized arguments: --ps_tasks=1 --train_dir=/runs/master/train",
            ],
            "task",
            "",
            "--cluster_flags task_index",
        ),
        (
            [UNKNOWN.format("job_name")],
            "task",
            "master task ps_tasks train_dir",
            "--cluster_flags master",
        ),
        (
            [UNKNOWN.format("master")],
            "master",
            "job_name task ps_tasks ps_hosts worker_hosts train_dir",
            "--cluster_flags task",
        ),
        (
            [UNKNOWN.format("train_dir")],
            "master",
            "master task",
            "--cluster_flags master --noappend_flags, and end its command with "
            "--master=grpc://{psboot.address} --task={psboot.task}",
        ),
    ],
)
def test_the_hint_gives_the_spelling_that_would_work(lines, current, defined, fix):
    hint = flags_hint(lines, cluster_flags=current, defined_flags=tuple(defined.split()))

    assert hint.endswith(f": use {fix}.")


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
