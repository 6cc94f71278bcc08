"""What `psboot install` installs, and when that counts as changed."""

import pytest

from psboot.ssh.dependencies import read_dependencies

PROJECT = "[project]\ndependencies = ['torch']\n"


def read(folder, files):
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-16" if name == "base.txt" else "utf-8")
    return read_dependencies(str(folder))


@pytest.mark.parametrize(
    ("files", "arguments"),
    [
        ({}, []),
        ({"pyproject.toml": PROJECT}, ["torch"]),
        ({"pyproject.toml": f"{PROJECT}[build-system]"}, ["--editable", "."]),
        (
            {"pyproject.toml": "[tool.ruff]", "requirements.txt": ""},
            ["--requirement", "requirements.txt"],
        ),
        ({"pyproject.toml": PROJECT, "uv.lock": ""}, []),
    ],
)
def test_what_pip_is_given(tmp_path, files, arguments):
    assert read(tmp_path, files).pip_arguments == arguments


@pytest.mark.parametrize(
    ("edit", "is_change"),
    [
        ({"pyproject.toml": f"{PROJECT}[tool.ruff]"}, False),
        ({"requirements.txt": "# Why.\r\n-r base.txt  # All.\r\n"}, False),
        ({"base.txt": "numpy<2"}, True),
        ({"pyproject.toml": PROJECT.replace("torch", "jax")}, True),
    ],
)
def test_only_other_packages_are_a_change(tmp_path, edit, is_change):
    files = {"pyproject.toml": PROJECT, "requirements.txt": "-r base.txt", "base.txt": "numpy"}

    assert (read(tmp_path, files).digest != read(tmp_path, edit).digest) == is_change
