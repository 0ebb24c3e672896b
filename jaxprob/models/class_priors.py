"""How likely each class is before a row is seen: constant weights, or a regression on covariates.

A mixture (`wrappers/mixture/`) builds its `ClassPrior` from its own fields when it needs one. The
fields have the same names in both, so `vars(prior)` gives the changes that put a new prior back. An
HMM's transitions are a class prior too, with a mixture for each state, and a regression on levels
uses a `Gate`.

`ConstantWeights` holds `weights` `(..., k)`, and `ConstantLogits` their `logits`. A `Gate` is a
multinomial logistic regression on `p` covariates. Its `intercept` `(..., k)` and `coefficients`
`(..., p, k)` give the log-odds of each class against class 0, whose own are zeros. Its
`linear.table` `(..., k, 1 + p)` joins the two. A prior is *stacked* as models are: its arrays have
a first axis of `m` mixtures, each of `k` classes. The three share these methods:

- `shape` gives any leading axes and then `k`, and `covariates` describes those that it reads.
- `log_weights` gives the log-probabilities `(m, k, rows)` that the E-step adds to the components'
  scores, with a last axis of 1 if they are constant. It also gives any `work` that `statistics` can
  reuse. If the covariates `(rows, p)` are `whitened`, their products need no extra precision.
- `statistics` sums over a block what `m_step` needs beside the `counts` `(m, k)`, which are the
  total weight that each class took. `m_step` gives the next prior, and its diagnostics.
- `recentred` converts statistics to a later prior, since online EM averages them over steps.
- `typical_weights` gives about the share `(m, k)` of each class, without looking at any row. The
  acceleration of EM weighs changes by it, since a class learns only from its share of the rows.
- `draw` gives a random class for each row, from the prior that `mixture` `(rows,)` indexes.
- `selected` keeps the `classes` with some indices, in a prior that is not stacked. It serves to
  reorder components, or to drop spare ones that have no weight.

`LogOdds` is the `Domain` of the arrays of its `gate`, which tells the engine how they may move.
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
from jaxprob.protocol.parameters.choices import Used, chosen
from jaxprob.protocol.parameters.predictors import Linear, diagnose, predictors
from jaxprob.protocol.results.fit import Diagnostics
from jaxprob.protocol.support import Support
from jaxprob.runtime.types import AnyArray

# These log-odds give a weight of exactly zero, but unlike -inf they can still be subtracted.
_NEVER = -1e4
# A class has faded if it has less than this share of the rows, and less than half a row.
_FADED_SHARE = 1e-4


class ClassPrior(ABC):
    """A model of the class of a row, with its own share of the E-step and the M-step.

    Its methods take `covariates` `(rows, p)`, which may be `None` if it uses none.
    """

    row_cost: int = 0
    """About how many numbers a row needs while it is worked on, as in `EStep.row_cost`."""

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]:
        """The sizes of any leading axes, and then the number of classes."""

    @property
    @abstractmethod
    def typical_weights(self) -> Array:
        """About the share `(m, k)` of the rows that each class has, without looking at any row."""

    def covariates(self) -> Support | None:
        """Describe the covariates that the prior reads, or return `None` if it reads none.

        A mixture joins this `Support` with its components', and the user's covariates are checked
        against the result.
        """
        return None

    @abstractmethod
    def log_weights(self, covariates: Any, whitened: bool) -> tuple[Array, Any]:
        """Return the log-probabilities of the classes, and any `work` that `statistics` can reuse.

        They are `(m, k, rows)`, or `(m, k, 1)` if they are the same for all rows. `whitened` says
        whether a fit has centred and whitened the `covariates`.
        """

    def statistics(self, work: Any, posterior: Array, weights: Array) -> Any:
        """Return the sums over a block that `m_step` needs beside the counts, or `None`.

        `work` comes from `log_weights`. `posterior` `(m, k, rows)` is each row's posterior over the
        classes, and `weights` `(m, rows)` is the weight of each row in each mixture.
        """
        return None

    @abstractmethod
    def m_step(self, counts: Array, statistics: Any) -> tuple[Self, Diagnostics]:
        """Return the next prior and its diagnostics, from the weight `(m, k)` of each class."""

    def recentred(self, statistics: Any, previous: Self) -> Any:
        """Convert the `statistics` that moved `previous` here, as if taken under this prior.

        By default they do not depend on the prior, and stay as they are.
        """
        return statistics

    @abstractmethod
    def draw(self, key: Array, mixture: Array, covariates: Any) -> Array:
        """Draw a class `(rows,)` for each row, from the prior that `mixture` `(rows,)` indexes."""

    @abstractmethod
    def selected(self, classes: Any) -> Self:
        """Return the prior of the `classes` with these indices, in order. It is not stacked."""


@dataclasses.dataclass(frozen=True)
class ConstantWeights(ClassPrior):
    """Weights of the classes that are the same for every row."""

    weights: Array  # (..., k), which sum to 1

    @property
    def shape(self) -> tuple[int, ...]:
        return self.weights.shape

    @property
    def typical_weights(self) -> Array:
        return self.weights

    def log_weights(self, covariates: Array | None, whitened: bool) -> tuple[Array, None]:
        return safe_log(self.weights)[..., None], None

    def m_step(self, counts: Array, statistics: Any) -> tuple[Self, Diagnostics]:
        """Take each class's share of the counts. A mixture with no weight keeps its old shares."""
        weights = ratio(counts, counts.sum(1, keepdims=True), self.weights)
        return type(self)(weights), Diagnostics()

    def draw(self, key: Array, mixture: Array, covariates: Any) -> Array:
        """Draw a class `(rows,)` for each row, from the weights that `mixture` indexes.

        Every mixture picks a class with the row's one uniform, and the row keeps its own mixture's.
        """
        uniforms = jax.random.uniform(key, mixture.shape, self.weights.dtype)
        choices = jax.vmap(pick, (0, None))(lax.stop_gradient(self.weights), uniforms)
        return jnp.take_along_axis(choices, mixture[None], axis=0)[0]

    def selected(self, classes: AnyArray) -> "ConstantWeights":
        return ConstantWeights(self.weights[classes])


