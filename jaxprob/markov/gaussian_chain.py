"""Chains of vectors with linear-Gaussian steps."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jaxprob.core.blocks import Block, Columns, Sample
from jaxprob.core.declared import Declared
from jaxprob.core.e_step import COMPLETE, SOFT, EStep, Form, Hard
from jaxprob.core.errors import one_of
from jaxprob.core.family import Family
from jaxprob.core.fields import parameter, static
from jaxprob.core.model import Model
from jaxprob.core.pytree import pytree
from jaxprob.core.result import Diagnostics
from jaxprob.core.support import Support
from jaxprob.families.gaussian import covariance as covariances
from jaxprob.families.gaussian.covariance import Ellipsoids
from jaxprob.families.gaussian.quadratic import Moments
from jaxprob.markov.gaussian_e_step import GaussianChainEStep, centers, sufficient_statistics
from jaxprob.markov.kalman import Dynamics, Step
from jaxprob.markov.least_squares import (
    refitted,
    regress,
    standardized_normal,
    with_imaginary_start,
)
from jaxprob.numerics.bijectors import Free, move_covariances, move_vectors
from jaxprob.numerics.columns import standardize
from jaxprob.numerics.linalg import (
    cholesky,
    diagonal_matrix,
    factor_of,
    matmul,
)
from jaxprob.numerics.logspace import ratio

_START_SHRINKAGE = 0.02


@pytree
class GaussianChain(Model):
    """`x[t + 1] = transition @ x[t] + offset`, plus normal noise.

    Attributes:
        initial_mean, initial_covariance: `(d,)` and `(d, d)`, of the first state.
        transition, offset, noise: `(d, d)`, `(d,)` and the covariance `(d, d)`; each with a
            leading axis of steps when the chain changes with time.
        initial_rule: how fitting estimates the first state, as `gaussian_chain(initial=)` has it.

    >>> walk = jp.GaussianChain([0.0], [[1.0]], [[1.0]], [0.0], [[1.0]])
    >>> jp.impute(walk, [0.0, np.nan, 4.0]).round(3).tolist()
    [0.0, 2.0, 4.0]
    """

    initial_mean: Array = parameter("real", "d")
    initial_covariance: Array = parameter("covariance", "d", "d")
    transition: Array = parameter("real", "d", "d")
    offset: Array = parameter("real", "d")
    noise: Array = parameter("covariance", "d", "d")
    initial_rule: str | None = static(default="free")

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of("initial_rule", self.initial_rule, (None, "free"))

    @property
    def _dynamics(self) -> Dynamics:
        steps = Step(self.transition, self.offset, self.noise)
        return Dynamics(self.initial_mean, self.initial_covariance, steps)

    def _declared(self) -> list[Declared]:
        steps = self.transition.shape[self.initial_mean.ndim - 1 : -2][:1]
        fields = super()._declared()
        return fields[:2] + [field._replace(axes=(*steps, *field.axes)) for field in fields[2:]]

    def _support(self) -> Support:
        is_homogeneous = self.offset.ndim == self.initial_mean.ndim
        length = None if is_homogeneous else self.offset.shape[-2] + 1
        return Support("real", length, order=1, depth=self.offset.shape[-1])

    def _e_step(self, form: Form = COMPLETE, hard: Hard = SOFT) -> EStep:
        return GaussianChainEStep(self._dynamics, form, hard)

    def _m_step(self, statistics: tuple[Moments, Moments]) -> tuple["GaussianChain", Diagnostics]:
        first, pairs = jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:]), statistics)
        if self.initial_rule is None and self.offset.ndim == self.initial_mean.ndim:
            first = with_imaginary_start(first, pairs)
        initial, diagnostics = Ellipsoids(self.initial_mean, self.initial_covariance).m_step(
            first, False
        )
        d, steps = self.initial_mean.shape[1], self._dynamics.steps
        flat = Step(
            steps.matrix.reshape(-1, d, d),
            steps.offset.reshape(-1, d),
            steps.noise.reshape(-1, d, d),
        )
        center = jax.vmap(centers)(self._dynamics).reshape(-1, d)
        level = center + ratio(pairs.first[:, :d], pairs.share)
        found = regress(pairs, center, flat.noise, level)
        offset = flat.offset + found.shift - matmul(found.slope, found.center[..., None])[..., 0]
        flat = Step(flat.matrix + found.slope, offset, found.noise)
        steps = jax.tree.map(lambda new, old: new.reshape(old.shape), flat, steps)
        following = dataclasses.replace(
            GaussianChain(*initial, *steps), initial_rule=self.initial_rule
        )
        return following, diagnostics + found.diagnostics

    def _recentred(
        self, statistics: tuple[Moments, Moments], previous: "GaussianChain"
    ) -> tuple[Moments, Moments]:
        first, pairs = statistics
        shift = jax.vmap(centers)(self._dynamics) - jax.vmap(centers)(previous._dynamics)
        pairs = refitted(pairs, shift, self.noise.reshape(*shift.shape, -1))
        return first.about((self.initial_mean - previous.initial_mean)[:, None]), pairs

    @property
    def _first_state(self) -> tuple[Array, Array]:
        """Its mean and covariance, with any axis of steps."""
        mean, covariance = self.initial_mean, self.initial_covariance
        is_homogeneous = self.offset.ndim == mean.ndim
        return (
            (mean, covariance)
            if is_homogeneous
            else (mean[..., None, :], covariance[..., None, :, :])
        )

    def _standardized(self, change: "GaussianChain") -> "GaussianChain":
        mean, covariance = self._first_state
        first = standardized_normal(
            self.initial_covariance, change.initial_mean, change.initial_covariance
        )
        shift = change.offset + matmul(change.transition, mean[..., None])[..., 0]
        turn = matmul(
            matmul(factor_of(self.noise), change.transition), cholesky(covariance + self.noise)
        )
        later = standardized_normal(self.noise, shift, change.noise)
        return GaussianChain(*first, turn, *later, self.initial_rule)

    def _constrain(self, free: Free) -> "GaussianChain":
        """A step turns about the first state's mean, so that its offset need not follow."""
        mean, covariance = self._first_state
        change = matmul(cholesky(self.noise), free("transition", self.transition.shape))
        change = matmul(change, factor_of(covariance + self.noise))
        offset = move_vectors(free, "offset", self.offset, self.noise)
        return GaussianChain(
            move_vectors(free, "initial_mean", self.initial_mean, self.initial_covariance),
            move_covariances(free, "initial_covariance", self.initial_covariance),
            self.transition + change,
            offset - matmul(change, mean[..., None])[..., 0],
            move_covariances(free, "noise", self.noise),
            self.initial_rule,
        )

    def mean_vector(self) -> Array:
        raise ValueError("the moments of a chain depend on the position: use markov.marginals")

    covariance_matrix = mean_vector

    def marginal(self, columns: Columns) -> Model:
        raise ValueError("for a GaussianChain, use markov.marginals, with evidence, or impute")


