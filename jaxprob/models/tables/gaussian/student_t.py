"""The multivariate Student's t distribution, its E-step and its family.

A t is a Gaussian whose precision has a hidden factor `u` in each row:

    u ~ Gamma(shape=df / 2, rate=df / 2)
    x ~ Normal(mean, scale / u)

Given a row, `u` is gamma again, with the shape `(df + dims) / 2` and the rate `(df + squared) / 2`.
Here `dims` counts the row's observed entries, and `squared` is their squared Mahalanobis distance.
So EM is that of a Gaussian in which each row has the weight `E[u]`. It reuses a Gaussian's
`Ellipsoids` (`covariance.py`), the bare pair of means and scale matrices, for the M-step and for
conditioning. Their *quadratic form* (`quadratic.py`) finds the distances and the weighted moments.

`StudentT` is the model. EM takes it *stacked*, with a first axis of `k` components on each array.
The methods behind the verbs `mean`, `covariance`, `marginal` and `condition` take one component.
The `scale` is full, diagonal or spherical, and is the same in all components if `tied`. A *prior*
adds `prior_rows` imaginary rows, of the covariance `prior`, to each scale's M-step. `student_t` is
the family, which holds the user's options and makes the first model of a fit.

`_StudentEStep.infer` gives the log-densities `(k, rows)` of a block of rows, and their `Distances`.
Its other methods take those back as `hidden`, with the form's own working values in
`hidden.hidden`. `statistics` sums over the block, under the responsibilities `r` `(k, rows)`. Its
`_Statistics` hold the form's `moments`, and the sums of `r` (`share`), of `r E[u]` (`precision`)
and of `r E[u - 1 - log u]` (`dispersion`).
"""

import dataclasses
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxprob.models.tables.gaussian import covariance as covariances
from jaxprob.models.tables.gaussian.covariance import Ellipsoids
from jaxprob.models.tables.gaussian.domains import normal_domains
from jaxprob.models.tables.gaussian.prior import (
    ShrinkingFamily,
    ShrinkingModel,
    by_column,
    pooled_covariance,
    prior_domain,
    prior_of,
)
from jaxprob.models.tables.gaussian.quadratic import Distances
from jaxprob.numerics.columns import clip_outliers, standardize
from jaxprob.numerics.constraints.changes import add_to_positive
from jaxprob.numerics.constraints.domains import Fixed, Variances
from jaxprob.numerics.execution.loops import varying_like
from jaxprob.numerics.functions.distribution_functions import student_log_tails
from jaxprob.numerics.functions.logspace import ratio
from jaxprob.numerics.functions.special import (
    LOG_TWO_PI,
    invert_log_minus_digamma,
    log_gamma_ratio,
    log_minus_digamma,
    relative_deviance,
)
from jaxprob.numerics.functions.tails import Tails
from jaxprob.protocol.blocks import Block, Columns, Sample
from jaxprob.protocol.e_step import COMPLETE, INCOMPLETE, SOFT, EStep, Form, Hard
from jaxprob.protocol.labelling import NamedArray, Place
from jaxprob.protocol.model import as_stack, one_row, plus_offset
from jaxprob.protocol.parameters.declared import Declared, refined
from jaxprob.protocol.parameters.fields import constant, parameter, static
from jaxprob.protocol.parameters.pytree import pytree, unstack
from jaxprob.protocol.results.fit import Diagnostics
from jaxprob.protocol.support import MEASUREMENTS, Support
from jaxprob.runtime.errors import numeric_option, one_of
from jaxprob.runtime.tracing import certainly

# The least and the greatest degrees of freedom that fitting gives. On normal data they would
# otherwise grow without end.
_DF_RANGE = (0.25, 1000.0)
# The degrees of freedom of a start, if they are to be fitted.
_START_DF = 10.0


class _DegreesOfFreedom(Variances):
    """The domain of `df`: positive numbers, which acceleration does not move out of `_DF_RANGE`."""

    rule = "positive and finite"

    def add(self, values: Array, change: Array) -> Array:
        """Return the `df` `values` plus a `change` that acceleration of EM proposes.

        `add_to_positive` lets a value fall only to a fixed share of itself in one step. The result
        is not moved out of `_DF_RANGE`, the bounds that the M-step keeps too.
        """
        return jnp.minimum(add_to_positive(values, change, _DF_RANGE[0]), _DF_RANGE[1])


_DEGREES_OF_FREEDOM = _DegreesOfFreedom()


