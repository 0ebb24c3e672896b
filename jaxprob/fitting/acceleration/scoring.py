"""The curvature that EM cannot see, from the scatter of the rows' scores.

A row's *pull* is the change that it makes to the next model. That is its score (the gradient of its
log-density) in the units of a step of EM. Where the pulls hardly vary in some direction, the rows
tell little of it, and EM crawls along it. Dividing a step by their covariance gives the step of
Fisher's scoring, and the gain that is left.

`fitting/loop/em.py` gives its solver a `Scoring`, from which `quasi_newton.py` takes a `Spectrum`
every few steps. As there, `size` counts the entries of the model, and a *vector* `(2 * size,)` is a
flat change to the model followed by the same change in standard errors. In those units, a row with
nothing hidden has an information of 1 in every direction.

A `Scoring` holds the `data` of a fit. A `Spectrum` holds the principal `directions` of the pulls,
as vectors, and the `shares` of that full information which the rows hold along each. EM's step
along a direction is about that share of the way to the top.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxprob.data.containers.row_programs import reduces_rows
from jaxprob.data.containers.rows import Rows
from jaxprob.data.containers.stream import Data
from jaxprob.data.layouts import is_table
from jaxprob.numerics.algebra.linalg import eigh, matmul
from jaxprob.numerics.execution.blocks import block_size, count_rows, sum_blocks
from jaxprob.numerics.random.draws import scramble
from jaxprob.protocol.blocks import Block
from jaxprob.protocol.e_step import Form
from jaxprob.protocol.model import Model
from jaxprob.protocol.parameters.pytree import stack
from jaxprob.protocol.results.fit import Statistics
from jaxprob.runtime.programs import light_program

# With fewer rows than this, further steps of EM cost less than a spectrum does.
_FEWEST_ROWS = 2**16
# With more entries than this in the model, the scatter of the pulls costs too much.
_MOST_ENTRIES = 768
# The scatter is taken over this many rows of each chunk, on each device.
_SAMPLE_ROWS = 8192
# A spectrum serves at least this many steps.
_SHORTEST_PERIOD = 4
# A share of the information below this is only rounding, and its direction is left to EM.
_ROUNDING = 3e-6
# At least this much is added to each share before a step is divided by it, which bounds the step.
_RIDGE = 1e-5


class Spectrum(NamedTuple):
    """The share of the information that the rows hold, along each of its principal directions."""

    directions: Array  # (2 * size, size): a unit vector in each column, or zeros if no row moves it
    shares: Array  # (size,): of the information along each direction, and 1 for a column of zeros

    def scored(self, gradient: Array, damping: Array | float = _RIDGE) -> Array:
        """Return the step of Fisher's scoring from EM's step, `gradient`. Both are vectors.

        Along each direction the step is multiplied by `(1 + damping) / (share + damping)`, so it is
        at most about `1 / damping` times as long as EM's. The divisor's damping is at least
        `_RIDGE`.
        """
        size = len(self.shares)
        factors = (1 + damping) / (self.shares + jnp.maximum(damping, _RIDGE)) - 1
        along = matmul(gradient[size:], self.directions[size:])
        return gradient + matmul(self.directions, factors * along)


class Scoring(NamedTuple):
    """The rows of a fit, as a source of spectra."""

    data: Data

    @classmethod
    def of(cls, data: Data) -> "Scoring | None":
        """Return the `Scoring` of `data` if it is a table long enough to repay one, else `None`.

        A table has no sequences, and is long from `_FEWEST_ROWS` rows. On fewer, further steps of
        EM cost less than a spectrum does.
        """
        return cls(data) if is_table(data.layouts) and data.known_size >= _FEWEST_ROWS else None

    def suits(self, entries: int) -> bool:
        """Return whether a model with this many `entries` is small enough for a spectrum.

        The cost of the scatter grows with the square of that number. A larger model is accelerated
        by L-BFGS alone.
        """
        return entries <= _MOST_ENTRIES

    def period(self, entries: int) -> int:
        """Return how many steps a spectrum serves, for a model with this many `entries`.

        The formula estimates how many passes take twice as long as one call of `spectrum`. A pass
        costs in proportion to the `capacity`, which counts the rows with their padding, while a
        spectrum reads only `_SAMPLE_ROWS` of them. So on more rows it is renewed more often, down
        to every `_SHORTEST_PERIOD` steps.
        """
        rows = self.data.capacity
        return max(
            3 * _SAMPLE_ROWS * entries * (entries + 128) // (rows * (entries + 256)),
            _SHORTEST_PERIOD,
        )

    def spectrum(self, model: Model, statistics: Statistics) -> Spectrum:
        """Return the spectrum at `model`, whose pass over all the rows gave `statistics`.

        The scatter of the pulls is summed over a sample from each chunk of the data, and is then
        decomposed into its principal directions.
        """
        return _spectrum(*self.data.sum(lambda rows: _scatter(model, statistics, rows)))


@reduces_rows
def _scatter(model: Model, statistics: Statistics, rows: Rows) -> tuple[Array, Array]:
    """Return the weighted scatter of the pulls of a sample of `rows`, and that sample's weight.

    The scatter `(2 * size, size)` is the sum of `weight * outer(pull, standardised pull)`, where
    each pull is a vector. `statistics` are those of all the rows under `model`. The sample is drawn
    with replacement by a fixed hash, so it is the same at every call. The `Form` tells the E-step
    whether values may be missing, and whether any covariates are whitened, as those of rows with a
    `basis` are.
    """
    stacked = stack(model)
    e_step = stacked.block_e_step(Form(rows.may_have_missing, whitened=rows.basis is not None))

    def pull(row: Block) -> Array:
        """Return the pull of one `row` as a vector, times the square root of its weight.

        It is the derivative of the M-step in the direction of the row's own statistics, which are
        scaled up to the weight of all the rows. Entries that are not finite count as 0.
        """
        block = jax.tree.map(lambda array: array[None], row)
        weights = jnp.sqrt(block.weights)[None] * statistics.weight
        sums = e_step.finish(e_step.statistics(e_step.infer(block)[1], weights))
        change = jax.jvp(lambda sums: stacked.block_m_step(sums)[0], (statistics.sums,), (sums,))[1]
        vector = ravel_pytree((change, stacked.standardized_change(change)))[0]
        return jnp.where(jnp.isfinite(vector) & (row.weights > 0), vector, 0)

    def of_block(chosen: Array, is_counted: Array) -> tuple[Array, Array]:
        """Return the scatter and the weight of the rows numbered `chosen`, where `is_counted`."""
        block = rows.unpack(jax.tree.map(lambda array: array[chosen], rows.arrays), is_counted)
        pulls = jax.vmap(pull)(block)
        return matmul(pulls.T, pulls[:, pulls.shape[1] // 2 :]), block.weights.sum()

    local_count = count_rows(rows.values) if rows.count is None else rows.count
    chosen = scramble(jnp.arange(_SAMPLE_ROWS, dtype=np.uint32)) % jnp.asarray(
        local_count, np.uint32
    )
    cost = 8 * sum(leaf.size for leaf in jax.tree.leaves(model)) + e_step.cost(rows.width)
    return rows.add_up(sum_blocks(of_block, chosen.astype(np.int32), block_size(4 * cost)))


@light_program
def _spectrum(products: Array, weight: Array) -> Spectrum:
    """Return the spectrum of the `products` from `_scatter`, over rows of this total `weight`.

    The lower half of `products / weight` is the second moment of the standardised pulls, and its
    eigenvalues are the shares. `products @ eigenvector / eigenvalue` has that eigenvector as its
    lower half, and the same change in the model's own units as its upper half. A direction whose
    eigenvalue is only rounding gets zeros and a share of 1, which leaves EM's step along it
    unchanged.
    """
    products = jnp.nan_to_num(products / weight, posinf=0, neginf=0)
    values, vectors = eigh(products[products.shape[1] :])
    is_seen = values > _ROUNDING * jnp.maximum(values[-1], 1)
    directions = jnp.where(is_seen[None], matmul(products, vectors) / values[None], 0)
    return Spectrum(directions, jnp.where(is_seen, values, 1))