def sequence_features(x: Array, weights: Array) -> Array:
    """For seeding: the level, the spread and the memory of each column of each sequence."""
    level = jnp.nanmean(x, 1)
    deviations = x - level[:, None]
    variance = jnp.nanmean(deviations**2, 1)
    memory = ratio(jnp.nanmean(deviations[:, 1:] * deviations[:, :-1], 1), variance, jnp.nan)
    return standardize(jnp.concatenate([level, jnp.sqrt(variance), memory], 1), weights)


@dataclasses.dataclass(frozen=True)
class gaussian_chain(Family[GaussianChain]):
    """The family of `GaussianChain` models.

    Data is `(n, length, d)`, or a list of sequences of any lengths. With `d = 1` it may be
    `(n, length)`, or one sequence `(length,)`.

    Args:
        homogeneous: whether all steps share their parameters, so that any length can be scored.
        initial: with `None`, fewer than `5 (d + 1)` sequences are joined by an imaginary one, whose
            first state is spread as all the states are. `"free"` is plain maximum likelihood, as it
            is for a chain that changes with time, and needs more than `d` sequences.

    >>> x = np.random.default_rng(0).normal(size=(100, 50)).cumsum(1)
    >>> jp.fit(jax.random.key(0), jp.gaussian_chain(), x).model.transition.round(1).tolist()
    [[1.0]]
    """

    homogeneous: bool = True
    initial: str | None = None

    def __post_init__(self) -> None:
        one_of("homogeneous", self.homogeneous, (False, True))
        one_of("initial", self.initial, (None, "free"))

    def _support(self) -> Support:
        return Support("real", order=1, is_by_position=not self.homogeneous)

    def _embed(self, block: Block, weights: Array) -> Array:
        x = block.values
        if not self.homogeneous:
            return standardize(x.reshape(len(x), -1), weights)
        return sequence_features(x, weights)

    def _start(self, key: Array, sample: Sample) -> GaussianChain:
        sample = jax.lax.stop_gradient(sample)
        (_, length, d), k = sample.values.shape, len(sample.weights)
        weights = jnp.repeat(sample.weights.sum(0), length)[None]
        mean, variances = covariances.start(sample.values.reshape(-1, d), weights, "diag", False)
        steps = (k,) if self.homogeneous else (k, length - 1)
        noise = jnp.broadcast_to(diagonal_matrix(variances[0]), (*steps, d, d))
        memoryless = GaussianChain(
            jnp.broadcast_to(mean, (k, d)),
            jnp.broadcast_to(diagonal_matrix(variances), (k, d, d)),
            jnp.zeros_like(noise),
            jnp.broadcast_to(mean[0], (*steps, d)),
            noise,
            self.initial,
        )

        # Each group borrows a little from that chain, which keeps it away from singular.
        def shrunk(moments: Moments) -> Moments:
            extra = _START_SHRINKAGE * moments.share.mean((0, 1), keepdims=True)
            borrowed = diagonal_matrix(
                extra * jnp.tile(variances, moments.first.shape[2] // d)[None]
            )
            return Moments(
                moments.share + extra,
                moments.share + extra,
                moments.first,
                moments.second + borrowed,
            )

        # Only whole steps count here, so a partly missing state takes its sequence's means.
        is_missing, levels = jnp.isnan(sample.values), jnp.nanmean(sample.values, 1, keepdims=True)
        levels = jnp.where(jnp.isnan(levels), mean[None], levels)
        filled = jnp.where(is_missing & ~is_missing.all(2, keepdims=True), levels, sample.values)
        first, pairs = jax.vmap(sufficient_statistics, (0, None, 0))(
            memoryless._dynamics, filled, sample.weights
        )
        return memoryless._m_step((shrunk(first), shrunk(pairs)))[0]
