"""Runs each page's `sh` blocks in order on the Slurm lab. `bash` blocks are not run."""

import re

import pytest

from tests.lab.hosts import REPOSITORY
from tests.unit.test_docs import PAGES

README = REPOSITORY / "README.md"  # Its commands are run by the reference trainer's tests.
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


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if commands(page) and page != README],
    ids=lambda page: page.stem,
)
def test_the_commands_run(slurm, lean, page):
    slurm.probe(_MY_TRAIN, "my_train.py")
    (slurm.folder / "data").mkdir()
    (slurm.folder / "examples").symlink_to(REPOSITORY / "examples")
    script = commands(page)
    result = slurm.run("bash", "-exc", script, **({} if "psboot report" in script else lean))

    assert result.code == 0, result.text
    assert "root cause" not in result.text
