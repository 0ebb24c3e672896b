"""The sparse formats of SciPy and JAX, each reduced to one form in which no integer can wrap.

Users choose narrow dtypes to save memory. A row number need not fit the dtype of the stored
indices, nor a sum of repeated entries that of the stored values, so both are widened here, before
any arithmetic. `data/reading/compressed.py` and `sklearn/base.py` call `standard_form`.
"""

import copy
import itertools
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxprob.runtime.tracing import is_traced, namespace
from jaxprob.runtime.types import AnyArray


def standard_form(matrix: Any, name: str) -> Any:
    """Return any sparse matrix as SciPy's CSR, or if it is traced as a plain `BCOO`.

    A plain `BCOO` has no batch or dense axis, and so a row and a column for each stored value.
    Errors call the matrix `name`.
    """
    from scipy import sparse

    # NumPy does not count bfloat16 among the floats, so JAX is asked.
    kinds = jnp.bool_, jnp.integer, jnp.floating
    if len(matrix.shape) != 2 or not any(jnp.issubdtype(matrix.dtype, kind) for kind in kinds):
        raise ValueError(f"a sparse {name} must be (rows, columns) of real numbers, not {matrix!r}")
    return _from_scipy(matrix) if sparse.issparse(matrix) else _from_jax(matrix)


def _from_scipy(matrix: Any) -> Any:
    """Return a SciPy matrix of any format as a CSR array whose repeated entries add up safely.

    The user's matrix is never changed. A CSR matrix with no repeats is not copied either.
    """
    from scipy import sparse

    # SciPy adds up the repeats of a COO matrix as it converts it. Other formats keep theirs.
    matrix = copy.copy(matrix) if matrix.format == "coo" else sparse.csr_array(matrix)
    if not matrix.has_canonical_format:
        # The matrix's own `astype` would add up the repeats first, in the narrow dtype.
        matrix.data = _summable(matrix.data)
    return sparse.csr_array(matrix)


def _from_jax(matrix: Any) -> Any:
    """Return a JAX matrix of any format as SciPy's CSR, or if it is traced as a plain `BCOO`.

    That `BCOO` has no batch or dense axis. Its indices are int32 and not negative, and an entry
    that only pads the storage lies in the row past the last.
    """
    from jax.experimental.sparse import BCOO
    from scipy import sparse

    xp, (n, width) = namespace(matrix), matrix.shape
    values, *indices = (array.ravel() for array in xp.broadcast_arrays(*_entries(matrix)))
    # An index past either end marks padding, and a negative one counts from the end.
    rows, columns = (
        xp.where(index < 0, index + size, index)
        for index, size in zip(indices, matrix.shape, strict=True)
    )
    is_used = (rows >= 0) & (rows < n) & (columns >= 0) & (columns < width)
    if is_traced(matrix):
        places = jnp.stack([jnp.where(is_used, rows, n), jnp.where(is_used, columns, 0)], 1)
        return BCOO((jnp.asarray(_summable(values)), places.astype(jnp.int32)), shape=matrix.shape)
    coordinates = rows[is_used], columns[is_used]
    return sparse.csr_array((_summable(values[is_used]), coordinates), matrix.shape)


def _entries(matrix: Any) -> tuple[AnyArray, AnyArray, AnyArray]:
    """Return the stored values of a JAX matrix, their rows and their columns, which broadcast.

    `_from_jax` flattens the three into one list of entries, whatever the format was. The indices
    may still be negative, or lie past the end for entries that only pad the storage.
    """
    from jax.experimental import sparse

    xp = namespace(matrix)
    values = xp.asarray(matrix.data)

    def wide(index: AnyArray) -> AnyArray:
        """Return `index` in the default integers, so that arithmetic on it cannot wrap."""
        return xp.asarray(index).astype(int)

    if isinstance(matrix, sparse.COO):
        return values, wide(matrix.row), wide(matrix.col)
    if isinstance(matrix, sparse.BCOO):
        # The values have the batch axes, then an axis of stored entries, and then the dense axes.
        batch = matrix.n_batch
        grid = xp.indices((*matrix.shape[:batch], *values.shape[batch:]), sparse=True)
        stored = xp.moveaxis(wide(matrix.indices), -1, 0)
        stored = stored.reshape(stored.shape + (1,) * matrix.n_dense)
        rows, columns = itertools.chain(grid[:batch], stored, grid[batch + 1 :])
        return values, rows, columns
    # CSR, BCSR and CSC hold the place of the first entry in each row, or in each column.
    major = xp.searchsorted(wide(matrix.indptr), xp.arange(len(values)), side="right") - 1
    minor = wide(matrix.indices)
    return (values, minor, major) if isinstance(matrix, sparse.CSC) else (values, major, minor)


def _summable(values: AnyArray) -> AnyArray:
    """Return stored values in a dtype that holds their sums. Repeats of `True` stay `True`.

    A matrix may store one entry several times, and the repeats are added up later. Narrow integers
    could wrap in that sum, so all but booleans, float32 and float64 become floats.
    """
    is_wide = values.dtype in (np.bool_, np.float32, np.float64)
    return values if is_wide else values.astype(float)
