"""Options parse as in absl, and a newer flag yields to a trainer's flag of the same name."""

import pytest
from absl import flags

from psboot.base.errors import Refused
from psboot.launcher.checking.invocation import read_invocation
from psboot.spec import value_types
from psboot.spec.trainer_flags import NoFlags, TrainerFlag

TEXTS = [
    *("", " ", "0", "1", "7", "-1", " 7 ", "+7", "007", "1_0", "0x1f", "0o17", "0x", "1e3", "2.5"),
    *("t", "T", "True", "FALSE", "f", "yes", "a,b", " a , b ", 'a,"b,c"', 'a,"b', "a,,b", "٣"),
]


def outcome(parse, text):
    try:
        return parse(text)
    except ValueError:
        return "refused"


@pytest.mark.parametrize(
    ("kind", "parse"),
    [
        (value_types.SWITCH, flags.BooleanParser().parse),
        (value_types.whole(1, 500), flags.IntegerParser(1, 500).parse),
        (value_types.seconds(1), flags.FloatParser(1).parse),
        (value_types.NAMES, lambda text: tuple(flags.ListParser().parse(text))),
    ],
)
def test_values_read_as_in_absl(kind, parse):
    assert [outcome(kind.parse, text) for text in TEXTS] == [outcome(parse, text) for text in TEXTS]


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))

    def read(trainer_names, *words):
        defined = {n: TrainerFlag(n, False, False, False, False, "") for n in trainer_names}

        class Flags(NoFlags):
            by_name = defined

        invocation = read_invocation([*words, "--flag_modules=m", "--", "true"], lambda *_: Flags())
        return invocation.own["after"], [assignment.argument for assignment in invocation.trainer]

    return read


def test_a_new_flag_yields_to_the_trainers(read):
    assert read([], "--after=a") == read([], "--psboot_after=a") == (("a",), [])
    assert read(["after"], "--after", "a") == ((), ["--after=a"])
    assert read(["after"], "--after=a", "--psboot_after=b") == (("b",), ["--after=a"])


def test_a_flag_of_the_first_release_is_ambiguous_instead(read):
    with pytest.raises(Refused, match="--grace is ambiguous"):
        read(["grace"], "--grace=1")
