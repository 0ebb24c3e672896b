"""The *views* of a sample's features. k-means finds other groups in each, so starts differ.

`fresh.py` chooses a view for each start. Features are centred, and have a leading axis for the
mixtures that are started at once (see `__init__.py`). To *sphere* them is to whiten them, so that
their covariance is the identity.

`features` are `(mixtures, rows, f)`, `weights` are `(mixtures, rows)`, and `restart` is the number
of the start. The members of `View` are, in their order:

- `SCALED`: the features as the family gives them.
- `SPHERED`: whitened, since correlation can hide groups.
- `FLATTEST`: sphered, and stretched where the kurtosis is low, for groups that lie side by side.
- `COLUMN`: one feature alone, which is the first if the start `is_early`, and else a random one.
- `RADIUS`: the root of the distance from the centre, for groups that differ in spread.
- `NOISE`: a random number, which gives random groups.

`hashed_uniforms(key, numbers)` gives a random number for each of `numbers`.
`ratio(a, b, otherwise)` is `a / b`, or `otherwise`, by default 0, where `b` is zero. The code runs
in NumPy or in a program, and `namespace()`, `switch` and `stacked` (`runtime/tracing.py`) serve
both.
"""

import enum
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from jaxprob.numerics.algebra.linalg import matmul, precision_cholesky
from jaxprob.numerics.columns import split_missing
from jaxprob.numerics.execution.namespaces import is_numpy
from jaxprob.numerics.functions.logspace import ratio
from jaxprob.numerics.random.draws import hashed_uniforms
from jaxprob.runtime.programs import numpy_or_program
from jaxprob.runtime.tracing import namespace, stacked, switch
from jaxprob.runtime.types import Flag, Integer

# Sphering adds this share of the mean variance to each variance, so collinear features do no harm.
_RIDGE = 1e-4
# With more features than this, sphering would take too long, and is skipped.
_WIDEST_SPHERED = 512
# Each start has this many random numbers, which is more than any sample has rows.
_DRAWS_OF_A_START = 2**17


class View(enum.IntEnum):
    """What k-means sees of the features."""

    SCALED = 0  # the features as the family gives them
    SPHERED = 1  # whitened, since correlation can hide groups
    FLATTEST = 2  # sphered, and stretched where the kurtosis is low, for groups side by side
    COLUMN = 3  # one feature alone. A regression's first is its residual
    RADIUS = 4  # the root of the distance from the centre, for groups that differ in spread
    NOISE = 5  # a random number, which gives random groups from which EM finds its own way


def viewed(
    key: Any, features: Any, weights: Any, restart: Integer, view: Integer, is_early: Flag
) -> Any:
    """Return the `features` `(mixtures, rows, f)` in a `view`.

    `COLUMN` takes the first column in a start that `is_early`, and a random one in later starts.
    `SCALED` returns the features themselves, so it compiles nothing. `_other_view` makes the rest.
    """
    other: Callable[[], Any] = partial(_other_view, key, features, weights, restart, view, is_early)
    return switch(view > int(View.SCALED), [lambda: features, other])


@numpy_or_program
def _other_view(
    key: Any, features: Any, weights: Any, restart: Integer, view: Integer, is_early: Flag
) -> Any:
    """Return the `features` `(mixtures, rows, f)` in any `view` but `SCALED`.

    All those views share this one program, so that a later start compiles nothing. `_one_feature`
    makes `COLUMN`, `RADIUS` and `NOISE`, with random draws from `key` and `restart`.
    """

    def sphered(mixture: Integer) -> Any:
        """Return one mixture's features in the view `SPHERED` or `FLATTEST`."""
        whitened = sphere(features[mixture], weights[mixture])
        stretched: Callable[[], Any] = partial(_stretch_flat_directions, whitened, weights[mixture])
        return switch(view == int(View.FLATTEST), [lambda: whitened, stretched])

    alone = partial(_one_feature, key, features, weights, restart, view, is_early)
    return switch(view > int(View.FLATTEST), [partial(stacked, sphered, len(features)), alone])


def sphere(features: Any, weights: Any) -> Any:
    """Return centred `features` `(rows, f)` with a unit covariance, and zeros for missing values.

    `weights` is `(rows,)`, and `precision_cholesky` gives the inverse Cholesky root of the
    covariance. The views `SPHERED` and `FLATTEST` begin with this, and so does a move that carves a
    ball out of a group. More than `_WIDEST_SPHERED` features are returned as they are.
    """
    if features.shape[1] > _WIDEST_SPHERED:
        return features
    xp, filled = namespace(), split_missing(features)[0]
    scatter = matmul(filled.T * ratio(weights, weights.sum())[None], filled)
    ridge = _RIDGE * xp.trace(scatter) / len(scatter)
    scatter += xp.where(ridge > 0, ridge, 1) * xp.eye(len(scatter), dtype=scatter.dtype)
    return matmul(filled, precision_cholesky(scatter[None])[0].T)


def _stretch_flat_directions(sphered: Any, weights: Any) -> Any:
    """Stretch `sphered` features `(rows, f)` where they have a lower kurtosis than a normal.

    Groups of like size that lie side by side make the rows flat or bimodal along the direction that
    separates them. Sphering makes all directions equally long, so k-means may miss that one. This
    makes the view `FLATTEST` for one mixture, whose `weights` are `(rows,)`.
    """
    xp, width = namespace(), sphered.shape[1]
    if width > _WIDEST_SPHERED:
        return sphered
    # The eigenvalues of `excess` are the excess kurtoses of any independent directions.
    shares = ratio(weights, weights.sum()) * ((sphered**2).sum(1) - (width + 2))
    excess = matmul(sphered.T * shares[None], sphered)
    # No kurtosis is below -2, and no eigenvalue is above the norm, so the factors lie from 0 to 2.
    factor = xp.eye(width, dtype=excess.dtype) - excess / xp.maximum(xp.linalg.norm(excess), 2)
    # The fourth power of `factor` is applied, which widens the gap between the directions.
    factor = matmul(factor, factor)
    return matmul(sphered, matmul(factor, factor))


def _one_feature(
    key: Any, features: Any, weights: Any, restart: Integer, view: Integer, is_early: Flag
) -> Any:
    """Return `(mixtures, rows, 1)`: the one centred feature of `COLUMN`, `RADIUS` or `NOISE`.

    In a program it is padded with columns of zeros, so that the seeding keeps its shapes.
    """
    xp, (_, rows, width), filled = namespace(), features.shape, split_missing(features)[0]
    # Each row has the same draw however the rows are padded. One more draw chooses the column.
    numbers = (restart * _DRAWS_OF_A_START + xp.arange(rows + 1, dtype=np.int32)).astype(np.uint32)
    noise = hashed_uniforms(key, numbers + np.uint32(2**31)).astype(filled.dtype)
    column = xp.where(is_early, 0, (noise[0] * width).astype(np.int32))
    radius = (filled**2).sum(2) ** 0.25
    chosen = xp.where(view == int(View.RADIUS), radius, filled[..., column])
    chosen = xp.where(view == int(View.NOISE), noise[None, 1:], chosen)
    chosen -= (chosen * weights).sum(1, keepdims=True) / (weights.sum(1, keepdims=True) + 1e-30)
    if is_numpy(chosen):
        return chosen[..., None]
    return xp.where(xp.arange(width)[None, None] == 0, chosen[..., None], 0)