class _Statistics(NamedTuple):
    """Sums over the rows for `k` components, in which `r` is a row's responsibility."""

    moments: Any  # the `Moments` of a Gaussian, once finished, under the weights r E[u]
    share: Array  # (k,): sum of r
    precision: Array  # (k,): sum of r E[u]
    dispersion: Array  # (k,): sum of r E[u - 1 - log u]


@pytree
class StudentT(ShrinkingModel):
    """A heavy-tailed distribution, whose covariance is `scale * df / (df - 2)`.

    Attributes:
        mean: `(d,)`, the centre.
        scale: `(d, d)`, `(d,)` or `()`, as the covariance of a `Gaussian`.
        df: `()`, the degrees of freedom.
        tied: whether fitting gives the components of a mixture one scale.
        fixed_df: whether fitting leaves `df` alone.
        prior, prior_rows: as in a `Gaussian`, for the scale.

    >>> cauchy = jp.StudentT([0.0], [[1.0]], 1.0)
    >>> round(float(np.exp(jp.log_prob(cauchy, [0.0])[0]) * np.pi), 4)
    1.0
    """

    mean: Array = parameter("real", "d")
    scale: Array = parameter("covariance", "d", "d")
    df: Array = parameter(_DEGREES_OF_FREEDOM)
    tied: bool = static(default=False)
    fixed_df: bool = static(default=False)
    prior: Any = constant("nonnegative", "d", default=None)
    prior_rows: Any = constant("nonnegative", default=None)

    @property
    def _ellipsoids(self) -> Ellipsoids:
        """The mean and scale of a stack, as the pair that does a Gaussian's arithmetic on them.

        The pair chooses the E-step's quadratic form, takes the M-step, and finds marginals and
        conditionals.
        """
        return Ellipsoids(self.mean, self.scale)

    def declared_fields(self) -> list[Declared]:
        """List the model's arrays, each with the names of its axes and its domain.

        A domain says how an array is checked, counted and moved. The defaults are replaced by ones
        that suit this model's kind of scale, its tie and its prior. A fixed `df` does not move or
        count.
        """
        mean, scale = normal_domains(self.mean, self.scale, self.tied)
        df = Fixed(_DEGREES_OF_FREEDOM) if self.fixed_df else _DEGREES_OF_FREEDOM
        return refined(
            super().declared_fields(), mean=mean, scale=scale, df=df, **prior_domain(self)
        )

    def data_support(self) -> Support:
        """Describe the data that the model takes: a table of real numbers, as wide as the mean."""
        return Support.of_table(MEASUREMENTS, self.mean.shape[-1])

    def shifted_by(self, offsets: Array | None) -> "StudentT":
        """Return the model of rows to which `offsets` `(d,)`, if any, have been added.

        A fit centres columns that lie far from zero, and moves the model to match by this.
        """
        return self.with_parameters({"mean": plus_offset(self.mean, offsets)})

    def block_e_step(self, form: Form = COMPLETE, hard: Hard = SOFT) -> EStep:
        """Return the E-step of this stack, which scores blocks of rows and sums their statistics.

        `form` says whether blocks may hold NaN, and whether squares may be multiplied out. `hard`
        says whether missing values are set to their modes, and not integrated out. The defaults
        mean complete rows, nothing multiplied out, and ordinary EM.
        """
        return _StudentEStep(self, form, hard)

    def block_m_step(self, statistics: _Statistics) -> tuple["StudentT", Diagnostics]:
        """Take a Gaussian's M-step under the weights `w = r E[u]`, and solve for `df`.

            mean = sum(w x) / sum(w)
            scale = sum(w outer(x - mean, x - mean)) / (a sum(r))
            log(df / 2) - digamma(df / 2) = sum(r E[u / a - 1 - log(u / a)]) / sum(r)

        Plain EM has `a = 1`. Here the `expansion` `a` is the fitted mean of `u`, `sum(w) / sum(r)`,
        which is pooled if the scale is tied. This parameter-expanded EM keeps the fixed points and
        takes far fewer steps. Under a prior it would move them, so there `a` is 1.

        `relative_deviance(a, b)` is `u - 1 - log u` at `u = a / b`, and `ratio` gives its last
        argument for a component with no rows. The diagnostics count the scales that were raised to
        the least that can be resolved.
        """
        precision = expansion = ratio(statistics.precision, statistics.share, 1.0)
        if self.tied:
            pooled = (self.df * statistics.precision).sum() / (self.df * statistics.share).sum()
            expansion = jnp.full_like(precision, pooled)
        if prior := prior_of(self):
            expansion = jnp.where((prior.rows > 0).any(), 1, expansion)
        moments = statistics.moments._replace(share=statistics.moments.share * expansion[:, None])
        moments = prior.added_to(moments) if prior else moments
        (mean, scale), diagnostics = self._ellipsoids.m_step(moments, self.tied)
        df = self.df
        if not self.fixed_df:
            dispersion = ratio(statistics.dispersion, statistics.share, log_minus_digamma(df / 2))
            # This turns the mean of `u - 1 - log u` into the same mean for `u / expansion`.
            dispersion += relative_deviance(precision, expansion) - relative_deviance(
                precision, 1.0
            )
            # The equation is solved for `df / 2`. The bound stands for the greatest `df`.
            half = invert_log_minus_digamma(jnp.maximum(dispersion, 0.5 / _DF_RANGE[1]))
            df = jnp.clip(2 * half, *_DF_RANGE)
        return dataclasses.replace(self, mean=mean, scale=scale, df=df), diagnostics

    @property
    def shrinkable_covariance(self) -> Array:
        """The scale, on which a prior acts. A spherical one is repeated for each column.

        A prior's log-density is found from this, and a fit reads it to build a prior of its own
        against collapse. The shape is `(..., d, d)` or `(..., d)`.
        """
        return by_column(self.scale, self.mean)

    def recentred_statistics(self, statistics: _Statistics, previous: "StudentT") -> _Statistics:
        """Move the moments from the means of the stack `previous` to this stack's means.

        Online EM needs this, since it averages statistics that were taken at different steps.
        """
        return statistics._replace(moments=statistics.moments.about(self.mean - previous.mean))

    def mean_vector(self) -> Array:
        """Return the mean `(d,)`, or NaN if `df` is at most 1, where a t has none."""
        return jnp.where(self.df > 1, self.mean, jnp.nan)

    def covariance_matrix(self) -> Array:
        """Return `scale * df / (df - 2)` as a matrix `(d, d)`, or NaN if `df` is at most 2."""
        df = jnp.asarray(self.df)
        return as_stack(self)._ellipsoids.matrices[0] * jnp.where(df > 2, df / (df - 2), jnp.nan)

    def marginal(self, columns: Columns) -> "StudentT":
        """Return the t of the `columns` with these indices, with the same `df` and no prior."""
        ellipsoids = unstack(as_stack(self)._ellipsoids.marginal(columns))
        return StudentT(*ellipsoids, self.df, self.tied, self.fixed_df)

    def condition(self, columns: Columns, values: Array, rest: Columns) -> "StudentT":
        """Return the t of the columns `rest`, which has the mean of the Gaussian conditional.

        `columns` and `rest` are tuples of indices, and `values` are those of `columns`. If they
        have `dims` observed entries at the distance `squared`, `df` grows by `dims`, and the
        Gaussian's conditional scale is multiplied by `(df + squared) / (df + dims)`. The E-step of
        the given columns' marginal finds those two numbers. Its form `INCOMPLETE` allows NaN, which
        counts as not given.
        """
        marginal = self.marginal(columns)
        block = one_row(marginal, values)
        known = as_stack(marginal).block_e_step(INCOMPLETE).infer(block)[1]
        df = self.df + known.dims[0, 0]
        mean, scale = unstack(as_stack(self)._ellipsoids.condition(columns, block.values, rest))
        scale *= (self.df + known.squared[0, 0]) / df
        return StudentT(mean, scale, df, fixed_df=self.fixed_df)

    def log_tails(self, row: Array) -> Tails:
        """Return the log-probabilities `(d,)` below and above each entry of `row`, taken alone.

        `markov.residuals` uses them to check an HMM that emits this model.
        """
        z = (row - self.mean) / jnp.sqrt(as_stack(self)._ellipsoids.variances[0])
        return Tails.continuous(*student_log_tails(self.df, z))

    def summary_arrays(self, at: Place) -> Iterator[NamedArray]:
        """Yield the tables that `summary` lists: the mean, the scale and `df`.

        `at` knows the names of the columns and of any components, and labels each entry with them.
        `within` keeps a confidence interval in that range.
        """
        columns = at.columns(self)
        yield at.table("mean", self.mean, columns)
        yield at.spread("scale", self.scale, columns)
        yield at.table("df", self.df).within("positive")


