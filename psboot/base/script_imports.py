"""Finds the modules that a script imports, by parsing it and the user's modules that it imports.

The preloading process uses this too, so it may import only the standard library.
"""

import ast
import contextlib
import importlib.machinery
import importlib.util
import os
import re
import sys

# Libraries read these variables only after import, so a script may set them first.
_READ_LATER = re.compile(
    r"MASTER_(ADDR|PORT)|(LOCAL_)?(RANK|WORLD_SIZE)|WANDB_\w+|NCCL_\w+|TOKENIZERS_PARALLELISM"
    r"|CUBLAS_WORKSPACE_CONFIG|PYTHONHASHSEED"
)
_CHANGES_ENVIRON = re.compile(
    r"environ\.(update|setdefault|pop|clear)$|(putenv|unsetenv|load_dotenv|addsitedir)$"
    r"|(^|sys\.)path\.(insert|append|extend|remove|pop)$|patch_all$|monkey_patch$"
)
# These calls change the process in a way that an import may read, or undo.
_CHANGES_PROCESS = re.compile(
    r"(^|\.)(\w*(?i:seed)\w*|\w*(?i:warnings)|simplefilter|(basic|dict|file)Config|addHandler"
    r"|set(?!default$)\w+|(en|dis)able\w*|signal|register(_at_fork)?|chdir|umask|dup2|fork"
    r"|sched_setaffinity|CDLL|LoadLibrary|redirect_std\w+|exec\w*|import_module|__import__|reload"
    r"|run_path|run_module|patch\w*|install\w*|use|config\.update)$|^sys\.\w+\.(insert|append|pop)$"
)
_EXITS = re.compile(r"(^|\.)(_?exit|quit)$")
_BRANCHES = (ast.If, ast.For, ast.While, ast.ExceptHandler, ast.Match, ast.Lambda, ast.IfExp)
_Function = ast.FunctionDef | ast.AsyncFunctionDef
_MAX_BYTES = 1024 * 1024
# The scan's syntax warnings come from this module. Hide them, since the trainer prints them too.
SCAN_MODULE = "psboot-scan"


