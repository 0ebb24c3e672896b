"""The verbs `log_prob`, `posterior` and `predict`, which score and classify rows.

Users call them, as do `sklearn/`, `plot/`, `summaries/` and `testing/`. A row's *score* is its
log-density. It is -inf if the model could not have made the row, and NaN if the arithmetic failed.
`posterior`, `predict`, `impute` and some verbs of `markov/` check the scores with
`warn_if_impossible`. A *class* is a component of a mixture, or a state of an HMM.

The functions that are applied to each block of rows are defined at the top level, because compiled
programs are cached by the function that they are given.
"""

from typing import Any

import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxprob.data.containers.padding import with_padded_rows
from jaxprob.data.reading.loading import load_rows
from jaxprob.fitting.loop.passes import for_each_row
from jaxprob.fitting.reporting import log_density
from jaxprob.numerics.constraints.requirements import PRECISION_ADVICE
from jaxprob.protocol.blocks import Block
from jaxprob.protocol.e_step import EStep
from jaxprob.protocol.model import Model
from jaxprob.protocol.validation import checked_distribution
from jaxprob.protocol.verb import verb
from jaxprob.runtime.errors import DataWarning, warn
from jaxprob.runtime.tracing import at_once, in_place, is_readable
from jaxprob.runtime.types import DataLike
from jaxprob.verbs.positions import for_each_class


@verb
def log_prob(
    model: Model, x: DataLike, *, covariates: ArrayLike | None = None, missing: bool = True
) -> Array:
    """Return `(n,)`: the log-density of the observed entries of each row of `x` `(n, d)`.

    For a chain or an `HMM`, a row is a whole sequence.

    >>> scores = jp.log_prob(jp.Gaussian([0.0, 0.0], np.eye(2)), [[0.0, 0.0], [0.0, np.nan]])
    >>> [round(score, 3) for score in scores.tolist()]
    [-1.838, -0.919]
    """
    given = Block(x, covariates)
    model = checked_distribution(model)
    rows = load_rows(model, given, missing=missing)
    return _checked_scores(for_each_row(with_padded_rows(model), rows, log_density))


@verb
def posterior(
    model: Model, x: DataLike, *, covariates: ArrayLike | None = None, missing: bool = True
) -> Any:
    """Return `(n, k)`: the probability that each row of `x` `(n, d)` came from each component.

    A row that no component could have made gets equal probabilities, and a warning.

    An `HMM` gives those of its states at each position, given the whole sequence:
    `(n, length, states)`, a list for a list, and `(length, states)` for a 1-D array. A sequence
    that it could not have made gets NaN, and a warning.

    >>> jp.posterior(jp.Mixture([0.5, 0.5], jp.Bernoulli([[0.25], [0.75]])), [1]).round(2)
    Array([[0.25, 0.75]], dtype=float32)
    """
    given = Block(x, covariates)
    model = _checked_mixture(model, "posterior")
    return warn_if_impossible(*for_each_class(model, given, _posterior, missing))


def _posterior(e_step: EStep, block: Block) -> tuple[Array, Array]:
    """Return the probabilities of the classes for a block of rows, and the rows' scores `(rows,)`.

    The probabilities are `(rows, classes)`, or for an HMM `(rows, length, classes)`. `posterior`
    applies this to each block, with the model's `e_step`.
    """
    return e_step.classify(block)


@verb
def predict(
    model: Model, x: DataLike, *, covariates: ArrayLike | None = None, missing: bool = True
) -> Any:
    """Return `(n,)`: the likeliest component of a mixture for each row of `x` `(n, d)`.

    An `HMM` gives the likeliest path of states, by Viterbi's algorithm: `(n, length)`, or as
    `posterior` has it. A sequence that it could not have made gets -1, and a warning.

    >>> jp.predict(jp.Mixture([0.5, 0.5], jp.Poisson([[1.0], [9.0]])), [0, 12])
    Array([0, 1], dtype=int32)
    """
    given = Block(x, covariates)
    model = _checked_mixture(model, "predict")
    return warn_if_impossible(*for_each_class(model, given, _likeliest, missing))


def _likeliest(e_step: EStep, block: Block) -> tuple[Array, Array]:
    """Return the likeliest classes for a block of rows, and the rows' scores.

    The classes are `(rows,)`, or for an HMM the likeliest paths `(rows, length)`. `predict` applies
    this to each block, with the model's `e_step`.
    """
    return e_step.likeliest_classes(block)


def _may_be_unsound(scores: Array) -> bool:
    """Return whether any score is NaN or -inf. Scores that cannot be read, as under `jit`, pass.

    Only their minimum is copied to the host, so sound scores stay on their device. The checks call
    this first, and read all the scores only if it is true.
    """
    return is_readable(scores) and not float(at_once(np.min, in_place(scores))) > -np.inf


def _checked_scores(scores: Array) -> Array:
    """Return `scores`, or raise if one that can be read is NaN.

    The rows and the model have been validated, so a NaN means that the working precision is too
    low.
    """
    if _may_be_unsound(scores) and np.isnan(values := np.asarray(scores)).any():
        raise ValueError(
            f"row {np.isnan(values).argmax()} of x cannot be scored in {values.dtype}: the model "
            f"is too near singular, or the row too far from it; {PRECISION_ADVICE}"
        )
    return scores


def warn_if_impossible(result: Any, scores: Array) -> Any:
    """Return `result`, after a warning if any of the rows' `scores` `(n,)` is -inf. NaN raises.

    `result` is whatever a verb has inferred for those rows, which means nothing for an impossible
    one.
    """
    if _may_be_unsound(scores) and len(
        rows := np.flatnonzero(np.asarray(_checked_scores(scores)) == -np.inf)
    ):
        warn(
            f"{len(rows):,} row(s) of x, such as row {rows[0]}, have probability zero under the "
            "model, so what is inferred for them means nothing: check them with log_prob, or fit "
            "with a pseudocount",
            DataWarning,
        )
    return result


def _checked_mixture(model: Model, caller: str) -> Model:
    """Return the checked `model`, or raise in the name of `caller` if it has no classes.

    `posterior` and `predict` begin with this, since only a mixture or an HMM has classes to infer.
    `caller` is the verb's name.
    """
    model = checked_distribution(model)
    if model.class_count() is None:
        raise ValueError(
            f"{caller} needs a Mixture or an HMM, and a {type(model).__name__} has no components"
        )
    return model
