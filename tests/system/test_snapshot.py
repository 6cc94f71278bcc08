"""A command means the same under --snapshot, except that its code is frozen."""

import os
import re
import sys
import textwrap
from pathlib import Path

import pytest
from setuptools.command.editable_wheel import _finder_template

from tests.lab.hosts import require

FLAGS = ("--framework=plain", "--snapshot")


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))


def output(host, *words, **env):
    result = host.launch(*FLAGS, *words, **env).wait()
    assert result.code == 0, result.text
    return host.psboot("logs", "x", "--all").text


@pytest.mark.parametrize("preload", [(), ("--preload=by_path,by_finder",)])
def test_editable_installs_import_the_copy(local, preload):
    local.run(sys.executable, "-m", "venv", "--without-pip", ".venv")
    (site,) = local.folder.glob(".venv/lib/*/site-packages")
    finder = f"""
        import importlib.util, sys
        class Finder:
            def find_spec(name, path=None, target=None):
                if name == "by_finder":
                    return importlib.util.spec_from_file_location(
                        name, {str(local.folder / "lib/by_finder/__init__.py")!r})
        sys.meta_path.append(Finder)
    """
    write(site, {"a.pth": f"{local.folder}/src\nimport finder\n", "finder.py": finder})
    modules = ("src/by_path/__init__.py", "lib/by_finder/__init__.py", "lib/by_finder/part.py")
    write(local.folder, dict.fromkeys(modules, "AGE = 'old'"))
    train = "import by_path, by_finder.part; print(by_path.AGE, by_finder.AGE, by_finder.part.AGE)"
    write(local.folder, {"train.py": train, ".gitignore": "tmp"})
    edit = f"--setup=cd {local.folder}; sed -i s/old/edited/ {' '.join(modules)}; cd -"

    assert output(local, edit, *preload, "--", ".venv/bin/python", "train.py").endswith(
        "old old old\n"
    )
    assert "edited" in (local.folder / modules[0]).read_text()


def test_installs_by_link_and_by_setuptools_import_the_copy(local):
    local.run(sys.executable, "-m", "venv", "--without-pip", ".venv")
    (site,) = local.folder.glob(".venv/lib/*/site-packages")
    write(local.folder, {f"lib/{name}/__init__.py": "AGE = 'old'" for name in ("linked", "moved")})
    (site / "linked").symlink_to(local.folder / "lib" / "linked")
    finder = _finder_template("project", {"moved": str(local.folder / "lib" / "moved")}, {})
    name = "__editable___project_finder"
    write(site, {f"{name}.py": finder, "a.pth": f"import {name}; {name}.install()"})
    train = "import linked, moved; print(linked.AGE, moved.AGE)"
    write(local.folder, {"train.py": train, ".gitignore": "tmp"})
    edit = f"--setup=(cd {local.folder}/lib; sed -i s/old/edited/ linked/*.py; mv moved away)"

    assert output(local, edit, "--", ".venv/bin/python", "train.py").endswith("old old\n")


@pytest.mark.parametrize(
    ("venv", "env", "value"),
    [("sub/.venv", {}, "1"), ("", {"UV_PROJECT_ENVIRONMENT": "/env"}, "1"), ("", {}, "unset")],
)
def test_uv_is_kept_from_changing_any_virtualenv_of_the_user(local, venv, env, value):
    write(local.folder, {".gitignore": "tmp", "sub/pyproject.toml": ""})
    (local.folder / venv).mkdir(exist_ok=True)
    shown = output(local, "--", "sh", "-c", "echo ${UV_NO_SYNC:-unset}", **env)
    assert shown.split()[-1] == value


