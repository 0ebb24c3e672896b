"""The `kde` family, whose fit keeps the rows as its points and chooses a bandwidth.

A bandwidth is the covariance `(d, d)` of the kernel. The option `bandwidth` gives it, or gives
standard deviations, or names a *rule*: `"scott"`, `"silverman"`, or `"loo"`, which searches for the
multiple of Scott's with the best leave-one-out likelihood. The option `covariance` may make a
rule's bandwidth diagonal or spherical. The fit takes no steps of EM, and reaches the driver as a
*closed form*: a solver whose one step only reports the model. The data, `rows`, is *padded*: rows
of no weight follow the first `count`, so that data of about the same size shares compiled programs.
A `PaddedKDE` keeps that padding among its points. A model's `_sum` scores rows under it.

Scoring the points takes time of order `n**2`. So the fit's result is an `_UnscoredFit`, a `Fit`
whose `log_likelihood` and `history` are properties, and are worked out only when they are read. It
is a pytree of its other fields, and keeps the `_length` of the history as static data.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxprob.data.containers.counts import effective_size
from jaxprob.data.containers.padding import with_padded_rows
from jaxprob.data.containers.rows import Rows
from jaxprob.data.transforms.whitening import whiten
from jaxprob.models.kde.kernels import KERNELS
from jaxprob.models.kde.model import KDE, METHOD, PaddedKDE
from jaxprob.models.tables.gaussian.covariance import STRUCTURES
from jaxprob.numerics.algebra.linalg import diagonal, diagonal_matrix, matmul
from jaxprob.numerics.constraints.floors import guard_correlations, variance_floor
from jaxprob.numerics.constraints.requirements import require, require_covariances
from jaxprob.numerics.execution import loops
from jaxprob.numerics.execution.blocks import long_sum
from jaxprob.numerics.functions.logspace import ratio
from jaxprob.protocol.capabilities import HasSolver
from jaxprob.protocol.family import Family
from jaxprob.protocol.results.fit import Diagnostics, Fit
from jaxprob.protocol.results.solver import Solver, closed_form
from jaxprob.protocol.support import REALS, Support
from jaxprob.protocol.titles import titled
from jaxprob.protocol.verb import verb
from jaxprob.runtime.errors import one_of
from jaxprob.runtime.programs import program
from jaxprob.runtime.tracing import rearranged, require_concrete
from jaxprob.runtime.types import AnyArray, Flag, Integer

# The names that the option `bandwidth` takes.
_RULES = ("scott", "silverman", "loo")
# "loo" first tries these widths, each as the power of two that multiplies Scott's width.
_OCTAVES = np.arange(-10.0, 6.0)
# It then tries a step to each side of the best so many times, from half an octave and halving.
_REFINEMENTS = 7


@dataclasses.dataclass(frozen=True)
class kde(Family[KDE], HasSolver):
    """The family of `KDE` models, for complete data `(n, d)`.

    The rules equal SciPy's. Weights that are all whole numbers count as copies of their rows.
    Others have no scale, and count as `sum(w)**2 / sum(w**2)` rows.
    The likelihood of the fit takes time of order `n**2`, so it is worked out only when read.

    Args:
        bandwidth: `"scott"` or `"silverman"`, which scale the data's covariance; `"loo"`, the
            multiple of Scott's with the best leave-one-out likelihood; the kernel's standard
            deviation, as one number or one for each column; or its covariance `(d, d)`.
        kernel: as in `KDE`.
        covariance: for a rule: `"full"`, `"diag"` or `"spherical"`.

    >>> jp.fit(jax.random.key(0), jp.kde(0.5), [0.0, 1.0, 3.0]).model.bandwidth
    Array([[0.25]], dtype=float32)
    """

    bandwidth: Any = "scott"
    kernel: str = "gaussian"
    covariance: str = "full"

    is_fitted_by_em = False

    def __post_init__(self) -> None:
        """Check the options, and hold a given bandwidth as a float or tuples, to be hashable."""
        one_of("kernel", self.kernel, KERNELS)
        one_of("covariance", self.covariance, STRUCTURES)
        if isinstance(self.bandwidth, str):
            return one_of("bandwidth", self.bandwidth, _RULES)
        require_concrete(
            self.bandwidth, "a family holds no traced bandwidth: build KDE(points, bandwidth)"
        )
        if self.covariance != "full":
            raise ValueError("covariance shapes the bandwidth of a rule, and this one is given")
        given = np.asarray(self.bandwidth, float)
        if given.ndim < 2 and given.size:
            require("bandwidth", given, given > 0, "positive")
        elif given.ndim == 2 and len(given) == given.shape[1] > 0:
            require_covariances("bandwidth", given)
        else:
            raise ValueError(f"bandwidth must have shape (), (d,) or (d, d), not {given.shape}")
        nested = tuple(map(tuple, given.tolist())) if given.ndim == 2 else given.tolist()
        object.__setattr__(self, "bandwidth", tuple(nested) if given.ndim else nested)

    def data_support(self) -> Support:
        """Describe the data that it takes: complete real rows, as wide as any given bandwidth."""
        width = len(self.bandwidth) if isinstance(self.bandwidth, tuple) else None
        return Support.of_table(REALS, width, complete_for=METHOD)

    def keeps_all_rows(self, block: Array, count: int) -> bool:
        """Say that the model holds every row, so that a fit must have them all on one device.

        The answer depends on neither the sample `block` nor the `count` of rows.
        """
        return True

    def own_solver(self, key: Array, rows: Rows) -> Solver:
        """Estimate the bandwidth, and return the closed form that `fit` runs in place of EM.

        Nothing is random, so `key` is unused. The driver sets the fit's status from the
        `objective`, which must be finite, and from `floored`, which says that the bandwidth is the
        least that is allowed.
        """
        points, weights, bandwidth, objective, floored = self._estimate(rows)
        points, weights = rows.without_padding((points, weights))
        model = KDE(points, bandwidth, weights, self.kernel)

        def finalise(fit: Fit) -> Fit:
            """Keep the driver's status, but replace its figures by ones that are found if read."""
            return _UnscoredFit(model, fit.steps, fit.converged, fit.status, len(fit.history))

        solver = closed_form(model, objective, objective, Diagnostics(floored))
        return solver._replace(finalise=finalise)

    @program
    def _estimate(self, rows: Rows) -> tuple[Array, ...]:
        """Return the padded points, their weights, the bandwidth, an objective, and a flag.

        The flag says whether the bandwidth sits on a *floor*, the least that the data's precision
        allows. For `"loo"`, the narrowest width that is tried counts as a floor too, and the
        objective is the leave-one-out likelihood. Otherwise the sum of the bandwidth's entries
        stands in for the objective, so that the status shows if it is not finite.
        """
        block = rows.head()
        points, weights = block.values, block.weights
        if isinstance(self.bandwidth, str):
            bandwidth, floored = self._by_rule(rows)
        else:
            given, floored = np.asarray(self.bandwidth), jnp.bool_(False)
            given = given if given.ndim == 2 else np.eye(rows.width) * given**2
            bandwidth = jnp.asarray(given, points.dtype)
        model: KDE = PaddedKDE(points, bandwidth, weights, self.kernel, rows.count)
        objective = bandwidth.sum()
        if self.bandwidth == "loo":
            model, objective, is_narrowest = _cross_validate(model)
            floored |= is_narrowest
        return points, weights, model.bandwidth, objective, floored

    def _by_rule(self, rows: Rows) -> tuple[Array, Array]:
        """Return the bandwidth `(d, d)` of the rule, and whether it had to be lifted to a floor.

        Scott's rule is the unbiased covariance of the data times `n ** (-2 / (d + 4))`, for `n`
        effective rows. Silverman's has `n * (d + 2) / 4` in place of `n`, and `"loo"` starts from
        Scott's. The option `covariance` may then keep only the variances, or only their mean. The
        *floor* is the least variance that the precision of a column resolves. `guard_correlations`
        lifts a full matrix that is nearly singular, which counts as a floor too.
        """
        whitening, size = whiten(rows), effective_size(rows)
        # `backward` is a square root of the data's covariance. A constant column has a row of zeros
        # there, and adds no dimension.
        d = jnp.maximum(whitening.backward.any(1).sum(dtype=size.dtype), 1)
        count = size * ((d + 2) / 4 if self.bandwidth == "silverman" else 1)
        covariance = ratio(matmul(whitening.backward, whitening.backward.T), 1 - 1 / size)
        matrix, mean_square = (
            covariance * count ** (-2 / (d + 4)),
            diagonal(covariance) + whitening.mean**2,
        )
        variances = diagonal(matrix)
        if self.covariance == "spherical":
            variances, mean_square = jnp.full(rows.width, variances.mean()), mean_square.mean()
        floor = variance_floor(mean_square)
        floored, lifted = (variances <= floor).any(), diagonal_matrix(jnp.maximum(variances, floor))
        if self.covariance != "full":
            return lifted, floored
        # Put the floored variances on the diagonal, and keep collinear columns positive definite.
        guarded, is_lifted = guard_correlations(jnp.where(lifted > 0, lifted, matrix)[None])
        return guarded[0], floored | is_lifted[0]


