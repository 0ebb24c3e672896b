"""Gaussians that are given as a Cholesky factor, against float64 triangular solves."""

import jax
import numpy as np
import pytest
from scipy import linalg, special

import jaxprob as jp
from tests.support import KEY, assert_close, normal, with_missing

exhaustive = pytest.mark.exhaustive


def heads(count, d=6):
    """Factors as an untrained network gives them, and a row drawn from each."""
    roots = np.tril(normal(count, d, d), -1) + np.exp(1.5 * normal(count, d, seed=1))[
        :, None
    ] * np.eye(d)
    roots = np.float32(roots).astype(float)
    return roots, np.float32((roots @ normal(count, d, 1, seed=2))[..., 0]).astype(float)


def score(root, row):
    is_seen = ~np.isnan(row)
    own = np.linalg.qr(root[is_seen].T)[1].T
    z = linalg.solve_triangular(own, row[is_seen], lower=True)
    return -z @ z / 2 - np.log(abs(np.diag(own))).sum() - len(z) / 2 * np.log(2 * np.pi)


def one_score(root, row):
    return jp.log_prob(jp.Gaussian(np.zeros(len(row)), scale_tril=root), row[None])[0]


def test_scores_and_gradients_are_right_where_the_covariance_rounds_to_singular():
    roots, x = heads(256)
    assert (np.linalg.eigvalsh(np.float32(roots @ roots.mT))[:, 0] <= 0).any()
    scores, gradients = jax.jit(jax.vmap(jax.value_and_grad(one_score)))(roots, x)
    assert_close(scores, np.array(list(map(score, roots, x))), 2e-3)
    inverse = np.linalg.inv(roots)
    z = inverse @ x[..., None]
    expected = np.tril(inverse.mT @ (z @ z.mT - np.eye(6)))
    sizes = abs(expected).max((1, 2), keepdims=True)
    assert_close(gradients / sizes, expected / sizes, 0.01)


def test_missing_values_are_integrated_out_of_a_mixture_of_such_components():
    roots, x = heads(64)
    x = with_missing(x, 0.3)
    x[:, 0] = 1.0
    model = jp.Mixture(np.full(64, 1 / 64), jp.Gaussian(np.zeros((64, 6)), scale_tril=roots))
    expected = special.logsumexp([[score(root, row) for root in roots] for row in x], 1, 1 / 64)
    assert_close(jp.log_prob(model, x), expected, 1e-3)
    assert_close(model.components[3].covariance, roots[3] @ roots[3].T)


@exhaustive
def test_the_gradient_with_missing_values_is_that_of_the_marginal():
    roots, x = heads(8, 4)
    x[:, 1], direction = np.nan, np.tril(normal(4, 4, seed=5)).astype(float)
    slopes = (jax.vmap(jax.grad(one_score))(roots, x) * direction[None]).sum((1, 2))
    ends = [list(map(score, roots + step * direction, x)) for step in (1e-7, -1e-7)]
    assert_close(slopes, np.subtract(*ends) / 2e-7, 2e-3)


@exhaustive
@pytest.mark.parametrize("tied", [False, True])
def test_every_verb_agrees_with_the_same_model_given_as_a_covariance(tied):
    roots = np.array([[[1, 0, 0], [0.5, 1, 0], [-0.3, 0.4, 2]]] * 2)
    means = np.array([[0.0, 0, 0], [4, 4, 0]])
    factored = jp.Mixture([0.4, 0.6], jp.Gaussian(means, scale_tril=roots, tied=tied))
    plain = jp.Mixture([0.4, 0.6], jp.Gaussian(means, roots @ roots.mT, tied=tied))
    complete = np.asarray(jp.sample(KEY, plain, 300))
    x = with_missing(complete, 0.2)
    verbs = [
        lambda model: jp.sample(KEY, model, 300),
        lambda model: jp.impute(model, x),
        lambda model: jp.covariance(jp.marginal(model, [2, 0])),
        lambda model: jp.log_prob(jp.condition(model, [1], [2.0]), x[:, ::2]),
        jp.parameter_count,
        lambda model: jp.em(model, x, hard=True, max_steps=3, tol=0).model.components.covariance,
        lambda model: jp.em(model, x).model.components.covariance,
        lambda model: jp.em(model, x, fixed=["components.mean"]).model.components.covariance,
        lambda model: jp.standard_errors(jp.em(model, x), x, of=lambda m: m.components.covariance),
    ]
    for verb in verbs:
        assert_close(verb(factored), verb(plain), 2e-3)
    blank = np.tile([1.0, np.nan, np.nan], (20000, 1))
    drawn = np.asarray(jp.impute(factored.components[0], blank, key=KEY))[:, 1:]
    assert_close(np.cov(drawn.T), roots[0, 1:, 1:] @ roots[0, 1:, 1:].T, 0.05)


def test_a_file_keeps_the_factor(tmp_path):
    model = jp.Gaussian([0.0, 0.0], scale_tril=[[1.0, 0.0], [1e4, 1e-3]])
    jp.save(tmp_path / "model.npz", model)
    assert (jp.load(tmp_path / "model.npz").scale_tril == model.scale_tril).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"scale_tril": [[1.0, 0.5], [0.0, 1.0]]}, "transpose an upper factor"),
        ({"scale_tril": [[1.0, 0.0], [0.5, 0.0]]}, "positive on its diagonal"),
        ({"scale_tril": [1.0, 1.0]}, "scale_tril must have"),
        ({"scale_tril": np.eye(2), "covariance": np.eye(2)}, "not both"),
        ({}, "needs the argument covariance, or scale_tril"),
    ],
)
def test_a_wrong_factor_is_refused(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jp.log_prob(jp.Gaussian([0.0, 0.0], **arguments), [[0.0, 0.0]])
