"""A user without root gets clear messages for moved, damaged and forbidden run folders."""

import json
import os

import pytest

VERBS = ("status", "logs", "report", "cancel")
RUN = ("--run_name=x", "--backend=local", "--framework=plain", "--", "sh", "-c")
# Without its capabilities, root obeys file permissions, but can still read its Python.
UNPRIVILEGED = ("setpriv", "--bounding-set=-all", "--inh-caps=-all") if os.geteuid() == 0 else ()


def psboot(host, *arguments):
    return host.run(*UNPRIVILEGED, "psboot", *arguments)


def assert_one_line_refusal(result, words):
    assert (result.code, result.text.count("\n")) == (2, 1), result.text
    assert words in result.text


def test_a_moved_run_points_at_its_own_logs_and_goes_on(local):
    command = (
        *RUN,
        "echo $PSBOOT_ATTEMPT >> $PSBOOT_TRAIN_DIR/f; echo hello; exit $((1 - PSBOOT_ATTEMPT))",
    )
    psboot(local, *command)
    (local.folder / "runs").rename(local.folder / "moved")
    status = json.loads(psboot(local, "status", "x", "--base_folder=moved", "--json").text)
    assert status["failure"]["log"] == str(local.folder / "moved" / "x" / "logs" / "worker-0.log")
    assert psboot(local, "--base_folder=moved", *command).code == 0
    assert (local.folder / "moved" / "x" / "train" / "f").read_text() == "0\n1\n"
    assert not (local.folder / "runs").exists()


@pytest.mark.parametrize(
    "damage",
    [
        "rm settings.json",
        "echo '[1]' > settings.json",
        "sed -i s/plain/other/ settings.json",
        "printf '%0100000d' 0 | tr 0 [ > settings.json",
        "rm events.jsonl",
        "head -c 3000 /dev/urandom > events.jsonl",
    ],
)
def test_a_damaged_meta_folder_is_reported_and_the_run_can_be_resumed(local, damage):
    command = (*RUN, "echo step >> $PSBOOT_TRAIN_DIR/f")
    psboot(local, *command)
    local.run("sh", "-c", f"cd runs/x/meta; {damage}")
    for words in (("status", "x"), ("report", "x"), command):
        assert_one_line_refusal(psboot(local, *words), "meta is damaged")
    assert "unreadable" in psboot(local, "list").text
    assert psboot(local, "--resume", *command).code == 0
    assert (local.status()["state"], local.path("train", "f").read_text()) == (
        "succeeded",
        "step\nstep\n",
    )


@pytest.mark.parametrize("closed", ["<&-", ">&-", "2>&-", "<&- >&- 2>&-"])
def test_closed_streams(local, closed):
    script = f'psboot "$@" {closed} && psboot status x {closed} && psboot logs x {closed}'
    assert local.run(*UNPRIVILEGED, "sh", "-c", script, "-", *RUN, "echo hello").code == 0
    assert local.status()["state"] == "succeeded"
    assert local.path("logs", "worker-0.log").read_text() == "hello\n"
    assert local.path("meta", "lock").read_text() == ""


def test_a_folder_that_cannot_be_written(local):
    psboot(local, *RUN, "echo hello")
    local.run("chmod", "-R", "a-w", "runs")
    assert [psboot(local, verb, "x").code for verb in ("status", "logs", "cancel")] == [0, 0, 0]
    assert_one_line_refusal(psboot(local, "report", "x"), "Permission denied")
    assert_one_line_refusal(psboot(local, *RUN, "true"), "is not writable")


@pytest.mark.parametrize("closed", ["runs", "runs/x", "runs/x/meta", "runs/x/meta/events.jsonl"])
def test_a_folder_that_cannot_be_read(local, closed):
    psboot(local, *RUN, "true")
    (local.folder / closed).chmod(0)
    for verb in VERBS:
        assert_one_line_refusal(psboot(local, verb, "x"), "Permission denied")
    (local.folder / closed).chmod(0o700)
