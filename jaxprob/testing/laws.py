"""`jaxprob.testing.check_family`, and the laws that need no integral.

A *law* is something that holds for every EM family. Each is a function of a `Subject`
(`testing/subject.py`), and raises if it is broken. `_LAWS`, at the end, states them all in words.
Two of them are in `testing/integrals.py`.

A subject holds the `family`, its rows `x` and any `covariates`. Its `start` is the family's first
model, and its `fit` is the result of `STEPS` steps of EM from there. `scores(model)` gives the
log-density of each row, and `e_step` and `em` run those verbs on the rows. The *statistics* that
`e_step` gives are the sums from which `m_step` makes the next model, with the log-likelihood. The
*objective* is that plus any prior's log-density. `take` gives the subject of some of the rows, and
`like_first_row` that of other data, with the first row's covariates throughout.
"""

import copy
import dataclasses
import unittest
import warnings
from collections.abc import Callable
from typing import Any

import chex
import jax
import numpy as np
from jax.flatten_util import ravel_pytree
from numpy.typing import ArrayLike
from scipy import optimize

from jaxprob.data.reading.conversion import read_array
from jaxprob.fitting.fit import m_step, rows_for_start
from jaxprob.fitting.solvers.gradient import unconstrain
from jaxprob.models.sequences.discrete_chain.family import markov_chain
from jaxprob.models.sequences.hmm.family import hmm
from jaxprob.models.sequences.linear_gaussian.gaussian_chain_family import gaussian_chain
from jaxprob.models.sequences.linear_gaussian.state_space.family import state_space
from jaxprob.models.wrappers.mixture.family import mixture
from jaxprob.models.wrappers.product import product
from jaxprob.numerics.precision import working_dtype
from jaxprob.protocol.blocks import Block
from jaxprob.protocol.family import Family
from jaxprob.protocol.model import Model
from jaxprob.protocol.parameters.pytree import stack
from jaxprob.protocol.posteriors import holds_posterior
from jaxprob.protocol.support import Support, minus_one_is_missing
from jaxprob.protocol.validation import checked_em_family
from jaxprob.protocol.verb import verb
from jaxprob.runtime.errors import NotDefined
from jaxprob.runtime.types import DataLike
from jaxprob.testing.integrals import density_is_normalised, sampler_follows_density
from jaxprob.testing.subject import STEPS, Subject
from jaxprob.verbs.columns import marginal
from jaxprob.verbs.scoring import log_prob

# A step may lose this much by rounding: in nats for each row, and as a share of the objective.
_ROUNDING = 2e-6
# The most that EM may leave for an optimiser to gain once it has stopped, in nats for each row.
_LEFT = 1e-4


@verb
def check_family(family: Family, x: DataLike, *, covariates: ArrayLike | None = None) -> None:
    """Raise `AssertionError`, naming the first law that `family` breaks on the rows `x`.

    Give it a few hundred rows that suit the family: an array with a leading axis of rows, or for a
    product a dict of those. A law that needs an optional method is skipped without it. The density
    is integrated over single columns, and over whole rows of up to 12 entries where importance
    sampling is precise enough.

    >>> jp.testing.check_family(jp.poisson(), np.random.default_rng(0).poisson(3, 300))
    """

    def as_floats(support: Support, part: np.ndarray) -> np.ndarray:
        """Return a part of `x` as floats, with NaN for a gap and an axis for a lone column.

        `support` describes the part, and says whether -1 marks a gap in it. The laws need floats,
        so that they can hide values with NaN.
        """
        part = np.asarray(read_array(part, "x"))
        is_missing = (part == -1) & minus_one_is_missing(support, part.dtype)
        part = np.where(is_missing, np.nan, part.astype(float))
        # An HMM's data has an axis of positions between its rows and its columns.
        return part[..., None] if part.ndim == 1 + support.shape.is_emitted else part

    key = jax.random.key(0)
    # Bad data is the caller's error, and no broken law.
    rows_for_start(checked_em_family(family), Block(x, covariates))
    x = jax.tree.map(as_floats, family.data_support(), x)
    known = None if covariates is None else np.asarray(covariates, float)
    subject = Subject(_by_plain_likelihood(family), x, known, key)
    for name, law in _LAWS.items():
        try:
            with warnings.catch_warnings(action="ignore"):
                law(subject)
        except NotDefined:
            raise
        except (AssertionError, ValueError) as error:
            raise AssertionError(f"{family} breaks the law that {name}: {error}") from error


