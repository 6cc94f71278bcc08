"""Bad input exits with 2 and one clear message, and creates no job or folder."""

import shlex
import sys

import pytest

NAMED = "--run_name=x --backend=local"
REFUSALS = {
    "": "--run_name is required",
    "--run_name=a/b": "looks like a path",
    "--run_name=..": "looks like a path",
    "--run_name --num_nodes=2": "--run_name needs a value",
    "stauts x": "Did you mean psboot status?",
    "status nope": "there is no run 'nope'",
    "cancel": "name the run",
    "logs": "there are no runs",
    "completion fish": "bash or zsh",
    f"{NAMED} --synchronous --max_worker_restarts=1": "all workers wait for the one that is gone",
    f"{NAMED} --framework=torch --max_worker_restarts=1 -- true": "Use --max_restarts",
    f"{NAMED} --framework=plain --ps_nodes=1 -- true": "no parameter servers",
    f"{NAMED} --ps_partition=cpu": "Add --ps_nodes",
    f"{NAMED} --ps_nodes=2 --num_ps=1": "Raise --num_ps",
    f"{NAMED} --min_nodes=2": "above --num_nodes",
    f"{NAMED} --sidecar=tensorboard": "NAME=COMMAND",
    f"{NAMED} '--sidecar=a=echo {{psboot.prot}}'": "Did you mean psboot.port?",
    f"{NAMED} --env=PSBOOT_RANK=1": "psboot sets",
    f"{NAMED} '--setup=if true' -- true": "not a whole command",
    f"{NAMED} --container=docker://debian -- true": "apptainer pull",
    f"{NAMED} --checkpoint={{psboot.rank}}": "the same for all tasks",
    f"{NAMED} --sweep_file=none.csv": "cannot be read",
    f"{NAMED} --sweep=a=1 --workers_per_trial=2 -- true": "room for 1 worker",
    "status x --jsn": "Did you mean --json?",
    f"{NAMED} --train_dir=t": "Use --base_folder and --run_name",
    f"{NAMED} --num_node=2": "Did you mean --num_nodes?",
    f"{NAMED} --max_step=2": "Did you mean --max_steps?",
    f"{NAMED} --num_nodes=0": "--num_nodes cannot be '0'",
    f"{NAMED} --num_nodes=two": "it takes a whole number",
    f"{NAMED} --grace=nan": "--grace cannot be 'nan'",
    f"{NAMED} --optimizer=lion": "sgd|momentum",
    f"{NAMED} --batch_size=0": "--batch_size cannot be '0'",
    f"{NAMED} --data=none.npz": "no such file",
    f"{NAMED} --task=3": "psboot sets it",
    f"{NAMED} python t.py": "goes after `--`",
    f"{NAMED} --": "nothing follows",
    f"{NAMED} -- no-such-program": "was not found",
    f"{NAMED} -- python nope.py": "'nope.py' is not in",
    f"{NAMED} -- python -m nope": "no module 'nope'",
    f"{NAMED} --flag_modules=nope -- true": "No module named 'nope'",
    f"{NAMED} --flagfile=nope": "cannot read the flag file",
    f"{NAMED} --base_folder=/proc/psboot": "or choose another --base_folder",
    f"{NAMED} --base_folder=/dev/null/runs": "is not a folder",
    f"{NAMED} --ps_port=70000": "--ps_port cannot be",
    f"{NAMED} --num_nodes=2 --worker_port_min=65535": "above 65535",
    f"{NAMED} --ps_port=3000 --worker_port_min=3000": "both need port 3000",
    f"{NAMED} --role node": "Leave --role out",
    "--role node --run_dir r --submission s": "Leave --role out",
    f"{NAMED} --ready=log:(": "not a regular expression",
    f"{NAMED} --stop_signal=NOPE": "as TERM",
    f"{NAMED} --time=1h": "not a Slurm time",
    f"{NAMED} --detach": "needs Slurm",
    f"{NAMED} --slurm_arg=-N3": "Use --num_nodes",
    f"{NAMED} --stage=nope": "readable file or folder",
    f"{NAMED} -- echo {{psboot.rnak}}": "Did you mean psboot.rank?",
    f"{NAMED} --framework=torch --num_ps=1 -- true": "no parameter servers",
    f"{NAMED} --framework=torch --synchronous -- true": "no chief",
    f"{NAMED} --framework=torch": "Give your own command",
    f"{NAMED} --sweep=learning_rat=1": "Did you mean learning_rate?",
    f"{NAMED} --sweep=batch_size=1,x": "cannot be 'x'",
    f"{NAMED} {' '.join(f'--sweep={c}=0,1,2,3,4,5,6,7,8,9' for c in 'abcdefghijkl')} -- true": "limit of 100,000",
    f"{NAMED} --num_nodes=100 --workers_per_node=100 --framework=tf_mirrored -- true": "TF_CONFIG passes Linux's limit",
}


