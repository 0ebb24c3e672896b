"""Keeping the state of a long fit on disk, for the option `checkpoint=`.

`fitting/pipeline.py` or `driver.py` makes one `Checkpoint` for a fit. The loops of the driver and
of the search then go through its `repeat`. A fit resumes by running again from the top, with each
of those loops taking up the state that it had last saved.

Each outermost loop is a *stage*, and may have one inner loop inside its turns. A loop replaces its
`state` by `turn(state)` for as long as `goes_on(state)`. A `Checkpoint` holds the `path` of the
file, or `None` to save nothing, and the `identity` of the fit, which is a digest of its arguments
and data. Its `arrays` are the leaves of the states that have been recorded, and `due` is the time
from which the next write may be made.
"""

import dataclasses
import hashlib
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxprob.data.containers.row_programs import reduces_rows
from jaxprob.data.containers.rows import Rows
from jaxprob.data.containers.stream import Data
from jaxprob.fitting.options import Settings
from jaxprob.numerics.random.draws import scramble
from jaxprob.runtime.archive import read_archive, write_archive
from jaxprob.runtime.tracing import repeat
from jaxprob.runtime.types import Flag

# The name in the file's header, which tells a checkpoint from any other archive.
_FORMAT = "jaxprob checkpoint"
# A checkpoint holds the solver's private state. Raise the version whenever that changes.
_VERSION = 8
# After a write, work goes on for this many times as long as the write took, which bounds its cost.
_WORK_TO_A_WRITE = 20

_State = TypeVar("_State")


class Checkpoint:
    """The file of one fit, if it has one. All processes read it, and the first writes it.

    A fit is a series of *stages*, such as its search and its release. Each stage is a loop, and may
    have one more loop inside each of its turns. The file keeps the last state of every stage, and
    that of the inner loop that is under way. So a fit that is resumed passes at once through all
    that it had finished.
    """

    def __init__(self, path: Path | None = None, identity: str = "") -> None:
        """Begin with no stage and no states. The file is read only when the first stage begins."""
        self.path = path  # with `None`, nothing is read or saved
        self.identity = identity  # a digest of the fit's arguments and data
        self.due = 0.0  # the `time.monotonic()` from which the next write may be made
        self.stage = 0  # how many stages have begun
        self.is_inside_stage = False
        self.arrays: dict[str, Any] = {}  # the leaves of the saved states, as the file names them

    @classmethod
    def of(cls, settings: Settings, problem: Any, data: Data) -> "Checkpoint":
        """Return the checkpoint that `settings` ask for, or one that saves nothing.

        `problem` is a pytree of whatever else defines the fit, such as its key and its family.
        That, the settings and a checksum of `data` make up the identity, by which the file of
        another fit is refused. The checksum takes one pass over the data.
        """
        if settings.checkpoint is None:
            return cls()
        options = dataclasses.replace(settings, progress=False, checkpoint=None)
        checksums = [np.asarray(_checksum(rows)) for rows in data.chunks()]
        return cls(Path(settings.checkpoint), _fingerprint(problem, options, len(data), checksums))

    def repeat(
        self, turn: Callable[[_State], _State], state: _State, goes_on: Callable[[_State], Flag]
    ) -> _State:
        """Run `tracing.repeat` from any state that the file holds, and save the later states.

        An outermost call is a new stage. It writes the file as it begins, and again as it ends or
        is interrupted. A call from inside one of its turns is that stage's inner loop.
        """
        if self.path is None:
            return repeat(turn, state, goes_on)
        if self.is_inside_stage:
            return self._saved_loop(f"{self.stage}.inner.", turn, state, goes_on)
        if self.stage == 0 and self.path.exists():
            self.arrays = self._read(self.path)
        self.stage += 1
        self.is_inside_stage = True
        try:
            # A path that cannot be written should fail now, and not after hours of work.
            self._write(self.path)
            return self._saved_loop(f"{self.stage}.", turn, state, goes_on)
        finally:
            self.is_inside_stage = False
            self._write(self.path)

    def _saved_loop(
        self,
        prefix: str,
        turn: Callable[[_State], _State],
        state: _State,
        goes_on: Callable[[_State], Flag],
    ) -> _State:
        """Run one loop from its saved state, if it has one, and record the state after each turn.

        The file names each leaf of the state by `prefix` and the leaf's index. The prefix is the
        number of the stage, followed by `inner` for an inner loop.
        """
        leaves, structure = jax.tree.flatten(state)
        names = [f"{prefix}{place}" for place in range(len(leaves))]
        if saved := [self.arrays[name] for name in names if name in self.arrays]:
            if list(map(np.shape, saved)) != list(map(np.shape, leaves)):
                raise self._another_fit_error()
            state = jax.tree.unflatten(structure, saved)

        def saving(old: _State) -> _State:
            """Take one turn and record its state. Write the file if a write is due."""
            new = turn(old)
            # The arrays of an inner loop share this prefix, and that loop is now over.
            others = {
                name: kept for name, kept in self.arrays.items() if not name.startswith(prefix)
            }
            self.arrays = others | dict(zip(names, jax.tree.leaves(new), strict=True))
            if self.path is not None and time.monotonic() >= self.due:
                self._write(self.path)
            return new

        return repeat(saving, state, goes_on)

    def _read(self, path: Path) -> dict[str, Any]:
        """Return the arrays of the saved states, by name, for a fit that resumes from `path`.

        The first stage calls this. A file that another version or another fit wrote is refused.
        """
        header, arrays = read_archive(path, _FORMAT)
        if header.get("version") != _VERSION:
            raise ValueError(
                f"{path} is a checkpoint from another release of jaxprob, and checkpoints do "
                "not last between releases: finish the fit with that one, or choose another path"
            )
        if header.get("identity") != self.identity:
            raise self._another_fit_error()
        return arrays

    def _another_fit_error(self) -> ValueError:
        """Return the error for a file whose identity or shapes are not those of this fit.

        Resuming from such a file would give a wrong answer, so `_read` and `_saved_loop` raise
        this.
        """
        return ValueError(
            f"{self.path} is the checkpoint of another fit: its key, family, data or options "
            "differ; delete it, or choose another path"
        )

    def _write(self, path: Path) -> None:
        """Write all the recorded states, from the first process only.

        The next write is put off by `_WORK_TO_A_WRITE` times as long as this one took, so that
        saving takes a small share of the fit's time.
        """
        began = time.monotonic()
        if jax.process_index() == 0:
            header = {"format": _FORMAT, "version": _VERSION, "identity": self.identity}
            write_archive(path, header, self.arrays)
        ended = time.monotonic()
        self.due = ended + _WORK_TO_A_WRITE * (ended - began)


