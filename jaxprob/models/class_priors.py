"""How likely each class is before a row is seen: constant weights, or a regression on covariates.

A prior is stacked as models are, over `m` mixtures of `k` classes. Its fields are also fields of
the mixture that holds it. An HMM's transitions are one too, with a mixture for each state.
"""

import dataclasses
from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxprob.numerics.algebra.linalg import einsum, matmul
from jaxprob.numerics.constraints.bijectors import Free
from jaxprob.numerics.constraints.domains import Domain
from jaxprob.numerics.functions.logspace import normalize, ratio, safe_log
from jaxprob.numerics.optimization.newton import newton_step, safe_share
from jaxprob.numerics.random.draws import pick, pick_in_rows
from jaxprob.protocol.blocks import by_row
from jaxprob.protocol.parameters.predictors import Linear, diagnose, predictors
from jaxprob.protocol.results.fit import Diagnostics
from jaxprob.protocol.support import Support
from jaxprob.runtime.types import AnyArray

# Log-odds that give a weight of exactly zero, and can still be subtracted.
_NEVER = -1e4
# A class has faded if it has less than this share of the rows, and less than half a row.
_FADED_SHARE = 1e-4


class ClassPrior(ABC):
    """A model of the class. `covariates` are `(rows, p)`, or `None` if it takes none."""

    row_cost: int = 0
    """About how many working values a row takes."""

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]:
        """Any leading axes, and the classes."""

    @property
    @abstractmethod
    def typical_weights(self) -> Array:
        """`(m, k)`: about the share of the rows that each class has."""

    def covariates(self) -> Support | None:
        """The covariates that it takes, or `None`."""
        return None

    @abstractmethod
    def log_weights(self, covariates: Any, whitened: bool) -> tuple[Array, Any]:
        """`(m, k, rows)` or `(m, k, 1)`; and what `statistics` needs of the work."""

    def statistics(self, work: Any, posterior: Array, weights: Array) -> Any:
        """All that `m_step` needs but the counts, from `(m, k, rows)` and `(m, rows)`."""
        return None

    @abstractmethod
    def m_step(self, counts: Array, statistics: Any) -> tuple[Self, Diagnostics]:
        """The next prior, given the weight `(m, k)` that each class took."""

    def recentred(self, statistics: Any, previous: Self) -> Any:
        """The `statistics` that moved `previous` to this prior, as if taken under this one."""
        return statistics

    @abstractmethod
    def draw(self, key: Array, mixture: Array, covariates: Any) -> Array:
        """A class for each row, from the prior that its entry of `mixture` names."""

    @abstractmethod
    def selected(self, classes: Any) -> Self:
        """With those classes, in that order. It is not stacked."""


@dataclasses.dataclass(frozen=True)
class ConstantWeights(ClassPrior):
    weights: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.weights.shape

    @property
    def typical_weights(self) -> Array:
        return self.weights

    def log_weights(self, covariates: Array | None, whitened: bool) -> tuple[Array, None]:
        return safe_log(self.weights)[..., None], None

    def m_step(self, counts: Array, statistics: Any) -> tuple[Self, Diagnostics]:
        weights = ratio(counts, counts.sum(1, keepdims=True), self.weights)
        return type(self)(weights), Diagnostics()

    def draw(self, key: Array, mixture: Array, covariates: Any) -> Array:
        uniforms = jax.random.uniform(key, mixture.shape, self.weights.dtype)
        choices = jax.vmap(pick, (0, None))(lax.stop_gradient(self.weights), uniforms)
        return jnp.take_along_axis(choices, mixture[None], axis=0)[0]

    def selected(self, classes: AnyArray) -> "ConstantWeights":
        return ConstantWeights(self.weights[classes])


@dataclasses.dataclass(frozen=True)
class ConstantLogits(ClassPrior):
    """`ConstantWeights`, by their logarithms up to a constant."""

    logits: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.logits.shape

    @property
    def typical_weights(self) -> Array:
        return jax.nn.softmax(self.logits)

    def log_weights(self, covariates: Array | None, whitened: bool) -> tuple[Array, None]:
        return jax.nn.log_softmax(self.logits)[..., None], None

    def m_step(self, counts: Array, statistics: Any) -> tuple[Self, Diagnostics]:
        following, diagnostics = ConstantWeights(self.typical_weights).m_step(counts, statistics)
        return type(self)(safe_log(following.weights)), diagnostics

    def draw(self, key: Array, mixture: Array, covariates: Any) -> Array:
        return ConstantWeights(self.typical_weights).draw(key, mixture, covariates)

    def selected(self, classes: AnyArray) -> "ConstantLogits":
        return ConstantLogits(self.logits[classes])


class GateStatistics(NamedTuple):
    """For the classes after the first, whose log-odds are free."""

    gradient: Array  # (m, classes * (1 + p))
    curvature: Array
    gram: Array  # (m, 1 + p, 1 + p)


def gate_statistics(prior: Array, counts: Array, covariates: Array) -> GateStatistics:
    """From the `prior` `(m, k, rows)`, and the weight that each class took from each row."""
    (count, k, _), columns, weights = (
        prior.shape,
        predictors(covariates),
        counts.sum(1, keepdims=True),
    )
    prior, size = prior[:, 1:], len(columns)
    gradient = einsum("mkr,ir->mki", counts[:, 1:] - weights * prior, columns)
    # One product gives the Gram matrix weighted for each pair of classes, and plain.
    one, other = np.triu_indices(k - 1)
    pairs = prior[:, one] * ((one == other)[None, :, None] - prior[:, other])
    pairs = jnp.pad(pairs, ((0, 0), (0, 1), (0, 0)), constant_values=1)
    products = (columns[:, None] * columns[None]).reshape(size**2, -1)
    grams = einsum("mar,fr->maf", pairs * weights, products).reshape(count, -1, size, size)
    place = np.zeros((k - 1, k - 1), int)
    place[one, other] = place[other, one] = range(len(one))
    free = (k - 1) * size
    curvature = grams[:, place].swapaxes(2, 3).reshape(count, free, free)
    return GateStatistics(gradient.reshape(count, free), curvature, grams[:, -1])


