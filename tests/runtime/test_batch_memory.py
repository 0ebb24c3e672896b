"""Under `vmap`, working memory is bounded, and results and derivatives do not change."""

from collections import OrderedDict
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxprob as jp
from jaxprob.numerics.execution import bounded_vmap
from jaxprob.numerics.execution.bounded_vmap import with_bounded_vmap
from jaxprob.numerics.execution.working_memory import peak_entries
from jaxprob.runtime import programs
from tests.support import KEY, assert_close, grouped, normal, with_missing


def gaussians(k, d):
    components = jp.Gaussian(normal(k, d), np.tile(np.eye(d), (k, 1, 1)))
    return jax.tree.map(jnp.float32, jp.Mixture(np.ones(k) / k, components))


def planned_bytes(function, *args):
    """XLA's plan for the working memory of 500 such calls. Nothing is run."""
    batch = jax.tree.map(lambda one: jax.ShapeDtypeStruct((500, *one.shape), one.dtype), args)
    plan = jax.jit(jax.vmap(function)).lower(*batch).compile().memory_analysis()
    return plan.temp_size_in_bytes


def estimate(scale):
    draw = lambda key: jax.random.normal(key, (20,))  # noqa: E731
    return jp.montecarlo.estimate(KEY, lambda z: jnp.sin(scale * z), draw, 10_000)


def hidden_states():
    model = jp.HMM(np.ones(5) / 5, np.ones((5, 5)) / 5, gaussians(5, 8).components)
    return jax.tree.map(jnp.float32, model), WIDE[None]


NARROW, WIDE = normal(1000, 2), normal(1000, 8)
CALLS = {
    "standard_errors": lambda: (jp.standard_errors, gaussians(3, 2), NARROW),
    "many_errors": lambda: (partial(jp.standard_errors, of=jp.mean), gaussians(5, 8), WIDE),
    "log_prob": lambda: (jp.log_prob, gaussians(5, 8), WIDE),
    "impute": lambda: (lambda *both: jp.impute(*both, key=KEY), gaussians(5, 8), WIDE),
    "e_step": lambda: (jp.e_step, gaussians(5, 8), WIDE),
    "fit_gradient": lambda: (lambda *both: jp.fit_gradient(KEY, *both), gaussians(5, 8), WIDE),
    "bootstrap": lambda: (
        lambda *both: jp.bootstrap(KEY, *both).interval(),
        gaussians(3, 2),
        NARROW,
    ),
    "kde": lambda: (lambda x: jp.log_prob(jp.fit(KEY, jp.kde(), x).model, x), NARROW),
    "filter": lambda: (jp.markov.filter, *hidden_states()),
    "estimate": lambda: (estimate, np.float32(1)),
    "log_jacobian": lambda: (jp.log_jacobian(gaussians(5, 8)), jp.unconstrain(gaussians(5, 8))[0]),
}


@grouped(CALLS, quick=("standard_errors",))
def test_a_batch_of_500_plans_little_memory(name):
    assert planned_bytes(*CALLS[name]()) < 3e8


@pytest.fixture
def groups(monkeypatch):
    """Gives a list of the sizes of the groups taken, under a budget that any batch exceeds."""
    sizes, original = [], bounded_vmap.map_batch_in_groups
    monkeypatch.setattr(bounded_vmap, "_CPU_ENTRIES", 1)
    monkeypatch.setattr(bounded_vmap, "_NEGLIGIBLE_ENTRIES", 0)
    monkeypatch.setattr(programs, "_programs", OrderedDict())
    monkeypatch.setattr(
        bounded_vmap, "map_batch_in_groups", lambda *args: sizes.append(args[-1]) or original(*args)
    )
    return sizes


def pairwise(x, scale):
    return {"sum": jnp.sin(scale * x[:, None] * x[None]).sum(), "twice": 2 * scale}