@dataclasses.dataclass(frozen=True)
class ConstantLogits(ClassPrior):
    """Constant weights that are held as their logarithms, up to a constant."""

    logits: Array  # (..., k)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.logits.shape

    @property
    def typical_weights(self) -> Array:
        return jax.nn.softmax(self.logits)

    def log_weights(self, covariates: Array | None, whitened: bool) -> tuple[Array, None]:
        return jax.nn.log_softmax(self.logits)[..., None], None

    def m_step(self, counts: Array, statistics: Any) -> tuple[Self, Diagnostics]:
        """Take the M-step of the weights that the logits give, and hold the result as logits."""
        following, diagnostics = ConstantWeights(self.typical_weights).m_step(counts, statistics)
        return type(self)(safe_log(following.weights)), diagnostics

    def draw(self, key: Array, mixture: Array, covariates: Any) -> Array:
        return ConstantWeights(self.typical_weights).draw(key, mixture, covariates)

    def selected(self, classes: AnyArray) -> "ConstantLogits":
        return ConstantLogits(self.logits[classes])


class GateStatistics(NamedTuple):
    """The sums that Newton's step for a gate needs. They add over blocks.

    Only the classes after the first have free log-odds. So there are `free = (k - 1) * (1 + p)`
    parameters: an intercept and `p` coefficients for each of those classes in turn.
    """

    gradient: Array  # (m, free): that of the log-likelihood of the classes
    curvature: Array  # (m, free, free): minus its Hessian
    gram: Array  # (m, 1 + p, 1 + p): the weighted sum of the products of the predictors


def gate_statistics(prior: Array, counts: Array, covariates: Array) -> GateStatistics:
    """Return the gradient and the curvature of a multinomial logistic regression, for one block.

    For a row with the predictors `u = (1, covariates)` and the weight `w = sum(counts)`, and for
    classes `a` and `b` after the first, these are added over the rows:

        gradient[a]      (counts[a] - w * prior[a]) * u
        curvature[a, b]  w * prior[a] * ((a == b) - prior[b]) * outer(u, u)
        gram             w * outer(u, u)

    Args:
        prior: `(m, k, rows)`, the probabilities that the gate gives the classes.
        counts: `(m, k, rows)`, the weight that each class took from each row.
        covariates: `(rows, p)`.
    """
    count, k, _ = prior.shape
    columns, weights = predictors(covariates), counts.sum(1, keepdims=True)
    prior, size = prior[:, 1:], len(columns)
    gradient = einsum("mkr,ir->mki", counts[:, 1:] - weights * prior, columns)
    # One product gives a weighted Gram matrix for each pair of classes, and last the plain one.
    one, other = np.triu_indices(k - 1)
    pairs = prior[:, one] * ((one == other)[None, :, None] - prior[:, other])
    pairs = jnp.pad(pairs, ((0, 0), (0, 1), (0, 0)), constant_values=1)
    products = (columns[:, None] * columns[None]).reshape(size**2, -1)
    grams = einsum("mar,fr->maf", pairs * weights, products).reshape(count, -1, size, size)
    # The curvature is symmetric, so both orders of a pair of classes look up the same matrix.
    place = np.zeros((k - 1, k - 1), int)
    place[one, other] = place[other, one] = range(len(one))
    free = (k - 1) * size
    curvature = grams[:, place].swapaxes(2, 3).reshape(count, free, free)
    return GateStatistics(gradient.reshape(count, free), curvature, gram=grams[:, -1])


