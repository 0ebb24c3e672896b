"""Covariates without responses, and the plain model that a row of them gives."""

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
    """Validated floats `(n, p)` or `(n, length, p)`."""
    if support.shape.is_emitted:
        covariates = unpacked(read_values(support, covariates, "covariates"))
        covariates = covariates[None] if covariates.ndim == 2 else covariates
    rows = load_rows(support, Block(covariates), name="covariates", pad=False)
    return rows.decode(rows.parts).values


def rows_of_covariates(model: Model, covariates: Any) -> Array | None:
    """`(n, p)`; `None` for a model that takes none."""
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
    """At one row `(p,)`."""
    return map_models(lambda part: part.at_covariates(covariates), model, only=LinearInCovariates)
