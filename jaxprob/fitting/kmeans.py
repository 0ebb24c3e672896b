"""k-means: hard EM with equal weights and one shared spherical covariance."""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprob.core.errors import checked_key, whole_number
from jaxprob.core.loading import load_rows
from jaxprob.core.loop import Evaluation, Solver, climb
from jaxprob.core.parameters import require, require_shape
from jaxprob.core.protocol import TOL, Domain, Mode
from jaxprob.core.pytree import is_traced, pytree, static, working_dtype
from jaxprob.core.reading import read_array
from jaxprob.core.result import Fit, warn_about
from jaxprob.core.rows import Rows, across_shards
from jaxprob.fitting import options
from jaxprob.fitting.driver import fit_watched
from jaxprob.fitting.nearest import Centers
from jaxprob.fitting.passes import cancellation_limit, for_each_row, gather
from jaxprob.fitting.restarts import best_of, flag_invalid
from jaxprob.fitting.subsample import subsample
from jaxprob.numerics.blocks import block_size
from jaxprob.numerics.columns import group_means, split_gaps
from jaxprob.numerics.linalg import matmul
from jaxprob.numerics.logspace import ratio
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
    progress: bool = False,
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
        progress: as in `fit`.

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
    key, plan = checked_key(key), _Plan(start, k)
    if progress:
        result = _conclude(fit_watched(key, plan, rows, settings, True, None, _solver), rows)
    else:
        result = _run(key, plan, rows, settings)
    warn_about(result.status, settings.wants_convergence)
    return result


@pytree
class _Plan:
    start: Array | None
    k: int = static()


def _solver(key: Array, plan: _Plan, rows: Rows, _: options.Settings) -> Solver:
    drawn: Any = subsample(key, rows, plan.k) if plan.start is None else None
    stride = len(rows) // _PILOT_ROWS + 1
    pilot, shares = rows.unpack(jax.tree.map(lambda array: array[::stride], rows.arrays))[:2]

    def seed(attempt: Array) -> Array:
        sample, weights, _ = drawn
        centred = sample - group_means(sample, weights[None])
        draws = seeding_draws(key, attempt, 1, plan.k)[0]
        return group_means(sample, partition(draws, centred, weights, None, attempt))

    def begin(attempt: Array) -> Centers:
        centers = seed(attempt) if plan.start is None else plan.start
        totals, counts = rows.add_up([matmul(shares, part) for part in split_gaps(pilot)])
        middle = ratio(totals, counts, centers.mean(0))[None]

        def scatter(block: Array, weights: Array, _: Any) -> Array:
            return matmul(weights, (split_gaps(block - middle)[0] ** 2).sum(1))

        total = rows.total(scatter, block_size(2 * rows.width))
        state = Centers(centers, total, middle, total, rows.weights is not None)
        distances = -state.kernel(Mode(gaps=rows.may_have_gaps)).infer(pilot)[0][0]
        inertia, weight = rows.add_up((matmul(shares, distances), shares.sum()))
        return dataclasses.replace(state, variance=ratio(inertia, weight * rows.width))

    def evaluate(state: Centers, must_be_exact: Array) -> Evaluation:
        found, is_rough = gather(state.kernel, rows, Mode(), cancellation_limit(must_be_exact))
        inertia = jnp.abs(found.sums.unscored - found.log_likelihood)
        return Evaluation(-inertia, -inertia, inertia, (found.sums, inertia), is_rough)

    return Solver(begin, evaluate, Centers.update, lambda fit: fit)


@jax.jit
@across_shards(gives_rows=KMeans(*_RESULTS_BY_ROW))
def _run(key: Array, plan: _Plan, rows: Rows, settings: options.Settings) -> KMeans:
    solver = _solver(key, plan, rows, settings)
    solve = partial(climb, solver, max_steps=settings.max_steps, tol=settings.tol)
    return _conclude(best_of(solve, settings.restarts).fit, rows)


@jax.jit
@across_shards(gives_rows=KMeans(*_RESULTS_BY_ROW))
def _conclude(fit: Fit, rows: Rows) -> KMeans:
    labels = for_each_row(fit.model.kernel, rows, lambda kernel, x, _: kernel.infer(x)[1][0])
    fit = flag_invalid(dataclasses.replace(fit, model=(fit.model.centers, labels)), rows)
    centers, labels = fit.model
    return KMeans(centers, labels, -fit.log_likelihood, fit.steps, fit.converged, fit.status)
