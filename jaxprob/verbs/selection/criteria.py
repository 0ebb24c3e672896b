"""Information criteria, which weigh a model's likelihood against its size. Lower is better.

Each criterion is a penalty on the number of parameters, less twice a log-likelihood. Users and
`sklearn/` call the verbs. `verbs/selection/select.py` and `summaries/statistics.py` have loaded
their rows already, and call `penalty` and `total_score`.

A `criterion` is `"aic"`, `"bic"` or `"icl"`. `given` is the user's data before it is read, and
`missing` is the option that allows gaps in it.
"""

import math

import jax
from jax import Array
from numpy.typing import ArrayLike

from jaxprob.data.containers.counts import observation_count
from jaxprob.data.containers.rows import Rows
from jaxprob.data.reading.loading import load_rows
from jaxprob.fitting.loop.passes import expect, predictive_log_likelihood
from jaxprob.protocol.blocks import Block
from jaxprob.protocol.e_step import Hard
from jaxprob.protocol.model import Model
from jaxprob.protocol.parameters.restriction import count_free_parameters
from jaxprob.protocol.posteriors import holds_posterior
from jaxprob.protocol.results.fit import Fit
from jaxprob.protocol.validation import checked_model
from jaxprob.protocol.verb import verb
from jaxprob.runtime.tracing import certainly, namespace, on_host
from jaxprob.runtime.types import AnyArray, DataLike, Number


@verb
def parameter_count(model: Model | Fit) -> float:
    """Return the number of free parameters, or NaN for a `KDE` or a `BayesianMixture`.

    Given a `Fit`, this and the criteria leave out the entries that it held `fixed`.

    >>> jp.parameter_count(jp.Gaussian([0.0, 0.0], np.eye(2)))
    5
    """
    return count_free_parameters(_checked(model), model.fixed if isinstance(model, Fit) else None)


@verb
def bic(
    model: Model | Fit,
    x: DataLike,
    *,
    weights: ArrayLike | None = None,
    labels: ArrayLike | None = None,
    covariates: ArrayLike | None = None,
    missing: bool = True,
) -> Array:
    """Return `p log n - 2 log L`, for `p` parameters and observations `x` of total weight `n`.

    A row with nothing observed is no observation. A sequence has one for each observed position.

    >>> round(float(jp.bic(jp.Poisson([1.0]), [0, 0])), 3)
    4.693
    """
    given = Block(x, covariates, weights=weights, labels=labels)
    return _score("bic", model, given, missing)


@verb
def aic(
    model: Model | Fit,
    x: DataLike,
    *,
    weights: ArrayLike | None = None,
    labels: ArrayLike | None = None,
    covariates: ArrayLike | None = None,
    missing: bool = True,
) -> Array:
    """Return `2 p - 2 log L`, for `p` parameters and rows `x`.

    >>> float(jp.aic(jp.Poisson([1.0]), [0, 0]))
    6.0
    """
    given = Block(x, covariates, weights=weights, labels=labels)
    return _score("aic", model, given, missing)


@verb
def icl(
    model: Model | Fit,
    x: DataLike,
    *,
    weights: ArrayLike | None = None,
    labels: ArrayLike | None = None,
    covariates: ArrayLike | None = None,
    missing: bool = True,
) -> Array:
    """Return `bic` with each row in its likeliest component, which favours distinct components.

    The more the components overlap, the more it exceeds `bic`.

    >>> twins = jp.Mixture([0.5, 0.5], jp.Poisson([[1.0], [1.0]]))
    >>> bool(jp.icl(twins, [0, 2]) > jp.bic(twins, [0, 2]))
    True
    """
    given = Block(x, covariates, weights=weights, labels=labels)
    return _score("icl", model, given, missing)


def _checked(model: Model | Fit) -> Model:
    """Return the checked model that a verb was given, by itself or inside its `Fit`."""
    return checked_model(model.model if isinstance(model, Fit) else model)


def require_parameters(model: Model) -> None:
    """Refuse a model whose size cannot be counted, such as a `KDE`.

    The criteria and the standard errors both need a definite number of parameters.
    """
    if math.isnan(parameter_count(model)):
        raise ValueError(
            f"a {type(model).__name__} has no count of parameters: compare it by held-out "
            "likelihood, as select(..., criterion='held_out') does"
        )


def penalty(criterion: str, parameters: float, rows: Rows) -> Number:
    """Return what a criterion adds to -2 times the log-likelihood, for `p` parameters.

    That is `2 p` for `"aic"`, and otherwise `p log n`, where `n` is the weight of the observations.
    For `"adjusted_bic"`, `n` is replaced by `(n + 2) / 24`.
    """
    if criterion == "aic":
        return 2 * parameters
    count = observation_count(rows)
    if certainly(count == 0):
        raise ValueError("x has no observed entry")
    size = (count + 2) / 24 if criterion == "adjusted_bic" else count
    return parameters * namespace(count).log(size)


def _score(criterion: str, given_model: Model | Fit, given: Block, missing: bool) -> Array:
    """Check the model, load the data `given`, and return its `"aic"`, `"bic"` or `"icl"`.

    The three verbs share this body. Only ICL scores each row jointly with its likeliest component.
    A model whose parameters cannot be counted is refused.
    """
    model = _checked(given_model)
    require_parameters(model)
    rows = load_rows(model, given, by_row=False, missing=missing)
    total = total_score(model, rows, classified=criterion == "icl")
    return jax.device_put(penalty(criterion, parameter_count(given_model), rows) - 2 * total)


def total_score(model: Model, rows: Rows, classified: bool = False) -> AnyArray:
    """Return the weighted total of the rows' log-likelihoods, or NaN if traced rows are invalid.

    If `classified`, each row is scored jointly with its likeliest component, as ICL asks, and not
    summed over the components. `Hard(components=True)` asks the E-step for that.
    """
    if holds_posterior(model):
        return on_host(rows.unless_invalid(predictive_log_likelihood(model, rows)))
    totals = expect(model, rows, Hard(components=classified))[0]
    return on_host(rows.unless_invalid(totals.log_likelihood))
