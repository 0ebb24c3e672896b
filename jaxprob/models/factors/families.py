"""The `ppca` and `factor_analyzer` families: their starts, and their routes on complete rows."""

import dataclasses
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxprob.core.errors import one_of, whole_number
from jaxprob.core.loop import Evaluation, Solver, solved
from jaxprob.core.protocol import Domain, Family, Health, Mode, Sample
from jaxprob.core.pytree import unstack
from jaxprob.core.result import Fit
from jaxprob.core.rows import Rows
from jaxprob.core.whitening import whiten
from jaxprob.models.factors.kernel import FactorSums
from jaxprob.models.factors.model import FactorAnalyzer
from jaxprob.models.factors.starts import start_from_root
from jaxprob.numerics.columns import column_means, group_means, split_gaps, standardize
from jaxprob.numerics.linalg import leading_signs, svd
from jaxprob.numerics.logspace import ratio

# The most rows or columns, whichever are fewer, that are factorised whole.
_LARGEST_SUMMARY = 1024
# A start adds this share of the pooled variances to each group's noise.
_START_SHRINKAGE = 0.02


class _Summary(NamedTuple):
    """All that a Gaussian needs of complete rows: their covariance is `root.T @ root`."""

    mean: Array  # (1, d)
    root: Array  # (min(n, d), d)
    weight: Array

    @classmethod
    def of(cls, rows: Rows) -> "_Summary":
        if len(rows) > rows.width or rows.shards is not None:
            found = whiten(rows)
            return cls(found.mean[None], found.backward.T, found.weight)
        x, weights, _ = rows.unpack(rows.arrays, gaps=False)
        mean = group_means(x, weights[None])
        return cls(mean, (x - mean) * jnp.sqrt(weights / weights.sum())[:, None], weights.sum())

    def expect(self, model: FactorAnalyzer) -> tuple[Array, FactorSums]:
        """The log-likelihood and the E-step's sums, for a stacked model with this mean."""
        kernel = dataclasses.replace(model, mean=jnp.zeros_like(model.mean))._kernel(Mode())
        size = len(self.root)
        scores, hidden = kernel.infer(self.root * size**0.5)
        sums = kernel.statistics(hidden, jnp.full_like(scores, 1 / size))
        # Each row of the root stands for itself and its mirror image.
        sums = sums._replace(factors=0 * sums.factors, residuals=0 * sums.residuals)
        return scores.mean() * self.weight, sums


@dataclasses.dataclass(frozen=True)
class _FactorFamily(Family):
    rank: int
    tied: bool = False

    _isotropic: ClassVar[bool]

    def __post_init__(self) -> None:
        object.__setattr__(self, "rank", whole_number("rank", self.rank, 1))
        one_of("tied", self.tied, (False, True))

    def _domain(self) -> Domain:
        return Domain("real")

    def _embed(self, block: Array, weights: Array) -> Array:
        return standardize(block, weights)

    def _require_width(self, d: int) -> None:
        if self.rank >= d:
            raise ValueError(
                f"rank = {self.rank} must be less than the {d} column(s) of x: with as many "
                "factors as columns, fit gaussian()"
            )

    def _model(
        self, mean: Array, loadings: Array, noise: Array, weights: Array
    ) -> tuple[FactorAnalyzer, Health]:
        model = FactorAnalyzer(mean, loadings, noise, self._isotropic, self.tied)
        return model._constrained(weights)

    def _start(self, key: Array, sample: Sample) -> FactorAnalyzer:
        x, weights = sample.block, ratio(sample.weights, sample.weights.sum())
        self._require_width(x.shape[1])
        mean, all_rows = group_means(x, weights), weights.sum(0)
        pooled = column_means((x - group_means(x, all_rows[None])) ** 2, all_rows)

        def of_group(group: tuple[Array, Array]) -> tuple[Array, Array]:
            shares = ratio(group[1], group[1].sum())
            deviations, observed = split_gaps(x - group[0][None])
            seen = (shares[:, None] * observed).sum(0, keepdims=True)
            root = deviations * jnp.sqrt(ratio(shares[:, None] * observed, seen))
            spare = pooled * (_START_SHRINKAGE * (len(weights) > 1) + (shares**2).sum())
            return start_from_root(key, sample.attempt, root, spare, self.rank, self._isotropic)

        loadings, noise = lax.map(of_group, (mean, weights))
        return self._model(mean, loadings, noise, weights.sum(1))[0]


