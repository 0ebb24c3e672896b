"""The normal-Wishart posterior over the mean and the covariance of a Gaussian.

    precision ~ Wishart(df, inverse(df * covariance))
    mean | precision ~ Normal(the field `mean`, inverse(mean_rows * precision))

So the field `covariance` is the inverse of the expected precision, and a Gaussian with these two
fields gives the E-step, but for an offset. A diagonal covariance has such a posterior for each
column on its own. A spherical one has a single precision, which all the columns inform, and a tied
one has a single precision for all the components, of which each holds a copy.

`conjugate.py` says what the methods are for, and `normal_prior.py` what the prior and the `blur`
are. A Wishart in `d` dimensions is built from gammas of the *shapes* `(df - j) / 2`, for `j` from 0
to `d - 1`. The formulas below are sums over those, with only `j = 0` if the covariance is not full.
"""

from collections.abc import Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.models.bayesian.conjugate import Conjugate, Counts, Offset, summed_over
from jaxprob.models.bayesian.marginals import with_inverse_wishart, with_student
from jaxprob.models.bayesian.normal_prior import scales_of
from jaxprob.models.bayesian.predictive import IndependentT
from jaxprob.models.tables.gaussian.covariance import Ellipsoids
from jaxprob.models.tables.gaussian.domains import normal_domains
from jaxprob.models.tables.gaussian.model import Gaussian
from jaxprob.models.tables.gaussian.quadratic import Moments
from jaxprob.models.tables.gaussian.student_t import StudentT
from jaxprob.numerics.algebra.linalg import (
    cholesky,
    diagonal,
    diagonal_matrix,
    einsum,
    factor_of,
    log_determinant,
    matmul,
    outer,
)
from jaxprob.numerics.constraints.domains import Fixed
from jaxprob.numerics.functions.divergences import reduced_log_gamma, shape_divergence
from jaxprob.numerics.functions.special import LOG_TWO_PI, log_minus_digamma, relative_deviance
from jaxprob.protocol.blocks import Block, Sample
from jaxprob.protocol.e_step import COMPLETE, SOFT, EStep, Form, Hard
from jaxprob.protocol.labelling import NamedArray, Place
from jaxprob.protocol.model import Model, plus_offset
from jaxprob.protocol.parameters.declared import Declared, refined
from jaxprob.protocol.parameters.fields import constant, parameter, static
from jaxprob.protocol.parameters.pytree import pytree
from jaxprob.protocol.results.fit import Diagnostics
from jaxprob.protocol.support import MEASUREMENTS, Support

# The prior's degrees of freedom exceed the dimension of a precision by this. It is the least whole
# number that gives the covariance a mean.
_SPARE_DF = 2


def _like(numbers: Any, array: Any) -> Any:
    """Return `numbers` with trailing axes of length 1, so that they broadcast against `array`."""
    return numbers.reshape(numbers.shape + (1,) * (array.ndim - numbers.ndim))


