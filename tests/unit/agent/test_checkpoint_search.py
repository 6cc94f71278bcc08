"""Which of the files that match --checkpoint is the newest whole checkpoint."""

import errno
import os

import pytest

from psboot.agent.checkpoint_search import find_checkpoints
from psboot.spec.settings import Settings


def newest(folder, names, pattern="*", marker=""):
    """Create the files from oldest to newest: NAME! is empty, and NAME:TEXT holds that text."""
    for time, entry in enumerate(names.split(), 1):
        name, _, text = entry.partition(":")
        path = folder / name.rstrip("!")
        (path if name.endswith("/") else path.parent).mkdir(parents=True, exist_ok=True)
        if not name.endswith("/"):
            path.write_text("" if name.endswith("!") else text or "x")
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
        "epoch=2-step=50-val_loss=0.10.ckpt epoch=1-step=900-val_loss=0.90.ckpt",
        "weights.10-0.25.pt weights.09-0.75.pt",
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


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("checkpoints/step=400.ckpt hpc_ckpt_1.ckpt", "hpc_ckpt_1.ckpt"),
        ("resnet_50_best.pt resnet_50_epoch_30.pt", "resnet_50_epoch_30.pt"),
        ("step_500.pt epoch_1.pt", "epoch_1.pt"),
        ("epoch_1.pt step_500.pt", "step_500.pt"),
        ("step=20-gain=-0.5.pt step=10-gain=0.5.pt", "step=20-gain=-0.5.pt"),
    ],
)
def test_numbers_are_compared_only_between_names_of_one_form(tmp_path, names, expected):
    assert newest(tmp_path, names, "**/*.*") == expected


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        # TensorFlow
        ("c-10.data-00000-of-00001 c-10.index c-5.index checkpoint graph.pbtxt", "c-10"),
        ("c-5.meta c-5.index c-10.data-00000-of-00002 c-10_temp/part-0.index", "c-5"),
        ("c-5.index c-10.index!", "c-5"),
        ("checkpoint", "checkpoint"),
        # Megatron
        ("iter_0000100/w latest_checkpointed_iteration.txt:100 iter_0000200/w", "iter_0000100"),
        ("iter_0000100/w iter_0000200/w latest_checkpointed_iteration.txt:200", "iter_0000200"),
        ("iter_0000100/mp_rank_00/model_optim_rng.pt", None),
        # DeepSpeed
        ("global_step9/w latest:global_step9 zero_to_fp32.py global_step10/w", "global_step9"),
        ("warmup/w latest:warmup tuned/w", "warmup"),
        ("global_step9/mp_rank_00_model_states.pt", None),
        ("s9/mp_rank_00_model_states.pt s10/mp_rank_00_model_states.pt", "s10"),
        # PyTorch's distributed checkpoint
        ("step-1/__0_0.distcp step-1/.metadata step-2/__0_0.distcp", "step-1"),
        ("step-1/__0_0.distcp step-2/__0_0.distcp step-2/.metadata.tmp", None),
        ("a/model/0.distcp a/model/.metadata b/model/0.distcp b/rng.pt", "a"),
        # Hugging Face's Trainer
        ("checkpoint-1/trainer_state.json checkpoint-2/model.safetensors", "checkpoint-1"),
        ("c-1/trainer_state.json c-2/trainer_state.json c-2/checkpoint-is-incomplete.txt!", "c-1"),
        ("checkpoint-1/trainer_state.json final/training_args.bin", "checkpoint-1"),
        ("checkpoint-1/training_args.bin", None),
        ("checkpoint-1/training_args.bin checkpoint-2/training_args.bin", "checkpoint-2"),
        # NeMo
        ("step=1/w step=2/w step=2-unfinished!", "step=1"),
        ("step=1.ckpt step=2.ckpt step=2-unfinished!", "step=1.ckpt"),
        # Accelerate
        ("step_1/random_states_0.pkl step_2/model.safetensors", "step_1"),
        ("checkpoint_2/w checkpoint_3/w checkpoint_0/w checkpoint_1/w", "checkpoint_1"),
        ("checkpoint_1/w checkpoint_2/w checkpoint_1/scores.json", "checkpoint_2"),
        # Keras
        ("m-03.keras m-04.keras m-01.keras m-02.keras", "m-02.keras"),
        ("w.08-0.9.h5 w.10-0.25.h5 w.09-0.75.h5", "w.10-0.25.h5"),
    ],
)
def test_each_savers_own_signs_are_read(tmp_path, names, expected):
    assert newest(tmp_path, names) == expected


@pytest.mark.parametrize(
    "output",
    [
        *("train.log", "log.txt", "slurm-7.out", "events.out.tfevents.17.gpu01.77.0", "step-9.csv"),
        *("result.json", "eval_results.json", "metrics.jsonl", "params.json", "hparams.yaml"),
        *("tb/train/events.out.tfevents.17", "wandb/run-1/files/config.yaml", "samples-9.png"),
    ],
)
def test_logs_and_results_are_never_checkpoints(tmp_path, output):
    assert newest(tmp_path, output) is None
    assert newest(tmp_path, f"state.json {output}") == "state.json"


def test_a_glob_can_ask_for_such_a_file_by_name(tmp_path):
    assert newest(tmp_path, "rows-1.csv", "rows-*.csv") == "rows-1.csv"


def test_a_link_counts_as_its_target(tmp_path):
    newest(tmp_path, "step-1.ckpt step-2.ckpt")
    (tmp_path / "last.ckpt").symlink_to("step-2.ckpt")
    found = find_checkpoints(Settings("x", "/x", work_dir=str(tmp_path), checkpoint="*"))
    assert [os.path.basename(each.path) for each in found.usable] == ["step-2.ckpt", "step-1.ckpt"]
    assert newest(tmp_path, "", "last.ckpt") == "last.ckpt"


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
