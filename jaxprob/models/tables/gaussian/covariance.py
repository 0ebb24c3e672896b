"""Full, diagonal and spherical covariances: their M-step, their start and their conditionals.

The Gaussian (`model.py`) and Student's t (`student_t.py`) share this code, and the models in
`models/sequences/linear_gaussian/` use it for their noise. Arrays are *stacked*, with a first axis
of `k` components. So a mean is `(k, d)`, and a covariance is `(k, d, d)`, `(k, d)` or `(k,)`.

`Ellipsoids` is the pair of a stack's `mean` and `covariance`. The E-step measures rows by one of
its *quadratic forms* (`quadratic.py`), and gives the M-step `Moments`. Those are sums over the
rows: `share` of the responsibilities, `weight` of the rows' weights (the same, but for a t),
`first` of the weighted deviations from the present mean, and `second` of their weighted products.
The *scatter* is the last of these, taken about the new mean.

The *floor* is the least variance that floating point can resolve in a column
(`numerics/constraints/floors.py`). A *tied* covariance is one that all components share. A
`Structure` (`structures.py`) makes them share only some of their volume, shape and orientation.
`ratio(a, b, otherwise)` is `a / b`, or `otherwise`, by default 0, where `b` is zero.
`rounding_of(total)` is how far rounding alone may have put off a sum. `split_missing` returns
an array with zeros in place of NaN, and flags that are 1 where it is observed.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxprob.models.tables.gaussian.dense import DiagonalForm, FullForm
from jaxprob.models.tables.gaussian.expanded import ExpandedDiagonalForm, ExpandedFullForm
from jaxprob.models.tables.gaussian.guarded import Expanded, GuardedForm
from jaxprob.models.tables.gaussian.missing import MissingForm
from jaxprob.models.tables.gaussian.quadratic import Moments, QuadraticForm
from jaxprob.models.tables.gaussian.shared import SphericalForm, TiedForm
from jaxprob.models.tables.gaussian.structures import Structure
from jaxprob.numerics.algebra.linalg import (
    diagonal,
    diagonal_matrix,
    matmul,
    outer,
    precision_cholesky,
)
from jaxprob.numerics.columns import column_variances, group_means, split_missing
from jaxprob.numerics.constraints.floors import guard_correlations, rounding_of, variance_floor
from jaxprob.numerics.execution.batching import map_components
from jaxprob.numerics.execution.platform import is_on_cpu
from jaxprob.numerics.functions.logspace import ratio
from jaxprob.protocol.e_step import SOFT, Form, Hard
from jaxprob.protocol.results.fit import Diagnostics

STRUCTURES = ("spherical", "diag", "full")
"""The kinds of covariance. The index of each is the number of axes that one such covariance has."""

# The guarded form needs this many components. With fewer, the direct form is about as fast.
_FEWEST_GUARDED = 4
# The forms of `shared.py` need this many columns. With fewer, the general ones are as fast.
_FEWEST_SHARED_COLUMNS = 12
# A start borrows this share of an average component's weight from the pooled variances, which
# keeps it positive definite with no further guard.
_START_SHRINKAGE = 0.02


class Ellipsoids(NamedTuple):
    """Stacked means and covariances."""

    mean: Array  # (k, d)
    covariance: Array  # (k, d, d) if full, (k, d) if diagonal, and (k,) if spherical

    @property
    def is_full(self) -> bool:
        """Whether the covariances are matrices, and not diagonal or spherical variances."""
        return self.covariance.ndim == 3

    @property
    def variances(self) -> Array:
        """The variance of each column, `(k, d)`, whatever the kind of covariance.

        Code that works column by column, such as a diagonal quadratic form, takes these.
        """
        if self.is_full:
            return diagonal(self.covariance)
        return jnp.broadcast_to(self.covariance.reshape(len(self.mean), -1), self.mean.shape)

    @property
    def matrices(self) -> Array:
        """The covariances as matrices `(k, d, d)`, whatever their kind.

        The verb `covariance` returns these, and `multiply` uses them to combine different kinds.
        """
        return self.covariance if self.is_full else diagonal_matrix(self.variances)

    @property
    def constant_columns(self) -> Array:
        """Flags `(d,)` of the columns whose variance is on the floor in every component.

        The M-step puts a column there if the data never varies in it. A t leaves such columns out
        when it weighs a row, and the M-step keeps the floor of a column of zeros from sinking.
        """
        mean, variances = lax.stop_gradient((self.mean, self.variances))
        return (abs(variances / variance_floor(mean**2) - 1) < 1e-3).all(0)

    def quadratic(self, form: Form, hard: Hard = SOFT, tied: bool = False) -> QuadraticForm:
        """Return the quadratic form that measures rows fastest, of those that `form` allows.

        A *direct* form subtracts each mean from the rows. An *expanded* one multiplies the square
        out, which can cancel, and a *guarded* one does so only where it does not cancel. The last
        two are used only if they are faster at this size, and if the flags `form.expanded` or
        `form.guarded` allow them.

        `form.missing` says that blocks may hold NaN. With `hard.missing`, a missing value is set to
        its mode and then treated as observed. `tied` lets the components share the work on their
        covariance. `form.lanes` counts the runs of EM that a search has laid one after another in
        the stack, and is 0 elsewhere.
        """
        (k, d), (missing, expanded, guarded, *_) = self.mean.shape, form
        if self.is_full and missing:
            return MissingForm(self.mean, self.covariance, hard.missing)
        direct: Callable[[], FullForm | DiagonalForm]
        expand: Callable[[Array], Expanded]
        if self.is_full:
            direct = partial(FullForm, self.mean, self.covariance)
            expand = partial(ExpandedFullForm, covariance=self.covariance)
            # The d * d / 2 features of a row pay only when enough components share them.
            pays = d <= min(8 * k, 128)
        else:
            direct = partial(DiagonalForm, self.mean, self.variances, missing, hard.missing)
            expand = partial(ExpandedDiagonalForm, variances=self.variances, missing=missing)
            pays = k > 1 and not (missing and hard.missing)
        # In a search the stack holds several runs, and a covariance is tied only within each.
        groups = max(form.lanes, 1)
        if expanded and not missing and k > groups and d >= _FEWEST_SHARED_COLUMNS:
            if self.covariance.ndim == 1:
                return SphericalForm(self.mean, self.covariance)
            if tied:
                return TiedForm(self.mean, self.covariance, groups, direct())
        # An accelerator would wait for the host at each of the guarded form's many branches.
        if pays and guarded and k >= _FEWEST_GUARDED and is_on_cpu():
            return GuardedForm(expand(self.mean), expand(jnp.zeros_like(self.mean)), direct())
        return expand(self.mean) if pays and expanded else direct()

    def marginal(self, columns: tuple[int, ...]) -> "Ellipsoids":
        """Return the means and covariances of the columns with these indices, in that order.

        The models' `marginal` calls this, and `condition` uses it to split the columns in two.
        """
        covariance = self.covariance
        for axis in range(1, covariance.ndim):
            covariance = jnp.take(covariance, np.array(columns), axis)
        return Ellipsoids(self.mean[:, np.array(columns)], covariance)

    def condition(
        self, given: tuple[int, ...], values: Array, rest: tuple[int, ...]
    ) -> "Ellipsoids":
        """Return the Gaussians of the columns `rest`, when the columns `given` have these `values`.

        `values` is `(1, len(given))`, and may hold NaN. With `C` for the covariance, and `g` and
        `r` for the two sets of columns:

            mean = mean[r] + C[r, g] inverse(C[g, g]) (values - mean[g])
            covariance = C[r, r] - C[r, g] inverse(C[g, g]) C[g, r]

        A NaN counts as not given. `factor` whitens `C[g, g]`, so that
        `inverse(C[g, g]) = factor.T @ factor`. Without a full covariance the columns are
        independent, and the values change nothing.
        """
        others = self.marginal(rest)
        if not self.is_full:
            return others
        known = self.marginal(given)
        values, observed = split_missing(values)
        # A missing value becomes an independent column, which then tells nothing.
        inner = known.covariance * outer(observed, observed) + diagonal_matrix(1 - observed)
        cross = self.covariance[:, np.array(given)][:, :, np.array(rest)] * observed[..., None]
        factor = precision_cholesky(inner)
        gain = matmul(factor, cross)
        surprise = matmul(factor, ((values - known.mean) * observed)[..., None])
        mean = others.mean + matmul(gain.mT, surprise)[..., 0]
        return Ellipsoids(mean, others.covariance - matmul(gain.mT, gain))

    def m_step(
        self, moments: Moments, tied: bool, structure: Structure | None = None
    ) -> tuple["Ellipsoids", Diagnostics]:
        """Return the next means and covariances, from `moments` about the present means.

            mean = mean + first / weight
            covariance = (second - outer(first, first) / weight) / share

        If `tied`, the scatter and `share` are each summed over the components first. With a
        `structure`, the result is then fitted to that. Variances stay on or above the floor, and
        `guard_correlations` adds a little to the diagonal of a nearly singular matrix. The
        diagnostics count where either bound acted.
        """
        mean, covariance, floored, floor = self._estimate(moments, tied)
        if structure is not None:
            weights = moments.share.max(1)
            if not self.is_full:
                # A structure takes one weight for all of a component's columns. So each column is
                # made up to that weight with its missing values, whose expected squared deviation
                # is the current variance.
                seen = ratio(moments.share, weights[:, None])
                covariance = seen * covariance + (1 - seen) * self.covariance
            covariance, floored = structure.nearest(covariance, weights, self.covariance, floor)
        if self.is_full:
            covariance, is_lifted = guard_correlations(covariance)
            floored += is_lifted.sum()
        return Ellipsoids(mean, jnp.broadcast_to(covariance, self.covariance.shape)), Diagnostics(
            floored
        )

    def _estimate(self, moments: Moments, tied: bool) -> tuple[Array, ...]:
        """Return the means and covariances that fit `moments`, before any structure is imposed.

        The mean moves by `first / weight`, and the covariance is the scatter over `share`. If
        `tied`, both of those are summed over the components first, and the covariances have a first
        axis of length 1. Whatever saw no rows keeps its present value, and no variance falls below
        the floor.

        The results are the means, the covariances, the number of variances on the floor, and the
        floor `(1, d)`, or `(1, 1)` if spherical. `m_step` and `start` both use this.
        """
        share, weight, first, second = moments
        shift = ratio(first, weight)
        mean = self.mean + shift
        # If the mean moves far, the subtraction below cancels, and may leave only rounding.
        rounding = rounding_of(first * shift)
        scatter = jnp.maximum(
            (diagonal(second) if self.is_full else second) - first * shift, rounding
        )
        # The floor follows the size of a column's values, over all the components.
        mean_square = ratio((scatter + weight * mean**2).sum(0), weight.sum(0))[None]
        # In a column of zeros, missing values add their variance, which is the floor, to the mean
        # square. That says nothing of the column's scale, and must not lower the floor.
        is_zero = self.constant_columns & (mean == 0).all(0) & (mean_square[0] <= self.variances[0])
        mean_square = jnp.where(is_zero[None], 0, mean_square)

        def average(sums: Array, share: Array, previous: Array) -> Array:
            """Divide `sums` by `share`, pooled if tied. Where nothing was seen, keep `previous`."""
            if tied:
                sums, share, previous = sums.sum(0)[None], share.sum(0)[None], previous[:1]
            return ratio(sums, share, previous)

        previous = self.variances
        # A spherical covariance pools its columns.
        if self.covariance.ndim == 1:
            scatter, share, previous, mean_square = (
                array.mean(1, keepdims=True) for array in (scatter, share, previous, mean_square)
            )
        floor = variance_floor(mean_square)
        variances = average(scatter, share, previous)
        floored = (variances <= floor).sum()
        covariance = variances = jnp.maximum(variances, floor)
        if self.is_full:
            covariance = average(second - outer(first, shift), share[..., None], self.covariance)
            is_diagonal = jnp.eye(mean.shape[1], dtype=bool)[None]
            covariance = jnp.where(
                is_diagonal, variances[..., None], (covariance + covariance.mT) / 2
            )
        return mean, covariance[:, 0] if self.covariance.ndim == 1 else covariance, floored, floor


class Groups(NamedTuple):
    """The moments of the `k` groups of rows that components start from."""

    mean: Array  # (k, d)
    observed: Array  # (k, d): the weight of each column's observed entries
    scatter: Array  # (k, d, d) or (k, d): weighted products of deviations, which are 0 if missing
    variances: Array  # (d,): those within the groups, pooled


def within_groups(x: Array, weights: Array, is_full: bool) -> Groups:
    """Return the moments of `x` `(rows, d)` in each group, under `weights` `(k, rows)`.

    Starts and the targets of priors are made from these. Each group has a `mean`, the weight
    `observed` in each column, and a `scatter` to which missing values add nothing. That is a matrix
    if `is_full`, and otherwise only its diagonal. `variances` `(d,)` are those within the groups,
    pooled.
    """
    mean, observed = group_means(x, weights), matmul(weights, split_missing(x)[1])

    def scatter_of(group: tuple[Array, Array]) -> Array:
        """Return the scatter of one `group`, which is its mean `(d,)` and its weights `(rows,)`."""
        deviations = split_missing(x - group[0][None])[0]
        weighted = deviations * group[1][:, None]
        return matmul(weighted.T, deviations) if is_full else (weighted * deviations).sum(0)

    scatter = map_components(scatter_of, (mean, weights), x.size)
    within = ratio((diagonal(scatter) if is_full else scatter).sum(0), observed.sum(0), 1.0)
    total = column_variances(x, weights.sum(0))
    # Groups that are each constant in a column would start on the floor, and never leave it.
    pooled = jnp.where(within > jnp.finfo(x.dtype).eps ** 2 * total, within, total)
    return Groups(mean=mean, observed=observed, scatter=scatter, variances=pooled)


def start(x: Array, weights: Array, structure: str, tied: bool) -> Ellipsoids:
    """Return the means and covariances from which EM starts, one for each group of rows.

    `x` is `(rows, d)`, and `weights` `(k, rows)` gives the groups. `structure` is `"full"`,
    `"diag"` or `"spherical"`, and `tied` gives all the groups one covariance. Each group gets a
    little `extra` weight, which is spread with the variances pooled over the groups, so that no
    covariance starts singular. A group's missing values count at those variances too.
    `within_groups` supplies each group's mean, `observed` weight and scatter.
    """
    (k, _), d, is_full = weights.shape, x.shape[1], structure == "full"
    weights = ratio(weights, weights.sum())
    mean, observed, scatter, pooled = within_groups(x, weights, is_full)
    share = weights.sum(1, keepdims=True)
    extra = _START_SHRINKAGE / jnp.clip((share > 0).sum(dtype=x.dtype), 1, 100)
    # An empty group must not pull a tied covariance, and needs one of its own otherwise.
    share += jnp.where(share > 0, extra, 0) if tied else extra
    borrowed = (share - observed) * pooled[None]
    second = scatter + (diagonal_matrix(borrowed) if is_full else borrowed)
    share = share if is_full else jnp.broadcast_to(share, mean.shape)
    # The M-step does the tying and the floors. This covariance only tells it the kind, by its
    # shape.
    shell = Ellipsoids(mean, jnp.ones((k, *(d,) * STRUCTURES.index(structure)), x.dtype))
    moments = Moments(share=share, weight=share, first=jnp.zeros_like(mean), second=second)
    covariance = shell._estimate(moments, tied)[1]
    return Ellipsoids(mean, jnp.broadcast_to(covariance, shell.covariance.shape))
