"""The curvature that EM cannot see, from the scatter of the rows' scores.

A row's pull on the next model is its score, in the units of a step of EM. Where the pulls hardly
vary in some direction, the rows tell little of it, and EM crawls along it. Dividing a step by their
covariance gives that of Fisher's scoring, and the gain that is left.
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

# With fewer rows, further steps cost less. With more entries in the model, the scatter costs more.
_FEWEST_ROWS, _MOST_ENTRIES = 2**16, 768
_SAMPLE_ROWS, _SHORTEST_PERIOD = 8192, 4
# Beside the information of a row with nothing hidden: less is rounding; and this much is added.
_ROUNDING, _RIDGE = 3e-6, 1e-5


class Spectrum(NamedTuple):
    """The share of the information that the rows hold, along each of its principal directions."""

    directions: Array  # (vector, directions). Those that no row moves are zeros
    shares: Array

    def scored(self, gradient: Array, damping: Array | float = _RIDGE) -> Array:
        """The step of scoring, at most `1 / damping` times as long as EM's."""
        size = len(self.shares)
        factors = (1 + damping) / (self.shares + jnp.maximum(damping, _RIDGE)) - 1
        along = matmul(gradient[size:], self.directions[size:])
        return gradient + matmul(self.directions, factors * along)


class Scoring(NamedTuple):
    data: Data

    @classmethod
    def of(cls, data: Data) -> "Scoring | None":
        """For a table that is long enough."""
        return cls(data) if is_table(data.layouts) and data.known_size >= _FEWEST_ROWS else None

    def suits(self, entries: int) -> bool:
        return entries <= _MOST_ENTRIES

    def period(self, entries: int) -> int:
        """So many passes take about twice as long as `spectrum` does."""
        size = self.data.capacity
        return max(
            3 * _SAMPLE_ROWS * entries * (entries + 128) // (size * (entries + 256)),
            _SHORTEST_PERIOD,
        )

    def spectrum(self, model: Model, statistics: Statistics) -> Spectrum:
        """At `model`, whose pass gave `statistics`."""
        return _spectrum(*self.data.sum(lambda rows: _scatter(model, statistics, rows)))


@reduces_rows
def _scatter(model: Model, statistics: Statistics, rows: Rows) -> tuple[Array, Array]:
    """The products of some rows' pulls, as vectors, with their standardised forms; and a weight."""
    stacked = stack(model)
    e_step = stacked.block_e_step(Form(rows.may_have_missing, whitened=rows.basis is not None))

    def pull(row: Block) -> Array:
        block = jax.tree.map(lambda array: array[None], row)
        weights = jnp.sqrt(block.weights)[None] * statistics.weight
        sums = e_step.finish(e_step.statistics(e_step.infer(block)[1], weights))
        change = jax.jvp(lambda sums: stacked.block_m_step(sums)[0], (statistics.sums,), (sums,))[1]
        vector = ravel_pytree((change, stacked.standardized_change(change)))[0]
        return jnp.where(jnp.isfinite(vector) & (row.weights > 0), vector, 0)

    def of_block(chosen: Array, is_new: Array) -> tuple[Array, Array]:
        block = rows.unpack(jax.tree.map(lambda array: array[chosen], rows.arrays), is_new)
        pulls = jax.vmap(pull)(block)
        return matmul(pulls.T, pulls[:, pulls.shape[1] // 2 :]), block.weights.sum()

    here = count_rows(rows.values) if rows.count is None else rows.count
    chosen = scramble(jnp.arange(_SAMPLE_ROWS, dtype=np.uint32)) % jnp.asarray(here, np.uint32)
    cost = 8 * sum(leaf.size for leaf in jax.tree.leaves(model)) + e_step.cost(rows.width)
    return rows.add_up(sum_blocks(of_block, chosen.astype(np.int32), block_size(4 * cost)))


@light_program
def _spectrum(products: Array, weight: Array) -> Spectrum:
    products = jnp.nan_to_num(products / weight, posinf=0, neginf=0)
    values, vectors = eigh(products[products.shape[1] :])
    is_seen = values > _ROUNDING * jnp.maximum(values[-1], 1)
    directions = jnp.where(is_seen[None], matmul(products, vectors) / values[None], 0)
    return Spectrum(directions, jnp.where(is_seen, values, 1))
