"""Digests of files, by which two copies of a project are compared."""

import os

# The start of a link's digest, which goes on with its target.
LINK = "-> "
# The end of an executable file's digest.
EXECUTABLE = "x"


def digest_of(path: str) -> str | None:
    """Return a string that identifies a file's content or a link's target, or None if absent."""
    if os.path.islink(path):
        return LINK + os.readlink(path)
    if not os.path.isfile(path):
        return "other" if os.path.exists(path) else None
    return content_digest(path) + (EXECUTABLE if os.access(path, os.X_OK) else "")


def content_digest(path: str, length: int = 2**63) -> str:
    """Return the SHA-256 of a file's first `length` bytes."""
    import hashlib  # Imported late, because it loads OpenSSL.

    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while chunk := file.read(min(length, 1024 * 1024)):
            digest.update(chunk)
            length -= len(chunk)
    return digest.hexdigest()
