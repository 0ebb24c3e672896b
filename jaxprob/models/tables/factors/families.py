"""The `ppca` and `factor_analyzer` families: their starts, and their solvers for complete rows.

Both fit a `FactorAnalyzer` (`model.py`), whose rows are `mean + z @ loadings + e`, with `rank`
factors `z` and a residual `e` of variances `noise`. Their base `_FactorFamily` holds the options.
The noise is the same in all columns if the class is `_isotropic`, as `ppca` is, and in all of a
mixture's components if it is `tied`. `prior` is a number of imaginary rows that draw it toward the
pooled variances. A *stacked* model has a first axis of `k` components.

In a mixture, or with missing values, they use ordinary EM from `block_start`. A lone model of
complete rows needs only their mean and covariance, so `fitting/pipeline.py` asks `own_solver` for a
faster `Solver`, and falls back on EM if it gets `None`. Those solvers work on a `_Summary`: the
rows' `mean`, their total `weight`, and a *root* of their covariance, which is any matrix for which
that is `root.T @ root`. It usually comes from the rows' `Whitening`, whose matrix `backward` maps
white rows back to the data.
"""

import dataclasses
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial

from jaxprob.data.containers.rows import Rows
from jaxprob.data.transforms.whitening import Whitening, whiten
from jaxprob.models.tables.factors.e_step import FactorStatistics
from jaxprob.models.tables.factors.model import FactorAnalyzer
from jaxprob.models.tables.factors.starts import start_from_root
from jaxprob.models.tables.gaussian.prior import ShrinkingFamily, pooled_covariance
from jaxprob.numerics.algebra.linalg import leading_signs, svd
from jaxprob.numerics.columns import column_variances, group_means, split_missing
from jaxprob.numerics.functions.logspace import ratio
from jaxprob.numerics.functions.special import relative_deviance
from jaxprob.protocol.blocks import Block, Sample
from jaxprob.protocol.capabilities import HasSolver
from jaxprob.protocol.parameters.pytree import stack, unstack
from jaxprob.protocol.results.fit import Diagnostics
from jaxprob.protocol.results.solver import Solver, Step, closed_form
from jaxprob.protocol.support import MEASUREMENTS, Support
from jaxprob.runtime.errors import one_of, whole_number
from jaxprob.runtime.programs import program
from jaxprob.runtime.types import Flag

# The families' own solvers factorise the whole covariance, or the rows if those are fewer than the
# columns. Above this size they leave the fit to ordinary EM.
_LARGEST_SUMMARY = 1024
# The start of a mixture adds this share of all the rows' variances to those of each group.
_START_SHRINKAGE = 0.02


class _Summary(NamedTuple):
    """All that a Gaussian needs of complete rows: their covariance is `root.T @ root`."""

    mean: Array  # (1, d)
    root: Array  # (about min(n, d), d)
    weight: Array  # (): the total weight of the rows

    @classmethod
    def of(cls, whitening: Whitening) -> "_Summary":
        """Summarise rows by their whitening, whose inverse is a root of their covariance."""
        return cls(whitening.mean[None], whitening.backward.T, whitening.weight)

    @classmethod
    def of_few_rows(cls, rows: Rows) -> "_Summary":
        """Summarise data that has no more rows than columns, without a `(d, d)` matrix.

        The root is the centred rows, each times the root of its share of the weight. `rows.head()`
        gives the rows as one block, with their weights.
        """
        block = rows.head()
        x, weights = block.values, block.weights
        mean = group_means(x, weights[None])
        return cls(mean, (x - mean) * jnp.sqrt(weights / weights.sum())[:, None], weights.sum())

    def expect(self, model: FactorAnalyzer) -> tuple[Array, FactorStatistics]:
        """Return the total log-likelihood, and the statistics for a weight of 1.

        This is the E-step of the families' own solvers. `model` is a stack of one, whose mean must
        be that of the data. The rows of the root, scaled, have the same second moments as the
        centred data, so the E-step runs on them in its place.
        """
        e_step = dataclasses.replace(model, mean=jnp.zeros_like(model.mean)).block_e_step()
        size = len(self.root)
        scores, hidden = e_step.infer(Block(self.root * size**0.5))
        statistics = e_step.statistics(hidden, jnp.full_like(scores, 1 / size))
        # Each row of the root stands for itself and its mirror image, so the first moments are 0.
        statistics = statistics._replace(
            factors=0 * statistics.factors, residuals=0 * statistics.residuals
        )
        return scores.mean() * self.weight, statistics


