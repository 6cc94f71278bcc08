"""Command-line conveniences: flag spellings, the latest run as default, and shell completion."""

import pytest

from tests.system.test_environments import require


def test_dashes_short_forms_and_the_latest_run(slurm):
    bar = "printf 'one\\n10%%\\r50%%\\r\\033[A100%%\\r\\ntwo\\n'"
    slurm.launch("--framework=plain", "--", "true", name="z").wait()
    flags = ("--run-name", "x", "-N2", "-p", "gpu", "-t=5", "--no-bind", "--workers-per-node=1")
    result = slurm.psboot(*flags, "--framework=plain", "--", "sh", "-c", bar)

    assert result.code == 0, result.text
    assert "taking whole nodes (2;" in result.text.splitlines()[0]
    assert "--num_nodes=2" in slurm.psboot("--run_name=y", "-N", "2", "--dry_run").text
    joined = slurm.psboot("logs", "-fn", "1")
    assert (joined.code, "unknown flag --fn" in joined.text) == (2, True), joined.text
    assert slurm.psboot("logs", "-f", "-n1").text == "psboot: the latest run is x\ntwo\n"
    lines = slurm.psboot("logs", "x", "--all").text.splitlines()
    assert lines == [f"[worker-{n}] {line}" for n in (0, 1) for line in ("one", "100%", "two")]
    assert "name the run" in slurm.psboot("cancel").text


@pytest.mark.parametrize("shell", ["bash", "zsh"])
def test_completion(local, shell):
    require(shell)
    for name in ("first", "a $(b)"):
        (local.folder / "runs" / name / "meta").mkdir(parents=True)
    call = {
        "bash": 'COMP_WORDS=(psboot "$@"); COMP_CWORD=$#; _psboot; printf "%s\\n" "${COMPREPLY[@]}"',
        "zsh": 'compadd() { shift; print -rl -- "$@"; }; words=(psboot "$@"); CURRENT=$#words; _psboot',
    }[shell]
    (local.folder / "script").write_text(local.psboot("completion", shell).text)

    def offered(*words, folder="."):
        return local.run(
            shell, "-c", f"compdef() {{ :; }}; . ./script; cd {folder}; {call}", "-", *words
        ).text.splitlines()

    assert {"status", "stacks"} <= set(offered("sta"))
    assert "--max_worker_restarts" in offered("--run_name", "x", "--max_w")
    assert "--follow" in offered("logs", "--f")
    assert "--num_nodes" in offered("rerun", "first", "--num")
    assert all("first" in offered(verb, "first", "") for verb in ("diff", "rm", "cancel"))
    assert "jax" in offered("--framework", "")
    assert "timed_out" in offered("list", "--state", "")
    assert "first" in offered("logs", "", folder="tmp")
    assert sorted(offered("logs", "")) == [
        "a\\ \\$\\(b\\)" if shell == "bash" else "a $(b)",
        "first",
    ]


def test_a_flag_file_may_be_a_pipe(local):
    line = "psboot --run_name=x --backend=local --dry_run --flagfile=<(echo --num_nodes=3) -- true"

    assert "Would start 3 agents" in local.run("bash", "-c", line).text
