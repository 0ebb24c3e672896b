"""How large the classes of a model are on some data, and how certain.

A *class* is a component of a mixture, which a whole row belongs to, or a state of an HMM, which one
position of a sequence belongs to. `verbs/selection/select.py` and `summaries/statistics.py` put
these figures in their tables.

A `Classification` holds the `sizes`, which are the expected weight in each class, and the `doubt`,
which is the mean entropy of a row's or a position's posterior, in nats.
"""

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
from jaxprob.protocol.posteriors import predictive


class Classification(NamedTuple):
    """A summary of the posterior probabilities of the classes, over a whole data set."""

    sizes: np.ndarray  # (classes,): the expected weight of the rows, or positions, in each class
    doubt: float  # the weighted mean of the entropy of each one's posterior, in nats

    def entropy(self, classes: int) -> float:
        """Return the relative entropy `1 - doubt / log(classes)`, or NaN for a single class.

        `classes` counts the model's real classes, without any spare ones. The result is 1 if the
        class of every row is certain, and 0 if every posterior is uniform.
        """
        return 1 - self.doubt / math.log(classes) if classes > 1 else math.nan


def classification(model: Model, rows: Rows) -> Classification:
    """Return the sizes and the doubt of the classes of `model`, on `rows` that are not traced.

    Padding, and rows in which nothing is observed, count for nothing.
    """
    sizes, total_entropy = (np.asarray(total, float) for total in _totals(predictive(model), rows))
    return Classification(sizes, float(total_entropy / sizes.sum()) if sizes.any() else math.nan)


@reduces_rows
def _totals(model: Model, rows: Rows) -> tuple[Array, Array]:
    """Return the weighted sums of the posteriors `(classes,)`, and of their entropies.

    A sequence that the model could not have made has a posterior of NaN, and adds nothing.
    `classification` turns these into the sizes and the doubt. `class_weights` gives the weight of
    each row, or of each position of an HMM's sequences.
    """
    e_step = model.lone_e_step(Form(missing=rows.may_have_missing))

    def of_block(block: Block) -> tuple[Array, Array]:
        """Return the two sums over one block, in which each position of an HMM counts as a row."""
        posterior, weights = e_step.classify(block)[0], e_step.class_weights(block)
        posterior = jnp.nan_to_num(posterior).reshape(weights.size, -1)
        weighted = posterior * weights.reshape(-1, 1)
        return weighted.sum(0), -(weighted * safe_log(posterior, 0)).sum()

    return rows.total(of_block, e_step.block_rows(rows.width))