def test_words_stay_as_typed_and_paths_name_the_same_files(local):
    files = ("wandb/w", "data/a", "data/b", "outside", "project/data/c", "project/conf/tracked")
    write(local.folder, {name: name for name in files})
    project = local.folder / "project"
    script = 'echo "$1 $2"; shift 2; for word; do cat "${word##*=}"; echo; done'
    write(project, {".gitignore": "wandb\ndata", "wandb/w": "", "train.sh": script})
    words = ("--report_to", "wandb", "dir=data/c", "../outside", f"+a={project}/conf/tracked")
    edit = f"--setup=echo edited > {project}/conf/tracked"
    flags = ("--backend=local", "--run_name=x", "--base_folder=../runs", "--snapshot", edit)
    launch = ("psboot", *flags, "--sweep=in=data/c,../data/a", "--", "sh", "train.sh", *words)
    result = local.run("env", "-C", project, *launch)

    assert result.code == 0, result.text
    common = ["--report_to wandb", "project/data/c", "outside", "project/conf/tracked"]
    for trial, last in enumerate(("project/data/c", "data/a")):
        assert local.path("logs", f"trial-{trial}.log").read_text().splitlines() == [*common, last]
    assert local.status()["trials"][1]["parameters"] == {"in": "../data/a"}


@pytest.mark.parametrize(
    ("script", "said"),
    [
        (".venv/bin/python -I train.py", "`python -I`"),
        (".venv/bin/python -u -sE train.py", "`python -u -sE`"),
        ("export PYTHONPATH=.", "End its value with :$PYTHONPATH"),
        ("unset PYTHONPATH", "Keep PYTHONPATH"),
        ("PSBOOT_NO_HOOK=1 python train.py", "Unset that variable"),
        ("python {tree}/models/net.py", "net.py, which is the working tree"),
        ("cd $PROJECT/models", "models, which is the working tree"),
        ("cd $(git rev-parse --show-toplevel)", "Use a relative path"),
        ("PYTHONPATH={tree}:$PYTHONPATH python train.py -I {tree}/data\n# PYTHONPATH=", None),
    ],
)
def test_a_command_that_would_bypass_the_copy_is_refused(local, script, said):
    site = ".venv/lib/python3/site-packages/mine.pth"
    files = {".gitignore": "tmp\ndata\n.venv", "data/a": "", "models/net.py": ""}
    write(
        local.folder, {**files, site: f"{local.folder}\n", "t.sh": script.format(tree=local.folder)}
    )
    result = local.launch(*FLAGS, "--dry_run", "--", "sh", "t.sh", PROJECT=str(local.folder)).wait()

    assert result.code == (2 if said else 0), result.text
    assert (said or "") in result.text


def test_without_an_editable_install_python_may_be_isolated(local):
    write(local.folder, {".gitignore": "tmp", "models/net.py": ""})
    result = local.launch(*FLAGS, "--", "python", "-Ic", "", f"--out={local.folder}/models").wait()

    assert result.code == 0, result.text
    assert "reads and writes its copy" in result.text


@pytest.mark.parametrize("words", [("--setup=cd {tree}", "--", "pwd"), ("--", "sh", "t.sh")])
def test_a_change_to_the_submitting_folder_leads_to_the_copy(slurm, words):
    write(slurm.folder, {".gitignore": "tmp", "t.sh": "cd $SLURM_SUBMIT_DIR; pwd"})
    shown = output(slurm, *(word.format(tree=slurm.folder) for word in words))
    assert shown.split()[-1] == str(slurm.path("code"))


def test_files_made_after_the_submission_are_found_but_not_new_code(slurm):
    write(slurm.folder, {".gitignore": "tmp", "models/load.py": "", "model.py": "AGE = 'old'"})
    command = "cat models/final new/final runs/first/train/final; python -c 'import model; print(model.AGE)'"
    slurm.launch(*FLAGS, "--detach", "--slurm_arg=--hold", "--", "sh", "-ec", command).wait()
    first = (
        "mkdir -p new; echo 1 > models/final; echo 2 > new/final; echo 3 > $PSBOOT_TRAIN_DIR/final"
    )
    assert slurm.launch("--framework=plain", "--", "sh", "-c", first, name="first").wait().code == 0
    write(slurm.folder, {"model/__init__.py": "AGE = 'new'"})
    slurm.run("scontrol", "release", slurm.status()["job_id"])

    assert slurm.wait_for_end().state == "succeeded"
    assert slurm.path("logs", "worker-0.log").read_text().split() == ["1", "2", "3", "old"]


