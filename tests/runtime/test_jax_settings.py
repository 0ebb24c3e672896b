"""The verbs under JAX's guards, other keys, a caller's mesh, and an accelerator's block sizes."""

import contextlib
from collections import OrderedDict
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxprob as jp
from jaxprob.numerics.execution import blocks
from jaxprob.runtime import programs
from tests.support import KEY, assert_close, normal, with_missing

COUNTS = jp.mixture(jp.poisson(), 2)


@pytest.fixture
def large_blocks(monkeypatch):
    """A context with an accelerator's blocks, and none of the programs made without them."""

    @contextlib.contextmanager
    def context():
        with monkeypatch.context() as patch:
            patch.setattr(blocks, "_budget", lambda: blocks._ACCELERATOR_BUDGET)
            patch.setattr(programs, "_programs", OrderedDict())
            yield

    return context


def counts(rows):
    return with_missing(np.random.default_rng(0).poisson(np.resize([2, 15], rows)), 0.1).astype("f")


def test_the_guards_that_users_set_let_the_verbs_through():
    x, key = jax.device_put((counts(200), KEY))

    def verbs():
        fit = jp.fit(key, COUNTS, x)
        return (
            fit.log_likelihood,
            jp.impute(fit.model, x),
            jp.predict(fit.model, x),
            jp.bic(fit.model, x),
        )

    expected = verbs()
    with jax.numpy_dtype_promotion("strict"), jax.debug_nans(True), jax.debug_infs(True):
        with jax.transfer_guard("disallow"):
            found = verbs()
        gradient = jax.grad(lambda w: jp.fit(key, jp.poisson(), x, weights=w).model.rates[0])
        slopes = gradient(np.ones(200, "f"))
    assert_close(found, expected, 0)
    assert_close(slopes, np.nan_to_num(x - np.nanmean(x)) / np.isfinite(x).sum())


@pytest.mark.parametrize("kind", ["rbg", "unsafe_rbg"])
def test_other_kinds_of_key_draw_alike_under_vmap(kind):
    keys = jax.random.split(jax.random.key(1, impl=kind), 2)
    draw = partial(jp.sample, model=jp.Poisson([3.0]), n=1000)
    assert (jax.vmap(draw)(keys)[1] == draw(keys[1])).all()
    assert abs(draw(keys[0]).mean() - 3) < 0.2


@pytest.mark.exhaustive
def test_the_verbs_work_inside_a_callers_shard_map():
    mesh, x = jax.make_mesh((4,), ("rows",)), with_missing(normal(400, 3), 0.1).astype("f")
    model = jp.Mixture([0.5, 0.5], jp.Gaussian(normal(2, 3), [np.eye(3) + 0.5] * 2))

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=jax.P("rows"), out_specs=(jax.P(), jax.P("rows")))
    def verbs(own):
        following = jp.m_step(model, jax.lax.psum(jp.e_step(model, own), "rows"))
        fit = jp.fit(KEY, jp.mixture(jp.gaussian("diag"), 1), own)
        return following, (jp.log_prob(following, own), fit.model.components.mean)

    following, (scores, means) = jax.device_get(
        verbs(jax.device_put(x, jax.NamedSharding(mesh, jax.P("rows"))))
    )
    assert_close(following, jp.m_step(model, jp.e_step(model, x)))
    assert_close(scores, jp.log_prob(following, x))
    assert_close(means, np.nanmean(x.reshape(4, 100, 3), 1))


@pytest.mark.exhaustive
def test_fits_are_mapped_over_an_explicit_axis_of_a_mesh():
    mesh, x = jax.make_mesh((4,), ("batch",)), counts(1600).reshape(8, 200)
    with jax.set_mesh(mesh):
        fits = jax.vmap(partial(jp.fit, KEY, COUNTS))(jax.device_put(x, jax.P("batch")))
    assert fits.log_likelihood.sharding.spec == jax.P("batch")
    assert_close(np.asarray(fits.log_likelihood)[5], jp.fit(KEY, COUNTS, x[5]).log_likelihood)


