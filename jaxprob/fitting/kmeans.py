"""k-means: hard EM with equal weights and one shared spherical covariance."""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.core.errors import checked_key, whole_number
from jaxprob.core.loading import load_rows
from jaxprob.core.loop import Evaluation, Solver, climb
from jaxprob.core.parameters import require, require_shape
from jaxprob.core.protocol import TOL, Domain, Health, Kernel, Mode
from jaxprob.core.pytree import is_traced, pytree, working_dtype
from jaxprob.core.reading import read_array
from jaxprob.core.result import warn_about
from jaxprob.core.rows import Rows, across_shards
from jaxprob.fitting import options
from jaxprob.fitting.passes import cancellation_limit, for_each_row, gather
from jaxprob.fitting.restarts import best_of, flag_invalid
from jaxprob.fitting.subsample import subsample
from jaxprob.numerics.columns import group_means, split_gaps
from jaxprob.numerics.forms.centred import DiagonalForm
from jaxprob.numerics.linalg import matmul
from jaxprob.numerics.logspace import first_max, ratio
from jaxprob.numerics.seeding import partition, seeding_draws

_PILOT_ROWS = 256
_RESULTS_BY_ROW: Any = False, True, False, False, False, False


@pytree
class KMeans:
    """What `kmeans` returns.

    Attributes:
        centers: `(k, d)`.
        labels: `(n,)`, each row's nearest centre.
        inertia: the weighted total of the squared distances to those.
        steps, converged, status: as in `Fit`.

    >>> float(jp.kmeans(jax.random.key(0), [0.0, 2.0, 10.0], 2).inertia)
    2.0
    """

    centers: Array
    labels: Array
    inertia: Array
    steps: Array
    converged: Array
    status: Array


def kmeans(
    key: Array,
    x: Any,
    k: int,
    *,
    weights: Any = None,
    restarts: int = 1,
    max_steps: int = options.MAX_STEPS,
    tol: float = TOL,
    start: Any = None,
) -> KMeans:
    """Find `k` centres by Lloyd's steps from k-means++, in the units of `x`.

    Args:
        key: a random key, for the starts.
        x: `(n, d)` or `(n,)`. Distances leave gaps out.
        k: how many centres.
        weights: `(n,)`, at least 0.
        restarts: how many starts to try; the lowest inertia wins.
        max_steps: the most steps for each restart.
        tol: stop when a step lowers the inertia by less than this share. At 0, take every step.
        start: `(k, d)`, centres to go on from instead.

    >>> found = jp.kmeans(jax.random.key(0), [0.0, 2.0, 10.0], 2, start=[[0.0], [2.0]])
    >>> found.centers.tolist(), found.labels.tolist()
    ([[1.0], [10.0]], [0, 0, 1])
    """
    k, settings = whole_number("k", k, 1), options.settings(False, max_steps, tol, restarts)
    rows = load_rows(Domain("real"), x, weights, for_start=True)
    options.require_enough_rows(rows, k)
    if start is not None:
        start = read_array(start, "start").astype(working_dtype())
        require_shape("start", start, (), k, rows.width)
        if not is_traced(start):
            require("start", np.asarray(start), True, "finite")
    result = _run(checked_key(key), rows, k, start, settings)
    warn_about(result.status, settings.wants_convergence)
    return result


class _Centers(NamedTuple):
    centers: Array
    variance: Array  # of a column within a cluster: what the shortcut's rounding is measured by

    def kernel(self, mode: Mode) -> Kernel:
        return (_ProductKernel if mode.shortcut else _DirectKernel)(self, mode.gaps)

    def update(self, sums: tuple[Array, Array, Array]) -> tuple["_Centers", Health]:
        counts, shifts, inertia = sums
        moved = _Centers(self.centers + ratio(shifts, counts), inertia / counts.sum())
        return moved, Health(empty=(counts.max(1) == 0).sum())


