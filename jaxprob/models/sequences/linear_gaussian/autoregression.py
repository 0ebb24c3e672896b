"""`Autoregression`: a vector autoregression, and its M-step.

`autoregression_family.py` starts it, and `autoregression_e_step.py` has its E-step. In fitting it
is *stacked*, with a leading axis of `k` components, which under an HMM are called *regimes*.

The arithmetic is that of a `LagRegression`, whose `p = order * d` inputs are the earlier values
side by side, the latest first. `lag_regression.py` explains its *whitening*, the map that
decorrelates those inputs, and its *turn*, a further set of slopes on the whitened inputs. Forecasts
and the filling of gaps go through the Kalman filter, by `linear_system`.

The model is `x[t] = intercept + sum_j coefficients[j] @ x[t - 1 - j]`, plus normal noise of
covariance `noise`, on `d` columns. A position is *scored* if it and the `order` before it are
complete, or the `given` before it if that option is set. Fitting also derives `center`, a point
near the data; `start`, the mean of the values before a first scored position; and `whitening`. A
*lone* model is not stacked. The standard errors use the subclass `_WhitenedAutoregression`, which
keeps a `turn` apart from the coefficients, since derivatives in those lose too many digits.

The M-step's *diagnostics* report a noise that has collapsed. A *search*, which runs EM from many
starts, may prevent that by a `prior` of imaginary residuals. The E-step's `statistics.pairs` are
the weighted moments of (whitened lags, residual), and their `share` is the weight of the scored
positions. Acceleration measures a `change`, which holds a difference for each array of the model,
by `standardized_change`. `moved_by_free` gives `fit_gradient` and the standard errors a valid model
for any unconstrained parameters, which `free(name, shape)` supplies, and zeros give the same model.
`fit_online` averages statistics over steps, so `recentred_statistics` restates those that were
taken under `previous` as if taken under its successor, this model.

`summary_arrays` yields the tables that `summary` prints. Its `Place` `at` knows the names of
columns and classes: `at.table(title, values, row names, column names)` labels an array, and
`at.spread` a covariance.
"""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxprob.models.sequences.linear_gaussian.autoregression_e_step import (
    AutoregressionEStep,
    Statistics,
)
from jaxprob.models.sequences.linear_gaussian.kalman.dynamics import Dynamics, Sensor, Step
from jaxprob.models.sequences.linear_gaussian.kalman.system import System
from jaxprob.models.sequences.linear_gaussian.lag_regression import (
    WHITENING,
    LagRegression,
    Spread,
    held_or_blank,
    is_measured,
    measured_or,
    white_moments,
    whitening_field,
)
from jaxprob.models.sequences.linear_gaussian.least_squares import standardized_normal
from jaxprob.models.sequences.linear_gaussian.marginals import Forecast
from jaxprob.models.tables.gaussian.prior import ShrinkingModel, prior_of
from jaxprob.numerics.algebra.linalg import diagonal, diagonal_matrix
from jaxprob.numerics.algebra.stationarity import stationary_mean
from jaxprob.numerics.constraints.bijectors import Free, move_covariances, move_vectors
from jaxprob.numerics.constraints.domains import Derived, Domain
from jaxprob.numerics.functions.logspace import ratio
from jaxprob.numerics.functions.tails import Tails
from jaxprob.protocol.blocks import Columns
from jaxprob.protocol.capabilities import Adjusted, Forecasts, HasResiduals, WhitensLags
from jaxprob.protocol.e_step import COMPLETE, SOFT, EStep, Form, Hard
from jaxprob.protocol.labelling import NamedArray, Place
from jaxprob.protocol.model import Model, as_stack
from jaxprob.protocol.parameters.declared import Declared, refined
from jaxprob.protocol.parameters.fields import constant, held, parameter, static
from jaxprob.protocol.parameters.predictors import Linear
from jaxprob.protocol.parameters.pytree import pytree, unstack
from jaxprob.protocol.results.fit import Diagnostics
from jaxprob.protocol.support import REALS, Support
from jaxprob.runtime.errors import whole_number
from jaxprob.runtime.tracing import namespace

# In `linear_system`, a value about which nothing is known has this many times the noise as its
# variance.
_VAGUE = 1e3
# A mean within this many of the data's standard deviations is a fair guess at its first values.
_NEAR = 3.0