@dataclasses.dataclass(frozen=True)
class Gate(ClassPrior):
    """A multinomial logistic regression against class 0, fitted by steps of Newton's method."""

    intercept: Array
    coefficients: Array

    @classmethod
    def of_weights(cls, weights: Array, covariates: int) -> "Gate":
        """That on which so many covariates have no effect."""
        logs = jnp.maximum(safe_log(weights), _NEVER)
        odds = logs - logs[:, :1]
        return cls(odds, jnp.repeat(0 * odds[:, None], covariates, 1))

    @property
    def linear(self) -> Linear:
        return Linear(self.intercept, self.coefficients)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.intercept.shape

    @property
    def row_cost(self) -> int:  # type: ignore[override]
        count, p, k = self.coefficients.shape
        return count * k * k + (p + 1) ** 2

    @property
    def typical_weights(self) -> Array:
        """Halfway to equal, from those at covariates of zero."""
        return (normalize(self.intercept, -1)[0] + 1 / self.shape[-1]) / 2

    def covariates(self) -> Support:
        return Support.of_covariates(self.coefficients.shape[-2])

    def log_weights(self, covariates: Array, whitened: bool) -> tuple[Array, tuple[Array, Array]]:
        covariates = by_row(covariates)
        odds = self.linear.at(covariates, whitened)
        weights, total = normalize(odds, 1)
        return odds - total[:, None], (weights, covariates)

    def statistics(self, work: Any, posterior: Array, weights: Array) -> GateStatistics:
        return gate_statistics(work[0], posterior * weights[:, None], work[1])

    def m_step(self, counts: Array, statistics: GateStatistics) -> tuple["Gate", Diagnostics]:
        if self.shape[1] == 1:
            return self, Diagnostics()
        grams = jnp.repeat(statistics.gram[:, None], self.shape[1] - 1, 1)
        # A class that has faded away has no curvature, which is no sign of separation.
        is_present = counts >= jnp.minimum(_FADED_SHARE * counts.sum(1, keepdims=True), 0.5)
        is_watched = jnp.repeat(is_present[:, 1:], grams.shape[-1], 1)
        gram = _block_diagonal(grams)
        found = newton_step(statistics.gradient, gram, statistics.curvature, is_watched=is_watched)
        table = self.linear.table
        table = table.at[:, 1:].add(found.step.reshape(table[:, 1:].shape))
        return Gate(*Linear.of(table)), diagnose(found)

    def safeguarded(self, previous: "Gate", radius: Array) -> tuple["Gate", Array]:
        """As `LinearInCovariates.with_safe_step`."""
        step = self.linear.table - previous.linear.table
        low, high = Linear.of(step).bounds(radius)
        # Only differences between classes matter, and class 0 does not move.
        others = ~jnp.broadcast_to(jnp.eye(self.shape[-1], dtype=bool), (*low.shape, low.shape[-1]))
        reach = ((high[..., None] - low[..., None, :]) * others).max((-2, -1))
        table = previous.linear.table + step * safe_share(reach)[..., None, None]
        return Gate(*Linear.of(table)), reach.max()

    def recentred(self, statistics: GateStatistics, previous: "Gate") -> GateStatistics:
        step = (self.linear.table - previous.linear.table)[:, 1:].reshape(statistics.gradient.shape)
        fall = matmul(statistics.curvature, step[..., None])[..., 0]
        return statistics._replace(gradient=statistics.gradient - fall)

    def draw(self, key: Array, mixture: Array, covariates: Array) -> Array:
        weights = self.log_weights(covariates, False)[1][0]
        return pick_in_rows(key, jnp.take_along_axis(weights, mixture[None, None], axis=0)[0].T)

    def selected(self, classes: Any) -> "Gate":
        intercept, coefficients = self.intercept[classes], self.coefficients[:, classes]
        return Gate(intercept - intercept[:1], coefficients - coefficients[:, :1])


class LogOdds(Domain):
    """The domain of a gate's arrays. Classes are on the last axis, and class 0 stays at zero."""

    def __init__(self, gate: Gate) -> None:
        self.gate = gate

    def constrain(self, free: Free, name: str, values: Array, unit: Array | float) -> Array:
        return jnp.asarray(values).at[..., 1:].add(free(name, values[..., 1:].shape))

    def standardize(self, values: Array, change: Array) -> Array:
        weights = jnp.expand_dims(self.gate.typical_weights, range(1, values.ndim - 1))
        return (change - (weights * change).sum(-1, keepdims=True)) * jnp.sqrt(weights)

    def free_count(self, values: Array) -> int:
        return values.size - values.size // values.shape[-1]


def _block_diagonal(blocks: Array) -> Array:
    """From `(m, classes, size, size)`."""
    count, classes, size, _ = blocks.shape
    is_diagonal = jnp.eye(classes, dtype=blocks.dtype)[None, :, None, :, None]
    return (blocks[:, :, :, None] * is_diagonal).reshape(count, classes * size, classes * size)
