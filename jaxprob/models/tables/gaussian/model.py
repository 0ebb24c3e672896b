"""The multivariate normal distribution, and the product of two of its densities.

A `Gaussian` holds a `mean` `(d,)` and a `covariance` that is full, diagonal or spherical. In a
mixture, `tied` gives all the components one covariance, and a `structure` makes them share some of
its volume, shape and orientation. `prior` and `prior_rows` are the covariance and the number of any
imaginary rows that the M-step adds. `family.py` starts these models.

EM takes a *stacked* model, whose arrays have a first axis of `k` components (`protocol/model.py`).
`block_e_step` builds a `_GaussianEStep`, which leaves its arithmetic to a *quadratic form*
(`quadratic.py`). Its `infer` gives the log-densities `(k, rows)` of a block of rows, and working
values `hidden` that its other methods take back. `statistics` sums over the block under the
`responsibilities` `(k, rows)`, and `finish` turns the total into `Moments` for `block_m_step`.
Those are the sums of the responsibilities (`share` and `weight`), of the weighted deviations from
the present mean (`first`), and of their products (`second`).

`Ellipsoids` (`covariance.py`) is the bare pair of stacked means and covariances, which does the
M-step and the conditioning. The methods behind the verbs `mean`, `covariance`, `marginal` and
`condition` take one component, and so make it a stack of one for that.
"""

from collections.abc import Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.models.tables.gaussian.covariance import Ellipsoids
from jaxprob.models.tables.gaussian.domains import normal_domains
from jaxprob.models.tables.gaussian.prior import ShrinkingModel, by_column, prior_domain, prior_of
from jaxprob.models.tables.gaussian.quadratic import Moments, QuadraticForm
from jaxprob.models.tables.gaussian.restricted import restricted_moments
from jaxprob.models.tables.gaussian.structures import ITERATED, Structure
from jaxprob.models.tables.gaussian.triangular import (
    RootLocation,
    Triangles,
    conditioned,
    covariance_of,
    triangular_form,
)
from jaxprob.numerics.algebra.linalg import cholesky, diagonal, matmul, precision_cholesky
from jaxprob.numerics.algebra.roots import lower_root
from jaxprob.numerics.constraints.domains import Covariances
from jaxprob.numerics.functions.special import LOG_TWO_PI
from jaxprob.numerics.functions.tails import Tails
from jaxprob.protocol.blocks import Block, Columns
from jaxprob.protocol.capabilities import Restrictable
from jaxprob.protocol.e_step import COMPLETE, SOFT, EStep, Form, Hard
from jaxprob.protocol.labelling import NamedArray, Place
from jaxprob.protocol.model import as_stack, plus_offset
from jaxprob.protocol.parameters.declared import Declared, refined
from jaxprob.protocol.parameters.fields import constant, parameter, replaceable, stand_in, static
from jaxprob.protocol.parameters.parametric import Masks
from jaxprob.protocol.parameters.pytree import pytree, stack, unstack
from jaxprob.protocol.results.fit import Diagnostics
from jaxprob.protocol.support import MEASUREMENTS, Support
from jaxprob.protocol.titles import require_titles, titled, titles_of
from jaxprob.protocol.validation import checked_model
from jaxprob.protocol.verb import verb
from jaxprob.runtime.errors import one_of
from jaxprob.runtime.programs import program


