"""Keeping the state of a long fit on disk."""

import hashlib
import re
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxprob.core.archive import FilePath, read_archive, write_archive
from jaxprob.core.rows import Rows, across_shards

_FORMAT = "jaxprob checkpoint"
# Work goes on for this many times as long as the last write took.
_WORK_TO_A_WRITE = 20


@jax.jit
@across_shards()
def checksum(rows: Rows) -> Array:
    """A uint32 that adds over batches, and changes with nearly any change to the rows."""

    def of(array: Array) -> Array:
        bits = lax.bitcast_convert_type(array.astype(jnp.float32), jnp.uint32)
        return (bits ^ (bits >> 15)).sum(dtype=jnp.uint32)

    return rows.add_up(sum(map(of, jax.tree.leaves(rows.arrays)), jnp.uint32(0)))


def fingerprint(*arguments: Any) -> str:
    """A digest of pytrees of arrays, keys, families and numbers."""
    leaves, structure = jax.tree.flatten(arguments)
    digest = hashlib.sha256(str(structure).encode())
    for leaf in leaves:
        if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            leaf = jax.random.key_data(leaf)
        # An optimiser shows the addresses of its functions, which differ between processes.
        is_array = isinstance(leaf, jax.Array | np.ndarray)
        digest.update(
            np.asarray(leaf).tobytes() if is_array else re.sub(r"0x\w+", "", repr(leaf)).encode()
        )
    return digest.hexdigest()


class Checkpoint:
    """The file of one fit. With several processes, all read it and the first writes it."""

    def __init__(self, path: FilePath, identity: str) -> None:
        self.path, self.identity, self.due = Path(path), identity, 0.0

    def restore(self, fresh: Any) -> Any:
        """The saved state, which is shaped as `fresh`; or `fresh`, if there is none yet."""
        if not self.path.exists():
            self.write(fresh)
            return fresh
        header, arrays = read_archive(self.path, _FORMAT)
        leaves, structure = jax.tree.flatten(fresh)
        saved = list(arrays.values())
        is_alike = list(map(np.shape, saved)) == list(map(np.shape, leaves))
        if header.get("identity") != self.identity or not is_alike:
            raise ValueError(
                f"{self.path} is the checkpoint of another fit: its key, family, data or options "
                "differ; delete it, or choose another path"
            )
        return jax.tree.unflatten(structure, saved)

    def write(self, state: Any) -> None:
        began = time.monotonic()
        if jax.process_index() == 0:
            arrays = {str(index): leaf for index, leaf in enumerate(jax.tree.leaves(state))}
            write_archive(self.path, {"format": _FORMAT, "identity": self.identity}, arrays)
        ended = time.monotonic()
        self.due = ended + _WORK_TO_A_WRITE * (ended - began)

    def write_if_due(self, state: Any) -> None:
        if time.monotonic() >= self.due:
            self.write(state)
