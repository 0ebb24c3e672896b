"""Gradients through fits that are flat, empty, floored or unfinished."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxprob as jp
from tests import cases
from tests.support import KEY, grouped, normal

RNG = np.random.default_rng(0)
X = np.concatenate([RNG.normal(size=(60, 2)), 2.5 + RNG.normal(size=(60, 2))])
PROBE, WAY = RNG.normal(size=(9, 2)), RNG.normal(size=X.shape)
TIGHT = {"tol": 1e-15, "max_steps": 5000}


def start(*means, weights=None):
    weights = np.full(len(means), 1 / len(means)) if weights is None else weights
    return jp.Mixture(
        weights, jp.Gaussian([[mean] * 2 for mean in means], np.ones((len(means), 2)))
    )


def mixture(*args, **options):
    return jp.mixture(jp.gaussian(*args, **options), 2)


FITS = {
    "twins": lambda x: jp.em(start(0.0, 3.0, 3.0), x, **TIGHT),
    "five steps": lambda x: jp.fit(KEY, mixture(), x, max_steps=5, tol=0),
    "no weight": lambda x: jp.em(start(0.0, 3.0, 1.0, weights=[0.5, 0.5, 0]), x, **TIGHT),
    "emptied": lambda x: jp.em(start(0.0, 3.0, 500.0), x, **TIGHT),
    "floored": lambda x: jp.em(start(0.0, 3.0, 9.0), jnp.vstack([x, np.full((1, 2), 9)]), **TIGHT),
    "a prior": lambda x: jp.fit(KEY, mixture(prior=9.0), x, restarts=1, **TIGHT),
    "a weak prior": lambda x: jp.fit(KEY, mixture("diag", prior=True), x, restarts=1, **TIGHT),
    "hard": lambda x: jp.fit(KEY, mixture("diag"), x, restarts=1, hard=True),
    "noise": lambda x: jp.fit(KEY, jp.mixture(jp.gaussian(), 1, noise=True), x, **TIGHT),
}


@grouped(FITS, ("twins",))
@pytest.mark.filterwarnings("ignore::jaxprob.DegenerateFitWarning")
def test_the_gradient_is_that_of_finite_differences(name):
    def score(x, is_reference=False):
        model = FITS[name](x).model
        if is_reference and name == "noise":
            # Its derivative is small, so the differences need the optimum to more digits.
            model = jp.em(model, x, tol=0).model
        return jp.log_prob(model, PROBE).sum()

    with jax.enable_x64(True):
        differences = (score(X + 1e-4 * WAY, True) - score(X - 1e-4 * WAY, True)) / 2e-4
        np.testing.assert_allclose((jax.grad(score)(X) * WAY).sum(), differences, rtol=2e-3)


@grouped(("mixed-product", "tied-full", "student_t", "shared-shape", "hmm", "mixed-ppca"), ())
def test_counted_steps_have_their_own_gradient(name):
    family, case = cases.CASES[name][0], cases.case_of(name)
    way = RNG.normal(size=cases.ROWS)

    def score(weights):
        options = {"weights": weights, "labels": case.labels, "max_steps": 2, "tol": 0}
        # The start of a factor model is held still, so that goes on from a model.
        fit = partial(jp.em, case.start) if "ppca" in name else partial(jp.fit, KEY, family)
        return jp.log_prob(fit(case.x, **options).model, case.x).sum()

    with jax.enable_x64(True):
        ahead, behind = (score(case.weights + step * way) for step in (1e-6, -1e-6))
        found = jax.grad(score)(case.weights) @ way
        np.testing.assert_allclose(found, (ahead - behind) / 2e-6, rtol=1e-3, atol=1e-5)


@pytest.mark.exhaustive
def test_a_fit_that_ran_out_of_steps_says_so_and_has_a_finite_gradient():
    def weight(x):
        fit = jp.em(start(0.0, 0.1), x, max_steps=2)
        return fit.model.weights[0], fit.status

    slope, status = jax.jit(jax.grad(weight, has_aux=True))(X)
    assert np.isfinite(slope).all()
    assert status == jp.Status.NOT_CONVERGED


@pytest.mark.exhaustive
def test_a_projection_trains_through_hundreds_of_fits():
    classes, optimizer = np.arange(500) % 3, optax.adam(0.02)
    x = normal(500, 10) + 3 * np.eye(10, dtype="f")[classes]

    def loss(projection, key):
        z = x @ jnp.linalg.qr(projection)[0]
        fit = jp.fit(key, jp.mixture(jp.gaussian("diag"), 3), z[:250], restarts=1, missing=False)
        alone = jp.fit(key, jp.gaussian("diag"), z[:250], missing=False)
        return (jp.log_prob(alone.model, z[250:]) - jp.log_prob(fit.model, z[250:])).mean()

    def step(state, key):
        value, gradient = jax.value_and_grad(loss)(state[0], key)
        updates, moments = optimizer.update(gradient, state[1])
        return (optax.apply_updates(state[0], updates), moments), (value, gradient)

    train = jax.jit(
        lambda p: jax.lax.scan(step, (p, optimizer.init(p)), jax.random.split(KEY, 300))
    )
    runs = [train(normal(10, 2, seed=seed))[1] for seed in range(6)]
    assert all(np.isfinite(gradients).all() for _, gradients in runs)
    assert np.median([losses[-20:].mean() for losses, _ in runs]) < -0.3