def _cross_validate(model: KDE) -> tuple[KDE, Array, Array]:
    """Scale the bandwidth to the best leave-one-out likelihood.

    Return the scaled model, that likelihood, and whether the width is as narrow as the first of
    `_OCTAVES`. An *octave* is the power of two that multiplies the kernel's width. One loop tries
    the whole numbers in `_OCTAVES`, and then ever smaller steps to each side of the best.
    """

    def scaled(octave: Array) -> KDE:
        """Return the model whose kernel is `2**octave` times as wide."""
        return dataclasses.replace(model, bandwidth=model.bandwidth * 4**octave)

    halvings = np.outer(0.5 ** np.arange(1, _REFINEMENTS + 1), [-1, 1]).ravel()
    offsets = jnp.asarray(np.append(_OCTAVES, halvings), model.points.dtype)

    def try_width(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        """Score the width number `index` of `offsets`, and keep it if it is the best so far.

        The state is the best octave and its score. Past `_OCTAVES`, an offset is from that best.
        """
        best, record = state
        octave = offsets[index] + jnp.where(index < len(_OCTAVES), 0, best)
        score = _weighted_total(model, scaled(octave)._sum.leave_one_out())
        return jnp.where(score > record, octave, best), jnp.maximum(score, record)

    zero = jnp.zeros((), offsets.dtype)
    best, record = loops.fori_loop(0, len(offsets), try_width, (zero, zero - jnp.inf))
    return scaled(best), record, best <= _OCTAVES[0]


def _weighted_total(model: KDE, scores: Array) -> Array:
    """Return a log-likelihood: the weighted sum of the points' log-densities `scores` `(n,)`.

    A point of no weight adds nothing, even if it scores -inf.
    """
    return long_sum(jnp.where(model.weights == 0, 0, scores) * model.weights)


@program
def _own_likelihood(model: KDE) -> Array:
    """Return the total log-likelihood of a model's own points, or one for each model of a batch.

    `_UnscoredFit.log_likelihood` calls this when it is read. Each point is scored under all the
    points, itself among them.
    """
    if model.weights.ndim > 1:
        return lax.map(_own_likelihood, model)
    return _weighted_total(model, model._sum.log_density(model.points, model._sum.count))


@jax.tree_util.register_pytree_node_class
class _UnscoredFit(Fit):
    """A `Fit` that scores the points of its `KDE` only when asked, since that takes `n**2` time.

    `log_likelihood` and `history` are properties, and so are no leaves of the pytree. `length` is
    that of the history.
    """

    def __init__(
        self, model: KDE, steps: AnyArray, converged: Flag, status: Integer, length: int
    ) -> None:
        """Set the fields through `vars`, since a `Fit` is frozen.

        `model` is the fitted KDE. The rest come from the driver: its number of `steps`, whether it
        `converged`, the bits of its `status`, and the `length` of its history.
        """
        vars(self).update(model=model, steps=steps, converged=converged, status=status)
        vars(self)["_length"] = length

    @property
    @verb
    def log_likelihood(self) -> Array:
        """The total log-likelihood of the model's own points, worked out at each reading.

        The model is padded, and loses its column names, so that neither compiles a new program.
        """
        return _own_likelihood(with_padded_rows(titled(self.model, {})))

    @property
    @verb
    def history(self) -> Array:
        """The log-likelihood `(..., length)`, repeated for each step of the driver's history.

        `rearranged` repeats it by NumPy where it can, so that nothing is compiled.
        """
        return rearranged(
            lambda total: total[..., None].repeat(vars(self)["_length"], -1), self.log_likelihood
        )

    def _figures(self) -> dict[str, Any]:
        """Return no figures for `repr` to print above the model.

        A plain `Fit` prints its log-likelihood there, which would here score all the points.
        """
        return {}

    def tree_flatten(self) -> tuple[tuple[Any, ...], Any]:
        """Return the leaves and the static data for JAX, without scoring anything.

        `made_with` records whether weights, labels or covariates came with the data.
        """
        statics = vars(self)["_length"], self.made_with
        return (self.model, self.steps, self.converged, self.status), statics

    @classmethod
    def tree_unflatten(cls, statics: Any, children: tuple[Any, Any, Any, Any]) -> "_UnscoredFit":
        """Rebuild the fit for JAX, from the two results of `tree_flatten`.

        `children` is the model, the steps, the flag `converged` and the status. `statics` is the
        length of the history, and `made_with`, which records whether weights, labels or covariates
        came with the data.
        """
        return cls(*children, statics[0])._replace(made_with=statics[1])