class ppca(_FactorFamily):
    """Probabilistic PCA: `FactorAnalyzer` models whose columns all have the same noise.

    Complete data is fitted in closed form, and the loadings are then the principal axes, in
    order. As the noise goes to 0, `transform` gives the principal components at unit variance.

    Args:
        rank: how many factors; fewer than the columns.
        tied: whether the components of a mixture share one noise.

    >>> x = [[2.0, 0.0], [-2.0, 0.0], [0.0, 1.0], [0.0, -1.0]]
    >>> jp.fit(jax.random.key(0), jp.ppca(1), x).model.noise.round(3).tolist()
    [0.5, 0.5]
    """

    _isotropic = True

    def _route(self, key: Array, rows: Rows, max_steps: int) -> Fit | None:
        self._require_width(rows.width)
        if (rows.width if rows.shards else min(len(rows), rows.width)) > _LARGEST_SUMMARY:
            return None
        summary, rank, d = _Summary.of(rows), self.rank, rows.width
        _, roots, axes = svd(jnp.pad(summary.root, ((0, max(rank - len(summary.root), 0)), (0, 0))))
        noise = (roots[rank:] ** 2).sum() / (d - rank)
        lengths = jnp.sqrt(jnp.maximum(roots[:rank] ** 2 - noise, 0))[:, None]
        loadings = lengths * axes[:rank] * leading_signs(axes[:rank])
        weight = summary.weight[None]
        model, health = self._model(summary.mean, loadings[None], jnp.full((1, d), noise), weight)
        total = summary.expect(model)[0]
        return solved(unstack(model), total, total, health, max_steps)


class factor_analyzer(_FactorFamily):
    """Factor analysis: `FactorAnalyzer` models with a noise for each column.

    The loadings are found only up to a rotation, which `rotate` settles.

    Args:
        rank: how many factors; fewer than the columns.
        tied: whether the components of a mixture share their noise.

    >>> truth = jp.FactorAnalyzer(np.zeros(3), [[3.0, 2.0, 2.0]], np.ones(3))
    >>> x = jp.sample(jax.random.key(0), truth, 2000)
    >>> jp.fit(jax.random.key(0), jp.factor_analyzer(1), x).model.loadings.round().tolist()
    [[3.0, 2.0, 2.0]]
    """

    _isotropic = False

    def _route(self, key: Array, rows: Rows, max_steps: int) -> Solver | None:
        """EM on a root of the covariance, so that the rows are not read again."""
        self._require_width(rows.width)
        if rows.width > min(len(rows) - 1, _LARGEST_SUMMARY):
            return None
        found = whiten(rows)
        summary = _Summary(found.mean[None], found.backward.T, found.weight)

        def start(attempt: Array) -> tuple[FactorAnalyzer, _Summary]:
            spare = (summary.root**2).sum(0) * found.squared_weight
            loadings, noise = start_from_root(key, attempt, summary.root, spare, self.rank, False)
            model = self._model(summary.mean, loadings[None], noise[None], summary.weight[None])[0]
            return model, summary

        return Solver(start, _evaluate, _improve, _deliver)


def _evaluate(state: tuple[FactorAnalyzer, _Summary], _: Array) -> Evaluation:
    total, sums = state[1].expect(state[0])
    return Evaluation(total, total, state[1].weight, sums, jnp.bool_(False))


def _improve(
    state: tuple[FactorAnalyzer, _Summary], sums: FactorSums
) -> tuple[tuple[FactorAnalyzer, _Summary], Health]:
    model, health = state[0]._update(sums)
    return (model, state[1]), health


def _deliver(fit: Fit) -> Fit:
    return dataclasses.replace(fit, model=unstack(fit.model[0]))