class _StudentEStep(EStep):
    """The E-step of `k` t's, whose distances and moments a Gaussian's quadratic form finds.

    A constant column does not share the factor `u`, whose fit it would drive to infinity. It is
    scored as a Gaussian's would be, and does not count in `dims`.
    """

    def __init__(self, model: StudentT, form: Form, hard: Hard) -> None:
        """Build the quadratic form of the stack `model`, and flag its constant columns.

        `form` says whether blocks may hold NaN, and which quadratic forms are allowed. Missing
        values are left out of `dims`, unless `hard.missing` counts them as observed. A pass sizes
        its blocks by `row_cost`, and learns from `cancellation` by what factor the form magnifies
        rounding.
        """
        ellipsoids, df = model._ellipsoids, model.df
        self.form, self.df = ellipsoids.quadratic(form, hard, model.tied), df[:, None]
        self.row_cost, self.cancellation = self.form.row_cost + 4 * len(df), self.form.cancellation
        self.is_constant = ellipsoids.constant_columns
        self.skips_missing = form.missing and not hard.missing

    def infer(self, block: Block) -> tuple[Array, Distances]:
        """Score the rows, and keep their `Distances`, which give the posterior of `u`.

            log p(x) = lgamma((df + dims) / 2) - lgamma(df / 2) - dims / 2 * log(df pi)
                       - log det scale / 2 - (df + dims) / 2 * log(1 + squared / df)

        A column that never varies would drive the fit of `u` to infinity. So it does not count in
        `dims`, and adds only a Gaussian's normalising constant. `log_gamma_ratio` gives the two
        gamma terms, less `dims / 2 * log(df / 2)`.
        """
        x = block.values
        distances, is_constant = self.form.measure(x), self.is_constant[None]
        is_constant = is_constant & ~jnp.isnan(x) if self.skips_missing else is_constant
        dims = distances.dims - is_constant.sum(1, dtype=x.dtype)[None]
        log_volume = (distances.log_det + distances.dims * LOG_TWO_PI) / 2
        distances = distances._replace(squared=jnp.maximum(distances.squared, 0), dims=dims)
        constant = log_gamma_ratio(self.df / 2, dims / 2) - log_volume
        return constant - (self.df + dims) / 2 * jnp.log1p(distances.squared / self.df), distances

    def statistics(self, hidden: Distances, responsibilities: Array) -> _Statistics:
        """Sum a Gaussian's moments under the weights `r E[u]`, and what `df` needs of `u`.

            E[u] = shape / rate, with shape = df + dims and rate = df + squared
            E[log u] = log E[u] + digamma(shape / 2) - log(shape / 2)

        The rate is capped, so that a distance that has overflowed leaves the sums finite.
        `relative_deviance` gives `E[u] - 1 - log E[u]`, and `log_minus_digamma` the rest of the
        `dispersion`.
        """
        shape = self.df + hidden.dims
        rate = jnp.minimum(self.df + hidden.squared, 1 / jnp.finfo(shape.dtype).eps ** 4)
        weights = responsibilities * (shape / rate)
        dispersion = relative_deviance(shape, rate) + log_minus_digamma(shape / 2)
        return _Statistics(
            moments=self.form.moments(hidden.hidden, weights, responsibilities),
            share=responsibilities.sum(1),
            precision=weights.sum(1),
            dispersion=(responsibilities * dispersion).sum(1),
        )

    def finish(self, statistics: _Statistics) -> _Statistics:
        """Turn the total `moments`, in the form's own layout, into sums about each mean."""
        return statistics._replace(moments=self.form.finish(statistics.moments))

    def draw(self, key: Array, component: Array, covariates: Array | None = None) -> Array:
        """Draw rows `mean + noise / sqrt(u)`, from Gaussian noise and the prior of `u`.

        `component` `(rows,)` indexes the t that each row comes from. `_stretch` draws
        `1 / sqrt(u)`. This serves `sample`, and a t has no `covariates`.
        """
        normal_key, gamma_key = jax.random.split(key)
        df = self.df[component]
        noise = self.form.noise(normal_key, component)
        return self.form.mean[component] + noise * _stretch(gamma_key, df, df)

    def fill(self, hidden: Distances, responsibilities: Array) -> Array:
        """Return `(rows, d)`: the missing values' conditional means, averaged over the components.

        They are a Gaussian's, whatever `u` is. `impute` uses only the entries that are missing.
        """
        return self.form.missing_means(hidden.hidden, responsibilities)

    def fill_at_random(self, key: Array, hidden: Distances, component: Array) -> Array:
        """Draw `u` from its posterior, and then the missing values from the Gaussian given `u`.

        `component` `(rows,)` indexes the t that fills each row, and `_stretch` draws `1 / sqrt(u)`.
        The result is `(rows, d)`, of which `impute` uses only the missing entries.
        """
        normal_key, gamma_key = jax.random.split(key)
        responsibilities = jax.nn.one_hot(component, len(self.df), dtype=self.df.dtype, axis=0)
        shape, rate = (
            jnp.where(responsibilities > 0, self.df + extra, 0).sum(0)[:, None]
            for extra in (hidden.dims, hidden.squared)
        )
        noise = self.form.missing_noise(normal_key, hidden.hidden, component)
        return self.fill(hidden, responsibilities) + noise * _stretch(gamma_key, shape, rate)