@dataclasses.dataclass(frozen=True)
class _FactorFamily(ShrinkingFamily[FactorAnalyzer]):
    """The options and the start that `ppca` and `factor_analyzer` share."""

    rank: int
    tied: bool = False
    prior: float = 0.0

    _isotropic: ClassVar[bool]  # whether all columns have the same noise

    def __post_init__(self) -> None:
        """Check the options, and store `rank` as an integer of at least 1.

        `check_prior_option` stores `prior` as a number of at least 0, which may be traced.
        """
        object.__setattr__(self, "rank", whole_number("rank", self.rank, 1))
        self.check_prior_option()
        one_of("tied", self.tied, (False, True))

    def data_support(self) -> Support:
        """Describe the data that the family takes: a table of real numbers, of any width."""
        return Support.of_table(MEASUREMENTS)

    def _require_width(self, d: int) -> None:
        """Raise unless there are fewer factors than the `d` columns.

        Starts and solvers call this first, since the width is not known when the family is built.
        """
        if self.rank >= d:
            raise ValueError(
                f"rank = {self.rank} must be less than the {d} column(s) of x: with as many "
                "factors as columns, fit gaussian()"
            )

    def _model(
        self, mean: Array, loadings: Array, noise: Array, weights: Array
    ) -> tuple[FactorAnalyzer, Diagnostics]:
        """Return a stacked model of these arrays and this family's options, and its diagnostics.

        The noise is averaged as the options ask, and raised to the least variance that can be
        resolved. The diagnostics count where it was raised. `weights` `(k,)` are the components'
        shares of the rows, by which a tied noise is averaged. Every start and closed form ends with
        this.
        """
        model = FactorAnalyzer(mean, loadings, noise, self._isotropic, self.tied)
        return model.with_constrained_noise(weights)

    def block_start(self, key: Array, sample: Sample) -> FactorAnalyzer:
        """Return the first stack of EM, from each group's mean and leading directions.

        `sample` holds the rows, the `weights` `(k, rows)` of the groups, and the number of the
        restart. The target of any prior is the columns' variances, pooled within the groups.
        `start_from_root` fits each group's loadings and noise, and `_model` shares the noise as the
        options ask.
        """
        x, weights = sample.values, ratio(sample.weights, sample.weights.sum())
        self._require_width(x.shape[1])
        mean, all_rows = group_means(x, weights), weights.sum(0)
        pooled = column_variances(x, all_rows)

        def of_group(group: tuple[Array, Array]) -> tuple[Array, Array]:
            """Return one group's loadings and noise, from its mean `(d,)` and weights `(rows,)`.

            Each column of the root is scaled by the share `seen` of the weight that observes it, so
            that missing values do not lower its variance.
            """
            shares = ratio(group[1], group[1].sum())
            deviations, observed = split_missing(x - group[0][None])
            seen = (shares[:, None] * observed).sum(0, keepdims=True)
            root = deviations * jnp.sqrt(ratio(shares[:, None] * observed, seen))
            # This keeps the covariance from being singular. The sum of the squared shares is one
            # over the group's effective number of rows, so a small group gets more.
            spare = pooled * (_START_SHRINKAGE * (len(weights) > 1) + (shares**2).sum())
            root, spare = lax.stop_gradient((root, spare))
            return start_from_root(key, sample.restart, root, spare, self.rank, self._isotropic)

        loadings, noise = lax.map(of_group, (mean, weights))
        # `False` asks for the pooled variances, and not for a full matrix.
        prior = self.prior_of_a_start(partial(pooled_covariance, x, weights, False), len(mean))
        return self._model(mean, loadings, noise, weights.sum(1))[0].with_parameters(prior)


class ppca(_FactorFamily, HasSolver):
    """Probabilistic PCA: `FactorAnalyzer` models whose columns all have the same noise.

    Complete data is fitted in closed form, and the loadings are then the principal axes, in
    order. As the noise goes to 0, `transform` gives the principal components at unit variance.

    Args:
        rank: how many factors; fewer than the columns.
        tied: whether the components of a mixture share one noise.
        prior: a number of rows, by which the noise is drawn toward the pooled variances.

    >>> x = [[2.0, 0.0], [-2.0, 0.0], [0.0, 1.0], [0.0, -1.0]]
    >>> jp.fit(jax.random.key(0), jp.ppca(1), x).model.noise.round(3).tolist()
    [0.5, 0.5]
    """

    _isotropic = True

    def own_solver(self, key: Array, rows: Rows) -> Solver | None:
        """Return a solver that holds the closed-form fit to the complete `rows`, or else `None`.

        There is no closed form under a prior, and it is too slow if both the rows and the columns
        are many. Tall or sharded data is summarised by its whitening, and wide data by the rows
        themselves. `_principal_axes` finds the fit, and `closed_form` wraps it as a solver that
        only reports it. Nothing is random, so `key` is unused.
        """
        self._require_width(rows.width)
        is_tall = rows.shards is not None or len(rows) > rows.width
        if self.has_prior_rows or (rows.width if is_tall else len(rows)) > _LARGEST_SUMMARY:
            return None
        return closed_form(*self._principal_axes(whiten(rows) if is_tall else rows))

    @program
    def _principal_axes(self, data: Whitening | Rows) -> tuple[Any, ...]:
        """Return the best model, its log-likelihood, its objective and its diagnostics.

        The noise is the mean of the covariance's eigenvalues after the first `rank`. The loadings
        are the leading eigenvectors, times `sqrt(eigenvalue - noise)`. `data` is the rows
        themselves if they are few, and otherwise their whitening. There is no prior, so the
        objective is the log-likelihood. `_model` raises the noise to the least that can be
        resolved, and the diagnostics count where it did.
        """
        summary = _Summary.of_few_rows(data) if isinstance(data, Rows) else _Summary.of(data)
        rank, d = self.rank, summary.root.shape[1]
        # Rows of zeros give the decomposition at least `rank` axes. `roots**2` are the eigenvalues.
        _, roots, axes = svd(jnp.pad(summary.root, ((0, max(rank - len(summary.root), 0)), (0, 0))))
        noise = (roots[rank:] ** 2).sum() / (d - rank)
        lengths = jnp.sqrt(jnp.maximum(roots[:rank] ** 2 - noise, 0))[:, None]
        loadings = lengths * axes[:rank] * leading_signs(axes[:rank])
        weight = summary.weight[None]
        model, diagnostics = self._model(
            summary.mean, loadings[None], jnp.full((1, d), noise), weight
        )
        total = summary.expect(model)[0]
        return unstack(model), total, total, diagnostics


