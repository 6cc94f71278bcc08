"""Refuses a command that would bypass its `--snapshot` copy."""

import os
import re
import string
from collections.abc import Iterator, Mapping

from psboot.base.errors import Refused
from psboot.runs.snapshots.environments import may_import_tree
from psboot.runs.snapshots.paths import all_words
from psboot.runs.snapshots.snapshot import Snapshot
from psboot.spec.settings import Settings

# Each of these turns off the hook that redirects imports to the copy. Its fix is beside it.
_WITHOUT_HOOK = {
    r"\bpython[0-9.]*\s+(?:-[WX]\s*\S+\s+|-[a-zA-Z]+\s+)*?-[bBdiOPqsSuvx]*[IE][a-zA-Z]*\b": (
        "Leave -I and -E out"
    ),
    r"(?<![\w=-])PYTHONPATH=(?!\S*PYTHONPATH)\S*": "End its value with :$PYTHONPATH",
    r"\b(?:unset|-u)\s+PYTHONPATH\b|\benv\s+-i\b": "Keep PYTHONPATH",
    r"\bPSBOOT_NO_HOOK=\S+": "Unset that variable",
}
# On the nodes, these variables lead to the copy.
_ADJUSTED_VARIABLES = ("PWD", "OLDPWD", "PATH", "PYTHONPATH", "SLURM_SUBMIT_DIR")


def check_copy(
    snapshot: Snapshot, typed: Settings, adjusted: Settings, environ: Mapping[str, str]
) -> list[str]:
    """Return notes, given the settings before and after their adjustment. Raises Refused."""
    _check_scripts_are_copied(snapshot, typed)
    # A word that psboot has adjusted leads where psboot means it to.
    pairs = zip(typed.command, adjusted.command, strict=True)
    line = " ".join(
        word for word, used in pairs if word == used or not os.path.isabs(used.rpartition("=")[2])
    )
    texts = {"the command": line, **snapshot.shell_scripts(typed.command)}
    variables = {**environ, **dict(typed.env)}
    for where, text in texts.items():
        _check_names_no_original(snapshot, where, text, variables)
    if value := variables.get("PSBOOT_NO_HOOK"):
        texts["the environment"] = f"PSBOOT_NO_HOOK={value}"
    words = [word for text in (*all_words(typed), *texts.values()) for word in text.split()]
    for where, text in texts.items():
        for pattern, fix in _WITHOUT_HOOK.items():
            if (found := re.search(pattern, text)) and may_import_tree(
                snapshot.root, words, environ
            ):
                raise Refused(
                    f"{where} has `{found[0]}`, so an editable install would import the working "
                    f"tree and not the --snapshot copy. {fix}."
                )
    return list(dict.fromkeys(_moved_folders(snapshot, typed)))


def _check_scripts_are_copied(snapshot: Snapshot, typed: Settings) -> None:
    for word in typed.command if snapshot.source else ():
        name = snapshot.name_of(os.path.abspath(word))
        if name and word.endswith((".py", ".sh")) and snapshot.is_newer_than_source(name):
            raise Refused(
                f"{word} is not in the old run's code, which the new run would get. "
                "Add --nosnapshot to run the working tree, or submit a new run with --snapshot."
            )


def _check_names_no_original(
    snapshot: Snapshot, where: str, text: str, variables: Mapping[str, str]
) -> None:
    """Refuse a line of shell with an absolute path to copied code, since psboot rewrites none."""
    values = {name: value for name, value in variables.items() if name not in _ADJUSTED_VARIABLES}
    text = re.sub(r"\bPYTHONPATH=\S*", "", text)  # The hook redirects its entries.
    text = string.Template(re.sub(r"(?<![\w/])~(?=/)", "$HOME", text)).safe_substitute(values)
    paths = re.findall(rf"(?<![\w./-]){re.escape(snapshot.root)}(?![\w.-])[\w./-]*", text)
    originals = [path for path in paths if snapshot.is_copied(snapshot.name_of(path) or "")]
    if originals := originals or re.findall(r"git rev-parse --show-toplevel", text):
        raise Refused(
            f"{where} names {originals[0]}, which is the working tree and not the --snapshot "
            "copy. Use a relative path: the run starts in the copy of this folder."
        )


def _moved_folders(snapshot: Snapshot, typed: Settings) -> Iterator[str]:
    for word in (*typed.command, *typed.trainer_flags):
        path = word.rpartition("=")[2]
        name = snapshot.name_of(path) if os.path.isabs(path) and os.path.isdir(path) else None
        if name and snapshot.is_copied(name):
            yield f"{path} holds code, so the run reads and writes its copy, {snapshot.in_copy(name)}"