@dataclasses.dataclass(frozen=True)
class Gate(ClassPrior):
    """A multinomial logistic regression against class 0, fitted by steps of Newton's method."""

    intercept: Array  # (..., k): the log-odds at covariates of zero
    coefficients: Array  # (..., p, k)
    used_covariates: Used = None  # the others have coefficients of zero, and no statistics

    @classmethod
    def of_weights(cls, weights: Array, covariates: int) -> "Gate":
        """Return the gate that gives `weights` `(m, k)` whatever the covariates are.

        `covariates` is their number. The slopes on them are zero.

        A mixture's start uses this. A weight of zero gets finite log-odds, which can be subtracted.
        """
        logs = jnp.maximum(safe_log(weights), _NEVER)
        odds = logs - logs[:, :1]
        return cls(odds, jnp.repeat(0 * odds[:, None], covariates, 1))

    @property
    def linear(self) -> Linear:
        """The log-odds as a `Linear` predictor, which evaluates them and changes their basis."""
        return Linear(self.intercept, self.coefficients)

    @property
    def _fitted_table(self) -> Array:
        """The intercepts and the used coefficients `(..., k, 1 + used)`, which a step moves."""
        return self.linear.on_chosen(self.used_covariates).table

    @property
    def shape(self) -> tuple[int, ...]:
        return self.intercept.shape

    @property
    def row_cost(self) -> int:  # type: ignore[override]
        """About how many numbers `gate_statistics` holds for each row, which sizes the blocks."""
        count, p, k = self.coefficients.shape
        return count * k * k + (p + 1) ** 2

    @property
    def typical_weights(self) -> Array:
        """Rough shares `(m, k)` of the classes, by which acceleration weighs changes to them.

        They average equal weights with the gate's weights at covariates of zero, which during a fit
        is their mean. So a class that is rare there, but may be common elsewhere, still counts.
        """
        return (normalize(self.intercept, -1)[0] + 1 / self.shape[-1]) / 2

    def covariates(self) -> Support:
        """Describe the gate's `p` covariates, so that the user's can be read and checked."""
        return Support.of_covariates(self.coefficients.shape[-2], used=self.used_covariates)

    def log_weights(self, covariates: Array, whitened: bool) -> tuple[Array, tuple[Array, Array]]:
        """Take the log-softmax of the log-odds. The work is the softmax, and the covariates.

        A row that is a sequence goes by the covariates of its first position.
        """
        covariates = by_row(covariates)
        odds = self.linear.at(covariates, whitened)
        weights, total = normalize(odds, 1)
        return odds - total[:, None], (weights, covariates)

    def statistics(self, work: Any, posterior: Array, weights: Array) -> GateStatistics:
        """Return the gradient and the curvature for Newton's step, summed over a block.

        `work` holds the gate's probabilities and the covariates. `posterior` `(m, k, rows)` is each
        row's posterior over the classes, and `weights` `(m, rows)` its weight in each mixture.
        """
        covariates = chosen(work[1], self.used_covariates, 1)
        return gate_statistics(work[0], posterior * weights[:, None], covariates)

    def m_step(self, counts: Array, statistics: GateStatistics) -> tuple["Gate", Diagnostics]:
        """Take one step of Newton's method on the log-odds of the classes after the first.

        The diagnostics say whether the covariates are collinear, or separate the classes.
        `statistics` holds the gradient, the curvature and the Gram matrix of the covariates. EM may
        shorten the step afterwards, by `safeguarded`, until it is sure to raise the objective.
        """
        if self.shape[1] == 1:
            return self, Diagnostics()
        # Newton's step compares the curvature with the covariates' Gram matrix, for each class.
        grams = jnp.repeat(statistics.gram[:, None], self.shape[1] - 1, 1)
        # A class that has faded away has no curvature, which is no sign of separation.
        is_present = counts >= jnp.minimum(_FADED_SHARE * counts.sum(1, keepdims=True), 0.5)
        is_watched = jnp.repeat(is_present[:, 1:], grams.shape[-1], 1)
        gram = _block_diagonal(grams)
        newton = newton_step(statistics.gradient, gram, statistics.curvature, is_watched=is_watched)
        table, used = self._fitted_table, self.used_covariates
        table = table.at[:, 1:].add(newton.step.reshape(table[:, 1:].shape))
        linear = Linear.of(table).among_all(used, self.coefficients.shape[-2])
        return Gate(*linear, used), diagnose(newton)

    def safeguarded(self, previous: "Gate", radius: Array) -> tuple["Gate", Array]:
        """Shorten the step from `previous` to this gate until it is sure to raise the objective.

        Also return the *reach* of the whole step: the most that it changes the log-odds between two
        classes, for covariates within `radius` of zero. `safe_share` gives the share of a step of
        that reach that cannot lower the likelihood. EM does this after each M-step, and goes on
        while the reach is large. It takes any leading axes.
        """
        step = self.linear.table - previous.linear.table
        low, high = Linear.of(step).bounds(radius)
        # Only differences between classes matter, and class 0 does not move.
        others = ~jnp.broadcast_to(jnp.eye(self.shape[-1], dtype=bool), (*low.shape, low.shape[-1]))
        reach = ((high[..., None] - low[..., None, :]) * others).max((-2, -1))
        table = previous.linear.table + step * safe_share(reach)[..., None, None]
        return Gate(*Linear.of(table), self.used_covariates), reach.max()

    def recentred(self, statistics: GateStatistics, previous: "Gate") -> GateStatistics:
        """Return `statistics` that were taken under the gate `previous`, as if under this one.

        Online EM needs that to average them over steps. The gradient is moved to first order, by
        subtracting `curvature @ step`, where `step` leads from `previous` to this gate.
        """
        step = self._fitted_table - previous._fitted_table
        step = step[:, 1:].reshape(statistics.gradient.shape)
        fall = matmul(statistics.curvature, step[..., None])[..., 0]
        return statistics._replace(gradient=statistics.gradient - fall)

    def draw(self, key: Array, mixture: Array, covariates: Array) -> Array:
        """Draw a class `(rows,)` for each row, at its `covariates`, which are not whitened."""
        weights = self.log_weights(covariates, False)[1][0]
        return pick_in_rows(key, jnp.take_along_axis(weights, mixture[None, None], axis=0)[0].T)

    def selected(self, classes: Any) -> "Gate":
        """Keep those classes, and restate their log-odds against the one that comes first."""
        intercept, coefficients = self.intercept[classes], self.coefficients[:, classes]
        return Gate(
            intercept - intercept[:1], coefficients - coefficients[:, :1], self.used_covariates
        )


