"""Priors of any strength, and options that are inputs to programs."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.mixture import GaussianMixture

import jaxprob as jp
from tests import cases
from tests.support import KEY, assert_close, compilations, data_path, grouped, normal

GROUP = np.arange(120) % 2
SWEEPS = {
    "full": (lambda s: jp.mixture(jp.gaussian(prior=s), 2), cases.reals),
    "bernoulli": (lambda s: jp.bernoulli(s), cases.flags),
    "spherical": (lambda s: jp.mixture(jp.gaussian("spherical", prior=s), 2), cases.reals),
    "shared-shape": (lambda s: jp.mixture(jp.gaussian("VEV", prior=s), 2), cases.reals),
    "df": (lambda s: jp.mixture(jp.student_t(s, "diag"), 2), cases.heavy_tails),
    "student_t": (lambda s: jp.mixture(jp.student_t(prior=s), 2), cases.heavy_tails),
    "factors": (lambda s: jp.mixture(jp.factor_analyzer(1, prior=s), 2), cases.one_factor),
    "ppca": (lambda s: jp.ppca(1, prior=s), cases.one_factor),
    "categorical": (lambda s: jp.categorical([3, 2, 4], s), cases.levels),
    "joint_table": (lambda s: jp.joint_table(2, s), cases.flags),
    "markov_chain": (lambda s: jp.markov_chain(2, pseudocount=s), cases.states),
    "hmm": (
        lambda s: jp.hmm(jp.gaussian("diag", prior=s), 2, s, "free"),
        cases.regimes(cases.reals),
    ),
    "product": (
        lambda s: jp.mixture(
            jp.product(
                size=jp.gaussian("diag", prior=s),
                visits=jp.poisson(),
                kind=jp.categorical([3, 2, 4], s),
            ),
            2,
        ),
        cases.mixed,
    ),
}
sweeps = grouped(SWEEPS, ("full", "bernoulli"))


def rows_for(name, seed=0):
    return SWEEPS[name][1](np.random.default_rng(seed), GROUP)


def held_out(name):
    def score(strength):
        model = jp.fit(KEY, SWEEPS[name][0](strength), rows_for(name), restarts=1, tol=1e-12).model
        return jp.log_prob(model, rows_for(name, 1)).sum()

    return score


@sweeps
def test_a_new_value_compiles_nothing_and_the_objective_never_falls(name):
    def fit(strength):
        found = jp.fit(KEY, SWEEPS[name][0](strength), rows_for(name), max_steps=30, tol=0)
        return found, jp.log_prob(jp.em(found.model, rows_for(name), tol=0, max_steps=30).model, x)

    x = rows_for(name, 1)
    weak = fit(3.0)[1]
    with compilations() as compiled:
        found, strong = fit(40)
    assert not compiled
    assert abs(weak - strong).max() > 1e-3
    assert np.diff(found.history[1:]).min() > -2e-6 * abs(found.history[-1])


@sweeps
@pytest.mark.exhaustive
def test_a_held_out_score_has_the_gradient_that_a_sweep_shows(name):
    with jax.enable_x64(True):
        score = held_out(name)
        behind, here, ahead = jax.vmap(score)(jnp.array([5.99, 6.0, 6.01]))
        assert_close(here, score(6.0), 1e-7)
        np.testing.assert_allclose(jax.grad(score)(6.0), (ahead - behind) / 0.02, rtol=3e-3)


@pytest.mark.parametrize("covariance", ["diag", "full"])
def test_labelled_classes_are_drawn_toward_their_pooled_covariance(covariance):
    group = np.arange(3000) % 3 // 2
    x = normal(3000, 2) @ np.float32([[1, 8], [0, 5]]) * (1 + group[:, None]) + 90 * group[:, None]
    scatters = np.stack([np.cov(x[group == j].T, ddof=0) * (group == j).sum() for j in (0, 1)])
    expected = (scatters + 700 * scatters.sum(0) / 3000) / np.array([2700, 1700])[:, None, None]
    family = jp.mixture(jp.gaussian(covariance, prior=700), 2)
    found = jp.fit(KEY, family, x, labels=group).model.components.covariance
    assert_close(found, expected if covariance == "full" else expected.diagonal(0, 1, 2), 3e-4)


@pytest.mark.exhaustive
def test_labelled_lines_are_drawn_toward_their_pooled_variance():
    t = normal(120, 1)
    y = (3 + 2 * GROUP[:, None]) * t + (1 + 3 * GROUP[:, None]) * normal(120, 1, seed=1)
    squares = np.ravel([np.polyfit(t[j::2, 0], y[j::2], 1, full=True)[1] for j in (0, 1)])
    family = jp.mixture(jp.regression(prior=20), 2)
    model = jp.fit(KEY, family, y, covariates=t, labels=GROUP).model
    assert_close(model.components.variance[:, 0], (squares + 20 * squares.sum() / 120) / 80)
    with pytest.raises(ValueError, match="variance, which a poisson response lacks"):
        jp.regression("poisson", prior=2)


@pytest.mark.exhaustive
def test_fewer_rows_than_columns_have_a_fit_in_any_units(tmp_path):
    x, units = normal(12, 30), np.geomspace(1e-3, 1e3, 30, dtype="f")
    plain, scaled = (jp.fit(KEY, jp.gaussian(prior=5), rows) for rows in (x, x * units))
    assert plain.status == scaled.status == 0
    assert_close(scaled.model.covariance / np.outer(units, units), plain.model.covariance)
    jp.save(tmp_path / "model.npz", plain.model)
    assert_close(jp.load(tmp_path / "model.npz"), plain.model, 0)


@pytest.mark.exhaustive
def test_the_chosen_strength_beats_the_best_ridge_on_components_of_digits():
    with np.load(data_path("mnist.npz")) as archive:
        pixels = archive["X_train"][:3000].reshape(-1, 784) / 255
    pixels -= pixels.mean(0)
    x, new = np.split(pixels @ np.linalg.svd(pixels, full_matrices=False)[2][:100].T, [600])
    families = [jp.mixture(jp.gaussian(prior=rows), 3) for rows in (16, 64, 256, 1024)]
    options = {"criterion": "held_out", "restarts": 1}
    jp.select(KEY, families[:1], x, **options)
    with compilations() as compiled:
        best = jp.select(KEY, families, x, **options).best.model
    ridges = (GaussianMixture(3, reg_covar=ridge, random_state=0) for ridge in (0.02, 0.05, 0.1))
    assert jp.log_prob(best, new).mean() > max(ridge.fit(x).score(new) for ridge in ridges)
    assert not compiled


def test_a_pseudocount_reads_and_is_saved_as_one_number(tmp_path):
    model = jp.Mixture([0.5, 0.5], jp.Bernoulli([[0.1], [0.7]], 0.1))
    assert model.components.pseudocount == 0.1
    assert dataclasses.replace(model.components, probs=[0.5]).pseudocount == 0.1
    assert len(jax.tree.leaves(jp.Bernoulli([0.5]))) == 1
    jp.save(tmp_path / "model.npz", model)
    assert jp.load(tmp_path / "model.npz").components.pseudocount == 0.1
    assert jp.gaussian(prior=1) != jp.gaussian(prior=True)
    assert (
        len({jp.gaussian(prior=8), jp.gaussian(prior=8.0), jp.gaussian(prior=0), jp.gaussian()})
        == 2
    )


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("k", lambda value: jp.mixture(jp.poisson(), value)),
        ("tied", lambda value: jp.gaussian(tied=value)),
        ("levels", lambda value: jp.categorical([2, value])),
        ("rank", lambda value: jp.ppca(value)),
        ("components", lambda value: jp.ica(value)),
        *(
            (name, lambda value, name=name: jp.fit(KEY, jp.poisson(), [1], **{name: value}))
            for name in ("max_steps", "restarts", "hard", "progress", "accelerate", "missing")
        ),
        ("n", lambda value: jp.sample(KEY, jp.Poisson([1.0]), value)),
    ],
)
def test_any_other_traced_option_is_named(name, call):
    with pytest.raises(ValueError, match=f"^{name} shapes the compiled program"):
        jax.jit(call)(1)


@pytest.mark.parametrize("value", [-1, np.nan, "8", [1, 2]])
def test_a_bad_strength_is_refused(value):
    with pytest.raises(ValueError, match="prior must be a finite number"):
        jp.gaussian(prior=value)
