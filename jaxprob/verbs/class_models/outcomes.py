"""The verb `relate`: the mean of an outside variable in each class of a mixture.

The classes are hidden, and the means of the rows that are assigned to each would lie too close
together, since some rows are assigned wrongly. The method of Bolck, Croon and Hagenaars (BCH)
undoes that by the inverse of the table of true against assigned classes. Here each row is assigned
in proportion to its posterior `p` `(k,)`. That table is then `sum(outer(p, p))`, and the corrected
means are the least-squares coefficients of the outcome on `p`. Their covariance is the sandwich of
that regression, which allows for the table being estimated too.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammaincc
from numpy.typing import ArrayLike

from jaxprob.data.containers.counts import counted_weights
from jaxprob.data.containers.rows import Rows
from jaxprob.data.reading.conversion import read_array
from jaxprob.data.reading.loading import load_rows
from jaxprob.numerics.algebra.linalg import diagonal, factor_of, matmul, outer
from jaxprob.numerics.functions.logspace import ratio
from jaxprob.numerics.units import unit_of
from jaxprob.protocol.blocks import Block
from jaxprob.protocol.e_step import Form
from jaxprob.protocol.model import Model
from jaxprob.protocol.posteriors import predictive
from jaxprob.protocol.results.fit import Fit
from jaxprob.protocol.verb import verb
from jaxprob.runtime.programs import program
from jaxprob.runtime.tracing import is_readable, namespace
from jaxprob.runtime.types import DataLike
from jaxprob.verbs.class_models.arguments import checked_class_model

# A class has a mean only if its posteriors add up to this many rows that have an outcome.
_FEWEST_ROWS = 0.5


class Relation(NamedTuple):
    """What `relate` returns. A class that has no row with an outcome gets NaN.

    Attributes:
        means, standard_errors: `(k,)`, those of the outcome in each class.
        p_value: that of Wald's test that all the means are equal.
        covariance: `(k, k)`, that of the means, for comparisons of your own.

    >>> model = jp.Mixture([0.5, 0.5], jp.Poisson([[1.0], [50.0]]))
    >>> jp.relate(model, [0, 2, 49, 51], [1.0, 3.0, 10.0, 12.0]).standard_errors.shape
    (2,)
    """

    means: Array
    standard_errors: Array
    p_value: Array
    covariance: Array


@verb
def relate(
    model: Model | Fit,
    x: DataLike,
    outcome: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    labels: ArrayLike | None = None,
    covariates: ArrayLike | None = None,
    missing: bool = True,
) -> Relation:
    """Return the mean of `outcome` in each class, corrected for rows that are misclassified.

    The outcome does not change the classes. It must depend on `x` and any covariates only through
    the class. The errors take the model as known, so they are a little small if its classes are
    hard to tell apart.

    Args:
        model: a mixture, or its `Fit`.
        x: as in `fit`, as are `labels` and `covariates`.
        outcome: `(n,)`, numbers or flags, with NaN where it is missing. The means of flags are
            probabilities.
        weights: as in `standard_errors`, counts of rows if they are whole, and otherwise sampling
            weights.

    >>> model = jp.Mixture([0.5, 0.5], jp.Poisson([[1.0], [50.0]]))
    >>> jp.relate(model, [0, 2, 49, 51], [1.0, 3.0, 10.0, 12.0]).means.round(2).tolist()
    [2.0, 11.0]
    """
    checked = predictive(checked_class_model(model, "relate"))
    given = Block(x, covariates, weights=weights, labels=labels)
    rows, values = load_rows(checked, given, missing=missing), read_array(outcome, "outcome")
    if values.shape not in ((len(rows),), (len(rows), 1)):
        raise ValueError(f"outcome must have shape ({len(rows)},), like x, and not {values.shape}")
    values, origin = values.ravel(), 0.0
    if is_readable(values):
        values = np.asarray(values, float)
        if np.isnan(values).all() or np.isinf(values).any():
            raise ValueError("outcome must hold some finite numbers, with NaN for those it lacks")
        # It is centred while it still has all its digits.
        origin = float(np.nanmean(values))
    posteriors, counted = _classified(checked, rows.require_one_device("relate"))
    padded = namespace(values).pad(values - origin, (0, len(counted) - len(values)))
    found = _related(posteriors, counted, padded.astype(counted.dtype))
    return rows.unless_invalid(found._replace(means=found.means + origin))


@program
def _classified(model: Model, rows: Rows) -> tuple[Array, Array]:
    """Return the posteriors `(capacity, k)` and the weights `(capacity,)` of the stored `rows`.

    Padding, and a row with nothing observed, have no weight.
    """
    e_step, weights = model.lone_e_step(Form(rows.may_have_missing)), counted_weights(rows)
    size = e_step.block_rows(rows.width)
    posteriors = rows.map(lambda block, _: e_step.classify(block)[0], size)
    if rows.labels is not None:
        is_named = rows.labels == jnp.arange(posteriors.shape[1])[None]
        posteriors = jnp.where(rows.labels >= 0, is_named, posteriors)
    return jnp.where(weights[:, None] > 0, posteriors, 0), weights


def _inverse(matrix: Array, is_kept: Array) -> Array:
    """Return the inverse of `matrix` `(k, k)` among the classes `is_kept`, with zeros elsewhere."""
    scale = jnp.where(is_kept, jax.lax.rsqrt(diagonal(matrix)), 0)
    factor = factor_of(matrix * outer(scale, scale) + jnp.diag(~is_kept)) * scale[None]
    return matmul(factor.T, factor)


@program
def _related(posteriors: Array, weights: Array, outcome: Array) -> Relation:
    """Regress `outcome` `(n,)` on the `posteriors` `(n, k)`, and test that the means are equal."""
    is_sampled = (weights % 1).any()
    weights = jnp.where(jnp.isnan(outcome), 0, weights)
    outcome = jnp.where(weights > 0, outcome, 0)
    center = ratio((weights * outcome).sum(), weights.sum())
    unit = unit_of(jnp.where(weights > 0, abs(outcome - center), 0).max())
    outcome = (outcome - center) / unit

    copies = jnp.where(is_sampled, weights > 0, weights)
    is_kept = matmul(copies, posteriors) > _FEWEST_ROWS
    weighted = posteriors.T * weights[None]
    inverse = _inverse(matmul(weighted, posteriors), is_kept)
    means = matmul(inverse, matmul(weighted, outcome))
    # Each row's pull on the means. Whole weights are copies, and each copy pulls on its own.
    pulls = matmul(inverse, posteriors.T) * (outcome - matmul(posteriors, means))[None]
    covariance = matmul(pulls * jnp.where(is_sampled, weights**2, weights)[None], pulls.T)

    # Wald's statistic is the distance of the means from the nearest that are all equal.
    precision = _inverse(covariance, is_kept)
    deviations = means - matmul(precision, means).sum() / precision.sum()
    statistic = (deviations * matmul(precision, deviations)).sum()
    known = jnp.where(is_kept, unit, jnp.nan)
    return Relation(
        means=center + means * known,
        standard_errors=jnp.sqrt(diagonal(covariance)) * known,
        p_value=jnp.where(
            is_kept.sum() > 1, gammaincc((is_kept.sum() - 1) / 2, statistic / 2), jnp.nan
        ),
        covariance=covariance * outer(known, known),
    )
