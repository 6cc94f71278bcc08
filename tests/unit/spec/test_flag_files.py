"""Flag files parse alike in any encoding or layout, and a bad line is named."""

import pytest

from psboot.base.errors import Refused
from psboot.spec.flag_files import with_defaults

CLEAN = "--partition=gpu\n--account=my lab\n--noexclusive\n"


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))

    def read(content):
        (tmp_path / "psboot.flags").write_bytes(content)
        return [word.text for word in with_defaults([])]

    return read


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        b"\xfe\xff" + CLEAN.encode("utf-16-be"),
        b"# caf\xe9\n" + CLEAN.encode() + b"\x1a",
        CLEAN.replace("=", " ").encode(),
        CLEAN.replace("=", " = ").rstrip().encode(),
        CLEAN.replace("\n", " \\\n  ").encode(),
        b"# site\n\n--partition=gpu  # ours\n\t--account='my lab'\n// more\n--noexclusive \n\n",
    ],
)
def test_variants_read_like_the_clean_file(read, content):
    assert read(content) == CLEAN.splitlines()


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (b"partition=gpu", "not a flag"),
        (b"--account=caf\xe9", "not UTF-8"),
        (b"--qos=a --time=5", "own line"),
        (b"--flagfile=psboot.flags", "includes itself"),
        (b"--flagfile=nowhere", "cannot read"),
    ],
)
def test_a_bad_line_is_named(read, line, words):
    with pytest.raises(Refused, match=rf"psboot\.flags, line 3: .*{words}"):
        read(b"--num_nodes=2\r\n\r\n" + line)
