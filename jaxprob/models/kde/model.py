"""The model `KDE`: a density made of one kernel on each point.

It holds the `points` `(n, d)`, their `weights` `(n,)` on any scale, the name of the `kernel`, and
the `bandwidth` `(d, d)`, which is the kernel's covariance. Its `_sum` is the `KernelSum`
(`sums.py`) that scores rows. The moments, `marginal` and `condition` serve the *verbs* (the public
functions). A `PaddedKDE` has further points of no weight after the first `count`, so that models of
about the same size share compiled programs.

A KDE is not fitted by EM (see `family.py`), so its E-step `_PointEStep` only scores and draws rows.
That holds a `model` which is a *stack*: its arrays have a further first axis of `k` models.
"""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxprob.data.containers.padding import capacity_for, padded, with_padded_rows
from jaxprob.models.kde.kernels import KERNELS, draw_noise
from jaxprob.models.kde.sums import KernelSum
from jaxprob.numerics.algebra.linalg import cholesky, matmul, precision_cholesky
from jaxprob.numerics.constraints.requirements import require
from jaxprob.numerics.functions.logspace import normalize, safe_log
from jaxprob.numerics.precision import working_dtype
from jaxprob.numerics.random.draws import pick
from jaxprob.protocol.blocks import Block, Columns
from jaxprob.protocol.capabilities import HoldsRows
from jaxprob.protocol.e_step import COMPLETE, SOFT, EStep, Form, Hard
from jaxprob.protocol.labelling import NamedArray, Place
from jaxprob.protocol.model import Model
from jaxprob.protocol.parameters.fields import constant, parameter, static
from jaxprob.protocol.parameters.pytree import pytree
from jaxprob.protocol.support import REALS, Support
from jaxprob.protocol.validation import checked_model
from jaxprob.protocol.verb import verb
from jaxprob.runtime.errors import one_of
from jaxprob.runtime.programs import program
from jaxprob.runtime.tracing import rearranged

METHOD = "a kernel density estimate"
"""What the error for a missing value calls the model."""


@pytree
class KDE(Model, HoldsRows):
    """A kernel density estimate.

    Attributes:
        points: `(n, d)`.
        bandwidth: `(d, d)`, the covariance of the kernel. Epanechnikov's kernel reaches to
            `sqrt(d + 4)` of its standard deviations.
        weights: `(n,)`, at least 0, on any scale; equal by default.
        kernel: `"gaussian"`, `"epanechnikov"`, `"tophat"`, `"exponential"`, `"linear"` or
            `"cosine"`.

    >>> round(float(jp.log_prob(jp.KDE([[0.0], [2.0]], [[1.0]]), [1.0])[0]), 4)
    -1.4189
    """

    points: Array = constant("real", "n", "d")
    bandwidth: Array = parameter("covariance", "d", "d")
    weights: Any = constant("nonnegative", "n", default=None)
    kernel: str = static(default="gaussian")

    def __post_init__(self) -> None:
        """Check the kernel's name, and give the points equal weights if they have none."""
        super().__post_init__()
        one_of("kernel", self.kernel, KERNELS)
        if self.weights is None:
            object.__setattr__(self, "weights", np.ones(jnp.shape(self.points)[:-1], np.float32))

    @property
    def _sum(self) -> KernelSum:
        """The `KernelSum` that scores rows under this model, which must not be stacked.

        The sum has the bandwidth factored and the points prepared. The E-step, `leave_one_out` and
        the search for a bandwidth take their log-densities from it.
        """
        return KernelSum(self.points, self.weights, self.bandwidth, self.kernel)

    def check_values(self) -> None:
        """Raise unless each array is within its domain, and some point has weight."""
        super().check_values()
        require("the sum of weights", self.weights.sum(-1), self.weights.sum(-1) > 0, "positive")

    def data_support(self) -> Support:
        """Describe the data that it takes: `d` real columns, with no missing value."""
        return Support.of_table(REALS, self.points.shape[-1], complete_for=METHOD)

    def block_e_step(self, form: Form = COMPLETE, hard: Hard = SOFT) -> EStep:
        """Return the object that scores and draws rows under this stack.

        Other models read from `form` whether values may be missing, and from `hard` what hard EM
        maximises over. A KDE takes only complete rows and is not fitted by EM, so it ignores both.
        """
        return _PointEStep(self)

    def with_padded_rows(self) -> "KDE":
        """Return the same density as a `PaddedKDE`, so that a new size seldom compiles anything.

        The points are padded to a *capacity*, the least of a few standard numbers of rows that
        holds them all. A batch of models is returned as it is.
        """
        if self.weights.ndim > 1:
            return self
        (count, d), dtype = self.points.shape, working_dtype()
        capacity = capacity_for(count, d)
        points: Any = padded(np.asarray(self.points), capacity, dtype)
        weights: Any = padded(np.asarray(self.weights), capacity, dtype, 0)
        points, weights = jax.device_put((points, weights))
        return PaddedKDE(points, self.bandwidth, weights, self.kernel, np.int32(count))

    def free_parameter_count(self) -> float:
        """Return NaN, since a model that keeps all its rows has no fixed number of parameters."""
        return float("nan")

    def mean_vector(self) -> Array:
        """Return the weighted mean of the points. A second pass corrects the first's rounding."""
        shares = self.weights / self.weights.sum()
        approximate = matmul(shares, self.points)
        return approximate + matmul(shares, self.points - approximate[None])

    def covariance_matrix(self) -> Array:
        """Return the weighted covariance of the points, plus that of the kernel."""
        deviations, shares = (
            self.points - self.mean_vector()[None],
            self.weights / self.weights.sum(),
        )
        return matmul(deviations.T * shares[None], deviations) + self.bandwidth

    def marginal(self, columns: Columns) -> "KDE":
        """Return the KDE of `columns` alone, or raise unless the kernel is Gaussian."""
        if self.kernel != "gaussian":
            raise ValueError("only a Gaussian kernel keeps its form in fewer columns: fit to those")
        index = np.array(columns)
        return KDE(self.points[:, index], self.bandwidth[index][:, index], self.weights)

    def condition(self, columns: Columns, values: Array, rest: Columns) -> "KDE":
        """Return the KDE of the columns `rest`, given that `columns` hold `values`.

        The kernel must be Gaussian, and each is conditioned as in a mixture with one shared
        covariance. Each point's weight is multiplied by its kernel's density at `values`, and the
        point moves by the regression of `rest` on `columns`. The bandwidth becomes the covariance
        that is left. `factor` whitens the known columns, and `surprises` are the whitened offsets
        from the points.
        """
        known, others = self.marginal(columns), self.marginal(rest)
        factor = precision_cholesky(jnp.asarray(known.bandwidth)[None])[0]
        gain = matmul(factor, self.bandwidth[np.array(columns)][:, np.array(rest)])
        surprises = matmul(values[None] - known.points, factor.T)
        weights = normalize(safe_log(self.weights) - (surprises**2).sum(1) / 2, 0)[0]
        points = others.points + matmul(surprises, gain)
        return KDE(points, others.bandwidth - matmul(gain.T, gain), weights)

    def summary_arrays(self, at: Place) -> Iterator[NamedArray]:
        """Yield one triangle of the bandwidth for `summary`, which does not list the points.

        `at` knows the user's names of the columns, which label the entries.
        """
        yield at.spread("bandwidth", self.bandwidth, at.columns(self))


