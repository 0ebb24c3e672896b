"""FastICA with scikit-learn's further options: any contrast, a given start, and no whitening.

`FastICA` (`sklearn/decomposition.py`) comes here when `jaxprob.ica` lacks an option. The steps are
still those of `models/ica/fastica.py`. Their state is a `Separation`: a whitening of the rows, and
an orthogonal *turn* `(k, k)` from the white rows to the sources. A *contrast* measures how far a
source is from Gaussian, and a step needs its first two derivatives. *Deflation* makes the sources
orthogonal one after another, and not all at once.

`Tabulated` stands in for a contrast that the user wrote in NumPy, which compiled code cannot call.
Its `derivatives` `(2, _POINTS)` are the first and the second, at sources that are evenly spaced in
`arcsinh` from `-_REACH` to `_REACH`. A `Whitening` has the rows' `mean`, the matrix `forward` that
whitens them, its inverse `backward`, and `is_live` for each direction in which they vary.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jaxprob.data.containers.row_programs import reduces_rows
from jaxprob.data.containers.rows import Rows
from jaxprob.data.transforms.whitening import Whitening, whiten
from jaxprob.models.ica import fastica
from jaxprob.models.ica.family import SHORT_STEP_ENTRIES
from jaxprob.models.ica.finalise import finalise
from jaxprob.models.ica.state import Separation, Sums
from jaxprob.numerics.algebra.linalg import gram_schmidt, nearest_orthogonal
from jaxprob.numerics.precision import working_dtype
from jaxprob.protocol.results.solver import Solver, Step
from jaxprob.runtime.programs import program
from jaxprob.runtime.types import Flag

# The points of a contrast's table are evenly spaced in `arcsinh` of the source, from minus this to
# this. That reaches sources of about 81,000, and is finest near zero.
_REACH = 12.0
# How many points the table has. The number is odd, so that one of them is zero.
_POINTS = 2**16 + 1


class Tabulated(NamedTuple):
    """A contrast that is written in NumPy, in a form that compiled code can use."""

    derivatives: Any  # (2, _POINTS): the contrast's first derivative, and its second

    @classmethod
    def of(cls, fun: Callable[..., Any]) -> "Tabulated":
        """Tabulate scikit-learn's `fun`, which returns the two derivatives at its argument.

        `fun` averages the second over its last axis. So it is given a last axis of one entry, which
        leaves a value for each point.
        """
        results = fun(np.sinh(np.linspace(-_REACH, _REACH, _POINTS))[:, None])
        if not isinstance(results, tuple | list) or list(map(np.size, results)) != [_POINTS] * 2:
            raise ValueError(
                "fun must return its value, and its derivative's mean on the last axis"
            )
        table = np.array([np.ravel(array) for array in results])
        return cls(np.clip(np.nan_to_num(table), -1e30, 1e30).astype(working_dtype()))

    def __call__(self, y: Array, sums: Sums) -> tuple[Array, Array]:
        """Return the first derivative at sources `y` `(k, rows)`, and the second's totals `(k,)`.

        Both are interpolated linearly in the table. `sums.totals` adds over the rows with their
        weights. FastICA's step calls this as it would one of the package's contrasts.
        """
        place = jnp.clip((jnp.arcsinh(y) / _REACH + 1) * (_POINTS // 2), 0, _POINTS - 2)
        index, share = place.astype(jnp.int32), (place % 1)[None]
        table = self.derivatives
        first, second = (1 - share) * table[:, index] + share * table[:, index + 1]
        return first, sums.totals(second)


def principal_whitening(mixing: np.ndarray) -> np.ndarray:
    """Return `(k, d)`: the whitening along the principal axes, with scikit-learn's signs.

    scikit-learn's `whitening_` and `w_init` refer to this whitening. It is for rows whose
    covariance is `mixing @ mixing.T`, where `mixing` is `(d, k)`. An axis of no variance gives a
    row of zeros.
    """
    axes, deviations, _ = np.linalg.svd(mixing, full_matrices=False)
    return (np.where(axes[0] < 0, -axes, axes) / np.where(deviations > 0, deviations, np.inf)).T


def custom_solver(
    key: Array,
    count: int | None,
    contrast: str | Tabulated,
    deflation: bool,
    start: Any,
    is_white: bool,
    rows: Rows,
) -> Solver:
    """Return the FastICA `Solver` for `rows`, under scikit-learn's options.

    A `Solver` gives the fitting loop its first state, its step, and the function that turns its
    last state into an `ICA`. `is_small` says that a step is so short that several should go to one
    compiled call, and the rows' `capacity` is their number with any padding.

    Args:
        key: for a random start, if none is given.
        count: the number of sources, or `None` for as many as the rank of the rows.
        contrast: the name of one of the package's, or a table.
        deflation: whether to make the sources orthogonal one after another.
        start: scikit-learn's `w_init`, which acts on the rows after `principal_whitening`, or
            `None`.
        is_white: whether the rows are to be taken as centred and white already.
        rows: the loaded data.
    """
    size, whitening = count or rows.width, whiten(rows)
    if is_white:
        identity: Any = np.eye(size, dtype=working_dtype())
        same = {"forward": identity, "backward": identity, "is_live": identity.any(0)}
        whitening = whitening._replace(mean=0 * identity[0], **same)
    # Only the `size` directions of most variance are kept.
    whitening = program(Whitening.keep)(whitening, size)
    if start is None:
        start = _noise(key, size)
    elif np.shape(start) != (size, size):
        raise ValueError(f"w_init has invalid shape {np.shape(start)}: it should be {size, size}")
    elif np.linalg.matrix_rank(start) < size:
        raise ValueError("w_init must have independent rows")
    elif not is_white:
        # Turn a start on scikit-learn's white rows into one on ours.
        backward = np.asarray(whitening.backward)
        start = start @ principal_whitening(backward) @ backward
    return Solver(
        init=lambda _: _begin(whitening, np.asarray(start, working_dtype()), deflation),
        step=Partial(_step, rows, contrast, deflation),
        finalise=partial(finalise, rows=rows, by_likelihood=False, extended=True, components=count),
        is_small=rows.capacity * rows.width <= SHORT_STEP_ENTRIES,
    )


@program
def _begin(whitening: Whitening, start: Any, deflation: bool) -> Separation:
    """Return the first state, whose turn is the matrix `start` `(k, k)` made orthogonal.

    `among_live` puts the identity in the directions that are absent from the data, so they are left
    alone. `fastica.begin` adds an empty memory of earlier moves.
    """
    start = Separation(whitening, start).among_live(start, 1.0)
    turn = gram_schmidt(start)[1] if deflation else nearest_orthogonal(start)
    return fastica.begin(Separation(whitening, turn))


@reduces_rows
def _step(
    rows: Rows, contrast: str | Tabulated, deflation: bool, state: Separation, _: Flag
) -> Step:
    """Take one fixed-point step of FastICA from `state`, in one pass over the `rows`.

    The `Step` holds the objective and the next state. `contrast` is the name of one of the
    package's, or a table. The solver's loop passes a last flag that asks for full precision, which
    is unused.
    """
    function: Any = fastica.CONTRASTS[contrast] if isinstance(contrast, str) else contrast
    return fastica.step(state, rows, function, deflation)


@program
def _noise(key: Array, size: int) -> Array:
    """Return standard normals `(size, size)`, as the start when the user gives no `w_init`.

    `size` is the number of sources, and `_begin` makes the matrix into the first turn.
    """
    return jax.random.normal(key, (size, size))