@pytree
class Gaussian(ShrinkingModel, Restrictable):
    """A normal distribution.

    Attributes:
        mean: `(d,)`.
        covariance: `(d, d)`; `(d,)` when diagonal; `()` when spherical.
        scale_tril: `(d, d)`, the lower Cholesky factor of the covariance, if that was given in its
            place. Scores and their gradients are then exact however near to singular it is.
        tied: whether fitting gives the components of a mixture one covariance. Each of them
            holds a copy.
        structure: mclust's code for what else fitting makes them share, such as `"VEV"`.
        prior: `(d,)` or `(d, d)`, the covariance of rows that fitting adds to each component.
        prior_rows: `()`, how many it adds, if not one.

    >>> round(float(jp.log_prob(jp.Gaussian([0.0, 0.0], 1.0), [[1.0, np.nan]])[0]), 4)
    -1.4189
    >>> jp.Gaussian([0.0, 0.0], scale_tril=[[1.0, 0.0], [2.0, 1.0]]).covariance.tolist()
    [[1.0, 2.0], [2.0, 5.0]]
    """

    mean: Array = parameter("real", "d")
    covariance: Array = replaceable(
        Covariances(), "d", "d", by="scale_tril", shown_from=covariance_of
    )
    scale_tril: Any = stand_in(Triangles(), "d", "d", default=None, kw_only=True)
    tied: bool = static(default=False)
    structure: str | None = static(default=None)
    prior: Any = constant("nonnegative", "d", default=None)
    prior_rows: Any = constant("nonnegative", default=None)

    def __post_init__(self) -> None:
        """Turn lists into arrays, and refuse an unknown `structure` or one that is also `tied`.

        A code such as `"EEE"`, which only means a tied full covariance, is not accepted as a
        structure.
        """
        super().__post_init__()
        one_of("structure", self.structure, (None, *ITERATED))
        if self.tied and self.structure:
            raise ValueError(f"{self.structure!r} says what is shared: leave tied out")
        if self.structure and self.scale_tril is not None:
            raise ValueError(f"the structure {self.structure!r} needs a covariance, not scale_tril")

    @property
    def _structure(self) -> Structure | None:
        """The letters of the code `structure`, such as `"VEV"`, as a `Structure`, or `None`.

        The M-step, starts and the covariance's domain use it to impose what the components share.
        """
        return None if self.structure is None else Structure.of(self.structure)

    def with_ellipsoids(self, mean: Array, covariance: Array) -> Self:
        """Return a copy with this mean and covariance, and the same options and prior.

        The M-step and starts put their results into the model by this, so a subclass keeps its type
        and its other fields. `marginal` and `condition` do not use it, since they drop any
        structure and prior.
        """
        if self.scale_tril is not None:
            return self.with_parameters({"mean": mean, "scale_tril": cholesky(covariance)})
        return self.with_parameters({"mean": mean, "covariance": covariance})

    @property
    def _ellipsoids(self) -> Ellipsoids:
        """The mean and covariance of a stack, as the pair that does the arithmetic on them.

        The pair chooses the E-step's quadratic form, takes the M-step, and finds marginals and
        conditionals.
        """
        return Ellipsoids(self.mean, self.covariance)

    def declared_fields(self) -> list[Declared]:
        """List the model's arrays, each with the names of its axes and its domain.

        A domain says how an array is checked, counted and moved. The defaults are replaced by ones
        that suit this model's kind of covariance, tie and structure, and a prior that is a matrix.
        `refined` does the replacing, and `axes` names the covariance's own axes.
        """
        if self.scale_tril is not None:
            fields = [field for field in super().declared_fields() if field.name != "covariance"]
            roots = Triangles((np.ndim(self.mean) - 1) * self.tied)
            location = RootLocation(self.scale_tril)
            return refined(fields, mean=location, scale_tril=roots, **prior_domain(self))
        mean, (spread, axes) = normal_domains(
            self.mean, self.covariance, self.tied, self._structure
        )
        # A code with an I is diagonal, and any other is full, whatever shape the array has.
        axes = ("d",) * (2 - ("I" in self.structure)) if self.structure else axes
        return refined(
            super().declared_fields(), mean=mean, covariance=(spread, axes), **prior_domain(self)
        )

    def data_support(self) -> Support:
        """Describe the data that the model takes: a table of real numbers, as wide as the mean."""
        return Support.of_table(MEASUREMENTS, self.mean.shape[-1])

    def shifted_by(self, offsets: Array | None) -> Self:
        """Return the model of rows to which `offsets` `(d,)`, if any, have been added.

        A fit centres columns that lie far from zero, and moves the model to match by this.
        """
        return self.with_parameters({"mean": plus_offset(self.mean, offsets)})

    def block_e_step(self, form: Form = COMPLETE, hard: Hard = SOFT) -> EStep:
        """Return the E-step of this stack, with the fastest quadratic form that `form` allows.

        `form` says whether blocks may hold NaN, and whether squares may be multiplied out. `hard`
        says whether missing values are set to their modes, and not integrated out. The defaults
        mean complete rows, nothing multiplied out, and ordinary EM.
        """
        if self.scale_tril is not None:
            return _GaussianEStep(
                triangular_form(self.mean, self.scale_tril, form.missing, hard.missing)
            )
        return _GaussianEStep(self._ellipsoids.quadratic(form, hard, self.tied))

    def block_m_step(self, statistics: Moments) -> tuple[Self, Diagnostics]:
        """Set each component to the weighted mean and covariance of the rows.

            mean = mean + first / weight
            covariance = (second - outer(first, first) / weight) / share

        A prior first adds `prior_rows * prior` to `second`, and `prior_rows` to `share`.
        `Ellipsoids.m_step` applies any tie or structure, and the floors, which keep variances above
        rounding and matrices clear of singular. The diagnostics count where they acted.
        """
        if prior := prior_of(self):
            statistics = prior.added_to(statistics)
        ellipsoids, diagnostics = self._ellipsoids.m_step(statistics, self.tied, self._structure)
        return self.with_ellipsoids(*ellipsoids), diagnostics

    def has_exact_m_step(self, masks: Masks) -> bool:
        """Return whether no covariance matrix is only partly fixed, which has no closed form."""
        mask = masks.get("covariance", masks.get("scale_tril", True))
        return self.covariance.ndim <= self.mean.ndim or mask is True or mask.shape[-2:] == (1, 1)

    def restricted_statistics(self, statistics: Moments, masks: Masks) -> Moments:
        """Return moments whose M-step keeps the fixed entries, and fits the others given those."""
        fixed = masks.get("mean", False), masks.get("covariance", masks.get("scale_tril", False))
        return restricted_moments(self._ellipsoids, statistics, *fixed)

    @property
    def shrinkable_covariance(self) -> Array:
        """The covariance that a prior acts on. A spherical one is repeated for each column.

        A prior's log-density is found from this, and a fit reads it to build a prior of its own
        against collapse. The shape is `(..., d, d)` or `(..., d)`.
        """
        return by_column(self.covariance, self.mean)

    def recentred_statistics(self, statistics: Moments, previous: "Gaussian") -> Moments:
        """Move `statistics` from the means of the stack `previous` to this stack's means.

        Online EM needs this, since it averages moments that were taken at different steps.
        """
        return statistics.about(self.mean - previous.mean)

    def mean_vector(self) -> Array:
        """Return the mean `(d,)` of one component as a JAX array, for the verb `mean`."""
        return jnp.asarray(self.mean)

    def covariance_matrix(self) -> Array:
        """Return the covariance as a matrix `(d, d)`, even if it is held as variances."""
        return as_stack(self)._ellipsoids.matrices[0]

    def marginal(self, columns: Columns) -> "Gaussian":
        """Return the Gaussian of the `columns` with these indices, with no structure or prior."""
        if self.scale_tril is not None:
            return self._with_root(self.mean, jnp.tril(self.scale_tril), columns)
        return Gaussian(*unstack(as_stack(self)._ellipsoids.marginal(columns)), self.tied)

    def _with_root(self, mean: Array, root: Array, columns: Columns) -> "Gaussian":
        """Return the Gaussian of some `columns`, from the `mean` and any `root` `(d, d)` of all."""
        kept = np.array(columns)
        return Gaussian(mean[kept], scale_tril=lower_root(root[kept]), tied=self.tied)

    def condition(self, columns: Columns, values: Array, rest: Columns) -> "Gaussian":
        """Return the Gaussian of the columns `rest`, given the `values` of `columns`.

        Both sets of columns are tuples of indices. A value of NaN counts as not given. The result
        has no structure or prior.
        """
        if self.scale_tril is not None:
            row = jnp.full_like(self.mean, jnp.nan).at[np.array(columns, int)].set(values)
            found = conditioned(self.mean[None], jnp.tril(self.scale_tril)[None], row[None])
            return self._with_root(self.mean + found.deviations[0, 0], found.root[0, 0], rest)
        conditional = as_stack(self)._ellipsoids.condition(
            columns, jnp.asarray(values, float)[None], rest
        )
        return Gaussian(*unstack(conditional), self.tied)

    def log_tails(self, row: Array) -> Tails:
        """Return the log-probabilities `(d,)` below and above each entry of `row`, taken alone.

        `markov.residuals` uses them to check an HMM that emits this model.
        """
        return Tails.normal((row - self.mean) / jnp.sqrt(diagonal(self.covariance_matrix())))

    def summary_arrays(self, at: Place) -> Iterator[NamedArray]:
        """Yield the tables that `summary` lists: the mean, and the covariance or the variances.

        `at` knows the names of the columns and of any components, and labels each entry with them.
        """
        columns = at.columns(self)
        yield at.table("mean", self.mean, columns)
        is_full = self.covariance.ndim > self.mean.ndim
        yield at.spread("covariance" if is_full else "variance", self.covariance, columns)