def assert_refused(host, result, words):
    assert result.code == 2, result.text
    assert words in result.text.splitlines()[-1]
    assert "Traceback" not in result.text
    assert not (host.folder / "runs").exists()


@pytest.mark.parametrize("line", REFUSALS, ids=lambda line: line.removeprefix(NAMED)[:40])
def test_bad_input(local, line):
    assert_refused(local, local.psboot(*shlex.split(line)), REFUSALS[line])


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--num_nodes=5", "Requested node configuration is not available"),
        ("--num_nodes=5 --detach", "Requested node configuration is not available"),
        ("--gres=gpu:3", "with gpu:3 each"),
        ("--partition=gpus", "Did you mean gpu?"),
        ("--noexclusive", "--gres=gpu:1"),
        ("--slurm_arg=--no-such-option", "unrecognized option"),
        ("--gpus_per_worker=3", "a node has 2 GPUs"),
        ("--framework=torch --workers_per_node=3", "needs a GPU for each worker"),
    ],
)
def test_a_request_that_slurm_can_never_grant_is_refused(slurm, line, words):
    assert_refused(slurm, slurm.launch(*line.split(), "--", "true").wait(), words)
    assert "PENDING" not in slurm.queue()


def test_more_nodes_than_the_allocation_has(slurm):
    result = slurm.run(
        "salloc", "-Q", "-N1", "python", "-m", "psboot", "--run_name=x", "--num_nodes=2"
    )
    assert_refused(slurm, result, "has 1 node")


def test_a_login_node_never_falls_back_to_the_local_backend(local):
    (local.folder / "slurm.conf").touch()
    env = {"SLURM_CONF": "slurm.conf", "PATH": "/nowhere"}
    assert_refused(local, local.psboot("--run_name=x", **env), "srun is not on PATH")


def test_a_cluster_that_does_not_answer_is_no_reason_to_fall_back(own_slurm):
    slurm = own_slurm("0", "--conf", "MessageTimeout=1")
    slurm.run("ip", "address", "del", "10.77.0.1/16", "dev", "br0")
    assert_refused(slurm, slurm.psboot("--run_name=x"), "Slurm does not answer")


def test_a_flag_that_psboot_and_the_trainer_both_define_is_ambiguous(local):
    (local.folder / "mine.py").write_text(
        "from absl import flags\nflags.DEFINE_string('time', '', '')"
    )
    assert local.launch("--flag_modules=mine", "--dry_run", "--", "true").wait().code == 0
    result = local.launch("--flag_modules=mine", "--time=5", "--", "true").wait()
    assert_refused(local, result, "--time is ambiguous")


def test_the_reference_trainer_needs_tensorflow(local):
    hide = "import sys; sys.modules['tensorflow'] = None; from psboot.__main__ import main; main()"
    assert_refused(local, local.run(sys.executable, "-c", hide, "--run_name=x"), "[tensorflow]")


def test_dry_run_creates_nothing_and_names_each_settings_source(slurm):
    (slurm.folder / "config" / "psboot").mkdir(parents=True)
    (slurm.folder / "config" / "psboot" / "flags").write_text("--account=site\n--time=10\n--qos=q")
    (slurm.folder / "psboot.flags").write_bytes(b"\xef\xbb\xbf# ours\r\n--time 20\r\n--qos=\r\n")
    result = slurm.launch("--num_nodes=2", "--account=mine", "--dry_run").wait()

    assert result.code == 0, result.text
    lines = [" ".join(line.split()) for line in result.text.splitlines()]
    assert "--time=20 from ./psboot.flags, line 2" in lines
    assert "--account=mine from the command line" in lines
    (srun,) = (line for line in lines if line.startswith("srun "))
    assert "--gres=gpu:2 --account=mine --time=20 --cpus-per-task=8 --exclusive --mem=0" in srun
    assert "-m psboot --role node" in srun
    assert "worker-3 on node1, GPU 1" in lines
    assert not (slurm.folder / "runs").exists()


def test_help_is_short_and_helpfull_lists_the_trainers_flags(local):
    result = local.psboot("--help")
    assert result.code == 0
    assert len(result.text.splitlines()) < 45
    assert "Examples:" in result.text
    assert result.text.count("\n  --") == 12
    assert "--learning_rate" in local.psboot("--helpfull").text
    assert "--hang_timeout" in local.psboot("--helpfull").text
    assert "--follow" in local.psboot("logs", "--help").text