@pytree
class PaddedKDE(KDE):
    """A `KDE` with points of no weight past `count`, so a new number of points compiles nothing."""

    count: Any = constant("real", default=None)  # (): how many points are not padding

    @property
    def _sum(self) -> KernelSum:
        """The `KernelSum` that scores rows under this model, which must not be stacked.

        The sum is told the `count` of real points, so that it spends no time on blocks of padding.
        """
        return KernelSum(self.points, self.weights, self.bandwidth, self.kernel, self.count)


class _PointEStep(EStep):
    """Scores and draws rows under a stack of KDEs. It has no statistics."""

    def __init__(self, model: KDE) -> None:
        """Keep the stack `model`, and say how much memory a row takes.

        `row_cost` is about how many numbers a row needs at once, and sets the size of a block.
        """
        self.model, self.row_cost = model, 4 * model.bandwidth.shape[-1]

    def infer(self, block: Block) -> tuple[Array, None]:
        """Return the log-densities `(k, rows)` of a block, and nothing for any statistics."""
        return lax.map(lambda model: model._sum.log_density(block.values), self.model), None

    def draw(self, key: Array, component: Array, covariates: Array | None = None) -> Array:
        """Draw `(rows, d)`: pick a point by its weight, and add noise from the kernel.

        Every model of the stack makes each row from the same random numbers. The row then keeps the
        draw of the model that `component` `(rows,)` names. No covariates are used.
        """
        model, (own_key, noise_key) = self.model, jax.random.split(key)
        d, dtype = model.points.shape[-1], model.points.dtype
        uniforms = jax.random.uniform(own_key, component.shape, dtype)
        choices = jax.vmap(pick, (0, None))(lax.stop_gradient(model.weights), uniforms)
        noise = draw_noise(noise_key, model.kernel, d, len(component))
        roots = cholesky(model.bandwidth)
        draws = jnp.take_along_axis(model.points, choices[..., None], 1) + matmul(
            noise[None], roots.mT
        )
        return jnp.take_along_axis(draws, component[None, :, None], 0)[0]


@verb
def leave_one_out(model: KDE) -> Array:
    """Return the log-density `(n,)` of each point of a `KDE`, under the other points.

    Every copy of a repeated point is left out with it. Otherwise the copies would reward a
    bandwidth of zero. This takes time of order `n**2`.

    >>> model = jp.KDE([[0.0], [0.0], [1.0]], [[1.0]])
    >>> [round(score, 4) for score in jp.leave_one_out(model).tolist()]
    [-1.4189, -1.4189, -1.4189]
    """
    checked = checked_model(model)
    if not isinstance(checked, KDE):
        raise TypeError(f"leave_one_out takes a KDE, not a {type(model).__name__}")
    scores = _leave_one_out(with_padded_rows(checked))
    return rearranged(lambda padded_scores: padded_scores[: len(checked.points)], scores)


@program
def _leave_one_out(model: KDE) -> Array:
    """Return each point's log-density `(n,)` under the points that differ from it.

    This is the compiled part of the verb `leave_one_out`, which pads the `model` first, and cuts
    the padding from the result.
    """
    return model._sum.leave_one_out()
