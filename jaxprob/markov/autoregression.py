"""Vector autoregressions. A block is sequences, or under an HMM the `windows` of positions."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxprob.core.blocks import Block, Columns, Sample
from jaxprob.core.declared import Declared, refined
from jaxprob.core.e_step import COMPLETE, INCOMPLETE, SOFT, EStep, Form, Hard, Sampler
from jaxprob.core.errors import NotDefined, whole_number
from jaxprob.core.family import Family
from jaxprob.core.fields import parameter, static
from jaxprob.core.linear import Linear
from jaxprob.core.model import Model, as_stack
from jaxprob.core.pytree import pytree
from jaxprob.core.result import Diagnostics
from jaxprob.core.support import Support
from jaxprob.core.tracing import namespace
from jaxprob.families.gaussian.quadratic import Moments
from jaxprob.families.regression.family import regression
from jaxprob.markov.kalman import Dynamics, Sensor, Step
from jaxprob.markov.least_squares import refitted, regress, standardized_normal
from jaxprob.markov.state_space_e_step import StateSpaceEStep, System
from jaxprob.numerics.bijectors import Free, move_covariances, move_vectors
from jaxprob.numerics.blocks import long_sum
from jaxprob.numerics.columns import column_variances, group_means, standardize
from jaxprob.numerics.domains import Derived, Domain
from jaxprob.numerics.floors import variance_floor
from jaxprob.numerics.lags import unrolled, windows
from jaxprob.numerics.linalg import (
    cholesky,
    diagonal,
    diagonal_matrix,
    einsum,
    factor_of,
    log_determinant,
    matmul,
)
from jaxprob.numerics.logspace import ratio
from jaxprob.numerics.special import LOG_TWO_PI

# A start's group takes on this share of all the rows.
_START_SMOOTHING = 0.05
# Beside the noise: the variance of a value that is known, and of one about which nothing is.
_EXACT, _VAGUE = 1e-5, 1e3


def _checked_given(given: Any, order: int) -> int | None:
    return None if given is None else whole_number("given", given, order)


@pytree
class Autoregression(Model):
    """`x[t] = intercept + coefficients[0] @ x[t - 1] + coefficients[1] @ x[t - 2] + ... + e`.

    A position is scored if it and the `order` before it, in its own sequence, are complete. The
    others are taken as given, and keep their place in time.

    Attributes:
        intercept: `(d,)`.
        coefficients: `(order, d, d)`.
        noise: `(d, d)`, the covariance of `e`.
        given: how many complete positions must precede one that is scored, if more than `order`.
        center: `(d,)`, a point near the data, about which sums keep their digits. Fitting finds it.

    >>> halving = jp.Autoregression([0.0], [[[0.5]]], [[1.0]])
    >>> jp.markov.residuals(halving, [4.0, 3.0]).tolist()
    [nan, 1.0]
    """

    intercept: Array = parameter("real", "d")
    coefficients: Array = parameter("real", "order", "d", "d")
    noise: Array = parameter("covariance", "d", "d")
    given: int | None = static(default=None)
    center: Any = parameter(Derived(Domain()), "d", default=None)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.center is None and hasattr(self.intercept, "shape"):
            object.__setattr__(self, "center", namespace(self.intercept).zeros_like(self.intercept))

    @property
    def _order(self) -> int:
        return self.coefficients.shape[-3]

    @property
    def _slopes(self) -> Array:
        """`(..., order * d, d)`, on the earlier values side by side."""
        *batch, order, d, _ = self.coefficients.shape
        return self.coefficients.mT.reshape(*batch, order * d, d)

    def _as_coefficients(self, slopes: Array) -> Array:
        return slopes.reshape(self.coefficients.shape).mT

    def _pull(self, constant: Array, slopes: Array, point: Array) -> Array:
        """`constant`, plus the effect of lags that are all at `point`, less `point`, exactly."""
        identity = jnp.broadcast_to(jnp.eye(point.shape[-1], dtype=point.dtype), self.noise.shape)
        terms = jnp.concatenate([slopes, -identity], -2), jnp.tile(point, self._order + 1)
        at = jnp.vectorize(lambda a, b, c: Linear(a, b).at(c), signature="(d),(p,d),(p)->(d)")
        return at(constant, *terms)

    @property
    def _drift(self) -> Array:
        """How far the prediction lies from `center`, when all the lags are there."""
        return self._pull(self.intercept, self._slopes, lax.stop_gradient(self.center))

    def _holding(
        self, drift: Array, slopes: Array, noise: Array, center: Array
    ) -> "Autoregression":
        intercept = -self._pull(-drift, slopes, center)
        return Autoregression(intercept, self._as_coefficients(slopes), noise, self.given, center)

    def _declared(self) -> list[Declared]:
        order = self.coefficients.shape[self.intercept.ndim - 1 :][:1]
        return refined(super()._declared(), coefficients=(Domain(), (*order, "d", "d")))

    def _check(self, batch: tuple[int, ...]) -> None:
        super()._check(batch)
        _checked_given(self.given, self._order)

    def _support(self) -> Support:
        lags = self._order if self.given is None else self.given
        return Support("real", order=1, depth=self.intercept.shape[-1], lags=lags, is_series=True)

    def _e_step(self, form: Form = COMPLETE, hard: Hard = SOFT) -> EStep:
        return _AutoregressionEStep(self)

    def _m_step(self, statistics: Moments) -> tuple["Autoregression", Diagnostics]:
        d, center = self.center.shape[1], lax.stop_gradient(self.center)
        found = regress(statistics, jnp.tile(center, self._order), self.noise, center)
        moved = found.center[:, :d] if self._order else center + (self._drift + found.shift)
        away = jnp.tile(moved - center, self._order)
        toward = jnp.tile(moved, self._order) - found.center
        drift = (
            self._drift + found.shift - (moved - center) + einsum("kp,kpd->kd", away, self._slopes)
        )
        drift += einsum("kdp,kp->kd", found.slope, toward)
        following = self._holding(drift, self._slopes + found.slope.mT, found.noise, moved)
        return following, found.diagnostics

    def _positions(self, statistics: Moments) -> Array:
        return statistics.share.sum()

    def _recentred(self, statistics: Moments, previous: "Autoregression") -> Moments:
        return refitted(
            statistics, jnp.tile(self.center - previous.center, self._order), self.noise
        )

    def _standardized_residuals(self, values: Array) -> Array:
        """Of one model, `(rows, positions, d)`, with NaN where a position is not scored."""
        _, found, is_scored = _AutoregressionEStep(as_stack(self)).residuals(values)
        deviations = jnp.sqrt(diagonal(self.noise))[None, None]
        return jnp.where(is_scored[..., None], found[0], jnp.nan) / deviations

    @property
    def _units(self) -> Array:
        """Of `_slopes`."""
        deviations = jnp.sqrt(diagonal(self.noise))
        return deviations[..., None, :] / jnp.tile(deviations, self._order)[..., None]

    def _standardized(self, change: "Autoregression") -> "Autoregression":
        effect = einsum("kp,kpd->kd", jnp.tile(self.center, self._order), change._slopes)
        shift, noise = standardized_normal(self.noise, change.intercept + effect, change.noise)
        slopes = self._as_coefficients(change._slopes / self._units)
        return Autoregression(shift, slopes, noise, self.given)

    def _constrain(self, free: Free) -> "Autoregression":
        """The coefficients turn about `center`, so that the intercept need not follow."""
        change = free("coefficients", self.coefficients.shape) * self._as_coefficients(self._units)
        intercept = move_vectors(free, "intercept", self.intercept, self.noise)
        intercept -= (change * self.center[..., None, None, :]).sum((-3, -1))
        noise = move_covariances(free, "noise", self.noise)
        return Autoregression(intercept, self.coefficients + change, noise, self.given, self.center)

    @property
    def _system(self) -> System:
        """One model, as a state-space model whose state is the latest values, less `center`."""
        d, dtype = len(self.intercept), self.intercept.dtype
        size = max(self._order, 1) * d
        matrix = jnp.eye(size, k=-d, dtype=dtype).at[:d, : self._order * d].set(self._slopes.T)
        scales = jnp.tile(diagonal(self.noise), size // d)
        noise = jnp.diag(_EXACT * scales).at[:d, :d].set(self.noise)
        step = Step(matrix, jnp.pad(self._drift, (0, size - d)), noise)
        first = jnp.tile(self._level - self.center, size // d), jnp.diag(_VAGUE * scales)
        sensor = Sensor(jnp.eye(d, size, dtype=dtype), _EXACT * self.noise)
        return System(Dynamics(*first, step), sensor, self.center)

    @property
    def _level(self) -> Array:
        """Of one model: its stationary mean, or along a unit root its `center`."""
        scales = jnp.sqrt(diagonal(self.noise))
        identity = jnp.eye(len(scales), dtype=scales.dtype)
        matrix = (identity - self.coefficients.sum(0)) * scales[None] / scales[:, None]
        factor = factor_of(matmul(matrix.T, matrix) + 1e-6 * identity)
        shift = matmul(matmul(factor, matmul(self._drift / scales, matrix)), factor)
        return self.center + scales * shift

    def mean_vector(self) -> Array:
        raise ValueError("the moments of a series depend on the position: use markov.forecast")

    covariance_matrix = mean_vector

    def marginal(self, columns: Columns) -> Model:
        raise ValueError("some columns of an Autoregression are no autoregression: fit them anew")


def _as_windows(values: Array, lags: Any) -> Array:
    """`(rows, positions, (1 + lags) * d)`."""
    return windows(values, lags) if values.ndim == 3 else values[:, None]


class _AutoregressionEStep(EStep):
    def __init__(self, model: Autoregression) -> None:
        (k, d), self.model = model.intercept.shape, model
        self.factor, self.drift = factor_of(model.noise), model._drift
        self.entry_cost = 2 * k * (model._order + 2)
        self.row_cost = d * self.entry_cost

    def residuals(self, values: Array) -> tuple[Array, Array, Array]:
        """The earlier values and the residuals `(k, rows, positions, ...)`; and which count."""
        model, d = self.model, self.drift.shape[1]
        rows = _as_windows(values, model._support().lags)[..., : (1 + model._order) * d]
        is_scored = ~jnp.isnan(rows[..., 0])
        center = jnp.tile(lax.stop_gradient(model.center), 1 + model._order)[:, None, None]
        rows = jnp.where(is_scored[None, ..., None], rows[None] - center, 0)
        expected = self.drift[:, None, None] + einsum(
            "krtp,kpd->krtd", rows[..., d:], model._slopes
        )
        return rows[..., d:], rows[..., :d] - expected, is_scored

    def infer(self, block: Block) -> tuple[Array, Any]:
        _, residuals, is_scored = found = self.residuals(block.values)
        squares = (einsum("kij,krtj->krti", self.factor, residuals) ** 2).sum(3)
        constant = log_determinant(self.factor) + residuals.shape[3] * LOG_TWO_PI
        scores = jnp.where(is_scored[None], -(squares + constant[:, None, None]) / 2, 0)
        return long_sum(scores), (block.values, *found)

    def statistics(self, hidden: Any, responsibilities: Array) -> Moments:
        k = len(responsibilities)
        weights = (responsibilities[..., None] * hidden[3][None]).reshape(k, -1)
        vectors = jnp.concatenate(hidden[1:3], 3).reshape(*weights.shape, -1)
        weighted, share = vectors * weights[..., None], long_sum(weights)[:, None]
        return Moments(share, share, long_sum(weighted.mT), matmul(weighted.mT, vectors))

    def sampler(self, length: int | None) -> Sampler:
        """Without a length, the recipes of positions, which an HMM unrolls."""
        model, (k, d) = self.model, self.drift.shape
        level = jax.vmap(lambda each: each._level)(model)
        drift, roots = model._pull(model.intercept, model._slopes, level), cholesky(model.noise)
        fixed = jnp.concatenate([level, drift, model._slopes.reshape(k, -1)], 1)

        def draw(key: Array, component: Array, covariates: Array | None) -> Array:
            shape = len(component), 1 if length is None else length
            normal = jax.random.normal(key, (*shape, d), drift.dtype)
            recipes = jnp.broadcast_to(fixed[component, None], (*shape, fixed.shape[1]))
            recipes = recipes.at[..., d : 2 * d].add(
                einsum("rij,rtj->rti", roots[component], normal)
            )
            return recipes[:, 0] if length is None else unrolled(recipes, d)

        return draw

    def _smoother(self, hidden: Any) -> EStep:
        if hidden[0].ndim == 2:
            raise NotDefined(
                "a switching autoregression cannot fill gaps: impute from one autoregression, or "
                "from a state_space model"
            )
        return StateSpaceEStep(jax.vmap(lambda each: each._system)(self.model), INCOMPLETE)

    def fill(self, hidden: Any, responsibilities: Array) -> Array:
        return self._smoother(hidden).fill(hidden, responsibilities)

    def fill_at_random(self, key: Array, hidden: Any, component: Array) -> Array:
        return self._smoother(hidden).fill_at_random(key, hidden, component)


@dataclasses.dataclass(frozen=True)
class autoregression(Family[Autoregression]):
    """The family of `Autoregression` models, whose likelihood takes first positions as given.

    Data is `(n, length, d)`, a list of sequences `(length, d)` of any lengths, or one `(length,)`.
    A mixture of them clusters sequences, and `hmm(autoregression(order), k)` switches among them.

    Args:
        order: how many earlier positions each depends on; 0 is white noise.
        given: as in `Autoregression`. `select` sets it, to score all orders on the same positions.

    >>> x = np.random.default_rng(0).normal(size=5000).cumsum()
    >>> jp.fit(jax.random.key(0), jp.autoregression(1), x).model.coefficients.round(2).tolist()
    [[[1.0]]]
    """

    order: int
    given: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "order", whole_number("order", self.order, 0))
        object.__setattr__(self, "given", _checked_given(self.given, self.order))

    @property
    def _lags(self) -> int:
        return self.order if self.given is None else self.given

    def _conditioned_on(self, lags: int) -> "autoregression":
        return autoregression(self.order, None if lags == self.order else lags)

    def _support(self) -> Support:
        return Support("real", order=1, lags=self._lags, is_series=True)

    def _table(self, values: Array, weights: Array) -> tuple[Array, Array, int]:
        """The windows as rows, their weights, and the columns of a position."""
        rows = _as_windows(values, self._lags)
        table = rows.reshape(-1, rows.shape[2])
        return table, jnp.repeat(weights, rows.shape[1], -1), rows.shape[2] // (1 + self._lags)

    def _embed(self, block: Block, weights: Array) -> Array:
        """Of a position, as of a regression's row. A sequence has the means, and their sizes."""
        table, each, d = self._table(block.values, weights)
        earlier = jnp.nan_to_num(standardize(table[:, d : d * (1 + self.order)], each))
        features = regression()._embed(Block(table[:, :d], earlier), each)
        if block.values.ndim == 2:
            return features
        features = jnp.concatenate([features, abs(features[:, :d])], 1)
        return standardize(
            jnp.nanmean(features.reshape(len(weights), -1, features.shape[1]), 1), weights
        )

    def _start(self, key: Array, sample: Sample) -> Autoregression:
        if sample.values.ndim == 3 and sample.values.shape[1] <= self._lags:
            raise ValueError(
                f"no sequence of x is longer than the {self._lags} position(s) that are given"
            )
        overall = sample.weights.sum(0, keepdims=True)
        shares = ratio(sample.weights.sum(1, keepdims=True), overall.sum(), 1.0)
        smoothed = sample.weights + _START_SMOOTHING * jnp.maximum(shares, 0.01) * overall
        table, weights, d = self._table(sample.values, smoothed)
        mean = group_means(table[:, :d], weights)
        variances = column_variances(table[:, :d], weights.sum(0))[None] + variance_floor(mean**2)
        slopes = jnp.zeros((len(mean), self.order, d, d), mean.dtype)
        white = Autoregression(mean, slopes, diagonal_matrix(variances), self.given, mean)
        e_step = white._e_step()
        return white._m_step(e_step.statistics(e_step.infer(Block(table))[1], weights))[0]
