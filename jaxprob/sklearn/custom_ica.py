"""FastICA with scikit-learn's further options: any contrast, a given start, and no whitening."""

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

# The table of a contrast is even in `arcsinh` of the source, up to this.
_REACH, _POINTS = 12.0, 2**16 + 1


class Tabulated(NamedTuple):
    """A contrast that is written in NumPy, in a form that compiled code can use."""

    derivatives: Any  # (2, points): the first and the second

    @classmethod
    def of(cls, fun: Callable[..., Any]) -> "Tabulated":
        """`fun` averages its second result over the last axis, which here has one entry."""
        found = fun(np.sinh(np.linspace(-_REACH, _REACH, _POINTS))[:, None])
        if not isinstance(found, tuple | list) or list(map(np.size, found)) != [_POINTS] * 2:
            raise ValueError(
                "fun must return its value, and its derivative's mean on the last axis"
            )
        table = np.array([np.ravel(array) for array in found])
        return cls(np.clip(np.nan_to_num(table), -1e30, 1e30).astype(working_dtype()))

    def __call__(self, y: Array, sums: Sums) -> tuple[Array, Array]:
        place = jnp.clip((jnp.arcsinh(y) / _REACH + 1) * (_POINTS // 2), 0, _POINTS - 2)
        index, share = place.astype(jnp.int32), (place % 1)[None]
        first, second = (1 - share) * self.derivatives[:, index] + share * self.derivatives[
            :, index + 1
        ]
        return first, sums.totals(second)


def principal_whitening(mixing: np.ndarray) -> np.ndarray:
    """`(k, d)`: the whitening along the principal axes, with scikit-learn's signs."""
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
    """`start` is scikit-learn's `w_init`, which acts on `principal_whitening`."""
    size, whitening = count or rows.width, whiten(rows)
    if is_white:
        identity: Any = np.eye(size, dtype=working_dtype())
        same = {"forward": identity, "backward": identity, "is_live": identity.any(0)}
        whitening = whitening._replace(mean=0 * identity[0], **same)
    whitening = program(Whitening.keep)(whitening, size)
    if start is None:
        start = _noise(key, size)
    elif np.shape(start) != (size, size):
        raise ValueError(f"w_init has invalid shape {np.shape(start)}: it should be {size, size}")
    elif np.linalg.matrix_rank(start) < size:
        raise ValueError("w_init must have independent rows")
    elif not is_white:
        backward = np.asarray(whitening.backward)
        start = start @ principal_whitening(backward) @ backward
    return Solver(
        lambda _: _begin(whitening, np.asarray(start, working_dtype()), deflation),
        Partial(_step, rows, contrast, deflation),
        partial(finalise, rows=rows, by_likelihood=False, extended=True, components=count),
        is_small=rows.capacity * rows.width <= SHORT_STEP_ENTRIES,
    )


@program
def _begin(whitening: Whitening, start: Any, deflation: bool) -> Separation:
    start = Separation(whitening, start).among_live(start, 1.0)
    turn = gram_schmidt(start)[1] if deflation else nearest_orthogonal(start)
    return fastica.begin(Separation(whitening, turn))


@reduces_rows
def _step(
    rows: Rows, contrast: str | Tabulated, deflation: bool, state: Separation, _: Flag
) -> Step:
    function: Any = fastica.CONTRASTS[contrast] if isinstance(contrast, str) else contrast
    return fastica.step(state, rows, function, deflation)


@program
def _noise(key: Array, size: int) -> Array:
    return jax.random.normal(key, (size, size))
