"""How large a model's classes are on some data, and how certain."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.data.containers.row_programs import reduces_rows
from jaxprob.data.containers.rows import Rows
from jaxprob.numerics.functions.logspace import safe_log
from jaxprob.protocol.blocks import Block
from jaxprob.protocol.e_step import Form
from jaxprob.protocol.model import Model


class Classification(NamedTuple):
    sizes: np.ndarray  # (k,): the expected weight of the rows in each, or of the positions
    doubt: float  # the mean entropy of their posteriors

    def entropy(self, classes: int) -> float:
        """The relative entropy: 1 if every row's class is certain, and 0 if none is at all."""
        return 1 - self.doubt / math.log(classes) if classes > 1 else math.nan


def classification(model: Model, rows: Rows) -> Classification:
    """Of concrete rows. Those with nothing observed, and padding, count for nothing."""
    sizes, doubt = (np.asarray(total, float) for total in _totals(model, rows))
    return Classification(sizes, float(doubt / sizes.sum()) if sizes.any() else math.nan)


@reduces_rows
def _totals(model: Model, rows: Rows) -> tuple[Array, Array]:
    e_step = model.lone_e_step(Form(missing=rows.may_have_missing))

    def of_block(block: Block) -> tuple[Array, Array]:
        shares, weights = e_step.classify(block)[0], e_step.class_weights(block)
        shares = jnp.nan_to_num(shares).reshape(weights.size, -1)
        weighted = shares * weights.reshape(-1, 1)
        return weighted.sum(0), -(weighted * safe_log(shares, 0)).sum()

    return rows.total(of_block, e_step.block_rows(rows.width))
