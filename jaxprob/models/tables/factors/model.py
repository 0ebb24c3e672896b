"""The model that factor analysis and probabilistic PCA share.

A `FactorAnalyzer` has rows `mean + z @ loadings + e`, with `loadings` `(rank, d)`, standard normal
factors `z`, and a residual `e` of variances `noise` `(d,)`. Fitting makes the noise equal in all
columns if it is `isotropic`, and in all of a mixture's components if it is `tied`. It keeps the
noise on or above a *floor*, the least variance that can be resolved. `prior` and `prior_rows` are
the variances and the number of any imaginary rows that draw the noise toward them.

`families.py` starts it, and `e_step.py` has its `FactorStatistics`, which are the weighted sums of
the moments of `z` and `e`. The E-step, the M-step and the methods that serve them take a *stacked*
model, whose arrays have a first axis of `k` components (`protocol/model.py`). The methods behind
the verbs `mean`, `covariance`, `marginal` and `condition` take one component.

`_Loadings` and `_Noise` are *domains*, which say how a parameter's `values` are counted and moved.
`free_count` counts the free parameters of a stack, for criteria such as BIC. `constrain` moves the
values by any real numbers that `free(name, shape)` supplies, for gradient methods and standard
errors. `add` applies a `change` that acceleration of EM proposes.

`AnchoredFactors` is a temporary form of the model, which also holds an original fit as its
`anchor`. The verbs of uncertainty use it so that `rotate` orders and signs all refits alike.
"""

