"""Which of the files that match --checkpoint is the newest whole checkpoint."""

import errno
import os

import pytest

from psboot.agent.checkpoint_search import find_checkpoints
from psboot.spec.settings import Settings


def newest(folder, names, pattern="*", marker=""):
    """Create the files from oldest to newest. A name that ends in ! is an empty file."""
    for time, name in enumerate(names.split(), 1):
        path = folder / name.rstrip("!")
        (path if name.endswith("/") else path.parent).mkdir(parents=True, exist_ok=True)
        if not name.endswith("/"):
            path.write_text("" if name.endswith("!") else "x")
        for made in (path, folder / name.partition("/")[0].rstrip("!")):
            os.utime(made, (time, time))
    settings = Settings(
        "x", "/x", work_dir=str(folder), checkpoint=pattern, checkpoint_marker=marker
    )
    found = find_checkpoints(settings).usable
    return os.path.relpath(found[0].path, folder) if found else None


@pytest.mark.parametrize(
    "names",
    [
        "checkpoint-1000/w checkpoint-900/w",
        "step_10.pt step_9.pt",
        "step-10k.pt step-900.pt",
        "step-1.5M.pt step-800k.pt",
        "step-1_000.pt step-900.pt",
        "step_20_0.125.pt step_10_999.5.pt",
        "global_step200/w global_step100/w",
        "iter_0002000/w iter_0001000/w",
        "2000/w 1000/w",
        "gpt2_200.pt gpt2_100.pt",
        "model.ckpt-200.index model.ckpt-100.index",
        "epoch=2-step=50-val_loss=0.10.ckpt epoch=1-step=900-val_loss=0.90.ckpt",
        "weights.10-0.25.h5 weights.09-0.75.h5",
        "lr1e-4_step20.pt lr1e-4_step10.pt",
    ],
)
def test_the_highest_step_is_the_newest_whatever_the_times(tmp_path, names):
    assert newest(tmp_path, names) == names.split()[0].removesuffix("/w")


@pytest.mark.parametrize(
    "names",
    [
        "loss=0.91.ckpt loss=0.25.ckpt",
        "model_0.9.pt model_0.1.pt",
        "val_loss_93.pt val_loss_12.pt",
        "best-acc-97.pt best-acc-95.pt",
        "seed42.pt seed7.pt",
        "resnet50.pt resnet18.pt",
        "step-100.ckpt last.ckpt",
        "last.ckpt step-100.ckpt",
        "temp_0.9.pt temp_0.7.pt",
    ],
)
def test_other_numbers_are_no_steps(tmp_path, names):
    assert newest(tmp_path, names) == names.split()[-1]


@pytest.mark.parametrize(
    "broken",
    [
        *("step-2!", "step-2/", "step-2/inner/", "step-2/w.tmp", "step-2.tmp", "step-2.pt.part"),
        *("tmp-checkpoint-2/w", "2.orbax-checkpoint-tmp-17/w", "step-2_temp/w", "tmpk3x_9qaz"),
    ],
)
def test_empty_and_temporary_ones_are_no_checkpoints(tmp_path, broken):
    assert newest(tmp_path, f"step-1 {broken}") == "step-1"


def test_the_users_own_glob_is_no_temporary_name_and_no_step(tmp_path):
    assert newest(tmp_path, "tmp/7/tmp_2.pt tmp/7/tmp_1.pt", "tmp/7/tmp_*") == "tmp/7/tmp_2.pt"


def test_a_marker_tells_a_whole_folder(tmp_path):
    assert newest(tmp_path, "c-1/done! c-2/done! c-3/w log.txt", marker="done") == "c-2"


def test_a_folder_is_as_new_as_the_file_that_was_last_saved_over(tmp_path):
    assert newest(tmp_path, "last/model/w best/model/w") == "best"
    os.utime(tmp_path / "last" / "model" / "w", (9, 9))
    assert newest(tmp_path, "") == "last"


def test_what_cannot_be_read_is_named_and_not_taken_for_absent(tmp_path, monkeypatch):
    def fail(_path):
        raise OSError(errno.EIO, "I/O error")

    (tmp_path / "last.ckpt").symlink_to("on-a-disk-that-is-away")
    settings = Settings("x", "/x", work_dir=str(tmp_path), checkpoint="*.ckpt")
    assert list(find_checkpoints(settings).ignored) == [str(tmp_path / "last.ckpt")]
    monkeypatch.setattr(os, "scandir", fail)
    assert find_checkpoints(settings).ignored == {str(tmp_path): "cannot be read (I/O error)"}
