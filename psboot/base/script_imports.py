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
import warnings

# Libraries read these variables only after import, so a script may set them first.
_READ_LATER = re.compile(r"MASTER_(ADDR|PORT)|(LOCAL_)?(RANK|WORLD_SIZE)|WANDB_\w+")
_CHANGES_ENVIRON = re.compile(
    r"environ\.(update|setdefault|pop|clear)$|(putenv|unsetenv|load_dotenv)$"
    r"|^sys\.path\.(insert|append|extend)$|patch_all$"
)
_MAX_BYTES = 1024 * 1024
# Hide syntax warnings from the scan, since the trainer prints them when it runs.
_SOURCE = "psboot-scan"
warnings.filterwarnings("ignore", module=_SOURCE)


class ScriptImports:
    """Scans `python TARGET`, `-m TARGET` or `-c TARGET` in the order in which its code runs."""

    def __init__(self, kind: str, target: str, most_files: int = 200) -> None:
        # Each library module, and whether it is imported before the environment is changed.
        self.modules: dict[str, bool] = {}
        # The names and attributes in the sources.
        self.words: set[str] = set()
        self._folder = (
            os.path.dirname(os.path.realpath(target)) if kind == "script" else os.getcwd()
        )
        self._files_left, self._seen = most_files, set[str]()
        self.is_untouched = True
        self._functions: list[tuple[ast.AST, str]] = []
        self._environment_setters: set[str] = set()
        if kind == "-m":
            self._import(f"{target}.__main__")
        elif kind == "-c":
            self._read(target.encode(errors="replace"), "")
        else:
            self._read_file(target, "")
        # Functions may be called in any order, so assume that those that change the environment
        # have run.
        while self._functions:
            self.is_untouched &= not self._environment_setters
            function, package = self._functions.pop(0)
            with contextlib.suppress(RecursionError):
                for child in ast.iter_child_nodes(function):
                    self._visit(child, package)
        self.is_untouched &= not self._environment_setters

    def _read_file(self, path: str, package: str) -> None:
        if path not in self._seen and self._files_left and os.path.isfile(path):
            self._seen.add(path)
            self._files_left -= 1
            with contextlib.suppress(OSError), open(path, "rb") as file:
                self._read(file.read(_MAX_BYTES), package)

    def _read(self, source: bytes, package: str) -> None:
        with contextlib.suppress(SyntaxError, ValueError, RecursionError):
            self._visit(ast.parse(source, _SOURCE), package)

    def _visit(self, node: ast.AST, package: str) -> None:
        if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
            self._functions.append((node, package))
            if any(map(self._affects_imports, ast.walk(node))):
                self._environment_setters.add(node.name)
            return
        if isinstance(node, ast.Import):
            for alias in node.names:
                self._import(alias.name)
        elif isinstance(node, ast.ImportFrom):
            parent = package.rsplit(".", node.level - 1)[0] if node.level else ""
            for alias in node.names:
                self.words.add(alias.name)
                self._import(".".join(filter(None, (parent, node.module, alias.name))))
        self.words.add(getattr(node, "attr", getattr(node, "id", "")))
        self.is_untouched &= not self._affects_imports(node)
        for child in ast.iter_child_nodes(node):
            self._visit(child, package)

    def _affects_imports(self, node: ast.AST) -> bool:
        """Tell whether a piece of code changes what an import would do."""
        if isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load):
            name, key = ast.unparse(node.value), node.slice
            return name.endswith(("environ", "sys.path")) and not _is_read_later(key)
        if isinstance(node, ast.Assign) and getattr(node.value, "attr", "") == "environ":
            return True  # The script could change os.environ through this alias.
        if isinstance(node, ast.AugAssign):
            return ast.unparse(node.target).endswith(("environ", "sys.path"))
        if isinstance(node, ast.Call) and isinstance(node.func, (ast.Name, ast.Attribute)):
            name = ast.unparse(node.func)
            if _CHANGES_ENVIRON.search(name):
                return not (node.args and _is_read_later(node.args[0]))
            return name.rpartition(".")[2] in self._environment_setters
        return False

    def _import(self, name: str) -> None:
        top, *rest = name.split(".")
        path = self._user_module_folder(top)
        if path is None:
            self.modules.setdefault(name, self.is_untouched)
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


def _is_read_later(key: ast.AST) -> bool:
    return isinstance(key, ast.Constant) and bool(_READ_LATER.fullmatch(str(key.value)))
