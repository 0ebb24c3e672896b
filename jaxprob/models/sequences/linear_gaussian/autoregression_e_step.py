"""The E-step of a stack of `k` autoregressions, which `autoregression.py` makes.

A block holds sequences `(rows, length, d)`. Under an HMM each row is instead the *window* of one
position: its values, those before it, and a flag for a sequence's first (`marked_windows` in
`numerics/lags.py`). A position is *scored* if its window is complete. Nothing is hidden, so the
E-step only sums residuals, against the whitened lags that `lag_regression.py` explains.

`AutoregressionEStep` holds the stacked `model`, the inverse Cholesky `factor` `(k, d, d)` of its
noise, and its `regression` on the lags. This is a `LagRegression`, or a faster `CentredRegression`,
which leaves the whitening to `finish`. A `Form` holds flags that choose an implementation, and
`form.expanded` asks for the faster one, which the default `COMPLETE` does not. A block's `n`
positions are held as `Positions`: the `earlier` values, the `residuals` `(k, n, d)`, and the flags
`is_scored` and `is_first`.

A pass over the data calls `infer` on each block, for the log-densities `(k, rows)` and a second
result, `hidden`, which `statistics`, `fill` and `fill_at_random` get back. Their `responsibilities`
`(k, rows)` are the weight that each model takes from each row, and `component` `(rows,)` names one
model for each row. The blocks' statistics are added up for the M-step. `impute` calls `fill`, or
with a key `fill_at_random`, and `sample` asks `sampler(length)` for a function of
`(key, component, covariates)`. Here `hidden` is the pair (values, `Positions`).
"""

from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxprob.models.sequences.linear_gaussian.lag_regression import (
    CentredRegression,
    LagRegression,
    is_measured,
    weighted_moments,
)
from jaxprob.models.sequences.linear_gaussian.state_space.e_step import StateSpaceEStep
from jaxprob.models.tables.gaussian.quadratic import Moments
from jaxprob.numerics.algebra.linalg import cholesky, einsum, factor_of, log_determinant, matmul
from jaxprob.numerics.execution.blocks import long_sum
from jaxprob.numerics.functions.special import LOG_TWO_PI
from jaxprob.numerics.lags import as_windows, recipe_of, unrolled
from jaxprob.protocol.blocks import Block
from jaxprob.protocol.e_step import COMPLETE, INCOMPLETE, EStep, Form, Sampler
from jaxprob.runtime.errors import NotDefined

if TYPE_CHECKING:
    from jaxprob.models.sequences.linear_gaussian.autoregression import Autoregression


class Statistics(NamedTuple):
    """The weighted sums that `Autoregression.block_m_step` takes."""

    pairs: Moments  # of (whitened earlier values, residual), over the scored positions
    sequences: Array  # (k, 1): the weight of the positions that are the first scored of a sequence
    starts: Array  # (k, order * d): the weighted sum of the values before those


class Positions(NamedTuple):
    """The `n = rows * positions` positions of a block, with zeros where one is not scored."""

    earlier: Array  # (1, n, order * d): the values before each, the latest first
    residuals: Array  # (k, n, d): each value less each model's prediction of it
    is_scored: Array  # (rows, positions): whether a position's window is complete
    is_first: Array  # (n,): 1 at the first scored position of each sequence, and otherwise 0


