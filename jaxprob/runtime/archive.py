"""Arrays and a JSON header in one `.npz` file, with nothing pickled.

Saved models (`storage.py`) and checkpoints (`fitting/loop/checkpoint.py`) take this form.
"""

import contextlib
import json
import os
import shutil
import uuid
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

FilePath = str | os.PathLike[str]


def write_archive(path: FilePath, header: dict[str, Any], arrays: Mapping[str, Any]) -> None:
    """Write the `header` and the named `arrays` to `path`, replacing any file there in one move.

    They go to a *draft* in the same folder, which is then renamed. So `path` always holds a whole
    file, the old or the new. Drafts that killed writes to the same path left behind are then
    removed.
    """
    path = Path(path).resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: its folder does not exist")
    # `item` turns NumPy's scalars, which JSON cannot write, into Python's.
    text = json.dumps(header, default=lambda value: value.item())
    prefix = f".jaxprob-{zlib.crc32(os.fsencode(path.name)):08x}-"
    draft = path.with_name(prefix + uuid.uuid4().hex)
    try:
        with draft.open("xb") as file:
            if path.exists():
                shutil.copymode(path, draft)
            np.savez(file, header=text, **arrays)
            file.flush()
            os.fsync(file.fileno())
        # The draft is gone only if another writer has finished meanwhile, and its file then stands.
        with contextlib.suppress(FileNotFoundError):
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    for stray in path.parent.glob(f"{prefix}*"):
        stray.unlink(missing_ok=True)


def read_archive(path: FilePath, kind: str) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Return the header and the arrays of the file at `path`.

    Raise `ValueError` if the file is damaged, or if the `format` in its header is not `kind`.
    `kind` names what the caller expects, such as a saved model or a checkpoint.
    """
    with open(path, "rb") as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                # NumPy parses an array's header before the checksum at its end is reached.
                if damaged := zipfile.ZipFile(file).testzip():
                    raise ValueError(f"{damaged} fails its checksum")
                header = json.loads(str(archive["header"])) if "header" in archive else None
                if isinstance(header, dict) and header.get("format") == kind:
                    return header, {name: archive[name] for name in archive if name != "header"}
        except (
            zipfile.BadZipFile,
            zlib.error,
            ValueError,
            EOFError,
            OSError,
            RuntimeError,
        ) as error:
            message = f"{path} is cut off, damaged or not a {kind} file ({error})"
            raise ValueError(message) from error
    raise ValueError(f"{path} is an archive of something else, not a {kind} file")
