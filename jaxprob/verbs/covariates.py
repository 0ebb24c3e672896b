"""Reading covariates that come without responses, and fixing a model at one row of them.

A regression, or a mixture or an HMM with a gate, depends on `p` covariates. At one row of them it
is an ordinary model, which has a mean and can be conditioned. The callers are `sampling.py`,
`moments.py` and `columns.py` in `verbs/`, and some files of `markov/` and `plot/`. A `Support`
(`protocol/support.py`) describes the covariates that a model takes.
"""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxprob.data.reading.arrays import data_support, read_values
from jaxprob.data.reading.conversion import read_array
from jaxprob.data.reading.loading import load_rows
from jaxprob.data.reading.sequences import unpacked
from jaxprob.protocol.blocks import Block
from jaxprob.protocol.capabilities import LinearInCovariates
from jaxprob.protocol.model import Model, map_models
from jaxprob.protocol.support import Support
from jaxprob.runtime.programs import program


def load_covariates(support: Support, covariates: Any) -> Array:
    """Validate `covariates`, and return them as floats `(n, p)` with no padding rows.

    The emissions of an HMM take covariates at each position, so the result is then
    `(n, length, p)`, and a 2-D array stands for one sequence. `sample` and `rows_of_covariates`
    read the user's covariates by this.
    """
    if support.shape.is_emitted:
        covariates = unpacked(read_values(support, covariates, "covariates"))
        covariates = covariates[None] if covariates.ndim == 2 else covariates
    rows = load_rows(support, Block(covariates), name="covariates", pad=False)
    return rows.decode(rows.parts).values


def rows_of_covariates(model: Model, covariates: Any) -> Array | None:
    """Return `covariates` as a validated table `(n, p)`, or `None` if `model` takes none.

    A scalar is one row, and so is a vector `(p,)` when `p > 1`. The result is a table even for an
    HMM. It raises if the model needs covariates and gets none, or gets some that it does not take.
    The callers fix the model at each row. Any `offsets` are covariates whose coefficient is fixed
    at 1.
    """
    support = data_support(model, Block(None, covariates)).covariates
    if support is None:
        return None
    count = support.columns
    covariates = read_array(covariates, "covariates")
    is_one_row = (count > 1 and covariates.shape == (count,)) or not covariates.ndim
    table = jnp.reshape(covariates, (1, -1)) if is_one_row else covariates
    return load_covariates(replace(Support.of_covariates(count), offsets=support.offsets), table)


@program
def model_at(model: Model, covariates: Array) -> Model:
    """Return the model without covariates that `model` is at one row `(p,)` of them.

    Every regression or gate inside the model, which is `LinearInCovariates`, is replaced by what it
    predicts there.
    """
    return map_models(lambda inner: inner.at_covariates(covariates), model, only=LinearInCovariates)
