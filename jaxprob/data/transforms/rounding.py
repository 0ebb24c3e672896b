"""What the working precision costs a model whose covariates lie far from zero.

The cube of a temperature in kelvin tells what its square does not only in its last few digits. The
rounding of such a covariate is noise in every prediction, which no fit can take out.
`fitting/units.py` measures it at the end of a fit, to decide on the status `ROUNDED`.

`Rescored` holds the `log_likelihood` of the rows, their total `weight`, and `last_bit`: the nats
that are lost if each covariate has one bit fewer.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxprob.data.containers.row_programs import reduces_rows
from jaxprob.data.containers.rows import Rows
from jaxprob.protocol.blocks import Block
from jaxprob.protocol.e_step import Form
from jaxprob.protocol.model import Model

# Dropping one more bit of a number adds this many times the variance that its rounding added.
_LAST_BIT_FACTOR = 6
# What rounding gains or loses by chance is taken to be within this many standard deviations.
_DEVIATIONS = 2.5


class Rescored(NamedTuple):
    """The score of a fitted model in the user's units. Its fields add over blocks of rows."""

    log_likelihood: Array
    weight: Array  # the total weight of the rows
    last_bit: Array | float = 0.0  # the nats that are lost if each covariate has one bit fewer

    @property
    def uncertainty(self) -> Array:
        """How far the log-likelihood may be from that of the covariates before their rounding.

        `loss` is what that rounding costs on average, which is a fixed share of the cost of one
        more bit. Noise in the predictions that costs so much gives the log-likelihood a variance of
        `2 * loss`. The result is the loss plus a few of those standard deviations. A fit adds it to
        what converting its model lost, before it decides on the status.
        """
        loss = jnp.maximum(self.last_bit, 0) / _LAST_BIT_FACTOR
        return loss + _DEVIATIONS * jnp.sqrt(2 * loss)


@reduces_rows
def score_with_last_bit(model: Model, rows: Rows) -> Rescored:
    """Score `rows`, and measure how much the score depends on the last bit of the covariates.

    They may have been rounded before they came, so their true values are unknown, and dropping one
    more bit stands in for that. It costs nothing where floats hold them exactly, as they do a year
    and its square. The change is made in both directions, so that its effect by chance cancels.

    `lone_e_step` is the model's E-step, and its `Form` says only whether values may be missing.
    `infer` gives the log-densities `(1, rows)` first.
    """
    e_step = model.lone_e_step(Form(rows.may_have_missing))

    def of_block(block: Block) -> Rescored:
        """Score a block as it is, with the last bit dropped, and moved as far the other way."""
        limits = jnp.finfo(block.covariates.dtype)
        shorter = lax.reduce_precision(block.covariates, limits.nexp, limits.nmant - 1)

        def scores(sign: Array) -> Array:
            """Return the rows' weighted log-densities, with the covariates moved by `sign`.

            A `sign` of 0 leaves them, 1 drops their last bit, and -1 makes the opposite change.
            """
            covariates = block.covariates + sign * (shorter - block.covariates)
            found = e_step.infer(block._replace(covariates=covariates))[0][0]
            return jnp.where(block.weights > 0, block.weights * found, 0)

        held, up, down = lax.map(scores, jnp.array([0, 1, -1], limits.dtype))
        return Rescored(held.sum(), block.weights.sum(), (held - (up + down) / 2).sum())

    return rows.total(of_block, e_step.block_rows(rows.width), rows.may_have_missing)
