"""The multivariate normal distribution."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxprob.core.blocks import Sample
from jaxprob.core.e_step import COMPLETE, SOFT, EStep, Form, Hard
from jaxprob.core.errors import one_of
from jaxprob.core.parameters import checked_model
from jaxprob.core.programs import program
from jaxprob.core.protocol import Family, Model
from jaxprob.core.pytree import pytree, stack, static, unstack
from jaxprob.core.result import Diagnostics
from jaxprob.core.support import Support
from jaxprob.core.verbs import verb
from jaxprob.families.gaussian import covariance as covariances
from jaxprob.families.gaussian.covariance import Ellipsoids
from jaxprob.families.gaussian.quadratic import Moments, QuadraticForm
from jaxprob.numerics.bijectors import Free
from jaxprob.numerics.changes import standardize_normal
from jaxprob.numerics.linalg import matmul, precision_cholesky
from jaxprob.numerics.special import LOG_TWO_PI


@pytree
class Gaussian(Model):
    """A normal distribution.

    Attributes:
        mean: `(d,)`.
        covariance: `(d, d)`; `(d,)` when diagonal; `()` when spherical.
        tied: whether fitting gives the components of a mixture one covariance. Each of them
            holds a copy.

    >>> round(float(jp.log_prob(jp.Gaussian([0.0, 0.0], 1.0), [[1.0, np.nan]])[0]), 4)
    -1.4189
    """

    mean: Array
    covariance: Array
    tied: bool = static(default=False)

    @property
    def _ellipsoids(self) -> Ellipsoids:
        return Ellipsoids(self.mean, self.covariance)

    def _check(self, batch: tuple[int, ...]) -> None:
        covariances.check_shapes("covariance", self.mean, self.covariance, batch)

    def _check_values(self) -> None:
        covariances.check_values("covariance", self.mean, self.covariance)

    def _support(self) -> Support:
        return Support("real", self.mean.shape[-1])

    def _e_step(self, form: Form = COMPLETE, hard: Hard = SOFT) -> EStep:
        return _GaussianEStep(self._ellipsoids.quadratic(form, hard))

    def _m_step(self, statistics: Moments) -> tuple["Gaussian", Diagnostics]:
        ellipsoids, diagnostics = self._ellipsoids.m_step(statistics, self.tied)
        return Gaussian(*ellipsoids, self.tied), diagnostics

    def _recentred(self, statistics: Moments, previous: "Gaussian") -> Moments:
        return statistics.about(self.mean - previous.mean)

    def _standardized(self, change: "Gaussian") -> "Gaussian":
        return Gaussian(*standardize_normal(self.covariance, *change._ellipsoids), self.tied)

    def _moved(self, change: "Gaussian") -> "Gaussian":
        return Gaussian(*self._ellipsoids.moved(change._ellipsoids), self.tied)

    def _constrain(self, free: Free) -> "Gaussian":
        moved = covariances.constrain(free, "covariance", self.mean, self.covariance, self.tied)
        return Gaussian(*moved, self.tied)

    def _parameter_count(self) -> int:
        return self._ellipsoids.parameter_count(self.tied)

    def _marginal(self, columns: tuple[int, ...]) -> "Gaussian":
        return Gaussian(*self._ellipsoids.marginal(columns), self.tied)

    def _condition(self, given: Any, values: Array, rest: Any) -> "Gaussian":
        return Gaussian(*self._ellipsoids.condition(given, values, rest), self.tied)

    def _mean(self) -> Array:
        return self.mean

    def _covariance(self) -> Array:
        return self._ellipsoids.matrices


class _GaussianEStep(EStep):
    def __init__(self, form: QuadraticForm) -> None:
        self.form, self.row_cost, self.cancellation = form, form.row_cost, form.cancellation

    def infer(self, block: Array) -> tuple[Array, Any]:
        squared, log_det, dims, hidden = self.form.measure(block)
        return -0.5 * (squared + (log_det + dims * LOG_TWO_PI)), hidden

    def statistics(self, hidden: Any, responsibilities: Array) -> Any:
        return self.form.moments(hidden, responsibilities, responsibilities)

    def finish(self, statistics: Any) -> Moments:
        return self.form.finish(statistics)

    def draw(self, key: Array, component: Array) -> Array:
        return self.form.mean[component] + self.form.noise(key, component)

    def fill(self, hidden: Any, responsibilities: Array) -> Array:
        return self.form.missing_means(hidden, responsibilities)

    def fill_at_random(self, key: Array, hidden: Any, component: Array) -> Array:
        mean = self.form.mean
        responsibilities = jax.nn.one_hot(component, len(mean), dtype=mean.dtype, axis=0)
        return self.fill(hidden, responsibilities) + self.form.missing_noise(key, hidden, component)


@dataclasses.dataclass(frozen=True)
class gaussian(Family[Gaussian]):
    """The family of `Gaussian` models, for data `(n, d)`.

    Args:
        covariance: `"full"`, `"diag"` or `"spherical"`.
        tied: whether the components of a mixture share one covariance.

    >>> jp.fit(jax.random.key(0), jp.gaussian("diag"), [[0.0, 1.0], [2.0, 5.0]]).model.covariance
    Array([1., 4.], dtype=float32)
    """

    covariance: str = "full"
    tied: bool = False

    def __post_init__(self) -> None:
        one_of("covariance", self.covariance, covariances.STRUCTURES)
        one_of("tied", self.tied, (False, True))

    def _support(self) -> Support:
        return Support("real")

    def _start(self, key: Array, sample: Sample) -> Gaussian:
        ellipsoids = covariances.start(sample.block, sample.weights, self.covariance, self.tied)
        return Gaussian(*ellipsoids, self.tied)


@verb
def multiply(first: Gaussian, second: Gaussian) -> tuple[Gaussian, Array]:
    """The product of two Gaussian densities over the same `d` columns.

    Returns a `Gaussian` and a scalar `log_scale`, so that at every `x`,
    `log p1(x) + log p2(x) = log p(x) + log_scale`. The covariance has the more general of the two
    structures.

    >>> both, log_scale = jp.multiply(jp.Gaussian([0.0], 1.0), jp.Gaussian([2.0], 1.0))
    >>> float(both.mean[0]), float(both.covariance)
    (1.0, 0.5)
    """
    models = checked_model(first), checked_model(second)
    if not (isinstance(models[0], Gaussian) and isinstance(models[1], Gaussian)):
        names = " and a ".join(type(model).__name__ for model in models)
        raise TypeError(f"multiply takes two Gaussian models, not a {names}")
    widths = len(models[0].mean), len(models[1].mean)
    if widths[0] != widths[1]:
        raise ValueError(f"the Gaussians must have the same width, not {widths[0]} and {widths[1]}")
    return _multiply(*models)


@program
def _multiply(first: Gaussian, second: Gaussian) -> tuple[Gaussian, Array]:
    a, b = stack(first)._ellipsoids, stack(second)._ellipsoids
    if a.is_full or b.is_full:
        total = a.matrices + b.matrices
        factor = precision_cholesky(total)
        left, right = matmul(factor, a.matrices).mT, matmul(factor, b.matrices).mT
        mean = a.mean + matmul(left, matmul(factor, (b.mean - a.mean)[..., None]))[..., 0]
        covariance = matmul(left, right.mT)
        covariance = (covariance + covariance.mT) / 2
    else:
        total = a.variances + b.variances
        mean = a.mean + a.variances / total * (b.mean - a.mean)
        covariance = jnp.asarray(a.variances / total * b.variances)
        covariance = covariance[:, 0] if a.covariance.ndim == b.covariance.ndim == 1 else covariance
    log_scale = Gaussian(a.mean, total)._e_step().infer(b.mean)[0][0, 0]
    return unstack(Gaussian(mean, covariance)), log_scale
