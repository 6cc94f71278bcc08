"""The warnings about a --framework or --cluster_flags that a script needs."""

import pytest

from psboot.launcher.checking.script_hints import read_script, script_warnings
from psboot.spec.settings import Settings


def warnings(source, **flags):
    described = read_script(Settings("x", "/runs/x", command=("python", "-c", source)))
    return " ".join(script_warnings(Settings("x", "/runs/x", **described, **flags)))


@pytest.mark.parametrize(
    ("source", "flag"),
    [
        ("import torch.distributed, tensorflow", "--framework torch"),
        ("import torch\nfrom lightning import Trainer", "--framework slurm"),
        ("def main():\n    import jax.numpy", "--framework jax"),
        ("import torch\nfrom ray import tune", "--framework ray"),
        (
            "for name in 'job_name task_index ps_hosts worker_hosts'.split(): define(name)",
            "--cluster_flags task_index",
        ),
        (
            "add('--master'); add('--task'); add('--ps_tasks'); add('--train_dir')",
            "--cluster_flags master",
        ),
    ],
)
def test_the_warning_gives_the_flag_to_add_unless_one_was_named(source, flag):
    assert warnings(source).endswith(f"add {flag}")
    assert warnings(source, asked=("framework",)) == ""


@pytest.mark.parametrize(
    "source",
    [
        "import tensorflow",
        "torch = accelerate = 1",
        "import torch, tensorflow as tf\ntf.train.replica_device_setter()",
        "add('--lr', help='the master sets it for each task, ps_tasks and train_dir too')",
    ],
)
def test_other_scripts_get_no_warning(source):
    assert warnings(source) == ""