class LogOdds(Domain):
    """The domain of a gate's arrays. Classes are on the last axis, and class 0 stays at zero."""

    def __init__(self, gate: Gate) -> None:
        self.gate = gate

    def constrain(self, free: Free, name: str, values: Array, unit: Array | float) -> Array:
        """Return `values` moved by unconstrained parameters, for gradient methods and errors.

        `free(name, shape)` supplies those: one for the entry of each class but the first, which
        stays at zero. Log-odds have their own scale, so `unit` is ignored.
        """
        return jnp.asarray(values).at[..., 1:].add(free(name, values[..., 1:].shape))

    def standardize(self, values: Array, change: Array) -> Array:
        """Measure `change` by the information of a softmax at the gate's typical weights.

        `change` is a difference in the gate's array `values`, and acceleration compares steps by
        the result. A shift that all classes share changes nothing, so the weighted mean is taken
        off. What is left is scaled by the square root of each class's weight.
        """
        weights = jnp.expand_dims(self.gate.typical_weights, range(1, values.ndim - 1))
        return (change - (weights * change).sum(-1, keepdims=True)) * jnp.sqrt(weights)

    def free_count(self, values: Array) -> int:
        """Count the free parameters in `values`: all its entries but those of class 0.

        Criteria such as BIC use the count.
        """
        return values.size - values.size // values.shape[-1]

    def fixed_count(self, values: Array, mask: Array) -> Array:
        """Count the entries under `mask`, but for those of class 0, which are no parameters."""
        return mask[..., 1:].sum()


def _block_diagonal(blocks: Array) -> Array:
    """Set `blocks` `(m, classes, size, size)` along the diagonals of `m` square matrices.

    `Gate.m_step` sets a copy of the covariates' Gram matrix there for each class but the first. The
    result is laid out as the gate's curvature is, with the parameters of each class in turn, so
    that Newton's step can compare the two.
    """
    count, classes, size, _ = blocks.shape
    is_diagonal = jnp.eye(classes, dtype=blocks.dtype)[None, :, None, :, None]
    return (blocks[:, :, :, None] * is_diagonal).reshape(count, classes * size, classes * size)