def checked_given(given: Any, order: int) -> int | None:
    """Return the option `given`. Raise unless it is `None` or a whole number from `order` up.

    `given` is how many complete positions must precede one that is scored.
    """
    return None if given is None else whole_number("given", given, order)


@pytree
class Autoregression(ShrinkingModel, WhitensLags, HasResiduals, Forecasts):
    """`x[t] = intercept + coefficients[0] @ x[t - 1] + coefficients[1] @ x[t - 2] + ... + e`.

    A position is scored if it and the `order` before it, in its own sequence, are complete. The
    others are taken as given, and keep their place in time.

    Attributes:
        intercept: `(d,)`.
        coefficients: `(order, d, d)`.
        noise: `(d, d)`, the covariance of `e`.
        given: how many complete positions must precede one that is scored, if more than `order`.
        center: `(d,)`, a point near the data, about which sums keep their digits. Fitting finds it.
        start: `(order, d)`, the values before the first scored position, the latest first, averaged
            over the fitted sequences. `sample` goes on from them if there is no stationary mean.
            By default they are all `center`.
        prior: `(d, d)`, the covariance of residuals that fitting adds to each component. A search
            sets it if a regime would otherwise collapse.
        prior_rows: `()`, how many it adds, if not one.
        whitening: private to fitting, which keeps there the basis that it solves in.

    >>> halving = jp.Autoregression([0.0], [[[0.5]]], [[1.0]])
    >>> jp.markov.residuals(halving, [4.0, 3.0]).tolist()
    [nan, 1.0]
    """

    intercept: Array = parameter("real", "d")
    coefficients: Array = parameter("real", "order", "d", "d")
    noise: Array = parameter("covariance", "d", "d")
    given: int | None = static(default=None)
    center: Any = parameter(Derived(Domain()), "d", default=None)
    start: Any = parameter(Derived(Domain()), "order", "d", default=None)
    prior: Any = constant("real", "d", "d", default=None)
    prior_rows: Any = constant("nonnegative", default=None)
    whitening: Any = whitening_field()

    def __post_init__(self) -> None:
        """Fill in the fields that fitting derives, if they are absent or of another order."""
        super().__post_init__()
        if np.ndim(self.intercept) == 0 or np.ndim(self.coefficients) != self.intercept.ndim + 2:
            return  # The verbs say what is wrong with the shapes.
        values, (*batch, d) = vars(self), self.intercept.shape
        if self.center is None:
            values["center"] = namespace(self.intercept).zeros_like(self.intercept)
        whitening = held_or_blank(self.whitening, self.intercept, self.order * d)
        # If `dataclasses.replace` has changed the order, the old start is of no more use.
        is_stale = self.whitening is not None and whitening is not self.whitening
        if (self.start is None or is_stale) and np.shape(self.center) == (*batch, d):
            values["start"] = self.center[..., None, :].repeat(self.order, -2)
        values["whitening"] = whitening

    @property
    def order(self) -> int:
        """How many earlier positions each value depends on."""
        return self.coefficients.shape[-3]

    @property
    def given_positions(self) -> int:
        """How many complete positions must come before one that is scored."""
        return self.order if self.given is None else self.given

    @property
    def _slopes(self) -> Array:
        """The coefficients `(..., order * d, d)` of the earlier values, side by side.

        `LagRegression` takes them in this form, in which `lags @ slopes` is one product.
        """
        return self._as_slopes(self.coefficients)

    def _as_slopes(self, coefficients: Array) -> Array:
        """Return `(..., order, d, d)` as `(..., order * d, d)`, which multiplies a row of lags.

        The model's `coefficients`, and any change to them, reach a `LagRegression` in this form.
        """
        *batch, order, d, _ = coefficients.shape
        return coefficients.mT.reshape(*batch, order * d, d)

    def _as_coefficients(self, slopes: Array) -> Array:
        """Return slopes `(..., order * d, d)` as a matrix for each lag, `(..., order, d, d)`.

        This undoes `_as_slopes`, so that what a `LagRegression` has found can be stored in the
        model.
        """
        return slopes.reshape(self.coefficients.shape).mT

    @property
    def lag_regression(self) -> LagRegression:
        """The model as a regression on its lags, through which the E-step and the M-step work.

        Until it is fitted, the whitening is a guess: that the lags spread about `center` as the
        noise does.
        """
        scales = jnp.tile(lax.rsqrt(diagonal(self.noise)), self.order)
        guess = jnp.tile(self.center, self.order), diagonal_matrix(scales)
        whitening = measured_or(self.whitening, *guess)
        return LagRegression(self.intercept, self._slopes, self.noise, whitening)

    @property
    def _drift(self) -> Array:
        """The prediction less `center`, `(..., d)`, when all the earlier values equal `center`.

        This is the intercept of the series less `center`, in which forecasts keep their digits.
        """
        center = lax.stop_gradient(self.center)
        return self.lag_regression.drift(jnp.tile(center, self.order), center)

    def _holding_regression(self, regression: LagRegression) -> "Autoregression":
        """Return a copy with the intercept, the slopes and the noise of `regression`.

        Any turn is first folded into the intercept and the slopes. The M-step and `moved_by_free`
        store their results by this.
        """
        intercept, slopes, noise, *_ = regression.folded()
        return self.with_parameters(
            {"intercept": intercept, "coefficients": self._as_coefficients(slopes), "noise": noise}
        )

    def in_whitened_form(self, measured: "Autoregression") -> "Autoregression":
        """Return the same model in the form for derivatives, with a turn of zero.

        `measured` is a copy that has taken steps of EM on the data, and lends its whitening. The
        standard errors call this. `held` gives the model's fields as keyword arguments.
        """
        fields = held(self) | {"whitening": measured.whitening}
        return _WhitenedAutoregression(**fields, turn=jnp.zeros_like(self._slopes))

    def declared_fields(self) -> list[Declared]:
        """Declare the arrays' axes and constraints, by which they are checked, counted and moved.

        The axes that depend on the order get explicit sizes, since the order may be 0. `start` and
        `whitening` are derived, so they are neither counted nor moved.
        """
        order = self.coefficients.shape[self.intercept.ndim - 1 :][:1]
        return refined(
            super().declared_fields(),
            coefficients=(Domain(), (*order, "d", "d")),
            start=(Derived(Domain()), (*order, "d")),
            whitening=(WHITENING, np.shape(self.whitening)[-2:]),
        )

    def check_shapes(self, batch: tuple[int, ...]) -> None:
        """Raise unless the arrays have the leading axes `batch`, and `given` is not too few.

        A verb calls this on the model that it is given. `batch` holds the sizes of the axes that
        any mixtures or HMMs around the model add, and `given` must be at least the order.
        """
        super().check_shapes(batch)
        checked_given(self.given, self.order)

    def data_support(self) -> Support:
        """Describe the data for `data/` to read: real series, with the lags that scoring needs."""
        d = self.intercept.shape[-1]
        return Support.of_series(REALS, d, lags=self.given_positions)

    def block_e_step(self, form: Form = COMPLETE, hard: Hard = SOFT) -> EStep:
        """Return the E-step that scores, sums, draws and fills sequences under this stack.

        A `Form` chooses among implementations that agree but for rounding, and only its flag
        `expanded` matters here. The flag allows faster products of lags that are merely centred,
        and the default, `COMPLETE`, leaves it off. Every form takes missing values, whose positions
        are not scored.

        `hard` says which hidden values EM should maximise over, and not sum over. Nothing is hidden
        here, so it is ignored.
        """
        return AutoregressionEStep(self, form)

    def block_m_step(self, statistics: Statistics) -> tuple["Autoregression", Diagnostics]:
        """Return the weighted least-squares fit of each scored position on those before it.

        With `x` for the earlier values and `e` for the current residuals, the slopes change by
        `B = inverse(Cov(x)) Cov(x, e)` and the intercept by `mean(e) - mean(x) @ B`. The noise
        becomes `Cov(e) - Cov(e, x) @ B`. `LagRegression.m_step` does that, and renews `center` and
        `whitening`.

        `start` becomes the weighted mean of the values before each sequence's first scored
        position. A regime in which no sequence begins takes that mean over all the others.
        """
        regression, center, diagnostics = self.lag_regression.m_step(
            statistics.pairs, prior_of(self)
        )
        sums, counts = statistics.starts, statistics.sequences
        before = self.start.reshape(sums.shape)
        start = ratio(sums, counts, ratio(sums.sum(0)[None], counts.sum(0)[None], before))
        start = start.reshape(self.start.shape)
        derived = {"center": center, "start": start, "whitening": regression.whitening}
        return self._holding_regression(regression).with_parameters(derived), diagnostics

    @property
    def shrinkable_covariance(self) -> Array:
        """The covariance on which a search puts its prior, to keep a component from collapsing."""
        return self.noise

    def weight_of_positions(self, statistics: Statistics) -> Array:
        """Return the total weight of the scored positions, as the size of the data.

        A fit has converged when a step gains less than its option `tol` for each unit of this size.
        """
        return statistics.pairs.share.sum()

    def recentred_statistics(
        self, statistics: Statistics, previous: "Autoregression"
    ) -> Statistics:
        """Reset the pairs to what an M-step leaves: white lags, and residuals of `noise`.

        `white_moments` gives such sums, with the same total weight. They follow from this model
        alone, so `previous` is not needed.
        """
        pairs = white_moments(statistics.pairs.share, self._slopes.shape[1], self.noise)
        return statistics._replace(pairs=pairs)

    def _standardized_residuals(self, values: Array) -> Array:
        """Return a lone model's residuals over the noise's deviations, `(rows, positions, d)`.

        `values` holds sequences, or an HMM's windows. A position that is not scored gives NaN.

        An HMM's *window* is one position with its earlier values beside it, and counts as a
        sequence of length 1.
        """
        positions = AutoregressionEStep(as_stack(self)).positions(values)
        residuals = positions.residuals.reshape(*positions.is_scored.shape, -1)
        deviations = jnp.sqrt(diagonal(self.noise))[None, None]
        return jnp.where(positions.is_scored[..., None], residuals, jnp.nan) / deviations

    def standardized_change(self, change: "Autoregression") -> "Autoregression":
        """Measure `change` by its effect on predictions, since the lags are correlated.

        The result is free of units: the intercept's part is the change of the prediction at the
        lags' mean, and the coefficients' part is that of the slopes on the whitened lags.
        `standardized_normal` measures the first, and the change of `noise`, against the current
        noise. The fields of any prior are passed on as they are.
        """
        shift, slopes = self.lag_regression.standardized(change.intercept, change._slopes)
        shift, noise = standardized_normal(self.noise, shift, change.noise)
        standardized = Autoregression(
            intercept=shift,
            coefficients=self._as_coefficients(slopes),
            noise=noise,
            given=self.given,
        )
        return standardized.with_covariance_prior(*change.covariance_prior)

    def moved_by_free(self, free: Free) -> "Autoregression":
        """Move the coefficients on the whitened lags, so that they turn about the data's mean.

        `move_vectors` then shifts the intercept in units of the noise, and `move_covariances`
        changes the noise so that it stays positive definite.
        """
        turn = self._as_slopes(free("coefficients", self.coefficients.shape))
        moved = self._holding_regression(self.lag_regression.turned(turn))
        intercept = move_vectors(free, "intercept", moved.intercept, self.noise)
        noise = move_covariances(free, "noise", self.noise)
        return moved.with_parameters({"intercept": intercept, "noise": noise})

    @property
    def linear_system(self) -> System:
        """A lone model in companion form, as a state-space model.

        The state is the latest `order` values, or one if the order is 0, less `center`. A step
        predicts the newest and shifts the others along, and the sensor reads the newest
        exactly. The first state is vague, about `_first_guess`. Kalman's filter runs on this form
        to forecast, and to fill gaps.
        """
        d, dtype = len(self.intercept), self.intercept.dtype
        size = max(self.order, 1) * d
        matrix = jnp.eye(size, k=-d, dtype=dtype).at[:d, : self.order * d].set(self._slopes.T)
        scales = jnp.tile(diagonal(self.noise), size // d)
        noise = jnp.zeros_like(matrix).at[:d, :d].set(self.noise)
        step = Step(matrix, jnp.pad(self._drift, (0, size - d)), noise)
        first = (self._first_guess - self.center[None]).ravel(), jnp.diag(_VAGUE * scales)
        sensor = Sensor(jnp.eye(d, size, dtype=dtype), jnp.zeros(d, dtype))
        return System(Dynamics(*first, step), sensor, self.center)

    @property
    def stationary_mean(self) -> tuple[Array, Array]:
        """The mean `(d,)` of a lone model, and whether it is stationary, so that it has one.

        It is found as a shift from `center`, in units near the noise's deviations. Those are powers
        of two, so that scaling by them rounds nothing.

        Draws begin there, and so do forecasts and the filling of gaps if the first values are
        missing.
        """
        if not self.order:
            return self.intercept, jnp.bool_(True)
        scales = lax.stop_gradient(jnp.exp2(jnp.round(jnp.log2(diagonal(self.noise)) / 2)))
        coefficients = self.coefficients * (scales[None] / scales[:, None])[None]
        shift, is_stationary = stationary_mean(self._drift / scales, coefficients)
        return lax.stop_gradient(self.center) + scales * shift, is_stationary

    @property
    def _first_guess(self) -> Array:
        """A lone model's guess at values `(order or 1, d)` that are missing as a series begins.

        That is the stationary mean. If there is none, or the fitted data lay far from it, it is
        `start`.
        """
        mean, is_stationary = self.stationary_mean
        if not self.order:
            return mean[None]
        deviations = Spread.of(self.lag_regression.whitening).deviations[: len(mean)]
        is_far = is_measured(self.whitening) & (abs(mean - self.center) > _NEAR * deviations).any()
        return jnp.where(is_stationary & ~is_far, mean[None], self.start)

    def mean_vector(self) -> Array:
        """Refuse the verbs `mean` and `covariance`, since no one answer holds for all positions."""
        raise ValueError("the moments of a series depend on the position: use markov.forecast")

    covariance_matrix = mean_vector

    def marginal(self, columns: Columns) -> Model:
        """Refuse the verb `marginal`, which asks for the model of only these `columns`."""
        raise ValueError("some columns of an Autoregression are no autoregression: fit them anew")

    def predictions(self, x: Array) -> Forecast:
        """Return the normal forecast of each position of `x` `(length, d)` from those before it.

        `markov.forecast` appends missing positions to `x`, and keeps their predictions.
        """
        return unstack(self.linear_system.predictions(x[None]))

    @property
    def entries_of_a_prediction(self) -> int:
        """The number of entries in the state's covariance, which a forecast holds by position.

        `markov.forecast` multiplies it by the number of positions, to refuse a forecast too large
        for memory.
        """
        return (max(self.order, 1) * self.intercept.shape[-1]) ** 2

    def standardized_residuals(self, x: Array) -> Array:
        """Return `markov.residuals` of one sequence `(length, d)`: errors in units of the noise."""
        return self._standardized_residuals(x[None])[0]

    def log_tails(self, row: Array) -> Tails:
        """Return the log-probabilities `(d,)` below and above one position's values in this regime.

        `markov.residuals` mixes them over the states of an HMM. `row` is the position's *window*:
        its values, and then the earlier ones.
        """
        return Tails.normal(self._standardized_residuals(row[None])[0, 0])

    def summary_arrays(self, at: Place) -> Iterator[NamedArray]:
        """Yield a table of the intercept and the slopes, with a row for each lag, and the noise."""
        columns = at.columns(self)
        lags = [f"{name}, lag {lag + 1}" for lag in range(self.order) for name in columns]
        table = Linear(self.intercept, self._slopes).table.mT
        yield at.table("coefficient", table, ["intercept", *lags], columns)
        yield at.spread("noise", self.noise, columns)


@pytree
class _WhitenedAutoregression(Autoregression, Adjusted):
    """The form for derivatives, whose coefficients move by a `turn` on the whitened lags.

    The turn stays apart from `coefficients` until `plain_form`, so derivatives never pass through
    those. `verbs/uncertainty/whitened_form.py` gives the reason.
    """

    turn: Any = None  # (..., order * d, d): further slopes, on the whitened lags

    @property
    def lag_regression(self) -> LagRegression:
        """The model as a regression on its lags, with the `turn` beside its slopes."""
        return super().lag_regression._replace(turn=self.turn)

    def _holding_regression(self, regression: LagRegression) -> Autoregression:
        """Return a copy with the turn of `regression`, which is not folded into the slopes.

        `moved_by_free` stores its move by this, so derivatives are taken in the turn, and never
        pass through the coefficients.
        """
        return self.with_parameters({"turn": regression.turn})

    def declared_fields(self) -> list[Declared]:
        """Return the fields of the ordinary model, since `turn` is no parameter of its own.

        Those declare the arrays' axes and constraints, by which they are checked, counted and
        moved.
        """
        return self.plain_form().declared_fields()

    def plain_form(self) -> Autoregression:
        """Return the ordinary model, with the turn folded into its intercept and coefficients.

        A verb converts the model so before it hands it to the user.
        """
        fields = {name: value for name, value in held(self).items() if name != "turn"}
        return Autoregression(**fields)._holding_regression(self.lag_regression)
