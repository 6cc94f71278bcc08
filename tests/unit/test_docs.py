"""The manual and the requirement lists, against the code."""

import importlib
import re

import pytest

from psboot.cli.names import VERBS
from psboot.spec.options import options_of
from psboot.spec.run_options import Options
from tests.lab.hosts import REPOSITORY

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]
CHANGELOG = REPOSITORY / "CHANGELOG.md"


def documented(heading):
    """Return the default column of each flag's row under a heading of flags.md."""
    page, level = (REPOSITORY / "docs" / "flags.md").read_text(), heading.split()[0]
    section = re.split(f"\n{heading}(?: RUN)?\n", page)[1].split(f"\n{level} ")[0]
    return dict(re.findall(r"^\| `--(\w+)` \| (.*?) \|", section, re.MULTILINE))


def assert_documented(heading, values):
    rows = documented(heading)
    assert sorted(rows) == sorted(values)
    for name, default in rows.items():
        option = values[name]
        if option.kind.collect:
            assert default == "repeatable", name
        elif option.is_derived or option.default in (None, ""):
            assert "`" not in default, name
        else:
            assert option.kind.parse(re.fullmatch("`(.*)`", default)[1]) == option.default, name


def test_the_launchers_flags():
    assert_documented("## psboot", options_of(Options))


@pytest.mark.parametrize("name", VERBS)
def test_a_verbs_flags(name):
    options = importlib.import_module(f"psboot.cli.verbs.{name}").VERB.options
    if name == "doctor":
        assert set(options) == {*documented("### Slurm"), "backend", "host_suffix", "control_ports"}
    else:
        assert_documented(f"## psboot {name}", options)


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\((docs/.*?)\)", PAGES[0].read_text(), re.MULTILINE)

    assert sorted(REPOSITORY / page for page in listed) == PAGES[1:]


def anchors(page):
    """Return the anchor that GitHub gives each heading of a page."""
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    headings = re.findall(r"^#+ (.*)", re.sub(r"\]\(.*?\)", "", prose), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", [*PAGES, CHANGELOG], ids=lambda page: page.stem)
def test_links_within_the_manual_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(((?:docs/)?[\w-]+\.md)?(?:#(.*?))?\)", page.read_text()):
        target = page.parent / file if file else page
        assert target in (*PAGES, CHANGELOG)
        assert not anchor or anchor in anchors(target)


def test_requirements_are_the_packages_with_tensorflow():
    project = (REPOSITORY / "pyproject.toml").read_text()
    lists = re.findall(
        r"^(?:dependencies|tensorflow) = \[(.*?)\]", project, re.DOTALL | re.MULTILINE
    )
    lines = (REPOSITORY / "requirements.txt").read_text().splitlines()

    assert [line for line in lines if line[0] != "#"] == re.findall(r'"(.*?)"', "".join(lists))
