"""The verbs show only what is current: results, trials, and the state of a progress bar."""

import json
import re

import pytest

import psboot

REPORTS = '[ $1 != fail ] && echo "{\\"loss\\": ${NOISE:-$1}}" >$PSBOOT_TRAIN_DIR/result.json'


def launch(host, *flags, loss="0.25"):
    return host.launch("--framework=plain", *flags, "--", "sh", "train.sh", loss).wait()


@pytest.fixture(autouse=True)
def script(local):
    (local.folder / "train.sh").write_text(REPORTS)


def test_a_failed_command_does_not_show_the_result_of_the_one_before(local):
    assert launch(local).code == 0
    for _ in range(2):
        assert launch(local, "--resume", loss="fail").code == 1
        assert local.status()["result"] is None
        assert json.loads(local.psboot("list", "--json").text)[0]["result"] is None
    assert "result.json is from an earlier command" in local.psboot("status", "x").text
    assert launch(local, "--resume", loss="0.5").code == 0
    assert "loss=0.5" in local.psboot("list").text


def test_list_ranks_only_the_current_trials(local):
    assert [launch(local, "--sweep=a=1,2", loss=loss).code for loss in ("0.001", "0.7")] == [0, 0]
    assert "best loss=0.7" in local.psboot("list").text


def test_settings_from_a_flag_file_tell_trials_apart_as_typed_ones_do(local):
    def trials_with(noise, *flags):
        (local.folder / "psboot.flags").write_text(noise and f"--env=NOISE={noise}")
        assert launch(local, "--sweep=a=1", *flags).code == 0
        return [(trial["trial"], trial["result"]["loss"]) for trial in local.status()["trials"]]

    assert [trials_with("1"), trials_with("2")] == [[(0, 1)], [(1, 2)]]
    assert trials_with("", "--env=NOISE=1") == [(0, 1)]
    assert len(local.view().history) == 2


@pytest.mark.parametrize("git", ["none", "edited", "committed"])
def test_trials_that_ran_different_code_say_which(local, git):
    def commit():
        for words in (("add", "train.sh"), ("commit", "-m", "step")):
            assert local.run("git", "-c", "user.name=a", "-c", "user.email=a@b", *words).code == 0

    if git != "none":
        local.run("git", "init")
        commit()
    assert "earlier code" not in launch(local, "--sweep=a=1").text
    (local.folder / "train.sh").write_text(f"NOISE=9; {REPORTS}")
    if git == "committed":
        commit()
    summary = launch(local, "--sweep=a=1,2").text
    old, new = (trial["code"] for trial in local.status()["trials"])
    assert f"trial 0 ran earlier code, not {new}" in summary
    assert re.search(rf"0.25 +{old}\n", summary)
    assert f"with a=1 (earlier code {old})" in local.psboot("list").text


@pytest.mark.parametrize(
    ("bar", "shown"),
    [
        ("\r".join(f"{n}/99999" for n in range(100_000)), "99999/99999"),
        ("\n".join(f"\r{n}/99\x1b[A" for n in range(100)) + "\r", "99/99"),
    ],
    ids=["one bar", "a bar below another"],
)
def test_a_tail_counts_a_progress_bar_as_one_line_in_its_last_state(local, bar, shown):
    (local.folder / "output").write_text(f"first\nsecond\n{bar}\nlast")
    assert local.launch("--framework=plain", "--", "cat", "output").wait().code == 0
    assert local.psboot("logs", "x", "--tail=3").text == f"second\n{shown}\nlast"
    assert psboot.Run(local.path()).logs(tail=3) == f"second\n{shown}\nlast"
