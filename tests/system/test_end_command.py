"""`--on_end` and the run's id."""

import json

import pytest

PLAIN = "--framework=plain"
TELL = '--on_end=echo "$PSBOOT_STATE $PSBOOT_RUN_NAME $ID" >> ends; cat > status'


@pytest.mark.quick
def test_the_line_runs_once_with_the_runs_status(host):
    flags = ("--max_restarts=1", "--env=ID={psboot.run_id}", TELL)
    host.launch(PLAIN, *flags, "--", "sh", "-c", "echo $ID > id; exit 3").wait()
    host.psboot("wait", "x")
    assert (host.folder / "ends").read_text() == f"failed x {(host.folder / 'id').read_text()}"
    assert json.loads((host.folder / "status").read_text())["failure"]["exit_code"] == 3


def test_its_failure_is_only_a_note(local):
    result = local.launch(PLAIN, "--on_end=echo no mail; exit 7", "--", "true").wait()
    assert (result.code, "--on_end exited with code 7" in result.text) == (0, True)
    assert "--on_end exited with code 7" in local.psboot("status", "x").text
    assert local.path("logs", "on_end.out").read_text() == "no mail\n"


def test_it_runs_although_its_log_cannot_be_written(local):
    block_log = 'mkdir "$PSBOOT_RUN_DIR/logs/on_end.out"'
    assert local.launch(PLAIN, TELL, "--", "sh", "-c", block_log).wait().code == 0
    assert (local.folder / "ends").read_text() == "succeeded x \n"


def test_cancel_runs_it_for_a_job_that_never_started(slurm):
    slurm.launch(PLAIN, "--detach", "--slurm_arg=--hold", TELL, "--", "true").wait()
    for _ in range(2):
        assert slurm.psboot("cancel", "x").code == 0
    assert (slurm.folder / "ends").read_text() == "cancelled x \n"


def test_wait_runs_it_after_status_has_found_that_the_job_is_gone(slurm):
    slurm.launch(PLAIN, "--detach", "--slurm_arg=--hold", TELL, "--", "true").wait()
    slurm.run("scancel", slurm.view().job.job_id)
    assert (slurm.status()["state"], (slurm.folder / "ends").exists()) == ("cancelled", False)
    for _ in range(2):
        slurm.psboot("wait", "x")
    assert (slurm.folder / "ends").read_text() == "cancelled x \n"


def test_the_id_lasts_over_submissions_and_differs_between_runs_and_trials(local):
    def ids(*flags, name="x"):
        local.launch(
            PLAIN, *flags, "--", "sh", "-c", "echo $PSBOOT_RUN_ID >> ids", name=name
        ).wait()
        found = (local.folder / "ids").read_text().split()
        (local.folder / "ids").unlink()
        return found

    first = ids()
    assert ids() == ids() == first
    assert len({*first, *ids(name="other"), *ids("--sweep=a=1,2", name="sweep")}) == 4


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--on_end=if", "not a whole command for bash"),
        ("--max_jobs=2", "needs --detach"),
        ("--detach --max_jobs=2 --max_requeues=1", "Leave --max_requeues out"),
        ("-N4-2", "the lower number comes first"),
        ("--time=5 --min_time=10", "--min_time is longer than --time"),
        ("--checkpoint_marker=/done", "inside each checkpoint's folder"),
    ],
)
def test_bad_flags_of_long_runs_are_refused(local, flags, words):
    result = local.launch(PLAIN, *flags.split(), "--", "true").wait()
    assert (result.code, words in result.text, local.path().exists()) == (2, True, False)
