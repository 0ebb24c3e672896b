"""Mixtures whose weights depend on covariates."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.compose.mixture import Mixture, MixtureEStep, MixtureStatistics, paired
from jaxprob.core.blocks import Basis, Block, Given, Sample, covariates_of, given_to
from jaxprob.core.e_step import COMPLETE, SOFT, EStep, Form, Hard
from jaxprob.core.linear import Linear, diagnose, predictors
from jaxprob.core.model import Model
from jaxprob.core.pytree import pytree
from jaxprob.core.result import Diagnostics
from jaxprob.core.support import Support
from jaxprob.numerics.bijectors import Free, within
from jaxprob.numerics.draws import pick_in_rows
from jaxprob.numerics.linalg import einsum, matmul
from jaxprob.numerics.logspace import normalize
from jaxprob.numerics.newton import newton_step, safe_share


class _Statistics(NamedTuple):
    """For the classes after the first, whose log-odds are free."""

    plain: MixtureStatistics
    gradient: Array  # (mixtures, classes * (1 + p))
    curvature: Array
    gram: Array  # (mixtures, 1 + p, 1 + p)


@pytree
class GatedMixture(Model):
    """A mixture whose weights are a softmax of the covariates.

    Attributes:
        intercept: `(k,)`.
        coefficients: `(p, k)`. With the intercept they give the log-odds of each class against
            class 0, whose own are zeros.
        components: one model, whose arrays have a leading axis `k`.

    >>> model = jp.GatedMixture([0.0, 0.0], [[0.0, 1.0]], jp.Poisson([[1.0], [9.0]]))
    >>> jp.predict(model, [-1, -1], covariates=[-2.0, 2.0]).tolist()
    [0, 1]
    """

    intercept: Array
    coefficients: Array
    components: Any

    @property
    def _linear(self) -> Linear:
        return Linear(self.intercept, self.coefficients)

    @property
    def _ungated(self) -> Mixture:
        """With weights that are halfway to equal from those at covariates of zero."""
        return Mixture(
            (normalize(self.intercept, -1)[0] + 1 / self._classes()) / 2, self.components
        )

    def _check(self, batch: tuple[int, ...]) -> None:
        self._linear.check(batch, "k")
        Mixture(self.intercept, self.components)._check(batch)
        self._covariates()

    def _check_values(self) -> None:
        self._linear.check_values()
        self.components._check_values()

    def _support(self) -> Any:
        return self.components._support()

    def _classes(self) -> int:
        return self.intercept.shape[-1]

    def _covariates(self) -> Support | None:
        own = Support.of_covariates(self.coefficients.shape[-2])
        return covariates_of(self.components._covariates(), own)

    def _in_basis(self, basis: Basis, undo: bool) -> "GatedMixture":
        return GatedMixture(*self._linear.in_basis(basis, undo), self.components)

    def _at(self, covariates: Array) -> Mixture:
        return Mixture(normalize(self._linear.at(covariates), -1)[0], self.components)

    def _e_step(self, form: Form = COMPLETE, hard: Hard = SOFT) -> EStep:
        return _GatedEStep(self, form, hard)

    def _m_step(self, statistics: _Statistics) -> tuple["GatedMixture", Diagnostics]:
        plain, diagnostics = self._ungated._m_step(statistics.plain)
        table = self._linear.table
        if self._classes() > 1:
            gram = _block_diagonal(jnp.repeat(statistics.gram[:, None], self._classes() - 1, 1))
            found = newton_step(statistics.gradient, gram, statistics.curvature)
            table = table.at[:, 1:].add(found.step.reshape(table[:, 1:].shape))
            diagnostics += diagnose(found)
        return GatedMixture(*Linear.of(table), plain.components), diagnostics

    def _safeguarded(self, previous: "GatedMixture", radius: Array) -> tuple["GatedMixture", Array]:
        step = self._linear.table - previous._linear.table
        low, high = Linear.of(step).bounds(radius)
        # Only differences between classes matter, and class 0 does not move.
        others = ~jnp.broadcast_to(
            jnp.eye(self._classes(), dtype=bool), (*low.shape, low.shape[-1])
        )
        reach = ((high[..., None] - low[..., None, :]) * others).max((-2, -1))
        table = previous._linear.table + step * safe_share(reach)[..., None, None]
        return GatedMixture(*Linear.of(table), self.components), reach.max()

    def _log_prior(self) -> Array | float:
        return self._ungated._log_prior()

    def _positions(self, statistics: _Statistics) -> Array | None:
        return self._ungated._positions(statistics.plain)

    def _recentred(self, statistics: _Statistics, previous: "GatedMixture") -> _Statistics:
        step = (self._linear.table - previous._linear.table)[:, 1:]
        step = step.reshape(statistics.gradient.shape)
        return statistics._replace(
            plain=self._ungated._recentred(statistics.plain, previous._ungated),
            gradient=statistics.gradient - matmul(statistics.curvature, step[..., None])[..., 0],
        )

    def _standardized(self, change: "GatedMixture") -> "GatedMixture":
        plain, table = self._ungated, change._linear.table
        weights = plain.weights[..., None]
        table = (table - (weights * table).sum(1, keepdims=True)) * jnp.sqrt(weights)
        own = plain._standardized(Mixture(change.intercept, change.components))
        return GatedMixture(*Linear.of(table), own.components)

    def _moved(self, change: "GatedMixture") -> "GatedMixture":
        own = self._ungated._moved(Mixture(0 * change.intercept, change.components))
        return GatedMixture(*Linear.of(self._linear.table + change._linear.table), own.components)

    def _constrain(self, free: Free) -> "GatedMixture":
        intercept, coefficients = (
            jnp.asarray(own).at[..., 1:].add(free(name, own[..., 1:].shape))
            for name, own in self._linear._asdict().items()
        )
        components = self.components._constrain(within(free, "components"))
        return GatedMixture(intercept, coefficients, components)

    def _aligned(self, reference: "GatedMixture", sample: Sample | None) -> "GatedMixture":
        return paired(self, reference, sample)[1]

    def _reordered(self, order: Array) -> "GatedMixture":
        table = self._linear.table[order]
        components = jax.tree.map(lambda array: array[order], self.components)
        return GatedMixture(*Linear.of(table - table[:1]), components)

    def _parameter_count(self) -> float:
        free = (self.intercept.size + self.coefficients.size) // self._classes()
        return free * (self._classes() - 1) + self._inner._parameter_count()

    @property
    def _inner(self) -> Model:
        return Mixture(self.intercept, self.components)._all_components

    def _marginal(self, columns: Any) -> "GatedMixture":
        return GatedMixture(*self._linear, self._ungated._marginal(columns).components)

    def _encode(self, block: Array, missing: bool) -> Array:
        return self._inner._encode(block, missing)

    def _decoder(self) -> tuple[Array, Array]:
        return self.components._decoder()


def _block_diagonal(blocks: Array) -> Array:
    """From `(mixtures, classes, size, size)`."""
    count, classes, size, _ = blocks.shape
    is_own = jnp.eye(classes, dtype=blocks.dtype)[None, :, None, :, None]
    return (blocks[:, :, :, None] * is_own).reshape(count, classes * size, classes * size)


class _Hidden(NamedTuple):
    posterior: Array  # (mixtures, k, rows)
    components: Any
    prior: Array
    covariates: Array


class _GatedEStep(MixtureEStep):
    def __init__(self, model: GatedMixture, form: Form, hard: Hard) -> None:
        super().__init__(model._ungated, form, hard)
        self.linear, self.whitened = model._linear, form.whitened
        count, p, k = model.coefficients.shape
        self.row_cost += count * k * k + (p + 1) ** 2

    def _prior(self, covariates: Array) -> tuple[Array, Array, Array]:
        """The weights `(mixtures, k, rows)`, their logarithms, and the covariates by row."""
        covariates = given_to(Support.of_covariates(), Given(None, covariates)).covariates
        odds = self.linear.at(covariates, self.whitened)
        prior, total = normalize(odds, 1)
        return prior, odds - total[:, None], covariates

    def classify(self, block: Block, labels: Array | None) -> tuple[Array, Any, Array]:
        prior, logs, covariates = self._prior(block.covariates)
        total, hidden, posterior = self._classify(block, labels, logs)
        return total, _Hidden(*hidden, prior, covariates), posterior

    def statistics(self, hidden: _Hidden, responsibilities: Array) -> _Statistics:
        columns, weights = predictors(hidden.covariates), responsibilities[:, None]
        prior, (count, k, _) = hidden.prior[:, 1:], hidden.prior.shape
        gradient = einsum("mkr,ir->mki", weights * (hidden.posterior[:, 1:] - prior), columns)
        # One product gives the Gram matrix weighted for each pair of classes, and plain.
        one, other = np.triu_indices(k - 1)
        is_own = (one == other)[None, :, None]
        pairs = jnp.pad(
            prior[:, one] * (is_own - prior[:, other]), ((0, 0), (0, 1), (0, 0)), constant_values=1
        )
        size = len(columns)
        products = (columns[:, None] * columns[None]).reshape(size**2, -1)
        grams = einsum("mar,fr->maf", pairs * weights, products).reshape(count, -1, size, size)
        place = np.zeros((k - 1, k - 1), int)
        place[one, other] = place[other, one] = range(len(one))
        free = (k - 1) * size
        curvature = grams[:, place].swapaxes(2, 3).reshape(count, free, free)
        plain = super().statistics(hidden, responsibilities)
        return _Statistics(plain, gradient.reshape(count, free), curvature, grams[:, -1])

    def finish(self, statistics: Any) -> Any:
        return statistics._replace(plain=super().finish(statistics.plain))

    def _choose(self, key: Array, component: Array, covariates: Any) -> Array:
        prior = jnp.take_along_axis(self._prior(covariates)[0], component[None, None], axis=0)[0]
        return pick_in_rows(key, prior.T)