class ScriptImports:
    """Scans `python TARGET`, `-m TARGET` or `-c TARGET` in the order in which its code runs."""

    def __init__(self, kind: str, target: str, most_files: int = 200) -> None:
        # Each library module, and whether the script is sure to import it before it has changed
        # anything that an import may depend on.
        self.modules: dict[str, bool] = {}
        # The names and attributes in the sources, and those that are called.
        self.words: set[str] = set()
        self.calls: set[str] = set()
        # The libraries that functions mention, and the variables that the script sets harmlessly.
        self.used_in_functions: set[str] = set()
        self.variables: set[str] = set()
        # The script changes neither its environment nor its import path, anywhere.
        self.is_untouched = True
        self.files: set[str] = set()
        self._folder = (
            os.path.dirname(os.path.realpath(target)) if kind == "script" else os.getcwd()
        )
        self._files_left = most_files
        self._is_as_started = self._is_sure = True
        self._functions: dict[str, list[tuple[_Function, str]]] = {}
        self._libraries_by_name: dict[str, str] = {}
        self._depth = 0
        if kind == "-m":
            self._import(f"{target}.__main__")
        elif kind == "-c":
            self._read(target.encode(errors="replace"), "")
        else:
            self._read_file(target, "")
        # The remaining functions may be called at any time, or never.
        self._is_sure = False
        while self._functions:
            with contextlib.suppress(RecursionError):
                self._call(next(iter(self._functions)))

    def _read_file(self, path: str, package: str) -> None:
        if path not in self.files and self._files_left and os.path.isfile(path):
            self.files.add(path)
            self._files_left -= 1
            with contextlib.suppress(OSError), open(path, "rb") as file:
                self._read(file.read(_MAX_BYTES), package)

    def _read(self, source: bytes, package: str) -> None:
        with contextlib.suppress(SyntaxError, ValueError, RecursionError):
            self._visit(ast.parse(source, SCAN_MODULE), package)

    def _visit(self, node: ast.AST, package: str) -> None:
        if isinstance(node, _Function):
            self._functions.setdefault(node.name, []).append((node, package))
            return
        if isinstance(node, ast.Import | ast.ImportFrom):
            self._visit_import(node, package)
        elif isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING"):
            return
        word = getattr(node, "attr", getattr(node, "id", ""))
        self.words.add(word)
        if self._depth and isinstance(node, ast.Name) and word in self._libraries_by_name:
            self.used_in_functions.add(self._libraries_by_name[word])
        if self._changes_environment(node):
            self.is_untouched = self._is_as_started = False
        self._is_as_started &= not self._changes_process(node)
        was_sure = self._is_sure
        self._is_sure &= not isinstance(node, _BRANCHES) or _is_main_check(node)
        for child in ast.iter_child_nodes(node):
            self._visit(child, package)
        self._is_sure = was_sure
        if isinstance(node, ast.ClassDef) and (
            constructors := self._functions.pop("__init__", None)
        ):
            self._functions.setdefault(node.name, []).extend(constructors)
        elif isinstance(node, ast.Call):
            self._visit_call(_name_of(node))

    def _visit_import(self, node: ast.Import | ast.ImportFrom, package: str) -> None:
        parents: list[str | None] = []
        if isinstance(node, ast.ImportFrom):
            parents = [package.rsplit(".", node.level - 1)[0] if node.level else "", node.module]
        for alias in node.names:
            name = ".".join(filter(None, (*parents, alias.name)))
            self.words.add(alias.name)
            top = name.partition(".")[0]
            self._libraries_by_name[alias.asname or alias.name.partition(".")[0]] = top
            self._import(name)

    def _visit_call(self, name: str) -> None:
        self.calls.add(name)
        was_sure = self._is_sure
        self._is_sure &= "." not in name  # It may be another object's method of that name.
        self._call(name.rpartition(".")[2])
        self._is_sure = was_sure

    def _call(self, name: str) -> None:
        """Scan the functions of this name, once."""
        for function, package in self._functions.pop(name, ()):
            self._is_as_started &= not function.decorator_list  # Hydra's sets up logging, for one.
            self._depth += 1
            for child in function.body if name != "__hash__" else ():
                self._visit(child, package)
            self._depth -= 1

    def _changes_environment(self, node: ast.AST) -> bool:
        """Tell whether a piece of code changes the variables or the import path."""
        if isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load):
            is_target = ast.unparse(node.value).endswith(("environ", "sys.path"))
            return is_target and not self._is_read_later(node.slice)
        if isinstance(node, ast.Assign) and getattr(node.value, "attr", "") == "environ":
            return True  # The script could change os.environ through this alias.
        if isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load):
            return ast.unparse(node).endswith(("environ", "sys.path"))
        if isinstance(node, ast.Call) and _CHANGES_ENVIRON.search(_name_of(node)):
            return not (node.args and self._is_read_later(node.args[0]))
        return False

    def _changes_process(self, node: ast.AST) -> bool:
        """Tell whether a piece of code may change what a later import does, or come in its way."""
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            name = ast.unparse(node.value)
            return name.partition(".")[0] in self._libraries_by_name and "environ" not in name
        if isinstance(node, ast.Call):
            return bool(_CHANGES_PROCESS.search(_name_of(node)) or _EXITS.search(_name_of(node)))
        return isinstance(node, ast.Raise) or (isinstance(node, ast.Return) and not self._is_sure)

    def _is_read_later(self, key: ast.AST) -> bool:
        name = str(key.value) if isinstance(key, ast.Constant) else ""
        self.variables.add(name)
        return bool(_READ_LATER.fullmatch(name))

    def _import(self, name: str) -> None:
        top, *rest = name.split(".")
        path = self._user_module_folder(top)
        if path is None:
            is_early = self._is_as_started and self._is_sure
            self.modules[name] = self.modules.get(name) or is_early
            return
        package = ""
        for part in (top, *rest):
            path = os.path.join(path, part)
            self._read_file(f"{path}.py", package)
            package = f"{package}.{part}".lstrip(".")
            self._read_file(os.path.join(path, "__init__.py"), package)

    def _user_module_folder(self, top: str) -> "str | None":
        """Return the folder that holds a module of the user's, or None for an installed one."""
        if top in getattr(sys, "stdlib_module_names", ()):
            return None
        try:
            local = importlib.machinery.PathFinder.find_spec(top, [self._folder])
            # A folder without __init__.py loses to an installed package of the same name.
            spec = local if local and local.origin else importlib.util.find_spec(top) or local
        except (ImportError, ValueError):
            return None
        location = spec and next(iter(spec.submodule_search_locations or ()), spec.origin)
        if not location or re.search(r"/(site|dist)-packages/", location):
            return None
        return os.path.dirname(location)


def _name_of(call: ast.Call) -> str:
    return ast.unparse(call.func) if isinstance(call.func, ast.Name | ast.Attribute) else ""


def _is_main_check(node: ast.AST) -> bool:
    return isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'"