@pytest.mark.parametrize("kind", ["absent", "ignored", "empty", "placeholder"])
def test_a_run_goes_on_where_it_saved(local, kind):
    write(local.folder, {".gitignore": "tmp\n" + "out" * (kind in ("absent", "ignored"))})
    write(local.folder, {"out/.gitkeep": ""} if kind == "placeholder" else {})
    for _ in range(3):
        if kind != "absent" or local.path().exists():
            (local.folder / "out").mkdir(exist_ok=True)
        output(local, "--", "sh", "-c", "mkdir -p $0; echo step >> $0/model", "out")

    place = local.path("code") if kind == "absent" else local.folder
    assert (place / "out" / "model").read_text() == "step\n" * 3


def test_a_search_of_all_folders_meets_no_loop(local):
    (local.folder / "up").symlink_to(".")
    (local.folder / ".gitignore").write_text("tmp\nup")
    for name in ("y", "x", "y"):
        save = ("sh", "-c", "touch $PSBOOT_TRAIN_DIR/model")
        assert local.launch(*FLAGS, "--", *save, name=name).wait().code == 0
    code = local.path("code", name="y")
    found = [Path(top) for top, _, files in os.walk(code, followlinks=True) if "model" in files]

    assert sorted(str(path.relative_to(code)) for path in found) == ["runs/x/train", "runs/y/train"]


def test_staged_data_is_read_from_the_stage(local):
    write(local.folder, {".gitignore": "tmp\ndata", "data/a": ""})
    check = 'case $0 in "$PSBOOT_STAGE_DIR"/*) echo staged;; esac'
    assert "staged" in output(local, "--stage=data", "--", "sh", "-c", check, "data")


@pytest.mark.parametrize("flags", [("--workers_per_node=1",), ("--sweep=a=1,2",)])
def test_restart_leaves_the_old_code_to_the_old_tasks(local, flags):
    write(local.folder, {".gitignore": "tmp", "version": "old"})
    probe = local.probe("""
        signal.signal(15, lambda *_: (mark("saved", open("version").read()), sys.exit(1)))
        mark(f"began{ATTEMPT}", open("version").read())
        ATTEMPT or forever()
    """)
    run = local.launch(*FLAGS, "--num_nodes=2", *flags, *probe)
    local.wait_for_marks("began0", 2)
    write(local.folder, {"version": "new"})
    assert local.psboot("restart", "x").code == 0

    assert run.wait().code == 0, run.text
    assert list(local.marks("saved").values()) == ["old", "old"]
    assert list(local.marks("began1").values()) == ["new", "new"]


def in_project(host, files, *words, name="x"):
    """Launch from `work/project`, which has real neighbours, with the runs in the usual place."""
    project = host.folder / "work" / "project"
    write(project, files)
    flags = ("--backend=local", f"--run_name={name}", "--base_folder=../../runs", *FLAGS)
    result = host.run("env", "-C", project, "psboot", *flags, *words)
    assert result.code == 0, result.text
    return result.text


@pytest.mark.parametrize(
    ("script", "text", "place"),
    [
        ("t.sh", "cat ../data/in > ../logs/out", "work"),
        ("t.sh", "cd ..; cat data/in > logs/out", "work"),
        ("t.sh", "cat ../../data/in > ../../logs/out", "."),
        ("t.py", "p = Path(__file__).parent.parent; copy(p / 'data/in', p / 'logs/out')", "work"),
        ("t.py", "p = Path.cwd().parents[1]; copy(p / 'data/in', p / 'logs/out')", "."),
        (
            "t.py",
            "p = Path().absolute()\ncopy(p.parent / 'data/in', p.parent / 'logs/out')",
            "work",
        ),
    ],
)
def test_a_script_finds_the_real_neighbours(local, script, text, place):
    write(local.folder / place, {"data/in": "real", "logs/old": ""})
    imports = "from pathlib import Path; from shutil import copy\n" * script.endswith(".py")
    in_project(local, {script: imports + text}, "--", "python" if imports else "sh", script)

    assert (local.folder / place / "logs" / "out").read_text() == "real"
    assert local.path("code", script).is_file()
    assert not [path for path in local.path("neighbours").rglob("*") if path.is_symlink()]
    assert local.psboot("rm", "x", "--yes").code == 0
    assert (local.folder / place / "data" / "in").exists()
    assert not local.path().exists()


