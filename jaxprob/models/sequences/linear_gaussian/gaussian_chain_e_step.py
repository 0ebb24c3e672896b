"""The E-step of a stack of `k` linear-Gaussian chains, which `gaussian_chain.py` makes.

A block `x` is `(rows, length, d)`, with NaN for missing values. Positions after the last observed
one are padding. A *move* goes from one position to the next, and is *whole* if both are observed in
full. A *step* is the parameters that a move follows: a homogeneous chain has one for all moves.

A step's statistics are its *pairs*: the `Moments` of (whitened previous state, residual), as
`lag_regression.py` explains. The functions here take one chain, and the class maps them over `k`.

A `Chain` holds one chain twice. Its `dynamics`, for the Kalman filter, are the first state's `mean`
and `covariance` and the `steps`. Its own `steps` are regressions of a state on the one before, with
a leading axis of steps, whose residuals keep their digits beside a trend. `GaussianChainEStep`
holds stacks of the two, as `chains` and `steps`. `form.missing` says that sequences may have gaps,
and `hard.missing` that EM treats the conditional means of those as observed. `form.expanded` allows
a faster `CentredRegression`, which leaves the whitening to `finish`.

A pass over the data calls `infer` on each block, for the log-densities `(k, rows)` and a second
result, `hidden`, which `statistics`, `fill` and `fill_at_random` get back. Their `responsibilities`
`(k, rows)` are the weight that each model takes from each row, and `component` `(rows,)` names one
model for each row. The blocks' statistics are added up for the M-step. `impute` calls `fill`, or
with a key `fill_at_random`, and `sample` asks `sampler(length)` for a function of
`(key, component, covariates)`. Here `hidden` is just `x`.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxprob.models.sequences.discrete_chain.recursions import before_padding
from jaxprob.models.sequences.linear_gaussian.kalman.dynamics import Dynamics, simulate
from jaxprob.models.sequences.linear_gaussian.kalman.lanes import product, sandwich, transposed
from jaxprob.models.sequences.linear_gaussian.kalman.smoothing import smoothed_uncertainty
from jaxprob.models.sequences.linear_gaussian.kalman.system import System, in_rows
from jaxprob.models.sequences.linear_gaussian.lag_regression import (
    CentredRegression,
    LagRegression,
    weighted_moments,
)
from jaxprob.models.tables.gaussian.quadratic import Moments
from jaxprob.numerics.algebra.linalg import einsum, factor_of, log_determinant, matmul, outer
from jaxprob.numerics.execution.blocks import long_sum
from jaxprob.numerics.functions.special import LOG_TWO_PI
from jaxprob.protocol.blocks import Block
from jaxprob.protocol.e_step import EStep, Form, Hard, Sampler


class Chain(NamedTuple):
    """One chain, in the two forms that the E-step uses."""

    dynamics: Dynamics  # for the Kalman smoother
    steps: LagRegression | CentredRegression  # with an axis of steps, of length 1 if they are alike

    @property
    def is_homogeneous(self) -> bool:
        """Whether one step serves all moves, so that its matrix has no axis of steps."""
        return self.dynamics.steps.matrix.ndim == 2

    def by_step(self, array: Array) -> Array:
        """Arrange `(rows, moves, ...)` as `(steps, n, ...)`, with the `n` moves of each step.

        Each step's regression can then take all its own moves as one table.
        """
        if self.is_homogeneous:
            return array.reshape(1, array.shape[0] * array.shape[1], *array.shape[2:])
        return array.swapaxes(0, 1)

    def first_steps(self, tree: Any, count: int) -> Any:
        """Cut arrays with an axis of steps to those that `count` moves use.

        A chain that changes with time may have more steps than a block's sequences have moves.
        """
        return tree if self.is_homogeneous else jax.tree.map(lambda array: array[:count], tree)

    def residuals(self, x: Array) -> Array:
        """Return the residuals `(steps, n, d)` of the moves in `x`, arranged `by_step`.

        A residual is the state that a move enters, less its step's prediction. The scores and the
        statistics are both made from these.
        """
        steps = self.first_steps(self.steps, x.shape[1] - 1)
        return steps.residuals(self.by_step(x[:, :-1]), self.by_step(x[:, 1:]))


def _whole(x: Array) -> tuple[Array, Array, Array]:
    """Return `x` with zeros for NaN, and flags for the whole first states and the whole moves.

    The flags are `(rows,)` and `(rows, length - 1)`.

    Callers compute on all positions, and then mask the results by these flags.
    """
    is_whole = ~jnp.isnan(x).any(2)
    return jnp.nan_to_num(x), is_whole[:, 0], is_whole[:, :-1] & is_whole[:, 1:]


def _score(chain: Chain, x: Array) -> Array:
    """Return the log-density `(rows,)` of the first states and the moves that `x` holds whole.

    On sequences with no gaps this is the whole log-likelihood, and it needs no filter. Otherwise
    `_score_at_gaps` gives the rest.
    """

    def log_densities(covariances: Array, deviations: Array) -> Array:
        """Return normal log-densities `(steps, n)` of `deviations` `(steps, n, d)` from zero."""
        factors = factor_of(covariances)
        constant = log_determinant(factors)[:, None] + d * LOG_TWO_PI
        return -((matmul(deviations, factors.mT) ** 2).sum(2) + constant) / 2

    (x, has_first, has_step), (mean, covariance, steps) = _whole(x), chain.dynamics
    d, noise = len(mean), chain.first_steps(steps.noise, x.shape[1] - 1)
    first = log_densities(covariance[None], (x[:, 0] - mean[None])[None])[0]
    rest = log_densities(noise.reshape(-1, d, d), chain.residuals(x))
    rest = rest.reshape(has_step.shape) if chain.is_homogeneous else rest.T
    return jnp.where(has_first, first, 0) + long_sum(jnp.where(has_step, rest, 0))


def _score_at_gaps(chain: Dynamics, x: Array) -> Array:
    """Return the log-density `(rows,)` of what is observed outside whole first states and moves.

    `_score` covers the rest. The filter scores each of these positions, given all that is observed
    before it. The filter could score the others too, but beside a trend its predictions lose
    digits.
    """
    _, has_first, has_step = _whole(x)
    scores = System.observed_directly(chain).filter(x).means.log_densities.T
    return long_sum(jnp.where(jnp.concatenate([has_first[:, None], has_step], 1), 0, scores))


def _uncertainty_of_pairs(
    steps: LagRegression, earlier: Array, cross: Array, residual: Array
) -> Array:
    """Return the covariance `(steps, 2 d, 2 d)` of (whitened previous state, residual).

    `earlier` is that of the previous state, `residual` that of the move's noise, and `cross` that
    between the two. Each is `(steps, d, d)`, and may be a weighted sum over moves. The E-step adds
    the result to the products of the filled values, to make those an expectation.
    """
    factor = steps.whitening[..., 1:]
    inputs, cross = matmul(matmul(factor, earlier), factor.mT), matmul(factor, cross)
    return jnp.block([[inputs, cross], [cross.mT, residual]])


def sufficient_statistics(
    chain: Chain, x: Array, weights: Array, uncertainty: Any = None
) -> tuple[Moments, Moments]:
    """Return one chain's moments of the first states, and of the pairs of each step.

    They are `sum w`, `sum w v` and `sum w v v'`, under the sequences' `weights` `(rows,)`. For a
    first state `v = x[0] - initial_mean`, and for a move
    `v = (whitened x[t], residual of x[t + 1])`. Only what `x` holds whole is counted. Both results
    have a leading axis of steps, which for the first states has length 1.

    If gaps were filled with conditional means, `uncertainty` holds the covariances of the states
    and the moves, as `_completed` gives them. They are added to `sum w v v'`,
    which makes it an expectation.
    """
    x, has_first, has_step = _whole(x)
    steps = chain.first_steps(chain.steps, x.shape[1] - 1)
    of_first, of_moves = (weights * has_first)[None], chain.by_step(weights[:, None] * has_step)
    first = weighted_moments((x[:, 0] - chain.dynamics.mean[None])[None], of_first)
    vectors = jnp.concatenate([steps.whitened(chain.by_step(x[:, :-1])), chain.residuals(x)], 2)
    pairs = weighted_moments(vectors, of_moves)
    if uncertainty is not None:
        covariances = uncertainty[0]
        by_step = (chain.by_step(array[:, :-1]) for array in uncertainty)
        more = _uncertainty_of_pairs(steps, *(einsum("sn,snij->sij", of_moves, a) for a in by_step))
        pairs = pairs._replace(second=pairs.second + more)
        more = einsum("sn,nij->sij", of_first, covariances[:, 0])
        first = first._replace(second=first.second + more)
    # A chain that changes with time may have steps that these sequences do not reach.
    unused = len(jax.tree.leaves(chain.steps)[0]) - len(pairs.share)
    return first, jax.tree.map(lambda a: jnp.pad(a, [(0, unused)] + [(0, 0)] * (a.ndim - 1)), pairs)


def _completed(chain: Dynamics, x: Array) -> tuple[Array, Any]:
    """Return `x` with conditional means in its gaps, and their uncertainty. Padding stays NaN.

    The uncertainty is three covariances `(rows, length, d, d)`: that of each state, that between it
    and the noise of the move out of it, and that of the noise. EM takes its statistics from the
    completed sequences, and the NaN keeps their padding from being counted.
    """
    system = System.observed_directly(chain)
    filtered, root = system.filter(x), system.moves(x.shape[1]).root
    found = smoothed_uncertainty(filtered.gains, jnp.ones_like(filtered.gains.log_volume))
    is_gap = jnp.isnan(x)
    states, crossed, noise = map(
        in_rows,
        (found.states, product(found.crossed, transposed(root)), sandwich(root, found.noise_units)),
    )
    means = jnp.where(is_gap, in_rows(filtered.states()), x)
    uncertainty = states * outer(is_gap, is_gap), crossed * is_gap[..., None], noise
    return jnp.where(before_padding(~is_gap.all(2))[..., None], means, jnp.nan), uncertainty


class GaussianChainEStep(EStep):
    """Regresses on complete sequences, and runs a Kalman smoother on incomplete ones."""

    def __init__(
        self, chains: Dynamics, steps: LagRegression, is_fitted: Array, form: Form, hard: Hard
    ) -> None:
        """Take a stack of chains, both as `Dynamics` and as the regressions of their `steps`.

        `steps` has the leading axes `(k, steps or 1)`. So has `is_fitted`, which flags the
        whitenings that a fit has measured.

        `cancellation` tells the fit by what factor the faster form magnifies rounding, and the
        costs are the working memory that sizes the blocks.
        """
        self.chains, self.form, self.hard = chains, form, hard
        self.steps: LagRegression | CentredRegression = steps
        if form.expanded and not form.missing:
            self.steps = CentredRegression.of(steps)
            self.cancellation = self.steps.cancellation(is_fitted)
        k, d = chains.mean.shape
        self.row_cost, self.entry_cost = 0, k * (12 * d if form.missing else 6)

    def infer(self, block: Block) -> tuple[Array, Array]:
        """Return the log-densities `(k, rows)` of what is observed, and the values themselves.

        Under `hard.missing` they are those of the sequences with conditional means in their gaps.
        """
        x = block.values

        def score(chain: Chain) -> Array:
            """Score whole moves by their residuals, and filter or first fill any gaps."""
            dynamics = chain.dynamics
            if self.form.missing and not self.hard.missing:
                return _score(chain, x) + _score_at_gaps(dynamics, x)
            return _score(chain, _completed(dynamics, x)[0] if self.form.missing else x)

        return jax.vmap(score)(Chain(self.chains, self.steps)), x

    def statistics(self, hidden: Array, responsibilities: Array) -> tuple[Moments, Moments]:
        """Return each chain's `sufficient_statistics`, with gaps filled by its own smoother.

        The axes are `(k, 1)` for the first states, and `(k, steps or 1)` for the pairs. Hard EM
        leaves out the uncertainty of the filled values.
        """

        def of_chain(chain: Chain, weights: Array) -> tuple[Moments, Moments]:
            """Return one chain's moments. `spread` is the covariances of the filled values."""
            x, spread = _completed(chain.dynamics, hidden) if self.form.missing else (hidden, None)
            return sufficient_statistics(chain, x, weights, None if self.hard.missing else spread)

        return jax.vmap(of_chain)(Chain(self.chains, self.steps), responsibilities)

    def finish(self, statistics: tuple[Moments, Moments]) -> tuple[Moments, Moments]:
        """Whiten the sums of the previous states, if the expanded form has only centred them.

        A pass calls this once, on its total over the blocks, so the M-step gets the same from both.
        """
        if isinstance(self.steps, LagRegression):
            return statistics
        return statistics[0], self.steps.finish(statistics[1])

    def _simulate(self, key: Array, rows: int, length: int) -> Array:
        """Return sequences `(k, rows, length, d)` from every chain, made from the same noise.

        The draws ignore any data. `sampler` then keeps, for each row, the sequence of its own
        chain.
        """
        normal = jax.random.normal(
            key, (rows, length, self.chains.mean.shape[1]), self.chains.mean.dtype
        )
        return jax.vmap(jax.vmap(simulate, (None, 0)), (0, None))(self.chains, normal)

    def sampler(self, length: int | None) -> Sampler:
        def draw(key: Array, component: Array, covariates: Array | None = None) -> Array:
            """Draw `(rows, length, d)` from every chain, and keep each row's own `component`."""
            rows = len(component)
            return self._simulate(key, rows, length or 0)[component, jnp.arange(rows)]

        return draw

    def _filled(self, x: Array, key: Array | None) -> Array:
        """Return `(k, rows, length, d)`: each chain's smoothed means, or with a key its draws."""
        each = jax.vmap(lambda chain: System.observed_directly(chain).filter(x).states(key))
        return jnp.moveaxis(each(self.chains), -1, 1)

    def fill(self, hidden: Array, responsibilities: Array) -> Array:
        """Return the smoothed means `(rows, length, d)`, averaged over the chains."""
        return einsum("kr,krtd->rtd", responsibilities, self._filled(hidden, None))

    def fill_at_random(self, key: Array, hidden: Array, component: Array) -> Array:
        """Return a draw `(rows, length, d)` of each sequence, given its observed values."""
        return self._filled(hidden, key)[component, jnp.arange(len(component))]
