"""Types the tutorial's commands on the Slurm lab, and compares the output with what it shows."""

import contextlib
import re

import pytest

from tests.lab.hosts import REPOSITORY, wait_for

TUTORIAL = REPOSITORY / "docs" / "tutorial.md"


def transcript(heading):
    """Return each command in a section's `console` blocks, with the output lines shown for it."""
    section = TUTORIAL.read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    blocks = "".join(re.findall(r"^```console\n(.*?)^```", section, re.DOTALL | re.MULTILINE))
    entries = re.split(r"^\$ ", blocks.replace("\\\n", ""), flags=re.MULTILINE)[1:]
    return [(command, shown) for command, *shown in map(str.splitlines, entries)]


def essentials(line):
    """Return a line without the numbers, times and paths that differ from run to run."""
    line = re.sub(r"(peak memory|[\d.]+ [KMG]iB).*", "", line)  # Absent until the first sample.
    line = re.sub(r"\d{4}-\d\d-\d\d [\d:]{8}", "", line)
    line = re.sub(r"/\S+/runs/", "runs/", line)
    line = re.sub(r"\d+ min \d+ s", "0 s", line)
    return " ".join(re.sub(r"(?<![\w-])\d[\d.]*", "0", line).split())


def copy_script(name, folder):
    """Copy an example, which in this copy stops sleeping once it has been restarted."""
    script = (REPOSITORY / "examples" / name).read_text()
    pause = "time.sleep(0.2 * (__import__('os').environ['PSBOOT_ATTEMPT'] == '0'))"
    (folder / "examples").mkdir()
    (folder / "examples" / name).write_text(script.replace("time.sleep(0.2)", pause))


def has_checkpoint(folder):
    """Tell whether either script has saved. TensorFlow's checkpoint of step 0 does not count."""
    index = folder / "checkpoint"
    is_listed = index.exists() and re.search(r"ckpt-[1-9]", index.read_text())
    return is_listed or (folder / "checkpoint.pt").exists()


@pytest.mark.parametrize(
    ("heading", "script", "run"),
    [("PyTorch", "tutorial_torch.py", "ddp"), ("Parameter servers", "tutorial_ps.py", "ps")],
    ids=["torch", "ps"],
)
def test_the_run_survives_a_killed_worker_as_shown(own_slurm, lean, heading, script, run):
    with contextlib.closing(own_slurm("1,1")) as host:
        copy_script(script, host.folder)
        for command, shown in transcript(heading):
            typed = command
            if command.startswith("psboot status"):
                wait_for(lambda: has_checkpoint(host.path("train", name=run)), every=0.2)
            elif "kill -9" in command:
                typed = re.sub(r"\d+$", str(host.view(run).tasks["worker-1"].pid), command)
            result = host.run("bash", "-o", "pipefail", "-c", typed, **lean)

            assert result.code == 0, result.text
            printed = map(essentials, result.text.splitlines())
            for line in shown:  # Searching an iterator uses it up, so this checks the order too.
                assert line == "..." or essentials(line) in printed, f"{line}\n\n{result.text}"

        restarted = host.path("logs", "worker-0.log", name=run).read_text().split("attempt 1")[1]
        assert int(re.search(r"(?:resuming from|starting at) step (\d+)", restarted)[1]) >= 20
