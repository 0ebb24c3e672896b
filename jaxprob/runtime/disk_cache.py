"""A private folder of files that may be lost at any time. Whatever goes wrong is a miss."""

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
# The folder may hold other things, and only files that end so are ever removed.
_SUFFIX = ".jaxprob-program"
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def cache_folder() -> Path | None:
    """As `JAXPROB_CACHE` says now."""
    if (name := os.environ.get("JAXPROB_CACHE")) is not None:
        return Path(os.path.expanduser(name)) if name else None
    try:
        return platformdirs.user_cache_path("jaxprob", appauthor=False)
    except RuntimeError:  # a user with no home, as in some containers
        return None


def read(folder: Path, key: str) -> bytes | None:
    """What was written under `key`, if it is whole and nobody else could have changed it."""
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
    """In one move, so that a reader sees all of it or none."""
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
    """The file system's own clock ticks too seldom to order a write and the next read."""
    with contextlib.suppress(OSError):
        os.utime(path, ns=(time.time_ns(),) * 2)


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def _is_private(status: os.stat_result) -> bool:
    """Return whether a file or folder belongs to this user, and nobody else may write to it.

    Windows reports neither an owner nor such modes, so there `_is_private_folder` alone decides.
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


_say_once = functools.cache(logging.getLogger("jaxprob").warning)


def _make_room(folder: Path, size: int) -> None:
    """Remove the files that were used longest ago, until `size` more bytes fit."""
    files = []
    for path in folder.glob("*" + _SUFFIX):
        with contextlib.suppress(FileNotFoundError):
            status = path.stat()
            files.append((status.st_mtime_ns, status.st_size, path))
    for _, length, path in sorted(files, reverse=True):
        size += length
        if size > MOST_BYTES:
            path.unlink(missing_ok=True)
