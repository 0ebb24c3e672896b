"""Samplers against goodness-of-fit tests, and estimates against known integrals."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import jaxprob as jp
from jaxprob.numerics.random import alias, draws
from tests import oracle
from tests.support import KEY, assert_close, compilations, grouped

mc = jp.montecarlo
MIXTURE = jp.Mixture([0.3, 0.7], jp.Gaussian([[-2.0], [3.0]], [0.25, 4.0]))


@pytest.mark.parametrize("size", [1, 6, 100_000])
@given(seed=st.integers(0, 2**32), skew=st.floats(0, 8))
def test_an_alias_table_holds_exactly_the_probabilities(size, seed, skew):
    rng = np.random.default_rng(seed)
    weights = np.float32(rng.lognormal(0, skew, size) * (rng.random(size) < 0.7))
    weights[rng.integers(size)] = 1
    cells = np.asarray(jax.jit(alias.alias_cells)(weights), np.int64)
    kept, other = np.divmod(cells, len(cells))
    units = kept + np.bincount(other, 2**31 // len(cells) - kept, len(cells))
    assert not units[size:].any() and not units[:size][weights == 0].any()
    np.testing.assert_allclose(
        units[:size], 2**31 * (weights / weights.sum(dtype=float)), rtol=1e-6, atol=3
    )


@pytest.mark.parametrize("method", ["alias", "cdf"])
@pytest.mark.parametrize("size", [6, 100_000])
def test_discrete_draws_fit_and_never_take_a_zero(method, size):
    weights = np.random.default_rng(0).uniform(0.5, 2, size) * (np.arange(size) % 2)
    oracle.assert_frequencies(mc.discrete(KEY, weights, 10**6, method=method), weights)


def test_the_ends_of_the_unit_interval():
    assert mc.cdf_table([0.33333] * 3).quantile(1 - 2**-24) == 2
    assert mc.cdf_table([0, 0.5, 0.5]).quantile(0.0) == 1
    extremes = draws.open_uniforms(jnp.array([0, 2**32 - 1], jnp.uint32))
    assert np.isfinite(mc.normal_quantile(extremes)).all()
    assert_close(mc.normal_quantile(1e-9), stats.norm.ppf(1e-9), 1e-6)


def test_memory_is_of_the_order_of_draws_plus_categories():
    program = jax.jit(lambda probs: mc.discrete(KEY, probs, 10**5)).lower(np.ones(10**4)).compile()
    assert program.memory_analysis().temp_size_in_bytes < 40 * (10**5 + 10**4)


def test_bad_probabilities():
    with pytest.raises(ValueError, match=r"at least 0, but is -1 at \(1,\)"):
        mc.discrete(KEY, [2, -1], 3)
    assert (jax.jit(lambda probs: mc.discrete(KEY, probs, 3))(np.zeros(2)) == -1).all()


def test_inverting_a_cdf_gives_its_draws_and_their_gradients():
    def exponential(rate):
        return mc.inverse_transform(KEY, mc.invert(lambda x: -jnp.expm1(-rate * x), lower=0), 5000)

    x = exponential(2.0)
    assert stats.kstest(x, stats.expon(scale=0.5).cdf).pvalue > 1e-3
    assert_close(jax.grad(lambda rate: exponential(rate).mean())(2.0), -x.mean() / 2)


def test_the_cdf_and_the_quantiles_of_mixtures():
    u = np.float32([1e-9, 0.01, 0.3, 0.5, 0.99, 1 - 2**-20]).astype(float)
    x = np.asarray(mc.quantile(MIXTURE, u), float)
    parts = stats.norm([[-2], [3]], [[0.5], [2]])
    np.testing.assert_allclose([0.3, 0.7] @ parts.cdf(x), u, rtol=1e-4)
    np.testing.assert_allclose([0.3, 0.7] @ parts.sf(x), 1 - u, rtol=1e-4)
    np.testing.assert_allclose(mc.cdf(MIXTURE, x), u, rtol=1e-4)
    assert_close(jax.grad(mc.quantile)(MIXTURE, 0.4).components.mean.sum(), 1)
    assert mc.quantile(MIXTURE, [0, 1]).tolist() == [-np.inf, np.inf]
    assert_close(mc.quantile(jp.StudentT([1.0], 4.0, 3.0), u), stats.t.ppf(u, 3, 1, 2))


def test_ancestral_sampling_of_a_state_with_parts():
    def step(key, state):
        return {"x": 0.5 * state["x"] + jax.random.normal(key), "time": state["time"] + 1}

    paths = mc.ancestral(KEY, {"x": 0, "time": 0}, step, 20_000, 4)
    assert (paths["time"] == np.arange(4)[None]).all()
    assert (
        stats.kstest(paths["x"][:, 3], stats.norm(0, (1 + 0.25 + 0.0625) ** 0.5).cdf).pvalue > 1e-3
    )


def targets(z):
    return {"smooth": 1e3 + jnp.exp(z / 2), "events": z > jnp.array([0.5, 1.5])}


TRUTH = {"smooth": 1e3 + np.exp(1 / 8), "events": stats.norm.sf([0.5, 1.5])}


def shifted(key):
    return 0.3 + jax.random.normal(key)


def log_weight(z):
    return 0.045 - 0.3 * z


@pytest.mark.parametrize(
    ("sampler", "options"),
    [
        (jax.random.normal, {}),
        (jax.random.normal, {"antithetic": jnp.negative}),
        (jax.random.normal, {"control": lambda z: (z, 2 * z)}),
        (shifted, {"log_weight": log_weight}),
        (
            shifted,
            {
                "log_weight": lambda z: 200 + log_weight(z),
                "self_normalize": True,
                "control": lambda z: z,
            },
        ),
    ],
    ids=["plain", "antithetic", "control", "weighted", "self-normalised"],
)
@pytest.mark.exhaustive
def test_intervals_cover_as_often_as_they_say(sampler, options):
    runs = jax.vmap(lambda key: mc.estimate(key, targets, sampler, 10_000, **options))(
        jax.random.split(KEY, 500)
    )
    for name, truth in TRUTH.items():
        value, error, lower, upper = (np.asarray(own[name], float) for own in runs[:4])
        assert (abs(((lower <= truth) & (truth <= upper)).mean(0) - 0.95) < 0.03).all()
        assert_close(error.mean(0) / value.std(0), np.ones_like(truth), 0.05)
    assert_close(
        runs.effective_sample_size.mean(),
        1e4 * (np.exp(-0.09) if "log_weight" in options else 1),
        1e-2,
    )


def test_partners_and_controls_remove_linear_noise():
    plain = mc.estimate(KEY, jnp.sin, jax.random.normal, 1000)
    assert mc.estimate(KEY, jnp.sin, jax.random.normal, 1000, antithetic=jnp.negative).value == 0
    controlled = mc.estimate(KEY, jnp.sin, jax.random.normal, 1000, control=jnp.positive)
    assert_close(
        controlled.standard_error / plain.standard_error, (1 - 1 / np.sinh(1)) ** 0.5, 0.05
    )
    with compilations() as compiled:
        mc.estimate(KEY, jnp.sin, jax.random.normal, 1000, level=0.9)
    assert not compiled


def test_rare_events():
    unseen = mc.estimate(KEY, lambda z: z > 10, jax.random.normal, 1000)
    assert unseen.value == unseen.lower == 0 and 0.025 > (1 - unseen.upper) ** 1000 > 0.02
    found = mc.estimate(
        KEY,
        lambda z: z > 10,
        lambda key: 10 + jax.random.normal(key),
        10**5,
        log_weight=lambda z: 50 - 10 * z,
    )
    assert abs(found.value - stats.norm.sf(10)) < 4 * found.standard_error < 0.05 * found.value


def normal_sampler(deviation, mean=0.0):
    """Return a normal sampler, and its log-weights for a standard normal target."""
    density = jax.scipy.stats.norm.logpdf
    return (
        lambda key: mean + deviation * jax.random.normal(key),
        lambda z: density(z) - density(z, mean, deviation),
    )


def count_warnings(g, sampler, log_weight, n, runs, **options):
    with warnings.catch_warnings(record=True, action="always") as caught:
        for seed in range(runs):
            mc.estimate(jax.random.key(seed), g, sampler, n, log_weight=log_weight, **options)
    return sum("Pareto k" in str(warning.message) for warning in caught)


def test_weights_of_infinite_variance_warn():
    assert count_warnings(jnp.square, *normal_sampler(0.5), 10_000, runs=100) >= 95


def rarely_shifted(key):
    first, second = jax.random.split(key)
    return jax.random.normal(first) + 5 * (jax.random.uniform(second) < 0.02)


HEALTHY = {
    "rare event": (lambda z: z > 5, *normal_sampler(1, 5)),
    "bounded": (jnp.square, *normal_sampler(2)),
    "bounded and mostly negligible": (jnp.square, *normal_sampler(100)),
    "bounded by a mixture": (
        lambda z: z > 4,
        rarely_shifted,
        lambda z: -jnp.log(0.98 + 0.02 * jnp.exp(5 * z - 12.5)),
    ),
    "finite variance": (jnp.square, *normal_sampler(0.9)),
    "constant": (jnp.exp, jax.random.normal, lambda z: 0.0),
    "constant but for rounding": (
        jnp.square,
        jax.random.normal,
        lambda z: (3 * z + 1) ** 2 - 9 * z * z - 6 * z - 1,
    ),
    "zero or one": (jnp.positive, jax.random.normal, lambda z: jnp.where(z > 2, 0, -jnp.inf)),
}


@grouped(HEALTHY, ("rare event",))
def test_healthy_weights_do_not_warn(name):
    assert count_warnings(*HEALTHY[name], 10_000, runs=100) == 0


@pytest.mark.exhaustive
@pytest.mark.parametrize("n", [2000, 100_000])
def test_the_shape_is_that_of_pareto_weights_plainly_and_under_vmap(n):
    def run(key, shape):
        def log_weight(wait):
            return 500 + shape * wait

        sampler, options = jax.random.exponential, {"self_normalize": True}
        return mc.estimate(key, jnp.tanh, sampler, n, log_weight=log_weight, **options)

    keys, shapes = jax.random.split(KEY, 90), np.tile([-1.0, 0.25, 0.9], 30)
    found = jax.jit(jax.vmap(run))(keys, shapes)
    assert_close(found.pareto_k.reshape(30, 3).mean(0), shapes[:3], 0.05)
    with pytest.warns(jp.DataWarning, match="Pareto k"):
        plain = run(keys[2], 0.9)
    assert_close(plain.pareto_k, found.pareto_k[2], 1e-3)
    if n == 2000:
        waits = np.sort(jax.vmap(jax.random.exponential)(split_as_estimate_does(keys[2], n)))
        weights = np.exp(0.9 * np.asarray(waits[-135:], float))
        assert abs(stats.genpareto.fit(weights[1:] - weights[0], floc=0)[0] - plain.pareto_k) < 0.03


def split_as_estimate_does(key, n):
    return jax.random.split(jax.random.fold_in(key, 0), n)


@pytest.mark.exhaustive
def test_the_memory_of_weighted_draws_does_not_grow_with_their_number():
    def planned(n):
        def run(deviation):
            sampler, log_weight = normal_sampler(deviation)
            return mc.estimate(KEY, jnp.square, sampler, n, log_weight=log_weight)

        both = jax.jit(lambda deviation: (run(deviation), jax.jacrev(run)(deviation).value))
        return both.lower(2.0).compile().memory_analysis().temp_size_in_bytes

    assert planned(10**8) < 1.2 * planned(10**6)


@pytest.mark.exhaustive
def test_the_sum_does_not_drift():
    found = mc.estimate(KEY, lambda x: x, lambda key: 0.1, 10**8 + 1)
    assert_close(10 * found.value, 1, 2e-7)


def test_the_gradient_of_an_estimate_and_a_bad_integrand():
    slope = jax.grad(
        lambda a: mc.estimate(KEY, lambda z: (a + z) ** 2, jax.random.normal, 10**5).value
    )(1.0)
    assert abs(slope - 2) < 0.03
    with pytest.raises(ValueError, match="not finite"):
        mc.estimate(KEY, jnp.log, jax.random.normal, 100)


def test_the_unrolled_generator_is_threefry():
    seed = jax.random.wrap_key_data(jax.random.bits(KEY, (2,), jnp.uint32))
    assert (draws.random_words(KEY, (3, 50)) == jax.random.bits(seed, (3, 50), jnp.uint32)).all()
