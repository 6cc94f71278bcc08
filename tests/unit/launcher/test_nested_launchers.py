"""A command such as torchrun is refused if its copies would each train alone."""

import shlex

import pytest

from psboot.base.errors import Refused
from psboot.launcher.checking.nested_launchers import check_nested_launcher
from psboot.spec.settings import Settings


def check(command, workers):
    words = shlex.split(command)
    settings = Settings("x", "/x", framework="plain", command=tuple(words))
    return check_nested_launcher(
        settings, ["--run_name", "x", "--framework", "torch", "--", *words], workers
    )


@pytest.mark.parametrize("workers", [[2], [1, 1]])
@pytest.mark.parametrize(
    ("command", "ending"),
    [
        ("torchrun --standalone --nproc-per-node 8 t.py --nnodes 3", "t.py --nnodes 3"),
        ("/venv/bin/python -u -m torch.distributed.run --nnodes=1 t.py", "t.py"),
        ("uv run accelerate launch --num_processes 8 --fp16 t.py", "--fp16 t.py"),
        ("conda run -n deepspeed deepspeed --num_gpus=8 t.py --deepspeed a", "t.py --deepspeed a"),
        ("sh -c 'A=1 uv run .venv/bin/torchrun t.py'", "t.py'"),
        ("torchrun --nnodes 2 t.py", "t.py"),
        ("bash -c 'cd a && torchrun --standalone t.py'", "t.py'"),
    ],
)
def test_the_command_that_the_refusal_suggests_is_accepted(command, ending, workers):
    with pytest.raises(Refused, match="would each train alone") as refusal:
        check(command, workers)
    flags, _, mended = str(refusal.value).splitlines()[-1].partition(" -- ")

    assert flags.split()[1:] == ["--run_name", "x", "--framework=plain", "--gpus_per_worker=all"]
    assert mended.endswith(ending)
    assert ("8" in mended, "standalone" in mended) == (False, False)
    check(mended, [1, 1])


@pytest.mark.parametrize(
    ("command", "workers"),
    [
        ("python t.py --launcher torchrun", [2]),
        ("echo deepspeed", [2]),
        ("torchrun --standalone t.py --seed={psboot.rank}", [1, 1]),
        ("conda run -n deepspeed python t.py", [2]),
        ("torchrun --standalone t.py", [1]),
        ("torchrun --nnodes {psboot.num_workers} --node_rank {psboot.rank} t.py", [2, 2]),
    ],
)
def test_a_command_that_forms_one_process_group_is_accepted(command, workers):
    assert check(command, workers) == []


def test_a_script_that_calls_a_launcher_gets_a_warning(tmp_path):
    (tmp_path / "run.sh").write_text("# As under torchrun\nset -e\ntorchrun --standalone t.py\n")

    assert "one torchrun on each GPU" in check(f"bash {tmp_path}/run.sh", [2])[0]