def _by_plain_likelihood(family: Family) -> Family:
    """Return `family` with `initial="free"` in each family of sequences that leaves it unset.

    The option says how the distribution of the first state is fitted. By default such a family adds
    imaginary sequences, which hold that distribution off the maximum of the likelihood. The laws
    are about that maximum.
    """
    if isinstance(family, product):
        return product(**{name: _by_plain_likelihood(part) for name, part in family.parts.items()})
    if isinstance(family, mixture):
        return dataclasses.replace(family, family=_by_plain_likelihood(family.family))
    if isinstance(family, hmm | markov_chain | gaussian_chain | state_space):
        return dataclasses.replace(family, initial=family.initial or "free")
    return family


def _assert_close(actual: Any, expected: Any, tolerance: float = 1e-4) -> None:
    """Raise unless two pytrees agree within `tolerance`, which is both relative and absolute.

    The laws use it to compare an `actual` result with the `expected` one, but for rounding.
    """
    chex.assert_trees_all_close(actual, expected, rtol=tolerance, atol=tolerance)


def _assert_same_step(subject: Subject, actual: Any, expected: Any) -> None:
    """Raise unless two `Statistics` of the start have the same likelihood and the same M-step.

    `actual` and `expected` were found in two ways that a law says must agree. The two next models
    are compared by how they score the rows, since sums are private to a family.
    """
    _assert_close(actual.log_likelihood / len(subject), expected.log_likelihood / len(subject))
    ours, theirs = (subject.scores(m_step(subject.start, sums)) for sums in (actual, expected))
    _assert_close(ours, theirs, 2e-3)


def _start_scores(subject: Subject) -> None:
    """Check that the family's first model gives every row a finite log-density."""
    chex.assert_tree_all_finite(subject.scores(subject.start))


def _statistics_add(subject: Subject) -> None:
    """Check that the statistics of the two halves of the rows add up to those of them all.

    Fits rely on this whenever they take the rows a block at a time.
    """
    halves = np.array_split(np.arange(len(subject)), 2)
    left, right = (subject.take(rows).e_step(subject.start) for rows in halves)
    _assert_same_step(subject, left + right, subject.e_step(subject.start))


def _weights_repeat_rows(subject: Subject) -> None:
    """Check that a resample of the rows has the statistics of all the rows, weighted by counts."""
    rows = np.random.default_rng(0).integers(len(subject), size=len(subject))
    weighted = subject.e_step(subject.start, 1.0 * np.bincount(rows, minlength=len(subject)))
    _assert_same_step(subject, weighted, subject.take(rows).e_step(subject.start))


def _missing_values_integrate_out(subject: Subject) -> None:
    """Check that a blank row scores 0, and that a missing column leaves the others' marginal.

    The second check hides the first column. It needs one array of several columns, and a model with
    `marginal`. A model whose support `has_whole_rows` lets a row be missing only as a whole.
    """
    blank = subject.like_first_row(jax.tree.map(lambda part: part * np.nan, subject.x))
    _assert_close(blank.scores(subject.start), np.zeros(len(subject)), 1e-6)
    support = subject.supports[0]
    # The last axis holds columns in a table and in an HMM's data.
    has_columns = not isinstance(subject.x, dict) and (
        support.shape.is_emitted or not support.shape.order
    )
    if not has_columns or subject.x.shape[-1] == 1:
        return
    try:
        rest = marginal(subject.start, slice(1, None))
    except NotDefined:
        return
    if support.has_whole_rows:
        # Such a model scores no row with one entry missing, but it must be its own marginal.
        whole = marginal(subject.start, slice(None))
        return _assert_close(subject.scores(whole), subject.scores(subject.start))
    hidden = subject.x.copy()
    hidden[..., 0] = np.nan
    expected = subject.like_first_row(subject.x[..., 1:]).scores(rest)
    _assert_close(subject.like_first_row(hidden).scores(subject.start), expected)


def _assert_never_falls(subject: Subject, history: np.ndarray) -> None:
    """Raise if the objective in `history` ever falls by more than rounding can explain.

    `history` has its total over the subject's rows after each step of EM, which must never lower
    it.
    """
    fall = -np.diff(np.asarray(history, float)).min()
    if not fall <= _ROUNDING * (len(subject) + abs(history[-1])):
        raise AssertionError(f"a step loses {fall:.3g} nats")