def test_groups_give_the_results_and_derivatives_of_a_plain_vmap(groups):
    x = normal(3, 7, 9)

    def results(wrap):
        def nested(x, scale):
            inner = jax.vmap(lambda own: wrap(lambda y: pairwise(y, scale))(own)["sum"])
            return jax.vmap(inner)(x)

        def total(scale):
            return nested(x, scale).sum()

        by_element = jax.vmap(jax.grad(lambda own: wrap(pairwise)(own, 0.5)["sum"]))(x[0])
        over_scales = jax.vmap(nested, (None, 0))(x, jnp.array([0.5, 2.0]))
        return over_scales, by_element, jax.grad(total)(0.5), jax.hessian(total)(0.5)

    assert_close(jax.jit(lambda: results(with_bounded_vmap))(), jax.jit(lambda: results(jax.jit))())
    assert groups


@pytest.mark.parametrize("is_grouped", [False, True])
def test_derivatives_keep_the_batch_axis_apart_from_axes_of_equal_length(is_grouped, request):
    def sines(x):
        return jnp.sin(x), pairwise(jnp.resize(x, 99), 1.0)["sum"]

    def slopes(function):
        batched, weights = jax.vmap(jax.vmap(function, 1), 2), normal(4, 4, 4, 4, seed=1)
        return jax.grad(lambda x: (batched(x)[0] * weights).sum())(normal(4, 4, 4, 4))

    groups = request.getfixturevalue("groups") if is_grouped else None
    assert_close(slopes(with_bounded_vmap(sines)), slopes(sines))
    assert groups or not is_grouped


def test_a_small_batch_has_no_loop_and_keeps_shared_results_single():
    batched = jax.vmap(with_bounded_vmap(pairwise), (0, None), {"sum": 0, "twice": None})
    assert batched(normal(5, 99), 3.0)["twice"] == 6
    assert "while" not in jax.jit(batched).lower(normal(5, 99), 3.0).as_text()
    ignoring = with_bounded_vmap(lambda x, _: pairwise(x, 0.0)["sum"])
    assert jax.vmap(ignoring, (None, 0), None)(normal(99), normal(5)) == 0


def test_large_work_that_the_batch_shares_is_not_repeated(groups):
    def scaled_norm(matrix, scale):
        return scale * (matrix @ matrix).sum()

    jax.eval_shape(jax.vmap(with_bounded_vmap(scaled_norm), (None, 0)), normal(99, 99), normal(500))
    assert not groups


def test_what_is_not_differentiated_brings_no_nan(groups):
    def root_and_square(x, y):
        return jnp.sqrt(x), y**2

    def total(y):
        root, square = with_bounded_vmap(root_and_square)(jnp.float32(0), y)
        return jnp.sqrt(root) + square

    assert jax.jvp(total, (3.0,), (1.0,))[1] == jax.grad(total)(3.0) == 6


def test_a_verb_in_groups_scores_each_element_with_its_own_model_and_gaps(groups):
    x, means = normal(7, 40, 2), normal(7, 2, seed=1)
    x[3] = with_missing(x[3], 0.2)

    def scores(means):
        return jax.vmap(lambda mean, own: jp.log_prob(jp.Gaussian(mean, np.ones(2)), own))(means, x)

    assert_close(scores(means), np.nansum(stats.norm.logpdf(x, means[:, None]), 2))
    assert groups
    slopes = jax.jit(jax.grad(lambda means: scores(means).sum()))(means)
    assert_close(slopes, np.nansum(x - means[:, None], 1))


@pytest.mark.exhaustive
@pytest.mark.parametrize("of", [None, jp.mean])
def test_errors_in_groups_are_those_of_the_formula(groups, of):
    x = np.random.default_rng(0).poisson(np.arange(1.0, 8)[:, None, None], (7, 50, 2))
    found = jax.vmap(partial(jp.standard_errors, of=of))(jp.Poisson(x.mean(1)), x)
    assert_close(jax.tree.leaves(found)[0], np.sqrt(x.mean(1) / 50))
    assert groups


def test_the_peak_counts_only_arrays_that_are_alive_together():
    def chain(x):
        return jax.jit(lambda y: jnp.cos(jnp.sin(jnp.exp(y))).sum())(-x)

    # The negated input, and inside the call one operand and one result.
    assert peak_entries(jax.make_jaxpr(chain)(normal(100)).jaxpr) == 300
