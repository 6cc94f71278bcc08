"""The commands under each --cluster_flags."""

from psboot.plan.hook import HOOK
from tests.unit.plan.test_plan import planned

SERVER = f"{HOOK}/tf_server.py"


def argv(name, **flags):
    return " ".join(planned([["0", "1"]], name, **flags).argv)


def test_task_index():
    assert argv("worker-1", cluster_flags="task_index") == (
        "t --job_name=worker --task_index=1 --ps_hosts=node0:2220 "
        "--worker_hosts=node0:2221,node0:2222"
    )


def test_master_enters_the_workers_and_supplies_the_ps():
    flags = {"cluster_flags": "master", "command": ("python", "-u", "-m", "t", "--lr=1")}

    assert argv("worker-1", **flags) == (
        f"python -u {SERVER} -m t --lr=1 --master=grpc://node0:2222 --task=1 --ps_tasks=1 "
        "--train_dir=/runs/x/train"
    )
    assert argv("worker-1", **flags, append_flags=False) == f"python -u {SERVER} -m t --lr=1"
    assert argv("ps-0", **flags) == f"python -u {SERVER}"
    assert argv("ps-0", **flags, ps_command=("own",)).startswith("own --job_name=ps --task=0")
