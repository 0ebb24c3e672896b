"""Arrays and a JSON header in one `.npz` file."""

import json
import os
import tempfile
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

FilePath = str | os.PathLike[str]


def write_archive(path: FilePath, header: dict[str, Any], arrays: Mapping[str, Any]) -> None:
    """Replace `path` in one move, so that it always holds a whole file: the old or the new."""
    path = Path(path).resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: its folder does not exist")
    text = json.dumps(header, default=lambda value: value.item())
    with tempfile.TemporaryDirectory(prefix=".jaxprob-", dir=path.parent) as folder:
        draft = Path(folder) / "draft"
        with draft.open("wb") as file:
            np.savez(file, header=text, **arrays)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)


def read_archive(path: FilePath, kind: str) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The header and the arrays of a file whose header has the `format` `kind`."""
    with open(path, "rb") as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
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
