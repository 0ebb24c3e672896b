"""The order of causes in a linear model with non-Gaussian noise (LiNGAM).

This is DirectLiNGAM (Shimizu and others, 2011), with the pairwise likelihood ratios of Hyvärinen
and Smith (2013). Columns and their residuals are held as directions among the white rows, so the
data is read in blocks and never rewritten.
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
        """`(d, d)`: the share of the resamples in which column `i` comes before column `j`.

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
    found = _run(
        checked_key(key), rows, whole_number("bootstrap", bootstrap, 0, MOST_REPEATS), batch_size
    )
    if if_concrete(int, found.status) == Status.INVALID_INPUT:
        raise ValueError(
            "a column of x is constant, or an exact linear function of others, so it has no noise "
            "to tell a direction by: drop it"
        )
    warn_about(found.status, wanted_convergence=False)
    return found


@reduces_rows
def _run(key: Array, rows: Rows, bootstrap: int, batch_size: int | None) -> CausalOrder:
    found = _search(rows)
    resamples = map_resamples(_search, key, rows, bootstrap, batch_size) if bootstrap else None
    return CausalOrder(found.order, found.effects, found.status, resamples)


def _search(rows: Rows) -> CausalOrder:
    whitening, d = whiten(rows), rows.width

    def take_first_cause(state: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Array]:
        residuals, is_left = state
        units = ratio(residuals, jnp.linalg.norm(residuals, axis=1, keepdims=True))
        against = jnp.minimum(_evidence(rows, whitening, units), 0)
        doubts = jnp.where(outer(is_left, is_left), against**2, 0).sum(1)
        first = jnp.argmin(jnp.where(is_left, doubts, jnp.inf))
        residuals -= outer(matmul(residuals, units[first]), units[first])
        return (residuals, is_left.at[first].set(False)), first

    start = whitening.backward / norm(whitening.backward, 1), jnp.ones(d, bool)
    (_, is_left), order = loops.scan(take_first_cause, start, length=d - 1)
    order = jnp.append(order, is_left.argmax()).astype(jnp.int32)

    lower, basis = gram_schmidt(whitening.backward[order])
    noises = matmul(basis, whitening.forward)
    effects = jnp.tril(-diagonal(lower)[:, None] * noises[:, order], -1)
    places = jnp.argsort(order)
    is_valid = whitening.is_live.all() & (True if rows.is_valid is None else rows.is_valid)
    state = Separation(whitening, basis)
    status = int(Status.UNIDENTIFIED) * Shapes.of(state, rows).are_unidentified(state)
    order, effects = nan_unless(is_valid, (order, effects[places][:, places]))
    return CausalOrder(order, effects, jnp.where(is_valid, status, int(Status.INVALID_INPUT)))


def _evidence(rows: Rows, whitening: Whitening, units: Array) -> Array:
    """`(d, d)`: the log-likelihood ratio, for one row, of `i` causing `j` to `j` causing `i`."""
    reader, correlations = matmul(units, whitening.forward), matmul(units, units.T)
    lengths = jnp.linalg.norm(units[None] - correlations[..., None] * units[:, None], axis=2)
    scales = jnp.where(jnp.eye(len(units), dtype=bool), 0, ratio(jnp.ones_like(lengths), lengths))

    def contrasts(block: Block) -> tuple[Any, Any]:
        x, weights = block.values, block.weights
        z, shares = (
            einsum("kd,rd->kr", reader, x - whitening.mean[None]),
            weights / whitening.weight,
        )
        unexplained = (z[None] - correlations[..., None] * z[:, None]) * scales[..., None]
        return contrast_sums(z, shares[None]), contrast_sums(unexplained, shares[None, None])

    of_columns, of_residuals = rows.total(contrasts, block_size(3 * units.size))
    totals = negentropy_from(*of_columns)[:, None] + negentropy_from(*of_residuals)
    return totals - totals.T
