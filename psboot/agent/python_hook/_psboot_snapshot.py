"""Under `--snapshot`, makes Python import the copy of any module in the working tree.

An editable install names the tree in a .pth file or in a finder of its own, so both `sys.path` and
the finders' answers are redirected. This must work in any Python 3, with the standard library alone.
"""

import os
import sys

_ROOT, _COPY = os.environ["PSBOOT_SNAPSHOT_ROOT"], os.environ["PSBOOT_SNAPSHOT_COPY"]
_ROOTS = (os.path.join(_ROOT, ""), os.path.join(os.path.realpath(_ROOT), ""))
_REAL_COPY = os.path.join(os.path.realpath(_COPY), "")


def redirected(path: str) -> str:
    """Return the copy of a file or folder, or the path itself if it was not copied."""
    for root in _ROOTS:
        if (path + "/").startswith(root):
            copy = os.path.normpath(os.path.join(_COPY, path[len(root) :]))
            if os.path.exists(copy) and (os.path.realpath(copy) + "/").startswith(_REAL_COPY):
                return copy
    return path


class _CopyFinder:
    """Asks the finders that come after it, and redirects what they find."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        finders = list(sys.meta_path)
        for finder in finders[finders.index(self) + 1 :]:  # type: ignore[arg-type]
            find = getattr(finder, "find_spec", None)
            spec = find(name, path, target) if find else None
            if spec is None:
                continue
            # Some installs consist of links. The submodules then follow their package.
            origin = spec.origin if spec.has_location else ""
            for file in (origin, os.path.realpath(origin) if origin and path is None else ""):
                if redirected(file) != file:
                    from importlib.util import spec_from_file_location

                    return spec_from_file_location(name, redirected(file)) or spec
            return spec
        return None


def import_from_copy() -> None:
    sys.path[:] = map(redirected, sys.path)
    # setuptools' finder looks in the tree, where a package may have been renamed since.
    for module in [module for name, module in sys.modules.items() if "__editable___" in name]:
        for name, folder in getattr(module, "MAPPING", {}).items():
            module.MAPPING[name] = redirected(folder)
        for folders in getattr(module, "NAMESPACES", {}).values():
            folders[:] = map(redirected, folders)
    sys.meta_path.insert(0, _CopyFinder())  # type: ignore[arg-type]
