"""Rehearses `make test-gpu` on the stand-in drivers."""

import shutil
import sys

import pytest

from tests.gpu import bundle
from tests.lab.hosts import HERE, REPOSITORY


@pytest.mark.skipif(shutil.which("nvidia-smi") is not None, reason="this machine may have a card")
def test_without_a_card_it_says_so_and_does_not_pass(local):
    result = local.run("make", "-sC", REPOSITORY, "test-gpu")

    assert result.code != 0
    assert "NOT PASSED: nvidia-smi finds no NVIDIA card" in result.text


@pytest.mark.usefixtures("libcuda")
def test_every_check_works_on_the_stand_in_and_that_is_no_pass(local, driver):
    bundle.download(wheels := local.folder / "wheels", ["{}.{}".format(*sys.version_info)])
    del local.env["CUDA_VISIBLE_DEVICES"]
    env = {
        "LD_LIBRARY_PATH": f"{driver['LD_LIBRARY_PATH']}:{local.folder}",
        "PATH": f"{local.env['PATH']}:{HERE}",
        "FAKE_NVML_COUNT": "2",
        "FAKE_NVML_IDLE": "1",
        "TEST_GPU_REHEARSAL": "1",
    }

    result = local.start("python", REPOSITORY / "tests/gpu/run.py", wheels, **env).wait(380)

    verdicts = [line.split()[0] for line in result.text.splitlines()[2:-1]]
    assert verdicts == ["ok"] * 11, result.text
    assert result.code == 1
    assert result.text.endswith("NOT PASSED: this was a rehearsal on a stand-in.\n")
    assert local.leftovers(10) == []
