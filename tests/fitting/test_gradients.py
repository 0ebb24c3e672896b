"""Fitting by gradient, and the gradients of fits."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxprob as jp
from jaxprob.numerics.functions.logspace import safe_log
from tests.kinds import EM_KINDS, ROWS, kind_of, kinds
from tests.support import KEY, assert_close, normal, with_missing


@kinds("ica", "kde", *EM_KINDS)
@settings(max_examples=5)
@given(seed=st.integers(0, 2**32))
def test_any_free_parameters_give_a_valid_model(name, seed):
    kind, rng = kind_of(name), np.random.default_rng(seed)
    free, build = jp.unconstrain(kind.fitted.model)
    assert_close(build(free), kind.fitted.model, 1e-5)
    moved = build({key: rng.normal(size=zeros.shape).astype("f") for key, zeros in free.items()})
    # `log_prob` refuses parameters that are not valid.
    assert np.isfinite(jp.log_prob(moved, kind.x)).all()


@pytest.mark.parametrize(
    "model",
    [
        jp.Gaussian(np.zeros((2, 3)), [np.eye(3)] * 2, tied=True),
        jp.StudentT(np.zeros((2, 3)), [1.0, 1.0], [4.0, 4.0], fixed_df=True),
        jp.FactorAnalyzer(np.zeros((2, 3)), np.ones((2, 1, 3)), np.ones((2, 3)), True, True),
    ],
)
def test_what_is_tied_or_fixed_is_not_free(model):
    mixture = jp.Mixture([0.5, 0.5], model)
    free = jp.unconstrain(mixture)[0]
    assert sum(own.size for own in free.values()) == jp.parameter_count(mixture) + 1


@kinds("likelihood", *EM_KINDS)
@pytest.mark.exhaustive
def test_minibatches_reach_the_maximum(name):
    kind = kind_of(name)
    free, build = jp.unconstrain(kind.fitted.model)
    start = build({key: 0.6 * normal(*own.shape) for key, own in free.items()})
    fit = jp.fit_gradient(
        KEY, start, kind.x, weights=kind.weights, labels=kind.labels, batch_size=64
    )
    assert_close(*(own.log_likelihood / kind.weights.sum() for own in (fit, kind.fitted)), 2e-3)
    assert_close(fit.history[-300:].mean(), fit.log_likelihood, 0.02)


def test_lbfgs_on_all_rows_finds_the_formula_in_any_units(capsys):
    x = normal(200, 2) @ np.float32([[1e4, 0], [1e4, 1e-3]])
    options = {"optimizer": optax.lbfgs(), "steps": 25, "progress": True}
    model = jp.fit_gradient(KEY, jp.gaussian(), x, **options).model
    np.testing.assert_allclose(model.covariance, np.cov(x.T, ddof=0), rtol=2e-3)
    assert "25/25" in capsys.readouterr().err


def test_a_kde_is_tuned_on_other_rows():
    x = normal(200, 1)
    with pytest.raises(ValueError, match="no maximum"):
        jp.fit_gradient(KEY, jp.kde(), x)
    model = jp.fit_gradient(KEY, jp.KDE([[0.0]], [[9.0]]), x).model
    assert_close(model.bandwidth, (x**2).mean(), 1e-3)


def test_a_network_gives_each_row_its_own_density():
    inputs, noise = normal(500), normal(500, seed=1)
    outputs = 2 * inputs + np.exp(inputs / 2) * noise
    build = jp.unconstrain(jp.Gaussian([0.0], 1.0))[1]

    def loss(slopes):
        def score(input, output):
            model = build({"mean": slopes[:1] * input, "covariance": slopes[1] * input})
            return jp.log_prob(model, output[None])[0]

        return -jax.vmap(score)(inputs, outputs).mean()

    descend = jax.jit(lambda slopes: slopes - 0.1 * jax.grad(loss)(slopes))
    slopes = jnp.zeros(2)
    for _ in range(200):
        slopes = descend(slopes)
    assert_close(slopes, [2, 1], 0.1)


@kinds(*EM_KINDS)
@pytest.mark.exhaustive
def test_the_gradient_of_a_fit_equals_finite_differences(name):
    kind, rng = kind_of(name), np.random.default_rng(1)
    parts = kind.x if isinstance(kind.x, dict) else {"x": kind.x}
    real = {key: own for key, own in parts.items() if key in ("x", "items", "tails", "walk")}
    probe = jax.tree.map(lambda part: part[:5], kind.x)

    def score(inputs):
        x = parts | inputs[0]
        fit = kind.fit(x=x.get("x", x), weights=inputs[1])
        return jp.log_prob(fit.model, probe).sum() + fit.log_likelihood / ROWS

    inputs = jax.tree.map(np.float32, (real, kind.weights))
    gradient = jax.device_get(jax.grad(score)(inputs))
    for chosen in (0, 1)[not real :]:
        # Partly along the gradient, so that the difference stands clear of float32's rounding.
        direction = [jax.tree.map(np.zeros_like, own) for own in inputs]
        direction[chosen] = jax.tree.map(
            lambda own: 0.02 * (np.sign(own) + rng.normal(size=own.shape)), gradient[chosen]
        )
        ahead, behind = (
            score(jax.tree.map(lambda a, b, s=sign: a + s * b, inputs, tuple(direction)))
            for sign in (1, -1)
        )
        expected = sum(jax.tree.leaves(jax.tree.map(np.vdot, gradient, tuple(direction))))
        np.testing.assert_allclose((ahead - behind) / 2, expected, rtol=0.01)


@pytest.mark.exhaustive
def test_slow_em_with_free_rotations_has_exact_derivatives_in_float64():
    rng = np.random.default_rng(0)
    x = with_missing(
        rng.normal(size=(300, 2)) @ rng.normal(size=(2, 6)) + rng.normal(size=(300, 6)), 0.2
    )
    direction = rng.normal(size=x.shape)

    def covariance(x):
        model = jp.fit(KEY, jp.factor_analyzer(2), x, tol=0, max_steps=3000).model
        return jp.covariance(model)

    with jax.enable_x64(True):
        differences = (covariance(x + 1e-5 * direction) - covariance(x - 1e-5 * direction)) / 2e-5
        assert_close(jax.jvp(covariance, (x,), (direction,))[1], differences, 1e-6)


@pytest.mark.parametrize("size", [1e-37, 1e-26, 1.0, 1e30])
def test_a_logarithm_has_second_derivatives_at_any_size(size):
    def moved(step):
        return safe_log(size * (1 + step))

    assert_close(jax.grad(moved)(0.0), 1)
    assert_close(jax.hessian(moved)(0.0), -1)