def _m_step_maximises(subject: Subject) -> None:
    """Check that EM never falls, that it ends at a maximum, and that it stays at one.

    SciPy's optimiser goes on from the fit in the unconstrained parameters, using no M-step, and
    must gain next to nothing. EM then runs again from the optimiser's model, and must not fall from
    there. A fit whose variance sits on the floor fails too. A model that holds a posterior has no
    parameters for an optimiser to move, so only its lower bound is checked.
    """
    fit, history = subject.fit, np.asarray(subject.fit.history, float)
    _assert_never_falls(subject, history)
    if fit.on_floor:
        raise AssertionError(f"on these rows, {fit.message}")
    if holds_posterior(fit.model):
        return
    zeros, build = unconstrain(fit.model)
    origin, unravel = ravel_pytree(zeros)

    @jax.jit
    @jax.value_and_grad
    def loss(vector: jax.Array) -> jax.Array:
        """Return minus the mean objective, at the move `vector` from the fit's parameters.

        `build` turns the unconstrained move into a valid model. `stack` gives that the leading axis
        which `prior_log_density` needs.
        """
        model = build(unravel(vector))
        return -(subject.e_step(model).log_likelihood + stack(model).prior_log_density()) / len(
            subject
        )

    def on_host(vector: np.ndarray) -> Any:
        """Return `loss` and its gradient at `vector` as NumPy's float64, which SciPy needs."""
        return jax.tree.map(np.float64, loss(vector.astype(working_dtype())))

    start, bounds = np.zeros(len(origin)), [(-1, 1)] * len(origin)
    optimum = optimize.minimize(on_host, start, jac=True, bounds=bounds, options={"maxiter": 20})
    gain = on_host(start)[0] - optimum.fun
    # EM that still gained in the second half of its steps is allowed to have more left.
    if not gain <= _LEFT + 30 * abs(history[-1] - history[STEPS // 2]) / len(subject):
        raise AssertionError(
            f"the gradient does not vanish where EM stops, and an optimiser gains {gain:.2g} nats "
            "a row; if the estimate is only a start, pass exact=False"
        )
    later = subject.em(build(unravel(optimum.x.astype(working_dtype()))))
    _assert_never_falls(subject, np.append(-optimum.fun * len(subject), later.history))


def _fit_is_true_of_its_model(subject: Subject) -> None:
    """Check that the fit's `log_likelihood` is the total of its model's scores."""
    total = np.asarray(subject.scores(subject.fit.model), float).sum()
    _assert_close(total / len(subject), float(subject.fit.log_likelihood) / len(subject))


def _transformations_agree(subject: Subject) -> None:
    """Check that eight rows score the same under `jit`, and with inputs on or off the device."""
    few = subject.take(np.arange(8) % len(subject))
    expected = few.scores(subject.fit.model)

    def scores(model: Model, x: DataLike, covariates: Any) -> jax.Array:
        """Return the rows' log-densities. chex's variants wrap this and place its arguments."""
        return log_prob(model, x, covariates=covariates)

    class Variants(chex.TestCase):
        @chex.variants(with_jit=True, with_device=True, without_device=True)
        def test_scores(self) -> None:
            """Compare one variant's scores with the plain ones. chex makes a test of each."""
            _assert_close(self.variant(scores)(subject.fit.model, few.x, few.covariates), expected)

    # chex's variants exist only as test methods. `debug` runs them, and lets a failure raise.
    unittest.defaultTestLoader.loadTestsFromTestCase(Variants).debug()


def _steps_share_programs(subject: Subject) -> None:
    """Check that `jit` traces only once for the start and the fitted model, with equal families.

    It fails if a step changes the structure or the types of the model, or if a copy of the family
    is not equal to it.
    """
    chex.clear_trace_counter()
    traced = jax.jit(chex.assert_max_traces(lambda family, model: 0, n=1), static_argnums=0)
    traced(subject.family, subject.start)
    traced(copy.copy(subject.family), subject.fit.model)


# Each law, by the words that name it in an error. In this order, a fault breaks first the law that
# names it best.
_LAWS: dict[str, Callable[[Subject], None]] = {
    "the start is a valid model that scores every row": _start_scores,
    "the density is normalised": density_is_normalised,
    "missing values are integrated out": _missing_values_integrate_out,
    "the statistics of halves add to the whole": _statistics_add,
    "whole weights repeat rows, and zero removes them": _weights_repeat_rows,
    "the M-step maximises the likelihood, which never falls": _m_step_maximises,
    "the returned model scores what the Fit says": _fit_is_true_of_its_model,
    "the sampler agrees with the density": sampler_follows_density,
    "jit and devices change nothing": _transformations_agree,
    "a fitted model and an equal family are not traced again": _steps_share_programs,
}
