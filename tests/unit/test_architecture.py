"""The rules of the architecture page that import-linter cannot check."""

import ast

import pytest

from tests.lab.hosts import REPOSITORY

PACKAGE = REPOSITORY / "psboot"
TREES = {
    str(path.relative_to(PACKAGE)): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")
}


def files_with(is_match):
    return {name for name, tree in TREES.items() if any(map(is_match, ast.walk(tree)))}


def name_of(node):
    return getattr(node, "attr", None) or getattr(node, "id", None)


def test_only_the_lifecycle_ends_a_run():
    def makes_an_end(node):
        return isinstance(node, ast.Call) and name_of(node.func) == "Ended"

    assert files_with(makes_an_end) == {"lifecycle/decide.py"}


def test_only_backends_ask_which_backend_a_run_has():
    def asks(node):
        if isinstance(node, ast.Compare | ast.Match):
            subjects = (
                [node.subject] if isinstance(node, ast.Match) else [node.left, *node.comparators]
            )
            names = {name_of(part) for subject in subjects for part in ast.walk(subject)}
            return "backend" in names
        is_class = (name_of(node) or "").endswith(("Backend", "Scheduler"))
        is_kind = is_class and name_of(node) not in ("Backend", "Scheduler")
        return is_kind or name_of(node) == "in_allocation"

    assert {name.partition("/")[0] for name in files_with(asks)} == {"backends", "slurm"}


@pytest.mark.parametrize(
    "folder",
    sorted((REPOSITORY / "tests/unit").glob("*/__init__.py")),
    ids=lambda path: path.parent.name,
)
def test_the_unit_tests_follow_the_layout(folder):
    """Each file of tests imports something from the package that its folder is named after."""
    package = f"psboot.{folder.parent.name}"
    for path in folder.parent.glob("test_*.py"):
        text = path.read_text()
        assert f"from {package}" in text or f"from tests.unit.{folder.parent.name}" in text, path