class factor_analyzer(_FactorFamily, HasSolver):
    """Factor analysis: `FactorAnalyzer` models with a noise for each column.

    The loadings are found only up to a rotation, which `rotate` settles.

    Args:
        rank: how many factors; fewer than the columns.
        tied: whether the components of a mixture share their noise.
        prior: a number of rows, by which the noise is drawn toward the pooled variances.

    >>> truth = jp.FactorAnalyzer(np.zeros(3), [[3.0, 2.0, 2.0]], np.ones(3))
    >>> x = jp.sample(jax.random.key(0), truth, 2000)
    >>> jp.fit(jax.random.key(0), jp.factor_analyzer(1), x).model.loadings.round().tolist()
    [[3.0, 2.0, 2.0]]
    """

    _isotropic = False

    def own_solver(self, key: Array, rows: Rows) -> Solver | None:
        """Return EM on a root of the covariance, so that the rows are not read again.

        The solver's `init` gives the start of each restart, and `_step` is its step. Return `None`
        under a prior, with too many columns, or with no more rows than columns. `is_small` tells
        the driver that a step is so short that several should go to one compiled call.
        `can_accelerate` tells it that the step is plain EM, which it may extrapolate.
        """
        self._require_width(rows.width)
        if self.has_prior_rows or rows.width > min(len(rows) - 1, _LARGEST_SUMMARY):
            return None
        whitening = whiten(rows)
        init = partial(self._start_from_covariance, key, whitening)
        return Solver(init, Partial(_step, whitening), is_small=True, can_accelerate=True)

    @program
    def _start_from_covariance(
        self, key: Array, whitening: Whitening, restart: Array
    ) -> FactorAnalyzer:
        """Return the start with the number `restart`, from the whitening of all the rows.

        `squared_weight` is one over the effective number of rows. That share of each variance is
        added as `spare`, to keep the covariance from being singular. `start_from_root` fits the
        loadings and the noise, with draws from `key`. The model is not stacked.
        """
        mean, root, weight = _Summary.of(whitening)
        spare = (root**2).sum(0) * whitening.squared_weight
        loadings, noise = start_from_root(key, restart, root, spare, self.rank, isotropic=False)
        return unstack(self._model(mean, loadings[None], noise[None], weight[None])[0])


def _step(whitening: Whitening, model: FactorAnalyzer, _: Flag) -> Step:
    """Take one step of EM from `model`, on the rows that `whitening` summarises.

    `factor_analyzer`'s own solver repeats this, and `expect` is its E-step. The `Step` has the
    log-likelihood of `model`, the model that follows it, the M-step's warnings as `diagnostics`,
    and a `least_gain` that keeps the run going while it exceeds the tolerance. The last argument
    asks for full precision, which this step always has.
    """
    total, statistics = _Summary.of(whitening).expect(stack(model))
    following, diagnostics = stack(model).block_m_step(statistics)
    # On many columns the likelihood's rounding exceeds the tolerance, and can hide a gain. But EM
    # gains at least as much as its lower bound does. That gain follows from the moves of the noise
    # and the loadings, with nothing to cancel, so the stopping rule is told of it.
    moves = relative_deviance(following.noise[0], model.noise)
    moves += (statistics.cross[0] ** 2).sum(0) / model.noise
    step = Step(
        objective=total,
        log_likelihood=total,
        weight=whitening.weight,
        following=unstack(following),
        diagnostics=diagnostics,
    )
    return step._replace(least_gain=whitening.weight * moves.sum() / 2)