@reduces_rows
def _checksum(rows: Rows) -> Array:
    """Return `(arrays, 2)`: 64 bits for each array of `rows`, from every entry and its place.

    Each 32-bit word of an array is hashed with its row and column, and the hashes are added. Two
    salts give the two halves. Being a sum, the result adds over the devices. The checksum goes into
    the fit's identity, so that a file is not resumed on other data.
    """

    def of_array(array: Array) -> Array:
        """Return the two 32-bit sums `(2,)` of one array. Narrow entries are widened first."""
        array = array if array.dtype.itemsize >= 4 else array.astype(jnp.int32)
        words = lax.bitcast_convert_type(array, jnp.uint32).reshape(len(array), -1)
        row, column = (lax.broadcasted_iota(jnp.uint32, words.shape, axis) for axis in (0, 1))
        row += jnp.asarray(rows.first_row).astype(jnp.uint32)
        places = [scramble(scramble(row + np.uint32(salt)) + column) for salt in (1, 0x9E3779B9)]
        return jnp.stack([scramble(words ^ place).sum(dtype=jnp.uint32) for place in places])

    return rows.add_up(jnp.stack(list(map(of_array, jax.tree.leaves(rows.contents)))))


def _fingerprint(*arguments: Any) -> str:
    """Return a digest of pytrees of arrays, keys, families and numbers, the same in any process.

    An array gives its bytes. The structure and any other leaf give their `repr`. This digest is the
    identity of a fit.
    """

    def described(value: object) -> bytes:
        # A function shows its address, which differs between processes.
        return re.sub(r"0x\w+", "", repr(value)).encode()

    leaves, structure = jax.tree.flatten(arguments)
    digest = hashlib.sha256(described(structure))
    for leaf in leaves:
        if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            leaf = jax.random.key_data(leaf)
        is_array = isinstance(leaf, jax.Array | np.ndarray)
        digest.update(np.asarray(leaf).tobytes() if is_array else described(leaf))
    return digest.hexdigest()
