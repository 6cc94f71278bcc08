"""Which cluster the flags and the flag files name."""

import pytest

from psboot.base.errors import Refused
from psboot.ssh.target import find_target, without_ssh


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    (tmp_path / "sub").mkdir()
    (tmp_path / "psboot.flags").write_bytes(b'\xef\xbb\xbf--ssh "me@hpc:/a b"  # Ours.\r\n')
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("folder", [".", "sub"])
@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], ("me@hpc", "/a b", "")),
        (["--ssh-python", "p"], ("me@hpc", "/a b", "p")),
        (["--ssh", "other:~/x", "--flagfile=/only/there"], ("other", "~/x", "")),
        (["--ssh="], None),
        (["--flag_modules=m", "--ssh=true"], None),
    ],
)
def test_the_command_line_wins_over_the_projects_file(
    monkeypatch, tmp_path, folder, flags, expected
):
    monkeypatch.chdir(folder)

    target = find_target(flags)

    assert (target and target[:4]) == (expected and (*expected, str(tmp_path)))


@pytest.mark.parametrize("value", ["hpc", "hpc:", ":/a", "-F:x", "ssh://hpc/a", "a b:c"])
def test_a_value_of_another_form_is_refused(value):
    with pytest.raises(Refused, match="HOST:FOLDER"):
        find_target([f"--ssh={value}"])


def test_a_run_on_the_cluster_does_not_log_in_again(monkeypatch):
    monkeypatch.setenv("PSBOOT_ON_CLUSTER", "1")

    assert find_target([]) is None


def test_the_cluster_gets_the_other_flags():
    assert without_ssh(["a", "--ssh", "h:f", "--ssh_python=p", "-N", "2"]) == ["a", "-N", "2"]