class AutoregressionEStep(EStep):
    """Scores each position by the normal density of its residual.

    `factor` `(k, d, d)` is the inverse Cholesky factor of the noise. Under `form.expanded`, the
    residuals come from the faster `CentredRegression`.
    """

    def __init__(self, model: "Autoregression", form: Form = COMPLETE) -> None:
        """Choose the form of the regression, and set the working memory that sizes the blocks.

        `cancellation` tells the fit by what factor the faster form magnifies rounding. `entry_cost`
        and `row_cost` are about how many numbers an entry and a window need while they are worked
        on.
        """
        (k, d), self.model, self.factor = model.intercept.shape, model, factor_of(model.noise)
        self.regression: LagRegression | CentredRegression = model.lag_regression
        if form.expanded and model.order:
            self.regression = CentredRegression.of(model.lag_regression)
            self.cancellation = self.regression.cancellation(is_measured(model.whitening))
        self.entry_cost = 2 * k * (model.order + 2)
        self.row_cost = d * self.entry_cost

    def positions(self, values: Array) -> Positions:
        """Return the lags and residuals of every position of `values`, sequences or windows.

        `infer` scores these, and starts and `markov.residuals` read them too. `as_windows` gives
        both kinds of `values` one layout. A position that is not scored gets zeros.
        """
        model, d = self.model, self.factor.shape[1]
        windows = as_windows(values, model.given_positions)
        is_scored = ~jnp.isnan(windows[..., 0])
        table = jnp.where(is_scored[..., None], windows, 0).reshape(1, -1, windows.shape[2])
        earlier = table[..., d : (1 + model.order) * d]
        residuals = self.regression.residuals(earlier, table[..., :d])
        residuals = jnp.where(is_scored.reshape(1, -1, 1), residuals, 0)
        return Positions(earlier, residuals, is_scored, is_first=table[0, :, -1])

    def infer(self, block: Block) -> tuple[Array, Any]:
        """Return `(k, rows)`: the sum of `log N(residual | 0, noise)` over scored positions.

        What it hands on as hidden is the pair (values, `Positions`).
        """
        positions, (k, d, _) = self.positions(block.values), self.factor.shape
        squares = (matmul(positions.residuals, self.factor.mT) ** 2).sum(2)
        scores = -(squares + log_determinant(self.factor)[:, None] + d * LOG_TWO_PI) / 2
        scores = jnp.where(
            positions.is_scored[None], scores.reshape(k, *positions.is_scored.shape), 0
        )
        return long_sum(scores), (block.values, positions)

    def statistics(self, hidden: Any, responsibilities: Array) -> Statistics:
        """Return sums over the scored positions, each under its row's responsibility `r`.

        With `v = (whitened earlier values, residual)`, `pairs` holds `sum r`, `sum r v` and
        `sum r v v'`. `sequences` and `starts` hold `sum r` and `sum r * earlier values`, over only
        the first scored position of each sequence.
        """
        positions: Positions = hidden[1]
        weights = (responsibilities[..., None] * positions.is_scored[None]).reshape(
            len(self.factor), -1
        )
        vectors = jnp.concatenate(
            [self.regression.whitened(positions.earlier), positions.residuals], 2
        )
        openings = weights * positions.is_first[None]
        return Statistics(
            pairs=weighted_moments(vectors, weights),
            sequences=openings.sum(1, keepdims=True),
            starts=matmul(openings, positions.earlier[0]),
        )

    def finish(self, statistics: Statistics) -> Statistics:
        """Whiten the sums of the lags, if the expanded form has only centred them.

        A pass calls this once, on its total over the blocks, so the M-step gets the same from both.
        """
        if isinstance(self.regression, LagRegression):
            return statistics
        return statistics._replace(pairs=self.regression.finish(statistics.pairs))

    def sampler(self, length: int | None) -> Sampler:
        """Return a sampler of recipes, which the caller unrolls from the values that it chooses.

        A *recipe* holds all that makes a position from those before it, its noise included
        (`recipe_of` in `numerics/lags.py`). A sequence begins at the stationary mean if there is
        one, and otherwise at the model's `start`.

        Without a `length`, each row is one position of an HMM. A fitted regime then begins where
        the data did, since a switching series need never come near that regime's own mean.
        """
        model, regression = self.model, self.model.lag_regression
        (k, d), is_fitted = model.intercept.shape, is_measured(model.whitening)[:, None]
        mean, is_stationary = jax.vmap(lambda each: each.stationary_mean)(model)
        is_at_mean = is_stationary[:, None] & (~is_fitted | (length is not None))
        start = jnp.where(is_at_mean, jnp.tile(mean, model.order), model.start.reshape(k, -1))
        level = jnp.where(is_fitted, model.center, start[:, :d]) if model.order else mean
        drift, roots = regression.drift(jnp.tile(level, model.order), level), cholesky(model.noise)

        def draw(key: Array, component: Array, covariates: Array | None) -> Array:
            """Return recipes `(rows, length, size)`, or `(rows, size)` for single positions."""
            shape = len(component), 1 if length is None else length
            normal = jax.random.normal(key, (*shape, d), drift.dtype)
            added = drift[component, None] + einsum("rij,rtj->rti", roots[component], normal)
            fixed = (array[component, None] for array in (level, start, regression.slopes))
            recipes = recipe_of(added, *fixed)
            return recipes[:, 0] if length is None else recipes

        return draw

    def unrolled(self, key: Array, recipes: Array, given: Array | None = None) -> Array:
        """Make sequences `(rows, length, d)` from the `recipes` that `sampler` drew for them.

        A recipe holds one position's coefficients and its drawn noise, so `key` is not needed. The
        sequences take the values of `given`, of the same shape, wherever that is not NaN.
        """
        return unrolled(recipes, self.factor.shape[1], given)

    def _smoother(self, hidden: Any) -> StateSpaceEStep:
        """Return the E-step of the models' state-space form, which can fill gaps.

        Its methods for that read only the values in `hidden`. Raise if those are an HMM's windows.
        `linear_system` is a model in companion form, and `INCOMPLETE` asks for the E-step that
        takes gaps.
        """
        if hidden[0].ndim == 2:
            raise NotDefined(
                "a switching autoregression cannot fill gaps: impute from one autoregression, or "
                "from a state_space model"
            )
        return StateSpaceEStep(jax.vmap(lambda each: each.linear_system)(self.model), INCOMPLETE)

    def fill(self, hidden: Any, responsibilities: Array) -> Array:
        """Return the sequences with Kalman's smoothed means in their gaps, averaged over models."""
        return einsum(
            "kr,krtd->rtd", responsibilities, self._smoother(hidden).filled(Block(hidden[0]))
        )

    def fill_at_random(self, key: Array, hidden: Any, component: Array) -> Array:
        """Return the sequences with a joint draw of their gaps, each under its `component`."""
        draws = self._smoother(hidden).filled(Block(hidden[0]), key)
        return draws[component, jnp.arange(len(component))]
