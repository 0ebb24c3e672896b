"""The multivariate normal distribution, and the product of two of its densities.

`family.py` starts these models. The arithmetic of their E-step is in the quadratic forms
(`quadratic.py`), and that of their M-step in `covariance.py`. The methods named `block_...` take a
*stacked* model, whose arrays have a first axis of `k` components, as `protocol/model.py` describes.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxprob.models.tables.gaussian.covariance import Ellipsoids
from jaxprob.models.tables.gaussian.domains import normal_domains
from jaxprob.models.tables.gaussian.prior import ShrinkingModel, by_column, prior_domain, prior_of
from jaxprob.models.tables.gaussian.quadratic import Moments, QuadraticForm
from jaxprob.models.tables.gaussian.structures import ITERATED, Structure
from jaxprob.numerics.algebra.linalg import diagonal, matmul, precision_cholesky
from jaxprob.numerics.functions.special import LOG_TWO_PI
from jaxprob.numerics.functions.tails import Tails
from jaxprob.protocol.blocks import Block, Columns
from jaxprob.protocol.e_step import COMPLETE, SOFT, EStep, Form, Hard
from jaxprob.protocol.labelling import NamedArray, Place
from jaxprob.protocol.model import as_stack, plus_offset
from jaxprob.protocol.parameters.declared import Declared, refined
from jaxprob.protocol.parameters.fields import constant, parameter, static
from jaxprob.protocol.parameters.pytree import pytree, stack, unstack
from jaxprob.protocol.results.fit import Diagnostics
from jaxprob.protocol.support import MEASUREMENTS, Support
from jaxprob.protocol.titles import require_titles, titled, titles_of
from jaxprob.protocol.validation import checked_model
from jaxprob.protocol.verb import verb
from jaxprob.runtime.errors import one_of
from jaxprob.runtime.programs import program


@pytree
class Gaussian(ShrinkingModel):
    """A normal distribution.

    Attributes:
        mean: `(d,)`.
        covariance: `(d, d)`; `(d,)` when diagonal; `()` when spherical.
        tied: whether fitting gives the components of a mixture one covariance. Each of them
            holds a copy.
        structure: mclust's code for what else fitting makes them share, such as `"VEV"`.
        prior: `(d,)` or `(d, d)`, the covariance of rows that fitting adds to each component.
        prior_rows: `()`, how many it adds, if not one.

    >>> round(float(jp.log_prob(jp.Gaussian([0.0, 0.0], 1.0), [[1.0, np.nan]])[0]), 4)
    -1.4189
    """

    mean: Array = parameter("real", "d")
    covariance: Array = parameter("covariance", "d", "d")
    tied: bool = static(default=False)
    structure: str | None = static(default=None)
    prior: Any = constant("nonnegative", "d", default=None)
    prior_rows: Any = constant("nonnegative", default=None)

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of("structure", self.structure, (None, *ITERATED))
        if self.tied and self.structure:
            raise ValueError(f"{self.structure!r} says what is shared: leave tied out")

    @property
    def _structure(self) -> Structure | None:
        """The parsed form of the code `structure`, if there is one."""
        return None if self.structure is None else Structure.of(self.structure)

    def with_ellipsoids(self, mean: Array, covariance: Array) -> Self:
        """Return a copy with this mean and covariance, and the same options and prior."""
        return dataclasses.replace(self, mean=mean, covariance=covariance)

    @property
    def _ellipsoids(self) -> Ellipsoids:
        return Ellipsoids(self.mean, self.covariance)

    def declared_fields(self) -> list[Declared]:
        """Give the mean and the covariance domains that suit the kind, tie and structure."""
        mean, (spread, axes) = normal_domains(
            self.mean, self.covariance, self.tied, self._structure
        )
        # A code with an I is diagonal, and any other is full, whatever shape the array has.
        axes = ("d",) * (2 - ("I" in self.structure)) if self.structure else axes
        return refined(
            super().declared_fields(), mean=mean, covariance=(spread, axes), **prior_domain(self)
        )

    def data_support(self) -> Support:
        return Support.of_table(MEASUREMENTS, self.mean.shape[-1])

    def shifted_by(self, offsets: Array | None) -> Self:
        return self.with_parameters({"mean": plus_offset(self.mean, offsets)})

    def block_e_step(self, form: Form = COMPLETE, hard: Hard = SOFT) -> EStep:
        return _GaussianEStep(self._ellipsoids.quadratic(form, hard, self.tied))

    def block_m_step(self, statistics: Moments) -> tuple[Self, Diagnostics]:
        """Set each component to the weighted mean and covariance of the rows.

            mean = mean + first / weight
            covariance = (second - outer(first, first) / weight) / share

        A prior first adds `prior_rows * prior` to `second`, and `prior_rows` to `share`.
        `Ellipsoids.m_step` applies any tie or structure, and the floors.
        """
        if prior := prior_of(self):
            statistics = prior.added_to(statistics)
        ellipsoids, diagnostics = self._ellipsoids.m_step(statistics, self.tied, self._structure)
        return self.with_ellipsoids(*ellipsoids), diagnostics

    @property
    def shrinkable_covariance(self) -> Array:
        return by_column(self.covariance, self.mean)

    def recentred_statistics(self, statistics: Moments, previous: "Gaussian") -> Moments:
        return statistics.about(self.mean - previous.mean)

    def mean_vector(self) -> Array:
        return jnp.asarray(self.mean)

    def covariance_matrix(self) -> Array:
        return as_stack(self)._ellipsoids.matrices[0]

    def marginal(self, columns: Columns) -> "Gaussian":
        return Gaussian(*unstack(as_stack(self)._ellipsoids.marginal(columns)), self.tied)

    def condition(self, columns: Columns, values: Array, rest: Columns) -> "Gaussian":
        conditional = as_stack(self)._ellipsoids.condition(
            columns, jnp.asarray(values, float)[None], rest
        )
        return Gaussian(*unstack(conditional), self.tied)

    def log_tails(self, row: Array) -> Tails:
        return Tails.normal((row - self.mean) / jnp.sqrt(diagonal(self.covariance_matrix())))

    def summary_arrays(self, at: Place) -> Iterator[NamedArray]:
        """Yield the mean, and the covariance or the variances."""
        columns = at.columns(self)
        yield at.table("mean", self.mean, columns)
        is_full = self.covariance.ndim > self.mean.ndim
        yield at.spread("covariance" if is_full else "variance", self.covariance, columns)


class _GaussianEStep(EStep):
    """The E-step of `k` Gaussians, whose arithmetic the quadratic form `form` does."""

    def __init__(self, form: QuadraticForm) -> None:
        self.form, self.row_cost, self.cancellation = form, form.row_cost, form.cancellation

    def infer(self, block: Block) -> tuple[Array, Any]:
        """Score each row's `dims` observed entries, which lie at the distance `squared`.

        log p(x) = -(squared + log det covariance + dims * log(2 pi)) / 2
        """
        squared, log_det, dims, hidden = self.form.measure(block.values)
        return -0.5 * (squared + (log_det + dims * LOG_TWO_PI)), hidden

    def statistics(self, hidden: Any, responsibilities: Array) -> Any:
        """Return the form's sums over a block, which `finish` turns into `Moments`.

            share = weight = sum(r)
            first = sum(r * E[x - mean])
            second = sum(r * E[outer(x - mean, x - mean)])

        Here `r` is a row's responsibility, and the expectations are over its missing values. A
        diagonal form leaves those out instead.
        """
        return self.form.moments(hidden, responsibilities, responsibilities)

    def finish(self, statistics: Any) -> Moments:
        return self.form.finish(statistics)

    def draw(self, key: Array, component: Array, covariates: Array | None = None) -> Array:
        return self.form.mean[component] + self.form.noise(key, component)

    def fill(self, hidden: Any, responsibilities: Array) -> Array:
        return self.form.missing_means(hidden, responsibilities)

    def fill_at_random(self, key: Array, hidden: Any, component: Array) -> Array:
        """Add noise with the conditional covariance to each `component`'s conditional means."""
        mean = self.form.mean
        responsibilities = jax.nn.one_hot(component, len(mean), dtype=mean.dtype, axis=0)
        return self.fill(hidden, responsibilities) + self.form.missing_noise(key, hidden, component)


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
    require_titles(titles_of(first), titles_of(second))
    both, log_scale = _multiply(*models)
    return titled(both, titles_of(second) | titles_of(first)), log_scale


@program
def _multiply(first: Gaussian, second: Gaussian) -> tuple[Gaussian, Array]:
    """Return the normalised product of `N(a, A)` and `N(b, B)`, and the log of its scale.

        mean = a + A inverse(A + B) (b - a)
        covariance = A inverse(A + B) B
        log_scale = log N(b; a, A + B)

    In this form only the sum of the covariances is factorised.
    """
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
    log_scale = Gaussian(a.mean, total).block_e_step().infer(Block(b.mean))[0][0, 0]
    return unstack(Gaussian(mean, covariance)), log_scale