def test_a_new_neighbour_reaches_its_real_place_and_the_copy_keeps_its_saves(local):
    in_project(local, {"t.sh": "echo 1 >> saved"}, "--", "sh", "t.sh")
    script = "echo 2 >> saved; mkdir -p ../models; cp saved ../models/final"
    in_project(local, {"t.sh": script}, "--", "sh", "t.sh")

    assert (local.folder / "work/models/final").read_text() == "1\n2\n"


@pytest.mark.parametrize(
    ("meanwhile", "expected"), [("true", "new\n"), ("echo mine >$0", "mine\n")]
)
def test_a_linked_file_that_is_replaced_by_a_rename(local, meanwhile, expected):
    write(local.folder, {".gitignore": "tmp\n*.pt", "model.pt": "old\n"})
    script = f"mv model.pt backup.pt; echo new >partial; mv partial model.pt; {meanwhile}"
    result = local.launch(*FLAGS, "--", "sh", "-c", script, local.folder / "model.pt").wait()

    assert (local.folder / "model.pt").read_text() == expected
    assert local.path("code", "model.pt").read_text() == "new\n"
    assert ("has changed meanwhile" in result.text) == (expected == "mine\n")
    assert local.path("code", "backup.pt").read_text() in ("old\n", "mine\n")


def test_a_file_of_the_run_never_replaces_one_that_it_was_not_linked_to(local):
    write(local.folder, {".gitignore": "tmp\n*.pt"})
    output(local, "--", "sh", "-c", "echo first >model.pt")
    write(local.folder, {"model.pt": "mine"})
    output(local, "--", "sh", "-c", "echo second >model.pt")

    assert (local.folder / "model.pt").read_text() == "mine"


def test_the_summary_and_rm_name_what_is_only_in_the_copy(local):
    write(local.folder, {".gitignore": "tmp", "table.csv": "", "same.py": ""})
    script = "echo 1 >>table.csv; mkdir plots empty; touch plots/a same.py; python -c 'import same'"
    summary = local.launch(*FLAGS, "--", "sh", "-c", script).wait().text

    for text in (summary, local.psboot("rm", "x", "--yes").text):
        assert re.search(r"holds what the run wrote to plots(,| and) table\.csv(;|\n)", text)


@pytest.mark.parametrize("is_detached", ["true", "false"])
def test_pixi_runs_in_the_users_environment_and_leaves_it_alone(local, is_detached):
    require("pixi")
    manifest = '[workspace]\nname = "p"\nchannels = []\nplatforms = ["linux-64", "linux-aarch64"]'
    config = f"detached-environments = {is_detached}"
    write(local.folder, {"pixi.toml": manifest, ".pixi/config.toml": config, ".gitignore": "tmp"})
    env = {name: str(local.folder / "tmp" / name) for name in ("PIXI_HOME", "PIXI_CACHE_DIR")}
    assert local.run("pixi", "install", **env).code == 0
    prefix = (local.folder / ".pixi/envs/default").resolve()
    before = {path: path.stat().st_mtime_ns for path in prefix.rglob("*")}
    shown = output(local, "--", "pixi", "run", "sh", "-c", "realpath $CONDA_PREFIX", **env)

    assert shown.split()[-1] == str(prefix)
    assert {path: path.stat().st_mtime_ns for path in prefix.rglob("*")} == before


@pytest.mark.parametrize("command", [("poetry", "run", "sh", "show.sh"), ("sh", "start.sh")])
def test_poetry_runs_in_the_users_environment(local, command):
    require("poetry")
    project = '[project]\nname = "p"\nversion = "1"\n[tool.poetry]\npackage-mode = false'
    scripts = {"show.sh": "echo $VIRTUAL_ENV", "start.sh": "poetry run sh show.sh"}
    write(local.folder, {"pyproject.toml": project, ".gitignore": "tmp", **scripts})
    env = {"POETRY_CACHE_DIR": str(local.folder / "tmp"), "VIRTUAL_ENV": "", "CONDA_PREFIX": ""}
    own = local.run("poetry", "run", "sh", "show.sh", **env).text.split()[-1]

    assert own.startswith(env["POETRY_CACHE_DIR"])
    assert output(local, "--", *command, **env).split()[-1] == own
