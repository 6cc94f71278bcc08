"""A kill in the middle of a real library's save changes nothing in the trained weights."""

import pytest

from tests.lab.hosts import REPOSITORY

TRAINER = REPOSITORY / "tests/trainers/real_savers.py"


@pytest.mark.parametrize(
    ("library", "pattern", "flags"),
    [
        ("tensorflow", "ckpt-*", ["--framework=plain"]),
        ("lightning", "*.ckpt", ["--framework=plain"]),
        ("distributed_checkpoint", "step-*", ["--framework=torch", "-N2"]),
    ],
)
def test_the_weights_are_the_same_after_a_kill_in_mid_save(local, library, pattern, flags):
    resuming = (
        f"--checkpoint={{psboot.train_dir}}/{pattern}",
        "--resume_arg=--resume={psboot.checkpoint}",
    )
    command = (*flags, *resuming, "--max_restarts=1", "--", "python", TRAINER)
    whole = local.launch(*command, library, name="whole").wait()
    killed = local.launch(*command, library, "--kill", name="killed").wait()

    assert (whole.code, killed.code) == (0, 0), whole.text + killed.text
    assert "SIGXFSZ" in killed.text
    assert local.result(name="killed") == {**local.result(name="whole"), "first_step": 8}
