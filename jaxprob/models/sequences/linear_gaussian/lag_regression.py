"""The regression of a series on its own past, which autoregressions and Gaussian chains share.

`autoregression.py` and `gaussian_chain.py` each present their parameters as a `LagRegression`, and
their E-steps and M-steps work through it. It has `p` *inputs*, the earlier values, and `d` outputs.
Its statistics are *pairs*: the `Moments` of the vector (whitened input, residual), as
`least_squares.py` describes them.

The earlier values of a trending or integrated series are nearly collinear, so their normal
equations are singular in float32. A model therefore keeps a *whitening* `(p, 1 + p)`: the affine
map `whitening[:, 0] + whitening[:, 1:] @ inputs`, which makes the inputs *white*, with a mean of
zero and unit covariance. The M-step solves for a correction to the coefficients, and renews the
whitening from the same sums, so it costs no pass of its own. Predictions need it only for a turn.

A model that was built by hand holds a *blank* whitening of zeros, and each step of EM resolves
about three more digits of the inputs. A *turn* is a further set of slopes on the whitened inputs,
in which derivatives and free parameters are taken (`verbs/uncertainty/whitened_form.py`).

The file has four records, whose arrays may have leading axes:

- `LagRegression` is `outputs = intercept + inputs @ slopes`, plus normal noise of covariance
  `noise`. It also holds the `whitening`, and any `turn` `(p, d)`.
- `Spread` is a whitening's inverse: the inputs are `mean + root @ z`, where `z` is white.
- `_Inputs` is what an M-step learns of the inputs: the `factor` from the old whitened coordinates
  to white ones, which of those hold more than rounding (`is_resolved`), the next `whitening`, and
  its `spread`.
- `CentredRegression` gives the E-steps a faster form of a `regression`, for inputs that are far
  from collinear. It only centres them, at `spread.mean`, where the prediction is `level + drift`,
  and its `finish` whitens the sums afterwards.
"""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxprob.models.sequences.linear_gaussian.least_squares import estimated_noise
from jaxprob.models.tables.gaussian.prior import Prior
from jaxprob.models.tables.gaussian.quadratic import Moments
from jaxprob.numerics.algebra.compensated import compensated_affine
from jaxprob.numerics.algebra.linalg import (
    diagonal,
    diagonal_matrix,
    einsum,
    matmul,
    outer,
    precision_cholesky,
    square_root,
)
from jaxprob.numerics.constraints.domains import Derived, Domain
from jaxprob.numerics.constraints.floors import (
    guard_correlations,
    is_costly,
    rounding_of,
    variance_floor,
)
from jaxprob.numerics.execution import loops
from jaxprob.numerics.execution.blocks import long_sum
from jaxprob.numerics.functions.logspace import has_vanished, ratio
from jaxprob.protocol.e_step import NEGLIGIBLE_CANCELLATION
from jaxprob.protocol.results.fit import Diagnostics, Status
from jaxprob.runtime.tracing import namespace

WHITENING = Derived(Domain())
"""The domain of a model's field `whitening`, which is neither counted nor moved."""

# The inputs' covariance gets a ridge of this share of their squared resolution, which is the
# `variance_floor` of values of their size.
_RIDGE = 1 / 64
# A direction in which the ridge is over this share of the variance holds only the data's rounding.
_MOST_RIDGE = 1 / 17
# For each output, up to this many slopes are adjusted to make up for the rounding of the others.
_ADJUSTED_SLOPES = 3
# A fit is exact if what it cannot explain is under this share of what its rounding adds.
_EXACT_FIT = 1e-3


def whitening_field() -> Any:
    """Return the dataclass field in which a model keeps its `whitening`, which is not printed.

    Its domain marks it as derived, so it is neither counted nor moved as a parameter. The model's
    `declared_fields` supplies its axes, which depend on the number of inputs.
    """
    metadata = {"domain": WHITENING, "axes": ()}
    return dataclasses.field(default=None, repr=False, kw_only=True, metadata=metadata)