class _GaussianEStep(EStep):
    """The E-step of `k` Gaussians, whose arithmetic the quadratic form `form` does."""

    def __init__(self, form: QuadraticForm) -> None:
        """Keep the quadratic form, and pass on the two figures by which a pass is planned.

        `row_cost`, the working values of a row, sets the size of a block. `cancellation` is the
        factor by which the form magnifies rounding, or `None` if a pass need not check that.
        """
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
        """Turn the total of all the blocks' sums, in the form's own layout, into `Moments`."""
        return self.form.finish(statistics)

    def draw(self, key: Array, component: Array, covariates: Array | None = None) -> Array:
        """Draw rows `(rows, d)`, each from the Gaussian that `component` `(rows,)` indexes.

        This serves `sample`. The form draws the centred noise, and a Gaussian has no `covariates`.
        """
        return self.form.mean[component] + self.form.noise(key, component)

    def fill(self, hidden: Any, responsibilities: Array) -> Array:
        """Return `(rows, d)`: the missing values' conditional means, averaged over the components.

        `impute` uses only the entries that are missing.
        """
        return self.form.missing_means(hidden, responsibilities)

    def fill_at_random(self, key: Array, hidden: Any, component: Array) -> Array:
        """Return `(rows, d)`, with a draw of each row's missing values given its observed ones.

        `component` `(rows,)` indexes the Gaussian that fills each row. The draw is its conditional
        mean, plus noise with its conditional covariance. `impute` uses only the missing entries.
        """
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

    `first` and `second` are those two, each one component, which `multiply` has checked. These
    formulas factorise only the sum of the covariances, by the `factor` that whitens it. The result
    is full if either is, and spherical only if both are.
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
