"""The package's own files: the public names that they list, and a digest of their code.

`import jaxprob` imports this module before any other, and notes the state of each source file. The
others are imported when first used, perhaps after an upgrade or an edit. So the files describe the
code in memory only for as long as they keep that first state.

Only the standard library may be imported here, which also keeps `import jaxprob` quick.
"""

import ast
import contextlib
import functools
import hashlib
import os
import pkgutil
from pathlib import Path

PACKAGE_FOLDER = Path(__file__).parents[1]


def public_names() -> tuple[list[str], dict[str, list[str]]]:
    """Return the public submodules, and the public names of each other module.

    They are read from `__init__.pyi` through the package's loader, which also serves a zip archive.
    `jaxprob/__init__.py` gives them to the lazy loader, which imports each at its first use.
    """
    submodules: list[str] = []
    names_by_module: dict[str, list[str]] = {}
    for statement in ast.parse(pkgutil.get_data("jaxprob", "__init__.pyi") or b"").body:
        if isinstance(statement, ast.ImportFrom):
            module = statement.module
            names = names_by_module.setdefault(module, []) if module else submodules
            names.extend(alias.name for alias in statement.names)
    return submodules, names_by_module


def source_digest() -> str | None:
    """Return a hash of the source of every module that this process has imported or will import.

    The name of a program on disk includes it, so that edited code never loads an old program. It is
    None if the files cannot vouch for that code: they have changed since `import jaxprob`, or the
    package was installed without them, as in a zip archive.
    """
    try:
        digest = _digest_of_files()
    except OSError:
        return None
    # The states are compared last, so that a change while the files were being read shows too.
    return digest if _STATES_AT_IMPORT and _file_states() == _STATES_AT_IMPORT else None


@functools.cache
def _digest_of_files() -> str:
    """Hash the files that were there at import, with their paths inside the package.

    This is the digest in the name of a program on disk. The hash is worked out once, and
    `source_digest` checks each time that the files have not changed.
    """
    digest = hashlib.sha256()
    for path in sorted(_STATES_AT_IMPORT):
        name = os.fsencode(path.removeprefix(str(PACKAGE_FOLDER)))
        digest.update(name + b"\0" + Path(path).read_bytes() + b"\0")
    return digest.hexdigest()


def _file_states() -> dict[str, tuple[int, int, int]]:
    """Return the size and the times of change of each source file, by its path.

    `source_digest` compares these with the states at import, to notice an edit or an upgrade. An
    installer may set the time of modification back, but cannot set the time of status change.
    """
    states = {}
    for folder, subfolders, names in os.walk(PACKAGE_FOLDER):
        subfolders[:] = [name for name in subfolders if name != "__pycache__"]
        for path in (os.path.join(folder, name) for name in names if name.endswith(".py")):
            # A link to nothing, such as an editor's lock, holds no code.
            with contextlib.suppress(OSError):
                status = os.stat(path)
                states[path] = status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return states


# The state of each source file when `import jaxprob` ran.
_STATES_AT_IMPORT = _file_states()