from collections.abc import Iterator, Mapping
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
from jaxprob.numerics.constraints.masks import broken_symmetries, mean_of_copies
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
    """The domain of loadings: any real numbers, of which a rotation makes some redundant."""

    def free_count(self, values: Array) -> int:
        """Count the entries, less the `rank (rank - 1) / 2` angles that only turn the factors."""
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

    def with_arrays(self, mean: Array, loadings: Array, noise: Array) -> "FactorAnalyzer":
        """Return a plain `FactorAnalyzer` with these arrays, and this one's options and prior.

        The M-step, conditioning and rotations all build their results by this. Any `anchor` is
        dropped.
        """
        options = self.isotropic, self.tied, self.prior, self.prior_rows
        return FactorAnalyzer(mean, loadings, noise, *options)

    def units(self) -> dict[str, Array]:
        """Return the natural step of the mean and the loadings: each column's standard deviation.

        Gradient methods, standard errors and acceleration move in these steps, so that they suit
        data in any units. The model is one component.
        """
        deviations = jnp.sqrt(self.noise + (self.loadings**2).sum(0))
        return {"mean": deviations, "loadings": deviations[None]}

    def declared_fields(self) -> list[Declared]:
        """List the model's arrays, each with the names of its axes and its domain.

        The noise gets a domain that follows the options. Any `anchor` is no parameter, and is left
        out.
        """
        fields = [field for field in super().declared_fields() if field.name != "anchor"]
        return refined(fields, noise=_Noise(self))

    def fixed_parameter_count(self, masks: Mapping[str, Array]) -> Any:
        """Count the fixed entries, but for the loadings that only pin down a rotation.

        The count of free parameters has left the rotations out already. A pair of factors turns as
        each gains a little of the other's loadings, with opposite signs.
        """
        rank = self.loadings.shape[1]
        one, other = np.triu_indices(rank, 1)
        turns = np.zeros((len(one), rank, rank), self.loadings.dtype)
        turns[range(len(one)), one, other], turns[range(len(one)), other, one] = 1, -1

        def pinned(loadings: Array, masks: Mapping[str, Array]) -> Array:
            """Count the rotations of one component's `loadings` that its masks forbid."""
            return broken_symmetries({"loadings": matmul(turns, loadings[None])}, masks)

        return super().fixed_parameter_count(masks) - jax.vmap(pinned)(self.loadings, masks).sum()

    def data_support(self) -> Support:
        """Describe the data that the model takes: a table of real numbers, as wide as the mean."""
        return Support.of_table(MEASUREMENTS, self.mean.shape[-1])

    def shifted_by(self, offsets: Array | None) -> "FactorAnalyzer":
        """Return the model of rows to which `offsets` `(d,)`, if any, have been added.

        A fit centres columns that lie far from zero, and moves the model to match by this.
        """
        return self.with_parameters({"mean": plus_offset(self.mean, offsets)})

    def block_e_step(self, form: Form = COMPLETE, hard: Hard = SOFT) -> FactorEStep:
        """Return the E-step of this stack, which scores blocks of rows and sums their statistics.

        The faster E-step, which multiplies squares out, serves if `form.expanded` allows that and
        `form.missing` does not warn of NaN. `hard` says whether missing values are set to their
        modes, and not integrated out. The defaults mean complete rows, nothing multiplied out, and
        ordinary EM.
        """
        kind = ExpandedFactorEStep if form.expanded and not form.missing else FactorEStep
        return kind(self.mean, self.loadings, self.noise, form, hard)

    def block_m_step(self, statistics: FactorStatistics) -> tuple["FactorAnalyzer", Diagnostics]:
        """Regress the rows on their expected factors, and constrain the noise that is left.

            loadings = inverse(L) @ Cov(z, x), where L @ L.T = Cov(z)
            mean = E[x]
            noise = Var(x) - sum(loadings**2, over the factors)

        The moments are averages under the responsibilities. `regress` finds these from the
        residuals, which cancels less. The noise is then drawn toward any prior, shared as the
        options ask, and floored. A component that saw no rows keeps its mean and loadings. The
        diagnostics count the variances on the floor, and flag a rank too high to be identified.
        """

        def per_component(values: Array, like: Array) -> Array:
            """Give `values` `(k,)` trailing axes, to broadcast against the stacked array `like`."""
            return jnp.expand_dims(values, range(1, like.ndim))

        means = jax.tree.map(lambda a: ratio(a, per_component(statistics.weight, a)), statistics)
        mean, loadings, noise = regress(means, self.mean, self.loadings)
        # If the parameters move far, the regression cancels, and may leave only rounding.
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
            self.with_arrays(mean, loadings, noise),
        )
        following, diagnostics = kept.with_constrained_noise(weights)
        k, rank, d = self.loadings.shape
        # Ledermann's bound: past it there are more parameters than covariances.
        is_unidentified = (d - rank) ** 2 < d + rank and not (
            self.isotropic or (self.tied and k > 1)
        )
        return following, diagnostics + Diagnostics(
            flags=int(Status.OVERPARAMETERIZED) * is_unidentified
        )

    @property
    def shrinkable_covariance(self) -> Array:
        """The variances that a prior acts on, which are those of the noise alone.

        A prior's log-density is found from these, and a fit reads them to build a prior of its own
        against collapse.
        """
        return self.noise

    def with_constrained_noise(self, weights: Array) -> tuple["FactorAnalyzer", Diagnostics]:
        """Return the stack with its noise shared as the options ask, and on or above its floor.

        Starts and the M-step end with this. `weights` `(k,)` are the components' shares of the
        rows, up to a factor. The diagnostics count the variances on the floor.
        """
        noise, floor = self._noise_and_floor(weights)
        lifted = jnp.broadcast_to(jnp.maximum(noise, floor), self.noise.shape)
        return self.with_arrays(self.mean, self.loadings, lifted), Diagnostics(
            (noise <= floor).sum()
        )

    def _noise_and_floor(self, weights: Array) -> tuple[Array, Array]:
        """Return the noise, pooled as the options ask, and its floor. Both broadcast to `(k, d)`.

        A tied noise is averaged over the components by their `weights` `(k,)`, and an isotropic one
        over the columns. The floor is a small share of the column's whole variance, or the least
        variance that floating point resolves in that column, whichever is more.
        `with_constrained_noise` imposes both results, and acceleration keeps clear of the floor.
        """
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
        """Return the statistics that gave this stack, as if they had been taken under it.

        Online EM needs this, since it averages statistics from different steps. They are those of
        rows of the same weight that this model fits exactly, so `previous` is not needed. The
        M-step leaves the factors standard, and the residual centred and uncorrelated with them. The
        residual's squares are the noise, with the pull of any prior undone.
        """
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
        """Return the same distribution, with its factors turned nearest to those of `reference`.

        The bootstrap aligns each refit with the first fit, so that their loadings can be compared.
        This is the Procrustes rotation, with each column standardised so that units do not matter.
        It needs no `sample` of rows.
        """
        variances = reference.noise + (reference.loadings**2).sum(0)
        turn = nearest_orthogonal(matmul(reference.loadings / variances[None], self.loadings.T))
        return self.with_arrays(self.mean, matmul(turn, self.loadings), self.noise)

    def anchored_to(self, reference: "FactorAnalyzer") -> "AnchoredFactors":
        """Attach `reference`, so that `rotate` gives the factors its order and signs.

        `reference` is the original fit, and this model a refit or a nearby one. Their rotated
        loadings can then be compared entry by entry. `held` gives this model's fields by name.
        """
        anchor = FactorAnalyzer(reference.mean, reference.loadings, reference.noise)
        return AnchoredFactors(**held(self) | {"anchor": anchor})  # type: ignore[arg-type]

    def mean_vector(self) -> Array:
        """Return the mean `(d,)` of one component as a JAX array, for the verb `mean`."""
        return jnp.asarray(self.mean)

    def covariance_matrix(self) -> Array:
        """Return the covariance `(d, d)` of one component's rows, for the verb `covariance`."""
        return matmul(self.loadings.T, self.loadings) + jnp.diag(self.noise)

    def marginal(self, columns: Columns) -> "FactorAnalyzer":
        """Return the model of the `columns` with these indices, the last axis of each array."""
        return jax.tree.map(lambda a: a[..., np.array(columns)] if np.ndim(a) else a, self)

    def condition(self, columns: Columns, values: Array, rest: Columns) -> "FactorAnalyzer":
        """Return the factor model of the columns `rest`, given the `values` of `columns`.

        The values give the factors a normal posterior. Its mean moves the model's mean, and the
        root of its covariance multiplies the loadings, so that the factors are standard again.

        Both sets of columns are tuples of indices, and a NaN counts as not given. A plain E-step of
        the given columns finds the posterior, whose covariance is `root.T @ root`.
        """
        known, others = as_stack(self.marginal(columns)), self.marginal(rest)
        values, observed = split_missing(jnp.asarray(values, float)[None])
        # A missing value becomes a column with no loadings, which then tells nothing.
        loadings = known.loadings * observed[None]
        e_step = FactorEStep(known.mean, loadings, known.noise, COMPLETE, SOFT)
        factors = e_step.infer(Block(values))[1].factors[0, :, 0]
        mean = others.mean + matmul(factors, others.loadings)
        return others.with_arrays(mean, matmul(e_step.root[0], others.loadings), others.noise)

    def factors_of(self, block: Array, missing: bool) -> Array:
        """Return the factors' posterior means `(k, rows, rank)` under a stack, for `transform`.

        `block` is `(rows, d)`, and `missing` says whether it may hold NaN.
        """
        return self.block_e_step(Form(missing)).infer(Block(block))[1].factors.mT

    def factor_map(self) -> tuple[Array, Array]:
        """Return the mean and the matrix by which `reconstruct` maps factors back to rows."""
        return self.mean, self.loadings

    def log_tails(self, row: Array) -> Tails:
        """Return the log-probabilities `(d,)` below and above each entry of `row`, taken alone.

        `markov.residuals` uses them to check an HMM that emits this model.
        """
        return Tails.normal((row - self.mean) / jnp.sqrt(diagonal(self.covariance_matrix())))

    def summary_arrays(self, at: Place) -> Iterator[NamedArray]:
        """Yield the tables of `summary`: mean, standardised loadings, communalities and noise.

        A communality is the share of a column's variance that the factors explain. `at` labels each
        entry with its names, and `within` keeps a confidence interval in that range. If the user
        gave an oblique rotation, `at.oblique`, its loadings take the place of the model's own.
        """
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
    """The domain of the noise: equal in all components if tied, and in all columns if isotropic."""

    def __init__(self, model: FactorAnalyzer) -> None:
        """Keep `model` for its options and its floor. A tied noise shares all its leading axes."""
        super().__init__((model.noise.ndim - 1) * model.tied)
        self.model = model

    def _distinct(self, values: Array) -> Array:
        """Return only the first column of an isotropic noise, since the others repeat it.

        Any other noise `values` `(..., d)` is returned whole. `constrain` and `free_count` use
        this, so that an isotropic noise moves and counts as one parameter, and not `d`.
        """
        return values[..., :1] if self.model.isotropic else values

    def constrain(self, free: Free, name: str, values: Array, unit: Array | float) -> Array:
        """Multiply the noise by the exponentials of its free parameters, which keeps it positive.

        An isotropic noise has one for all its columns. The move is relative, so it needs no `unit`,
        the step that other domains take for a free parameter of 1.
        """
        moved = super().constrain(free, name, self._distinct(values), unit)
        return jnp.broadcast_to(moved, values.shape)

    def add(self, values: Array, change: Array) -> Array:
        """Add `change`, but lower no variance below twice its floor.

        A column whose noise tends to zero, a Heywood case, has a bounded likelihood. So
        acceleration stops it just above the floor, on which it would count as collapsed. The floor
        is found with equal `shares` for the components.
        """
        shares = jnp.full(len(values), 1 / len(values), values.dtype)
        return add_to_positive(values, change, 2 * self.model._noise_and_floor(shares)[1])

    def free_count(self, values: Array) -> int:
        """Count the distinct variances: a tie leaves one component, and isotropy one column."""
        return super().free_count(self._distinct(values))

    def tie(self, values: Any) -> Any:
        """Return the mean noise over tied components, and over the columns if it is isotropic."""
        return mean_of_copies(super().tie(values), [-1] * self.model.isotropic)


@pytree
class AnchoredFactors(FactorAnalyzer, Adjusted):
    """A resampled fit, whose rotated factors must keep the order and signs of the original's."""

    anchor: Any = constant("real", default=None)  # the original model

    def plain_form(self) -> FactorAnalyzer:
        """Return the ordinary `FactorAnalyzer` without the anchor, which is what users see."""
        return self.with_arrays(self.mean, self.loadings, self.noise)
