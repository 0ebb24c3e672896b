"""The verb `causal_order`: the order of causes in a linear model with non-Gaussian noise.

This is DirectLiNGAM (Shimizu and others, 2011), with the pairwise likelihood ratios of Hyvärinen
and Smith (2013). It picks the column that no other seems to cause, regresses that out of the rest,
and repeats on their residuals. Only users call it.

The data is read in blocks and never rewritten. A `Whitening` (`data/transforms/whitening.py`) maps
a row to white coordinates `z`, which have unit covariance. A column, or a residual, is then held as
a *direction*: a vector `v` `(d,)` whose value in a row is `v @ z`. The dot product of two
directions is their covariance, so a regression is a projection of one on the other.

A whitening's `forward` takes a centred row to `z`, and the rows of its `backward` are the
directions of the columns. *Negentropy* is how far a variable's entropy lies below a Gaussian's, and
is estimated from the means of two *contrast* functions. A `CausalOrder` holds the `order` of the
columns, causes first, their direct `effects`, and the same for any bootstrap `resamples`.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array
from numpy.typing import ArrayLike

from jaxprob.data.containers.row_programs import reduces_rows
from jaxprob.data.containers.rows import Rows
from jaxprob.data.reading.loading import load_rows
from jaxprob.data.subsets.resampling import map_resamples
from jaxprob.data.transforms.whitening import Whitening, whiten
from jaxprob.models.ica.entropy import contrast_sums, negentropy_from
from jaxprob.models.ica.shapes import Shapes
from jaxprob.models.ica.state import Separation
from jaxprob.numerics.algebra.linalg import diagonal, einsum, gram_schmidt, matmul, outer
from jaxprob.numerics.execution import loops
from jaxprob.numerics.execution.blocks import block_size
from jaxprob.numerics.execution.branching import nan_unless
from jaxprob.numerics.functions.logspace import ratio
from jaxprob.numerics.limits import MOST_REPEATS
from jaxprob.numerics.units import norm
from jaxprob.protocol.blocks import Block
from jaxprob.protocol.parameters.pytree import pytree
from jaxprob.protocol.results.fit import Status, warn_about
from jaxprob.protocol.support import REALS, Support
from jaxprob.protocol.verb import verb
from jaxprob.runtime.errors import checked_key, whole_number
from jaxprob.runtime.programs import program
from jaxprob.runtime.tracing import if_concrete
from jaxprob.runtime.types import DataLike


@pytree
class CausalOrder:
    """What `causal_order` returns.

    Attributes:
        order: `(d,)`, the columns with causes first.
        effects: `(d, d)`; `effects[to, from]` is the direct effect, by least squares on all
            earlier columns. None is pruned to zero.
        status: the bits of `Status`. `UNIDENTIFIED` says that two noises look Gaussian, so that
            the order of their columns may be arbitrary.
        resamples: with `bootstrap=b`, a `CausalOrder` whose arrays have a leading axis `b`.

    >>> x = np.random.default_rng(0).uniform(size=(2000, 2)) @ [[1.0, 0.0], [2.0, 1.0]]
    >>> jp.causal_order(jax.random.key(0), x).precedes.tolist()
    [[0.0, 0.0], [1.0, 0.0]]
    """

    order: Array
    effects: Array
    status: Array
    resamples: "CausalOrder | None" = None

    @property
    @verb
    @program
    def precedes(self) -> Array:
        """The share `(d, d)` of the resamples in which column `i` comes before column `j`.

        Without a bootstrap it is 0 or 1. Resamples of too low a rank are left out.
        """
        if self.resamples is not None:
            return jnp.nanmean(self.resamples.precedes, axis=-3)
        places = jnp.argsort(self.order, axis=-1)
        is_before = (places[..., :, None] < places[..., None, :]).astype(self.effects.dtype)
        return jnp.where(jnp.isnan(self.effects), jnp.nan, is_before)


@verb
def causal_order(
    key: Array,
    x: DataLike,
    *,
    weights: ArrayLike | None = None,
    bootstrap: int = 0,
    batch_size: int | None = None,
    missing: bool = True,
) -> CausalOrder:
    """Find which columns cause which, if effects are linear and no cause is hidden or circular.

    At most one column's noise may be Gaussian. Time is of order `n * d**3`.

    Args:
        key: a random key, for the bootstrap.
        x: `(n, d)`, complete.
        weights: `(n,)`, at least 0.
        bootstrap: how many resamples to repeat the search on.
        batch_size: how many of them to work on at once; by default, chosen for the platform.

    >>> x = np.random.default_rng(0).uniform(size=(2000, 2)) @ [[1.0, 0.0], [2.0, 1.0]]
    >>> found = jp.causal_order(jax.random.key(0), x)
    >>> found.order.tolist(), round(float(found.effects[0, 1]), 1)
    ([1, 0], 2.0)
    """
    rows = load_rows(
        Support.of_table(REALS, complete_for="causal_order"),
        Block(x, weights=weights),
        missing=missing,
    )
    if len(rows) <= rows.width:
        raise ValueError(f"x needs more rows than columns, but has shape {len(rows), rows.width}")
    batch_size = None if batch_size is None else whole_number("batch_size", batch_size, 1)
    result = _search_and_resample(
        checked_key(key), rows, whole_number("bootstrap", bootstrap, 0, MOST_REPEATS), batch_size
    )
    if if_concrete(int, result.status) == Status.INVALID_INPUT:
        raise ValueError(
            "a column of x is constant, or an exact linear function of others, so it has no noise "
            "to tell a direction by: drop it"
        )
    warn_about(result.status, wanted_convergence=False)
    return result


@reduces_rows
def _search_and_resample(
    key: Array, rows: Rows, bootstrap: int, batch_size: int | None
) -> CausalOrder:
    """Return the causal order of `rows`, with that of each of `bootstrap` resamples inside it.

    `batch_size` resamples are searched at once, or by default as many as suit the platform.
    """
    whole = _search(rows)
    resamples = map_resamples(_search, key, rows, bootstrap, batch_size) if bootstrap else None
    return CausalOrder(whole.order, whole.effects, whole.status, resamples)


def _search(rows: Rows) -> CausalOrder:
    """Return the order, the direct effects and the status for one data set.

    If the columns are linearly dependent, or traced rows are invalid, the order is -1, the effects
    are NaN, and the status is `INVALID_INPUT`. The status is `UNIDENTIFIED` if two noises look
    Gaussian, since the order of their columns is then arbitrary.
    """
    whitening = whiten(rows)
    order = _causes_first(rows, whitening)
    # In that order the columns are `lower` times the standardised noises, whose directions are the
    # rows of `basis`. So `noises` takes a centred row to its noises. Scaled by the diagonal of
    # `lower`, it is the identity less the matrix of direct effects.
    lower, basis = gram_schmidt(whitening.backward[order])
    noises = matmul(basis, whitening.forward)
    effects = jnp.tril(-diagonal(lower)[:, None] * noises[:, order], -1)
    places = jnp.argsort(order)
    is_valid = whitening.is_live.all() & (True if rows.is_valid is None else rows.is_valid)
    # The noises are the sources of an ICA, and are tested for looking Gaussian as those are.
    state = Separation(whitening, basis)
    status = int(Status.UNIDENTIFIED) * Shapes.of(state, rows).are_unidentified(state)
    order, effects = nan_unless(is_valid, (order, effects[places][:, places]))
    return CausalOrder(order, effects, jnp.where(is_valid, status, int(Status.INVALID_INPUT)))


def _causes_first(rows: Rows, whitening: Whitening) -> Array:
    """Return the indices `(d,)` of the columns in causal order, with causes first.

    This is the search of DirectLiNGAM, from which `_search` then finds the effects. Each turn picks
    the first cause among the columns that are left, in one pass over the `rows`, and the last
    column needs no turn.
    """
    d = rows.width

    def take_first_cause(state: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Array]:
        """Pick the column that looks least like an effect, and regress it out of the others.

        The state holds the direction of each column's residual `(d, d)`, and which are left `(d,)`.
        A column's doubt is the sum of the squares of its negative likelihood ratios against those.
        """
        residuals, is_left = state
        units = ratio(residuals, jnp.linalg.norm(residuals, axis=1, keepdims=True))
        against = jnp.minimum(_likelihood_ratios(rows, whitening, units), 0)
        doubts = jnp.where(outer(is_left, is_left), against**2, 0).sum(1)
        first = jnp.argmin(jnp.where(is_left, doubts, jnp.inf))
        residuals -= outer(matmul(residuals, units[first]), units[first])
        return (residuals, is_left.at[first].set(False)), first

    start = whitening.backward / norm(whitening.backward, 1), jnp.ones(d, bool)
    (_, is_left), order = loops.scan(take_first_cause, start, length=d - 1)
    return jnp.append(order, is_left.argmax()).astype(jnp.int32)


def _likelihood_ratios(rows: Rows, whitening: Whitening, units: Array) -> Array:
    """Return `(d, d)`: the mean log-likelihood ratio of `i` causing `j` to `j` causing `i`.

    `units` `(d, d)` holds a direction of length 1 for each variable. With `J` for the negentropy of
    a standardised variable, the ratio is `J(i) + J(j less its regression on i)`, minus the same
    with `i` and `j` exchanged. It takes one pass over the rows. `_causes_first` takes a negative
    entry as evidence that `i` is no first cause.
    """
    from_rows, correlations = matmul(units, whitening.forward), matmul(units, units.T)
    # Entry [i, j] is the standard deviation of what is left of `j` after its regression on `i`.
    lengths = jnp.linalg.norm(units[None] - correlations[..., None] * units[:, None], axis=2)
    scales = jnp.where(jnp.eye(len(units), dtype=bool), 0, ratio(jnp.ones_like(lengths), lengths))

    def contrasts(block: Block) -> tuple[Any, Any]:
        """Return a block's `contrast_sums` for the variables `(d,)` and the residuals `(d, d)`."""
        x, weights = block.values, block.weights
        z = einsum("kd,rd->kr", from_rows, x - whitening.mean[None])
        shares = weights / whitening.weight
        unexplained = (z[None] - correlations[..., None] * z[:, None]) * scales[..., None]
        return contrast_sums(z, shares[None]), contrast_sums(unexplained, shares[None, None])

    of_columns, of_residuals = rows.total(contrasts, block_size(3 * units.size))
    totals = negentropy_from(*of_columns)[:, None] + negentropy_from(*of_residuals)
    return totals - totals.T