@partial(jax.jit, static_argnames="k")
@across_shards(gives_rows=KMeans(*_RESULTS_BY_ROW))
def _run(key: Array, rows: Rows, k: int, start: Array | None, settings: options.Settings) -> KMeans:
    drawn: Any = subsample(key, rows, k) if start is None else None
    pilot = rows.decode(rows.values[:: len(rows) // _PILOT_ROWS + 1])

    def seed(attempt: Array) -> Array:
        sample, weights, _ = drawn
        centred = sample - group_means(sample, weights[None])
        members = partition(seeding_draws(key, attempt, 1, k)[0], centred, weights, None, attempt)
        return group_means(sample, members)

    def evaluate(state: _Centers, must_be_exact: Array) -> Evaluation:
        found, is_rough = gather(state.kernel, rows, Mode(), cancellation_limit(must_be_exact))
        inertia = jnp.abs(found.log_likelihood)
        return Evaluation(-inertia, -inertia, inertia, (*found.sums, inertia), is_rough)

    def begin(attempt: Array) -> _Centers:
        state = _Centers(seed(attempt) if start is None else start, jnp.zeros((), pilot.dtype))
        distances = -_DirectKernel(state, rows.may_have_gaps).infer(pilot)[0]
        ones = jnp.ones_like(distances)
        return state._replace(
            variance=rows.add_up(distances.sum()) / rows.add_up(ones.sum()) / rows.width
        )

    solver = Solver(begin, evaluate, _Centers.update, lambda fit: fit)
    solve = partial(climb, solver, max_steps=settings.max_steps, tol=settings.tol)
    fit = best_of(solve, settings.restarts).fit
    labels = for_each_row(fit.model.kernel, rows, lambda kernel, x, _: kernel.infer(x)[1][0])
    fit = flag_invalid(dataclasses.replace(fit, model=(fit.model.centers, labels)), rows)
    centers, labels = fit.model
    return KMeans(centers, labels, -fit.log_likelihood, fit.steps, fit.converged, fit.status)


class _Assigned(NamedTuple):
    nearest: Array
    deviations: Array
    observed: Array

    def sums(self, weights: Array, k: int) -> tuple[Array, Array]:
        def by_center(terms: Array) -> Array:
            return jax.ops.segment_sum(terms * weights.T, self.nearest, k, mode="promise_in_bounds")

        return by_center(self.observed), by_center(self.deviations)


class _DirectKernel(Kernel):
    def __init__(self, state: _Centers, gaps: bool) -> None:
        self.form = DiagonalForm(state.centers, jnp.ones_like(state.centers), gaps, hard=False)
        self.row_cost = self.form.row_cost

    def infer(self, block: Array) -> tuple[Array, _Assigned]:
        nearest, score = first_max(-self.form.measure(block).squared, 0)
        return score[None], _Assigned(nearest, *split_gaps(block - self.form.mean[nearest]))

    def statistics(self, hidden: _Assigned, responsibilities: Array) -> tuple[Array, Array]:
        return hidden.sums(responsibilities, len(self.form.mean))


class _ProductKernel(Kernel):
    """Expands the squared distance about the middle of the centres."""

    def __init__(self, state: _Centers, gaps: bool) -> None:
        self.middle, self.gaps = state.centers.mean(0, keepdims=True), gaps
        self.offsets = state.centers - self.middle
        self.cancellation = (self.offsets**2).mean(1).max() / state.variance
        self.row_cost = 2 * sum(state.centers.shape)

    def infer(self, block: Array) -> tuple[Array, _Assigned]:
        x, halves = block - self.middle, self.offsets.T**2 / 2
        if self.gaps:
            x, observed = split_gaps(x)
            halves = matmul(observed, halves)
        else:
            observed, halves = jnp.ones_like(x[:, :1]), halves.sum(0, keepdims=True)
        nearest, score = first_max(matmul(x, self.offsets.T) - halves, 1)
        return (2 * score - (x * x).sum(1))[None], _Assigned(nearest, x, observed)

    def statistics(self, hidden: _Assigned, responsibilities: Array) -> tuple[Array, Array]:
        return hidden.sums(responsibilities, len(self.offsets))

    def finish(self, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        counts, totals = sums
        return jnp.broadcast_to(counts, totals.shape), totals - counts * self.offsets