def held_or_blank(whitening: Any, intercept: Any, inputs: int) -> Any:
    """Return `whitening` if it suits a model with this `intercept`, and otherwise zeros.

    A model has none if it was built by hand, or loaded from a file that lacks it. It has one of
    the wrong shape after `dataclasses.replace` has changed its order.

    `intercept` `(..., d)` gives the leading axes, and `inputs` is `p`. A model calls this as it is
    built, so that the field always holds an array of the right shape.
    """
    shape = (*intercept.shape[:-1], inputs, 1 + inputs)
    if whitening is not None and jnp.shape(whitening) == shape:
        return whitening
    return namespace(intercept).zeros(shape, intercept.dtype)


def is_measured(whitening: Array) -> Array:
    """Tell, for each model of `whitening` `(..., p, 1 + p)`, whether a fit has filled it in.

    A model that was never fitted has a blank one, and callers must then make do with a guess.
    """
    return (whitening != 0).any((-2, -1))


def measured_or(whitening: Array, center: Array, factor: Array) -> Array:
    """Return `whitening`, or where it is blank the guess `factor @ (inputs - center)`.

    The guess lets a model that was never fitted take its first step. No gradient passes through.
    """
    guess = jnp.concatenate([-matmul(factor, center[..., None]), factor], -1)
    return lax.stop_gradient(jnp.where(is_measured(whitening)[..., None, None], whitening, guess))


class Spread(NamedTuple):
    """The inputs that a whitening describes: `mean + root @ z`, where `z` is white."""

    mean: Array  # (..., p)
    root: Array  # (..., p, p), lower triangular

    @classmethod
    def of(cls, whitening: Array) -> "Spread":
        """Invert `whitening` `(..., p, 1 + p)` by forward substitution.

        The result is the mean of the inputs, and the Cholesky root of their covariance.
        """
        p, factor = whitening.shape[-2], whitening[..., 1:]
        identity = jnp.broadcast_to(jnp.eye(p, dtype=factor.dtype), factor.shape)
        targets = jnp.concatenate([-whitening[..., :1], identity], -1)

        def solve_row(j: Array, solved: Array) -> Array:
            """Solve row `j` of `factor @ solved = targets`, from the rows before it."""
            known = einsum("...i,...ij->...j", factor[..., j, :], solved)
            return solved.at[..., j, :].set((targets[..., j, :] - known) / factor[..., j, j, None])

        solved = loops.fori_loop(0, p, solve_row, jnp.zeros_like(targets)) if p else targets
        return cls(solved[..., 0], solved[..., 1:])

    @property
    def deviations(self) -> Array:
        """The standard deviation `(..., p)` of each input.

        They say how far a change to each slope moves the predictions, and which inputs hardly vary.
        """
        return jnp.sqrt((self.root**2).sum(-1))