@pytest.mark.exhaustive
def test_a_key_gives_the_same_draws_whatever_the_block_size(large_blocks):
    model = jp.Mixture([0.5, 0.5], jp.Gaussian(normal(2, 3), [np.eye(3) + 0.5] * 2))
    chain, carlo = jp.MarkovChain([0.5, 0.5], [[0.9, 0.1], [0.3, 0.7]]), jp.montecarlo
    x = with_missing(normal(20_000, 3), 0.2)

    def draws():
        return [
            jp.sample(KEY, model, 20_000),
            jp.impute(model, x, key=KEY),
            jp.sample(KEY, chain, 20_000, length=3),
            jp.markov.sample_given(KEY, chain, 20_000, 3, {2: 1}),
            carlo.discrete(KEY, [1, 2, 5], 150_000),
            carlo.inverse_transform(KEY, jnp.log, 150_000),
            carlo.ancestral(KEY, 0.0, lambda key, x: x + jax.random.uniform(key), 20_000, 2),
            carlo.estimate(KEY, jnp.square, jax.random.uniform, 20_000).value,
        ]

    with large_blocks():
        found = draws()
    assert_close(found, draws(), 1e-5)


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("states", [2, 10, 1000])
def test_weighted_counts_do_not_drift(states, is_large, large_blocks):
    rng = np.random.default_rng(0)
    x = np.where(rng.random((2**17, 20)) < 0.95, 0, rng.integers(states, size=(2**17, 20)))
    with large_blocks() if is_large else contextlib.nullcontext():
        chain = jp.fit(
            KEY, jp.markov_chain(states, initial="free"), x, weights=np.full(2**17, 0.1)
        ).model
    tally = np.bincount((states * x[:, :-1] + x[:, 1:]).ravel(), minlength=states**2)
    tally = tally.reshape(states, states)
    np.testing.assert_allclose(chain.transition, tally / tally.sum(1, keepdims=True), rtol=1e-5)
    np.testing.assert_allclose(
        chain.initial, np.bincount(x[:, 0], minlength=states) / 2**17, rtol=1e-5
    )


@pytest.mark.exhaustive
def test_fits_with_an_accelerators_blocks_equal_the_formulas(large_blocks):
    rng, rows = np.random.default_rng(0), 2**19
    codes = np.where(rng.random((rows, 1)) < 0.9, 1, rng.integers(100, size=(rows, 1)))
    parts = {"kind": codes, "flag": codes == 1, "cell": codes, "visits": codes, "size": 1.0 * codes}
    family = jp.product(
        kind=jp.categorical(100),
        flag=jp.bernoulli(),
        cell=jp.joint_table(100),
        visits=jp.poisson(),
        size=jp.gaussian(),
    )
    weights = np.full(rows, 0.1)
    with large_blocks():
        found = jp.fit(KEY, family, parts, weights=weights, max_steps=2, tol=0).model.parts
        centers = jp.kmeans(KEY, parts["size"], 1, weights=weights).centers
    shares, close = np.bincount(codes[:, 0]) / rows, partial(np.testing.assert_allclose, rtol=2e-5)
    close(found["kind"].probs[0], shares)
    close(found["cell"].probs, shares)
    close(found["flag"].probs, shares[1])
    close([found["visits"].rates, found["size"].mean, centers[0]], codes.mean())
    close(found["size"].covariance, codes.var())


def test_imputing_many_levels_takes_little_memory():
    rng, levels = np.random.default_rng(0), [5000, *[3] * 21]
    probs = rng.dirichlet(np.ones(5000), (2, 22)) * (np.arange(5000) < np.c_[levels])
    probs /= probs.sum(2, keepdims=True)
    model = jp.Mixture([0.5, 0.5], jp.Categorical(probs, levels))
    x = rng.integers(levels, size=(20_000, 22))
    x[:200, 0] = x[200:400, 1] = -1
    for key in KEY, None:
        program = jax.jit(partial(jp.impute, key=key)).lower(model, x).compile()
        assert program.memory_analysis().temp_size_in_bytes < 100e6
    joint = np.where(x[:400] < 0, 1, probs[:, np.arange(22), x[:400]]).prod(2)
    expected = np.einsum("kr,kdl->rdl", joint, probs[:, :2]).argmax(2)
    assert (program(model, x)[:400, :2] == np.where(x[:400, :2] < 0, expected, x[:400, :2])).all()


def test_draws_of_many_levels_follow_their_probabilities():
    probs = np.random.default_rng(0).dirichlet(np.ones(40), 2)
    draws = np.asarray(jp.sample(KEY, jp.Categorical(probs), 50_000))
    assert_close([np.bincount(own, minlength=40) / 50_000 for own in draws.T], list(probs), 0.005)
