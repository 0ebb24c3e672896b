"""A private folder of files that may be lost at any time. Whatever goes wrong is a miss.

`executables.py` keeps compiled programs here, a file for each key. A file holds a checksum and then
its content. That content is unpickled and run, so the folder and the file must be *private*: owned
by this user, and writable by nobody else.
"""

import contextlib
import functools
import hashlib
import logging
import os
import stat
import tempfile
import time
from pathlib import Path

import platformdirs

MOST_BYTES = 2**30
"""The total size of the files, past which those used longest ago are removed."""

# The folder may hold other things, and only files with this ending are ever removed.
_SUFFIX = ".jaxprob-program"
# The length of the checksum at the start of each file.
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def cache_folder() -> Path | None:
    """Return the folder that `JAXPROB_CACHE` names at this moment, or else the user's default one.

    Return `None`, for no cache, if that variable is empty or there is no default.
    """
    if (name := os.environ.get("JAXPROB_CACHE")) is not None:
        return Path(os.path.expanduser(name)) if name else None
    try:
        return platformdirs.user_cache_path("jaxprob", appauthor=False)
    except RuntimeError:  # a user with no home, as in some containers
        return None


def read(folder: Path, key: str) -> bytes | None:
    """Return what was written under `key`, or `None` unless the file is whole and private."""
    path = folder / (key + _SUFFIX)
    try:
        if not _is_private_folder(folder):
            return None
        with path.open("rb") as file:
            if not _is_private(os.fstat(file.fileno())):
                return None
            checksum, content = file.read(_CHECKSUM_BYTES), file.read()
    except OSError:
        return None
    _mark_used(path)
    return content if checksum == _checksum(key, content) else None


def write(folder: Path, key: str, content: bytes) -> None:
    """Store `content` under `key`, or silently do nothing if that cannot be done.

    A draft is written and then renamed, so a reader sees all of the file or none of it.
    """
    with contextlib.suppress(OSError):
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if not _is_private_folder(folder):
            return
        _make_room(folder, _CHECKSUM_BYTES + len(content))
        # A draft that a killed process leaves is counted and removed as any other file is.
        descriptor, draft = tempfile.mkstemp(_SUFFIX, "draft-", folder)
        try:
            with open(descriptor, "wb") as file:
                file.writelines([_checksum(key, content), content])
            _mark_used(draft)
            os.replace(draft, folder / (key + _SUFFIX))
        finally:
            Path(draft).unlink(missing_ok=True)


def _mark_used(path: Path | str) -> None:
    """Set the file's time to now, by which `_make_room` tells which files were used last.

    The time is given outright, since the file system's own clock ticks too seldom to order a write
    and the next read.
    """
    with contextlib.suppress(OSError):
        os.utime(path, ns=(time.time_ns(),) * 2)


def _checksum(key: str, content: bytes) -> bytes:
    """Return the hash by which `read` tells that a file is whole.

    The `key` is hashed with the `content`, so that a file under the wrong name fails too.
    """
    return hashlib.sha256(key.encode() + content).digest()


def _is_private(status: os.stat_result) -> bool:
    """Return whether a file or folder belongs to this user, and nobody else may write to it.

    `status` is its `os.stat`. Windows reports neither an owner nor such modes, so there
    `_is_private_folder` alone decides.
    """
    is_shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return os.name == "nt" or (status.st_uid == os.geteuid() and not is_shared)


def _is_private_folder(folder: Path) -> bool:
    """Return whether only this user can put programs in `folder`, and log it once if not.

    On Windows that is known only inside the user's local application data, which it keeps private.
    """
    if os.name == "nt":
        own = os.path.realpath(platformdirs.user_cache_dir())
        is_private = folder.resolve().is_relative_to(own)
        reason = f"others may be able to write to a folder outside {own}"
    else:
        is_private, reason = _is_private(folder.stat()), "others can write to it"
    if not is_private:
        _say_once(f"jaxprob keeps no compiled programs in {folder}, since {reason}")
    return is_private


# Logs each distinct warning once in a process.
_say_once = functools.cache(logging.getLogger("jaxprob").warning)


def _make_room(folder: Path, size: int) -> None:
    """Remove the files that were used longest ago, until `size` more bytes fit.

    All the files together, with the new one, may take at most `MOST_BYTES`.
    """
    files = []
    for path in folder.glob("*" + _SUFFIX):
        with contextlib.suppress(FileNotFoundError):
            status = path.stat()
            files.append((status.st_mtime_ns, status.st_size, path))
    for _, length, path in sorted(files, reverse=True):
        size += length
        if size > MOST_BYTES:
            path.unlink(missing_ok=True)