class LagRegression(NamedTuple):
    """`outputs = intercept + inputs @ slopes`, plus noise. The arrays share any leading axes.

    The `p` inputs are whole earlier positions of `d` columns each, the latest first.
    """

    intercept: Array  # (..., d)
    slopes: Array  # (..., p, d)
    noise: Array  # (..., d, d)
    whitening: Array  # (..., p, 1 + p): a constant, and then a lower triangular matrix
    turn: Array | None = None  # (..., p, d): further slopes, on the whitened inputs

    @property
    def _deviations(self) -> Array:
        """The standard deviation `(..., d)` of each output's noise, which is that output's unit.

        Slopes, turns and changes are measured in these units, so that they do not depend on the
        scale of the data. The compensated sums take them as the rough sizes of their columns.
        """
        return jnp.sqrt(diagonal(self.noise))

    @property
    def _input_units(self) -> Array:
        """A rough scale `(..., p)` for each input: the deviation of its column's noise.

        `compensated_affine` needs such scales, to split all its columns' digits on one grid.
        """
        p, d = self.slopes.shape[-2:]
        return jnp.tile(self._deviations, p // d)

    def residuals(self, inputs: Array, outputs: Array) -> Array:
        """Return `outputs - intercept - inputs @ slopes`, less any turn's share, as `(..., n, d)`.

        `inputs` is `(..., n, p)`. The sum is compensated, so it is accurate even where the values
        dwarf the residuals.
        """
        identity = jnp.eye(self.noise.shape[-1], dtype=self.noise.dtype)
        matrix = jnp.concatenate([jnp.broadcast_to(identity, self.noise.shape), -self.slopes], -2)
        units = jnp.concatenate([self._deviations, self._input_units], -1)
        rows = jnp.concatenate([outputs, inputs], -1)
        errors = compensated_affine(rows, matrix, -self.intercept, units)
        return errors if self.turn is None else errors - matmul(self.whitened(inputs), self.turn)

    def whitened(self, inputs: Array) -> Array:
        """Return `inputs` `(..., n, p)` in the coordinates of the whitening.

        These are the first half of the pairs that an E-step sums. The affine map is compensated, or
        carried in extra precision, since its terms cancel for inputs that are nearly collinear.
        """
        matrix, constant = self.whitening[..., 1:].mT, self.whitening[..., 0]
        return compensated_affine(inputs, matrix, constant, self._input_units)

    def drift(self, inputs: Array, output: Array) -> Array:
        """Return how far the prediction from one row of `inputs` `(..., p)` lies from `output`.

        The difference `(..., d)` is formed by a compensated sum, so it is accurate even far from
        zero. Forecasts, draws and `CentredRegression` take it as the intercept of a series that has
        been centred.
        """
        return -self.residuals(inputs[..., None, :], output[..., None, :])[..., 0, :]

    def standardized(self, intercept: Array, slopes: Array) -> tuple[Array, Array]:
        """Measure changes to the `intercept` and the `slopes` by their effect on predictions.

        Return the change at the inputs' mean `(..., d)`, in the units of the outputs, and the
        change of the slopes on the whitened inputs `(..., p, d)`, in standard deviations of the
        noise.

        Acceleration sizes its steps by these, which unlike the raw slopes are about uncorrelated.
        """
        mean, root = Spread.of(self.whitening)
        shift = intercept + einsum("...p,...pd->...d", mean, slopes)
        return shift, matmul(root.mT, slopes) / self._deviations[..., None, :]

    def turned(self, free: Array) -> "LagRegression":
        """Return a copy with `free` `(..., p, d)`, in units of the noise, added to its `turn`.

        The prediction at the inputs' mean stays as it is, and estimates of the entries of `free`
        are about uncorrelated.

        The models' `moved_by_free` calls this with the unconstrained parameters of their slopes.
        """
        turn = free * self._deviations[..., None, :]
        return self._replace(turn=turn if self.turn is None else self.turn + turn)

    def folded(self) -> "LagRegression":
        """Return the same regression with any `turn` taken into the intercept and the slopes.

        A model's own fields have no place for a turn, so it stores a regression in this form.
        """
        if self.turn is None:
            return self
        change = matmul(self.whitening.mT, self.turn)
        intercept, slopes = self.intercept + change[..., 0, :], self.slopes + change[..., 1:, :]
        return LagRegression(intercept, slopes, self.noise, self.whitening)

    def m_step(
        self, pairs: Moments, prior: Prior | None = None
    ) -> tuple["LagRegression", Array, Diagnostics]:
        """Solve least squares for a stack of `k`, from the moments of (whitened input, residual).

        With `x` for the inputs and `e` for the residuals, the update is as follows. It is solved in
        white coordinates, where `Cov(x)` is the identity.

            change     = inverse(Cov(x)) Cov(x, e)
            slopes    += change
            intercept += mean(e) - mean(x) @ change
            noise      = Cov(e) - Cov(e, x) @ change, plus what rounding the coefficients adds

        Return the next regression, with a whitening renewed from these moments; a point `(k, d)`
        near the data, which is the mean of the latest input, or of the outputs if there are no
        inputs; and the diagnostics, which report a noise that has collapsed or that rounding has
        inflated. Any `prior` adds imaginary residuals to the noise.
        """
        (_, p, d), share = self.slopes.shape, pairs.share
        means = ratio(pairs.first, share)
        covariance = ratio(pairs.second, share[..., None]) - outer(means, means)
        # `left` becomes what least squares leaves of the residuals, and `lost` what rounding adds.
        shift, left = means[:, p:], covariance[:, p:, p:]
        if p:
            inputs = _Inputs.measured(self.whitening, means[:, :p], covariance[:, :p, :p])
            wanted = matmul(inputs.factor, covariance[:, :p, p:])
            slopes, missed = _corrected_slopes(self.slopes, inputs, wanted)
            shift -= einsum("kp,kpd->kd", inputs.spread.mean, slopes - self.slopes)
            lost, center = matmul(missed.mT, missed), inputs.spread.mean[:, :d]
            left -= matmul(wanted.mT, wanted)
            whitening = jnp.where(has_vanished(share)[..., None], self.whitening, inputs.whitening)
        else:
            slopes, whitening = self.slopes, self.whitening
            lost, center = jnp.zeros_like(left), self.intercept + shift
        intercept = self.intercept + shift
        rounded = lax.stop_gradient((intercept - self.intercept) - shift)
        lost += outer(rounded, rounded)
        noise, diagnostics = estimated_noise(
            (left + lost) * share[..., None], pairs, self.noise, center, prior
        )
        diagnostics = _with_rounding_noted(diagnostics, left, lost, noise, share)
        following = LagRegression(intercept, slopes, noise, lax.stop_gradient(whitening))
        return following, center, diagnostics


def _with_rounding_noted(
    diagnostics: Diagnostics, left: Array, lost: Array, noise: Array, share: Array
) -> Diagnostics:
    """Add to an M-step's `diagnostics` what the rounding of its coefficients has done.

    The new `noise` `(k, d, d)` came from `left`, the covariance that exact least squares would
    leave, and `lost`, which rounding adds. `share` `(k, 1)` is the weight of the positions. If the
    noise is only rounding, the fit is exact, and counts as a collapse. Otherwise the status is
    `ROUNDED` if rounding costs much log-likelihood.
    """
    is_exact = diagonal(left) <= _EXACT_FIT * diagonal(lost)
    is_exact &= (2 * diagonal(lost) > diagonal(noise)) & ~has_vanished(share)
    diagnostics = diagnostics._replace(floored=jnp.maximum(diagnostics.floored, is_exact.sum()))
    loss = share[:, 0] * (diagonal(lost) / diagonal(noise)).sum(1) / 2
    is_rounded = is_costly(loss, share[:, 0]).any() & (diagnostics.floored == 0)
    return diagnostics + Diagnostics(flags=int(Status.ROUNDED) * is_rounded)


class _Inputs(NamedTuple):
    """What the moments of a stack show of its inputs."""

    factor: Array  # (k, p, p): from the old whitened coordinates to white ones
    is_resolved: Array  # (k, p): whether each white coordinate holds more than rounding
    whitening: Array  # (k, p, 1 + p): the next whitening, from the raw inputs to those coordinates
    spread: Spread  # the mean and the root of the covariance of the raw inputs

    @classmethod
    def measured(cls, whitening: Array, mean: Array, covariance: Array) -> "_Inputs":
        """Find the next whitening, from the inputs' `mean` and `covariance` under the old one.

        `whitening` `(k, p, 1 + p)` is the old one, `mean` is `(k, p)`, and `covariance`
        `(k, p, p)`. The covariance first gets a ridge at the resolution of the raw inputs, so that
        it can be factorised even if they are collinear. A direction whose variance owes much to
        that ridge is not *resolved*.
        """
        old, eps = Spread.of(whitening), jnp.finfo(mean.dtype).eps
        level = old.mean + einsum("kij,kj->ki", old.root, mean)
        variances = abs((matmul(old.root, covariance) * old.root).sum(2))
        resolution = lax.stop_gradient(jnp.sqrt(_RIDGE * variance_floor(level**2 + variances)))
        ridge = whitening[..., 1:] * resolution[:, None]
        # Far from the old mean, what is left of a variance may be only rounding.
        rounding = jnp.maximum(rounding_of(mean**2), -2 * diagonal(covariance))
        padded = covariance + matmul(ridge, ridge.mT) + diagonal_matrix(rounding)
        padded = guard_correlations(padded)[0]
        factor = precision_cholesky(padded)
        is_resolved = (matmul(factor, ridge) ** 2).sum(2) < _MOST_RIDGE
        following = matmul(factor, whitening.at[..., 0].add(-mean))
        # A direction of rounding alone is not left stretched, or `turned` would leap along it.
        following *= jnp.where(is_resolved, 1, eps)[..., None]
        spread = Spread(level, matmul(old.root, square_root(padded, factor)))
        return cls(factor=factor, is_resolved=is_resolved, whitening=following, spread=spread)


def _corrected_slopes(slopes: Array, inputs: _Inputs, wanted: Array) -> tuple[Array, Array]:
    """Add the correction `wanted` `(k, p, d)`, on the white inputs, as nearly as floats allow.

    Return the new slopes, and the correction that they achieve less `wanted`. Directions that are
    not resolved are left alone. Where rounding would lose more than the correction gains, an output
    keeps its slopes, so that the likelihood never falls and the steps come to rest. Derivatives are
    those of the correction before any rounding.
    """
    taken = wanted * inputs.is_resolved[..., None]
    change = matmul(inputs.whitening[..., 1:].mT, taken)
    exact = slopes + change
    slopes, change, taken, wanted, spread = lax.stop_gradient(
        (slopes, change, taken, wanted, inputs.spread)
    )
    nearest = slopes + change
    chosen, error = _adjusted(nearest, matmul(spread.root.mT, (nearest - slopes) - change), spread)
    is_better = (error**2).sum(1, keepdims=True) < (taken**2).sum(1, keepdims=True)
    chosen, error = jnp.where(is_better, chosen, slopes), jnp.where(is_better, error, -taken)
    return chosen + (exact - lax.stop_gradient(exact)), error + (taken - wanted)


def _adjusted(slopes: Array, error: Array, spread: Spread) -> tuple[Array, Array]:
    """Let the slopes that floats hold finely make up for the rounding of the others.

    Beside a trend, the last bit of a slope near 1 moves predictions by a good part of the noise. A
    small slope on another input with the same trend can move them back. `error` `(k, p, d)` is
    `slopes` less the exact ones, on the white inputs. Return both after the adjustment.
    """
    variances, eps = spread.deviations**2, jnp.finfo(slopes.dtype).eps
    # An input that hardly varies gets a variance of zero, and so its slope is never moved.
    variances = jnp.where(variances > eps * spread.mean**2 + eps * variances, variances, 0)

    def adjust_one(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        """Move, for each output, the one slope that most lowers the squared `error`.

        Each candidate move is the exact minimum along that slope, rounded to what floats can hold.

        `pull` is half the gradient of that square in the slopes, and `gains` is what each move
        saves.
        """
        slopes, error = state
        pull = matmul(spread.root, error)
        moves = (slopes - ratio(pull, variances[..., None])) - slopes
        gains = -moves * (2 * pull + moves * variances[..., None])
        is_best = jnp.arange(slopes.shape[1])[None, :, None] == gains.argmax(1, keepdims=True)
        moves = jnp.where(is_best & (gains > 0), moves, 0)
        return slopes + moves, error + matmul(spread.root.mT, moves)

    return loops.fori_loop(0, _ADJUSTED_SLOPES, adjust_one, (slopes, error))


def white_moments(share: Array, inputs: int, noise: Array) -> Moments:
    """Return the pairs that an M-step leaves: white inputs, and residuals uncorrelated with them.

    `share` `(..., 1)` is their total weight, `inputs` is `p`, and `noise` `(..., d, d)` is the
    residuals' covariance. Those are the moments that a model expects of its own data. `fit_online`
    resets its running statistics to them, and a Gaussian chain's start adds a little of them.
    """
    size = inputs + noise.shape[-1]
    second = jnp.broadcast_to(jnp.eye(size, dtype=noise.dtype), (*noise.shape[:-2], size, size))
    second = share[..., None] * second.at[..., inputs:, inputs:].set(noise)
    return Moments(share, share, jnp.zeros_like(second[..., 0]), second)


def weighted_moments(vectors: Array, weights: Array) -> Moments:
    """Sum `vectors` `(..., n, f)` and their products, under `weights` `(..., n)`.

    The `Moments` hold the total weight twice, as `share` and as `weight`, and then those two sums.
    The E-steps make their statistics by this.
    """
    weighted, share = (vectors * weights[..., None]).mT, long_sum(weights)[..., None]
    return Moments(share, share, long_sum(weighted), matmul(weighted, vectors))


class CentredRegression(NamedTuple):
    """A faster form of a `LagRegression`'s E-step, for inputs that are far from collinear.

    It only centres the inputs, takes plain products in place of compensated ones, and whitens the
    sums afterwards. The E-steps use it under `Form.expanded`.
    """

    regression: LagRegression  # the exact form that it stands for
    spread: Spread  # of the inputs, as the regression's whitening has it
    level: Array  # (..., d): near the prediction at the inputs' mean
    drift: Array  # (..., d): that prediction less `level`, which holds the digits that `level` lost

    @classmethod
    def of(cls, regression: LagRegression) -> "CentredRegression":
        """Return the faster form of `regression`, with its prediction at the inputs' mean.

        That prediction is split into a rounded `level` and the remainder `drift`, so that
        subtracting it from the outputs loses no digits.
        """
        spread = Spread.of(regression.whitening)
        origin = jnp.zeros_like(regression.intercept)
        level = lax.stop_gradient(regression.drift(spread.mean, origin))
        return cls(regression, spread, level, drift=regression.drift(spread.mean, level))

    def cancellation(self, is_known: Array) -> Array:
        """Return the factor by which this form magnifies rounding, or infinity if that may show.

        The factor is the size of the terms that add up to a whitened input, or to a prediction in
        units of the noise, for the worst of the stack. The products of the inputs square it, so
        there is no use for a moderate one. `is_known` `(...,)` flags the whitenings that were
        measured; a guessed one gives infinity.

        A fit reads the factor, to decide whether this form is accurate enough to use.
        """
        regression = self.regression
        in_noise = regression.slopes / regression._deviations[..., None, :]
        weights = jnp.concatenate([regression.whitening[..., 1:].mT, in_noise], -1)
        factors = jnp.sqrt(((weights * self.spread.deviations[..., None]) ** 2).sum(-2)).max(-1)
        return jnp.where(is_known & (factors <= NEGLIGIBLE_CANCELLATION), factors, jnp.inf).max()

    def whitened(self, inputs: Array) -> Array:
        """Return `inputs` `(..., n, p)` less their mean, which the E-step sums as if whitened.

        `finish` applies the rest of the whitening once to the sums, and not here to every position.
        """
        return inputs - self.spread.mean[..., None, :]

    def residuals(self, inputs: Array, outputs: Array) -> Array:
        """Return the residuals `(..., n, d)`, from inputs and outputs that are first centred.

        `inputs` is `(..., n, p)`. The result is `outputs` less their prediction, by a plain product
        in place of the compensated one of `LagRegression.residuals`.
        """
        expected = self.drift[..., None, :] + matmul(self.whitened(inputs), self.regression.slopes)
        return (outputs - self.level[..., None, :]) - expected

    def finish(self, pairs: Moments) -> Moments:
        """Convert the moments of (centred input, residual) to those of the whitened input.

        The E-step calls this once, on its total, so that the M-step gets the same pairs from both
        forms.
        """
        p, d = self.regression.slopes.shape[-2:]
        identity = jnp.broadcast_to(jnp.eye(p + d, dtype=pairs.first.dtype), pairs.second.shape)
        matrix = identity.at[..., :p, :p].set(self.regression.whitening[..., 1:])
        at_mean = self.regression.whitened(self.spread.mean[..., None, :])[..., 0, :]
        shift = jnp.concatenate([at_mean, jnp.zeros_like(self.level)], -1)
        return transformed(pairs, matrix, shift)


def transformed(moments: Moments, matrix: Array, shift: Array) -> Moments:
    """Return the moments of `matrix @ vector + shift`, from those of the vectors.

    `moments` holds the weight `share`, the weighted sum `first` and the sum of products `second`.
    Callers whiten sums by this, or undo a whitening.
    """
    first = matmul(matrix, moments.first[..., None])[..., 0]
    second = matmul(matmul(matrix, moments.second), matrix.mT)
    return moments._replace(first=first, second=second).about(-shift)
