"""The verb `residuals`: where each value lies in its forecast from the positions before.

A pseudo-residual is `z = inverse_normal_cdf(F(x))`, where `F` is the distribution function of that
forecast. Users and `plot/diagnostics.py` call the verb. A model with normal forecasts gives its own
residuals (`HasResiduals`), and this file works out those of an HMM.

`Tails` (`numerics/functions/tails.py`) holds the logarithms of `P(X < x)`, `P(X <= x)`, `P(X > x)`
and `P(X >= x)`. A *part* is one named array of a product's data, or the only array of any other
model.

The fields of `Tails` are `below`, `up_to`, `above` and `down_to`, in that order. A sequence's
*score* is its log-density, and one of -inf leads to a warning.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy import special
from numpy.typing import ArrayLike

from jaxprob.data.containers.row_programs import maps_rows
from jaxprob.data.containers.rows import Rows
from jaxprob.data.reading.sequences import as_list
from jaxprob.markov.series import along_sequences
from jaxprob.models.sequences.hmm.e_step import with_windows
from jaxprob.models.sequences.hmm.model import HMMBase
from jaxprob.numerics.algebra.linalg import einsum
from jaxprob.numerics.columns import is_missing
from jaxprob.numerics.execution.blocks import block_size
from jaxprob.numerics.functions.special import LOG_TWO_PI
from jaxprob.numerics.functions.tails import Tails, mixed
from jaxprob.numerics.lags import held_through_gaps
from jaxprob.numerics.random.draws import hashed_uniforms
from jaxprob.protocol.blocks import Block
from jaxprob.protocol.capabilities import HasResiduals
from jaxprob.protocol.e_step import Form
from jaxprob.protocol.model import Model
from jaxprob.protocol.support import Support
from jaxprob.protocol.validation import checked_model
from jaxprob.protocol.verb import verb
from jaxprob.runtime.errors import checked_key
from jaxprob.runtime.tracing import rearranged
from jaxprob.verbs.covariates import model_at
from jaxprob.verbs.positions import for_each_entry, load_emitted
from jaxprob.verbs.scoring import warn_if_impossible


@verb
def residuals(
    model: Model,
    x: Any,
    *,
    key: Array | None = None,
    covariates: ArrayLike | None = None,
    missing: bool = True,
) -> Any:
    """Return one-step-ahead pseudo-residuals, shaped as `x`, with NaN where a value is not scored.

    If the model is right, those of each column are standard normal and independent over time. It
    may be an `HMM`, a `GatedHMM`, a `StateSpace`, an `Autoregression` or a `GaussianChain`.
    `covariates` are by position, for a model that takes them, and `missing` says whether `x` may
    have gaps.

    A count or a level covers a stretch of probability. With a `key` its residual is drawn from that
    stretch, and is exactly normal. Without one it is the mid-point's, which varies a little less.

    >>> model = jp.HMM([1.0], [[1.0]], jp.Gaussian([[10.0]], [4.0]))
    >>> jp.markov.residuals(model, [14.0, np.nan, 9.0]).round(3).tolist()
    [2.0, nan, -0.5]
    """
    given, model = Block(x, covariates), checked_model(model)
    key = None if key is None else checked_key(key)
    if isinstance(model, HMMBase):

        def work(parts: Block, group: int) -> tuple[Any, Array]:
            """Return the residuals and scores of one `group` of sequences of similar length."""
            return _residuals_of_hmm(
                model, load_emitted(model, parts, missing), key, np.uint32(group)
            )

        return warn_if_impossible(
            *for_each_entry(model, given, work, keeps_lengths=True, missing=missing)
        )
    if not isinstance(model, HasResiduals):
        raise TypeError(
            "markov.residuals needs an HMM, a StateSpace, an Autoregression or a GaussianChain, "
            f"not a {type(model).__name__}"
        )
    errors = along_sequences(model, given, type(model).standardized_residuals, missing)
    if (listed := as_list(x)) is not None:
        return [own.reshape(np.shape(like)) for own, like in zip(errors, listed, strict=True)]
    return rearranged(lambda array: array.reshape(np.shape(x)), errors)


@maps_rows
def _residuals_of_hmm(model: Any, rows: Rows, key: Array | None, group: Any) -> tuple[Any, Array]:
    """Return the residuals `(rows, length, d)` of each part, and the log-density of each sequence.

    The forecast of a position is a mixture of the states' emissions, weighted by the probabilities
    of the states given the earlier positions. With a `key`, the residual of a discrete value is
    drawn from its stretch of probability. `group` numbers this call among those on sequences of
    different lengths, so that each call draws other numbers.

    `rows` holds the sequences, and `rows.map` takes them a block at a time. The `Form` tells the
    E-step whether they may have missing entries.
    """
    e_step, supports = model.lone_e_step(Form(rows.may_have_missing)), model.data_support()

    def of_position(earlier: Array, is_first: Array, row: Any, covariates: Array | None) -> Any:
        """Return the `Tails` of one position's forecast, at its values `row`.

        `earlier` `(states,)` is the filtered distribution of the position before, and is ignored at
        the first. `model_at` gives the plain HMM at the position's `covariates`, and `mixed`
        averages the states' tails.
        """
        local: Any = model if covariates is None else model_at(model, covariates)
        weights = jnp.where(is_first, local.initial, einsum("i,ij->j", earlier, local.transition))
        return mixed(weights, jax.vmap(lambda state: state.log_tails(row))(local.emissions))

    def of_block(block: Block, index: Array) -> tuple[Any, Array]:
        """Filter a block of sequences, and return their residuals and their log-densities.

        Missing covariates take their last known values, and emissions with lags get the earlier
        positions beside each. `index` numbers the block, so that each draws other numbers.
        """
        filtered, scores = e_step.filtered(block)
        is_first = jnp.broadcast_to(jnp.arange(filtered.shape[1]) == 0, filtered.shape[:2])
        held = None if block.covariates is None else held_through_gaps(block.covariates)
        values = with_windows(block, supports).values
        tails = jax.vmap(jax.vmap(of_position))(jnp.roll(filtered, 1, 1), is_first, values, held)
        places = iter(range(len(rows.supports)))

        def of_part(_: Support, part: Array, sides: Tails) -> Array:
            """Turn one part's tails into normal scores, with NaN for its missing values.

            `share` is how far through a discrete value's probability to go: half, or a uniform draw
            whose key differs by group, device, block and part. `places` counts the parts.
            """
            share: Any = 0.5
            if key is not None:
                seeds = group, rows.first_row + index, next(places)
                share = _uniforms(jax.tree.reduce(jax.random.fold_in, seeds, key), part.shape)
            return jnp.where(is_missing(part), jnp.nan, _normal_score(sides, share))

        return jax.tree.map(of_part, supports, block.values, tails), scores

    return rows.map(of_block, block_size(16 * e_step.cost(rows.width)))


def _uniforms(key: Array, shape: tuple[int, ...]) -> Array:
    """Return uniform numbers of this `shape`, `(rows, length, d)`.

    Each depends only on the key and its own row, position and column, so padding the sequences
    changes none.

    They place the residuals of discrete values within their stretches of probability.
    """
    rows, length, d = shape
    keys = jax.vmap(partial(jax.random.fold_in, key))(jnp.arange(rows))
    numbers = jnp.arange(length * d, dtype=jnp.uint32)
    return jax.vmap(hashed_uniforms, (0, None))(keys, numbers).reshape(shape)


def _normal_score(sides: Tails, share: Array | float) -> Array:
    """Return the normal quantile at that `share` of the way through a value's own probability.

    `sides` holds the value's `Tails`. The result is the quantile of
    `(1 - share) P(X < x) + share P(X <= x)`, whose two probabilities differ only for a discrete
    value. It works from the logarithm of the nearer tail, so it is accurate however far out the
    value is.
    """
    toward, back = jnp.log(share), jnp.log1p(-share)
    lower = jnp.logaddexp(sides.below + back, sides.up_to + toward)
    upper = jnp.logaddexp(sides.down_to + back, sides.above + toward)
    log, log_tiny = jnp.minimum(lower, upper), math.log(jnp.finfo(lower.dtype).tiny)
    # A value on the very end of its range, such as a wait of 0, still gets a finite score.
    log = jnp.where(log == -jnp.inf, log_tiny, log)
    # Where the probability `p` would underflow, iterate the normal tail's asymptotic series:
    # z**2 = -2 log(p) - log(2 pi) - log(z**2) - 2 / z**2 + 5 / z**4.
    is_far = log < log_tiny + 1
    leading = square = -2 * jnp.where(is_far, log, log_tiny) - LOG_TWO_PI
    for _ in range(3):
        square = leading - jnp.log(square) - (2 - 5 / square) / square
    size = jnp.where(is_far, jnp.sqrt(square), -special.ndtri(jnp.exp(jnp.where(is_far, -1, log))))
    return jnp.where(lower < upper, -size, size)