def _stretch(key: Array, shape: Array, rate: Array) -> Array:
    """Draw `1 / sqrt(u)`, where `u` is gamma with the shape `shape / 2` and the rate `rate / 2`.

    Gaussian noise times this is a t's. Under `shard_map`, the key and the shape must be typed as
    varying over the same devices, which `varying_like` sees to.
    """
    gamma = jax.random.gamma(
        varying_like(key, shape), varying_like(shape / 2, key), dtype=shape.dtype
    )
    return jnp.sqrt(rate / 2) * lax.rsqrt(jnp.maximum(gamma, jnp.finfo(shape.dtype).tiny))


@dataclasses.dataclass(frozen=True)
class student_t(ShrinkingFamily[StudentT]):
    """The family of `StudentT` models, for data `(n, d)` with outliers.

    Args:
        df: the degrees of freedom, which may be traced; `None` fits them, between 0.25 and 1000.
        scale: `"full"`, `"diag"` or `"spherical"`.
        tied: whether the components of a mixture share one scale.
        prior: a number of rows, by which each scale is drawn toward the pooled covariance.

    >>> x = [-1.0, -0.5, 0.0, 0.5, 1.0, 1000.0]
    >>> round(abs(float(jp.fit(jax.random.key(0), jp.student_t(df=2), x).model.mean[0])), 1)
    0.0
    """

    df: float | None = None
    scale: str = "full"
    tied: bool = False
    prior: float = 0.0

    numeric_options = ("df", *ShrinkingFamily.numeric_options)

    def __post_init__(self) -> None:
        """Check the options, and store `df` and `prior` as floats, or as they are traced.

        `df` must be positive, or `None` to fit it. `certainly` is false for a traced value, which
        cannot be checked here.
        """
        self.check_prior_option()
        if self.df is not None:
            object.__setattr__(self, "df", numeric_option("df", self.df))
        if certainly(self.df == 0):
            raise ValueError("df must be positive, or None to fit it")
        one_of("scale", self.scale, covariances.STRUCTURES)
        one_of("tied", self.tied, (False, True))

    def data_support(self) -> Support:
        """Describe the data that the family takes: a table of real numbers, of any width."""
        return Support.of_table(MEASUREMENTS)

    @staticmethod
    def start_features(block: Block, weights: Array) -> Array:
        """Return the features `(rows, d)` by which k-means groups a block's rows for a start.

        They are the columns, standardised under the rows' `weights` `(rows,)`. Outliers are clipped
        first, so that none seeds a group of its own.
        """
        return standardize(clip_outliers(block.values, weights), weights)

    def block_start(self, key: Array, sample: Sample) -> StudentT:
        """Return the first stack of EM, with a t for each group of `sample.weights` `(k, rows)`.

        Each has the mean and covariance of its group, after outliers have been clipped. Any prior
        draws the scales toward the covariance pooled within the groups. The pooling needs the
        weights as rows of the data, and `sample.unit` is how many rows a weight of 1 stands for.
        `df` is the user's, which stays fixed, or else `_START_DF`. Nothing is random, so `key` is
        unused.
        """
        x = clip_outliers(sample.values, sample.weights.sum(0))
        ellipsoids = covariances.start(x, sample.weights, self.scale, self.tied)
        df = jnp.full(len(sample.weights), _START_DF if self.df is None else self.df, x.dtype)
        pooled = partial(pooled_covariance, x, sample.weights * sample.unit, self.scale == "full")
        prior = self.prior_of_a_start(pooled, len(df))
        return StudentT(*ellipsoids, df, self.tied, self.df is not None, **prior)
