"""Each page's `sh` blocks, run in order on the Slurm lab. Set-up commands are in `bash` blocks."""

import re

import pytest

from tests.lab.hosts import REPOSITORY
from tests.unit.test_docs import PAGES

_MY_TRAIN = """
print("Graph was finalized")
if ROLE == "ps":
    forever()
if NAME != "worker-0" and ROLE != "trial":
    await_marks("chief")
mark("chief")
"""


def commands(page):
    return "".join(re.findall(r"^```sh\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))


@pytest.mark.parametrize("page", list(filter(commands, PAGES)), ids=lambda page: page.stem)
def test_the_commands_run(slurm, page):
    slurm.probe(_MY_TRAIN, "my_train.py")
    (slurm.folder / "data").mkdir()
    (slurm.folder / "examples").symlink_to(REPOSITORY / "examples")
    result = slurm.run("bash", "-exc", commands(page))

    assert result.code == 0, result.text
    assert "root cause" not in result.text
