"""The model that factor analysis and probabilistic PCA share."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.models.tables.factors.e_step import FactorEStep, FactorStatistics, regress
from jaxprob.models.tables.factors.expanded import ExpandedFactorEStep
from jaxprob.models.tables.gaussian.prior import ShrinkingModel, prior_of
from jaxprob.numerics.algebra.linalg import diagonal, diagonal_matrix, matmul, nearest_orthogonal
from jaxprob.numerics.columns import split_missing
from jaxprob.numerics.constraints.bijectors import Free
from jaxprob.numerics.constraints.changes import add_to_positive
from jaxprob.numerics.constraints.domains import Domain, Variances
from jaxprob.numerics.constraints.floors import SUM_ROUNDING, rounding_of, variance_floor
from jaxprob.numerics.functions.logspace import has_vanished, ratio
from jaxprob.numerics.functions.tails import Tails
from jaxprob.protocol.blocks import Block, Columns, Sample
from jaxprob.protocol.capabilities import Adjusted, Alignable, Anchorable, HasFactors
from jaxprob.protocol.e_step import COMPLETE, SOFT, Form, Hard
from jaxprob.protocol.labelling import NamedArray, Place
from jaxprob.protocol.model import as_stack, plus_offset
from jaxprob.protocol.parameters.declared import Declared, refined
from jaxprob.protocol.parameters.fields import constant, held, parameter, static
from jaxprob.protocol.parameters.pytree import pytree
from jaxprob.protocol.results.fit import Diagnostics, Status
from jaxprob.protocol.support import MEASUREMENTS, Support
from jaxprob.runtime.programs import program


class _Loadings(Domain):
    def free_count(self, values: Array) -> int:
        """Turning the factors changes nothing."""
        k, rank, d = values.shape
        rank = min(rank, d)
        return k * (d * rank - rank * (rank - 1) // 2)


@pytree
class FactorAnalyzer(ShrinkingModel, Alignable, Anchorable, HasFactors):
    """Rows `mean + z @ loadings + e`, from standard normal factors `z` and independent noise `e`.

    Attributes:
        mean: `(d,)`.
        loadings: `(rank, d)`.
        noise: `(d,)`, the variances of `e`.
        isotropic: whether fitting gives every column the same noise, as in `ppca`.
        tied: whether fitting gives the components of a mixture the same noise.
        prior, prior_rows: as in a `Gaussian`, for the noise.

    >>> jp.covariance(jp.FactorAnalyzer([0.0, 0.0], [[1.0, 2.0]], [1.0, 1.0])).tolist()
    [[2.0, 2.0], [2.0, 5.0]]
    """

    mean: Array = parameter("real", "d")
    loadings: Array = parameter(_Loadings(), "rank", "d")
    noise: Array = parameter("positive", "d")
    isotropic: bool = static(default=False)
    tied: bool = static(default=False)
    prior: Any = constant("nonnegative", "d", default=None)
    prior_rows: Any = constant("nonnegative", default=None)

    @property
    @program
    def uniquenesses(self) -> Array:
        """`(d,)`: the share of each column's variance that is noise."""
        return self.noise / (self.noise + (self.loadings**2).sum(-2))

    def _holding(self, mean: Array, loadings: Array, noise: Array) -> "FactorAnalyzer":
        options = self.isotropic, self.tied, self.prior, self.prior_rows
        return FactorAnalyzer(mean, loadings, noise, *options)

    def units(self) -> dict[str, Array]:
        deviations = jnp.sqrt(self.noise + (self.loadings**2).sum(0))
        return {"mean": deviations, "loadings": deviations[None]}

    def declared_fields(self) -> list[Declared]:
        fields = [field for field in super().declared_fields() if field.name != "anchor"]
        return refined(fields, noise=_Noise(self))

    def data_support(self) -> Support:
        return Support.of_table(MEASUREMENTS, self.mean.shape[-1])

    def shifted_by(self, offsets: Array | None) -> "FactorAnalyzer":
        return self.with_parameters({"mean": plus_offset(self.mean, offsets)})

    def block_e_step(self, form: Form = COMPLETE, hard: Hard = SOFT) -> FactorEStep:
        kind = ExpandedFactorEStep if form.expanded and not form.missing else FactorEStep
        return kind(self.mean, self.loadings, self.noise, form, hard)

    def block_m_step(self, statistics: FactorStatistics) -> tuple["FactorAnalyzer", Diagnostics]:
        def per_component(values: Array, like: Array) -> Array:
            return jnp.expand_dims(values, range(1, like.ndim))

        means = jax.tree.map(lambda a: ratio(a, per_component(statistics.weight, a)), statistics)
        mean, loadings, noise = regress(means, self.mean, self.loadings)
        # After a long move, what is left of the squares may be only rounding.
        noise = jnp.maximum(noise, rounding_of(means.squares))
        is_empty, weights = has_vanished(statistics.weight), statistics.weight
        if prior := prior_of(self):
            noise, weights = (
                prior.shrunk(noise, weights[:, None]),
                weights + prior.rows_for(weights),
            )
        kept = jax.tree.map(
            lambda old, new: jnp.where(per_component(is_empty, old), old, new),
            self,
            self._holding(mean, loadings, noise),
        )
        following, diagnostics = kept.with_constrained_noise(weights)
        k, rank, d = self.loadings.shape
        # Ledermann's bound: past it there are more parameters than covariances.
        is_unknown = (d - rank) ** 2 < d + rank and not (self.isotropic or (self.tied and k > 1))
        return following, diagnostics + Diagnostics(
            flags=int(Status.OVERPARAMETERIZED) * is_unknown
        )

    @property
    def shrinkable_covariance(self) -> Array:
        return self.noise

    def with_constrained_noise(self, weights: Array) -> tuple["FactorAnalyzer", Diagnostics]:
        """With the noise shared as the options ask, and on or above its floor."""
        noise, floor = self._noise_and_floor(weights)
        lifted = jnp.broadcast_to(jnp.maximum(noise, floor), self.noise.shape)
        return self._holding(self.mean, self.loadings, lifted), Diagnostics((noise <= floor).sum())

    def _noise_and_floor(self, weights: Array) -> tuple[Array, Array]:
        eps, noise = jnp.finfo(self.noise.dtype).eps, self.noise
        shares = ratio(weights, weights.sum(), 1 / len(weights))[None]
        variances = jnp.maximum(noise, 0) + (self.loadings**2).sum(1)
        mean_square = matmul(shares, variances + self.mean**2)
        if self.tied:
            noise, variances = matmul(shares, noise), matmul(shares, variances)
        least_share = 4 * SUM_ROUNDING * eps
        if self.isotropic:
            noise, variances, mean_square = (
                array.mean(1, keepdims=True) for array in (noise, variances, mean_square)
            )
            # One noise for all columns leaves the factors well conditioned however small it is.
            least_share = (4 * least_share) ** 2
        return noise, jnp.maximum(least_share * variances, variance_floor(mean_square))

    def recentred_statistics(
        self, statistics: FactorStatistics, previous: "FactorAnalyzer"
    ) -> FactorStatistics:
        """The M-step leaves the factors standard, and the residual centred and apart from them."""
        weight = statistics.weight[:, None]
        squares = weight * self.noise
        if prior := prior_of(self):
            squares = jnp.maximum(squares + prior.rows_for(weight) * (self.noise - prior.target), 0)
        return jax.tree.map(jnp.zeros_like, statistics)._replace(
            weight=statistics.weight,
            factor_products=diagonal_matrix(weight * jnp.ones_like(statistics.factors)),
            squares=squares,
        )

    def aligned_with(self, reference: "FactorAnalyzer", sample: Sample | None) -> "FactorAnalyzer":
        """Turn the factors as near as they go to those of `reference`, whatever the units."""
        variances = reference.noise + (reference.loadings**2).sum(0)
        turn = nearest_orthogonal(matmul(reference.loadings / variances[None], self.loadings.T))
        return self._holding(self.mean, matmul(turn, self.loadings), self.noise)

    def anchored_to(self, reference: "FactorAnalyzer") -> "AnchoredFactors":
        anchor = FactorAnalyzer(reference.mean, reference.loadings, reference.noise)
        return AnchoredFactors(**held(self) | {"anchor": anchor})  # type: ignore[arg-type]

    def mean_vector(self) -> Array:
        return jnp.asarray(self.mean)

    def covariance_matrix(self) -> Array:
        return matmul(self.loadings.T, self.loadings) + jnp.diag(self.noise)

    def marginal(self, columns: Columns) -> "FactorAnalyzer":
        return jax.tree.map(lambda a: a[..., np.array(columns)] if np.ndim(a) else a, self)

    def condition(self, columns: Columns, values: Array, rest: Columns) -> "FactorAnalyzer":
        known, others = as_stack(self.marginal(columns)), self.marginal(rest)
        values, observed = split_missing(jnp.asarray(values, float)[None])
        # A missing value becomes a column with no loadings, which then tells nothing.
        loadings = known.loadings * observed[None]
        e_step = FactorEStep(known.mean, loadings, known.noise, COMPLETE, SOFT)
        factors = e_step.infer(Block(values))[1].factors[0, :, 0]
        mean = others.mean + matmul(factors, others.loadings)
        return others._holding(mean, matmul(e_step.root[0], others.loadings), others.noise)

    def factors_of(self, block: Array, missing: bool) -> Array:
        return self.block_e_step(Form(missing)).infer(Block(block))[1].factors.mT

    def factor_map(self) -> tuple[Array, Array]:
        return self.mean, self.loadings

    def log_tails(self, row: Array) -> Tails:
        return Tails.normal((row - self.mean) / jnp.sqrt(diagonal(self.covariance_matrix())))

    def summary_arrays(self, at: Place) -> Iterator[NamedArray]:
        columns = at.columns(self)
        yield at.table("mean", self.mean, columns)
        variances = self.noise + (self.loadings**2).sum(-2)
        factors = [f"factor {index}" for index in range(self.loadings.shape[-2])]
        if at.oblique is None:
            standardised = self.loadings.mT / variances[..., None] ** 0.5
            yield at.table("standardised loading", standardised, columns, factors).within(
                "correlation"
            )
        else:
            yield from at.oblique.summary_arrays(at, columns, factors)
        yield at.table("communality", 1 - self.noise / variances, columns).within("unit")
        yield at.table("noise", self.noise, columns).within("positive")


class _Noise(Variances):
    """Equal in all components if it is tied, and in all columns if it is isotropic."""

    def __init__(self, model: FactorAnalyzer) -> None:
        super().__init__((model.noise.ndim - 1) * model.tied)
        self.model = model

    def _distinct(self, values: Array) -> Array:
        return values[..., :1] if self.model.isotropic else values

    def constrain(self, free: Free, name: str, values: Array, unit: Array | float) -> Array:
        moved = super().constrain(free, name, self._distinct(values), unit)
        return jnp.broadcast_to(moved, values.shape)

    def add(self, values: Array, change: Array) -> Array:
        # A Heywood case stops just above the floor, since its likelihood is bounded.
        shares = jnp.full(len(values), 1 / len(values), values.dtype)
        return add_to_positive(values, change, 2 * self.model._noise_and_floor(shares)[1])

    def free_count(self, values: Array) -> int:
        return super().free_count(self._distinct(values))


@pytree
class AnchoredFactors(FactorAnalyzer, Adjusted):
    """A resampled fit, whose rotated factors must keep the order and signs of the original's."""

    anchor: Any = constant("real", default=None)  # the original model

    def plain_form(self) -> FactorAnalyzer:
        return self._holding(self.mean, self.loadings, self.noise)