@pytree
class BayesianGaussian(Conjugate):
    """A posterior over the mean and the covariance of a Gaussian.

    Attributes:
        mean: `(d,)`, the posterior mean.
        covariance: the inverse of the expected precision, shaped as a `Gaussian`'s.
        mean_rows: how many rows the mean rests on. It is `()` if the covariance is full, or `(d,)`.
        df: the degrees of freedom of the precision. It is `(d,)` if that is diagonal, or `()`.
        prior_mean, prior_covariance, prior_mean_rows, prior_df: the same four, before any row.
        blur: `(d, d)` if full, or `(d,)`: a covariance that is added to each row, for its rounding.
        is_counted: `(d,)`, with 0 for a constant column that a spherical variance leaves out.
        tied: whether the components share one precision.
    """

    mean: Array = parameter("real", "d")
    covariance: Array = parameter("covariance", "d", "d")
    mean_rows: Array = parameter("positive")
    df: Array = parameter("positive")
    prior_mean: Array = constant("real", "d")
    prior_covariance: Array = constant("covariance", "d", "d")
    prior_mean_rows: Array = constant("positive")
    prior_df: Array = constant("positive")
    blur: Array = constant("real", "d")
    is_counted: Array = constant("nonnegative", "d")
    tied: bool = static(default=False)

    @classmethod
    def started(cls, plain: Gaussian, sample: Sample) -> Self:
        """Return the first posteriors, from the ordinary start `plain` of the groups of `sample`.

        The prior on a mean counts as a fraction of a row, and is about as wide as all the data.
        """
        (k, d), axes, sizes = plain.mean.shape, plain.covariance.ndim - 1, sample.weights.sum(1)
        scales = scales_of(sample.values, sample.weights.sum(0), k, is_full=axes == 2)
        covariance, blur, is_counted = scales.covariance, scales.blur, jnp.ones(d)
        mean_rows = (diagonal(covariance) if axes == 2 else covariance) / scales.variances
        df, rows = jnp.full((d,) * (axes == 1), (d if axes == 2 else 1.0) + _SPARE_DF, float), sizes
        if axes == 2:
            mean_rows = 1 / (1 / mean_rows).mean()
        if axes == 0:
            is_counted = (~scales.is_constant | scales.is_constant.all()).astype(blur.dtype)
            covariance, blur = covariance.mean(where=is_counted > 0), blur * is_counted
            mean_rows, rows = jnp.minimum(covariance / scales.variances, 1), rows * is_counted.sum()
        fixed = scales.mean, covariance, mean_rows, df, blur, is_counted
        mean, covariance, mean_rows, df, blur, is_counted = (
            jnp.broadcast_to(array, (k, *array.shape)) for array in fixed
        )
        rows = _like(jnp.full_like(rows, rows.sum()) if plain.tied else rows, df)
        sizes = _like(sizes, mean_rows) * (1 if axes == 2 else is_counted)
        shift = _like(sizes / (mean_rows + sizes), mean) * (plain.mean - mean)
        blurred = plain.covariance + (blur if axes else blur.mean(1))
        widening = _like(rows / (df + rows), covariance) * (blurred - covariance)
        posterior = mean + shift, covariance + widening, mean_rows + sizes, df + rows
        return cls(*posterior, mean, covariance, mean_rows, df, blur, is_counted, plain.tied)

    @property
    def _axes(self) -> int:
        """The number of axes of one covariance: 2 if it is full, 1 if diagonal, 0 if spherical."""
        return self.covariance.ndim - self.mean.ndim + 1

    @property
    def _marginal_df(self) -> Array:
        """The degrees of freedom of one variance on its own, shaped as `df`."""
        return self.df - (self.mean.shape[-1] - 1) * (self._axes == 2)

    def declared_fields(self) -> list[Declared]:
        """Give each array the axes and the domain that suit the kind of covariance."""
        location, (spread, axes) = normal_domains(self.mean, self.covariance, self.tied)
        fields = super().declared_fields()
        domains = {field.name: field.domain for field in fields}
        of_rows, of_df = ("d",) * (len(axes) < 2), ("d",) * (len(axes) == 1)
        return refined(
            fields,
            mean=location,
            covariance=(spread, axes),
            mean_rows=(Counts(self.prior_mean_rows), of_rows),
            df=(Counts(self.prior_df), of_df),
            prior_covariance=(Fixed(spread), axes),
            prior_mean_rows=(domains["prior_mean_rows"], of_rows),
            prior_df=(domains["prior_df"], of_df),
            blur=(domains["blur"], axes or ("d",)),
        )

    def data_support(self) -> Support:
        return Support.of_table(MEASUREMENTS, self.mean.shape[-1])

    def shifted_by(self, offsets: Array | None) -> Self:
        means = {"mean": self.mean, "prior_mean": self.prior_mean}
        return self.with_parameters({name: plus_offset(means[name], offsets) for name in means})

    def recentred_statistics(self, statistics: Moments, previous: Self) -> Moments:
        return statistics.about(self.mean - previous.mean)

    def _shapes(self, df: Array) -> tuple[Array, Array, Array]:
        """Return the shapes `(k, j)` of a Wishart's gammas, the indices, and `log(1 - j / df)`."""
        df = df.reshape(len(df), -1)
        j = jnp.arange(self.mean.shape[1] if self._axes == 2 else 1, dtype=df.dtype)[None]
        return (df - j) / 2, j, jnp.log1p(-j / df)

    def block_e_step(self, form: Form = COMPLETE, hard: Hard = SOFT) -> EStep:
        """Score a row by the Gaussian of `mean` and `covariance`, plus an offset for each column.

        The offset is half of `E[log precision] - log E[precision] - 1 / mean_rows`, less what the
        blur adds to a row's squared distance.
        """
        inner = Gaussian(self.mean, self.covariance, self.tied).block_e_step(form)
        shapes, _, logs = self._shapes(self.df)
        offsets = logs - log_minus_digamma(shapes) - 1 / _like(self.mean_rows, self.mean)
        if self._axes == 2:
            factor = factor_of(self.covariance)
            offsets -= (matmul(factor, self.blur) * factor).sum(2)
            return _FullOffset(inner, offsets / 2, form.missing)
        variances = _like(self.covariance, self.mean)
        # A column that is not counted gives back the Gaussian's normalising constant.
        offsets = jnp.where(
            self.is_counted > 0, offsets - self.blur / variances, jnp.log(variances) + LOG_TWO_PI
        )
        return Offset(inner, offsets / 2, form.missing)

    def block_m_step(self, statistics: Moments) -> tuple[Self, Diagnostics]:
        """Take a Gaussian's M-step, with the prior added to the moments as if it were rows.

        The components of a tied covariance, and the columns of a spherical one, each get an equal
        share of its prior, since that M-step sums over them.
        """
        (k, d), axes, second = self.mean.shape, self._axes, statistics.second
        rows, first = statistics.weight, statistics.first
        if axes < 2:
            rows, first = rows * self.is_counted, first * self.is_counted
        copies = (k if self.tied else 1) * (d if axes == 0 else 1)
        prior_rows, gap = _like(self.prior_mean_rows, first), self.prior_mean - self.mean
        prior_scatter = _like(self.prior_df, self.covariance) * self.prior_covariance / copies
        of_mean = outer(prior_rows * gap, gap) if axes == 2 else prior_rows * gap**2
        moments = Moments(
            share=rows + _like(self.prior_df, first) / copies,
            weight=rows + prior_rows,
            first=first + prior_rows * gap,
            second=second
            + _like(prior_scatter, second)
            + of_mean
            + _like(rows, second) * self.blur,
        )
        (mean, covariance), _ = Ellipsoids(self.mean, self.covariance).m_step(moments, self.tied)
        counted = rows if axes == 1 else rows.sum(1)
        changes = {
            "mean": mean,
            "covariance": covariance,
            "mean_rows": moments.weight.reshape(self.mean_rows.shape),
            "df": self.prior_df + (counted.sum(0, keepdims=True) if self.tied else counted),
        }
        return self.with_parameters(changes), Diagnostics()

    def _log_volumes(self, covariance: Array) -> Array:
        """Return the log-determinant of each precision's `covariance`, shaped as `df`."""
        return log_determinant(factor_of(covariance)) if self._axes == 2 else jnp.log(covariance)

    def prior_log_density(self) -> Array:
        """Return minus the divergence from the prior: that of the means, and of the precisions."""
        gap, prior_rows = self.mean - self.prior_mean, _like(self.prior_mean_rows, self.mean)
        if self._axes == 2:
            factor = factor_of(self.covariance)
            squared = matmul(factor, gap[..., None])[..., 0] ** 2
            trace = (matmul(factor, self.prior_covariance) * factor).sum((1, 2))
            log_ratio = log_determinant(factor) - self._log_volumes(self.prior_covariance)
            mismatch = trace - gap.shape[1] + log_ratio
        else:
            squared = gap**2 / _like(self.covariance, gap)
            mismatch = relative_deviance(self.prior_covariance, self.covariance)
        of_means = prior_rows * squared + relative_deviance(prior_rows, _like(self.mean_rows, gap))
        (shapes, j, logs), (prior_shapes, _, prior_logs) = map(
            self._shapes, (self.df, self.prior_df)
        )
        terms = shape_divergence(shapes, prior_shapes) - prior_shapes * (logs - prior_logs)
        terms += j / 2 * jnp.log(_like(self.df / self.prior_df, terms))
        of_precisions = terms.sum() + (self.prior_df / 2 * mismatch).sum()
        return -(of_means.sum() / 2 + of_precisions / (len(gap) if self.tied else 1))

    def log_evidence(self) -> Array:
        """Return the evidence `(k,)`. A tied precision belongs to no component, and is left out."""
        of_means = -jnp.log(jnp.broadcast_to(_like(self.mean_rows, self.mean), self.mean.shape)) / 2
        if self.tied:
            return of_means.sum(1)
        shapes, j, logs = self._shapes(self.df)
        terms = reduced_log_gamma(shapes) + shapes * logs - j / 2 * jnp.log(_like(self.df, shapes))
        log_ratio = self._log_volumes(self.covariance) - self._log_volumes(self.prior_covariance)
        volumes = (self.df / 2 * log_ratio).reshape(len(terms), -1)
        return of_means.sum(1) + terms.sum(1) - volumes.sum(1)

    def _pooled_means(self, sets: Array) -> tuple[Array, Array, Array]:
        """Return each set's `mean_rows` and `mean`, and the scatter that lies between its members.

        That scatter is shaped as the covariance. Each member's mean has the prior in it, and the
        set keeps only one of those copies.
        """
        rows, prior_rows = (_like(a, self.mean) for a in (self.mean_rows, self.prior_mean_rows))
        pooled_rows = prior_rows + summed_over(sets, rows - prior_rows)
        shift = summed_over(sets, rows * (self.mean - self.prior_mean)) / pooled_rows
        mean, spare_rows = self.prior_mean + shift, (sets.sum(1, keepdims=True) - 1) * prior_rows
        gaps = self.mean[None] - mean[:, None]
        weighted = sets[..., None] * rows[None] * gaps
        if self._axes == 2:
            between = einsum("ski,skj->sij", weighted, gaps) - outer(spare_rows * shift, shift)
        else:
            between = einsum("ski,ski->si", weighted, gaps) - spare_rows * shift**2
        between = between if self._axes else between.sum(1)
        return pooled_rows.reshape(self.mean_rows.shape), mean, between

    def pooled(self, sets: Array) -> Self:
        mean_rows, mean, between = self._pooled_means(sets)
        df, scatter = self.df, _like(self.df, between) * self.covariance
        if self.tied:
            scatter += between.sum(0, keepdims=True)
        else:
            prior = _like(self.prior_df, between) * self.prior_covariance
            df = self.prior_df + summed_over(sets, df - self.prior_df)
            scatter = prior + summed_over(sets, scatter - prior) + between
        covariance = scatter / _like(df, scatter)
        changes = {"mean": mean, "covariance": covariance, "mean_rows": mean_rows, "df": df}
        return self.with_parameters(changes)

    def merging_gains(self, sets: Array) -> Array:
        """Return the gains `(k,)`, with the cost of widening any tied covariance."""
        gains = super().merging_gains(sets)
        if not self.tied:
            return gains
        between = self._pooled_means(sets)[2]
        widened = self.covariance + between / _like(self.df, between)
        log_ratio = self._log_volumes(widened) - self._log_volumes(self.covariance)
        return gains - (self.df / 2 * log_ratio).reshape(len(sets), -1).sum(1)

    def posterior_mean(self) -> Gaussian:
        factor = self.df / (self._marginal_df - 2)
        return Gaussian(self.mean, _like(factor, self.covariance) * self.covariance, self.tied)

    def predictive(self) -> Model:
        """Return the Student's t of a new row. A diagonal posterior gives one for each column."""
        df, widening = self._marginal_df, 1 + 1 / self.mean_rows
        if self._axes == 2:
            scale = _like(widening * self.df / df, self.covariance) * self.covariance
            return StudentT(self.mean, scale, df)
        scale = widening * _like(self.covariance, widening)
        return (IndependentT if self._axes else StudentT)(self.mean, scale, df)

    def drawn(self, key: Array) -> Gaussian:
        """Draw the precisions by Bartlett's decomposition, and then the means given those."""
        gamma_key, lower_key, mean_key = jax.random.split(key, 3)
        shape, d = self.mean.shape, self.mean.shape[-1]
        noise = jax.random.normal(mean_key, shape) / jnp.sqrt(_like(self.mean_rows, self.mean))

        def tie(draws: Array) -> Array:
            """Give all the components the first one's draw, if their precision is tied."""
            is_tied = self.tied and len(shape) > 1
            first = jnp.take(draws, np.zeros(1, int), len(shape) - 2) if is_tied else draws
            return jnp.broadcast_to(first, draws.shape)

        if self._axes < 2:
            variances = (
                self.covariance * self.df / 2 / tie(jax.random.gamma(gamma_key, self.df / 2))
            )
            mean = self.mean + noise * jnp.sqrt(_like(variances, noise))
            return Gaussian(mean, variances, self.tied)
        shapes = (self.df[..., None] - jnp.broadcast_to(jnp.arange(d), shape)) / 2
        lower = jnp.tril(jax.random.normal(lower_key, (*shape, d)), -1)
        lower += diagonal_matrix(jnp.sqrt(2 * jax.random.gamma(gamma_key, shapes)))
        # `lower @ lower.T` is a standard Wishart, and this factor whitens it.
        whitening = factor_of(matmul(tie(lower), tie(lower).mT))
        root = matmul(cholesky(_like(self.df, lower) * self.covariance), whitening.mT)
        mean = self.mean + matmul(root, noise[..., None])[..., 0]
        return Gaussian(mean, matmul(root, root.mT), self.tied)

    def summary_arrays(self, at: Place) -> Iterator[NamedArray]:
        """Yield the posterior means of the mean and the covariance, with their marginals."""
        plain, df = self.posterior_mean(), self._marginal_df
        means, spreads = plain.summary_arrays(at)
        variances: Any = plain.covariance
        products = variances**2
        if self._axes == 2:
            variances = np.diagonal(variances, axis1=-2, axis2=-1)
            one, other = np.triu_indices(self.mean.shape[-1])
            products = variances[..., one] * variances[..., other]
        of_means, rows = _like(df, self.mean), _like(self.mean_rows, self.mean)
        squared_scale = _like(variances, self.mean) * (of_means - 2) / of_means / rows
        yield with_student(means, of_means, squared_scale)
        yield with_inverse_wishart(spreads, _like(df, products), products)


class _FullOffset(Offset):
    """The E-step of full covariances, under which a missing value is one more hidden variable.

    A row so gets the offsets of all the columns. A row with nothing observed gets none, and is left
    out of the statistics.
    """

    def infer(self, block: Block) -> tuple[Array, Any]:
        scores, hidden = self.inner.infer(block)
        is_seen = ~jnp.isnan(block.values).all(1)[None] if self.missing else 1.0
        return scores + self.offsets.sum(1, keepdims=True) * is_seen, (hidden, is_seen)

    def statistics(self, hidden: Any, responsibilities: Array) -> Any:
        return self.inner.statistics(hidden[0], responsibilities * hidden[1])
